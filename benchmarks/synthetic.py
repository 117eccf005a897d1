"""SYNTHETIC engines behind the real controller, actor, client and Ray: they make up tokens by the clock.

They measure our own data and control paths at fleet sizes that no real engines could reach on one machine.
"""

from __future__ import annotations

import asyncio
import statistics
import time
import tracemalloc
import uuid
from typing import Any

import psutil

from benchmarks.common import judged, random_prompts, ratio, spread
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, checkpoint
from rollout.engine.actor import EngineActor
from rollout.messages import ModelInfo, Order, PushRequest
from rollout.ticks import Tick
from rollout.weights.manifest import Layout, TensorSpec
from rollout.weights.plan import Shipment
from scheduler_ext.protocol import make_receipt

BATCH = 256
PUBLISHED_RATE = 7_400
OFFERED_RATE = 1.25 * PUBLISHED_RATE
"""Above the target, so that meeting it is not capped by what is on offer."""


class _Core:
    dead, pid = False, None

    def __init__(self, model: str) -> None:
        tokenizer = (checkpoint.locate(model) / "tokenizer.json").read_text()
        self.model = ModelInfo(
            320, 1 << 20, "float32", (), BATCH, 16, tokenizer, b"", {}, Layout(()), None, ""
        )
        self._left: dict[str, list[int]] = {}
        self._version = self._steps = 0
        self._stepped_at = time.monotonic()

    def connect(self, deliver: Any) -> None:
        self._deliver = deliver

    def catch_up(self) -> None:
        """Deliver the steps that an engine at the offered rate would have run since the last call."""
        steps = int((time.monotonic() - self._stepped_at) * OFFERED_RATE / BATCH)
        self._stepped_at += steps * BATCH / OFFERED_RATE
        self._steps += steps
        for request, (made, length) in list(self._left.items())[: BATCH if steps else 0]:
            count, note = min(steps, length - made), None
            self._left[request][0] += count
            if made + count == length:
                note = self._ending(request, "length")
            self._deliver(request, self._version, [100] * count, [-1.0] * count, note)

    def _ending(self, request: str, finish: str) -> dict[str, Any]:
        return {"finish": finish, "receipt": make_receipt([100] * self._left.pop(request)[0])}

    async def prepare(self, order: Order) -> int:
        return order.max_tokens

    async def add(self, length: int, request: str, seed: int) -> None:
        if not self._left:
            self._stepped_at = time.monotonic()
        self._left[request] = [0, length]

    async def finish(self, requests: list[str]) -> None:
        for request in self._left.keys() & set(requests):
            self._deliver(request, self._version, [], [], self._ending(request, "aborted"))

    async def call(self, method: str) -> dict[str, int]:
        return {"steps": self._steps}

    async def set_version(self, version: int) -> None:
        self._version = version

    async def start(self) -> dict[str, Any]:
        return {"staging": "host", "uuids": [None]}

    async def _nothing(self, *_: Any) -> None:
        """There is no model to pause and there are no weights to load."""

    pause = resume = join = stage = load_staged = leave = _nothing


class SyntheticEngine(EngineActor):
    def build(self) -> tuple[Any, Any]:
        core = _Core(self.launch.config.model)
        return core, core

    async def poll(self, name: str, interval_s: float, low: int) -> Tick:
        session = self.desk.session(name)
        await asyncio.sleep(max(session._last_tick + interval_s - time.monotonic(), BATCH / OFFERED_RATE))
        self.core.catch_up()
        return await super().poll(name, 0, low)


def _request_cost(client: RolloutClient, count: int = 8192) -> float:
    """Microseconds of this process's CPU for each short request."""
    prompts, began = random_prompts(count, 32), time.process_time()
    client.generate(prompts, Sampling(max_tokens=1))
    return (time.process_time() - began) / count * 1e6


def _sync_cost(client: RolloutClient, syncs: int = 10) -> float:
    """Milliseconds for the control steps of a staged sync, with nothing on the wire."""
    controller, epoch, times = client._controller, None, []
    controller.call("attach", "bench")
    for _ in range(syncs):
        shipment = Shipment((TensorSpec("w", (1,), "float32"),), (time.perf_counter_ns(),), "xxh3", 64)
        request, began = (
            PushRequest(uuid.uuid4().hex, shipment, "staged", True, False, None, epoch),
            time.perf_counter(),
        )
        epoch = controller.call("begin", "bench", request).epoch
        controller.call("finish", request.key, None)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


