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
import torch.distributed as dist

from benchmarks.wire.clock import Clock, Event, Process
from benchmarks.wire.device import GPU, Cuda, Gpu
from benchmarks.wire.engine import Engine
from benchmarks.wire.layouts import Layouts
from benchmarks.wire.nccl import Nccl
from benchmarks.wire.rates import Rates
from benchmarks.wire.store import Store
from rollout import ServiceConfig, SyncReport
from rollout.compat import ray as ray_compat
from rollout.controller.state import FleetState
from rollout.controller.store import StateStore
from rollout.controller.supervisor import Supervisor
from rollout.protocol.messages import Launch
from rollout.sync import checksum, shipper, staging, trainer
from rollout.sync.coordinator import Sync
from rollout.sync.route import Schedule
from rollout.sync.supply import Supply
from rollout.sync.transports import member, sender
from rollout.sync.transports.hub import Address

T = TypeVar("T")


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


class ControllerHandle(Actor):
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


class Controller:
    """The calls that a bridge makes, passed on to the coordinator."""

    def __init__(self, fleet: Supervisor) -> None:
        self._fleet = fleet

    async def begin(self, bridge: str, request: Any) -> Any:
        self._sync = Sync(self._fleet, request)
        self._fleet.tasks.spawn(self._sync.run())
        return await self._sync.plan

    async def join(self, bridge: str, key: str, invitations: Any) -> None:
        self._sync.join(invitations)

    async def transfer(self, bridge: str, key: str, direct: bool) -> list[str]:
        return await self._sync.transfer(direct)

    async def losses(self, bridge: str, key: str, known: list[str]) -> Any:
        return await self._sync.losses(known)

    async def finish(self, bridge: str, key: str, delivery: Any) -> Any:
        self._sync.deliver(delivery)
        return await self._sync.outcome

    async def abandon(self, key: str, *why: str) -> None:
        self._sync.abandon(*why)

    async def record_sync(self, *_: Any) -> None:
        """The metrics are not kept."""


class Team:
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
        self.trainers = [Process(Gpu(cuda)) for _ in layouts.holdings]
        self._handles: dict[str, Actor] = {}

    def find(self, engine_id: str) -> Actor | None:
        return self._handles.get(engine_id)

    async def create(self, engine_id: str) -> Actor:
        self.engines[engine_id] = Engine(self.nccl, self.launch, self.layouts, engine_id)
        return self._handles.setdefault(engine_id, Actor(self.cuda, self.engines[engine_id]))

    def kill(self, engine_id: str) -> None:
        for worker in self.engines[engine_id].workers:
            worker.process.frozen = True

    async def start(self, folder: Path) -> None:
        config, shares, holdings = self.launch.config, self.layouts.shares, self.layouts.holdings
        self.fleet = Supervisor(self.launch, FleetState(config.engines, 0), StateStore(folder), self, {})
        self.fleet.top_up()
        while not self.fleet.state.ready:
            if self.fleet.state.last_failure:
                raise RuntimeError(self.fleet.state.last_failure)
            await self.fleet.next_change(1)
        self._clients = [trainer.SyncClient(shares, config.sync) for _ in holdings]
        self._clients[0]._controller = ControllerHandle(self.cuda, Controller(self.fleet))
        uuids, meetings = [f"trainer/{rank}" for rank in range(len(holdings))], {}
        self._supplies = []
        for rank, held in enumerate(holdings):
            blocks = [self.cuda.empty((rect.rows, rect.cols), torch.float32) for _, rect in held]
            team = Team(self.cuda, rank, len(holdings), meetings)
            open_pass = functools.partial(lambda own: contextlib.nullcontext(iter(own)), blocks)
            self._supplies.append(Supply(team, shares.specs, holdings, uuids, GPU, open_pass, views=True))

    async def sync(self, changed: float = 1.0, **options: Any) -> SyncReport:
        """`bridge.sync` on every rank of the trainer."""
        self.cuda.changed, settings = changed, self.launch.config.sync.model_copy(update=options)

        def push(rank: int) -> SyncReport:
            began = self.clock.monotonic()
            self.clock.sleep(self.layouts.read_s)
            return self._clients[rank].push(self._supplies[rank], settings, None, began)

        pushes = (self.clock.spawn(functools.partial(push, r), each) for r, each in enumerate(self.trainers))
        return (await asyncio.gather(*map(asyncio.wrap_future, pushes)))[0]


def simulate(
    script: Callable[[Cluster], Awaitable[T]],
    config: ServiceConfig,
    layouts: Layouts,
    rates: Rates | None = None,
    metered: bool = True,
) -> T:
    """Run `script` on a cluster that has started. It needs a process in which `pretend` is installed."""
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
    store, routes, side_streams = Store(clock, cuda.rates, cluster.trainers[0]), {}, {}

    def plan_once(shares: Any, holdings: Any, bucket_bytes: int) -> Any:
        with clock.unmetered():
            return routes.get(0) or routes.setdefault(0, plan_route(shares, holdings, bucket_bytes))

    def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
        return cuda.empty(nbytes, torch.uint8, device)

    def on_host(parts: Any) -> Any:
        cuda.on_host(sum(part.data.nbytes for part in parts))
        return torch.zeros(len(parts), dtype=torch.int64), torch.ones(len(parts), dtype=torch.bool)

    plan_route, unfinished = shipper.plan_route, SimpleNamespace(running=True, wait=list, cancel=list)
    replacements = [
        (dist, {"ProcessGroupNCCL": cluster.nccl.process_group(), "PrefixStore": Store.within}),
        (ray.util, {"get_node_ip_address": str}),
        (ray_compat, {"put_record": lambda *_: None, "get_record": lambda _: None}),
        (trainer.cluster, {"memory_domain": str}),
        (trainer, {"Hub": lambda *_: SimpleNamespace(address=Address("", 0, ""))}),
        (trainer.SyncClient, {"_keep": lambda client, *_: setattr(client, "_writer", unfinished)}),
        *((module, {"call_hub": lambda *_: (store, "")}) for module in (member, sender)),
        (shipper, {"plan_route": plan_once}),
        (Schedule, {"decode": functools.cache(Schedule.decode)}),
        (checksum, {"_on_host": on_host, "_keys": {}}),
        (
            staging,
            {
                "allocate": allocate,
                "host_room": lambda: 1 << 50,
                "_unpin": lambda s: torch.cuda.cudart().cudaHostUnregister(s.memory.address),
            },
        ),
        (
            staging,
            {
                "_side_stream": lambda _: (
                    side_streams.get(cuda.gpu) or side_streams.setdefault(cuda.gpu, torch.cuda.Stream())
                )
            },
        ),
    ]
    for name, module in list(sys.modules.items()):
        if name.startswith(("rollout.sync.", "rollout.controller.")):
            replacements.append((module, {k: v for k, v in clock.modules().items() if hasattr(module, k)}))
    with contextlib.ExitStack() as stack:
        for target, values in replacements:
            for name, value in values.items():
                stack.enter_context(mock.patch.object(target, name, value))
        yield
