"""Groups of samples from an endless source of prompts, generated while the trainer trains."""

from __future__ import annotations

import asyncio
import functools
import math
import random
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import xxhash
from pydantic import NonNegativeInt, PositiveInt

from rollout.client.agent_run import AgentRun
from rollout.client.agents import AgentJob, Agents, Run, task_labels
from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.pacing import Ages, Pacer
from rollout.common.plain import plain
from rollout.common.strict import check_arguments
from rollout.controller.actor import Controller
from rollout.errors import InputError, ServiceError
from rollout.prompts.image_rows import fingerprint
from rollout.prompts.rows import Options, items_of, split
from rollout.sampling import Sampling
from rollout.types import ENVIRONMENT_VERSION, Trajectory

_FORMAT = 1
_MOST_DROPS = 16
_MOST_FILTERED = 10_000


class Group(list[Trajectory]):
    """The `n` samples of one prompt, or the trajectories of an agent's `n` runs."""

    prompt_index: int
    """The prompt's position in the stream."""
    metadata: dict[str, Any]
    """The other keys of a `{"prompt": ...}` item."""
    staleness: int
    """How many pushes had changed its weights, between its oldest token and when it was handed out."""
    runs: Sequence[Run] = ()
    """Of a stream that has an agent."""


@dataclass
class _PendingGroup:
    """A group that was submitted at version `admitted`, and has not been handed out."""

    item: Any
    job: Job | AgentJob
    admitted: int
    drops: int
    adapter: str | None
    kept: Group | None = None
    """Set once it is finished, and the filter has kept it."""

    @functools.cached_property
    def oldest(self) -> set[tuple[str | None, int]]:
        """The adapter of each sample, with the version at which its first token's weights were still the latest."""
        firsts = (
            (t.adapter, next(filter(ENVIRONMENT_VERSION.__ne__, t.versions), None)) for t in self.job.result()
        )
        return {(adapter, max(first, self.admitted)) for adapter, first in firsts if first is not None}

    def age(self, ages: Ages) -> int:
        """That of its oldest token or, while it runs, the most that this can be."""
        starts = self.oldest if self.job.done() else [(self.adapter, self.admitted)]
        return max((ages.age(*start) for start in starts), default=0)


class _SavedState(msgspec.Struct):
    """A stream's `state_dict`. A key that is added later needs a default, so that older states still load."""

    format: int
    seed: int
    read: int
    last_hash: str
    pending: list[int]
    dropped: int
    filtered: int = 0

    @classmethod
    def parse(cls, state: Any) -> Self:
        if isinstance(state, Mapping) and state.get("format", _FORMAT) not in range(1, _FORMAT + 1):
            raise InputError(f"the stream's state has format {state['format']}; this release reads {_FORMAT}")
        try:
            return msgspec.convert(state, cls, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"this is not the state_dict of a stream: {error}") from None


