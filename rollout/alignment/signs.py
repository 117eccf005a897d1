"""Counts a run's short outputs and finish reasons, and compares the counts with a control run's."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from rollout.types import ENVIRONMENT_VERSION, FinishReason, Trajectory

LENGTHS = (32, 64, 128, 256)
SIGNIFICANCE = 1e-3


@dataclass(frozen=True)
class Sign:
    """How many of a run's outputs are under some length, or have some finish reason.

    Example:
        suspicious = [sign.name for sign in fleet_signs(trajectories, control) if sign.flagged]
    """

    name: str
    """`under 32` and so on, or a finish reason."""
    count: int
    total: int
    control_count: int | None = None
    control_total: int | None = None
    p_value: float | None = None
    """From a two-sided Fisher's exact test against the control. None without a control."""

    @property
    def flagged(self) -> bool:
        return self.p_value is not None and self.p_value < SIGNIFICANCE


def fleet_signs(
    trajectories: Iterable[Trajectory], control: Iterable[Trajectory] | None = None
) -> list[Sign]:
    return OutputCounts(trajectories).signs(OutputCounts(control or ()))


class OutputCounts:
    """A run's short outputs and finish reasons, counted one trajectory at a time."""

    def __init__(self, trajectories: Iterable[Trajectory] = ()) -> None:
        self.total = 0
        self._counts = Counter(dict.fromkeys([*(f"under {n}" for n in LENGTHS), *get_args(FinishReason)], 0))
        for sample in trajectories:
            self.add(sample)

    def add(self, sample: Trajectory) -> None:
        length = len(sample._stored("token_ids")) - sample._stored("versions").count(ENVIRONMENT_VERSION)
        names = [sample.finish_reason, *(f"under {limit}" for limit in LENGTHS if length < limit)]
        self._counts.update(name for name in names if name in self._counts)
        self.total += 1

    def signs(self, control: OutputCounts) -> list[Sign]:
        if not control.total:
            return [Sign(name, count, self.total) for name, count in self._counts.items()]
        pairs = {
            name: (n, self.total, control._counts[name], control.total) for name, n in self._counts.items()
        }
        return [Sign(name, *counts, _fisher(*counts)) for name, counts in pairs.items()]


def _fisher(count: int, total: int, other: int, other_total: int) -> float:
    both = count + other

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    def log_chance(ours: int) -> float:
        ways = log_choose(total, ours) + log_choose(other_total, both - ours)
        return ways - log_choose(total + other_total, both)

    seen = log_chance(count) + 1e-7
    chances = map(log_chance, range(max(0, both - other_total), min(both, total) + 1))
    return min(1.0, sum(math.exp(chance) for chance in chances if chance <= seen))
