"""The protocol of a sync, for the base and for adapters alike. `Sync.run` has its steps in order.

There is one point of no return: storing the new version. It is passed once any engine has verified the weights.
Before it, a failure brings every engine back to the old version. After it, the sync rolls forward, and an engine
that missed the weights is restored or replaced. No engine resumes with a version that has not been stored, so a
number is never used for two sets of weights.

The trainer's side is in `trainer_bridge.sync`, and each engine's is in `rollout.engine.updater`.
"""

from __future__ import annotations

import abc
import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollout.common.tasks import first_of, ignore_result
from rollout.controller.state import EngineRecord
from rollout.controller.supervisor import Supervisor
from rollout.engine.updater import EngineUpdater
from rollout.errors import SENDER, SyncError, one_line
from rollout.protocol.messages import CommitResult, SyncOutcome

T = TypeVar("T")

log = logging.getLogger(__name__)

_SETTLE_S = 2.0
"""How long a sync waits for an engine that missed it to stop serving the old version."""


class Sync(abc.ABC):
    """One attempt to give every engine the next version of one target: the base, or an adapter."""

    rolling = False

    def __init__(self, fleet: Supervisor, key: str, adapter: str | None, clear_cache: bool) -> None:
        loop = asyncio.get_running_loop()
        self.key, self.ended = key, False
        self.outcome: asyncio.Future[SyncOutcome] = loop.create_future()
        self._fleet, self._settings = fleet, fleet.launch.config.sync
        self._adapter, self._clear_cache = adapter, clear_cache
        self._abandoned: asyncio.Future[SyncError] = loop.create_future()
        self._members: dict[str, EngineRecord] = {}
        """The engines that the weights are for."""
        self._steps: dict[str, asyncio.Task[None]] = {}
        """Each engine's latest step."""
        self._catching_up: dict[str, asyncio.Future[bool]] = {}
        self._failures: dict[str, SyncError] = {}
        self._news = asyncio.Event()
        """Set when an engine fails, and when the sync ends."""
        self._phase, self._phases = "check", dict[str, float]()

    async def run(self) -> None:
        """Whatever happens, the bridge gets an answer."""
        fleet = self._fleet
        try:
            await self._unless_abandoned(self._prepare())
            async with fleet.weights_lock:
                try:
                    await self._unless_abandoned(self._transfer())
                    outcome = self._store_version()  # the point of no return
                except Exception as error:  # noqa: BLE001 - whatever broke, engines must return to valid weights
                    failure = self._explain(error)
                    self.abandon(
                        failure.cause, failure.phase, failure.peer
                    )  # refuses the bridge's later calls
                    self._fail(await self._roll_back(failure))
                    return
                await self._commit_all(outcome)
                missed = self._restore_missed()
                fleet.announce()
                fleet.tasks.spawn(fleet.store.keep_only(fleet.state.kept_parts))
            await fleet.restorer.settled(missed, _SETTLE_S)
            lost = (m for m in missed if m.id in self._failures or m.id not in fleet.state.members)
            outcome.lost_engines = [member.id for member in lost]
            self._log(outcome)
            self.outcome.set_result(outcome)
            fleet.changed()
        except Exception as error:  # noqa: BLE001 - the supervisor's pings restore an engine that is left behind
            self._fail(self._explain(error))
        finally:
            self.ended = True
            self._news.set()

    def abandon(self, cause: str, phase: str | None = None, peer: str = SENDER) -> None:
        """Give the sync up, unless it is past the point of no return."""
        if not self._abandoned.done():
            self._abandoned.set_result(SyncError(cause, phase or self._phase, peer))

    # What differs between the targets, in the order of `run`.

    @abc.abstractmethod
    async def _prepare(self) -> None:
        """What can be done while another sync runs."""

    @abc.abstractmethod
    async def _transfer(self) -> None:
        """Return once the engines that have not failed hold the weights, verified."""

    @abc.abstractmethod
    def _store_version(self) -> SyncOutcome:
        """Returns the outcome to fill in."""

    @abc.abstractmethod
    async def _roll_back(self, error: SyncError) -> SyncError:
        """Returns the error to report."""

    @abc.abstractmethod
    async def _commit(self, member: EngineRecord) -> CommitResult | None:
        """Have one engine serve the new version. None if it may not have."""

    @abc.abstractmethod
    def _restore_missed(self) -> list[EngineRecord]:
        """Hand the engines that lack the new version to the restorer, and return them."""

    @abc.abstractmethod
    def _log(self, outcome: SyncOutcome) -> None: ...

    # What they share.

    def _begin_catch_up(self) -> None:
        """An engine that fails here has no part of this sync to undo, and is dealt with by the next step."""
        if self._clear_cache:
            for member in self._healthy():
                waiting = self._fleet.update(member, EngineUpdater.catch_up, self._adapter)
                self._catching_up[member.id] = asyncio.ensure_future(waiting)
                ignore_result(self._catching_up[member.id])

    async def _catch_up(self) -> None:
        """Let the engines finish the recomputation that the last sync caused, or quick syncs would starve them."""
        began, ours = time.perf_counter(), (self._catching_up.get(member.id) for member in self._healthy())
        if pending := [each for each in ours if each is not None and not each.done()]:
            await asyncio.wait(pending)
            if any(not each.exception() and each.result() for each in pending):
                self._phases["catch_up"] = time.perf_counter() - began

    async def _commit_all(self, outcome: SyncOutcome) -> None:
        healthy, began = self._healthy(), time.perf_counter()
        self._phase = "commit"
        waves = [[member] for member in healthy] if self.rolling else [healthy]
        for wave in waves:
            for result in await asyncio.gather(*map(self._commit, wave)):
                if result is not None:
                    outcome.paused_s = max(outcome.paused_s, result.paused_s)
                    outcome.recomputed_tokens += result.recomputed_tokens
        outcome.phases = self._phases | {"commit": time.perf_counter() - began}

    def _healthy(self) -> list[EngineRecord]:
        return [member for member in self._members.values() if member.id not in self._failures]

    def _enter(self, phase: str) -> None:
        if self._abandoned.done():
            raise self._abandoned.result()
        self._phase = phase

    def _then(self, member: EngineRecord, step: Callable[[], Awaitable[None]], awaited: bool = True) -> None:
        """Run a step on an engine after its last one. A failure is this engine's alone."""
        before, phase = self._steps.get(member.id), self._phase

        async def run() -> None:
            try:
                if before is not None:
                    await asyncio.shield(before)
                if member.id not in self._failures:
                    await step()
            except SyncError as error:
                self._lose(member, error)
            except Exception as error:  # noqa: BLE001 - it is this engine's, whatever it is
                self._lose(member, SyncError(one_line(error), phase, member.id))

        task = self._fleet.tasks.spawn(run())
        if awaited:
            self._steps[member.id] = task

    async def _await_steps(self) -> None:
        await asyncio.gather(*(self._steps[m.id] for m in self._healthy() if m.id in self._steps))

    def _lose(self, member: EngineRecord, failure: SyncError) -> None:
        if member.id in self._failures or self._phase == "commit" or self._abandoned.done():
            return
        self._failures[member.id] = failure
        if self._healthy():
            log.warning("%s misses version %d: %s", member.id, self._fleet.state.version + 1, failure)
        self._news.set()

    async def _unless_abandoned(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        await first_of(task, self._abandoned)
        if self._abandoned.done():
            ignore_result(task)
            task.cancel()
            raise self._abandoned.result()
        return task.result()

    def _explain(self, error: Exception) -> SyncError:
        if isinstance(error, SyncError):
            return error
        return SyncError(one_line(error), self._phase, "the controller")

    def _fail(self, error: SyncError) -> None:
        log.warning("rollback to version %d: %s", self._fleet.state.version, error)
        if not self.outcome.done():
            self.outcome.set_exception(error)
            ignore_result(self.outcome)  # the bridge may be gone
