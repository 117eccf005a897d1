"""Samples on an engine, from their arrival to their last token. This knows nothing of Ray or vLLM."""

from __future__ import annotations

import asyncio
import heapq
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from tokenizers import Tokenizer

from rollout.engine.adapters import AdapterQueue
from rollout.engine.sessions import ClientSession, EngineSample, StopScanner
from rollout.errors import one_line
from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import Demand, Demands
from rollout.protocol.messages import Digests, EngineRequest, SessionLost
from rollout.protocol.outputs import Finish, Note
from rollout.weights.adapter_format import join_digests

_SILENCE_S = 5.0
"""A client that has not been heard of for this long may be dead, and no other waits for its room."""
_REMEMBERED_STEPS = 16
_Arrival = tuple[int, int, EngineRequest, list[EngineSample]]
"""It sorts by priority, and then by its serial number."""


class Core(Protocol):
    """What `RequestManager` needs of an engine core."""

    @property
    def dead(self) -> bool: ...

    async def prepare(self, request: EngineRequest) -> Any:
        """Check a request, and raise if it is bad."""

    async def add(self, prepared: Any, request_id: str, seed: int) -> None: ...

    async def finish(self, request_ids: list[str]) -> None:
        """End requests. Each one's receipt then arrives like any other output."""


class RequestManager:
    """Passes clients' requests to the engine core, and the core's outputs to each client's session."""

    def __init__(self, core: Core, tokenizer: Tokenizer, capacity: int, adapter_slots: int = 0) -> None:
        self.sessions: dict[str, ClientSession] = {}
        self.samples: dict[str, EngineSample] = {}
        """Every unfinished sample, by its request id."""
        self.tokens = 0
        self.closed = False
        self.steps: dict[str | None, dict[int, int | None]] = {}
        """The trainer's step for the last versions of each adapter, and of the base."""
        self._core, self._tokenizer, self._capacity = core, tokenizer, capacity
        self._arrivals: list[_Arrival] = []
        self._adapter_queue = AdapterQueue[_Arrival](adapter_slots)
        self._serials = itertools.count()
        self._to_finish: list[str] = []
        self._work = asyncio.Event()
        self._digests: dict[int, Digests] = {}

    def session(self, name: str) -> ClientSession:
        if name not in self.sessions:
            raise SessionLost(name)
        return self.sessions[name]

    def demands(self, leave_out: ClientSession | None = None) -> list[Demand]:
        """What live clients claim of the KV cache."""
        since = time.monotonic() - _SILENCE_S
        live = [each for each in self.sessions.values() if each is not leave_out and each.seen > since]
        return [demand for session in live for demand in session.demands.each]

    def note_demands(self, session: ClientSession, demands: Demands) -> None:
        if demands.serial > session.demands.serial:
            session.demands = demands
            for other in self.sessions.values():
                if other is not session and any(demand.wanted for demand in other.demands.each):
                    other.notify()

    def accept(self, session: ClientSession, request: EngineRequest, version: int) -> None:
        """Queue a request, or hand it back if this engine is full, leaving, or behind the request's version.

        `version` is the stamp that its tokens would get now, or -1 if the engine lacks its adapter.
        """
        adapter, has_images = request.sampling.adapter, bool(request.images)
        refused = self.closed or request.min_version > version or self._is_full(request.priority)
        samples = [
            EngineSample(f"{session.name}-{number}", session, number, request.priority, has_images, adapter)
            for number in request.seeds
        ]
        for sample in samples:
            self.samples[sample.request_id] = session.samples[sample.sample_id] = sample
        arrival = -request.priority, next(self._serials), request, samples
        if refused:
            self.end(samples, "moved")
        elif adapter is None:
            self._queue([arrival])
        else:
            request_ids = [sample.request_id for sample in samples]
            self._queue(self._adapter_queue.add(adapter, arrival, request_ids, request.priority))

    def _queue(self, arrivals: Iterable[_Arrival]) -> None:
        for arrival in arrivals:
            heapq.heappush(self._arrivals, arrival)
            self._work.set()

    def _is_full(self, priority: int) -> bool:
        """Samples of a lower priority take no room."""
        if len(self.samples) < self._capacity:
            return False
        return sum(sample.priority >= priority for sample in self.samples.values()) >= self._capacity

    def end(self, samples: Iterable[EngineSample], finish: Finish, error: str | None = None) -> None:
        for sample in list(samples):
            note: Note = {"finish": finish} if error is None else {"finish": finish, "error": error}
            if not sample.in_core:
                self._close(sample, note)
            elif sample.ending is None:
                self._finish_soon(sample, note)

    def withdraw(self, adapter: str | None = None) -> None:
        """Hand back every sample, or an adapter's, at once. Whatever the core still gives out for them is dropped."""
        for sample in [each for each in self.samples.values() if adapter in (None, each.adapter)]:
            if sample.in_core:
                self._finish_soon(sample, {"finish": "moved"})
            self._close(sample, {"finish": "moved"})

    def set_digest(self, version: int, digest: Digests) -> None:
        """The version before is remembered too, since its last outputs may still be on their way."""
        self._digests = dict([*self._digests.items()][-1:]) | {version: digest}

    def set_step(self, version: int, step: int | None, adapter: str | None = None) -> None:
        earlier = [*self.steps.get(adapter, {}).items()][-_REMEMBERED_STEPS:]
        self.steps[adapter] = dict(earlier) | {version: step}

    def text_digest(self, version: int) -> str:
        """Of a base that has been read back, or else empty."""
        return self._digests[version].text if version in self._digests else ""

    def expire(self, silent_s: float) -> None:
        """Cancel the samples of clients that have stopped polling."""
        for session in list(self.sessions.values()):
            if time.monotonic() - session.seen > silent_s:
                self.drop(session.name)

    def drop(self, name: str) -> None:
        if session := self.sessions.pop(name, None):
            self.end(session.samples.values(), "aborted")

    def deliver(
        self, request_id: str, columns: TokenColumns, note: Note | None, token_hashes: Sequence[int]
    ) -> None:
        """Take one output of the core, with a hash for each token. The note of a sample's last output has `finish`."""
        if (sample := self.samples.get(request_id)) is None:
            return
        if note is not None and "adapter" in note:
            sample.adapter_version = note.pop("adapter")
        final = note is not None and "finish" in note
        if sample.scanner is not None:
            if sample.ending and sample.ending.get("cut"):  # only the receipt is still wanted
                if note is None or not final:
                    return
                columns.truncate(0)
                note.pop("resume", None)
                note.pop("stale_kv", None)
                note.pop("kept_kv", None)
                note.pop("error", None)
            elif (keep := sample.scanner.scan(columns.token_ids)) is not None:
                columns.truncate(keep)
                sample.ending = {"finish": "stop", "cut": True, "stop_string": sample.scanner.found}
                if not final:
                    self._finish_soon(sample, sample.ending)
        if count := len(columns.token_ids):
            self.tokens += count
            sample.token_hash += sum(token_hashes[:count])
            if (version := sample.adapter_version[0]) > (base := columns.versions[0]):
                columns.versions = [version] * count
            else:
                version = base
            if version != sample.version and base in self._digests:
                sample.version, note = version, note or {}
                note["digest"] = version, self._digest_for(sample, base)
                steps = self.steps.get(None if version == base else sample.adapter, {})
                if (step := steps.get(version)) is not None:
                    note["step"] = step
        if note is not None and final:
            # If it ended by itself just before our abort arrived, that ending stands, unless we cut it.
            if sample.ending and (note["finish"] == "aborted" or sample.ending.get("cut")):
                note.update(sample.ending)
            self._forget(sample)
        sample.session.append(sample, columns, note)

    def _digest_for(self, sample: EngineSample, base: int) -> str:
        digest = self._digests[base].with_towers if sample.has_images else self._digests[base].text
        return digest if sample.adapter is None else join_digests(digest, sample.adapter_version[1])

    async def run(self) -> None:
        """Pass arrivals and aborts to the core, in order. Control calls can run between two requests."""
        while True:
            await self._work.wait()
            self._work.clear()
            while self._arrivals or self._to_finish:
                if self._to_finish:
                    request_ids, self._to_finish = self._to_finish, []
                    await self._core.finish(request_ids)
                if self._arrivals:
                    await self._admit(*heapq.heappop(self._arrivals)[2:])
                    await asyncio.sleep(0)

    async def _admit(self, request: EngineRequest, samples: Sequence[EngineSample]) -> None:
        try:
            prepared = await self._core.prepare(request)
            for sample in samples:
                if request.sampling.stop:
                    sample.scanner = StopScanner(
                        self._tokenizer, request.sampling.stop, request.sampling.min_tokens
                    )
                    earlier = request.prompt_ids[len(request.prompt_ids) - request.resumed :]
                    if sample.scanner.scan(earlier) is not None:
                        self._close(sample, {"finish": "stop", "stop_string": sample.scanner.found})
                if sample.request_id in self.samples:
                    await self._add(prepared, sample, request.seeds[sample.sample_id])
        except Exception as error:  # noqa: BLE001 - whatever is wrong with one request fails that request
            for sample in samples:
                if not sample.in_core and not self._core.dead:  # a dead core's samples fail over instead
                    self._close(sample, {"finish": "error", "error": one_line(error)})

    async def _add(self, prepared: Any, sample: EngineSample, seed: int) -> None:
        sample.in_core = True  # set first, since its first output may come before `add` returns
        try:
            await self._core.add(prepared, sample.request_id, seed)
        except Exception:
            sample.in_core = False
            raise

    def _finish_soon(self, sample: EngineSample, ending: Note) -> None:
        sample.ending = ending
        self._to_finish.append(sample.request_id)
        self._work.set()

    def _close(self, sample: EngineSample, note: Note) -> None:
        """End a sample without waiting for the core."""
        if sample.request_id in self.samples:
            self._forget(sample)
            sample.session.append(sample, TokenColumns.empty(), note)

    def _forget(self, sample: EngineSample) -> None:
        del self.samples[sample.request_id], sample.session.samples[sample.sample_id]
        if sample.adapter is not None:
            self._queue(self._adapter_queue.remove(sample.adapter, sample.request_id))
