"""The client's session with one engine: one call open for sending, and one for receiving.

A connection that fails in any way is never used again. Its samples carry on from the tokens that did arrive, so
a reply that was lost costs some recomputation and no token.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from rollout.client.sample import Sample, engine_request
from rollout.common.tasks import BackgroundTasks
from rollout.engine.actor import EngineActor
from rollout.protocol.calls import call
from rollout.protocol.kv_room import Demand, Demands, EngineLoad
from rollout.protocol.messages import EngineRequest
from rollout.protocol.outputs import OutputBatch

_GATHER_S = 0.015


class Pace(NamedTuple):
    """When the client wants its next `OutputBatch`."""

    interval_s: float
    low: int
    """It wants it sooner if the engine has fewer of its samples than this."""


class Listener(Protocol):
    """The dispatcher, as a connection calls it."""

    def on_outputs(self, connection: EngineConnection, batch: OutputBatch) -> Pace: ...

    def on_load(self, connection: EngineConnection, load: EngineLoad) -> None:
        """The engine has answered for the first time."""

    def on_failure(self, connection: EngineConnection, error: BaseException) -> None: ...

    def demands(self, engine: str) -> list[Demand]: ...


class EngineConnection:
    """Sends samples to one engine, and polls for their tokens. The dispatcher decides what a failure means."""

    def __init__(self, engine: str, handle: Any, listener: Listener) -> None:
        self.engine, self.handle, self.session = engine, handle, uuid.uuid4().hex
        self.samples: dict[int, Sample] = {}
        self.others = 0
        """How many requests other clients had on the engine, when it last reported."""
        self._listener = listener
        self._reported = Demands()
        self._releases: list[str] = []
        self._ids = itertools.count()
        self._requests: list[EngineRequest] = []
        self._cancels: list[int] = []
        self._unconfirmed = 0
        self._to_send, self._to_poll = asyncio.Event(), asyncio.Event()
        self._tasks = BackgroundTasks(partial(listener.on_failure, self))
        self._to_send.set()
        self._tasks.spawn(self._send())
        self._tasks.spawn(self._receive())

    def add(self, samples: list[Sample], stamp: int, failed_over: bool = False) -> None:
        numbered = {next(self._ids): sample for sample in samples}
        self.samples |= numbered
        self._requests.append(engine_request(numbered, stamp, failed_over))
        self._unconfirmed += len(samples)
        self._to_send.set()

    def cancel(self, chosen: Callable[[Sample], bool]) -> None:
        if ids := [number for number, sample in self.samples.items() if chosen(sample)]:
            self._cancels += ids
            self._to_send.set()

    def release(self, key: str) -> None:
        self._releases.append(key)
        self._to_send.set()

    def report(self) -> None:
        """Tell the engine of a change in the client's claims, if no poll is about to."""
        if not self.samples and self._listener.demands(self.engine) != self._reported.each:
            self._to_send.set()

    def count_others(self, load: EngineLoad) -> int:
        if not self._unconfirmed:  # otherwise it is unknown how many of `active` are ours
            self.others = max(load.active - len(self.samples), 0)
        return self.others

    def close(self) -> list[Sample]:
        """Stop, and hand back the unfinished samples."""
        self._tasks.cancel()
        with contextlib.suppress(Exception):  # if this does not arrive, the engine drops the session later
            call(self.handle, EngineActor.drop, self.session)
        samples, self.samples = list(self.samples.values()), {}
        return samples

    async def _send(self) -> None:
        fresh = True
        while True:
            await self._to_send.wait()
            self._to_send.clear()
            requests, cancels, self._requests, self._cancels = self._requests, self._cancels, [], []
            releases, self._releases = self._releases, []
            load = await call(
                self.handle,
                EngineActor.send,
                self.session,
                fresh,
                requests,
                cancels,
                releases,
                self._demands(),
            )
            self._unconfirmed -= sum(len(request.seeds) for request in requests)
            if fresh:
                self._listener.on_load(self, load)
            fresh = False
            self._to_poll.set()
            if self._to_send.is_set():
                # Requests are trickling in, as a gateway's do, and a call costs the same for many.
                await asyncio.sleep(_GATHER_S)

    async def _receive(self) -> None:
        await self._to_poll.wait()
        pace = Pace(0.0, 1)
        while True:
            batch = await call(self.handle, EngineActor.poll, self.session, *pace, self._demands())
            pace = self._listener.on_outputs(self, batch)

    def _demands(self) -> Demands:
        if (each := self._listener.demands(self.engine)) != self._reported.each:
            self._reported = Demands(self._reported.serial + 1, each)
        return self._reported
