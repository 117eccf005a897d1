"""Shares an engine's slots among more adapters than it has room for. Pure.

vLLM passes over a request whose adapter has no slot, and goes on admitting those of the others, perhaps for ever. So
requests wait here. For each adapter that waits, the one that has run longest gets no new requests until it is done.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Generic, TypeVar

T = TypeVar("T")


class AdapterQueue(Generic[T]):
    """An item is some requests of one adapter, which go to the engine core together."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._running: dict[str, set[str]] = {}
        self._waiting: dict[str, list[tuple[T, set[str]]]] = {}
        """Both have the adapter that came first at their start."""

    def add(self, adapter: str, item: T, request_ids: Collection[str]) -> list[T]:
        """Returns the items that may now go to the core."""
        self._waiting.setdefault(adapter, []).append((item, set(request_ids)))
        return self._release()

    def remove(self, adapter: str, request_id: str) -> list[T]:
        """A request has ended, or was cancelled while it waited. Returns the items that may now go to the core."""
        if request_id in (running := self._running.get(adapter, set())):
            running.remove(request_id)
            if running:
                return []
            del self._running[adapter]
        elif adapter in self._waiting:
            for _, request_ids in self._waiting[adapter]:
                request_ids.discard(request_id)
            self._waiting[adapter] = [each for each in self._waiting[adapter] if each[1]]
            if not self._waiting[adapter]:
                del self._waiting[adapter]
        return self._release()

    def _release(self) -> list[T]:
        outside = [adapter for adapter in self._waiting if adapter not in self._running]
        entering = outside[: self._slots - len(self._running)]
        staying = list(self._running)[len(outside) - len(entering) :]
        released = []
        for adapter in (*staying, *entering):
            for item, request_ids in self._waiting.pop(adapter, ()):
                self._running.setdefault(adapter, set()).update(request_ids)
                released.append(item)
        return released
