"""The real supervisor, coordinator and engine updater in one event loop, for tests of their logic.

Ray and vLLM are faked. A call takes a seeded random number of turns of the loop to arrive, so calls overtake
each other as they do in Ray.
"""

import asyncio
import concurrent.futures
import contextlib
import itertools
import random
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import ray

from rollout import ServiceConfig, SyncError
from rollout.cluster import ray_internals
from rollout.common.tasks import ignore_result
from rollout.controller import coordinator, kept_repair, liveness, pins, state, supervisor
from rollout.controller.base_sync import BaseSync
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.recovery import recover
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.engine.actor import EngineActor
from rollout.engine.adapters import EngineAdapters
from rollout.engine.follower import Followers
from rollout.engine.health import StallTimer
from rollout.engine.updater import EngineUpdater
from rollout.models.layout import Layout, TensorSpec
from rollout.protocol.manifest import WeightManifest
from rollout.protocol.messages import (
    AdapterRequest,
    Delivery,
    Digests,
    EngineInfo,
    Launch,
    ModelInfo,
    NoMemory,
    SyncRequest,
)
from rollout.weights import adapter_format
from rollout.weights.kept_copy import DATA_START, writes
from scheduler_ext import core_calls

MODEL = ModelInfo(1, 2, "float32", (), 1, 1, "", {}, {}, Layout(()), None, "checkpoint", b"shares")


def manifest(number):
    return WeightManifest((TensorSpec("w", (1,), "float32"),), (number,))


def digest_of(key):
    return manifest(int(key.rpartition("-")[2])).digest


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"{condition} never held"
        await asyncio.sleep(0.001)


class Core:
    """Stands in for `VllmCore`, `WeightLoader` and `OutputGate`. `ran` has each (version, weights) it delivered."""

    dead = False

    def __init__(self):
        self.paused, self.version, self.weights = False, 0, ""
        self.ran, self.running_requests, self.recomputing, self.recomputed = set(), 0, 0, 0
        self.held, self.spoiled_loads = None, 0
        """What it ran with behind the closed gate, and how many of the next loads go wrong without a word."""
        self.asleep, self.no_memory, self.llm = False, False, self
        self.adapters, self._keeping = {}, None
        self.arrived = set()
        """The keys of the pushes that it could load."""
        self.hooks = {}
        """A method's name, to a coroutine function that runs in the middle of its next call."""

    async def _hook(self, name):
        await asyncio.sleep(0)
        if hook := self.hooks.pop(name, None):
            await hook()

    def _set(self, **values):
        vars(self).update(values)
        if not self.paused:
            (self.ran if self.held is None else self.held).add((self.version, self.weights))

    async def pause(self, clear_cache):
        await self._hook("pause")
        self._set(paused=True)
        if clear_cache and not self.recomputing:
            self.recomputing, self.recomputed = (
                self.running_requests,
                self.recomputed + 10 * self.running_requests,
            )

    async def resume(self):
        await self._hook("resume")
        self._set(paused=False)

    async def set_version(self, version):
        self._set(version=version)

    async def stats(self):
        await self._hook("stats")
        return {"recomputing": self.recomputing, "cleared_tokens": self.recomputed}

    def check_checkpoint(self):
        pass

    async def join(self, *_):
        await self._hook("join")

    async def leave(self):
        await self._hook("leave")
        self.arrived.clear()

    async def stage(self, key):
        await self._hook("stage")
        self.arrived.add(key)

    async def _load(self, name, digest):
        self._set(weights="a mixture")
        await self._hook(name)
        spoiled, self.spoiled_loads = self.spoiled_loads > 0, max(self.spoiled_loads - 1, 0)
        self._set(weights="spoiled" if spoiled else digest)

    async def begin_read_back(self, _):
        pass

    async def read_back(self, manifest):
        await self._hook("read_back")
        if self.weights != (manifest.digest if manifest else ""):
            raise SyncError("w is not what was loaded", "verify", "rank 0")
        return Digests(self.weights, self.weights)

    def close(self):
        self.held = set()

    def open(self, *_):
        self.ran, self.held = self.ran | self.held, None

    def discard(self):
        self.held = None

    async def receive(self, key):
        await self._load("receive", "a mixture")
        self.arrived.add(key)

    async def holds(self, key, _):
        return key in self.arrived

    async def load(self, key, _):
        if key not in self.arrived:
            raise SyncError("it no longer holds the push", "load", "the core")
        await self._load("load", digest_of(key))

    async def send_to_peer(self, *_):
        await self._hook("send_to_peer")
        return self.weights

    async def _load_checked(self, name, digest, manifest):
        await self._load(name, digest)
        if digest != manifest.digest:
            raise SyncError("w does not match its checksum", "verify", "the core")

    async def load_from_peer(self, _, offer, manifest, _version):
        await self._load_checked("load_from_peer", offer, manifest)

    async def load_kept(self, paths, manifest, _):
        data = Path(paths[0][0]).read_bytes()[DATA_START:]  # noqa: ASYNC240
        await self._load_checked("load_kept", data.decode(), manifest)

    async def load_checkpoint(self):
        await self._load("load_checkpoint", "")

    async def free_memory(self):
        await self._hook("free_memory")
        self.asleep = True

    async def take_memory(self, everything):
        await self._hook("take_memory")
        if self.no_memory:
            raise NoMemory("rank 0 found no memory")
        self.asleep &= not everything

    async def begin_keeping(self, _paths):
        self._keeping = [(0, *write) for write in writes(memoryview(self.weights.encode()), b"", 0, 64)]

    async def kept_writes(self):
        await self._hook("kept_writes")
        return [self._keeping.pop(0)] if self._keeping else None

    async def stop_keeping(self):
        self._keeping = None

    async def collective_rpc(self, _, args):
        """An adapter's `stage` and `export`. Its bytes are its name."""
        step, (name, *_) = args
        await self._hook(f"{step}_adapter")
        return [{"value": name.encode()}]

    async def call(self, command, name, *args):
        await self._hook(command.__name__)
        if command is core_calls.rollout_switch_adapter:
            self.adapters[name] = args[1]
            return 0.0, 0
        if command is core_calls.rollout_remove_adapter:
            self.adapters.pop(name, None)
        return None


