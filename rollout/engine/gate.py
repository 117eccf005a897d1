"""Keeps an engine's outputs from its clients while its weights are being read back."""

from __future__ import annotations

from typing import Any

from rollout.engine.requests import RequestManager
from rollout.protocol.messages import Digests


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

    def open(self, version: int, digest: Digests) -> None:
        """The weights of `version` have passed, so deliver what they sampled."""
        self._manager.set_digest(version, digest)
        held, self._held = self._held or [], None
        for output in held:
            self._manager.deliver(*output)

    def discard(self) -> None:
        """The weights have failed. Every sample goes back to its client, without the tokens that were held."""
        self._manager.withdraw()
        self._held = None
