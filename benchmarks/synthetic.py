"""Our own data and control paths, with SYNTHETIC engines behind the real controller, client and Ray.

No real engines could reach these fleet sizes on one machine.
"""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
import sys
import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import psutil

from benchmarks.common import interleave, judged, random_prompts, ratio, spread
from benchmarks.synthetic_engine import BATCH, OFFERED_RATE, PUBLISHED_RATE, SyntheticEngine
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig
from rollout.client.client import service_info
from rollout.client.job import Job
from rollout.controller.coordinator import SyncCoordinator
from rollout.models.layout import TensorSpec
from rollout.protocol.manifest import WeightManifest
from rollout.protocol.messages import Delivery, SyncRequest
from rollout.protocol.outputs import OutputBatch
from trainer_bridge.sync import SyncSession


def _request_cost(client: RolloutClient, count: int = 8192) -> float:
    """Microseconds of this process's CPU for each short request."""
    prompts, began = random_prompts(count, 32), time.process_time()
    client.generate(prompts, Sampling(max_tokens=1))
    return (time.process_time() - began) / count * 1e6


def _turn_cost(client: RolloutClient, agents: int = 1024, turns: int = 4) -> float:
    """The same for each turn of an agent."""

    async def agent(episode: Any, _: Any) -> None:
        for _ in range(turns):
            await episode.agenerate()
            episode.observe([5, 6, 7])

    prompts, began = random_prompts(agents, 32), time.process_time()
    sampling, limits = Sampling(max_tokens=1), {"max_staleness": None, "max_in_flight": agents}
    with client.stream(prompts, sampling, agent=agent, **limits) as stream:
        if error := next((group.error for group in stream if group.error), None):
            raise RuntimeError(error)
    return (time.process_time() - began) / (agents * turns) * 1e6


def _sync_cost(client: RolloutClient, syncs: int = 10) -> float:
    """Milliseconds for the control steps of a staged sync, with nothing on the wire."""
    coordinator, endpoints, times = service_info(client).controller.coordinator, dict[str, str](), []
    coordinator.call(SyncCoordinator.attach, "bench")
    for _ in range(syncs):
        manifest = WeightManifest.of({TensorSpec("w", (1,), "float32"): time.perf_counter_ns()})
        session, began = SyncSession(coordinator, "bench", uuid.uuid4().hex), time.perf_counter()
        plan = session.begin(SyncRequest(session.key, "staged", True, False, [None], endpoints))
        if plan.unlinked:
            session.join({engine: {"transport": "gloo"} for engine in plan.unlinked})
        endpoints = dict.fromkeys(session.transfer(False, plan.engines), "gloo")
        session.finish(Delivery(manifest, {}))
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e3


class _Intake:
    """A loop that keeps the fleet full of groups of 8, with 256 to 768 tokens, and drops what comes back."""

    def __init__(self, client: RolloutClient) -> None:
        self._client, self._jobs, self._retired = client, list[Job](), 0
        self._samplings = [Sampling(n=8, max_tokens=256 + 16 * (i % 33)) for i in range(132)]
        self._prompts = random_prompts(len(self._samplings), 64)
        self.reads_text, self.batches = False, 0

    def run(self, seconds: float) -> dict[str, float]:
        batches, cpu = self.batches, _cpu_seconds()
        tokens, began = self._tokens(), time.perf_counter()
        while time.perf_counter() < began + seconds:
            for job in [job for job in self._jobs if job.done()]:
                self._retire(job)
            if self._client._loop._dispatcher.backlog < 2048:
                self._jobs.append(self._client.submit(self._prompts, self._samplings))
            time.sleep(0.1)
        tokens, seconds = self._tokens() - tokens, time.perf_counter() - began
        cores = {f"{role}_cores": (now - cpu[role]) / seconds for role, now in _cpu_seconds().items()}
        return {"tokens_per_s": tokens / seconds, "ticks_per_s": (self.batches - batches) / seconds} | cores

    def close(self) -> None:
        for job in self._jobs:
            job.cancel()
        for job in list(self._jobs):
            self._retire(job)

    def _retire(self, job: Job) -> None:
        for sample in job.result():
            if sample.error or (self.reads_text and sample.token_ids and not sample.text):
                raise RuntimeError(sample.error or "a sample has no text")
        self._jobs.remove(job)
        self._retired += job.num_tokens

    def _tokens(self) -> int:
        return self._retired + sum(job.num_tokens for job in self._jobs)


