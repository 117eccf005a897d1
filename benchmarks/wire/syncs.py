"""The simulated syncs, and the figures that are taken from them."""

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

import msgspec
import torch

from benchmarks import large_models
from benchmarks.common import judged
from benchmarks.wire import layouts
from benchmarks.wire.cluster import Cluster, simulate
from benchmarks.wire.rates import Rates
from rollout import InputError, ServiceConfig
from tests.rehearsal import pretend

_SETTLE_S = 0.5
_SENDERS, _RANKS, _ENGINES, _LARGER_FLEETS = 32, 8, 4, (16, 64)
_TARGETS = {
    "70b": {"wait_s": 1.0, "silence_s": 0.1, "delta_silence_s": 0.1},
    "235b": {"wait_s": 3.2, "silence_s": 1.5, "delta_silence_s": 0.3},
}
_STEPS_KEPT = 0.8
_SPAWN = multiprocessing.get_context("spawn")
_SHIPPED = Path(__file__).parents[2] / "configs/h100-235b.yaml"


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
        await asyncio.gather(*(engine.updater.read_back.wait() for engine in engines))
        await asyncio.sleep(_SETTLE_S)
    finally:
        gc.enable()
    if report.lost_engines or not all(engine.updater.weights.valid for engine in engines):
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


async def freeze_the_trainer(cluster: Cluster) -> None:
    """Begin a sync, and freeze every rank of the trainer once the first has launched its third round."""
    counts = cluster.trainers[0].gpu.counts
    launches, sync = counts["nccl_launches"], asyncio.ensure_future(cluster.sync(delta=False))
    while counts["nccl_launches"] < launches + 3 * len(cluster.engines):  # noqa: ASYNC110 - the clock is virtual
        await asyncio.sleep(0.001)
    for process in cluster.trainers:
        process.frozen = True
    sync.cancel()


async def watch_decoding(cluster: Cluster, seconds: float) -> dict[str, Any]:
    began, engines = cluster.clock.now, set(cluster.engines)
    await asyncio.sleep(seconds)
    return {
        "steps_kept": _steps_kept(cluster, began, cluster.clock.now),
        "engines_lost": len(engines - cluster.fleet.state.members.keys()),
    }


def describe_plan(cluster: Cluster) -> dict[str, Any]:
    receivers = cluster.route.receivers
    loads = [
        [sum(each.sizes) for each in rounds] for rounds in zip(*(r.rounds for r in receivers), strict=True)
    ]
    return {
        "share_bytes": max(each.nbytes for each in receivers),
        "rounds": len(loads),
        "receivers_busy": sum(map(sum, loads)) / sum(map(max, loads)) / len(receivers),
        "connections_in_a_group": max(map(len, cluster.nccl.pairs.values())),
        "staging": cluster.models[0].staging,
        "host_copy_bytes": max(model.host_copy_bytes for model in cluster.models.values()),
    }


async def later_sync(cluster: Cluster) -> dict[str, Any]:
    """A bridge's first sync also plans and connects, and has no delta to look for."""
    await timed_sync(cluster)
    return await timed_sync(cluster) | describe_plan(cluster)


async def every_kind(cluster: Cluster) -> dict[str, Any]:
    staged, delta = await later_sync(cluster), await timed_sync(cluster, 0.01)
    direct = await timed_sync(cluster, mode="direct")
    await freeze_the_trainer(cluster)
    frozen = await watch_decoding(cluster, cluster.launch.config.sync.timeout_s + 10)
    return {"staged": staged, "delta": delta, "direct": direct, "beside_a_frozen_trainer": frozen}


def fleet(engines: int) -> ServiceConfig:
    return ServiceConfig(model="simulated", engines=engines, tensor_parallel=_RANKS)


def _against_targets(name: str, runs: dict[str, Any]) -> dict[str, Any]:
    staged = runs["staged"]
    figures = {key: staged[key] for key in ("wait_s", "silence_s", "steps_kept")}
    figures["delta_silence_s"] = runs["delta"]["silence_s"]
    targets = {key: judged({"median": figures[key]}, at_most=most) for key, most in _TARGETS[name].items()}
    for key, run in (("steps_kept", staged), ("steps_kept_when_frozen", runs["beside_a_frozen_trainer"])):
        targets[key] = judged({"median": run["steps_kept"]}, at_least=_STEPS_KEPT)
    return figures | runs | {"wait_s_by_engines": {str(_ENGINES): staged["wait_s"]}, "targets": targets}


def find_layouts(settings: dict[str, Any], senders: int, config: ServiceConfig) -> layouts.Layouts:
    layout = config.model_dump(include={"tensor_parallel", "pipeline_parallel", "expert_parallel"})
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, _SPAWN, pretend.install, (root,)) as cuda,
    ):
        return cuda.submit(layouts.find, Path(root, "model"), settings, senders, **layout).result()


def rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value


def read_rates(measured: Path | None) -> Rates:
    """`measured` is a JSON file of rates, to use in place of the assumed ones."""
    try:
        return msgspec.json.decode(measured.read_bytes(), type=Rates) if measured else Rates()
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read rates from {measured}: {error}") from None


def run(measured: Path | None = None) -> dict[str, Any]:
    rates = read_rates(measured)
    models, shipped = (
        dict(zip(_TARGETS, large_models.MODELS.values(), strict=True)),
        ServiceConfig.load(_SHIPPED),
    )
    found, results = (
        {name: find_layouts(each, _SENDERS, fleet(_ENGINES)) for name, each in models.items()},
        {},
    )
    pipelined = find_layouts(models["235b"], shipped.trainer_gpus, shipped)
    # Each simulation has a process of its own, since its threads never end and keep its memory.
    with ProcessPoolExecutor(2, _SPAWN, torch.set_num_threads, (1,), max_tasks_per_child=1) as pool:
        for name in models:  # one at a time, since real CPU time is charged
            runs = pool.submit(simulate, every_kind, fleet(_ENGINES), found[name], rates).result()
            results[name] = _against_targets(name, runs)
        results[_SHIPPED.stem] = pool.submit(simulate, later_sync, shipped, pipelined, rates).result()
        larger = {
            (name, engines): pool.submit(simulate, later_sync, fleet(engines), found[name], rates)
            for engines, name in reversed(list(itertools.product(_LARGER_FLEETS, models)))
        }
        for (name, engines), sync in reversed(larger.items()):
            results[name]["wait_s_by_engines"][str(engines)] = sync.result()["wait_s"]
    return {"simulation": True, "rates": msgspec.structs.asdict(rates)} | rounded(results)
