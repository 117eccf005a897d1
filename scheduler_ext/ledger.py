"""Checks, step by step, that each request committed exactly what the worker sampled for it.

A frame is one request's share of one step. A request's receipt carries its committed tokens to the client,
which checks that it received the same ones.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, chain, repeat
from typing import NamedTuple

_CLOSED: list[int] = []  # stands in for a request that ended while its frame was in flight


class Finding(NamedTuple):
    """Why a request cannot be trusted, from which of its output tokens on."""

    error: str
    position: int
    doubts_tokens: bool = True
    """False if the request only cannot go on, and nothing is wrong with how its tokens were handled."""


class Step(NamedTuple):
    """One step's frames, taken before the scheduler acts on them, since it trims them in place."""

    sampled: list[int]
    """All frames end to end. A list for each would keep the garbage collector busy."""
    request_ids: Sequence[str]
    frame_ends: list[int]
    committed: list[list[int]]
    starts: list[int]


class Ledger:
    """Compares what the worker sampled with what the scheduler committed. `begin` and `check` surround a step."""

    def __init__(self) -> None:
        self._committed: dict[str, list[int]] = {}

    def open(self, request_id: str, committed: list[int]) -> None:
        """Start tracking a request. `committed` must be the same list object that the scheduler appends to."""
        self._committed[request_id] = committed

    def close(self, request_id: str) -> None:
        del self._committed[request_id]

    def begin(self, request_ids: Sequence[str], sampled: Sequence[list[int]]) -> Step:
        committed = list(map(self._committed.get, request_ids, repeat(_CLOSED)))
        frame_ends = list(accumulate(map(len, sampled))) or [0] * len(request_ids)
        starts = list(map(len, committed))
        return Step(list(chain.from_iterable(sampled)), request_ids, frame_ends, committed, starts)

    def check(
        self, step: Step, discarded: Container[str], stopped: Container[str]
    ) -> Iterator[tuple[str, Finding]]:
        """Yield a finding for each request that did not commit what was sampled for it.

        A `discarded` frame must commit nothing. A request that `stopped` may leave out the end of its frame.
        """
        frames, frame_start = step.sampled, 0
        rows = zip(step.request_ids, step.frame_ends, step.committed, step.starts, strict=True)
        for request_id, frame_end, committed, start in rows:
            sampled = [] if request_id in discarded else frames[frame_start:frame_end]
            frame_start = frame_end
            if committed[start:] == sampled or committed is _CLOSED:
                continue
            added = committed[start:]
            shared = min(len(added), len(sampled))
            agreed = next((i for i in range(shared) if added[i] != sampled[i]), shared)
            if request_id in stopped and 0 < agreed == len(added):
                continue
            position = min(start + agreed, len(committed))
            yield request_id, Finding(_describe(position, sampled[agreed:], added[agreed:]), position)


def _describe(position: int, sampled: list[int], committed: list[int]) -> str:
    if not committed:
        return f"ledger: token {position} was lost: the worker sampled {sampled}, and none was committed"
    if not sampled:
        return f"ledger: token {position} is extra: {committed} was committed, and none was due"
    return f"ledger: token {position} differs: the worker sampled {sampled}, and {committed} was committed"
