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
from typing import Any, NamedTuple

from rollout.client.sample import Sample, engine_request
from rollout.common.tasks import BackgroundTasks
from rollout.engine.actor import EngineActor
from rollout.protocol.calls import call
from rollout.protocol.messages import EngineRequest
from rollout.protocol.outputs import OutputBatch

_GATHER_S = 0.015


class Pace(NamedTuple):
    """When the client wants its next `OutputBatch`."""

    interval_s: float
    low: int
    """It wants it sooner if the engine has fewer of its samples than this."""


class EngineConnection:
    """Sends samples to one engine, and polls for their tokens. The dispatcher decides what a failure means."""

    def __init__(
        self,
        engine: str,
        handle: Any,
        on_outputs: Callable[[EngineConnection, OutputBatch], Pace],
        on_failure: Callable[[EngineConnection, BaseException], None],
    ) -> None:
        self.engine, self.handle, self.session = engine, handle, uuid.uuid4().hex
        self.samples: dict[int, Sample] = {}
        self.others = 0
        """How many requests other clients had on the engine, when it last reported."""
        self._on_outputs = on_outputs
        self._ids = itertools.count()
        self._requests: list[EngineRequest] = []
        self._cancels: list[int] = []
        self._unconfirmed = 0
        self._to_send, self._to_poll = asyncio.Event(), asyncio.Event()
        self._tasks = BackgroundTasks(partial(on_failure, self))
        self._tasks.spawn(self._send())
        self._tasks.spawn(self._receive())

    def add(self, samples: list[Sample], stamp: int) -> None:
        numbered = {next(self._ids): sample for sample in samples}
        self.samples |= numbered
        self._requests.append(engine_request(numbered, stamp))
        self._unconfirmed += len(samples)
        self._to_send.set()

    def cancel(self, chosen: Callable[[Sample], bool]) -> None:
        if ids := [number for number, sample in self.samples.items() if chosen(sample)]:
            self._cancels += ids
            self._to_send.set()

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
            active = await call(self.handle, EngineActor.send, self.session, fresh, requests, cancels)
            self._unconfirmed -= sum(len(request.seeds) for request in requests)
            if fresh:
                self._note_load(active)
            fresh = False
            self._to_poll.set()
            if self._to_send.is_set():
                # Requests are trickling in, as a gateway's do, and a call costs the same for many.
                await asyncio.sleep(_GATHER_S)

    async def _receive(self) -> None:
        await self._to_poll.wait()
        pace = Pace(0.0, 1)
        while True:
            batch = await call(self.handle, EngineActor.poll, self.session, *pace)
            pace = self._on_outputs(self, batch)
            self._note_load(batch.active)

    def _note_load(self, active: int) -> None:
        if not self._unconfirmed:  # otherwise it is unknown how many of `active` are ours
            self.others = max(active - len(self.samples), 0)
