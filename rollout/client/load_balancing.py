"""Which engine gets the next samples. Pure.

Samples wait in the client until an engine has room, so a long-tailed batch is spread by what engines really
have left to do, and not by a guess made at the start.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable

_SLACK = 1.25
"""How far above its fair share an engine may go to keep a prompt's samples together."""


def window(max_num_seqs: int) -> int:
    """The requests to keep on an engine: all that it can run, and some ready to take a finished one's place."""
    return max_num_seqs + max(2, max_num_seqs // 4)


class Loads:
    """The requests on each engine, kept so that placing a prompt costs the same in a fleet of any size."""

    def __init__(self, of: dict[str, int]) -> None:
        self.of, self.total = of, sum(of.values())
        self.idle = sum(not load for load in of.values())
        self._heap = [(load, place, engine) for place, (engine, load) in enumerate(of.items())]
        heapq.heapify(self._heap)

    def among(self, engines: Iterable[str]) -> Loads:
        return Loads({engine: self.of[engine] for engine in engines})

    def add(self, engine: str, count: int) -> None:
        self.idle -= not self.of[engine]
        self.of[engine] += count
        self.total += count

    def least(self) -> str | None:
        """Loads only grow, so an outdated entry is too low, and can wait until it comes to the top."""
        while self._heap:
            load, place, engine = self._heap[0]
            if load == self.of[engine]:
                return engine
            heapq.heapreplace(self._heap, (self.of[engine], place, engine))
        return None


def route(
    size: int,
    loads: Loads,
    limit: int,
    backlog: int,
    shares_prefix: bool,
    prefer: str | None = None,
) -> tuple[str, int] | None:
    """The engine for a prompt's `size` samples, and how many of them it takes. None if all are full.

    `backlog` counts every waiting sample, these included.
    """
    if prefer is not None and prefer in loads.of and loads.of[prefer] < 2 * limit:
        return prefer, min(size, limit)
    engine = loads.least()
    if engine is None or (load := loads.of[engine]) >= limit:
        return None
    fair = (loads.total + backlog) / len(loads.of)
    idle_others = loads.idle - (not load)
    if shares_prefix and size <= min(limit, backlog - idle_others) and load + size <= fair * _SLACK:
        return engine, size
    return engine, max(1, min(size, int(fair) - load, limit - load))
