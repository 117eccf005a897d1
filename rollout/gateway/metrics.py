"""What a gateway or a trainer's endpoint measures, for its `metrics()` and for the controller."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rollout.protocol.metrics import Measurements, Series
from rollout.types import GatewayStatus

OTHER = "other"
"""The route of each request that does not sample."""
_ERRORS = ("bad_request", "busy", "service", "hung_up")
_FORKS = (
    "retry choices branch new_chat new_prompt cut_off edited rewritten tools model template aborted error"
)
_BAD_CALLS = "cut_off malformed bad_arguments unknown_tool"
_RECENT = 1024


@dataclass(slots=True)
class HttpExchange:
    """One HTTP request and its answer."""

    route: str = OTHER
    status: int | None = None
    """The answer's or, if that failed after it had begun, the failure's. None if the client hung up."""
    began: float = field(default_factory=time.monotonic)
    first_event_at: float | None = None

    @property
    def error(self) -> str | None:
        if self.status is None:
            return "hung_up"
        if self.status < 400:
            return None
        return "busy" if self.status == 429 else "service" if self.status >= 500 else "bad_request"


class GatewayMetrics:
    """Safe from any thread. `stats` is `Gateway.stats`, and None for an endpoint, which has no sessions."""

    def __init__(self, url: str, stats: Callable[[], Mapping[str, Any]] | None = None) -> None:
        self._server: Literal["gateway", "endpoint"] = "gateway" if stats else "endpoint"
        self._url, self._stats = url, stats
        self._lock = threading.Lock()
        self._active = 0
        self._totals = Counter({("errors", cause): 0 for cause in _ERRORS})
        self._reported = Counter[Series]()
        self._unreported = Measurements()
        self._recent = {name: deque[float](maxlen=_RECENT) for name in ("request", "first_event")}

    def add_routes(self, routes: Iterable[str]) -> None:
        """So that their series exist before their first request."""
        with self._lock:
            self._totals["requests", OTHER] = 0
            for route in routes:
                self._totals["requests", route] = 0
                for name in self._recent:
                    self._unreported.histogram(f"gateway_{name}_seconds", self._server, route)

    def samples(self, exchange: HttpExchange, route: str) -> None:
        with self._lock:
            self._active += exchange.route == OTHER
            exchange.route = route

    def ended(self, exchange: HttpExchange) -> None:
        """Only a request that sampled and was answered has a latency."""
        with self._lock:
            self._totals["requests", exchange.route] += 1
            self._active -= exchange.route != OTHER
            if exchange.error:
                self._totals["errors", exchange.error] += 1
            elif exchange.route != OTHER:
                for name, end in (("request", time.monotonic()), ("first_event", exchange.first_event_at)):
                    if end is not None:
                        self._recent[name].append(seconds := end - exchange.began)
                        series = f"gateway_{name}_seconds", self._server, exchange.route
                        self._unreported.histogram(*series).observe(seconds)

    def report(self) -> tuple[GatewayStatus, Measurements]:
        """Its state, and what it has measured since the last call."""
        sessions, totals = self._read()
        with self._lock:
            measured, self._unreported = self._unreported, Measurements()
            for (name, *labels), total in totals.items():
                # A session that is just ending is in no total for a moment.
                news = max(total - self._reported[name, *labels], 0)
                self._reported[name, *labels] += news
                measured.counts[f"gateway_{name}", self._server, *labels] = news
            return GatewayStatus(self._server, self._url, sessions, self._active), measured

    def flat(self, prefix: str) -> dict[str, float]:
        sessions, totals = self._read()
        figures = Counter[str]({"sessions_open": sessions} if self._stats else {})
        for (name, *labels), total in totals.items():
            figures[name] += total
            if labels and name != "requests":
                figures[f"{name}/{labels[0]}"] = total
        flat: dict[str, float] = dict(figures)
        with self._lock:
            flat["requests_active"] = self._active
            recent = {name: list(seconds) for name, seconds in self._recent.items() if seconds}
        for name, seconds in recent.items():
            flat[f"{name}_mean_s"] = sum(seconds) / len(seconds)
            flat[f"{name}_p50_s"], flat[f"{name}_p99_s"] = np.quantile(seconds, [0.5, 0.99])
        return {prefix + name: float(value) for name, value in flat.items()}

    def _read(self) -> tuple[int, dict[Series, int]]:
        """The open sessions, and every total."""
        with self._lock:
            totals: dict[Series, int] = {series: total for series, total in self._totals.items()}
        if self._stats is None:
            return 0, totals
        stats = self._stats()
        totals["sessions_closed",], totals["sessions_expired",] = stats["closed"], stats["expired"]
        totals["turns",] = stats["turns"]
        for name, causes in (("forks", _FORKS), ("bad_calls", _BAD_CALLS)):
            counts = dict.fromkeys(causes.split(), 0) | stats[name]
            totals |= {(name, cause): count for cause, count in counts.items()}
        return stats["open"], totals
