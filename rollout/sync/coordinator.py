"""A weight sync, as the controller runs it. `Sync.run` has its steps in order.

There is one point of no return: storing the new `Committed`. Before it, any failure brings every engine back
to the old version. After it, the sync rolls forward, and an engine that cannot follow is replaced. No engine
resumes with a version that has not been stored, so a number is never used for two sets of weights.

The trainer's side is in `rollout.sync.trainer`, and each engine's is in `rollout.sync.engine`.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal, TypeVar

from rollout.common.tasks import first_of, ignore_result, wait_awake
from rollout.controller.state import Member
from rollout.controller.supervisor import Supervisor, Unreachable
from rollout.errors import SENDER, SyncError, one_line
from rollout.protocol.messages import Committed, SyncOutcome, SyncPlan, SyncRequest
from rollout.sync.engine import EngineUpdater
from rollout.sync.store import WeightStore
from rollout.sync.transports import choose_transport

T = TypeVar("T")

log = logging.getLogger(__name__)


class Sync:
    """One attempt to give every engine the next version.

    The bridge waits for `plan`, answers with `invitation`, sends the weights, and waits for `outcome`.
    """

    def __init__(self, fleet: Supervisor, store: WeightStore, request: SyncRequest) -> None:
        loop = asyncio.get_running_loop()
        self.request = request
        self.plan: asyncio.Future[SyncPlan] = loop.create_future()
        self.invitation: asyncio.Future[dict[str, Any] | None] = loop.create_future()
        self.outcome: asyncio.Future[SyncOutcome] = loop.create_future()
        self._fleet, self._store, self._settings = fleet, store, fleet.launch.config.sync
        self._abandoned: asyncio.Future[SyncError] = loop.create_future()
        self._members: list[Member] = []
        """The engines that this sync has touched."""
        self._phase, self._phases = "check", dict[str, float]()

    async def run(self) -> None:
        """Whatever happens, the bridge gets an answer."""
        try:
            await self._unless_abandoned(self._wait_for_engines())
            async with self._fleet.weights_lock:
                try:
                    plan = await self._unless_abandoned(self._deliver())
                    self._fleet.commit(self._describe(plan))  # the point of no return
                except Exception as error:  # noqa: BLE001 - whatever broke, engines must return to valid weights
                    await self._roll_back(error)
                else:
                    self.outcome.set_result(await self._roll_forward(plan))
        except Exception as error:  # noqa: BLE001 - the supervisor's pings restore an engine that is left behind
            self._fail(self._explain(error))

    def abandon(self, cause: str, phase: str | None = None, peer: str = SENDER) -> None:
        """Give the sync up, unless it is past the point of no return."""
        if not self._abandoned.done():
            self._abandoned.set_result(SyncError(cause, phase or self._phase, peer))

    # Before the point of no return.

    async def _wait_for_engines(self) -> None:
        """With a kept copy a sync needs no engine, since engines load the copy when they start."""
        deadline = time.monotonic() + self._fleet.launch.config.recovery.start_timeout_s
        while not self._settings.keep and not self._fleet.started():
            if time.monotonic() > deadline or not self._fleet.state.members:
                raise SyncError("no engine is up, and sync.keep is off", "check", "the fleet")
            await self._fleet.next_change(1.0)

    async def _deliver(self) -> SyncPlan:
        fleet, request = self._fleet, self.request
        await fleet.ping_all()
        members = self._participants()
        if choose_mode(request.mode, request.rolling, members) == "direct":
            await self._catch_up(members)  # the transfer will pause them
            members = self._participants()
        plan = self._make_plan(members)
        self.plan.set_result(plan)
        with self._timed("join"):
            await self._join(members)
        with self._timed("transfer"):
            if plan.mode == "direct":
                await self._on_all(
                    lambda m: fleet.update(m, EngineUpdater.receive, request.manifest, request.clear_cache)
                )
            else:
                await self._on_all(lambda m: fleet.update(m, EngineUpdater.stage, request.manifest))
        if plan.mode == "staged":
            await self._catch_up(members)  # the commit will pause them
        return plan

    def _participants(self) -> list[Member]:
        return [member for member in self._fleet.started() if member.state != "draining"]

    async def _catch_up(self, members: list[Member]) -> None:
        """Let the engines finish the recomputation that the last sync caused, or quick syncs would starve them."""
        if self.request.clear_cache:
            waits = (self._fleet.update(member, EngineUpdater.catch_up) for member in members)
            # An engine that fails here has no part of this sync to undo, and is dealt with by the next step.
            results = await asyncio.gather(*waits, return_exceptions=True)
            if waited := max((each for each in results if isinstance(each, float)), default=0):
                self._phases["catch_up"] = waited

    def _make_plan(self, members: list[Member]) -> SyncPlan:
        fleet, request = self._fleet, self.request
        mode = choose_mode(request.mode, request.rolling, members)
        uuids = [uuid for member in members for uuid in member.uuids]
        transport = (
            choose_transport(self._settings.transport, request.trainer_uuid, uuids) if members else "gloo"
        )
        if request.epoch != fleet.state.epoch or fleet.group != tuple(member.id for member in members):
            fleet.state.epoch = max(fleet.state.epoch, request.epoch or 0) + 1
            fleet.group = None
            fleet.changed()
        peers = [f"{member.id} rank {rank}" for member in members for rank in range(len(member.uuids))]
        return SyncPlan(fleet.state.committed.version + 1, mode, transport, fleet.state.epoch, peers)

    async def _join(self, members: list[Member]) -> None:
        """Wait for the bridge's invitation, and have the engines join its process group if that is new."""
        fleet, timeout_s = self._fleet, self._settings.timeout_s
        try:
            invitation = await wait_awake(asyncio.shield(self.invitation), timeout_s)
        except TimeoutError:
            raise SyncError(f"silent for {timeout_s:g} s", "join", SENDER) from None
        self._members = members
        if self.plan.result().epoch != self.request.epoch:
            ranks = itertools.accumulate((len(member.uuids) for member in members), initial=1)
            first_rank = dict(zip((member.id for member in members), ranks, strict=False))
            await self._on_all(
                lambda m: fleet.update(m, EngineUpdater.join, invitation or {}, first_rank[m.id])
            )
            fleet.group = tuple(first_rank)

    def _describe(self, plan: SyncPlan) -> Committed:
        key, manifest = self.request.key, self.request.manifest
        path = self._store.complete(key, manifest.file_bytes) if self._settings.keep else None
        return Committed(plan.version, key, manifest, path, self.request.step)

    async def _roll_back(self, error: Exception) -> None:
        fleet = self._fleet
        error = self._explain(error)
        # When an engine dies, the first to complain is often a bystander whose broadcast broke.
        await fleet.ping_all()
        if dead := [member for member in self._members if member.id not in fleet.state.members]:
            error = SyncError(fleet.why_lost(dead[0]), error.phase, dead[0].id)
        survivors = [member for member in self._members if member.id in fleet.state.members]
        if self.plan.done() and self.plan.result().mode == "direct":
            for member in survivors:
                if member.state == "serving":
                    member.state = "restoring"
        fleet.group = None
        fleet.changed()
        self._fail(error)
        await asyncio.gather(*map(fleet.restore, survivors))

    def _explain(self, error: Exception) -> SyncError:
        return (
            error
            if isinstance(error, SyncError)
            else SyncError(one_line(error), self._phase, "the controller")
        )

    def _fail(self, error: SyncError) -> None:
        log.warning("rollback to version %d: %s", self._fleet.state.committed.version, error)
        if not (answer := self.outcome if self.plan.done() else self.plan).done():
            answer.set_exception(error)
            ignore_result(answer)  # the bridge may be gone

    # After it.

    async def _roll_forward(self, plan: SyncPlan) -> SyncOutcome:
        outcome = self._fleet.state.outcome
        waves = [[member] for member in self._members] if self.request.rolling else [self._members]
        with self._timed("commit"):
            for wave in waves:
                await asyncio.gather(*(self._commit(member, outcome) for member in wave))
        outcome.phases = self._phases
        self._fleet.changed()
        log.info(
            "sync to version %d (step %s): %s over %s, %d of %d engines, paused for %.3f s, %d tokens to recompute",
            *(plan.version, self.request.step, plan.mode, plan.transport),
            *(len(self._members) - len(outcome.lost_engines), len(self._members)),
            *(outcome.paused_s, outcome.recomputed_tokens),
        )
        return outcome

    async def _commit(self, member: Member, outcome: SyncOutcome) -> None:
        fleet = self._fleet
        try:
            result = await fleet.update(
                member, EngineUpdater.commit, fleet.state.committed, self.request.clear_cache
            )
        except Unreachable:  # the commit may or may not have arrived, and a restore is right either way
            await fleet.restore(member)
            if member.id not in fleet.state.members:
                outcome.lost_engines.append(member.id)
        except Exception as error:  # noqa: BLE001 - the engine is replaced, whatever the cause
            outcome.lost_engines.append(member.id)
            fleet.lose(member, one_line(error))
        else:
            outcome.paused_s = max(outcome.paused_s, result.paused_s)
            outcome.recomputed_tokens += result.recomputed_tokens
            fleet.state.restored(member, True, time.time())
            if self.request.rolling:
                fleet.changed()

    # Helpers.

    async def _on_all(self, step: Callable[[Member], Awaitable[Any]]) -> None:
        async def on_one(member: Member) -> None:
            try:
                await step(member)
            except SyncError:
                raise
            except Exception as error:  # noqa: BLE001 - it is this engine's, whatever it is
                raise SyncError(one_line(error), self._phase, member.id) from None

        await asyncio.gather(*map(on_one, self._members))

    async def _unless_abandoned(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        await first_of(task, self._abandoned)
        if self._abandoned.done():
            task.cancel()
            raise self._abandoned.result()
        return task.result()

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        self._phase, began = phase, time.perf_counter()
        yield
        self._phases[phase] = time.perf_counter() - began


def choose_mode(requested: str, rolling: bool, members: list[Member]) -> Literal["direct", "staged"]:
    cramped = [member.id for member in members if member.info and member.info.staging == "none"]
    if cramped and (requested == "staged" or rolling):
        raise SyncError("it reserved no staging space at start; see sync.staging", "check", cramped[0])
    return "direct" if requested == "direct" or cramped else "staged"
