"""A weight sync, as the controller runs it. `Sync.run` has its steps in order.

There is one point of no return: storing the new `Committed`. It is passed once any engine has verified the
weights. Before it, a failure brings every engine back to the old version. After it, the sync rolls forward, and
an engine that missed the weights is restored or replaced. No engine resumes with a version that has not been
stored, so a number is never used for two sets of weights.

The trainer's side is in `trainer_bridge.sync`, and each engine's is in `rollout.engine.updater`.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Literal, TypeVar

from rollout.common.tasks import first_of, ignore_result, wait_awake
from rollout.controller.state import EngineRecord
from rollout.controller.supervisor import Supervisor, Unreachable
from rollout.engine.updater import EngineUpdater
from rollout.errors import SENDER, SyncError, one_line
from rollout.protocol.messages import Committed, Delivery, EnginesLost, SyncOutcome, SyncPlan, SyncRequest
from rollout.weights.transports import choose_transport

T = TypeVar("T")

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0
_SETTLE_S = 2.0
"""How long a sync waits for an engine that missed it to stop serving the old version."""


class Sync:
    """One attempt to give every engine the next version.

    The bridge waits for `plan`, and calls `join`, `transfer` and `deliver` as it goes, and `losses` throughout.
    Then it waits for `outcome`.
    """

    def __init__(self, fleet: Supervisor, request: SyncRequest) -> None:
        loop = asyncio.get_running_loop()
        self.request = request
        self.plan: asyncio.Future[SyncPlan] = loop.create_future()
        self.outcome: asyncio.Future[SyncOutcome] = loop.create_future()
        self._fleet, self._settings = fleet, fleet.launch.config.sync
        self._abandoned: asyncio.Future[SyncError] = loop.create_future()
        self._delivery: asyncio.Future[Delivery] = loop.create_future()
        self._members: dict[str, EngineRecord] = {}
        """The engines that the weights are for."""
        self._spared: list[EngineRecord] = []
        self._steps: dict[str, asyncio.Task[None]] = {}
        """Each engine's latest step."""
        self._failures: dict[str, SyncError] = {}
        self._news, self._heard = asyncio.Event(), asyncio.Event()
        self.ended = self._direct = False
        self._phase, self._phases = "check", dict[str, float]()

    async def run(self) -> None:
        """Whatever happens, the bridge gets an answer."""
        fleet = self._fleet
        try:
            await self._unless_abandoned(self._wait_for_engines())
            async with fleet.weights_lock:
                fleet.restorer.interrupt()
                self._update_id = fleet.next_update()
                try:
                    fleet.commit(await self._unless_abandoned(self._gather()))  # the point of no return
                except Exception as error:  # noqa: BLE001 - whatever broke, engines must return to valid weights
                    return await self._roll_back(error)
                outcome, missed = await self._roll_forward()
            await fleet.restorer.settled(missed, _SETTLE_S)
            self.outcome.set_result(self._summarise(outcome, missed))
            fleet.changed()
        except Exception as error:  # noqa: BLE001 - the supervisor's pings restore an engine that is left behind
            self._fail(self._explain(error))
        finally:
            self.ended = True
            self._news.set()

    # The bridge's calls.

    def join(self, invitations: dict[str, dict[str, Any]]) -> None:
        self._enter("join")
        for engine, invitation in invitations.items():
            self._fleet.linked[engine] = invitation["transport"]
            self._then(self._members[engine], EngineUpdater.join, invitation)

    async def transfer(self, direct: bool) -> list[str]:
        """Ready the engines for the weights, and return those to send them to."""
        self._enter("transfer")
        if direct:
            self._spare_one()
            await self._catch_up()  # the transfer will pause them
            self._enter("transfer")
            self._direct = True
        for member in self._healthy():
            if direct:
                self._then(member, EngineUpdater.receive, self.request.key, self.request.clear_cache)
            else:
                self._then(member, EngineUpdater.stage, self.request.key, awaited=False)
        return list(self._members)

    async def losses(self, known: Collection[str]) -> dict[str, SyncError]:
        """The engines that have failed, once there are more than `known` or after a moment. It is a heartbeat."""
        self._heard.set()
        if self._failures.keys() <= set(known) and not self.outcome.done():
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), min(_HEARTBEAT_S, self._settings.timeout_s / 4))
        if self.outcome.done():
            self.outcome.result()
        return self._failures

    def deliver(self, delivery: Delivery) -> None:
        if not self._delivery.done():
            self._delivery.set_result(delivery)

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

    async def _gather(self) -> Committed:
        await self._fleet.ping_all()
        if self._fleet.state.pause.sleep:
            await self._take_weights()
        self.plan.set_result(self._make_plan())
        waiting = self._healthy() if self.request.clear_cache else []
        # An engine that fails here has no part of this sync to undo, and is dealt with by the next step.
        self._caught_up = {
            m.id: asyncio.ensure_future(self._fleet.update(m, EngineUpdater.catch_up)) for m in waiting
        }
        for each in self._caught_up.values():
            ignore_result(each)
        delivery = await self._await_delivery()
        for engine, failure in delivery.failures.items():
            self._lose(self._members[engine], failure)
        await asyncio.gather(
            *(self._steps[member.id] for member in self._healthy() if member.id in self._steps)
        )
        if not self._direct:
            await self._catch_up()  # the commit will pause them
        self._raise_if_all_failed()
        return self._describe(delivery)

    async def _take_weights(self) -> None:
        """Sleeping engines need their weights' memory back. If one gets none, all sleep on as they were."""
        fleet = self._fleet
        self._members = {member.id: member for member in fleet.started() if member.state != "draining"}
        taking = (
            fleet.update(m, EngineUpdater.take_weights, self._update_id) for m in self._members.values()
        )
        for engine, error in zip(
            self._members, await asyncio.gather(*taking, return_exceptions=True), strict=True
        ):
            if isinstance(error, SyncError) and engine in fleet.state.members:
                raise error

    def _make_plan(self) -> SyncPlan:
        fleet, request, committed = self._fleet, self.request, self._fleet.state.committed
        members = [member for member in fleet.started() if member.state != "draining"]
        asleep = bool(fleet.state.pause.sleep)  # so there is no staging space, and no decoding to go on with
        mode = "direct" if asleep else choose_mode(request.mode, request.rolling, members)
        machines = {*(request.machines or [""]), *(member.info.machine for member in members if member.info)}
        together = len(machines) == 1 and "" not in machines
        uuids = [uuid for member in members for uuid in member.uuids]
        transport = (
            choose_transport(self._settings.transport, request.trainer_uuids, uuids, together)
            if members
            else "gloo"
        )
        self._members = {member.id: member for member in members}
        return SyncPlan(
            version=fleet.state.version + 1,
            mode=mode,
            transport=transport,
            engines=list(self._members),
            unlinked=[
                e for e in self._members if not transport == fleet.linked.get(e) == request.endpoints.get(e)
            ],
            base=committed.key if all(map(fleet.state.is_up_to_date, members)) else None,
            no_staging=asleep or any(map(_has_no_staging, members)),
            asleep=asleep,
        )

    async def _await_delivery(self) -> Delivery:
        timeout_s = self._settings.timeout_s
        while not self._delivery.done():
            self._raise_if_all_failed()
            self._heard.clear()
            heard = asyncio.ensure_future(self._heard.wait())
            try:
                await wait_awake(first_of(heard, self._delivery), timeout_s + _HEARTBEAT_S)
            except TimeoutError:
                raise SyncError(f"it was silent for {timeout_s:g} s", self._phase, SENDER) from None
            finally:
                heard.cancel()
        return self._delivery.result()

    def _spare_one(self) -> None:
        """A direct push that fails leaves its engines half-written. One stays out if nothing else could mend them."""
        state = self._fleet.state
        unkept = (
            self._settings.keep and state.committed.version and self._fleet.store.fault(state.committed.key)
        )
        if unkept and len(self._healthy()) > 1:
            self._spared = [member for member in self._healthy() if state.is_up_to_date(member)][-1:]
        for member in self._spared:
            del self._members[member.id]

    async def _catch_up(self) -> None:
        """Let the engines finish the recomputation that the last sync caused, or quick syncs would starve them."""
        began, ours = time.perf_counter(), (self._caught_up.get(member.id) for member in self._healthy())
        if pending := [each for each in ours if each is not None and not each.done()]:
            await asyncio.wait(pending)
            if any(not each.exception() and each.result() for each in pending):
                self._phases["catch_up"] = time.perf_counter() - began

    def _describe(self, delivery: Delivery) -> Committed:
        request, path, parts = self.request, None, len(self.request.trainer_uuids)
        try:
            path = self._fleet.store.reserve(request.key, parts) if self._settings.keep else None
        except SyncError as error:
            log.warning("%s. Until the next sync, only the engines hold this version", error.cause)
        assert delivery.manifest is not None
        adapters = dict(self._fleet.state.versions.adapters)
        return Committed(
            self.plan.result().version, request.key, delivery.manifest, path, request.step, parts, adapters
        )

    async def _roll_back(self, error: Exception) -> None:
        fleet, error = self._fleet, self._explain(error)
        self.abandon(error.cause, error.phase, error.peer)  # refuses the bridge's later calls
        # When an engine dies, the first to complain is often a sender whose exchange broke.
        await fleet.ping_all()
        dead = [member for member in self._members.values() if member.id not in fleet.state.members]
        if dead and len(dead) == len(self._members):
            kind = EnginesLost if self._settings.keep and error in self._failures.values() else SyncError
            error = kind(dead[0].why_lost, error.phase, dead[0].id)
        for member in [*self._members.values(), *self._spared]:
            fleet.restorer.add(member, partly_loaded=self._direct and member.id in self._members)
        self._fail(error)

    def _explain(self, error: Exception) -> SyncError:
        return (
            error
            if isinstance(error, SyncError)
            else SyncError(one_line(error), self._phase, "the controller")
        )

    def _fail(self, error: SyncError) -> None:
        log.warning("rollback to version %d: %s", self._fleet.state.version, error)
        if not (answer := self.outcome if self.plan.done() else self.plan).done():
            answer.set_exception(error)
            ignore_result(answer)  # the bridge may be gone

    # After it.

    async def _roll_forward(self) -> tuple[SyncOutcome, list[EngineRecord]]:
        """Also returns the engines that did not take the version."""
        fleet, healthy, began = self._fleet, self._healthy(), time.perf_counter()
        self._phase, outcome = "commit", fleet.state.outcome
        for wave in [[member] for member in healthy] if self.request.rolling else [healthy]:
            await asyncio.gather(*(self._commit(member, outcome) for member in wave))
        outcome.phases = self._phases | {"commit": time.perf_counter() - began}
        missed = [
            member
            for member in [*self._members.values(), *self._spared]
            if not fleet.state.is_up_to_date(member)
        ]
        for member in missed:
            fleet.restorer.add(member, partly_loaded=True)
        fleet.tasks.spawn(fleet.store.keep_only(fleet.state.committed))
        return outcome, missed

    async def _commit(self, member: EngineRecord, outcome: SyncOutcome) -> None:
        fleet, request = self._fleet, self.request
        try:
            result = await fleet.update(
                member, EngineUpdater.commit, self._update_id, fleet.state.committed, request.clear_cache
            )
        except Unreachable:
            pass  # the commit may or may not have arrived, and a restore is right either way
        except Exception as error:  # noqa: BLE001 - the engine is replaced, whatever the cause
            fleet.lose(member, one_line(error))
        else:
            outcome.paused_s = max(outcome.paused_s, result.paused_s)
            outcome.recomputed_tokens += result.recomputed_tokens
            fleet.restorer.discard(member)
            fleet.state.restored(member, True, time.time())
            if request.rolling:
                fleet.changed()

    def _summarise(self, outcome: SyncOutcome, missed: list[EngineRecord]) -> SyncOutcome:
        fleet = self._fleet
        outcome.lost_engines = [
            m.id for m in missed if m.id in self._failures or m.id not in fleet.state.members
        ]
        plan = self.plan.result()
        log.info(
            "sync to version %d (step %s): %s over %s, %d of %d engines, paused for %.3f s, %d tokens to recompute",
            *(plan.version, self.request.step, plan.mode, plan.transport),
            *(len(plan.engines) - len(outcome.lost_engines), len(plan.engines)),
            *(outcome.paused_s, outcome.recomputed_tokens),
        )
        return outcome

    # Helpers.

    def _healthy(self) -> list[EngineRecord]:
        return [member for member in self._members.values() if member.id not in self._failures]

    def _enter(self, phase: str) -> None:
        if self._abandoned.done():
            raise self._abandoned.result()
        self._phase = phase

    def _then(
        self, member: EngineRecord, step: Callable[..., Awaitable[None]], *args: Any, awaited: bool = True
    ) -> None:
        """Run a step on an engine after its last one. A failure is this engine's alone."""
        before, phase = self._steps.get(member.id), self._phase

        async def run() -> None:
            try:
                if before is not None:
                    await asyncio.shield(before)
                if member.id not in self._failures:
                    await self._fleet.update(member, step, self._update_id, *args)
            except SyncError as error:
                self._lose(member, error)
            except Exception as error:  # noqa: BLE001 - it is this engine's, whatever it is
                self._lose(member, SyncError(one_line(error), phase, member.id))

        task = self._fleet.tasks.spawn(run())
        if awaited:
            self._steps[member.id] = task

    def _lose(self, member: EngineRecord, failure: SyncError) -> None:
        if member.id in self._failures or self._phase == "commit" or self._abandoned.done():
            return
        self._failures[member.id] = failure
        if self._healthy():
            log.warning("%s misses version %d: %s", member.id, self.plan.result().version, failure)
        self._news.set()
        self._heard.set()

    def _raise_if_all_failed(self) -> None:
        if self._members and not self._healthy():
            raise next(iter(self._failures.values()))

    async def _unless_abandoned(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        await first_of(task, self._abandoned)
        if self._abandoned.done():
            ignore_result(task)
            task.cancel()
            raise self._abandoned.result()
        return task.result()


def _has_no_staging(member: EngineRecord) -> bool:
    return member.info is not None and member.info.staging == "none"


def choose_mode(requested: str, rolling: bool, members: list[EngineRecord]) -> Literal["direct", "staged"]:
    no_staging = [member.id for member in members if _has_no_staging(member)]
    if no_staging and (requested == "staged" or rolling):
        raise SyncError("it reserved no staging space at start; see sync.staging", "check", no_staging[0])
    return "direct" if requested == "direct" or no_staging else "staged"
