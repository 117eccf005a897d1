"""The client's session with one engine: one call open for sending, and one for receiving.

A connection that fails in any way is never used again. Its samples carry on from the tokens that did arrive, so a
reply that was lost costs some recomputation and no token.
"""

from __future__ import annotations

import asyncio
import itertools
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from rollout.client.sample import Sample, order_for
from rollout.protocol.messages import EngineRequest
from rollout.protocol.outputs import OutputBatch


class Pace(NamedTuple):
    """When the next tick is wanted."""

    interval_s: float
    low: int
    """Sooner, if the engine has fewer of this client's requests than this."""


class EngineConnection:
    def __init__(
        self,
        engine: str,
        handle: Any,
        on_tick: Callable[[EngineConnection, OutputBatch], Pace],
        on_failure: Callable[[EngineConnection, Exception], None],
    ) -> None:
        self.engine, self.handle, self.session = engine, handle, uuid.uuid4().hex
        self.samples: dict[int, Sample] = {}
        self.others = 0
        """Other clients' requests on the engine, when it last said."""
        self._on_tick, self._on_failure = on_tick, on_failure
        self._ids = itertools.count()
        self._orders: list[EngineRequest] = []
        self._cancels: list[int] = []
        self._unconfirmed = 0
        self._to_send, self._to_poll = asyncio.Event(), asyncio.Event()
        self._tasks = [asyncio.create_task(self._guarded(loop)) for loop in (self._send, self._receive)]

    def add(self, samples: list[Sample]) -> None:
        ids = list(itertools.islice(self._ids, len(samples)))
        self.samples.update(zip(ids, samples, strict=True))
        self._orders.append(order_for(samples, ids))
        self._unconfirmed += len(samples)
        self._to_send.set()

    def cancel(self, ids: list[int]) -> None:
        if ids:
            self._cancels += ids
            self._to_send.set()

    def close(self) -> list[Sample]:
        """Stop, and hand back the unfinished samples."""
        for task in self._tasks:
            task.cancel()
        samples, self.samples = list(self.samples.values()), {}
        return samples

    async def _send(self) -> None:
        fresh = True
        while True:
            await self._to_send.wait()
            self._to_send.clear()
            orders, cancels, self._orders, self._cancels = self._orders, self._cancels, [], []
            active = await self.handle.send.remote(self.session, fresh, orders, cancels)
            self._unconfirmed -= sum(len(order.samples) for order in orders)
            if fresh:
                self._learn(active)
            fresh = False
            self._to_poll.set()

    async def _receive(self) -> None:
        await self._to_poll.wait()
        pace = Pace(0.0, 1)
        while True:
            tick = await self.handle.poll.remote(self.session, *pace)
            pace = self._on_tick(self, tick)
            self._learn(tick.active)

    def _learn(self, active: int) -> None:
        if not self._unconfirmed:  # otherwise it is unknown how many of `active` are ours
            self.others = max(active - len(self.samples), 0)

    async def _guarded(self, loop: Callable[[], Any]) -> None:
        try:
            await loop()
        except Exception as error:  # noqa: BLE001 - the dispatcher decides what each failure means
            self._on_failure(self, error)
