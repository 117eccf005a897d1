"""Keeps the experts of a sample's positions, as each of its tokens saw them. Pure.

A position is routed anew each time that its KV is computed again: after a sync, a preemption or a failover, or for a
later turn. Its first routing stays in `routed_experts`, and each change becomes a `Rerouting`.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from rollout.types import Experts, Rerouting


def apply(experts: Experts, changes: Iterable[Rerouting]) -> Experts:
    """`experts` after the changes. It is copied only if there are any."""
    for number, (_, start, rows) in enumerate(changes):
        experts = experts if number else experts.copy()
        experts[start : start + len(rows)] = rows[: max(len(experts) - start, 0)]
    return experts


class RoutingLog:
    """The experts of one sample's positions.

    Takes rows in the order in which they were computed. After a gap it gives nothing, since it cannot be whole.
    """

    __slots__ = ("_length", "_parts", "_whole", "rerouted")

    def __init__(self) -> None:
        self._parts: list[Experts] = []
        self._length, self._whole = 0, True
        self.rerouted: list[Rerouting] = []

    def write(self, index: int, start: int, rows: Experts | None) -> None:
        """From token `index` on, the positions from `start` have these rows."""
        if rows is None or start > self._length:
            self._whole = False
        if rows is None or not self._whole:
            return
        if len(again := rows[: self._length - start]) and len(changed := self.changed(start, again)):
            first, end = int(changed[0]), int(changed[-1]) + 1
            self.rerouted.append(Rerouting(index, start + first, again[first:end].copy()))
        self._parts.append(rows[len(again) :])
        self._length += len(rows) - len(again)

    def changed(self, start: int, rows: Experts) -> Experts:
        """Which of these rows are new, or differ from the latest at their positions."""
        differs, known = np.ones(len(rows), np.bool_), self.first()
        if known is not None:
            known = apply(known, self.rerouted)[start : start + len(rows)]
            differs[: len(known)] = (known != rows[: len(known)]).any((1, 2))
        return np.flatnonzero(differs)

    def settle(self) -> None:
        """Keep only the latest rows. Call it while no sampled token has seen the earlier ones."""
        if (known := self.first()) is not None:
            self._parts, self.rerouted = [apply(known, self.rerouted)], []

    def first(self) -> Experts | None:
        """Each position's first row."""
        if not self._whole or not self._parts:
            return None
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