@contextlib.asynccontextmanager
async def kept_copy(committed):
    if not Path(committed.paths[0]).exists():  # noqa: ASYNC240
        raise SyncError("it is gone", "verify", "sync.keep_dir")
    yield [committed.paths]


class Engine(EngineActor):
    async def _start(self):
        self.core, self._timer = Core(), StallTimer()
        self.manager = SimpleNamespace(
            samples={}, sessions={}, demands=list, tokens=0, end=lambda *_: None, text_digest=str
        )
        self.manager.steps, self.manager.set_step = {}, lambda *_: None
        self._followers = Followers(self.launch, self.id)
        self.adapters = EngineAdapters(self.core, contextlib.nullcontext, lambda _: None, self.id)
        self.updater = EngineUpdater(self.core, self.core, self.core, self.adapters, kept_copy, self.id, 30)
        return EngineInfo(0, None, "node", "host", [None]), MODEL


class Reply:
    def __init__(self):
        self._future = concurrent.futures.Future()

    def future(self):
        return self._future

    def __await__(self):
        return asyncio.wrap_future(self._future).__await__()

    def give(self, result=None, error=None):
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._future.set_exception(error) if error else self._future.set_result(result)


class Handle:
    """Stands in for a Ray actor's handle."""

    def __init__(self, engine, rng):
        self.engine, self.error, self.unreachable_calls = engine, None, 0
        self.awake = asyncio.Event()
        self.awake.set()
        self._rng, self._calls = rng, {}

    def __getattr__(self, name):
        return SimpleNamespace(remote=lambda *args: self._call(name, args))

    def _call(self, name, args):
        reply = Reply()

        async def run():
            for _ in range(self._rng.randrange(12)):
                await asyncio.sleep(0)
            await self.awake.wait()
            try:
                reply.give(await getattr(self.engine, name)(*args))
            except Exception as error:  # noqa: BLE001
                reply.give(error=ray.exceptions.RayTaskError(name, "", error))

        if self.error:
            reply.give(error=self.error)
        elif self.unreachable_calls:
            self.unreachable_calls -= 1
            reply.give(error=ray.exceptions.ActorUnavailableError("the connection broke", None))
        else:
            self._calls[asyncio.create_task(run())] = reply
        return reply

    def die(self, error=None):
        self.error = self.error or error or ray.exceptions.ActorDiedError()
        for task, reply in self._calls.items():
            reply.give(error=self.error)
            task.cancel()


