"""Checks that a hybrid model under speculation goes on from the recurrent state after each request's last token. Pure.

A step leaves a state for its token and for each draft, and the next step picks one by the count that was accepted.
With a wrong count the model is fed the right tokens, and reads a state that lacks some or has rejected ones.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import NamedTuple

from scheduler_ext.ledger.steps import Inputs, LedgerStep


class _Last(NamedTuple):
    """A request's last step."""

    accepted: int
    end: int
    """The position after the last one that it was fed."""


class AcceptedCounts:
    """Checks a hybrid model's counts of accepted drafts.

    `block` is the tokens between two cached states, or None without prefix caching.

    At a block's edge vLLM moves the chosen state to the first slot, and the count is then 1.
    """

    def __init__(self, block: int | None) -> None:
        self._block = block
        self._last: dict[str, _Last] = {}

    def forget(self, request_id: str) -> None:
        """Call it when a request ends, or begins a prefill."""
        self._last.pop(request_id, None)

    def check(self, step: LedgerStep, inputs: Inputs, skipped: Container[str]) -> Iterator[tuple[str, str]]:
        """Yield each request whose count was wrong, and how."""
        assert inputs.counts is not None
        firsts, sizes = inputs.positions[inputs.starts[:-1]].tolist(), step.sizes.tolist()
        ends, used = (inputs.positions[inputs.starts[1:] - 1] + 1).tolist(), inputs.counts.T.tolist()
        for request_id, first, end, size, counts in zip(
            step.request_ids, firsts, ends, sizes, used, strict=True
        ):
            if request_id in skipped:
                continue
            last, self._last[request_id] = self._last.get(request_id), _Last(max(size, 1), end)
            for got, due in zip(counts, (1, 1) if last is None else self._due(last, first, end), strict=True):
                if got != due:
                    yield (
                        request_id,
                        f"the model picked its recurrent state by an accepted count of {got}, in place of {due}",
                    )
                    break

    def _due(self, last: _Last, first: int, end: int) -> tuple[int, int]:
        """The count before vLLM moves states to new blocks, and after."""
        if (block := self._block) is None:
            return last.accepted, last.accepted
        before = 1 if first == last.end and not first % block else last.accepted
        return before, before if (end - 1) // block == (last.end - 1) // block else 1
