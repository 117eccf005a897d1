"""Divides a stream's time by cause, once for the trainer and once for the engines. Pure.

Many times a second it is told what the runs are doing. A moment of the trainer's wait is divided as the runs are then.
A moment of the engines' time is divided among the places in their batch: a full one computes, and an empty one is
charged to whatever keeps it empty. The places are as many as the runs have been since the last sync, if they fit.
Each engine has at least one.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from rollout.protocol.activity import Activity
from rollout.storage.record import CAUSES, RecordedSync

_STEPS = ("prefill", "recompute", "decode")
_COMPUTE = "compute"
"""Stands for the `_STEPS`, until the engines have said how their time went among them."""
_PAUSED = "paused"
"""While the trainer is at its own work. It is a sync's if there has been one, and else the trainer's."""

TrainerState = Literal["trainer", "source", "tools", "waiting", "stragglers"]
"""At its own work; in the source or `keep`; running tools itself; waiting for a group; or kept from ready ones."""
Seconds = dict[str, float]


class TimeSplit:
    """Its caller holds a lock, and gives it the time."""

    def __init__(self, now: float) -> None:
        self._state: TrainerState = "trainer"
        self._since, self._unsplit = now, dict[TrainerState, float]()
        self._trainer, self._engines = defaultdict[str, float](float), defaultdict[str, float](float)
        self._activity = Activity()
        self._most_runs = self._request_s = 0.0
        self._idle_share = 1.0
        """What the engines lacked of their runs, when the trainer was last at its own work."""
        self._step_s: tuple[float, ...] | None = None
        self._step_shares = {"decode": 1.0}

    def enter(self, state: TrainerState, now: float) -> None:
        self._unsplit[self._state] = self._unsplit.get(self._state, 0.0) + now - self._since
        self._state, self._since = state, now

    def expect(self, runs: float, *, is_new_step: bool = False) -> None:
        """The stream has this many runs in its unfinished groups."""
        self._most_runs = runs if is_new_step else max(self._most_runs, runs)

    def look(self, activity: Activity, now: float) -> None:
        self.enter(self._state, now)
        self._most_runs = max(self._most_runs, activity.runs)
        for state, seconds in self._unsplit.items():
            self._charge(state, seconds, activity)
        self._unsplit, self._activity = {}, activity
        self._step_s = self._step_s or activity.step_s

    def take(self, syncs: Sequence[RecordedSync], now: float) -> tuple[Seconds, Seconds]:
        """The trainer's time and the engines' since the last call, in which the trainer made these `syncs`."""
        self.look(self._activity, now)
        trainer, engines = self._trainer, self._engines
        self._trainer, self._engines = defaultdict(float), defaultdict(float)
        for sync in syncs:
            _move_to_sync(trainer, "trainer", sync.total_s)
            heard_s = _move_to_sync(engines, _PAUSED, sync.total_s)
            _move_to_sync(engines, "trainer", (sync.total_s - heard_s) * self._idle_share)
            _move_to_sync(engines, _COMPUTE, max(sync.paused_s - heard_s, 0) * (1 - self._idle_share))
        engines["trainer"] += engines.pop(_PAUSED, 0.0)
        assert self._step_s is not None
        spent = [total - before for total, before in zip(self._activity.step_s, self._step_s, strict=True)]
        if min(spent) >= 0 and any(spent):
            self._step_shares = _shares(dict(zip(_STEPS, spent, strict=True)))
        self._step_s = self._activity.step_s
        for seconds in (trainer, engines):
            _add(seconds, self._step_shares, seconds.pop(_COMPUTE, 0.0))
        return {cause: trainer[cause] for cause in CAUSES}, {cause: engines[cause] for cause in CAUSES}

    def take_request_s(self) -> float:
        """The time that the mean engine's running requests have had together, since the last call."""
        seconds, self._request_s = self._request_s, 0.0
        return seconds

    def _charge(self, state: TrainerState, seconds: float, activity: Activity) -> None:
        is_waiting = state in ("waiting", "stragglers")
        if is_waiting and not activity.runs:  # they have ended since the last look, or lived between two
            activity = self._activity if self._activity.runs else Activity(running=max(self._most_runs, 1))
        most = max(self._most_runs, activity.runs, 1)
        # A place that a finished run has left stays empty only if no other run waits for it.
        is_wanted = activity.queued + activity.kv_room + activity.paused >= 0.5
        unused = "stragglers" if is_waiting else state
        empty = defaultdict(float, queue=activity.queued, kv_room=activity.kv_room, tools=activity.tools)
        empty["sync" if is_waiting else _PAUSED] += activity.paused
        empty[unused] += 0 if is_wanted else most - activity.runs
        if state == "waiting":
            _add(self._trainer, _shares({**empty, _COMPUTE: activity.running}), seconds)
        else:
            self._trainer[state] += seconds
        empty["trainer"] += 0 if is_wanted else max(activity.engines - most, 0)
        busy = min(activity.running / min(activity.places or math.inf, max(most, activity.engines)), 1)
        lost = _shares(empty) or {unused: 1.0}
        self._engines[_COMPUTE] += seconds * busy
        _add(self._engines, lost, seconds * (1 - busy))
        self._request_s += seconds * activity.running / activity.engines
        if state == "trainer" and not activity.paused:
            self._idle_share = (1 - busy) * lost.get("trainer", 0.0)


def _shares(amounts: Mapping[str, float]) -> dict[str, float]:
    total = sum(amounts.values())
    return {name: amount / total for name, amount in amounts.items() if amount}


def _add(totals: dict[str, float], shares: Mapping[str, float], amount: float) -> None:
    for name, share in shares.items():
        totals[name] += share * amount


def _move_to_sync(totals: dict[str, float], cause: str, seconds: float) -> float:
    seconds = min(seconds, totals[cause])
    totals[cause] -= seconds
    totals["sync"] += seconds
    return seconds
