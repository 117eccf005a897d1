"""Counts the tokens that an engine prefills, and by cause those whose KV had been computed before. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

from scheduler_ext.timings import Prefilled

Loss = Literal["sync", "eviction", "preemption", "failover"]
COUNTERS = (
    "prefill_tokens",
    "recomputed_tokens",
    *(f"recomputed_by_{cause}" for cause in get_args(Loss)),
    "partial_block_tokens",
)


@dataclass(slots=True)
class _Lost:
    """A request's first `tokens` have been computed before."""

    tokens: int
    cause: Loss
    cacheable: int
    """Of those. The rest end a turn in mid-block, and vLLM caches only whole blocks."""


class Prefills:
    """Follows each request from its admission to the end of its prefill."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(COUNTERS, 0)
        self.left: dict[str, range] = {}
        """The positions that each request has yet to prefill."""
        self._lost: dict[str, _Lost] = {}

    def lost(self, request_id: str, tokens: int, cause: Loss, block_size: int = 1) -> None:
        self.left.pop(request_id, None)
        if tokens > 0 and (request_id not in self._lost or tokens >= self._lost[request_id].tokens):
            self._lost[request_id] = _Lost(tokens, cause, tokens - tokens % block_size)

    def admitted(self, request_id: str, cached: int, tokens: int) -> None:
        self.left[request_id] = range(cached, tokens)

    def scheduled(self, tokens: Mapping[str, int]) -> list[Prefilled]:
        counts, prefills = self.counts, []
        for request_id, left in list(self.left.items()):
            now, again = left[: tokens.get(request_id, 0)], 0
            counts["prefill_tokens"] += len(now)
            if lost := self._lost.get(request_id):
                again = len(range(now.start, min(now.stop, lost.cacheable)))
                counts["recomputed_tokens"] += again
                counts[f"recomputed_by_{lost.cause}"] += again
                counts["partial_block_tokens"] += len(range(now.start, min(now.stop, lost.tokens))) - again
            self.left[request_id] = left[len(now) :]
            if len(now) == len(left):
                self.forget(request_id)
            if now:
                prefills.append(Prefilled(request_id, len(now), again, len(now) == len(left)))
        return prefills

    def forget(self, request_id: str) -> None:
        self.left.pop(request_id, None)
        self._lost.pop(request_id, None)
