"""How long an engine has been stalled. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_SIGNS_OF_PROGRESS = ("prefill_tokens", "steps")


class StallTimer:
    """Adds up the short intervals that `advance` is given, so that an actor which was frozen does not count that."""

    def __init__(self) -> None:
        self.stats: dict[str, Any] = {}
        """The scheduler's latest."""
        self._silent_s = self._stuck_s = 0.0

    @property
    def stalled_s(self) -> float:
        """For how long the core has not answered, or has had work and done none."""
        return max(self._silent_s, self._stuck_s)

    def advance(self, seconds: float, *, syncing: bool, has_work: bool) -> None:
        """A step of a sync has a deadline of its own, so no time counts during one."""
        self._silent_s = 0.0 if syncing else self._silent_s + seconds
        self._stuck_s = self._stuck_s + seconds if has_work and not syncing else 0.0

    def answered(self, stats: Mapping[str, Any]) -> None:
        self._silent_s = 0.0
        if any(stats.get(key) != self.stats.get(key) for key in _SIGNS_OF_PROGRESS):
            self._stuck_s = 0.0
        self.stats = dict(stats)
