"""The service's figures, exported by the controller through Ray's Prometheus endpoint."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import get_args

from rollout.config import ServiceConfig
from rollout.controller.prometheus import Exporter
from rollout.protocol.messages import Health
from rollout.protocol.metrics import Measurements
from rollout.types import EngineStatus, FinishReason, IdleCause, ServiceStatus, SyncReport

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
_ENGINE_LOADS = {
    "tokens_per_second": "Tokens generated a second",
    "queue_depth": "Requests on the engine that are not running",
    "active_requests": "Requests on the engine",
    "kv_usage": "Share of the KV cache in use",
    "kv_claimed": "Share of the KV cache that runs are expected to need, in tool calls too",
}
_ENGINE_GAUGES = {
    "draft_acceptance": "Share of draft tokens accepted since the engine started",
    "engine_version": "The weight version that the engine holds",
}
_COUNTERS = {
    "failovers": "Requests carried on after their engine failed",
    "ledger_findings": "Samples on which worker, scheduler and client disagreed",
    "engine_faults": "Failed read-backs, repairs and non-finite logits. A new engine's own series would hide its first",
    "syncs": "Syncs committed",
    "sync_failures": "Syncs that failed",
}
_GAUGES = {
    "version": "The committed weight version",
    "serving_engines": "Engines with whole weights",
    "restarts": "Replacement engines started",
    "clients": "Client processes that have work or a gateway",
    "client_queue_depth": "Samples waiting in clients for room on an engine",
    "sync_paused_seconds": "How long the last sync stopped generation",
}
_HISTOGRAMS = {
    "turn_queue_seconds": "A turn's time with no engine working on it",
    "turn_prefill_seconds": "A turn's time in prefill",
    "turn_decode_seconds": "A turn's time in decoding",
    "turn_tool_seconds": "From the end of an agent's turn to its next one",
    "time_to_first_token_seconds": "From a turn's request to its first token",
    "turn_prompt_tokens": "The length of a turn's context",
    "turn_output_tokens": "The tokens sampled in a turn",
    "sync_duration_seconds": "How long a sync took",
    "sync_pause_duration_seconds": "How long a sync stopped generation",
}
_UNLABELLED = _COUNTERS | _GAUGES | _HISTOGRAMS
METRICS: dict[str, tuple[str, ...]] = {
    **{name: (text,) for name, text in _UNLABELLED.items()},
    **{name: (text, "engine") for name, text in (_ENGINE_COUNTERS | _ENGINE_LOADS | _ENGINE_GAUGES).items()},
    "sync_phase_seconds": ("Time in each phase of the last sync", "phase"),
    "engine_seconds": ("The engines' time, as `generating` or by the cause of their idleness", "state"),
    "runs": ("Unfinished samples, episodes and sessions", "state"),
    "turns": ("Samples and agents' turns that have ended", "finish_reason"),
    "gateway_sessions_open": ("Sessions that are open", "server"),
    "gateway_requests_active": ("Requests to sample that are not answered yet", "server"),
    "gateway_requests": ("Requests that have ended, with or without an error", "server", "route"),
    "gateway_errors": ("Requests that got no whole answer", "server", "cause"),
    "gateway_request_seconds": ("From a request to sample to the end of its answer", "server", "route"),
    "gateway_first_event_seconds": ("From a streamed request to its first event", "server", "route"),
    "gateway_sessions_closed": ("Sessions that have ended", "server"),
    "gateway_sessions_expired": ("Sessions that the idle timeout has ended", "server"),
    "gateway_turns": ("Turns sampled in sessions", "server"),
    "gateway_forks": ("Trajectories of sessions beyond their first", "server", "cause"),
    "gateway_bad_calls": ("Replies with a tool call that could not be read", "server", "cause"),
}
"""Each one's description, and then its labels."""
VLLM_METRICS: dict[str, tuple[str, ...]] = {
    name: (text, "engine", "model_name")
    for name, text in {
        "num_requests_running": "Requests in vLLM's batch",
        "num_requests_waiting": "Requests in vLLM's queue",
        "kv_cache_usage_perc": "Share of the KV cache in use",
        "num_preemptions": "Requests preempted",
        "prompt_tokens": "Prompt tokens, cached or not",
        "prompt_tokens_cached": "Prompt tokens found in the prefix cache",
        "generation_tokens": "Tokens generated",
        "spec_decode_num_draft_tokens": "Draft tokens proposed",
        "spec_decode_num_accepted_tokens": "Draft tokens accepted",
        "inter_token_latency_seconds": "Between two outputs of a request",
        "iteration_tokens_total": "Tokens in a step, with a prompt counted in the step that ends it",
    }.items()
}
_VLLM_GAUGES = {
    "num_requests_running": "running",
    "num_requests_waiting": "waiting",
    "kv_cache_usage_perc": "kv_usage",
}
_VLLM_DRAFTS = {
    "spec_decode_num_draft_tokens": "drafts_proposed",
    "spec_decode_num_accepted_tokens": "drafts_accepted",
}
_RUN_STATES = ("running", "queued", "kv_room", "tools", "paused")


