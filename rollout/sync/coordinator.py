"""One weight sync, as the controller runs it.

There is one point of no return: storing the new `Committed`. Before it, any failure brings every engine back
to the old version. After it, the sync rolls forward, and an engine that cannot follow is replaced. No engine
resumes with a version that has not been stored, so a number is never used for two sets of weights.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

from rollout.controller.state import Member
from rollout.controller.supervisor import Supervisor
from rollout.errors import SENDER, RolloutError, SyncError, one_line
from rollout.protocol.messages import Committed, EngineInfo, SyncOutcome, SyncPlan, SyncRequest
from rollout.sync.transports import choose_transport


def _info(member: Member) -> EngineInfo:
    assert member.info is not None
    return member.info


def choose_mode(requested: str, rolling: bool, members: list[Member]) -> Literal["direct", "staged"]:
    cramped = [member.id for member in members if _info(member).staging == "none"]
    if cramped and (requested == "staged" or rolling):
        raise SyncError("it reserved no staging space at start; see sync.staging", "check", cramped[0])
    return "direct" if requested == "direct" or cramped else "staged"


class Push:
    def __init__(self, fleet: Supervisor, request: SyncRequest) -> None:
        loop = asyncio.get_running_loop()
        self.request = request
        self.plan: asyncio.Future[SyncPlan] = loop.create_future()
        self.invitation: asyncio.Future[dict[str, Any] | None] = loop.create_future()
        self.outcome: asyncio.Future[SyncOutcome] = loop.create_future()
        self._fleet, self._sync = fleet, fleet.launch.config.sync
        self._stop: asyncio.Future[SyncError] = loop.create_future()
        self._members: list[Member] = []
        self._phase, self._phases = "check", dict[str, float]()

    def abandon(self, cause: str, phase: str | None = None, peer: str = SENDER) -> None:
        """Give the push up, unless its commit has begun."""
        if not self._stop.done():
            self._stop.set_result(SyncError(cause, phase or self._phase, peer))

    async def run(self) -> None:
        fleet = self._fleet
        try:
            await self._unless_stopped(self._wait_for_engines())
        except SyncError as error:
            return self._fail(error)
        async with fleet.weights_lock:
            try:
                plan = await self._unless_stopped(self._deliver())
                path = None
                if self._sync.keep:
                    path = fleet.keep.seal(self.request.key, self.request.manifest.file_bytes)
                committed = Committed(plan.version, self.request.key, self.request.manifest, path)
                decided = copy.copy(fleet.state)
                decided.commit(committed)
                fleet.keep.save("state", decided)  # the point of no return
            except Exception as error:  # noqa: BLE001 - whatever broke, engines must return to whole weights
                return await self._roll_back(error)
            fleet.state.commit(committed)
            fleet.changed()
            self.outcome.set_result(await self._roll_forward())

    async def _wait_for_engines(self) -> None:
        """With a kept copy a push needs no engine, since they load it when they start."""
        deadline = time.monotonic() + self._fleet.launch.config.recovery.start_timeout_s
        while not self._sync.keep and not self._fleet.started():
            if time.monotonic() > deadline or not self._fleet.state.members:
                raise SyncError("no engine is up, and sync.keep is off", "check", "the fleet")
            await self._fleet.next_change(1.0)

    async def _deliver(self) -> SyncPlan:
        fleet, request = self._fleet, self.request
        await fleet.ping_all()
        members = [member for member in fleet.started() if member.state != "draining"]
        plan, rebuild = self._make_plan(members)
        self.plan.set_result(plan)
        with self._timed("join"):
            try:
                invitation = await asyncio.wait_for(asyncio.shield(self.invitation), self._sync.timeout_s)
            except TimeoutError:
                raise SyncError(f"silent for {self._sync.timeout_s:g} s", "join", SENDER) from None
            self._members = members
            if rebuild:
                ranks = itertools.accumulate((len(_info(member).uuids) for member in members), initial=1)
                first = dict(zip((member.id for member in members), ranks, strict=False))
                await self._on_all(lambda member: fleet.call(member, "join", invitation, first[member.id]))
                fleet.group = tuple(first)
        with self._timed("transfer"):
            step = ("stage", request.manifest)
            if plan.mode == "direct":
                step = ("receive", request.manifest, request.clear_cache)  # type: ignore[assignment]
            await self._on_all(lambda member: fleet.call(member, *step))
        return plan

    def _make_plan(self, members: list[Member]) -> tuple[SyncPlan, bool]:
        state, request = self._fleet.state, self.request
        mode = choose_mode(request.mode, request.rolling, members)
        uuids = [uuid for member in members for uuid in _info(member).uuids]
        transport = choose_transport(self._sync.transport, request.trainer_uuid, uuids) if members else "gloo"
        rebuild = request.epoch != state.epoch or self._fleet.group != tuple(member.id for member in members)
        if rebuild:
            state.epoch += 1
            self._fleet.group = None
            self._fleet.changed()
        peers = [f"{member.id} rank {rank}" for member in members for rank in range(len(_info(member).uuids))]
        return SyncPlan(state.committed.version + 1, mode, transport, state.epoch, peers), rebuild

    async def _on_all(self, call: Callable[[Member], Awaitable[Any]]) -> None:
        async def one(member: Member) -> None:
            try:
                await call(member)
            except SyncError:
                raise
            except RolloutError as error:
                raise SyncError(str(error), self._phase, member.id) from None

        await asyncio.gather(*map(one, self._members))

    async def _unless_stopped(self, work: Awaitable[Any]) -> Any:
        task = asyncio.ensure_future(work)
        await asyncio.wait([task, self._stop], return_when=asyncio.FIRST_COMPLETED)
        if self._stop.done():
            task.cancel()
            raise self._stop.result()
        return task.result()

    async def _roll_back(self, error: Exception) -> None:
        fleet = self._fleet
        if not isinstance(error, SyncError):
            error = SyncError(one_line(error), self._phase, "the controller")
        # When an engine dies, the first to complain is often a bystander whose broadcast broke.
        await fleet.ping_all()
        if dead := [member for member in self._members if member.id not in fleet.state.members]:
            error = SyncError(fleet.farewell(dead[0]), error.phase, dead[0].id)
        survivors = [member for member in self._members if member.id in fleet.state.members]
        if self.plan.done() and self.plan.result().mode == "direct":
            for member in survivors:
                if member.state == "serving":
                    member.state = "restoring"
        fleet.group = None
        fleet.changed()
        self._fail(error)
        await asyncio.gather(*map(fleet.restore, survivors))

    def _fail(self, error: SyncError) -> None:
        (self.outcome if self.plan.done() else self.plan).set_exception(error)

    async def _roll_forward(self) -> SyncOutcome:
        fleet, outcome = self._fleet, self._fleet.state.outcome

        async def commit(member: Member) -> None:
            try:
                paused_s = await fleet.call(member, "commit", fleet.state.committed, self.request.clear_cache)
            except Exception as error:  # noqa: BLE001 - it is replaced, whatever the cause
                outcome.lost_engines.append(member.id)
                fleet.lose(member, one_line(error))
            else:
                outcome.paused_s = max(outcome.paused_s, paused_s)
                fleet.state.restored(member, True, time.time())
                if self.request.rolling:
                    fleet.changed()

        with self._timed("commit"):
            for wave in [[member] for member in self._members] if self.request.rolling else [self._members]:
                await asyncio.gather(*map(commit, wave))
        outcome.phases = self._phases
        fleet.changed()
        return outcome

    @contextlib.contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        self._phase, began = phase, time.perf_counter()
        yield
        self._phases[phase] = time.perf_counter() - began
