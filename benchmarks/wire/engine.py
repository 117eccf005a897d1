"""A simulated engine: the real actor, updater, loader and workers' steps, around a stand-in for vLLM's core.

The core follows `EngineCoreProc`. It keeps two steps in flight, takes a call only between steps, and waits for the
workers' answer, which comes behind the output of every step in flight. A pause lets those steps end.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.wire.clock import Event, Process
from benchmarks.wire.device import GPU, Cuda, Gpu, Op
from benchmarks.wire.layouts import Layouts
from benchmarks.wire.nccl import Communicator, Nccl
from rollout.engine.actor import EngineActor
from rollout.engine.adapters import EngineAdapters
from rollout.engine.args import engine_env
from rollout.engine.gate import OutputGate
from rollout.engine.loader import WeightLoader
from rollout.engine.updater import EngineUpdater
from rollout.engine.worker.read_back import ReadBack
from rollout.engine.worker.steps import WorkerSteps
from rollout.protocol.messages import EngineInfo, Launch, ModelInfo
from rollout.weights import buffers
from rollout.weights.placement import Placement
from rollout.weights.receiver import WeightReceiver
from rollout.weights.sharding import extent
from tests.rehearsal import pretend
from tests.unit.fleet import MODEL

_GPU_BYTES, _HOST_BYTES = int(0.9 * pretend.MEMORY), 250 * 10**9
"""What one rank may use."""
_STEPS_IN_FLIGHT = 2


class Model:
    """One rank's parameters, and what its receiver works out from them. The same rank of every engine shares one."""

    def __init__(self, cuda: Cuda, layouts: Layouts, rank: int, requested: str) -> None:
        from rollout.engine.worker.load_plan import LoadPlan

        sharding, found = layouts.sharding, layouts.engine[rank]
        modules: dict[str, Any] = {}
        for path, shape in found.parameters.items():
            module, _, tensor = path.rpartition(".")
            setattr(modules.setdefault(module, torch.nn.Module()), tensor, cuda.empty(shape, torch.bfloat16))
        model = SimpleNamespace(get_submodule=modules.get, named_parameters=list)
        self.plan = plan = LoadPlan(model, sharding.specs)
        plan.writes = dict.fromkeys(sharding.index, ()) | found.writes
        plan.runs_as_loaded, plan._dests = found.runs_as_loaded, {name: [] for name in sharding.index}
        for tensor, writes in found.writes.items():
            plan._dests[tensor] = [
                (w.src, getattr(modules[w.module], w.tensor).as_strided(*w.view)) for w in writes
            ]
        plan.live = {
            tensor: [view.reshape(extent(box)) for box, view in dests]
            for tensor, dests in plan._dests.items()
            if tensor in found.live or not dests
        }
        experts = {tensor: modules[found.writes[tensor][0].module].w13_weight for tensor in found.interleaved}
        self.placement = placement = Placement(sharding, rank, GPU, plan.live, 1, experts)
        self.read_back = ReadBack(model, plan, placement, frozenset(range(len(sharding.specs))))
        self.staging_bytes = staging_buffer = buffers.staging_bytes(sharding, rank)
        self.staging = buffers.choose_staging(
            requested, staging_buffer, _GPU_BYTES - staging_buffer, _HOST_BYTES
        )
        via_host = set(placement.via_host)
        self.host_copy_bytes = sum(
            2 * target_slice.rect.size
            for target_slice in placement.target_slices
            if target_slice.tensor in via_host
        )