class Metrics:
    """Turns the service's status, its engines' totals and its clients' measurements into Prometheus series."""

    def __init__(self, config: ServiceConfig) -> None:
        self._ours = Exporter("rollout", config.name, METRICS)
        self._vllm = Exporter("vllm", config.name, VLLM_METRICS)
        self._vllm_counters = {"num_preemptions": "preemptions"} | (
            _VLLM_DRAFTS if config.speculative else {}
        )
        self._measured = Measurements()
        """Its histograms are this controller's totals. Its counts wait for the next round."""
        self._measured.counts.update(dict.fromkeys(((name,) for name in _COUNTERS), 0))
        self._measured.counts.update(dict.fromkeys((("turns", why) for why in get_args(FinishReason)), 0))
        for state in ("generating", *get_args(IdleCause)):
            self._measured.counts["engine_seconds", state] = 0
        for name in _HISTOGRAMS:
            self._measured.histogram(name)
        self._adopted: set[str] = set()
        self._last: dict[str, Health] = {}
        self._last_sync: SyncReport | None = None
        self._servers: set[str] = set()
        self._round_at = time.monotonic()

    def adopt(self, engines: Iterable[str]) -> None:
        """Name the engines whose totals so far an earlier controller has counted."""
        self._adopted = set(engines)

    def count(self, name: str) -> None:
        self._measured.counts[name,] += 1

    def add(self, measured: Measurements) -> None:
        self._measured.add(measured)

    def sync(self, report: SyncReport) -> None:
        self.count("syncs")
        self._measured.histogram("sync_duration_seconds").observe(report.total_s)
        self._measured.histogram("sync_pause_duration_seconds").observe(report.paused_s)
        self._last_sync = report

    def export(self, status: ServiceStatus, healths: Mapping[str, Health]) -> None:
        """The controller calls it in each of its rounds."""
        ours, now = self._ours, time.monotonic()
        elapsed_s, self._round_at = now - self._round_at, now
        for (name, *labels), amount in self._measured.counts.items():
            ours.count(name, amount, *labels)
        for series in self._measured.counts:
            self._measured.counts[series] = 0
        for (name, *labels), histogram in self._measured.histograms.items():
            ours.set_histogram(name, histogram, *labels)
        self._export_service(status)
        for gone in self._last.keys() - healths.keys():
            del self._last[gone]
            for name in _ENGINE_LOADS:
                ours.set(name, 0, gone)
            for name in _VLLM_GAUGES:
                self._vllm.set(name, 0, gone, status.model)
        for engine in status.engines:
            ours.count("engine_seconds", elapsed_s, engine.idle or "generating")
            if health := healths.get(engine.id):
                before = self._last.get(engine.id, health if engine.id in self._adopted else Health())
                self._last[engine.id] = health
                self._export_engine(engine, health, before)
                self._export_vllm(health, before, engine.id, status.model)

    def _export_service(self, status: ServiceStatus) -> None:
        ours, clients = self._ours, status.clients
        if self._last_sync:
            ours.set("sync_paused_seconds", self._last_sync.paused_s)
            for phase, seconds in self._last_sync.phases.items():
                ours.set("sync_phase_seconds", seconds, phase)
        ours.set("version", status.version)
        ours.set("serving_engines", sum(engine.state == "serving" for engine in status.engines))
        ours.set("restarts", status.restarts)
        ours.set("clients", len(clients))
        ours.set("client_queue_depth", sum(client.backlog for client in clients))
        for state in _RUN_STATES:
            ours.set("runs", sum(getattr(client, state) for client in clients), state)
        self._servers |= {gateway.server for gateway in status.gateways}
        for server in self._servers:
            gateways = [gateway for gateway in status.gateways if gateway.server == server]
            ours.set("gateway_requests_active", sum(each.active_requests for each in gateways), server)
            if server == "gateway":
                ours.set("gateway_sessions_open", sum(each.sessions for each in gateways), server)

    def _export_engine(self, engine: EngineStatus, health: Health, before: Health) -> None:
        rises = {name: health.stats.get(name, 0) - before.stats.get(name, 0) for name in _ENGINE_COUNTERS}
        for name, rise in rises.items():
            self._ours.count(name, rise, engine.id)
        self._ours.count(
            "engine_faults", rises["read_back_failures"] + rises["repairs"] + rises["nonfinite_logits"]
        )
        values = {
            "tokens_per_second": engine.tokens_per_second,
            "queue_depth": engine.queued_requests,
            "active_requests": engine.active_requests,
            "kv_usage": engine.kv_usage,
            "kv_claimed": engine.kv_claimed,
            "draft_acceptance": engine.draft_acceptance or 0,
            "engine_version": engine.version,
        }
        for name, value in values.items():
            self._ours.set(name, value, engine.id)

    def _export_vllm(self, health: Health, before: Health, *labels: str) -> None:
        for name, key in _VLLM_GAUGES.items():
            self._vllm.set(name, health.stats.get(key, 0), *labels)
        for name, key in self._vllm_counters.items():
            self._vllm.count(name, health.stats.get(key, 0) - before.stats.get(key, 0), *labels)
        for series, total in health.vllm.counts.items():
            self._vllm.count(series[0], total - before.vllm.counts[series], *labels)
        for series, histogram in health.vllm.histograms.items():
            self._vllm.set_histogram(series[0], histogram, *labels)
