"""Decides between clients that pin the version, and a sync, pause or sleep that would get in their way. Pure.

The two sides take turns, so neither starves. A pin's holder may be waiting for another pin, such as a task's that it
started, so a waiting sync cannot simply shut new pins out. They may join for as long as a pin from before the sync
is held. After that they wait, but are let in at intervals that double, until one outlasts them all. If each
lot that is let in waits for yet more pins, none ever does, and new pins are refused.
"""

from __future__ import annotations

from collections.abc import Iterable

from rollout.errors import ServiceError

_PATIENCE_S = 3.0
"""Whoever waits asks more often than this. One that has stopped asking holds nobody back."""
_FIRST_INTERVAL_S = 5.0
_MOST_LOTS = 3
_NEVER = float("-inf")


class Pins:
    """The pins that clients hold on the version. Here "sync" also stands for a pause or a sleep.

    A pin lasts for `lease_s` from when its client was last heard of.
    """

    def __init__(self, lease_s: float, held: Iterable[str], now: float) -> None:
        self._lease_s, self._heard = lease_s, dict.fromkeys(held, now)
        self._taken = dict(self._heard)
        self._waiting: dict[str, tuple[float, float]] = {}
        """When each pin that was refused first asked, and last."""
        self._sync_since = self._sync_asked = _NEVER
        self._pins_turn = False
        self._let_in_at, self._interval_s = _NEVER, _FIRST_INTERVAL_S
        self._lots = 0
        """How often the pins that were let in have taken the place of all those before them."""

    def held(self, now: float) -> tuple[str, ...]:
        self._heard = {pin: heard for pin, heard in self._heard.items() if now - heard <= self._lease_s}
        self._taken = {pin: self._taken[pin] for pin in self._heard}
        self._waiting = {pin: asked for pin, asked in self._waiting.items() if now - asked[1] < _PATIENCE_S}
        return tuple(self._heard)

    def take(self, pin: str, now: float, blocked: bool, at_once: bool = False) -> bool:
        """No pin is given while it is `blocked`. One that is wanted `at_once` does not wait for its turn."""
        if pin in self.held(now):
            return True
        since, _ = self._waiting.pop(pin, (now, now))
        if blocked or not (at_once or self._has_turn(since, now)):
            self._waiting[pin] = since, now
            return False
        if not self._heard:
            self._sync_since = now  # a sync that waits already now waits for this one
        self._heard[pin] = self._taken[pin] = now
        self._pins_turn = False
        return True

    def renew(self, pin: str, now: float) -> None:
        if pin in self._heard:
            self._heard[pin] = now

    def release(self, pin: str, now: float) -> None:
        self._heard.pop(pin, None)
        if (taken := self._taken.pop(pin, None)) is not None and taken <= self._sync_since:
            # Those that joined may well last as long as this one.
            self._interval_s = max(self._interval_s, 2 * (now - taken))

    def admit_sync(self, now: float, stopped: bool = False) -> bool:
        """While generation is `stopped` no pin can be given, so none has a turn."""
        if not self.held(now) and (stopped or not (self._pins_turn and self._waiting)):
            self._sync_asked, self._pins_turn = _NEVER, True
            return True
        if not self._sync_waits(now):
            self._sync_since, self._let_in_at, self._interval_s = now, now, _FIRST_INTERVAL_S
            self._lots = 0
        self._sync_asked = now
        return False

    def _sync_waits(self, now: float) -> bool:
        return now - self._sync_asked < _PATIENCE_S

    def _has_turn(self, since: float, now: float) -> bool:
        if not self._sync_waits(now):
            return True
        if not self._heard:
            return self._pins_turn
        if min(self._taken.values()) <= self._sync_since:
            self._let_in_at = now
        elif now - self._let_in_at > self._interval_s:
            self._lots += min(self._taken.values()) >= self._let_in_at
            self._let_in_at, self._interval_s = now, 2 * self._interval_s
        if self._lots > _MOST_LOTS:
            raise ServiceError(
                f"a sync has waited {now - self._sync_since:.0f} s for `pin_version` blocks that overlap and wait for "
                "further ones, so no more are given until it has run. Work that a block starts needs no pin of its own"
            )
        return since <= self._let_in_at
