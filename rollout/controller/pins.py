"""Decides between clients that pin the version and a sync that would change it. Pure.

A sync waits until no pin is left. It then goes before any new pin. While some pin is held, others may join it, since
one holder may be waiting for another.
"""

from __future__ import annotations

from collections.abc import Iterable

_PATIENCE_S = 3.0
"""A waiting trainer asks more often than this. One that has stopped asking no longer holds pins back."""


class Pins:
    """The pins that clients hold on the version.

    A pin lasts for `lease_s` from when its client was last heard of.
    """

    def __init__(self, lease_s: float, held: Iterable[str], now: float) -> None:
        self._lease_s, self._heard = lease_s, dict.fromkeys(held, now)
        self._sync_asked = float("-inf")

    def held(self, now: float) -> tuple[str, ...]:
        self._heard = {pin: heard for pin, heard in self._heard.items() if now - heard <= self._lease_s}
        return tuple(self._heard)

    def take(self, pin: str, now: float, syncing: bool) -> bool:
        if granted := bool(self.held(now)) or not (syncing or now - self._sync_asked < _PATIENCE_S):
            self._heard[pin] = now
        return granted

    def renew(self, pin: str, now: float) -> None:
        if pin in self._heard:
            self._heard[pin] = now

    def release(self, pin: str) -> None:
        self._heard.pop(pin, None)

    def admit_sync(self, now: float) -> bool:
        admitted = not self.held(now)
        self._sync_asked = float("-inf") if admitted else now
        return admitted