def _intake(client: RolloutClient, engines: int, rounds: int, window_s: float = 4.0) -> dict[str, Any]:
    """Steady state, with samples of 256 to 768 tokens ending and new ones starting throughout."""
    groups = engines * BATCH // 8 * (3 + int((rounds + 2) * window_s * OFFERED_RATE / BATCH / 512))
    samplings = [Sampling(n=8, max_tokens=256 + 16 * (i % 33)) for i in range(33)]
    job = client.submit(random_prompts(groups, 64), [samplings[i % 33] for i in range(groups)])
    time.sleep(2 * window_s)
    rates, shares = [], []
    for _ in range(rounds):
        tokens, wall, cpu = job.num_tokens, time.perf_counter(), time.process_time()
        time.sleep(window_s)
        wall = time.perf_counter() - wall
        rates.append((job.num_tokens - tokens) / wall)
        shares.append((time.process_time() - cpu) / wall)
    job.cancel()
    if errors := {sample.error for sample in job.result()} - {None}:
        raise RuntimeError(errors)
    rate = judged(spread(rates), at_least=engines * PUBLISHED_RATE)
    return {
        "engines": engines,
        "offered": engines * OFFERED_RATE,
        "tokens_per_s": rate,
        "client_cores": spread(shares),
    }


def _growth(client: RolloutClient, rounds: int) -> dict[str, Any]:
    """Time and memory at ten times a batch of 4,096, and memory over many batches."""
    me, sampling = psutil.Process(), Sampling(n=8, max_tokens=4)
    watched = {"client": me, "engine": psutil.Process(client.status().engines[0].pid)}
    watched["controller"] = psutil.Process(client.status().controller_pid)

    def batch(count: int) -> tuple[float, int]:
        prompts, began = random_prompts(count // 8, 64), time.perf_counter()
        client.generate(prompts, sampling)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        client.generate(prompts, sampling)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return seconds, peak

    small, large = zip(*[(batch(4096), batch(40_960)) for _ in range(min(rounds, 2))], strict=True)
    before = {name: process.memory_info().rss for name, process in watched.items()}
    for _ in range(25):
        client.generate(random_prompts(512, 64), sampling)
    return {
        "time_at_ten_times": ratio([s for s, _ in large], [s for s, _ in small], at_most=10),
        "client_memory_at_ten_times": ratio([m for _, m in large], [m for _, m in small], at_most=10),
        "growth_mb_over_102400_samples": {
            n: round((p.memory_info().rss - before[n]) / 1e6, 1) for n, p in watched.items()
        },
    }


def run(model: str, rounds: int, most: int = 64) -> dict[str, Any]:
    """Needs a Ray cluster that claims a quarter of a CPU for each engine."""

    def start(engines: int) -> RolloutService:
        config = ServiceConfig(model=model, name=f"synthetic-{engines}", engines=engines, device="cpu")
        return RolloutService._start(config.replace(sync={"keep": False}), engine_class=SyntheticEngine)

    result: dict[str, Any] = {"engines": "synthetic"}
    with start(2) as few:
        small = few.client()
        result["growth"] = _growth(small, rounds)
        with start(most // 2) as many:
            large = many.client()
            runs = [
                [cost(c) for cost in (_request_cost, _sync_cost) for c in (small, large)]
                for _ in range(rounds + 1)
            ]
            request_2, request_n, sync_2, sync_n = zip(*runs[1:], strict=True)
            sizes = "2", str(most // 2)
            result["request_cpu_us"] = dict(zip(sizes, map(spread, (request_2, request_n)), strict=True))
            result["sync_control_ms"] = dict(zip(sizes, map(spread, (sync_2, sync_n)), strict=True))
            result["request_cost_ratio"] = ratio(request_n, request_2, at_most=1.1)
            result["sync_cost_ratio"] = ratio(sync_n, sync_2, at_most=most / 4)
    with start(most) as fleet:
        return result | {"intake": _intake(fleet.client(), most, rounds)}
