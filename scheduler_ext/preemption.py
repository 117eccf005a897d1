"""Which running requests make way for those of a higher priority, and what a cleared cache costs. Pure.

vLLM orders its queue by priority, but admits a request only when a place, KV blocks and its adapter's slot are free.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

_PATIENCE_STEPS = 8
"""If this many steps in a row have no room for a pending request, the cache is full of others that do progress."""


class RequestBlocks(NamedTuple):
    """A request, and the KV blocks that it holds or needs. As in vLLM, a lower `priority` goes first."""

    priority: int
    arrival: float
    blocks: int
    request_id: str
    adapter: str | None = None


def victims(
    waiting: Sequence[RequestBlocks],
    running: Sequence[RequestBlocks],
    places: int,
    blocks: int,
    slots: int = 0,
) -> list[str]:
    """`places` and `blocks` are free now, and adapters have `slots` in all.

    The youngest of the lowest priority go first, and none goes in vain.
    """
    spare, chosen = sorted(running), list[str]()
    in_slots: dict[str, int] = {}  # the most urgent priority of each adapter that runs
    for claim in reversed(spare):
        if claim.adapter is not None:
            in_slots[claim.adapter] = claim.priority
    for claim in sorted(waiting):
        taken: list[RequestBlocks] = []
        if claim.adapter is not None and claim.adapter not in in_slots and len(in_slots) >= slots:
            loser = max(in_slots, key=in_slots.__getitem__)
            if in_slots[loser] <= claim.priority:
                continue  # vLLM passes over it too
            del in_slots[loser]
            taken = [each for each in spare if each.adapter == loser]
            spare = [each for each in spare if each.adapter != loser]
            places, blocks = places + len(taken), blocks + sum(each.blocks for each in taken)
        while (places < 1 or blocks < claim.blocks) and spare and spare[-1].priority > claim.priority:
            taken.append(spare.pop())
            places, blocks = places + 1, blocks + taken[-1].blocks
        if places < 1 or blocks < claim.blocks:
            break
        chosen += [each.request_id for each in taken]
        places, blocks = places - 1, blocks - claim.blocks
        if claim.adapter is not None:
            in_slots[claim.adapter] = min(claim.priority, in_slots.get(claim.adapter, claim.priority))
    return chosen


def cached_tokens(requests: Sequence[Any], block_size: int) -> int:
    """How many tokens these running requests have KV for. A block that several share counts once."""
    tokens, blocks, distinct = 0, 0, set()
    for request in requests:
        computed = min(request.num_computed_tokens, request.num_tokens)
        hashes = request.block_hashes[: min(computed, request.num_prompt_tokens) // block_size]
        tokens, blocks = tokens + computed, blocks + len(hashes)
        distinct.update(hashes)
    return tokens - (blocks - len(distinct)) * block_size


class Recomputation:
    """Follows the requests that lost their KV to a cache reset, until each is about to get a token.

    A sync that clears the cache before the last one's recomputation has ended throws that work away. If every sync
    did, no request would ever get a token. So a sync first waits until nothing is `pending`.
    """

    def __init__(self) -> None:
        self.pending: set[str] = set()
        self._steps_without = 0

    def begin(self, request_ids: Collection[str]) -> None:
        self.pending.update(request_ids)
        self._steps_without = 0

    def scheduled(self, request_ids: Collection[str], still_prefilling: Container[str]) -> None:
        """Note a step. A frame that has been scheduled is delivered before any later pause takes hold."""
        if not self.pending or not request_ids:
            return
        served = self.pending.intersection(request_ids)
        self._steps_without = 0 if served else self._steps_without + 1
        self.pending -= {request_id for request_id in served if request_id not in still_prefilling}
        if self._steps_without >= _PATIENCE_STEPS:
            self.pending.clear()
