"""What clients, gateways and engines measure for the controller, which exports it to Prometheus."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rollout.types import ClientStatus, GatewayStatus

Series = tuple[str, ...]
"""A metric's name, and then the values of its labels."""

_SECONDS = tuple(float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2, 3, 5))
_TOKENS = tuple(float(1 << power) for power in range(21))


@dataclass(slots=True)
class Histogram:
    """`counts[i]` values were above `bounds[i - 1]` and at most `bounds[i]`. The last count is of all larger ones."""

    bounds: tuple[float, ...]
    counts: list[int]
    total: float = 0.0

    @classmethod
    def named(cls, name: str) -> Histogram:
        """An empty one, with the buckets of the unit that ends its name."""
        bounds = _SECONDS if name.endswith("_seconds") else _TOKENS
        return cls(bounds, [0] * (len(bounds) + 1))

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.total += value * times

    def add(self, other: Histogram) -> None:
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


@dataclass
class Measurements:
    """Counters and histograms. A count of 0 says that its series exists."""

    counts: Counter[Series] = field(default_factory=Counter)
    histograms: dict[Series, Histogram] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.counts or self.histograms)

    def histogram(self, *series: str) -> Histogram:
        if (found := self.histograms.get(series)) is None:
            found = self.histograms[series] = Histogram.named(series[0])
        return found

    def add(self, other: Measurements) -> None:
        self.counts.update(other.counts)
        for series, histogram in other.histograms.items():
            self.histogram(*series).add(histogram)


class ClientReport(NamedTuple):
    """A client's part of a `Controller.watch` call."""

    id: str
    status: ClientStatus
    gateways: list[GatewayStatus]
    measured: Measurements
    """Since its last report."""
