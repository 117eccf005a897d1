"""The service's figures, exported by the controller through Ray's Prometheus endpoint."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from ray.util.metrics import Counter, Gauge

from rollout.cluster import ray_internals
from rollout.controller.state import FleetState
from rollout.protocol.messages import Health

_ENGINE_COUNTERS = {
    "tokens": "Tokens generated",
    "prefill_tokens": "Context tokens computed, recomputation included",
    "preemptions": "Requests preempted",
    "drafts_proposed": "Draft tokens proposed",
    "drafts_accepted": "Draft tokens accepted",
    "recomputed_tokens": "Context tokens prefilled again, for any of the next four causes",
    "recomputed_by_sync": "Context tokens prefilled again after a sync or a sleep cleared their KV",
    "recomputed_by_eviction": "Context tokens prefilled again since a run lost its KV between turns",
    "recomputed_by_preemption": "Context tokens prefilled again after a preemption",
    "recomputed_by_failover": "Context tokens prefilled again after their engine failed or left",
    "partial_block_tokens": "Context tokens prefilled again since a turn ended in mid-block",
    "nonfinite_logits": "Samples that failed on NaN or infinite logits",
    "repairs": "Scheduler states repaired by a guard",
    "read_back_failures": "Loads after which the model did not hold the weights",
}
_ENGINE_GAUGES = {
    "tokens_per_second": "Tokens generated a second",
    "queue_depth": "Requests on the engine that are not running",
    "active_requests": "Requests on the engine",
    "kv_usage": "Share of the KV cache in use",
    "kv_claimed": "Share of the KV cache that runs are expected to need, in tool calls too",
    "draft_acceptance": "Share of draft tokens accepted since the engine started",
    "engine_version": "The weight version that the engine holds",
}
_COUNTERS = {
    "failovers": "Requests carried on after their engine failed",
    "ledger_findings": "Samples on which worker, scheduler and client disagreed",
    "syncs": "Syncs committed",
    "sync_failures": "Syncs that failed",
}
_GAUGES = {
    "version": "The committed weight version",
    "serving_engines": "Engines with whole weights",
    "restarts": "Replacement engines started",
    "client_queue_depth": "Samples waiting in clients for room on an engine",
    "sync_paused_seconds": "How long the last sync stopped generation",
}
_CLIENT_SILENCE_S = 10.0


class Metrics:
    """Turns the fleet's state and its engines' totals into Prometheus gauges and counters."""

    def __init__(self, service: str) -> None:
        def make(kind: type, table: dict[str, str], *tags: str) -> dict[str, Counter | Gauge]:
            made = {name: kind(f"rollout_{name}", text, ("service", *tags)) for name, text in table.items()}
            return {name: metric.set_default_tags({"service": service}) for name, metric in made.items()}

        self._counters = make(Counter, _COUNTERS) | make(Counter, _ENGINE_COUNTERS, "engine")
        self._gauges = make(Gauge, _GAUGES) | make(Gauge, _ENGINE_GAUGES, "engine")
        self._gauges |= make(Gauge, {"sync_phase_seconds": "Time in each phase of the last sync"}, "phase")
        self._adopted: set[str] = set()
        self._last: dict[str, tuple[float, Mapping[str, float]]] = {}
        self._backlogs: dict[str, tuple[float, int]] = {}
        self._last_sync: tuple[float, Mapping[str, float]] | None = None

    def adopt(self, engines: Iterable[str]) -> None:
        """Name the engines whose totals so far an earlier controller has counted."""
        self._adopted = set(engines)

    def count(self, name: str, amount: float = 1, **tags: str) -> None:
        """Prometheus sees a counter's first event as a rise only if it has seen it at 0."""
        if amount > 0:
            self._counters[name].inc(amount, tags)
        else:
            ray_internals.export_zero(self._counters[name], tags)

    def client(self, client: str, backlog: int, counts: Mapping[str, int]) -> None:
        self._backlogs[client] = time.monotonic(), backlog
        for name, amount in counts.items():
            self.count(name, amount)

    def sync(self, paused_s: float, phases: Mapping[str, float]) -> None:
        self.count("syncs")
        self._last_sync = paused_s, phases

    def fleet(self, state: FleetState, healths: Mapping[str, Health]) -> None:
        now = time.monotonic()
        self._backlogs = {c: seen for c, seen in self._backlogs.items() if now - seen[0] < _CLIENT_SILENCE_S}
        for name in _COUNTERS:
            self.count(name, 0)
        if self._last_sync:  # Ray drops a gauge that is not set again
            self._gauges["sync_paused_seconds"].set(self._last_sync[0])
            for phase, seconds in self._last_sync[1].items():
                self._gauges["sync_phase_seconds"].set(seconds, {"phase": phase})
        self._gauges["version"].set(state.version)
        self._gauges["serving_engines"].set(sum(m.state == "serving" for m in state.members.values()))
        self._gauges["restarts"].set(state.restarts)
        self._gauges["client_queue_depth"].set(sum(backlog for _, backlog in self._backlogs.values()))
        for engine in self._last.keys() - healths.keys():
            del self._last[engine]
            for name in ("tokens_per_second", "queue_depth", "active_requests", "kv_usage", "kv_claimed"):
                self._gauges[name].set(0, {"engine": engine})
        for engine, health in healths.items():
            stats = health.stats
            then, before = self._last.get(engine, (now, {}))
            self._last[engine] = now, stats
            counted = before or (stats if engine in self._adopted else {})
            for name in _ENGINE_COUNTERS:
                self.count(name, stats.get(name, 0) - counted.get(name, 0), engine=engine)
            values = {
                "tokens_per_second": (stats["tokens"] - before["tokens"]) / (now - then) if before else 0,
                "queue_depth": max(health.active - stats.get("running", 0), 0),
                "active_requests": health.active,
                "kv_usage": stats.get("kv_usage", 0),
                "kv_claimed": health.kv_claimed,
                "draft_acceptance": stats.get("drafts_accepted", 0) / (stats.get("drafts_proposed") or 1),
                "engine_version": state.version_of(state.members[engine]),
            }
            for name, value in values.items():
                self._gauges[name].set(value, {"engine": engine})
