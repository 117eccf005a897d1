"""Learns how far runs grow beyond their prompts, and so what they will hold of the KV cache. Pure.

Short runs end first, so the lengths of those that have ended would promise too little. This counts, for each range of
lengths, the runs that ended in it and those that went past, as the Kaplan-Meier estimator does.
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

EDGES = [*range(0, 80, 8), *(round(80 * 1.1**step) for step in range(130))]
"""Bin `b` has the lengths above `EDGES[b - 1]`, up to `EDGES[b]`."""
_EDGES = np.array(EDGES, float)
_STARTS = np.append(0, _EDGES[:-1])
_LATER = ((_STARTS + _EDGES) / 2)[:, None] + _EDGES
"""For a run in each bin, its length once it has grown by each edge."""
_LATER_BIN = np.searchsorted(_EDGES, _LATER)
_MEMORY = 1024
"""Ended runs. After this many, the past counts half, since lengths change as the policy learns."""
_PRIOR_TURNS = 16


def bin_of(tokens: int) -> int:
    return min(bisect_left(EDGES, tokens), len(EDGES) - 1)


class Growth:
    """The lengths of one kind of run, none of which goes past the bin `last`.

    Until it knows better, it takes a single turn to stay as long as it is, since the engine can preempt one cheaply. It
    takes an agent to go on for 16 turns, each of a quarter of `max_tokens` until it has seen one. Before any request it
    expects the limit.
    """

    def __init__(self, last: int, has_turns: bool) -> None:
        self.last, self.has_turns = last, has_turns
        self.prompt = 0
        """The length of the latest first prompt."""
        self._ended, self._passed = np.zeros(last + 1), [0.0] * (last + 2)
        """`_passed` holds differences: its running sum is the count for each bin."""
        self.turn_tokens, self._turns = float(EDGES[last]), 0
        self._seen = self._ends = 0
        self._rebuild()

    def began(self, prompt: int, max_tokens: int) -> None:
        """A run asks for its first turn."""
        self.prompt = prompt
        if self.has_turns and not self._turns and self.turn_tokens != max_tokens / 4:
            self.turn_tokens = max_tokens / 4
            self._rebuild()

    def took_turn(self, tokens: int) -> None:
        """A reply and the observation after it came to this many tokens."""
        self._turns += 1
        self.turn_tokens += (tokens - self.turn_tokens) / self._turns
        if self._turns.bit_count() == 1:
            self._rebuild()

    def passed(self, start: int, end: int) -> None:
        """A run has gone from the bin `start` to `end`."""
        self._passed[start] += 1
        self._passed[end] -= 1
        self._count()

    def ended(self, at: int, count: int = 1) -> None:
        """A count of -1 takes back the end of a run that then went on."""
        self._ended[at] = max(self._ended[at] + count, 0)
        self._ends += 1
        if not self._ends % _MEMORY:
            self._ended, self._passed = self._ended / 2, [each / 2 for each in self._passed]
        if self._ends.bit_count() == 1:
            self._rebuild()
        self._count()

    def _count(self) -> None:
        self._seen += 1
        if self._seen >= self._due:
            self._rebuild()

    def _rebuild(self) -> None:
        self._due = self._seen + min(self._seen // 8 + 1, 4 * _MEMORY)
        ends, starts = _EDGES[: self.last + 1], _STARTS[: self.last + 1]
        # At this rate of ending, what runs hold stays level as they grow.
        horizon = max(_PRIOR_TURNS * self.turn_tokens * self.has_turns, 16)
        prior = np.where(ends > horizon, 1 - starts / np.maximum(ends, 1), 0)
        hazard = (self._ended + prior) / (self._ended + np.cumsum(self._passed[:-1]) + 1)
        reaches = np.zeros(len(EDGES) + 1)
        reaches[: self.last + 1] = np.maximum(np.cumprod(np.append(1, 1 - hazard[:-1])), 1e-300)
        rows = slice(self.last + 1)
        self.table: np.ndarray = _LATER[rows] * reaches[_LATER_BIN[rows]] / reaches[rows, None]
        """For a run in each bin, the tokens that it is expected to hold once every run has grown by each edge."""
        self.peaks: list[float] = self.table.max(1).tolist()
        self.median = max(EDGES[int((reaches >= 0.5).sum()) - 1], 1)
        if not self.has_turns and not self._ends:
            self.median = max(self.median, EDGES[self.last] // 2)
