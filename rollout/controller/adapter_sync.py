"""A sync of one adapter. It pauses no engine: each switches between two steps.

Different adapters are staged side by side, and commit in turn.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import time
from collections.abc import Iterable

import numpy as np
import ray

from rollout.controller.state import EngineRecord
from rollout.controller.supervisor import Supervisor
from rollout.controller.sync import Sync
from rollout.errors import SyncError, one_line
from rollout.protocol.messages import (
    AdapterOutcome,
    AdapterRequest,
    AdapterVersion,
    CommitResult,
    SyncOutcome,
)
from rollout.weights.adapter_format import join_digests

log = logging.getLogger(__name__)


class AdapterSync(Sync):
    """A `Sync` whose weights, the packed adapter in `content`, come with the bridge's one call."""

    def __init__(self, fleet: Supervisor, request: AdapterRequest, content: np.ndarray) -> None:
        super().__init__(fleet, request.key, request.name, request.clear_cache)
        self._request, self._content = request, content
        self._began, self._phase, self._is_kept = time.perf_counter(), "transfer", False

    async def result(self) -> AdapterOutcome:
        outcome = await asyncio.shield(self.outcome)
        base_digest = self._fleet.adapters.base_digest(self._push.base)
        return AdapterOutcome(self._push.version, join_digests(base_digest, self._push.digest), outcome)

    async def _prepare(self) -> None:
        # The trainer's own object in Ray would die with the trainer.
        self._stored = await asyncio.to_thread(ray.put, self._content)
        self._stage(self._fleet.up_to_date())
        self._begin_catch_up()
        await self._await_steps()
        await self._catch_up()

    async def _transfer(self) -> None:
        fleet = self._fleet
        self._stage(
            m for m in fleet.up_to_date() if m.id not in self._members
        )  # they were in a sync of the base
        await self._await_steps()
        if not self._healthy():
            await fleet.ping_all()  # an engine that died says nothing against the adapter
            for engine in self._failures.keys() & fleet.state.members.keys():
                raise self._failures[engine]
            if fault := await asyncio.shield(fleet.adapters.keep(self._request, self._content)):
                raise SyncError(f"no engine is up, and {fault}", "transfer", "the fleet")
            self._is_kept = True
        self._phases["transfer"] = time.perf_counter() - self._began - self._phases.get("catch_up", 0)

    def _stage(self, members: Iterable[EngineRecord]) -> None:
        for member in members:
            self._members[member.id] = member
            self._then(
                member, functools.partial(self._fleet.adapters.stage, member, self._request, self._stored)
            )

    def _store_version(self) -> SyncOutcome:
        fleet, request = self._fleet, self._request
        last = fleet.state.adapters.get(request.name)
        if last is not None and last.key == request.key:  # an earlier controller got this far
            self._push = last
        else:
            version, base = fleet.state.version + 1, fleet.state.committed.version
            self._push = AdapterVersion(
                request.name, version, request.key, request.digest, base, request.step
            )
            fleet.decide(lambda state: state.commit_adapter(self._push))
        fleet.adapters.lost.pop(request.name, None)
        if not self._is_kept:
            fleet.adapters.keep(request, self._content)
        return SyncOutcome()

    async def _roll_back(self, error: SyncError) -> SyncError:
        """Staging changed nothing that runs."""
        return error

    async def _commit(self, member: EngineRecord) -> CommitResult | None:
        try:
            return await self._fleet.adapters.commit(member, self._push, self._clear_cache)
        except Exception as error:  # noqa: BLE001 - whatever the cause, the restorer brings it the adapter
            self._failures[member.id] = failure = SyncError(one_line(error), "commit", member.id)
            log.warning("%s misses version %d: %s", member.id, self._push.version, failure)
            return None

    def _restore_missed(self) -> list[EngineRecord]:
        missed = [self._members[engine] for engine in self._failures]
        for member in missed:
            if self._fleet.state.is_up_to_date(member):
                self._fleet.restorer.bring_adapters(member)
        return missed

    def _log(self, outcome: SyncOutcome) -> None:
        log.info(
            "sync of adapter %r to version %d (step %s): %d of %d engines, %d tokens to recompute",
            *(self._push.name, self._push.version, self._push.step),
            *(len(self._healthy()), len(self._members), outcome.recomputed_tokens),
        )
