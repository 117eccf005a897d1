"""Writes series to Ray's Prometheus endpoint."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Counter, Gauge

from rollout.cluster import ray_internals
from rollout.protocol.metrics import Histogram


class Exporter:
    """Exports the metrics of a table, each as `ray_PREFIX_NAME` with a `service` label.

    The table has each one's description, and then the names of its labels. Ray drops a gauge or a histogram that is
    not set again.
    """

    def __init__(self, prefix: str, service: str, table: Mapping[str, tuple[str, ...]]) -> None:
        self._prefix, self._service, self._table = prefix, service, table
        self._metrics: dict[str, Any] = {}

    def count(self, name: str, amount: float, *labels: str) -> None:
        """Prometheus sees a counter's first event as a rise only if it has seen it at 0."""
        counter, tags = self._metric(Counter, name), self._tags(name, labels)
        if amount > 0:
            counter.inc(amount, tags)
        else:
            ray_internals.export_zero(counter, tags)

    def set(self, name: str, value: float, *labels: str) -> None:
        self._metric(Gauge, name).set(value, self._tags(name, labels))

    def set_histogram(self, name: str, histogram: Histogram, *labels: str) -> None:
        """Writes a histogram's three series as gauges.

        Ray's own histograms take their sum from the buckets' midpoints, have no series before their first value, and
        cost the node's agent a call for each value.
        """
        tags, buckets = self._tags(name, labels), self._metric(Gauge, name, "_bucket", "le")
        bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
        counts = list(itertools.accumulate(histogram.counts))
        # From the top, so that they rise from bucket to bucket even if Ray reads them meanwhile.
        for bound, count in zip(reversed(bounds), reversed(counts), strict=True):
            buckets.set(count, tags | {"le": bound})
        self._metric(Gauge, name, "_count").set(counts[-1], tags)
        self._metric(Gauge, name, "_sum").set(histogram.total, tags)

    def _tags(self, name: str, labels: tuple[str, ...]) -> dict[str, str]:
        return dict(zip(self._table[name][1:], labels, strict=True), service=self._service)

    def _metric(self, kind: type, name: str, suffix: str = "", *more_labels: str) -> Any:
        if name + suffix not in self._metrics:
            text, *labels = self._table[name]
            keys = "service", *labels, *more_labels
            self._metrics[name + suffix] = kind(f"{self._prefix}_{name}{suffix}", text, keys)
        return self._metrics[name + suffix]
