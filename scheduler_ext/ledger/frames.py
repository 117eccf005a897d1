"""Which frames are in flight, and what a preemption does to them.

A frame is one request's share of one step. It is stale only if it was in flight when its request was
preempted. A stale frame is delivered, unless the request may have been resumed before it returns, in
which case its position is sampled again and it must be discarded.

vLLM keeps one counter per request for this. Marking the frames themselves gives an independent answer
that holds at any depth, for overlapping preemptions and for frames of several tokens.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Flight:
    """A step that was scheduled and has not come back."""

    number: int
    scheduled: Mapping[str, int]
    """Tokens scheduled for each request."""
    stale: set[str] = field(default_factory=set)
    discarded: set[str] = field(default_factory=set)


class Frames:
    """The steps in flight, oldest first, with a mark on each stale or discarded frame."""

    def __init__(self) -> None:
        self.next_step = 0
        self._flights: deque[Flight] = deque()

    @property
    def in_flight(self) -> bool:
        return any(flight.scheduled for flight in self._flights)

    @property
    def oldest(self) -> Flight:
        return self._flights[0]

    def launch(self, scheduled: Mapping[str, int]) -> None:
        self._flights.append(Flight(self.next_step, scheduled))
        self.next_step += 1

    def land(self) -> Flight:
        return self._flights.popleft()

    def preempt(self, request_id: str, discard: bool) -> int:
        """Marks the request's frames as stale, and returns how many were not so already."""
        newly_stale = 0
        for flight in self._flights:
            if request_id in flight.scheduled:
                newly_stale += request_id not in flight.stale
                flight.stale.add(request_id)
                discard = discard or request_id in flight.discarded
                if discard:
                    flight.discarded.add(request_id)
        return newly_stale

    def owed(self, request_id: str) -> tuple[int, bool]:
        """The scheduled tokens of the request's stale frames, and whether they are to be discarded."""
        flights = [flight for flight in self._flights if request_id in flight.stale]
        tokens = sum(flight.scheduled[request_id] for flight in flights)
        return tokens, any(request_id in flight.discarded for flight in flights)
