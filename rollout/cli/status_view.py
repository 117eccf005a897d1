"""A `ServiceStatus` as `rollout status` shows it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from rollout.common.text import harmless
from rollout.types import EngineStatus, IdleCause, ServiceStatus

_WHY: dict[IdleCause, str] = {
    "no_work": "no client has work for them",
    "tools": "{tools:,} run(s) are in their tools",
    "kv_room": "{kv_room:,} run(s) wait for KV room, which other runs have claimed ({tools:,} are in their tools)",
    "queued": "{queued:,} run(s) wait in their clients, for an engine with their version, adapter or grammar",
    "stragglers": "all the remaining runs are on other engines",
    "syncing": "a sync is in progress",
    "paused": "the service is paused",
    "asleep": "the service is asleep",
    "stalled": "they have made no progress, or do not answer",
    "starting": "they wait for a node, or load the model",
    "restoring": "they are getting the current weights",
    "draining": "they are leaving the fleet",
}
_RUNS = {
    "running": "running",
    "queued": "queued",
    "kv_room": "waiting for KV room",
    "tools": "in tools",
    "paused": "paused",
}


def render(now: ServiceStatus, footer: Iterable[str]) -> Group:
    runs = {state: sum(getattr(client, state) for client in now.clients) for state in _RUNS}
    step = "" if now.step is None else f" (step {now.step})"
    states = "".join(f", {state}" for state in ("paused", "asleep", "syncing") if getattr(now, state))
    serving = sum(engine.state == "serving" for engine in now.engines)
    prefill = sum(engine.prefill_tokens_per_second for engine in now.engines)
    lines = [
        f"{now.name}: {now.model}, version {now.version}{step}{states}",
        f"{serving} of {now.target_engines} engine(s) serving, {now.restarts} restart(s)",
        *(f"Adapter {adapter}: version {version}" for adapter, version in now.adapters.items()),
        *(f"Trainer's GPUs on {each.node}: {','.join(each.ids)}" for each in now.trainer_gpus),
        *([f"Last failure: {now.last_failure}"] if now.last_failure else []),
        f"{now.tokens_per_second:,.0f} tokens/s sampled, {prefill:,.0f} prefilled",
        f"{len(now.clients)} client(s), {now.sessions:,} session(s)"
        + "".join(f", {count:,} {_RUNS[state]}" for state, count in runs.items() if count),
        *_why_idle(now.engines, runs),
    ]
    parts: list[Any] = [Text(harmless(line, one_line=True)) for line in lines]
    for table in (_engines(now), _clients(now), _gateways(now)):
        if table.row_count:
            parts += "", table
    return Group(*parts, "", *map(Text, footer))


def _why_idle(engines: Sequence[EngineStatus], runs: dict[str, int]) -> Iterable[str]:
    for cause, why in _WHY.items():
        if idle_s := [engine.idle_s for engine in engines if engine.idle == cause]:
            yield f"{len(idle_s)} engine(s) idle for {min(idle_s):,.0f} s: {why.format(**runs)}"


def _engines(now: ServiceStatus) -> Table:
    figures = "version", "requests", "queued", "KV", "claimed", "tokens/s", "tokens", "pid"
    rows = [
        (
            *(e.id, e.state, e.idle or "-", e.version, e.active_requests, e.queued_requests),
            *(f"{e.kv_usage:.0%}", f"{e.kv_claimed:.0%}", f"{e.tokens_per_second:,.0f}"),
            *(f"{e.counters.get('tokens', 0):,}", e.pid or "-", e.node or "-"),
        )
        for e in now.engines
    ]
    return _table(("engine", "state", "idle"), figures, rows, "node")


def _clients(now: ServiceStatus) -> Table:
    rows = [(each.host, each.pid, *(getattr(each, state) for state in _RUNS)) for each in now.clients]
    return _table(("client",), ("pid", *_RUNS), rows)


def _gateways(now: ServiceStatus) -> Table:
    rows = [(each.server, each.url, each.sessions, each.active_requests) for each in now.gateways]
    return _table(("server", "url"), ("sessions", "requests"), rows)


def _table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[Any]], *last: str) -> Table:
    columns = (Column(title, justify="right") for title in figures)
    table = Table(*names, *columns, *last, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(harmless(str(cell), one_line=True)) for cell in row))
    return table