def _cpu_seconds() -> dict[str, float]:
    used = {"client": time.process_time(), "engines": 0.0, "controller_and_ray": 0.0}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            role = "engines" if process.name().startswith("ray::Synth") else "controller_and_ray"
            used[role] += sum(process.cpu_times()[:2])
    return used


@contextlib.contextmanager
def _a_core_for_the_client() -> Iterator[None]:
    """Real engines have their own nodes. Here, Ray's idle timers in 64 processes would crowd the client out."""

    def pin(processes: list[psutil.Process], cores: list[int]) -> None:
        for process in processes:
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, cores)

    me, cores = psutil.Process(), sorted(os.sched_getaffinity(0))
    pin([me], cores[:1])
    pin(me.children(recursive=True), cores[1:] or cores)
    try:
        yield
    finally:
        pin([me, *me.children(recursive=True)], cores)


def _intake(client: RolloutClient, engines: int, rounds: int, window_s: float = 10.0) -> dict[str, Any]:
    """Reading text comes last, since a client that has been asked for text goes on making it."""

    def windows(count: int) -> dict[str, Any]:
        runs = [loop.run(window_s) for _ in range(count)]
        return {key: spread([run[key] for run in runs]) for key in runs[0]}

    def counted(batch: OutputBatch) -> Any:
        loop.batches += 1
        return segments(batch)

    loop, segments = _Intake(client), OutputBatch.segments
    with (
        _a_core_for_the_client(),
        mock.patch.object(OutputBatch, "segments", counted),
        contextlib.closing(loop),
    ):
        loop.run(800 * BATCH / OFFERED_RATE)  # until the longest of the first samples have ended
        ids = windows(rounds)
        loop.reads_text = True
        loop.run(window_s)
        text = windows(rounds)
    ids["tokens_per_s"] = judged(ids["tokens_per_s"], at_least=engines * PUBLISHED_RATE)
    return {"engines": engines, "offered": engines * OFFERED_RATE, "token_ids": ids, "with_text": text}


def _growth(client: RolloutClient, rounds: int) -> dict[str, Any]:
    """Time and memory at ten times a batch of 4,096, and memory over many batches."""
    me, sampling = psutil.Process(), Sampling(n=8, max_tokens=4)
    watched = {"client": me, "engine": psutil.Process(client.status().engines[0].pid)}
    watched["controller"] = psutil.Process(client.status().controller_pid)

    def batch(count: int) -> tuple[float, int]:
        prompts, began = random_prompts(count // 8, 64), time.perf_counter()
        client.generate(prompts, sampling)
        seconds = time.perf_counter() - began
        # Blocks and not tracemalloc's bytes: stopping that can crash Python 3.11 while Ray's threads run.
        gc.collect()
        before = sys.getallocatedblocks()
        job, peak = client.submit(prompts, sampling), 0
        while not job.done():
            time.sleep(0.01)
            peak = max(peak, sys.getallocatedblocks() - before)
        return seconds, peak

    small, large = zip(*[(batch(4096), batch(40_960)) for _ in range(min(rounds, 2))], strict=True)
    before = {name: process.memory_info().rss for name, process in watched.items()}
    for _ in range(25):
        client.generate(random_prompts(512, 64), sampling)
    return {
        "time_at_ten_times": ratio([s for s, _ in large], [s for s, _ in small], at_most=10),
        "client_blocks_at_ten_times": ratio([m for _, m in large], [m for _, m in small], at_most=10),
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
        with start(most) as many:
            large = many.client()
            for name, unit, cost, turns, at_most in (
                ("request_cpu", "us", _request_cost, 3 * rounds, 1.1),
                ("turn_cpu", "us", _turn_cost, rounds, 1.1),
                ("sync_control", "ms", _sync_cost, rounds, most / 2),
            ):
                runs = interleave({"2": partial(cost, small), str(most): partial(cost, large)}, turns)
                result[f"{name}_{unit}"] = {size: spread(values) for size, values in runs.items()}
                result[f"{name}_ratio"] = ratio(runs[str(most)], runs["2"], at_most=at_most)
            return result | {"intake": _intake(large, most, rounds)}
