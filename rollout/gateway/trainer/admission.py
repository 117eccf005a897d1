"""vLLM's pause, for engines that need none, and which of a trainer's requests are under way."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from rollout.gateway.call import Call
from rollout.gateway.errors import HttpError


class Admission:
    """Running requests decode on through a pause. New ones wait for the resume. It lives on the server's loop.

    They wait since a trainer may raise its own version at the pause, and label them with weights yet to come.
    """

    def __init__(self, hold_s: float) -> None:
        self.clear_cache: bool | None = None
        """What the pause asked of the syncs within it. None leaves it to the service's config."""
        self._hold_s, self._resumed, self._left = hold_s, asyncio.Event(), asyncio.Event()
        self._resumed.set()
        self._models: dict[Call, object] = {}
        """What each request that is held or running asked for."""
        self._running: set[Call] = set()

    @property
    def is_paused(self) -> bool:
        return not self._resumed.is_set()

    @property
    def held(self) -> int:
        return len(self._models) - len(self._running)

    def pause(self, clear_cache: bool | None) -> None:
        self.clear_cache = clear_cache
        self._resumed.clear()

    def resume(self) -> None:
        self.clear_cache = None
        self._resumed.set()

    async def admit(self, call: Call) -> None:
        """It counts from now until it is closed."""
        self._models[call], call.on_close = call.body.get("model"), lambda: self._leave(call)
        try:
            async with asyncio.timeout(self._hold_s):
                while self.is_paused:
                    await self._resumed.wait()
        except TimeoutError:
            cause = f"the endpoint has been paused for over sync.hold_timeout_s ({self._hold_s:g} s)"
            raise HttpError(503, f"{cause}: POST /resume") from None
        self._running.add(call)

    def is_in_use(self, model: str) -> bool:
        return model in self._models.values()

    async def until_unused(self, model: str) -> None:
        await self._until(lambda: not self.is_in_use(model))

    async def until_idle(self) -> None:
        running = set(self._running)
        await self._until(lambda: running.isdisjoint(self._running))

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._left.clear()
            await self._left.wait()

    def _leave(self, call: Call) -> None:
        del self._models[call]
        self._running.discard(call)
        self._left.set()
