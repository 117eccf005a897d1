"""Keeps the fleet at its size: starts engines, watches them, and replaces those that fail.

Each member has one task here, from its start to its end.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import ray

from rollout.common.tasks import BackgroundTasks, first_of, ignore_result, wait_awake
from rollout.controller.adapters import FleetAdapters
from rollout.controller.kept_store import WeightStore
from rollout.controller.launcher import EngineLauncher
from rollout.controller.restorer import Restorer
from rollout.controller.state import EngineRecord, FleetState
from rollout.controller.store import StateStore
from rollout.engine.actor import EngineActor
from rollout.engine.updater import EngineUpdater
from rollout.errors import ServiceError, one_line
from rollout.protocol.calls import Method, P, R, call, cause_of
from rollout.protocol.messages import (
    UNSYNCED,
    ClientProcess,
    Health,
    Launch,
    ModelInfo,
    NoMemory,
    Pause,
    UpdateId,
)

log = logging.getLogger(__name__)

PING_S = 0.5
_PINGS_A_SECOND = 32
"""Over all engines, so that a large fleet leaves the controller free for syncs."""
_LONGEST_PING_S = 4.0


class Unreachable(ServiceError):
    """A call did not get through to an engine that may well be alive."""


class Supervisor:
    """Owns the `FleetState`, and makes every call from the controller to an engine."""

    def __init__(
        self,
        launch: Launch,
        state: FleetState,
        store: StateStore,
        launcher: EngineLauncher,
        adapters: Mapping[str, dict[str, int]],
    ) -> None:
        """`adapters` is what `recover` returns."""
        self.launch, self.state, self.launcher = launch, state, launcher
        self.model = store.load("model", ModelInfo)
        self.handles: dict[str, Any] = {}
        """The actors of the members that have started."""
        self.health: dict[str, Health] = {}
        self.weights_lock = asyncio.Lock()
        """Held by a sync. No restore begins, and no engine is retired, meanwhile."""
        self.store, self.adapters = WeightStore(store.folder), FleetAdapters(self, adapters)
        self.restorer = Restorer(self, self.adapters)
        self.store.reopen(state.kept_parts)
        self.linked: dict[str, str] = {}
        """The engines whose group with the bridge is known to work, and each group's transport."""
        self._updates = itertools.count(1)
        self._shares_gpus, self._changing_hands = launch.config.colocate and launch.device == "cuda", 0
        self._slept_by = state.pause.slept_by
        """The holders of the last sleep, who hold it again if a wake fails."""
        self.revision = 0
        self.tasks = BackgroundTasks()
        self._store, self._recovery = store, launch.config.recovery
        self._changed = asyncio.Event()
        self._watchers: dict[str, asyncio.Task[None]] = {}

    @property
    def ping_s(self) -> float:
        return min(max(PING_S, len(self.state.members) / _PINGS_A_SECOND), _LONGEST_PING_S)

    def started(self) -> list[EngineRecord]:
        return [member for member in self.state.members.values() if member.id in self.handles]

    def up_to_date(self) -> list[EngineRecord]:
        return list(filter(self.state.is_up_to_date, self.started()))

    def next_update(self) -> UpdateId:
        return UpdateId(self.state.incarnation, next(self._updates))

    # The state.

    def changed(self) -> None:
        """Store the state, then wake whoever waits for a change."""
        try:
            self._store.save("state", self.state)
        except Exception:
            log.exception("cannot store the controller's state")
        self.announce()

    def announce(self) -> None:
        self.revision += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def next_change(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            # Python 3.11's `wait_for` would lose a cancellation that comes together with the change.
            async with asyncio.timeout(timeout):
                await self._changed.wait()

    def decide(self, change: Callable[[FleetState], None]) -> None:
        """Store a change of the version, and then make it. If it cannot be stored, raise and change nothing."""
        change(decided := copy.copy(self.state))
        self._store.save("state", decided)
        change(self.state)

    # Calls to engines.

    async def call(
        self, member: EngineRecord, method: Method[EngineActor, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call an engine. The wait ends when it answers, or when it is found dead or stalled and is dropped."""
        if member.id not in self.handles:
            raise ServiceError(member.why_lost)
        reply = asyncio.wrap_future(call(self.handles[member.id], method, *args, **kwargs).future())
        ignore_result(reply)
        try:
            await first_of(reply, self._watchers[member.id])
            if not reply.done():
                raise ServiceError(member.why_lost)
            return reply.result()
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.ActorUnavailableError as error:
            # Its connection broke, as it does while this process is frozen. The next pings will tell.
            raise Unreachable("its actor could not be reached") from error
        except ray.exceptions.RayError as error:
            self.lose(member, cause_of(error))
            raise ServiceError(cause_of(error)) from None

    async def update(
        self, member: EngineRecord, step: Method[EngineUpdater, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Run one of `EngineUpdater`'s methods on an engine."""
        return await self.call(member, EngineActor.update, step, args, kwargs)

    async def until_reached(self, attempt: Callable[[], Awaitable[R]]) -> R:
        """Repeat a call that is safe to repeat. An engine that stays unreachable is dropped by its watcher."""
        while True:
            try:
                return await attempt()
            except Unreachable:
                await asyncio.sleep(PING_S)

    async def ping(self, member: EngineRecord) -> None:
        """Refresh the member's health, and drop it if it has failed. This waits for as long as it is unreachable."""
        revision, settled = self.revision, not self.weights_lock.locked()
        try:
            health = await self.until_reached(lambda: self.call(member, EngineActor.health))
        except ServiceError:
            return
        if health.failure:
            self.lose(member, health.failure)
        elif health.stalled_s > self._recovery.stall_timeout_s:
            self.lose(member, f"it made no progress for {self._recovery.stall_timeout_s:g} s")
        elif member.id in self.state.members:
            self.health[member.id] = health
            if settled and revision == self.revision and not self.weights_lock.locked():
                self._reconcile(member, health)

    async def ping_all(self, timeout: float = 1.0) -> None:
        pings = asyncio.gather(*map(self.ping, self.started()), return_exceptions=True)
        ignore_result(pings)
        with contextlib.suppress(TimeoutError):  # whether an engine is frozen is for its watcher to say
            await wait_awake(pings, timeout)

    def _reconcile(self, member: EngineRecord, health: Health) -> None:
        """Correct an engine that is not as it should be, whatever call was lost, or came late or out of order."""
        if health.pause != self.state.pause:
            if health.pause > self.state.pause:  # it would ignore ours
                self.state.pause = self.state.pause._replace(serial=health.pause.serial + 1)
                self.changed()
            self.tasks.spawn(self._send_pause(member))
        if member.state == "serving" and health.version != self.state.committed.version:
            cause = health.read_back_error or f"it does not hold version {self.state.committed.version}"
            log.warning("%s is restored: %s", member.id, cause)
            if health.read_back_error:
                self.state.last_failure = f"{member.id}: {cause}"
            self.restorer.add(member, partly_loaded=True)
        self.adapters.seen(member, health.adapters)
        for name, version in health.adapters.items():
            if name not in self.state.adapters and version <= self.state.removed:
                self.tasks.spawn(self.adapters.remove_from(member, name))
        if self.state.is_up_to_date(member) and self.adapters.lacking(member):
            self.restorer.bring_adapters(member)

    async def set_paused(self, paused: bool, by: Sequence[ClientProcess] = ()) -> None:
        await self._tell_all(self.state.pause.then(paused=paused, by=by))

    async def set_asleep(
        self, asleep: bool, by: Sequence[ClientProcess] = (), only_sleep: int | None = None
    ) -> None:
        """It waits for a sync to end. If an engine finds no memory to wake in, all sleep on, and it raises.

        With `only_sleep`, it does nothing unless that sleep is still the one in force.
        """
        self._changing_hands += 1
        try:
            while asleep and self._shares_gpus and any(m.info is None for m in self.state.members.values()):
                # An engine that is starting will take its memory, then sleep.
                await self.next_change(self.ping_s)
            async with self.weights_lock:
                if only_sleep not in (None, self.state.pause.sleep):
                    return
                if self.state.pause.sleep and self.state.unserved_since is not None:
                    self.state.unserved_since = time.time()  # a replacement may have waited for this
                if asleep:
                    self.linked.clear()
                self._slept_by = self.state.pause.slept_by or self._slept_by
                if failure := await self._tell_all(self.state.pause.then(asleep=asleep, by=by), surely=True):
                    raise failure
                self.state.wake_failed_since = None
        finally:
            self._changing_hands -= 1
        self.top_up()

    @property
    def waits_for_wake(self) -> bool:
        """An engine that started or was restored now would take memory that the trainer counts on."""
        return self._shares_gpus and bool(self.state.pause.sleep or self._changing_hands)

    async def _tell_all(self, pause: Pause, surely: bool = False) -> NoMemory | None:
        self.state.pause = pause
        self.changed()
        return next(
            filter(None, await asyncio.gather(*(self._send_pause(m, surely) for m in self.started()))), None
        )

    async def _send_pause(self, member: EngineRecord, surely: bool = False) -> NoMemory | None:
        """With `surely` it waits for an engine that cannot be reached, until that answers or is dropped."""

        def send() -> Awaitable[None]:
            return self.call(member, EngineActor.set_pause, self.state.pause)

        try:
            await (self.until_reached(send) if surely else send())
        except Unreachable:
            pass  # it is sent again after the next ping
        except NoMemory as error:
            if not self.state.pause.sleep:
                self.state.last_failure = str(error)
                self.linked.clear()
                await self._tell_all(self.state.pause.then(asleep=True, by=self._slept_by), surely)
            return error
        except Exception as error:  # noqa: BLE001 - an engine that cannot be paused goes, whatever the cause
            self.lose(member, one_line(error))
        return None

    # An engine's life.

    def adopt(self) -> asyncio.Task[None]:
        """Take over the engines that an earlier controller left, at once, so that no client sees them gone.

        The returned task finishes or undoes the sync that the earlier controller was in.
        """
        if self.model is None:
            for member in self.state.staying():
                if self.launcher.find(member.id) is not None:  # told to start, it describes the model again
                    member.state, member.info = "starting", None
        known = [member for member in self.state.members.values() if member.info is not None]
        for member in known:
            if (handle := self.launcher.find(member.id)) is not None:
                self.handles[member.id] = handle
        for member in self.state.members.values():
            self._watchers[member.id] = self.tasks.spawn(self._watch(member))
        for member in list(self.state.members.values()):
            if member.state == "draining" or (member.info is not None and member.id not in self.handles):
                self.lose(member, "its actor died")
        self.changed()
        for member in known:
            self.restorer.add(member)
        return self.tasks.spawn(self.restorer.settled(known, self._recovery.stall_timeout_s))

    def top_up(self) -> None:
        """Start the engines that the fleet is short of."""
        restarts = self.state.restarts
        while not self.waits_for_wake and (member := self.state.launch(time.time())):
            if self.state.restarts > restarts:
                restarts = self.state.restarts
                log.warning(
                    "restart %d: %s starts, after the loss of %s",
                    restarts,
                    member.id,
                    self.state.last_failure,
                )
            self.changed()
            self._watchers[member.id] = self.tasks.spawn(self._watch(member))

    async def _watch(self, member: EngineRecord) -> None:
        patience_s = self._recovery.stall_timeout_s
        try:
            if member.info is None:
                await self._start(member)
                self.restorer.add(member)
            while member.id in self.state.members:
                await wait_awake(self.ping(member), patience_s)
                await asyncio.sleep(self.ping_s)
        except TimeoutError:
            self.lose(member, f"its actor did not answer for {patience_s:g} s")
        except Exception as error:  # noqa: BLE001 - every failure has the same remedy
            self.lose(member, cause_of(error))

    async def _start(self, member: EngineRecord) -> None:
        handle = self.launcher.find(member.id) or await self.launcher.create(member.id)
        try:
            info, model = await wait_awake(call(handle, EngineActor.start), self._recovery.start_timeout_s)
        except TimeoutError:
            raise ServiceError(f"it did not start within {self._recovery.start_timeout_s:g} s") from None
        sync = self.launch.config.sync
        if info.staging == "none" and (sync.mode == "staged" or sync.rolling):
            raise ServiceError("a staging copy of the weights fits neither its GPU nor its host memory")
        if self.model is None:
            self.model = model
            self._store.save("model", self.model)
        elif model.sharding != self.model.sharding:
            raise ServiceError("its ranks divide the weights in another way than those of the other engines")
        elif model.fingerprint != self.model.fingerprint and self.state.committed.version == 0:
            raise ServiceError(f"its copy of {self.launch.config.model!r} is not the fleet's version 0")
        if self.state.fingerprint is None and info.from_folder:
            await self._keep_unsynced(handle, model)
        told = Pause()
        while told != self.state.pause:  # it must know of a pause before a sync or a restore lets it run
            told = self.state.pause
            await wait_awake(call(handle, EngineActor.set_pause, told), self._recovery.start_timeout_s)
        self.handles[member.id], member.info = handle, info
        self.state.kv_cache_bytes = self.state.kv_cache_bytes or info.kv_cache_bytes
        if member.state == "starting":
            member.state = "restoring"
        self.changed()

    async def _keep_unsynced(self, handle: Any, model: ModelInfo) -> None:
        """From now on an engine can start without the checkpoint's folder. If this fails, the next engine tries."""
        self.state.fingerprint = model.fingerprint
        try:
            if model.unsynced:
                exported = call(handle, EngineActor.export_unsynced)
                content = await wait_awake(exported, self._recovery.start_timeout_s)
                self.store.reserve(UNSYNCED, 1)
                await asyncio.to_thread(self.store.write_whole, UNSYNCED, memoryview(content))
        except Exception as error:  # noqa: BLE001 - the engine itself is sound
            self.state.fingerprint = None
            log.warning("new engines will need %s: %s", self.launch.config.model, one_line(error))

    async def retire(self, member: EngineRecord) -> None:
        """Move a draining engine's requests, then end it. It is left alone during a sync that it is part of."""
        async with self.weights_lock:
            with contextlib.suppress(Exception):
                await wait_awake(self.call(member, EngineActor.evict, True), self._recovery.stall_timeout_s)
            self.lose(member, "scaled down")

    def lose(self, member: EngineRecord, cause: str) -> None:
        """Kill an engine, and take it out of the fleet."""
        if member.id not in self.state.members:
            return
        if member.state != "draining":
            log.warning("%s leaves the fleet: %s", member.id, cause)
        self.launcher.kill(member.id)
        self.handles.pop(member.id, None)
        self.health.pop(member.id, None)
        self.linked.pop(member.id, None)
        self.restorer.discard(member)
        self.adapters.forget(member)
        self.state.lose(member, cause, time.time())
        self.changed()
        if (watcher := self._watchers.pop(member.id, None)) and watcher is not asyncio.current_task():
            watcher.cancel()
