"""Requests between their arrival and their last token. It knows nothing of Ray or vLLM."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from tokenizers import Tokenizer

from rollout.engine.sessions import Request, Session, cut_at_stop
from rollout.engine.stops import StopScanner
from rollout.errors import one_line
from rollout.protocol.messages import EngineRequest, SessionLost
from rollout.protocol.outputs import Note
from scheduler_ext.protocol import RECEIPT


class Core(Protocol):
    """What the desk needs of an engine."""

    @property
    def dead(self) -> bool: ...

    async def prepare(self, order: EngineRequest) -> Any:
        """Check an order, and raise if it is bad."""

    async def add(self, prepared: Any, request_id: str, seed: int) -> None: ...

    async def finish(self, request_ids: list[str]) -> None:
        """End requests. Each one's receipt then arrives like any other output."""


class RequestManager:
    def __init__(self, core: Core, tokenizer: Tokenizer, capacity: int) -> None:
        self.sessions: dict[str, Session] = {}
        self.requests: dict[str, Request] = {}
        self.tokens = 0
        self.closed = False
        self._core, self._tokenizer, self._capacity = core, tokenizer, capacity
        self._arrivals: deque[tuple[EngineRequest, list[tuple[Request, int]]]] = deque()
        self._to_finish: list[str] = []
        self._checking: set[asyncio.Task[None]] = set()
        self._work = asyncio.Event()

    def session(self, name: str) -> Session:
        if name not in self.sessions:
            raise SessionLost(name)
        return self.sessions[name]

    def accept(self, session: Session, order: EngineRequest, version: int) -> None:
        """Queue an order, or hand it back if this engine is full, leaving, or behind the order's version."""
        refused = self.closed or order.min_version > version or len(self.requests) >= self._capacity
        batch = []
        for sample, seed in order.samples:
            request = Request(f"{session.name}-{sample}", session, sample)
            self.requests[request.id] = session.requests[sample] = request
            batch.append((request, seed))
            if refused:
                self._close(request, {"finish": "moved"})
        if not refused:
            self._arrivals.append((order, batch))
            self._work.set()

    def end(self, requests: Iterable[Request], finish: str) -> None:
        for request in list(requests):
            if not request.in_core:
                self._close(request, {"finish": finish})
            elif request.ending is None:
                request.ending = {"finish": finish}
                self._finish_soon(request)

    def expire(self, silent_s: float) -> None:
        """Cancel the requests of clients that have stopped polling."""
        for session in list(self.sessions.values()):
            if time.monotonic() - session.seen > silent_s:
                self.drop(session.name)

    def drop(self, name: str) -> None:
        if session := self.sessions.pop(name, None):
            self.end(session.requests.values(), "aborted")

    def deliver(
        self,
        request_id: str,
        version: int,
        tokens: list[int],
        logprobs: list[float],
        note: Note | None,
    ) -> None:
        """Take one output of the core. The note of a request's last output has `finish`."""
        if (request := self.requests.get(request_id)) is None:
            return
        final = note is not None and "finish" in note
        if request.scanner is not None:
            if request.ending and request.ending.get("cut"):
                if note is None or not final:
                    return
                tokens, logprobs = [], []
                note = {key: note[key] for key in ("finish", RECEIPT) if key in note}
            elif cut_at_stop(request, tokens, logprobs) and not final:
                self._finish_soon(request)
        self.tokens += len(tokens)
        if note is not None and final:
            # If it ended by itself just before our abort arrived, that ending stands, unless we cut it.
            if request.ending and (note["finish"] == "aborted" or request.ending.get("cut")):
                note |= request.ending
            self._forget(request)
        request.session.append(request.sample, version, tokens, logprobs, note)

    async def run(self) -> None:
        """Pass arrivals and aborts to the core, in order, letting control calls in between orders."""
        while True:
            await self._work.wait()
            self._work.clear()
            while self._arrivals or self._to_finish:
                if self._to_finish:
                    request_ids, self._to_finish = self._to_finish, []
                    await self._core.finish(request_ids)
                if self._arrivals:
                    order, batch = self._arrivals.popleft()
                    if order.sampling.constraint is None:
                        await self._admit(order, batch)
                    else:  # checking a grammar can be slow, and must hold up nobody else
                        self._checking.add(task := asyncio.create_task(self._admit(order, batch)))
                        task.add_done_callback(self._checking.discard)
                    await asyncio.sleep(0)

    async def _admit(self, order: EngineRequest, batch: Sequence[tuple[Request, int]]) -> None:
        try:
            prepared = await self._core.prepare(order)
            for request, seed in batch:
                if order.sampling.stop:
                    request.scanner = StopScanner(self._tokenizer, order.sampling.stop)
                    if order.resumed and request.scanner.scan(order.prompt_ids[-order.resumed :]) is not None:
                        self._close(request, {"finish": "stop"})
                if request.id in self.requests:
                    await self._add(prepared, request, seed)
        except Exception as error:  # noqa: BLE001 - whatever is wrong with one request fails that request
            for request, _ in batch:
                if not request.in_core and not self._core.dead:  # a dead core's requests fail over instead
                    self._close(request, {"finish": "error", "error": one_line(error)})

    async def _add(self, prepared: Any, request: Request, seed: int) -> None:
        request.in_core = True  # already, since its first output may come before `add` returns
        try:
            await self._core.add(prepared, request.id, seed)
        except Exception:
            request.in_core = False
            raise

    def _finish_soon(self, request: Request) -> None:
        self._to_finish.append(request.id)
        self._work.set()

    def _close(self, request: Request, note: Note) -> None:
        """End a request that the core never saw."""
        if request.id in self.requests:
            self._forget(request)
            request.session.append(request.sample, 0, [], [], note)

    def _forget(self, request: Request) -> None:
        del self.requests[request.id], request.session.requests[request.sample]