class Worker:
    """One rank: vLLM's worker with our receiver, and a thread that runs the core's calls in order."""

    def __init__(
        self, nccl: Nccl, launch: Launch, layouts: Layouts, models: dict[int, Model], engine: str, rank: int
    ) -> None:
        self.cuda, self.rank, self.process = nccl.cuda, rank, Process(Gpu(nccl.cuda))
        self.vllm_config, self.weight_transfer_engine = SimpleNamespace(lora_config=None), self
        self.optional, self.has_draft = frozenset[int](), False
        self.base_layers = SimpleNamespace(alone=contextlib.nullcontext)
        if engine_env(launch).get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1":
            nccl.ordered.add(self.process.gpu)
        self._calls: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._called = Event(self.cuda.clock)
        self.cuda.clock.spawn(self._serve, self.process)

        def start() -> None:
            self._logits, ranks = Communicator(nccl, engine, rank, 0), layouts.sharding.ranks
            self._ring = [(rank, (rank + 1) % ranks, 0), ((rank - 1) % ranks, rank, 0)] if ranks > 1 else []
            with self.cuda.clock.unmetered():
                models[rank] = models.get(rank) or Model(self.cuda, layouts, rank, launch.config.sync.staging)
                self._load(launch, models[rank], f"{engine} rank {rank}")

        self.started = self.call(start)

    def _load(self, launch: Launch, model: Model, name: str) -> None:
        self.plan, self.host_copy_bytes = model.plan, model.host_copy_bytes
        placement, self.read_back = copy.copy(model.placement), copy.copy(model.read_back)
        self.read_back._placement = placement
        sync = launch.config.sync
        self.reserve_space = functools.partial(
            buffers.Space.reserve,
            model.staging,
            model.staging_bytes,
            sync.bucket_bytes,
            GPU,
        )
        self.receiver = WeightReceiver(placement, self.reserve_space(), name)
        self._checkpoint_sums = placement.expect([])
        self.steps = WorkerSteps(self)

    def call(self, work: Callable[[], Any]) -> Future[Any]:
        self._calls.append((work, future := Future()))
        self._called.set()
        return future

    def _serve(self) -> None:
        while self._called.wait():
            self._called.clear()
            while self._calls:
                work, future = self._calls.popleft()
                try:
                    result = work()
                    self.cuda.clock.settle()
                    future.set_result(result)
                except Exception as error:  # noqa: BLE001 - the core raises it
                    future.set_exception(error)

    def step(self) -> Any:
        """Launch a decoding step, which ends by gathering its logits. Returns the event of its end."""
        clock, rates, gpu = self.cuda.clock, self.cuda.rates, self.process.gpu

        def compute(ended: Callable[[], None], left_s: float = rates.step_s) -> None:
            gpu.hold(0)
            taken_s = gpu.taken_s

            def check() -> None:
                gpu.hold(0)
                if (lost_s := gpu.taken_s - taken_s) > 1e-4:
                    compute(ended, lost_s)
                else:
                    ended()

            clock.at(clock.now + left_s, check)

        gpu.stream.add(Op(clock.spend(rates.prepare_s), run=compute))
        self._logits.launch(gpu.stream, self._ring, 0)
        return gpu.stream.record_event()

    # What `WorkerSteps` calls of vLLM's worker and of our receiver.

    def init_weight_transfer_engine(self, info: dict[str, Any]) -> None:
        self.receiver.join(**info)

    def expected_sums(self, version: int) -> Any:
        return self.receiver.placement.sums if version else self._checkpoint_sums

    def start_weight_update(self) -> None:
        """It does nothing on the GPU."""

    def finish_weight_update(self) -> None:
        """vLLM lays each tensor of the host copy out in a temporary, and copies that back."""
        if not self.plan.runs_as_loaded:
            self.cuda.launch(4 * self.host_copy_bytes / self.cuda.rates.memory)


