"""A simulated cluster: the real supervisor, coordinator and trainer's side of a sync, with stand-ins for Ray."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import pickle
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import ray
import torch

from benchmarks.wire.clock import Clock, Event, Process
from benchmarks.wire.device import GPU, HOST, Cuda, Gpu, Kernels
from benchmarks.wire.engine import Engine, Model
from benchmarks.wire.layouts import Layouts
from benchmarks.wire.nccl import Nccl
from benchmarks.wire.rates import Rates
from rollout import ServiceConfig, SyncReport
from rollout.cluster import ray_internals
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.controller.supervisor import Supervisor
from rollout.protocol.messages import Launch
from rollout.weights import buffers, parts, sender, table
from rollout.weights.placement import Placement
from rollout.weights.plan import Schedule
from rollout.weights.sender import TrainerWeights
from rollout.weights.transports import nccl, rendezvous
from trainer_bridge import sync

T = TypeVar("T")
_ON_THE_CLOCK = (
    *("rollout.weights.", "rollout.controller.", "trainer_bridge.sync"),
    *(
        "rollout.engine.updater",
        "rollout.engine.pause",
        "rollout.engine.gate",
        "rollout.engine.loader",
        "rollout.engine.worker.",
    ),
)
"""The modules whose time, threads and locks are the simulation's."""


class Actor:
    """A Ray actor's handle. What a call carries is really pickled."""

    def __init__(self, cuda: Cuda, target: Any) -> None:
        self._clock, self._rates, self._target = cuda.clock, cuda.rates, target
        self._loop = asyncio.get_running_loop()

    def __getattr__(self, name: str) -> Any:
        def remote(*args: Any) -> Any:
            return _Reply(self._start(name, args))

        return SimpleNamespace(remote=remote)

    def _start(self, name: str, args: Any) -> Future[Any]:
        async def run() -> Any:
            arrived = await self._carry(args)
            try:
                return await self._carry(await getattr(self._target, name)(*arrived))
            except Exception as error:  # noqa: BLE001 - Ray passes any on
                raise ray.exceptions.RayTaskError(name, "", error) from None

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    async def _carry(self, value: T) -> T:
        began = self._clock.cpu_time()
        value = pickle.loads(data := pickle.dumps(value))
        await asyncio.sleep(
            self._rates.call_s + len(data) / self._rates.objects + self._clock.cpu_time() - began
        )
        return value


class CoordinatorHandle(Actor):
    """The bridge's blocking calls."""

    def start(self, method: Any, *args: Any) -> Future[Any]:
        self._clock.settle()
        return self._start(method.__name__, args)

    def call(self, method: Any, *args: Any) -> Any:
        return self.result(self.start(method, *args), method.__name__)

    def result(self, reply: Future[T], what: str) -> T:
        try:
            return self._clock.result(reply)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None


class _Reply:
    """Ray's `ObjectRef`."""

    def __init__(self, future: Future[Any]) -> None:
        self.future = lambda: future

    def __await__(self) -> Any:
        return asyncio.wrap_future(self.future()).__await__()


class Connection:
    """A line to the store, whose table is the real one. A thread of the first trainer rank answers each request."""

    local_host, broken = "", False

    def __init__(self, cluster: Cluster, address: rendezvous.Address, timeout_s: float) -> None:
        self.address, self.timeout_s, self._cluster = address, timeout_s, cluster

    def ask(self, request: rendezvous.Request) -> list[bytes | None]:
        cluster, clock, rates = self._cluster, self._cluster.clock, self._cluster.cuda.rates
        clock.sleep(rates.store_s + sum(map(len, filter(None, request.put.values()))) / rates.objects)
        cluster.store_free_at = max(cluster.store_free_at, clock.now) + rates.store_request_s
        clock.sleep(cluster.store_free_at - clock.now)
        values = [] if cluster.trainers[0].frozen else cluster.server.answer(request)
        if cluster.trainers[0].frozen:
            clock.sleep(self.timeout_s)
            raise RuntimeError("timed out")
        clock.spend(sum(map(len, filter(None, values))) / rates.objects)
        return values


