"""What the engines and the clients are doing, and why an engine is idle."""

from __future__ import annotations

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rollout.controller.state import FleetState
from rollout.protocol.messages import Health, Pause
from rollout.protocol.metrics import ClientReport
from rollout.types import ClientStatus, EngineState, EngineStatus, GatewayStatus, IdleCause
from scheduler_ext.protocol import GAUGES

_RATE_WINDOW_S = 5.0
_STALL_S = 10.0
_CLIENT_SILENCE_S = 10.0
_REPORT_WAIT_S = 0.25


def idle_cause(
    state: EngineState,
    health: Health,
    silent_s: float,
    pause: Pause,
    syncing: bool,
    clients: Sequence[ClientStatus],
    fleet_has_requests: bool,
) -> IdleCause | None:
    """None if the engine is generating. `silent_s` is the time since it last answered."""
    if state == "starting" or state == "restoring":
        return state
    if health.version is None:  # it is loading a sync's weights, or has failed to
        return "syncing" if syncing else "restoring"
    if pause.stopped:
        return "asleep" if pause.sleep else "paused"
    if max(health.stalled_s, silent_s) > _STALL_S:
        return "stalled"
    if health.active:
        return None
    if state == "draining":
        return state
    if any(0 < client.waiting <= client.kv_room for client in clients):
        return "kv_room"
    if any(client.queued and (client.waiting or client.backlog) for client in clients):
        return "queued"
    in_tools = sum(client.tools for client in clients)
    elsewhere = (
        sum(each.running + each.queued + each.kv_room + each.paused for each in clients)
        if fleet_has_requests
        else 0
    )
    if in_tools or elsewhere:
        return "tools" if in_tools >= elsewhere else "stragglers"
    return "syncing" if syncing else "no_work"


def fleet_idle_cause(engines: Sequence[EngineStatus]) -> IdleCause | None:
    """The commonest among the engines that serve, if no engine is generating."""
    causes = [engine.idle for engine in engines if engine.state == "serving"] or [e.idle for e in engines]
    if not causes or any(engine.idle is None for engine in engines):
        return None
    own: list[IdleCause | None] = [cause for cause in causes if cause != "stragglers"]
    return Counter(own or causes).most_common(1)[0][0]


@dataclass
class EngineHistory:
    """An engine's recent answers."""

    heard_at: float
    worked_at: float
    healths: deque[Health] = field(default_factory=deque)
    """They span `_RATE_WINDOW_S`, and no more than that needs."""

    def note(self, health: Health, now: float) -> None:
        healths = self.healths
        if healths and health.measured_at <= healths[-1].measured_at:
            return
        if healths and health.stats.get("tokens") != healths[-1].stats.get("tokens"):
            self.worked_at = now
        self.heard_at = now
        healths.append(health)
        while len(healths) > 2 and health.measured_at - healths[1].measured_at >= _RATE_WINDOW_S:
            healths.popleft()

    def rate(self, total: str, now: float) -> float:
        if len(self.healths) < 2 or now - self.heard_at > _STALL_S:
            return 0.0
        first, last = self.healths[0], self.healths[-1]
        return (last.stats.get(total, 0) - first.stats.get(total, 0)) / (last.measured_at - first.measured_at)


class Monitor:
    """Keeps the engines' recent answers and the clients' latest reports, for `status` and for the metrics."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._engines: dict[str, EngineHistory] = {}
        self._reports: dict[str, tuple[float, ClientReport]] = {}
        self._watching: dict[str, asyncio.Future[None]] = {}
        """For each client whose `watch` call is open, what ends that call."""
        self._asked: dict[str, asyncio.Future[None]] = {}
        """For each client that owes a report, what that report ends."""

    # Clients.

    def note_report(self, report: ClientReport) -> None:
        self._reports[report.id] = self._clock(), report
        if answer := self._asked.pop(report.id, None):
            answer.set_result(None)

    async def until_asked(self, client: str, change: Awaitable[None]) -> None:
        """Hold a client's `watch` call until `change`, or until `ask_clients` wants its next one."""
        self._watching[client] = asked = asyncio.get_running_loop().create_future()
        changed = asyncio.ensure_future(change)
        try:
            await asyncio.wait([asked, changed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            changed.cancel()
            if self._watching.get(client) is asked:
                del self._watching[client]

    async def ask_clients(self) -> None:
        """Get a new report from each client that is watching. One that has died or left delays this once."""
        watching, self._watching = self._watching, {}
        for client, asked in watching.items():
            asked.set_result(None)
            self._asked.setdefault(client, asyncio.get_running_loop().create_future())
        if owed := dict(self._asked):
            await asyncio.wait(owed.values(), timeout=_REPORT_WAIT_S)
        for client, answer in owed.items():
            if self._asked.get(client) is answer:
                del self._asked[client]

    def clients(self) -> list[ClientStatus]:
        return [report.status for report in self._live_reports()]

    def gateways(self) -> list[GatewayStatus]:
        return [gateway for report in self._live_reports() for gateway in report.gateways]

    def _live_reports(self) -> list[ClientReport]:
        since = self._clock() - _CLIENT_SILENCE_S
        self._reports = {client: seen for client, seen in self._reports.items() if seen[0] > since}
        return [report for _, report in self._reports.values()]

    # Engines.

    def engines(self, state: FleetState, healths: Mapping[str, Health], syncing: bool) -> list[EngineStatus]:
        now, clients, engines = self._clock(), self.clients(), []
        self._engines = {name: self._engines.get(name) or EngineHistory(now, now) for name in state.members}
        has_requests = any(health.active for health in healths.values())
        for member in state.members.values():
            history, info = self._engines[member.id], member.info
            if member.id in healths:
                history.note(health := healths[member.id], now)
            else:
                health, history.heard_at = Health(), now
            silent_s, stats = now - history.heard_at, health.stats
            idle = idle_cause(member.state, health, silent_s, state.pause, syncing, clients, has_requests)
            if idle is None:
                history.worked_at = now
            engines.append(
                EngineStatus(
                    id=member.id,
                    state=member.state,
                    version=state.version_of(member),
                    pid=info.pid if info else None,
                    active_requests=health.active,
                    core_pid=info.core_pid if info else None,
                    node=info.node if info else None,
                    kv_usage=stats.get("kv_usage", 0.0),
                    kv_claimed=health.kv_claimed,
                    counters={name: value for name, value in stats.items() if name not in GAUGES},
                    tokens_per_second=history.rate("tokens", now),
                    prefill_tokens_per_second=history.rate("prefill_tokens", now),
                    queued_requests=max(health.active - stats.get("running", 0), 0),
                    idle=idle,
                    idle_s=now - history.worked_at,
                )
            )
        return engines
