"""Holds constrained samples back until their constraint has passed a trial, so that a bad one reaches no engine."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from cachetools import TLRUCache

from rollout.client.sample import Sample
from rollout.common.tasks import BackgroundTasks
from rollout.engine.actor import EngineActor
from rollout.errors import one_line
from rollout.protocol.calls import call
from rollout.protocol.messages import TRIALS_AT_ONCE, Constraint, constraint_key
from scheduler_ext.grammar.budget import BAN_S

_MOST_ATTEMPTS = 8
_RETRY_S = 1.0

Group = list[Sample]
"""Samples of one prompt."""


@dataclass
class _Trial:
    """A constraint without a verdict, and the samples that wait for one."""

    constraint: Constraint
    groups: list[Group] = field(default_factory=list)
    attempts: int = 0


class ConstraintGate:
    """Asks an engine for a verdict on each new constraint, once.

    `release` gets the groups that waited for it. A refusal is by then the `error` of their requests.
    """

    def __init__(self, release: Callable[[list[Group]], None]) -> None:
        self._release = release
        # A refusal for slowness does not last, so after a while the engine is asked about any refusal again.
        self._verdicts: TLRUCache[bytes, str | None] = TLRUCache(
            1 << 16, lambda _, refusal, now: now + (BAN_S if refusal else math.inf)
        )
        self._trials: dict[bytes, _Trial] = {}
        self._queue: deque[bytes] = deque()
        self._running = 0
        self._tasks = BackgroundTasks()

    def hold(self, group: Group) -> bool:
        """Keep the group if its constraint is new, and say so. A known refusal becomes its request's `error`."""
        request = group[0].request
        if request.error is not None or (constraint := request.sampling.constraint) is None:
            return False
        with contextlib.suppress(KeyError):
            request.error = self._verdicts[key := constraint_key(constraint)]
            request.is_invalid = request.error is not None
            return False
        if key not in self._trials:
            self._trials[key] = _Trial(constraint)
            self._queue.append(key)
        self._trials[key].groups.append(group)
        return True

    def take(self, chosen: Callable[[Sample], bool]) -> list[Group]:
        """Give up the waiting groups whose first sample `chosen` picks."""
        taken: list[Group] = []
        for trial in self._trials.values():
            groups, trial.groups = trial.groups, []
            for group in groups:
                (taken if chosen(group[0]) else trial.groups).append(group)
        return taken

    def start_trials(self, engines: Sequence[Any]) -> None:
        """The key picks the engine's actor, so that other clients find the verdict in that engine's cache."""
        while self._queue and self._running < TRIALS_AT_ONCE * len(engines):
            trial = self._trials[key := self._queue.popleft()]
            if trial.groups:
                self._running += 1
                self._tasks.spawn(self._try(key, engines[(key[0] + trial.attempts) % len(engines)]))
            else:
                del self._trials[key]

    async def _try(self, key: bytes, engine: Any) -> None:
        trial = self._trials[key]
        trial.attempts += 1
        is_invalid = False
        try:
            verdict = self._verdicts[key] = await call(engine, EngineActor.check_constraint, trial.constraint)
            is_invalid = verdict is not None
        except Exception as error:  # noqa: BLE001 - no sample may be left waiting here
            if isinstance(error, ray.exceptions.RayError) and trial.attempts < _MOST_ATTEMPTS:
                await asyncio.sleep(_RETRY_S)  # the engine has probably died, and will have left the fleet
                self._queue.appendleft(key)
                self._running -= 1
                return self._release([])
            verdict = f"the {trial.constraint[0]} could not be checked: {one_line(error)}"
        groups = self._trials.pop(key).groups
        for group in groups:
            group[0].request.error, group[0].request.is_invalid = verdict, is_invalid
        self._running -= 1
        self._release(groups)
