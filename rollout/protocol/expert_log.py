"""Keeps the experts of a sample's positions, as each of its tokens saw them. Pure.

A position is routed anew each time that its KV is computed again: after a sync, a preemption or a failover, or for a
later turn. Its first routing stays in `routed_experts`, and each change becomes a `Rerouting`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from rollout.types import Experts, Rerouting

_SPLIT_BYTES = 1024
"""Unchanged rows between two changes are kept with them if they take less, since a `Rerouting` has its own cost."""


def apply(experts: Experts, changes: Iterable[Rerouting]) -> Experts:
    """`experts` after the changes. It is copied only if there are any."""
    for number, (_, start, rows) in enumerate(changes):
        experts = experts if number else experts.copy()
        experts[start : start + len(rows)] = rows[: max(len(experts) - start, 0)]
    return experts


def _changes(index: int, start: int, old: Experts, new: Experts) -> Iterator[Rerouting]:
    """Both have the rows from the position `start` on, and may end at different ones."""
    count = min(len(old), len(new))
    if len(changed := np.flatnonzero((old[:count] != new[:count]).any((1, 2)))):
        gaps = np.flatnonzero((np.diff(changed) - 1) * new[0].nbytes >= _SPLIT_BYTES)
        for first, last in zip(changed[[0, *gaps + 1]].tolist(), changed[[*gaps, -1]].tolist(), strict=True):
            yield Rerouting(index, start + first, new[first : last + 1].copy())


@dataclass(slots=True, eq=False)
class PathRouting:
    """The experts of an agent's context at the end of a turn: what that turn added to its `parent`'s, and changed."""

    parent: PathRouting | None
    start: int
    rows: Experts
    """The first rows of the positions from `start` on, which the parent does not have."""
    changes: list[Rerouting]
    """Their `index` counts in the turn."""
    routed_by: bytes
    """The scheduler's note on the latest rows. It grows with the path, so only the last turn keeps it."""

    @classmethod
    def after(cls, parent: PathRouting | None, turn: TurnRouting, rerouted: list[Rerouting]) -> PathRouting:
        known = parent.length if parent else 0
        changes = _changes(0, turn.start, parent.latest(turn.start), turn.rows) if parent else ()
        if parent:
            parent.routed_by = b""
        return cls(
            parent, known, turn.rows[known - turn.start :].copy(), [*changes, *rerouted], turn.routed_by
        )

    @property
    def length(self) -> int:
        return self.start + len(self.rows)

    def latest(self, start: int = 0) -> Experts:
        """The rows from `start` on, as its last token saw them. It reads only the turns that reach so far."""
        turns = [self]
        while turns[-1].start > start and turns[-1].parent:
            turns.append(turns[-1].parent)
        rows = np.concatenate([turn.rows[max(start - turn.start, 0) :] for turn in reversed(turns)])
        for _, first, changed in (change for turn in reversed(turns) for change in turn.changes):
            within = changed[max(start - first, 0) :]
            rows[max(first - start, 0) :][: len(within)] = within
        return rows


@dataclass(frozen=True, slots=True, eq=False)
class TurnRouting:
    """A turn's `routed_experts` until they are read. Before `start` they are those of the turn that it follows."""

    before: PathRouting | None
    start: int
    rows: Experts
    routed_by: bytes

    def __call__(self) -> Experts:
        earlier = [self.before.latest()[: self.start]] if self.before and self.start else []
        return np.concatenate([*earlier, self.rows])


class RoutingLog:
    """The experts of one sample's positions.

    Takes rows in the order in which they were computed. After a gap it gives nothing, since it cannot be whole. The
    first rows may begin anywhere within those of the turn that came `before`.
    """

    __slots__ = ("_before", "_parts", "_whole", "length", "rerouted", "routed_by", "start")

    def __init__(self, before: PathRouting | None = None) -> None:
        self._before, self._parts, self._whole = before, list[Experts](), True
        self.start = self.length = before.length if before else 0
        self.rerouted: list[Rerouting] = []
        self.routed_by = b""

    def write(self, index: int, start: int, rows: Experts | None) -> None:
        """From token `index` on, the positions from `start` have these rows."""
        if rows is None or start > self.length:
            self._whole = False
        if rows is None or not self._whole:
            return
        if not self._parts:
            self.start = self.length = start
        elif start < self.length:
            if self.start:
                self._parts, self.start = [TurnRouting(self._before, self.start, self._joined(), b"")()], 0
            self.rerouted += _changes(index, start, apply(self._joined(), self.rerouted)[start:], rows)
        self._parts.append(rows[self.length - start :])
        self.length += len(self._parts[-1])

    def first(self) -> TurnRouting | None:
        """Each position's first row."""
        if not self._whole or not self._parts:
            return None
        return TurnRouting(self._before, self.start, self._joined(), self.routed_by)

    def _joined(self) -> Experts:
        self._parts = [np.concatenate(self._parts)]
        return self._parts[0]
