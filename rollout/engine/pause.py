"""Pausing, resuming, sleeping and waking one engine.

The invariant: the engine runs only when no user's pause holds it, and its weights are complete and carry their
version. `EngineWeights.valid` is cleared before the first byte of a load and set after the version is, so no failure,
cancellation or stray resume in between can let a token out.

A sleeping engine is paused, and has given its memory up. It takes the weights' part back for a load, and keeps that
after a sync, since a wake is likely to follow.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar

from rollout.common.tasks import wait_awake
from rollout.errors import RolloutError
from rollout.protocol.messages import Committed, NoMemory, Pause

if TYPE_CHECKING:
    from rollout.engine.core import VllmCore
    from rollout.engine.loader import WeightLoader

T = TypeVar("T")


@dataclass
class EngineWeights:
    """What one engine's model holds."""

    committed: Committed = field(default_factory=Committed)
    """The last version that it served. A controller that has lost its state learns it again from this."""
    valid: bool = False
    """False at first too, until the controller has confirmed that the checkpoint is what to serve."""
    key: str | None = ""
    """Of the push that is loaded: empty for the checkpoint, None for a mixture."""
    offloaded: bool = False
    """They have been off the device since their last read-back."""
    has_checkpoint: bool = True
    """False if it started from a stand-in, which must never be served as version 0."""


class PauseControl:
    """Decides whether the engine core runs, from the users' pause, the weights and the engine's memory."""

    def __init__(
        self, core: VllmCore, loader: WeightLoader, weights: EngineWeights, timeout_s: float
    ) -> None:
        self.wanted = Pause()
        """The users' latest request."""
        self._core, self._loader, self._weights, self._timeout_s = core, loader, weights, timeout_s
        self._memory: Literal["none", "weights", "all"] = "all"
        self._slept = 0
        """The `sleep` of the last request that it freed its memory for."""
        self._lock = asyncio.Lock()

    @property
    def awake(self) -> bool:
        return not self.wanted.sleep and self._memory == "all"

    @property
    def has_weights(self) -> bool:
        return self._memory != "none"

    @property
    def running(self) -> bool:
        return self._weights.valid and self.awake and not self.wanted.paused

    @property
    def must_sleep_or_wake(self) -> bool:
        return self.wanted.sleep != self._slept

    async def pause(self, clear_cache: bool) -> None:
        """This is needed under a user's pause too, since that one cleared nothing."""
        async with self._lock:
            await self.within_deadline(self._core.pause(clear_cache))

    async def apply(self) -> None:
        """Resume the core, or pause it for the users. One with no valid weights stays as it is."""
        async with self._lock:
            if self._weights.valid:
                await self.within_deadline(self._core.resume() if self.running else self._core.pause(False))

    async def sleep(self) -> None:
        """It frees the memory even if it seems to hold none, since a cancelled step may have taken some."""
        self._slept = self.wanted.sleep
        async with self._lock:
            self._memory, self._weights.offloaded = "none", True
            await self.within_deadline(self._core.pause(True))
        await self._loader.free_memory()

    async def take_weights(self) -> None:
        """Get the weights' memory back, if a sleep has freed it."""
        if self._memory == "none":
            await self._loader.take_memory(False)
            self._memory = "weights"

    async def wake(self, read_back: Callable[[], Awaitable[object]]) -> None:
        """Get all the memory back. `read_back` starts the check of weights that have been off the device."""
        try:
            await self._loader.take_memory(True)
        except NoMemory:
            self._memory, self._weights.offloaded = "none", True
            raise
        self._memory = "weights"
        if self._weights.offloaded and self._weights.valid:
            await read_back()
        self._memory, self._slept = "all", 0

    async def within_deadline(self, call: Awaitable[T]) -> T:
        """Wait for a call to the core. vLLM's client fails on the reply to a cancelled one, so it is left to finish."""
        try:
            return await wait_awake(asyncio.shield(call), self._timeout_s)
        except TimeoutError:
            raise RolloutError(f"its engine core did not answer within {self._timeout_s:g} s") from None
