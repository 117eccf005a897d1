"""What clients and an engine tell each other about its KV cache. Sizes are in the cache's blocks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class KvCache(NamedTuple):
    """An engine's cache, and what a context takes of it. The default has room for anything."""

    blocks: int = 1 << 50
    per_token: float = 1.0
    """Over the layers that attend to the whole context."""
    per_request: int = 0
    """Recurrent layers' states, and the blocks that are only partly filled."""
    windows: tuple[tuple[int, float], ...] = ()
    """The length of each sliding window, and the blocks for a token within it."""
    caches_prefixes: bool = True

    def bounded(self, tokens: float, turn: float = 0) -> float:
        """What a context takes beside `per_token`. No other shares it, and it soon stops growing.

        What a window passes in a `turn` of so many tokens stays in the cache until that turn ends.
        """
        return self.per_request + sum(min(tokens, length + turn) * each for length, each in self.windows)


class Demand(NamedTuple):
    """What one client's runs of one priority claim of an engine."""

    priority: int
    peak: float = 0.0
    """The most that they are expected to hold at once, as they grow and end."""
    held: float = 0.0
    busy: float = 0.0
    """The contexts of those that are in a turn."""
    wanted: float = 0.0
    """By the first run that waits for room, if one does."""
    since: float = 0.0
    """When that run came to the head of its queue, by the wall clock."""


class Demands(NamedTuple):
    """A client's report to one engine. Ray does not keep calls in order, so the higher `serial` is the later."""

    serial: int = 0
    each: Sequence[Demand] = ()


class EngineLoad(NamedTuple):
    """An engine's report to one client."""

    active: int = 0
    """Requests from every client."""
    blocks: int = 1 << 50
    others: Sequence[Demand] = ()
    waiting: int = 0
    """Those of the `active` that it was not running, at its last look."""
    is_kv_full: bool = False
    """That is why they wait."""
    is_paused: bool = False
    step_s: tuple[float, ...] = (0.0, 0.0, 0.0)
    """Its totals of the scheduler's `STEP_TIMES`."""