class Fleet:
    """Also stands in for the `EngineLauncher`."""

    def __init__(self, folder, seed=0, **settings):
        config = ServiceConfig(model="m", engines=2).replace(**settings)
        self.launch, self.folder = Launch(config, "id", "cpu", 1, True), folder
        self.handles, self.records, self.weights = {}, {}, {0: ""}
        self.endpoints, self.writes_kept_copy = {}, True
        self.dead = set()
        """The users' processes that have died."""
        self._rng, self._syncs = random.Random(seed), itertools.count(1)

    def find(self, engine_id):
        handle = self.handles.get(engine_id)
        return None if handle is None or handle.error else handle

    async def create(self, engine_id):
        self.handles[engine_id] = Handle(Engine(self.launch, engine_id), self._rng)
        return self.handles[engine_id]

    def kill(self, engine_id):
        if handle := self.find(engine_id):
            handle.die()

    def placed(self):
        return {int(name.removeprefix("engine-")): not handle.error for name, handle in self.handles.items()}

    @property
    def state(self):
        return self.supervisor.state

    def core(self, number):
        return self.handles[f"engine-{number}"].engine.core

    async def start_controller(self):
        store = StateStore(self.folder)
        state = store.load("state", FleetState) or FleetState(self.launch.config.engines, 99)
        state.incarnation += 1
        adapters = await recover(state, self, 30)
        self.supervisor = supervisor.Supervisor(self.launch, state, store, self, adapters)
        adopted = self.supervisor.adopt()
        self.coordinator = SyncCoordinator(self.supervisor, mock.Mock(), adopted)
        await adopted

    def keep_tending(self):
        """Run the controller's round from now on."""

        async def tend():
            while True:
                self.supervisor.top_up()
                await self.coordinator.tend()
                await asyncio.sleep(0.002)

        self.supervisor.tasks.spawn(tend())

    async def push_adapter(self, name, bridge="bridge"):
        content = np.frombuffer(name.encode(), np.uint8)
        request = AdapterRequest(name, f"{name}-{next(self._syncs)}", adapter_format.digest_of(content), True)
        while (pushed := await self.coordinator.push_adapter(bridge, request, content)) is None:
            pass
        return pushed

    async def sync_as(self, bridge, mode):
        """A sync that waits for its turn, as `begin` does not."""
        number = next(self._syncs)
        request = SyncRequest(f"bridge-{number}", mode, True, False, [None], {}, number)
        while await self.coordinator.begin(bridge, request) is None:
            pass
        return await self._push(self.coordinator._running(bridge, request.key), manifest(number))

    async def kill_controller(self):
        self.supervisor.tasks.cancel()
        self.supervisor.handles.clear()  # a task that is still unwinding reaches no engine
        self.supervisor.lose = self.supervisor.changed = lambda *_: None
        await asyncio.sleep(0)

    def begin(self, mode="staged", rolling=False, clear_cache=True):
        """Start a sync, as a bridge would. Its `bridge` is the task that has the outcome."""
        number = next(self._syncs)
        request = SyncRequest(f"bridge-{number}", mode, clear_cache, rolling, [None], self.endpoints, number)
        sync = BaseSync(self.supervisor, request)
        self.supervisor.tasks.spawn(sync.run())
        sync.bridge = asyncio.create_task(self._push(sync, manifest(number)))
        ignore_result(sync.bridge)
        return sync

    async def _push(self, sync, manifest):
        plan, key, store = await sync.plan, sync.request.key, self.supervisor.store
        self.endpoints = {}
        with contextlib.suppress(SyncError):  # the outcome has it too
            sync.join({engine: {"transport": "gloo"} for engine in plan.unlinked})
            for engine in await sync.transfer(plan.mode == "direct"):
                core = self.handles[engine].engine.core
                while not (key in core.arrived or engine in sync._failures or sync.outcome.done()):  # noqa: ASYNC110
                    await asyncio.sleep(0)
            if not plan.engines:
                store.reserve(key, 1)
                self._keep(store, key)
            sync.deliver(Delivery(manifest, {}))
        outcome = await sync.outcome
        self.weights[plan.version], self.endpoints = manifest.digest, dict.fromkeys(plan.engines, "gloo")
        if self.writes_kept_copy:
            self._keep(store, key)
        return outcome

    def _keep(self, store, key):
        for offset, data in writes(memoryview(digest_of(key).encode()), b"", 0, 64):
            store.write(key, 0, offset, data)

    async def finish(self, sync):
        await until(sync.bridge.done)
        return sync.bridge.result()

    async def sync(self, *args, **options):
        return await self.finish(self.begin(*args, **options))

    async def settled(self):
        """Wait until each engine is as the controller wants it. No engine may ever have run on wrong weights."""

        def as_wanted():
            self.supervisor.top_up()
            state = self.state
            wanted = (state.committed.version, self.weights[state.committed.version], state.pause.paused)
            cores = [self.handles[member].engine.core for member in state.members] if state.ready else []
            return (
                state.ready
                and all(map(self.find, state.members))
                and all((c.version, c.weights, c.paused) == wanted and c.held is None for c in cores)
            )

        await until(as_wanted)
        for handle in self.handles.values():
            assert not hasattr(handle.engine, "core") or handle.engine.core.ran <= self.weights.items()


def play(script, folder, **settings):
    """Run `await script(fleet)` on a fleet that has started."""
    fleet = Fleet(folder / "service", **settings)

    async def main():
        await fleet.start_controller()
        await fleet.settled()
        await script(fleet)
        assert fleet.supervisor.tasks.error is None

    records = {"put_record": fleet.records.__setitem__, "get_record": fleet.records.get}
    with (
        mock.patch.multiple(ray_internals, **records),
        mock.patch.object(supervisor, "PING_S", 0.002),
        mock.patch.object(supervisor, "_PINGS_A_SECOND", 1000),
        mock.patch.multiple(state, _FIRST_BACK_OFF_S=0.002, _LONGEST_BACK_OFF_S=0.02),
        mock.patch.multiple(kept_repair, _FIRST_RETRY_S=0.002, _LONGEST_RETRY_S=0.02, _POLL_S=0.001),
        mock.patch.multiple(coordinator, _PIN_POLL_S=0.002, _WAKE_RETRY_S=0.002),
        mock.patch.multiple(pins, _PATIENCE_S=0.1, _FIRST_INTERVAL_S=0.02),
        mock.patch.object(liveness, "has_died", fleet.dead.__contains__),
        mock.patch.object(ray, "put", lambda value: value),
    ):
        asyncio.run(main())