class RankGroup:
    """`Ranks`, whose collectives carry pickled objects."""

    def __init__(self, cuda: Cuda, rank: int, size: int, meetings: dict[int, Any]) -> None:
        self.rank, self.size = rank, size
        self._clock, self._rates, self._meetings, self._count = cuda.clock, cuda.rates, meetings, 0

    def gather(self, work: Callable[[], T]) -> list[T]:
        try:
            outcome: Any = work(), None
        except Exception as error:  # noqa: BLE001 - every rank raises it
            outcome = None, error
        data, self._count = pickle.dumps(outcome), self._count + 1
        everyone, outcomes = self._meetings.setdefault(self._count, (Event(self._clock), {}))
        self._clock.settle()
        outcomes[self.rank] = data
        if len(outcomes) == self.size:
            del self._meetings[self._count]
            everyone.set()
        everyone.wait()
        self._clock.sleep(self._rates.call_s + sum(map(len, outcomes.values())) / self._rates.objects)
        values, errors = zip(*(pickle.loads(outcomes[rank]) for rank in range(self.size)), strict=True)
        for error in filter(None, errors):
            raise error
        return list(values)

    def decide(self, work: Callable[[], T]) -> T:
        return self.gather(lambda: None if self.rank else work())[0]


class Cluster:
    """A service and its trainer. It is also the supervisor's `EngineLauncher`."""

    def __init__(self, cuda: Cuda, config: ServiceConfig, layouts: Layouts) -> None:
        self.cuda, self.clock, self.nccl = cuda, cuda.clock, Nccl(cuda)
        self.launch, self.layouts = Launch(config, "wire", "cuda", 1, False), layouts
        self.engines: dict[str, Engine] = {}
        self.models: dict[int, Model] = {}
        self.trainers = [Process(Gpu(cuda)) for _ in layouts.source_slices]
        self.store_free_at = 0.0
        self._handles: dict[str, Actor] = {}

    def find(self, engine_id: str) -> Actor | None:
        return self._handles.get(engine_id)

    async def create(self, engine_id: str) -> Actor:
        self.engines[engine_id] = Engine(self.nccl, self.launch, self.layouts, self.models, engine_id)
        return self._handles.setdefault(engine_id, Actor(self.cuda, self.engines[engine_id]))

    def kill(self, engine_id: str) -> None:
        for worker in self.engines[engine_id].workers:
            worker.process.frozen = True

    async def start(self, folder: Path) -> None:
        config, sharding, source_slices = (
            self.launch.config,
            self.layouts.sharding,
            self.layouts.source_slices,
        )
        self.fleet = Supervisor(self.launch, FleetState(config.engines, 0), StateStore(folder), self, {})
        self.fleet.store.fault = lambda _: None  # no kept copy is written, and each counts as whole
        self.server = rendezvous.KeyValues()
        self.fleet.top_up()
        while not self.fleet.state.ready:
            if self.fleet.state.last_failure:
                raise RuntimeError(self.fleet.state.last_failure)
            await self.fleet.next_change(1)
        self._clients = [sync.SyncClient(sharding, config.sync) for _ in source_slices]
        coordinator = SyncCoordinator(self.fleet, mock.Mock(), self.fleet.tasks.spawn(asyncio.sleep(0)))
        self._clients[0]._coordinator = CoordinatorHandle(self.cuda, coordinator)
        uuids, meetings = [f"trainer/{rank}" for rank in range(len(source_slices))], {}
        self._weights = []
        for rank, held in enumerate(source_slices):
            blocks = [self.cuda.empty((rect.rows, rect.cols), torch.float32) for _, rect in held]
            rank_group = RankGroup(self.cuda, rank, len(source_slices), meetings)
            open_pass = functools.partial(lambda own: contextlib.nullcontext(iter(own)), blocks)
            self._weights.append(
                TrainerWeights(rank_group, sharding.specs, source_slices, uuids, GPU, open_pass, views=True)
            )

    async def sync(self, changed: float = 1.0, **options: Any) -> SyncReport:
        """`bridge.sync` on every rank of the trainer."""
        self.cuda.changed, settings = changed, self.launch.config.sync.model_copy(update=options)

        def push(rank: int) -> SyncReport:
            began = self.clock.monotonic()
            self.clock.sleep(self.layouts.read_s)
            return self._clients[rank].push(self._weights[rank], settings, None, began)

        pushes = (self.clock.spawn(functools.partial(push, r), each) for r, each in enumerate(self.trainers))
        return (await asyncio.gather(*map(asyncio.wrap_future, pushes)))[0]


