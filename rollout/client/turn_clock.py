"""Puts a turn's `Timing` together from what the client saw and what its engines said. Pure."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

from rollout.types import Timing
from scheduler_ext.protocol import RequestTimes


@dataclass(slots=True)
class TurnClock:
    """Times are `time.monotonic`'s. Whatever no engine accounts for is time in a queue."""

    began: float = field(default_factory=time.monotonic)
    outside_s: float = 0.0
    kv_wait_s: float = 0.0
    paused_s: float = 0.0
    """Both are in the client."""
    waits: tuple[float, float] = (0.0, 0.0)
    """The client's stopwatches for those two, when it last began to wait."""
    engine: str | None = None
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    """Both are of its present engine, and 0 until that has given a token."""
    _on_engines: RequestTimes = field(default_factory=RequestTimes)

    def leave_engine(self, times: RequestTimes | None, uncached_tokens: int) -> None:
        """An engine that has died gives no `times`. Its decoding is then as the client saw it."""
        if times is None and self.last_token_at:
            decode_s = self.last_token_at - self.first_token_at
            times = RequestTimes(decode_s=decode_s, prefill_tokens=uncached_tokens)
        if times is not None:
            self._on_engines = RequestTimes._make(map(sum, zip(self._on_engines, times, strict=True)))
        self.first_token_at = self.last_token_at = 0.0

    def timing(self, cached_tokens: int) -> Timing:
        times, whole_s = self._on_engines, time.monotonic() - self.began
        queued_s = max(whole_s - times.prefill_s - times.decode_s, 0.0)
        paused_s = min(self.paused_s + times.paused_s, queued_s)
        return Timing(
            queued_s=queued_s,
            prefill_s=times.prefill_s,
            decode_s=times.decode_s,
            outside_s=self.outside_s,
            prefill_tokens=times.prefill_tokens,
            cached_tokens=cached_tokens,
            engine=self.engine,
            began_at=time.time() - whole_s,
            kv_wait_s=min(self.kv_wait_s + times.kv_wait_s, queued_s - paused_s),
            paused_s=paused_s,
            recompute_s=times.recompute_s,
        )
