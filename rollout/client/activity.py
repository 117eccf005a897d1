"""Counts what a client's runs are doing, and times why they wait. It runs on the client loop's thread alone."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

from rollout.client.connection import EngineConnection
from rollout.client.load_balancing import RunScheduler
from rollout.client.run_claims import RunClaims
from rollout.client.turn_clock import TurnClock
from rollout.protocol.activity import Activity
from rollout.protocol.kv_room import EngineLoad
from scheduler_ext.timings import Stopwatch


class ActivityMeter:
    """No run overtakes the first in line, so all that wait in the client do so for that one's reason."""

    def __init__(self, scheduler: RunScheduler, max_num_seqs: int) -> None:
        self.in_tools: set[RunClaims] = set()
        self._scheduler, self._max_num_seqs = scheduler, max_num_seqs
        self._no_kv, self._paused = Stopwatch(), Stopwatch()
        self._loads: dict[str, EngineLoad] = {}
        self._paused_engines: set[str] = set()
        self._step_s = (0.0, 0.0, 0.0)

    def hear(self, engine: str, load: EngineLoad | None) -> None:
        """An engine's report, or None once the connection to it has closed."""
        before = self._loads.pop(engine, load)
        self._paused_engines.discard(engine)
        if load and before:
            self._loads[engine] = load
            if load.is_paused:
                self._paused_engines.add(engine)
            if load.step_s != before.step_s:
                prefill, recompute, decode = (
                    total + now - then
                    for total, now, then in zip(self._step_s, load.step_s, before.step_s, strict=True)
                )
                self._step_s = prefill, recompute, decode
        self.look()

    def look(self) -> None:
        """Call it whenever the reason to wait may have changed."""
        scheduler, now = self._scheduler, time.monotonic()
        self._paused.set(0 < len(self._loads) == len(self._paused_engines), now)
        self._no_kv.set(scheduler.blocked is not None and scheduler.lacks_kv and not self._paused.is_on, now)

    def begin_wait(self, clock: TurnClock) -> None:
        clock.waits = self._no_kv.read(now := time.monotonic()), self._paused.read(now)

    def end_wait(self, clock: TurnClock, engine: str | None = None) -> None:
        clock.kv_wait_s += self._no_kv.read(now := time.monotonic()) - clock.waits[0]
        clock.paused_s += self._paused.read(now) - clock.waits[1]
        clock.engine = engine

    def starter(self, run: RunClaims, begin: Callable[[], None]) -> Callable[[], None]:
        """`begin`, for an agent that now waits for room. That wait counts as its first turn's."""
        self.begin_wait(clock := TurnClock())

        def start() -> None:
            self.end_wait(clock)
            run.start_wait = time.monotonic() - clock.began, clock.kv_wait_s, clock.paused_s
            if not run.is_closed:
                self.in_tools.add(run)
            begin()

        return start

    def begin_turn(self, run: RunClaims, clock: TurnClock) -> None:
        self.in_tools.discard(run)
        if run.idle_since is not None:
            clock.outside_s = max(clock.began - run.idle_since, 0.0)
        (waited_s, clock.kv_wait_s, clock.paused_s), run.start_wait = run.start_wait, (0.0, 0.0, 0.0)
        clock.began -= waited_s

    def end_turn(self, run: RunClaims) -> None:
        if run.idle_since is not None and not run.is_closed:
            self.in_tools.add(run)

    def activity(self, connections: Mapping[str, EngineConnection], engines: int) -> Activity:
        counts = dict.fromkeys(("running", "queued", "kv_room", "paused"), 0.0)
        reason = "paused" if self._paused.is_on else "kv_room" if self._no_kv.is_on else "queued"
        counts[reason] += self._scheduler.waiting
        for engine, connection in connections.items():
            load, own = self._loads.get(engine, EngineLoad()), len(connection.samples)
            waiting = own * load.waiting / max(load.active, 1)
            counts["paused" if load.is_paused else "running"] += own - waiting
            counts["paused" if load.is_paused else "kv_room" if load.is_kv_full else "queued"] += waiting
        places = engines * self._max_num_seqs
        return Activity(
            **counts,
            tools=len(self.in_tools),
            places=places,
            step_s=self._step_s,
            engines=max(engines, 1),
            waiting=self._scheduler.waiting,
        )
