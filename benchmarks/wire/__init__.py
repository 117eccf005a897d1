"""A simulation of NCCL syncs on H100s: the real plans and loops, on a virtual clock, with stand-ins for the rest."""

from __future__ import annotations

import asyncio
import gc
import itertools
import multiprocessing
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import large_models
from benchmarks.wire import layouts
from benchmarks.wire.cluster import Cluster, simulate
from rollout import ServiceConfig
from tests.rehearsal import pretend

_SETTLE_S, _FROZEN_S = 1.0, 100.0


def _longest_gap(times: Sequence[float], began: float, ended: float) -> float:
    edges = [max(t for t in times if t <= began), *(t for t in times if began < t), ended]
    return max(later - earlier for earlier, later in itertools.pairwise(edges))


def _steps_kept(cluster: Cluster, began: float, ended: float) -> float:
    """The share of its steps that the slowest engine made. A step counts in part if it lies partly outside."""

    def steps(ends: Sequence[float]) -> float:
        spans = itertools.pairwise(ends)
        return sum(max(min(stop, ended) - max(start, began), 0) / (stop - start) for start, stop in spans)

    least = min(steps(engine.core.steps) for engine in cluster.engines.values())
    return least * cluster.cuda.rates.step_s / (ended - began)


async def timed_sync(cluster: Cluster, changed: float = 1.0, **options: Any) -> dict[str, Any]:
    """One sync, from the trainer's call until every engine delivers tokens again."""
    clock, engines = cluster.clock, cluster.engines.values()
    counts = [worker.process.gpu.counts for engine in engines for worker in engine.workers]
    for each in counts:
        each.clear()
    gc.collect()  # or one simulated process would be charged for collecting the objects of all
    gc.disable()
    try:
        began = clock.now
        report = await cluster.sync(changed, **options)
        await asyncio.gather(*(engine.updater.await_read_back() for engine in engines))
        await asyncio.sleep(_SETTLE_S)
    finally:
        gc.enable()
    if report.lost_engines or not all(engine.updater.weights_valid for engine in engines):
        raise RuntimeError(f"an engine missed the sync: {cluster.fleet.state.last_failure}")
    committing = began + report.total_s - report.phases["commit"]
    return {
        "wait_s": report.total_s,
        "silence_s": max(_longest_gap(engine.tokens, began, clock.now) for engine in engines),
        "paused_s": report.paused_s,
        "phases": report.phases,
        "steps_kept": _steps_kept(cluster, committing - report.phases["transfer"], committing),
        "sent_share": report.sent_bytes / report.nbytes,
        "most_on_a_receiver": {
            key: max(each[key] for each in counts) for key in sorted(set().union(*counts))
        },
    }


async def beside_a_frozen_trainer(cluster: Cluster, after_s: float) -> dict[str, Any]:
    """The trainer freezes that long into a sync, for less than the sync's deadline."""
    sync = asyncio.ensure_future(cluster.sync(delta=False))
    await asyncio.sleep(after_s)
    for process in cluster.trainers:
        process.frozen = True
    began, engines = cluster.clock.now, set(cluster.engines)
    await asyncio.sleep(_FROZEN_S)
    sync.cancel()
    return {
        "steps_kept": _steps_kept(cluster, began, cluster.clock.now),
        "engines_lost": len(engines - cluster.fleet.state.members.keys()),
    }


async def _syncs(cluster: Cluster) -> dict[str, Any]:
    await timed_sync(cluster)  # the first plans, and forms the groups
    full, delta = await timed_sync(cluster), await timed_sync(cluster, 0.0)
    return {"full": full, "delta": delta, "frozen": await beside_a_frozen_trainer(cluster, 1.0)}


def _model(folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    found = layouts.find(folder, settings, 32, tensor_parallel=8)
    return simulate(_syncs, ServiceConfig(model="hollow", engines=4, tensor_parallel=8), found)


def run() -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, context, pretend.install, (root,)) as cuda,
    ):
        models = zip(("70b", "235b"), large_models.MODELS.values(), strict=True)
        return {name: cuda.submit(_model, Path(root, name), each).result() for name, each in models}
