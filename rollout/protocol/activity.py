"""What a client's runs are doing at one moment. A run is a sample, an episode or a session."""

from __future__ import annotations

from typing import NamedTuple


class Activity(NamedTuple):
    """Each unfinished run is in one of the first five counts. Those on an engine are split as its requests are."""

    running: float = 0.0
    queued: float = 0.0
    """For a place on an engine, or for any engine to serve."""
    kv_room: float = 0.0
    """Waiting for it, in the client or on an engine."""
    tools: float = 0.0
    """Agents between two turns."""
    paused: float = 0.0
    """On an engine that is paused or asleep, or waiting for one."""
    places: int = 0
    """How many requests the engines can run at once."""
    step_s: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The engines' time in prefill, recomputation and decoding, as far as this client has heard of it."""
    engines: int = 1
    waiting: int = 0
    """Those of the runs that wait in the client, and not on an engine."""

    @property
    def runs(self) -> float:
        return self.running + self.queued + self.kv_room + self.tools + self.paused
