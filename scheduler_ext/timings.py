"""Where the time of each request goes, and that of the engine's steps. Pure.

A request costs nothing while it decodes. It notes the engine's clocks when its phase changes, and takes their
differences at the next change.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scheduler_ext.protocol import STEP_TIMES, RequestTimes

Phase = Literal["waiting", "cleared", "prefill", "decode"]
"""A request is `cleared` while it waits its turn in the recomputation that a sync has caused."""
_SMOOTHING = 0.2


class Stopwatch:
    """Counts the time for which it has been on."""

    def __init__(self) -> None:
        self.is_on = False
        self._seconds = self._since = 0.0

    def set(self, is_on: bool, now: float) -> None:
        if is_on != self.is_on:
            self._seconds, self._since, self.is_on = self.read(now), now, is_on

    def read(self, now: float) -> float:
        return self._seconds + (now - self._since if self.is_on else 0.0)


class Prefilled(NamedTuple):
    """One request's part of a step's prefill."""

    request_id: str
    tokens: int
    recomputed: int
    is_last: bool


@dataclass(slots=True)
class _TimedRequest:
    """Its present phase, with the clocks at that phase's start, and its times until then."""

    clocks: tuple[float, float, float]
    phase: Phase = "waiting"
    times: dict[str, float] = field(default_factory=lambda: dict.fromkeys(RequestTimes._fields, 0))
    tokens: int = 0
    recomputed: int = 0
    """Both are of the present prefill."""
    last_step: int = -1
    """The one that ends it, once that is scheduled."""


class Timings:
    """The scheduler tells it of each change. `launch` and `land` go with those of the frames."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.totals = dict.fromkeys(STEP_TIMES, 0.0)
        self._clock, self._paused, self._kv_full = clock, Stopwatch(), Stopwatch()
        self._requests: dict[str, _TimedRequest] = {}
        self._steps = deque[tuple[int, float, int, Sequence[Prefilled]]]()
        self._landed_at = 0.0
        self._decode_s: float | None = None
        """What a step with no prefill has lately taken."""

    def set_paused(self, is_paused: bool) -> None:
        self._paused.set(is_paused, now := self._clock())
        self._kv_full.set(False, now)

    def add(self, request_id: str) -> None:
        self._requests[request_id] = _TimedRequest(self._clocks())

    def enter(self, request_id: str, phase: Phase) -> None:
        request, clocks = self._requests[request_id], self._clocks()
        whole, paused, kv_full = (now - then for now, then in zip(clocks, request.clocks, strict=True))
        times, active = request.times, whole - paused
        times["paused_s"] += paused
        if request.phase == "decode":
            times["decode_s"] += active
        elif request.phase == "prefill":
            times["prefill_s"] += active
            times["recompute_s"] += active * request.recomputed / max(request.tokens, 1)
        else:
            times["kv_wait_s"] += kv_full
            if request.phase == "cleared":
                times["prefill_s"] += active - kv_full
                times["recompute_s"] += active - kv_full
        times["prefill_tokens"] += request.tokens
        request.phase, request.clocks = phase, clocks
        request.tokens, request.recomputed, request.last_step = 0, 0, -1

    def take(self, request_id: str) -> RequestTimes:
        """Of a request that has ended."""
        if request_id not in self._requests:
            return RequestTimes()
        self.enter(request_id, "waiting")
        return RequestTimes(*self._requests.pop(request_id).times.values())  # type: ignore[arg-type]

    def forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def launch(self, step: int, requests: int, prefills: Sequence[Prefilled], is_kv_full: bool) -> None:
        """`is_kv_full` says that the waiting requests were left out for want of KV blocks."""
        self._kv_full.set(is_kv_full and not self._paused.is_on, now := self._clock())
        self._steps.append((step, now, requests - len(prefills), prefills))
        for each in prefills:
            request = self._requests[each.request_id]
            request.tokens += each.tokens
            request.recomputed += each.recomputed
            if each.is_last:
                request.last_step = step

    def land(self) -> None:
        """A step that also prefills is taken to spend on its decoding what the last plain steps did."""
        (step, launched_at, decodes, prefills), now = self._steps.popleft(), self._clock()
        seconds, self._landed_at = now - max(launched_at, self._landed_at), now
        if not prefills:
            if decodes:
                usual = seconds if self._decode_s is None else self._decode_s
                self._decode_s = usual + _SMOOTHING * (seconds - usual)
                self.totals["decode_s"] += seconds
            return
        tokens = sum(each.tokens for each in prefills)
        usual = seconds * decodes / (decodes + tokens) if self._decode_s is None else self._decode_s
        decode_s = min(usual, seconds) if decodes else 0.0
        recompute_s = (seconds - decode_s) * sum(each.recomputed for each in prefills) / tokens
        self.totals["decode_s"] += decode_s
        self.totals["recompute_s"] += recompute_s
        self.totals["prefill_s"] += max(seconds - decode_s - recompute_s, 0.0)
        for each in prefills:
            if (request := self._requests.get(each.request_id)) and request.last_step == step:
                self.enter(each.request_id, "decode")

    def _clocks(self) -> tuple[float, float, float]:
        now = self._clock()
        return now, self._paused.read(now), self._kv_full.read(now)
