"""A sync of the base model. Its weights go from the trainer's ranks straight to the engines' workers."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, Literal

from rollout.common.tasks import first_of, ignore_result, wait_awake
from rollout.controller.state import EngineRecord
from rollout.controller.supervisor import Supervisor, Unreachable
from rollout.controller.sync import Sync
from rollout.engine.updater import EngineUpdater
from rollout.errors import SENDER, SyncError, one_line
from rollout.protocol.messages import (
    CommitResult,
    Committed,
    Delivery,
    EnginesLost,
    SyncOutcome,
    SyncPlan,
    SyncRequest,
)
from rollout.weights.transports import choose_transport

log = logging.getLogger(__name__)

_HEARTBEAT_S = 1.0


class BaseSync(Sync):
    """A `Sync` that the bridge steers.

    The bridge waits for `plan`, and calls `join`, `transfer` and `deliver` as it goes, and `losses` throughout.
    Then it waits for `outcome`.
    """

    def __init__(self, fleet: Supervisor, request: SyncRequest) -> None:
        super().__init__(fleet, request.key, None, request.clear_cache)
        loop = asyncio.get_running_loop()
        self.request, self.rolling = request, request.rolling
        self.plan: asyncio.Future[SyncPlan] = loop.create_future()
        self._delivery: asyncio.Future[Delivery] = loop.create_future()
        self._spared: list[EngineRecord] = []
        self._heard = asyncio.Event()
        self._direct = False

    # The bridge's calls.

    def join(self, invitations: dict[str, dict[str, Any]]) -> None:
        self._enter("join")
        for engine, invitation in invitations.items():
            self._fleet.linked[engine] = invitation["transport"]
            self._then_update(self._members[engine], EngineUpdater.join, invitation)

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
                self._then_update(member, EngineUpdater.receive, self.request.key, self.request.clear_cache)
            else:
                self._then_update(member, EngineUpdater.stage, self.request.key, awaited=False)
        return list(self._members)

    async def losses(self, known: Collection[str]) -> dict[str, SyncError]:
        """The engines that have failed, once there are more than `known` or after a moment. It is a heartbeat."""
        self._heard.set()
        if self._failures.keys() <= set(known) and not self.outcome.done():
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(_HEARTBEAT_S, self._settings.timeout_s / 4)):
                    await self._news.wait()
        if self.outcome.done():
            self.outcome.result()
        return self._failures

    def deliver(self, delivery: Delivery) -> None:
        if not self._delivery.done():
            self._delivery.set_result(delivery)

    # Before the point of no return.

    async def _prepare(self) -> None:
        """With a kept copy a sync needs no engine, since engines load the copy when they start."""
        deadline = time.monotonic() + self._fleet.launch.config.recovery.start_timeout_s
        while not self._settings.keep and not self._fleet.started():
            if time.monotonic() > deadline or not self._fleet.state.members:
                raise SyncError("no engine is up, and sync.keep is off", "check", "the fleet")
            await self._fleet.next_change(1.0)

    async def _transfer(self) -> None:
        self._fleet.restorer.interrupt()
        self._update_id = self._fleet.next_update()
        await self._fleet.ping_all()
        if self._fleet.state.pause.sleep:
            await self._take_weights()
        self.plan.set_result(self._make_plan())
        self._begin_catch_up()
        delivery = await self._await_delivery()
        for engine, failure in delivery.failures.items():
            self._lose(self._members[engine], failure)
        await self._await_steps()
        if not self._direct:
            await self._catch_up()  # the commit will pause them
        self._raise_if_all_failed()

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
        unkept = self._settings.keep and state.committed.version and self._fleet.restorer.kept_copy_fault()
        if unkept and len(self._healthy()) > 1:
            self._spared = [member for member in self._healthy() if state.is_up_to_date(member)][-1:]
        for member in self._spared:
            del self._members[member.id]

    def _store_version(self) -> SyncOutcome:
        fleet, delivery = self._fleet, self._delivery.result()
        request, path, parts = self.request, None, len(self.request.trainer_uuids)
        try:
            path = self._fleet.store.reserve(request.key, parts) if self._settings.keep else None
        except SyncError as error:
            log.warning("%s. Only the engines hold this version, until one can write it", error.cause)
        assert delivery.manifest is not None
        version, adapters = self.plan.result().version, dict(fleet.state.versions.adapters)
        committed = Committed(version, request.key, delivery.manifest, path, request.step, parts, adapters)
        fleet.decide(lambda state: state.commit(committed))
        fleet.announce()
        return fleet.state.outcome

    async def _roll_back(self, error: SyncError) -> SyncError:
        fleet = self._fleet
        # When an engine dies, the first to complain is often a sender whose exchange broke.
        await fleet.ping_all()
        dead = [member for member in self._members.values() if member.id not in fleet.state.members]
        if dead and len(dead) == len(self._members):
            kind = EnginesLost if self._settings.keep and error in self._failures.values() else SyncError
            error = kind(dead[0].why_lost, error.phase, dead[0].id)
        for member in [*self._members.values(), *self._spared]:
            fleet.restorer.add(member, partly_loaded=self._direct and member.id in self._members)
        return error

    def _fail(self, error: SyncError) -> None:
        super()._fail(error)
        if not self.plan.done():
            self.plan.set_exception(error)
            ignore_result(self.plan)

    # After it.

    async def _commit(self, member: EngineRecord) -> CommitResult | None:
        fleet, committed = self._fleet, self._fleet.state.committed
        try:
            result = await fleet.update(
                member, EngineUpdater.commit, self._update_id, committed, self._clear_cache
            )
        except Unreachable:
            return None  # the commit may or may not have arrived, and a restore is right either way
        except Exception as error:  # noqa: BLE001 - the engine is replaced, whatever the cause
            fleet.lose(member, one_line(error))
            return None
        fleet.restorer.discard(member)
        fleet.state.restored(member, True, time.time())
        if self.rolling:
            fleet.changed()
        return result

    def _restore_missed(self) -> list[EngineRecord]:
        missed = [
            m for m in [*self._members.values(), *self._spared] if not self._fleet.state.is_up_to_date(m)
        ]
        for member in missed:
            self._fleet.restorer.add(member, partly_loaded=True)
        return missed

    def _log(self, outcome: SyncOutcome) -> None:
        plan = self.plan.result()
        log.info(
            "sync to version %d (step %s): %s over %s, %d of %d engines, paused for %.3f s, %d tokens to recompute",
            *(plan.version, self.request.step, plan.mode, plan.transport),
            *(len(plan.engines) - len(outcome.lost_engines), len(plan.engines)),
            *(outcome.paused_s, outcome.recomputed_tokens),
        )

    # Helpers.

    def _then_update(
        self, member: EngineRecord, step: Callable[..., Awaitable[None]], *args: Any, awaited: bool = True
    ) -> None:
        self._then(
            member, functools.partial(self._fleet.update, member, step, self._update_id, *args), awaited
        )

    def _lose(self, member: EngineRecord, failure: SyncError) -> None:
        super()._lose(member, failure)
        self._heard.set()  # so that `_await_delivery` sees whether any engine is left

    def _raise_if_all_failed(self) -> None:
        if self._members and not self._healthy():
            raise next(iter(self._failures.values()))


def _has_no_staging(member: EngineRecord) -> bool:
    return member.info is not None and member.info.staging == "none"


def choose_mode(requested: str, rolling: bool, members: list[EngineRecord]) -> Literal["direct", "staged"]:
    no_staging = [member.id for member in members if _has_no_staging(member)]
    if no_staging and (requested == "staged" or rolling):
        raise SyncError("it reserved no staging space at start; see sync.staging", "check", no_staging[0])
    return "direct" if requested == "direct" or no_staging else "staged"
