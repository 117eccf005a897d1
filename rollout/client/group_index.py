"""A stream's pending groups by age, so that handing one out does not read them all. Pure."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter
from collections.abc import Callable


class GroupIndex:
    """Has each group's position, the version at which it was `born`, and whether it is ready or still running."""

    def __init__(self) -> None:
        self._ready: dict[int, int] = {}
        self._running: dict[int, int] = {}
        self._running_counts = Counter[int]()
        self._heap: list[tuple[int, int]] = []
        """An entry that differs from `_ready` is out of date."""

    @property
    def ready(self) -> int:
        return len(self._ready)

    def put(self, position: int, born: int, is_ready: bool) -> None:
        if is_ready and self._ready.get(position) == born:
            return
        self.remove(position)
        if is_ready:
            self._ready[position] = born
            heapq.heappush(self._heap, (born, position))
        else:
            self._running[position] = born
            self._running_counts[born] += 1

    def remove(self, position: int) -> None:
        self._ready.pop(position, None)
        if (born := self._running.pop(position, None)) is not None:
            self._running_counts -= Counter([born])

    def oldest_ready(self) -> tuple[int, int] | None:
        """When it was born, and its position. Of those that are as old, it has the lowest."""
        while self._heap and self._ready.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0] if self._heap else None

    def running(self, chosen: Callable[[int], bool]) -> list[int]:
        """When each running group was born, if `chosen` takes that."""
        counts = (itertools.repeat(*each) for each in self._running_counts.items() if chosen(each[0]))
        return list(itertools.chain.from_iterable(counts))
