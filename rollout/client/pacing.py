"""How far a stream may run ahead of its trainer, and which finished group goes out next. Pure.

A group admitted at version v must be handed out by version v + max_staleness. The trainer takes a batch of
groups between two syncs, so the places left before each deadline can be counted. The pacer admits no more
groups than there are places, and holds back a young group when an older, slower one needs its place.
Whenever the trainer is waiting there is at least one place, so neither side can wait on the other for ever.

With a filter, a group that is still running takes only the share of a place that the filter is likely to keep.

If the trainer is not to wait for stragglers, no young group is held back, and a running one that is too old takes
no place.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Collection
from typing import Literal

from rollout.protocol.messages import Versions

Stragglers = Literal["wait", "keep", "drop"]
_SPARE = 4
"""On-policy, one group in this many is started as a spare, if the trainer is not to wait for stragglers."""
_MEMORY = 4
_VERDICTS = 64
_FIRST_REPORT_S = 2.0
_CAUTION = 0.5
"""In standard deviations. A group too many is wasted, and one too few is only late."""


class Pacer:
    """Learns how many groups the trainer takes between syncs. A group is `born` at its oldest token's version."""

    def __init__(
        self, max_staleness: int | None, batch_size: int | None, stragglers: Stragglers = "wait"
    ) -> None:
        self.stragglers = stragglers
        self._staleness, self._given = max_staleness, batch_size
        self._version: int | None = None
        self._taken = 0
        self._taken_at: int | None = None
        self._batches: deque[int] = deque(maxlen=_MEMORY)
        self._strides: deque[int] = deque([1], maxlen=_MEMORY)
        self._verdicts: deque[bool] = deque([True, True], maxlen=_VERDICTS)

    @property
    def share(self) -> float:
        """Of recent groups, how many the filter kept."""
        return max(sum(self._verdicts), 1) / len(self._verdicts)

    def judged(self, kept: bool) -> None:
        self._verdicts.append(kept)

    def room(self, places: float, ready: int) -> float:
        """How many groups may be running beside the `ready` ones, which the filter has kept."""
        share, free = self.share, places - ready
        if share == 1 or not 0 < free < math.inf:
            return free
        return max(free, math.floor((free - _CAUTION * math.sqrt(free * (1 - share))) / share))

    def observe(self, version: int) -> None:
        """The trainer is asking for a group, and the service is at `version`."""
        if self._taken and self._taken_at is not None and version > self._taken_at:
            self._batches.append(self._taken)
            self._strides.append(version - self._taken_at)
            self._taken = 0
        self._version = version

    def took(self) -> None:
        self._taken, self._taken_at = self._taken + 1, self._version

    def places(self, born: int, *, waiting: bool, taking: int = 0) -> float:
        """How many groups the trainer surely takes, after those it is `taking`, before version `born` is too old."""
        assert self._version is not None
        if self._staleness is None:
            return float("inf")
        # Unless told, count on the smallest recent batch, or on this one having ended.
        taken = self._taken + taking
        batch = self._given or min(self._batches, default=max(taken, 1))
        left = max(batch - taken, 0)
        if waiting and not left:
            left = batch - taken % batch if self._given else 1
        if waiting and not self._staleness and self.stragglers != "wait":
            left += math.ceil(batch / _SPARE)  # or no other group could take a straggler's place
        return left + (born + self._staleness - self._version) // max(self._strides) * batch

    def may_take(self, born: int, running: Collection[int]) -> bool:
        """Whether a finished group can go out without taking a place that an older, running one needs."""
        if self.stragglers != "wait":
            return True
        older = sorted(other for other in running if other < born and not self.too_old(other))
        return all(
            count * self.share <= self.places(other, waiting=True) - 1 for count, other in enumerate(older, 1)
        )

    def too_old(self, born: int) -> bool:
        assert self._version is not None
        return self._staleness is not None and self._version - born > self._staleness


class WaitReports:
    """Decides when to say that the trainer waits for a straggler: after 2 s, and at ever longer waits until a sync."""

    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=_VERDICTS)
        self._clock, self._after_s = -1, _FIRST_REPORT_S

    def finished(self, seconds: float) -> None:
        self._durations.append(seconds)

    def is_due(self, clock: int, waited_s: float, running_s: float, holds_others: bool) -> bool:
        """`running_s` is the oldest group's. It `holds_others` if finished groups are kept back for it."""
        if clock != self._clock:
            self._clock, self._after_s = clock, _FIRST_REPORT_S
        is_slow = bool(self._durations) and running_s > 2 * statistics.median(self._durations.copy())
        if due := waited_s >= self._after_s and (holds_others or is_slow):
            self._after_s = 4 * waited_s
        return due


class Ages:
    """A push of the base ages every sample, and a push of an adapter only that adapter's."""

    def __init__(self) -> None:
        self.now: Versions | None = None
        self.clock = 0
        """Advances as the stream's fastest-changing weights do. With no adapters it is the service's version."""
        self._pushes: dict[int, str] = {}
        self._in_use: set[str | None] = set()
        self._known: dict[tuple[str | None, int], int] = {}

    def observe(self, now: Versions, oldest: int) -> None:
        """No later question is about a version before `oldest`."""
        before, self.now = self.now, now
        if before is None:
            self.clock = now.latest
        elif now.latest != before.latest:
            self._pushes = {v: name for v, name in (*self._pushes.items(), *now.pushes) if v > oldest}
            self._known = {}
            self.clock += max(self.age(adapter, before.latest) for adapter in self._in_use or [None])

    def age(self, adapter: str | None, since: int) -> int:
        """The pushes after version `since` that changed the weights of `adapter`, or of the base alone."""
        assert self.now is not None
        self._in_use.add(adapter)
        if (key := (adapter, since)) not in self._known:
            others = sum(version > since and name != adapter for version, name in self._pushes.items())
            self._known[key] = self.now.latest - since - others if self.now.stamp(adapter) > since else 0
        return self._known[key]
