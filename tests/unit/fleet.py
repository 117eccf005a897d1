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

import ray

from rollout import ServiceConfig, SyncError
from rollout.compat import ray as ray_compat
from rollout.controller import supervisor
from rollout.controller.recovery import recover
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.engine.actor import EngineActor
from rollout.engine.progress import StallTimer
from rollout.models.layout import Layout, TensorSpec
from rollout.protocol.messages import EngineInfo, Launch, ModelInfo, SyncRequest
from rollout.sync.coordinator import Sync
from rollout.sync.engine import EngineUpdater
from rollout.sync.manifest import WeightManifest
from rollout.sync.store import WeightStore

MODEL = ModelInfo(1, 2, "float32", (), 1, 1, "", b"", {}, Layout(()), None, "checkpoint")


def manifest(number):
    return WeightManifest((TensorSpec("w", (1,), "float32"),), (number,), "xxh3", 64)


async def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, f"{condition} never held"
        await asyncio.sleep(0.001)


class Core:
    """Stands in for `VllmCore` and `WeightLoader`. `ran` has each (version, weights) that it was unpaused with."""

    dead = False

    def __init__(self):
        self.paused, self.version, self.weights = False, 0, ""
        self.ran, self.running_requests, self.recomputing, self.recomputed = set(), 0, 0, 0
        self.hooks = {}
        """A method's name, to a coroutine function that runs in the middle of its next call."""

    async def _hook(self, name):
        await asyncio.sleep(0)
        if hook := self.hooks.pop(name, None):
            await hook()

    def _set(self, **values):
        vars(self).update(values)
        if not self.paused:
            self.ran.add((self.version, self.weights))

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
        return {"recomputing": self.recomputing, "recomputed_tokens": self.recomputed}

    def check_checkpoint(self):
        pass

    async def join(self, *_):
        await self._hook("join")

    async def leave(self):
        await self._hook("leave")

    async def stage(self, _):
        await self._hook("stage")

    async def _load(self, name, digest):
        self._set(weights="a mixture")
        await self._hook(name)
        self._set(weights=digest)

    async def load_staged(self, manifest):
        await self._load("load_staged", manifest.digest)

    async def receive_direct(self, manifest):
        await self._load("receive_direct", manifest.digest)

    async def load_file(self, path, manifest):
        await self._load("load_file", manifest.digest)

    async def load_checkpoint(self):
        await self._load("load_checkpoint", "")


@contextlib.asynccontextmanager
async def kept_copy(committed):
    if not Path(committed.path).exists():  # noqa: ASYNC240
        raise SyncError("it is gone", "verify", "sync.keep_dir")
    yield committed.path


class Engine(EngineActor):
    async def _start(self):
        self.core, self._timer = Core(), StallTimer()
        self.manager = SimpleNamespace(samples={}, sessions={}, tokens=0, end=lambda *_: None)
        self.updater = EngineUpdater(self.core, self.core, kept_copy, self.id, 30)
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
        self._rng, self._syncs, self._epoch = random.Random(seed), itertools.count(1), None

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
        store, self.store = StateStore(self.folder), WeightStore(self.folder)
        state = store.load("state", FleetState) or FleetState(self.launch.config.engines, 99)
        await recover(state, self, 30)
        self.supervisor = supervisor.Supervisor(self.launch, state, store, self)
        await self.supervisor.adopt()

    async def kill_controller(self):
        self.supervisor.tasks.cancel()
        self.supervisor.handles.clear()  # a task that is still unwinding reaches no engine
        self.supervisor.lose = self.supervisor.changed = lambda *_: None
        await asyncio.sleep(0)

    def begin(self, mode="staged", rolling=False, clear_cache=True):
        """Start a sync, as a bridge would."""
        number = next(self._syncs)
        self.store.reserve(f"bridge-{number}", self.state.committed, "bridge")
        request = SyncRequest(
            f"bridge-{number}", manifest(number), mode, clear_cache, rolling, None, self._epoch, number
        )
        sync = Sync(self.supervisor, self.store, request)
        sync.invitation.set_result({})
        self.supervisor.tasks.spawn(sync.run())
        return sync

    async def finish(self, sync):
        await until(lambda: sync.outcome.done() or (sync.plan.done() and sync.plan.exception()))
        plan, self._epoch = sync.plan.result(), None
        outcome = sync.outcome.result()
        self.weights[plan.version], self._epoch = sync.request.manifest.digest, plan.epoch
        return outcome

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
                and all((c.version, c.weights, c.paused) == wanted for c in cores)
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
        mock.patch.multiple(ray_compat, **records),
        mock.patch.object(supervisor, "PING_S", 0.002),
        mock.patch.object(supervisor, "_PINGS_A_SECOND", 1000),
    ):
        asyncio.run(main())
