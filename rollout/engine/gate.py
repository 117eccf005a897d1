"""Reads an engine's weights back after each load, and keeps its outputs from its clients meanwhile.

The engine has resumed by then, so the check costs the pause nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from typing import TYPE_CHECKING, Any

from rollout.engine.pause import EngineWeights, PauseControl
from rollout.engine.requests import RequestManager
from rollout.errors import SyncError, one_line
from rollout.protocol.messages import Committed, Digests

if TYPE_CHECKING:
    from rollout.engine.core import VllmCore
    from rollout.engine.loader import WeightLoader

log = logging.getLogger(__name__)


class OutputGate:
    """Stands between the engine core and the `RequestManager`. The engine decodes whether it is open or not."""

    def __init__(self, manager: RequestManager) -> None:
        self._manager = manager
        self._held: list[tuple[Any, ...]] | None = None

    def deliver(self, *output: Any) -> None:
        """Takes the arguments of `RequestManager.deliver`."""
        if self._held is None:
            self._manager.deliver(*output)
        else:
            self._held.append(output)

    def close(self) -> None:
        """Call it while the engine is paused. Whatever it still holds was never cleared for delivery."""
        if self._held is not None:
            self.discard()
        self._held = []

    def open(self, version: int, digest: Digests, step: int | None = None) -> None:
        """The weights of `version` have passed, so deliver what they sampled."""
        self._manager.set_digest(version, digest)
        self._manager.set_step(version, step)
        held, self._held = self._held or [], None
        for output in held:
            self._manager.deliver(*output)

    def discard(self) -> None:
        """The weights have failed. Every sample goes back to its client, without the tokens that were held."""
        self._manager.withdraw()
        self._held = None


class ReadBackGuard:
    """Opens the gate once the weights have passed read-back, and takes the engine out of service if they fail."""

    def __init__(
        self,
        core: VllmCore,
        loader: WeightLoader,
        gate: OutputGate,
        weights: EngineWeights,
        pause: PauseControl,
        engine_id: str,
    ) -> None:
        self.failures = 0
        self.error: str | None = None
        """Why the weights that were last loaded failed, if they did."""
        self._core, self._loader, self._gate = core, loader, gate
        self._weights, self._pause, self._id = weights, pause, engine_id
        self._task: asyncio.Task[None] | None = None

    def start(self, target: Committed) -> None:
        """Call it while the engine is paused, once its workers have begun to read."""
        self._gate.close()
        self.error, self._task = None, asyncio.create_task(self._run(target))

    async def wait(self) -> None:
        """Afterwards the gate is open, or the weights are no longer valid."""
        if self._task is not None:
            await asyncio.shield(self._task)

    async def _run(self, target: Committed) -> None:
        try:
            digest = await self._pause.within_deadline(self._loader.read_back(target.manifest))
        except Exception as error:  # noqa: BLE001 - weights that were not seen to be right are not served
            self._weights.valid, self._weights.key = False, None
            if not self._core.dead:  # or else its samples fail over, and the gate never opens
                await self._withdraw(target.version, error)
        else:
            self._gate.open(target.version, digest, target.step)

    async def _withdraw(self, version: int, error: Exception) -> None:
        cause = f"{error.peer}: {error.cause}" if isinstance(error, SyncError) else one_line(error)
        self.error = f"version {version} failed read-back: {cause}"
        self.failures += 1
        log.error("%s: %s", self._id, self.error)
        with contextlib.suppress(Exception):  # if the core cannot be paused, the gate stays closed
            await self._pause.pause(True)
            self._gate.discard()
