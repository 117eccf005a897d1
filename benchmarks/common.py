"""Interleaving, summaries and set-up that the benchmarks share."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def interleave(rivals: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Run each rival once a round, in an order that turns, after one round that is thrown away."""
    names = list(rivals)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(-1, rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            value = rivals[name]()
            if number >= 0:
                results[name].append(value)
    return results


def spread(values: Sequence[float]) -> dict[str, float]:
    figures = {"median": statistics.median(values), "min": min(values), "max": max(values)}
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def ratio(ours: Sequence[float], theirs: Sequence[float], **target: float) -> dict[str, Any]:
    """Round by round. `target` is `at_least=` or `at_most=`, and is judged on the median."""
    return judged(spread([a / b for a, b in zip(ours, theirs, strict=True)]), **target)


def judged(figures: dict[str, Any], **target: float) -> dict[str, Any]:
    if not target:
        return figures
    met = target.get("at_least", -float("inf")) <= figures["median"] <= target.get("at_most", float("inf"))
    return figures | target | {"met": met}


def random_prompts(count: int, length: int, seed: int | None = None) -> list[list[int]]:
    """Unseeded by default, so that no round finds an earlier one's prompts in the prefix cache."""
    rng = random.Random(seed)
    return [[rng.randrange(10, 250) for _ in range(length)] for _ in range(count)]
