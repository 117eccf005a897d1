"""Which engine gets the next samples. Pure.

Samples wait in the client until an engine has room, so a long-tailed batch is spread by what engines really
have left to do, and not by a guess made at the start.
"""

from __future__ import annotations

from collections.abc import Mapping

_SLACK = 1.25
"""How far above its fair share an engine may go to keep a prompt's samples together."""


def window(max_num_seqs: int) -> int:
    """The requests to keep on an engine: all that it can run, and some ready to take a finished one's place."""
    return max_num_seqs + max(2, max_num_seqs // 4)


def route(
    size: int,
    loads: Mapping[str, int],
    limit: int,
    backlog: int,
    shares_prefix: bool,
    prefer: str | None = None,
) -> tuple[str, int] | None:
    """The engine for a prompt's `size` samples, and how many of them it takes. None if all are full.

    `backlog` counts every waiting sample, these included.
    """
    if prefer is not None and prefer in loads and loads[prefer] < 2 * limit:
        return prefer, min(size, limit)
    engine = min(loads, key=loads.__getitem__, default=None)
    if engine is None or (load := loads[engine]) >= limit:
        return None
    fair = (sum(loads.values()) + backlog) / len(loads)
    idle_others = sum(not other for other in loads.values()) - (not load)
    if shares_prefix and size <= min(limit, backlog - idle_others) and load + size <= fair * _SLACK:
        return engine, size
    return engine, max(1, min(size, int(fair) - load, limit - load))