class Core:
    """`VllmCore` and its `AsyncLLM`. It always has requests, and gives `deliver` one output for each step."""

    dead = False

    def __init__(self, cuda: Cuda, workers: Sequence[Worker], deliver: Callable[[], None]) -> None:
        self._clock, self._rates, self._workers, self._deliver = cuda.clock, cuda.rates, workers, deliver
        self.steps: list[float] = []
        """When each ended."""
        self._calls: deque[Callable[[], None]] = deque()
        self._called, self._paused = Event(cuda.clock), False
        self._flying: deque[list[Future[Any]]] = deque()
        self._when_idle: list[Callable[[], None]] = []
        cuda.clock.spawn(self._run, Process())

    async def collective_rpc(self, _: str, args: Sequence[Any]) -> list[Any]:
        return await self._call(lambda: self._on_workers(lambda worker: worker.steps.run(*args)))

    async def synchronize(self) -> None:
        """What a worker does when it frees memory, or first loads a kernel."""
        await self._call(self._synchronize)

    async def pause(self, clear_cache: bool) -> None:
        idle = asyncio.get_running_loop().create_future()

        def finish() -> None:
            self._synchronize()
            self._reply(lambda: idle.set_result(None))

        def begin() -> None:
            self._paused = True
            self._when_idle.append(finish)

        await self._call(begin)
        await idle

    async def resume(self) -> None:
        await self._call(lambda: setattr(self, "_paused", False))

    async def set_version(self, version: int) -> None:
        await self._call(lambda: None)

    async def stats(self) -> dict[str, int]:
        return await self._call(lambda: {"steps": len(self.steps), "recomputing": 0, "cleared_tokens": 0})

    async def _call(self, work: Callable[[], Any]) -> Any:
        answer = asyncio.get_running_loop().create_future()

        def run() -> None:
            result = work()
            self._reply(lambda: answer.done() or answer.set_result(result))

        await asyncio.sleep(self._rates.core_call_s)
        self._calls.append(run)
        self._called.set()
        return await answer

    def _reply(self, give: Callable[[], object]) -> None:
        self._clock.at(self._clock.monotonic() + self._rates.core_call_s, give)

    def _synchronize(self) -> None:
        self._on_workers(lambda worker: worker.process.gpu.synchronize())

    def _on_workers(self, work: Callable[[Worker], Any]) -> list[Any]:
        self._clock.sleep(self._rates.core_call_s)
        answers = [worker.call(functools.partial(work, worker)) for worker in self._workers]
        for step in self._flying:
            self._await_step(step)
        results = [self._clock.result(answer) for answer in answers]
        self._clock.sleep(self._rates.core_call_s)
        return results

    def _await_step(self, step: list[Future[Any]]) -> None:
        for launched in step:
            self._clock.result(launched).synchronize()

    def _run(self) -> None:
        while True:
            while self._calls:
                self._calls.popleft()()
            if not self._paused:
                self._clock.sleep(self._rates.schedule_s)
                self._flying.append([worker.call(worker.step) for worker in self._workers])
                if len(self._flying) < _STEPS_IN_FLIGHT:
                    continue
            if self._flying:
                self._await_step(self._flying.popleft())
                self.steps.append(self._clock.now)
                self._reply(self._deliver)
            elif self._when_idle:
                self._when_idle.pop()()
            else:
                self._called.clear()
                self._called.wait()


class Engine(EngineActor):
    """`tokens` has the times at which an output left it for a client."""

    def __init__(
        self, nccl: Nccl, launch: Launch, layouts: Layouts, models: dict[int, Model], engine_id: str
    ) -> None:
        super().__init__(launch, engine_id)
        self._nccl, self._layouts, self._models = nccl, layouts, models
        self.tokens: list[float] = []
        self.workers: list[Worker] = []

    async def _start(self) -> tuple[EngineInfo, ModelInfo]:
        cuda, sharding, config = self._nccl.cuda, self._layouts.sharding, self.launch.config
        self.workers = [
            Worker(self._nccl, self.launch, self._layouts, self._models, self.id, r)
            for r in range(sharding.ranks)
        ]
        await asyncio.gather(*(asyncio.wrap_future(worker.started) for worker in self.workers))
        self.manager = SimpleNamespace(
            samples={"one": None},
            sessions={},
            demands=list,
            tokens=0,
            deliver=lambda: self.tokens.append(cuda.clock.now),
            set_digest=lambda *_: None,
            set_step=lambda *_: None,
            expire=lambda _: None,
        )
        # The actors on an engine's other nodes take no part in a sync.
        gate, self._followers, self._scratch = OutputGate(self.manager), SimpleNamespace(failure=None), "."
        self.core = Core(cuda, self.workers, gate.deliver)
        loader = WeightLoader(self.core, self.id, config.recovery.stall_timeout_s)
        loader._sharding, loader._covered, loader._towers = sharding, list(sharding.specs), []
        self.adapters = EngineAdapters(self.core, None, lambda _: None, self.id)
        patience = max(config.sync.timeout_s, config.recovery.stall_timeout_s)
        self.updater = EngineUpdater(self.core, loader, gate, self.adapters, None, self.id, patience)
        for job in (self._watch(), self._keep_time()):
            self._tasks.spawn(job)
        uuids = [f"{self.id}/{rank}" for rank in range(sharding.ranks)]
        return EngineInfo(0, None, self.id, self._models[0].staging, uuids), MODEL