def simulate(
    script: Callable[[Cluster], Awaitable[T]],
    config: ServiceConfig,
    layouts: Layouts,
    rates: Rates | None = None,
    metered: bool = True,
) -> T:
    """Run `script` on a cluster that has started."""
    cuda = Cuda(Clock(metered), rates or Rates())
    cluster = Cluster(cuda, config, layouts)

    async def run(folder: str) -> T:
        await cluster.start(Path(folder))
        return await script(cluster)

    with tempfile.TemporaryDirectory() as folder, cuda.installed(), _in_the_product(cluster):
        return cuda.clock.run(run(folder))


@contextlib.contextmanager
def _in_the_product(cluster: Cluster) -> Iterator[None]:
    """Put the stand-ins in the place of the libraries, and of the few functions that only wrap one."""
    cuda, clock = cluster.cuda, cluster.clock
    plan_transfer, routes, make_tables, tables = sender.plan_transfer, [], Placement.tables, {}
    streams = functools.cache(lambda *_: torch.cuda.Stream())
    # The last sync's, which is still at work when the next one begins.
    kept_writer = SimpleNamespace(running=True, wait=lambda _: None, cancel=list)

    def plan_once(*args: Any) -> Any:
        with clock.unmetered():
            routes[:] = routes or [plan_transfer(*args)]
            cluster.route = routes[0]
        return routes[0]

    def tables_once(placement: Placement, pieces: Any) -> Any:
        if id(pieces) not in tables:  # every engine has the same schedules, which are decoded once
            tables[id(pieces)] = make_tables(placement, pieces)
        return tables[id(pieces)]

    def make_own(group: nccl.NcclGroup, *args: Any) -> None:
        """Each simulated process has a list of groups of its own."""
        with mock.patch.object(nccl, "_groups", groups(cuda.gpu)):
            make_nccl(group, *args)

    make_nccl, groups = nccl.NcclGroup.__init__, functools.cache(lambda _: set())
    replacements = [
        (ray.util, {"get_node_ip_address": str}),
        (ray_internals, {"put_record": lambda *_: None, "get_record": lambda _: None}),
        (sync, {"RendezvousServer": lambda _: SimpleNamespace(address=rendezvous.Address("", 0, ""))}),
        (sync.SyncClient, {"_keep": lambda client, *_: setattr(client, "_writer", kept_writer)}),
        (rendezvous, {"Connection": functools.partial(Connection, cluster)}),
        (nccl, {"_library": lambda: cluster.nccl, "_stream": lambda _, number: streams(cuda.gpu, number)}),
        (nccl.NcclGroup, {"__init__": make_own}),
        (table, {"kernels_for": lambda _: Kernels(cuda)}),
        (sender, {"plan_transfer": plan_once}),
        (Schedule, {"decode": functools.cache(Schedule.decode)}),
        (Placement, {"tables": tables_once}),
        (parts, {"_keys": {}}),
        (buffers, {"host_room": lambda: 1 << 50, "_side_stream": lambda _: streams(cuda.gpu)}),
        (buffers, {"allocate": lambda nbytes, device: cuda.empty(nbytes, torch.uint8, device)}),
        (buffers, {"allocate_pinned": lambda nbytes: cuda.empty(nbytes, torch.uint8, HOST, pinned=True)}),
    ]
    for name, module in list(sys.modules.items()):
        if name.startswith(_ON_THE_CLOCK):
            replacements.append((module, {k: v for k, v in clock.modules().items() if hasattr(module, k)}))
    with contextlib.ExitStack() as stack:
        for target, values in replacements:
            for name, value in values.items():
                stack.enter_context(mock.patch.object(target, name, value))
        yield
