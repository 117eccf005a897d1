"""Counts a run's short outputs and finish reasons, and compares the counts with a control run's."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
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
    trajectories: Sequence[Trajectory], control: Sequence[Trajectory] | None = None
) -> list[Sign]:
    ours, total = _count(trajectories), len(trajectories)
    if not control:
        return [Sign(name, count, total) for name, count in ours.items()]
    theirs = _count(control)
    return [
        Sign(
            name, count, total, theirs[name], len(control), _fisher(count, total, theirs[name], len(control))
        )
        for name, count in ours.items()
    ]


def _count(trajectories: Sequence[Trajectory]) -> dict[str, int]:
    lengths = [len(sample.token_ids) - sample.versions.count(ENVIRONMENT_VERSION) for sample in trajectories]
    reasons = Counter(sample.finish_reason for sample in trajectories)
    counts = {f"under {limit}": sum(length < limit for length in lengths) for limit in LENGTHS}
    return counts | {reason: reasons[reason] for reason in get_args(FinishReason)}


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
