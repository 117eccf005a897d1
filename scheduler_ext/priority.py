"""Picks the running requests that must make way for waiting ones of a higher priority. Pure.

vLLM orders its queue by priority, but admits a request only when a place and KV blocks are free.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Claim(NamedTuple):
    """A request, and the KV blocks that it holds or needs. As in vLLM, a lower `priority` goes first."""

    priority: int
    arrival: float
    blocks: int
    request_id: str


def victims(waiting: Sequence[Claim], running: Sequence[Claim], places: int, blocks: int) -> list[str]:
    """`places` and `blocks` are free now. The youngest of the lowest priority go first, and none goes in vain."""
    spare, chosen = sorted(running), list[str]()
    for claim in sorted(waiting):
        taken: list[Claim] = []
        while (places < 1 or blocks < claim.blocks) and spare and spare[-1].priority > claim.priority:
            taken.append(spare.pop())
            places, blocks = places + 1, blocks + taken[-1].blocks
        if places < 1 or blocks < claim.blocks:
            break
        chosen += [each.request_id for each in taken]
        places, blocks = places - 1, blocks - claim.blocks
    return chosen