class Stream:
    """An iterator of `Group`s, plain or async, for one consumer. Made by `RolloutClient.stream`."""

    def __init__(
        self,
        loop: ClientLoop,
        prompts: Iterable[Any],
        sampling: Sampling,
        max_staleness: int | None,
        batch_size: int | None,
        max_in_flight: int | None,
        *,
        keep: Callable[[Group], object] | None = None,
        options: Options | None = None,
        agents: Agents | None = None,
    ) -> None:
        self._agents = agents
        self._pending: dict[int, _PendingGroup] = {}
        self._wake = threading.Event()
        check_arguments(NonNegativeInt | None, max_staleness=max_staleness)
        check_arguments(PositiveInt | None, batch_size=batch_size, max_in_flight=max_in_flight)
        try:
            source = items_of(prompts)
        except InputError as error:
            raise InputError(f"a stream needs an iterable of prompts: {error}") from None
        if keep is not None and (not callable(keep) or asyncio.iscoroutinefunction(keep)):
            raise InputError(f"keep must be a plain function of a group, not {keep!r:.80}")
        if not isinstance(sampling, Sampling):
            raise InputError(f"a stream takes one Sampling, not {type(sampling).__name__}")
        self.dropped = 0
        """Groups that were too old when they finished. Their prompts were sampled again."""
        self.filtered = 0
        """Groups that `keep` turned down."""
        self._loop, self._source, self._sampling = loop, source, sampling
        self._keep, self._options, self._filtered_in_a_row = keep, options or Options(), 0
        self._next: asyncio.Future[tuple[int, int] | None] | None = None
        self._lock = threading.RLock()
        self._service = service = loop.service
        self._pacer, self._ages = Pacer(max_staleness, batch_size), Ages()
        fleet = (
            2
            * service.controller.call(Controller.status).target_engines
            * service.model.max_num_seqs
            // sampling.n
        )
        room = max(service.launch.config.limits.max_pending // sampling.n, 1)
        if agents and agents.gateway:
            room = min(room, max(agents.gateway.max_sessions // sampling.n, 1))
        self._most = min(max_in_flight or room, room)
        self._most_kept = math.inf if max_in_flight else max(fleet, batch_size or 1)
        self._seed = random.SystemRandom().getrandbits(63) if sampling.seed is None else sampling.seed
        self._read, self._last_hash = 0, ""
        self._again: dict[int, tuple[Any, int]] = {}
        """Prompts that have been read and must be admitted (again), each with its drops so far."""
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        if (found := self._find_next()) is None:
            raise StopIteration
        return self._hand_out(*found)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        """The source and `keep` run on a thread. A call that is cancelled leaves its group for the next."""
        waited = self._next is not None
        if self._next is None:
            self._next = asyncio.ensure_future(asyncio.to_thread(self._find_next))
        await asyncio.wait([search := self._next])
        self._next = None
        if (found := search.result()) is None or self._closed:
            raise StopAsyncIteration
        # One that was found for an earlier call may have aged since.
        return await self.__anext__() if waited else self._hand_out(*found)

    def _find_next(self) -> tuple[int, int] | None:
        """Wait for the group that goes out next. Returns its position and its staleness."""
        pacer = self._pacer
        while not self._closed:
            self._wake.clear()
            with self._lock:
                self._judge_finished()
                # Ages are read before the version, so that no group looks younger than it is.
                done = {position for position, pending in self._pending.items() if pending.kept is not None}
                pacer.observe(clock := self._read_clock())
                born = {
                    position: clock - pending.age(self._ages) for position, pending in self._pending.items()
                }
                for position in [position for position in done if pacer.too_old(born[position])]:
                    done.remove(position)
                    del born[position]
                    self._drop(position)
                self._admit(waiting=True)
                if not self._pending:
                    break
                oldest = min(done, key=lambda position: (born[position], position), default=None)
                if oldest is not None and pacer.may_take(born[oldest], [born[p] for p in born.keys() - done]):
                    self._admit(waiting=False, leaving=1)  # now, so that a source that raises loses no group
                    return oldest, clock - born[oldest]
            self._wake.wait()  # every job ends, if only in an error, so this has the client's liveness check
        return None

    def _read_clock(self) -> int:
        since = self._ages.now.latest if self._ages.now else None
        now = self._service.controller.call(Controller.versions, since)
        admitted = (pending.admitted for pending in self._pending.values())
        self._ages.observe(now, min(admitted, default=since or 0))
        return self._ages.clock

    def _judge_finished(self) -> None:
        """If `keep` raises, the group stays, and is judged again at the next call."""
        for position, pending in list(self._pending.items()):
            if pending.kept is not None or not pending.job.done() or self._closed:
                continue
            group = Group(pending.job.result())
            group.prompt_index, group.metadata = position, split(pending.item)[1]
            if isinstance(pending.job, AgentJob):
                group.runs, group.metadata = pending.job.runs, task_labels(pending.item)
            group.staleness = pending.age(self._ages)
            self._pacer.judged(kept := self._keep is None or bool(self._keep(group)))
            if kept:
                pending.kept, self._filtered_in_a_row = group, 0
                continue
            del self._pending[position]
            self.filtered, self._filtered_in_a_row = self.filtered + 1, self._filtered_in_a_row + 1
            if not self._filtered_in_a_row % _MOST_FILTERED:
                raise InputError(f"keep has turned down {self._filtered_in_a_row:,} groups in a row")

    def _hand_out(self, position: int, staleness: int) -> Group:
        self._pacer.took()
        group = self._pending.pop(position).kept
        assert group is not None
        group.staleness = staleness
        return group

    def _drop(self, position: int) -> None:
        pending = self._pending.pop(position)
        self._again[position] = pending.item, (pending.drops + 1) % _MOST_DROPS
        self.dropped += 1
        if pending.drops + 1 == _MOST_DROPS:
            raise ServiceError(
                f"prompt {position} was too old {_MOST_DROPS} times running: syncs come faster than a group "
                "can finish; raise max_staleness or sync less often"
            )

    def _admit(self, *, waiting: bool, leaving: int = 0) -> None:
        assert self._ages.now is not None
        version = self._ages.now.latest
        ready = sum(pending.kept is not None for pending in self._pending.values()) - leaving
        places = self._pacer.places(self._ages.clock, waiting=waiting, taking=leaving)
        allowed = min(
            ready + self._pacer.room(places, ready), self._most, self._most_kept / self._pacer.share
        )
        while len(self._pending) - leaving < allowed and (self._again or self._read_one()):
            position = min(self._again)
            item, drops = self._again[position]
            job, adapter = self._start(position, item, version)
            self._pending[position] = _PendingGroup(item, job, version, drops, adapter)
            del self._again[position]
            job._when_done(self._wake.set)

    def _start(self, position: int, item: Any, version: int) -> tuple[Job | AgentJob, str | None]:
        """Also returns the adapter that it is expected to use."""
        if self._agents:
            job = self._agents.start(position, item, self._sampling, self._seed, self._options, version)
            return job, self._sampling.adapter
        request = self._service.codec.prepare(position, item, self._sampling, self._seed, self._options)
        if isinstance(item, AgentRun) or callable(item):
            request.error = "a stream's items are prompts: give the function that runs an episode as `agent=`"
        request.min_version = version
        return self._loop.submit([request]), request.sampling.adapter

    def _read_one(self) -> bool:
        for item in self._source:
            self._again[self._read] = item, 0
            self._read, self._last_hash = self._read + 1, _hash(item)
            return True
        return False

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says which prompts have been handed out. Unfinished groups are sampled again."""
        with self._lock:
            pending, counts = sorted({*self._pending, *self._again}), (self.dropped, self.filtered)
            return msgspec.structs.asdict(
                _SavedState(_FORMAT, self._seed, self._read, self._last_hash, pending, *counts)
            )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. The stream must be new, and its prompts must start from their beginning."""
        if self._read:
            raise InputError("load_state_dict needs a new stream, and this one has already read prompts")
        saved = _SavedState.parse(state)
        pending, again, item = set(saved.pending), {}, None
        for position in range(saved.read):
            if (item := next(self._source, _END)) is _END:
                raise InputError(
                    f"the saved stream had read {saved.read} prompts, and this one has {position}"
                )
            if position in pending:
                again[position] = item, 0
        if saved.read and saved.last_hash not in (
            _hash(item),
            _hash(item, False, False),
            _hash(item, True, False),
        ):
            raise InputError(
                f"prompt {saved.read - 1} differs from the saved stream's; "
                "give the same prompts in the same order, from the beginning"
            )
        self._again, self._seed, self.dropped = again, saved.seed, saved.dropped
        self._read, self._last_hash, self.filtered = saved.read, saved.last_hash, saved.filtered

    def close(self) -> None:
        """Cancel what is still generating. `state_dict` goes on counting it as not handed out."""
        self._closed = True
        self._wake.set()
        for pending in list(self._pending.values()):
            pending.job.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


_END = object()


def _hash(item: Any, as_given: bool = False, images: bool = True) -> str:
    """The first release hashed a prompt `as_given`, with the containers inside it, and without its row's images."""
    prompt, row = split(item)
    prompt = plain(prompt) if not as_given else prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str | list):  # an agent's task may be any object
        return xxhash.xxh3_64_hexdigest(re.sub(" at 0x[0-9a-f]+", "", ascii(prompt)).encode())
    text = re.sub(r"<PIL\.[^<>]* at 0x\w+>", "", ascii(prompt)) + (fingerprint(prompt, row) if images else "")
    return xxhash.xxh3_64_hexdigest(text.encode())
