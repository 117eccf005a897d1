"""Whole runs on real engines, under our policy and its rivals, and the simulator's check against their counts."""

from __future__ import annotations

import asyncio
import functools
import itertools
import random
import time
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.common import change, judged, random_prompts, ratio, spread, trainer_model, until
from benchmarks.fleet import simulator
from benchmarks.fleet.engine import Machine
from benchmarks.fleet.rivals import ByRequests, Recipe
from benchmarks.fleet.simulator import Policy
from benchmarks.fleet.workloads import Workload
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig
from rollout.client.client import service_info
from rollout.client.episode import Episode
from rollout.client.load_balancing import RunScheduler
from trainer_bridge import TrainerBridge

CACHE, BLOCK = 3584, 16
OVERFLOW = Workload(
    prompt=32, group_size=4, batch=8, context=1024, reply=4, turns=12, observation=20, wait_s=0.05
)
"""A batch needs four times the cache."""
FIT = replace(OVERFLOW, group_size=3, batch=1)
SINGLE = Workload(prompt=32, group_size=4, batch=4, context=160, reply=16)
_TRAIN_S = 0.5e-3
"""For each token. The trainer is taken to have a machine of its own, so it only waits."""


class Bench:
    """One service, whose client gets a new scheduler for each run. So each starts with nothing learned."""

    def __init__(self, client: RolloutClient, bridge: TrainerBridge, model: Any) -> None:
        self._client, self._bridge, self._model = client, bridge, model
        self._service = service_info(client)

    def run(
        self, work: Workload, policy: Policy, seed: int, steps: int, syncs: bool = True
    ) -> dict[str, float]:
        """From the first request to the last batch."""
        info, dispatcher = self._service.model, self._client._loop._dispatcher
        dispatcher.scheduler = scheduler = policy(info.kv_cache, info.max_num_seqs, info.max_model_len)
        rows = [
            {"prompt": ids, "index": i}
            for i, ids in enumerate(random_prompts(steps * work.batch, work.prompt))
        ]
        sampling = Sampling(n=work.group_size, max_tokens=work.max_tokens, ignore_eos=True)

        async def agent(episode: Episode, row: dict[str, Any]) -> None:
            for step in work.runs(row["index"], seed)[episode._indices[1]]:
                await episode.agenerate(Sampling(max_tokens=step.sampled, ignore_eos=True))
                await asyncio.sleep(step.wait_s)
                if step.observed:
                    episode.observe([random.randrange(10, 250) for _ in range(step.observed)])

        if not work.has_turns:  # a row has one length for all its samples
            for row in rows:
                row["sampling"] = {"max_tokens": work.runs(row["index"], seed)[0][0].sampled}
        options = {"agent": agent} if work.has_turns else {}
        before, began, tokens = self._counts(), time.perf_counter(), 0
        with self._client.stream(rows, sampling, batch_size=work.batch, **options) as stream:
            for step in range(1, steps + 1):
                samples = [sample for group in itertools.islice(stream, work.batch) for sample in group]
                if error := next((sample.error for sample in samples if sample.error), None):
                    raise RuntimeError(error)
                tokens += (batch := sum(len(sample.prompt_ids) + len(sample.token_ids) for sample in samples))
                if syncs and step < steps:
                    time.sleep(_TRAIN_S * batch)
                    self._sync(scheduler)
        seconds, counts = time.perf_counter() - began, self._counts() - before
        return {"tokens_per_s": tokens / seconds} | {name: counts[name] for name in _COUNTS}

    def _sync(self, scheduler: RunScheduler) -> None:
        if recipe := scheduler if isinstance(scheduler, Recipe) else None:
            recipe.is_draining = True
            until(lambda: not recipe.running)
        change(itertools.islice(self._model.parameters(), 1, 3))
        self._bridge.sync()
        if recipe:
            recipe.is_draining = False

    def _counts(self) -> Counter[str]:
        return Counter(self._service.controller.totals())

    def machine(self) -> Machine:
        """The simulator's costs for this engine, fitted to plain batches."""
        rows, times = [], []
        for count, prompt, length in (
            (1, 16, 24),
            (8, 16, 24),
            (8, 200, 24),
            (24, 16, 12),
            (6, 256, 1),
            (1, 64, 1),
        ):
            before, began = self._counts(), time.perf_counter()
            self._client.generate(random_prompts(count, prompt), Sampling(max_tokens=length, ignore_eos=True))
            times.append(time.perf_counter() - began)
            context = count * (length - 1) * (prompt + length / 2)
            rows.append([(self._counts() - before)["steps"], count * (prompt + length - 1), context])
        step_s, token_s, kv_s = np.linalg.lstsq(
            np.array(rows) / np.array(times)[:, None], np.ones(len(times))
        )[0]
        most = self._service.model.max_num_seqs
        return Machine(1, CACHE, step_s, 0, token_s, max(kv_s, 0), 0, most, batch_tokens=2048, block=BLOCK)


_BOTH: dict[str, Policy] = {"ours": RunScheduler, "a7ff696": ByRequests}
_COUNTS = ("steps", "prefill_tokens", "recomputed_tokens", "partial_block_tokens")


def _simulated(machine: Machine, policy: Policy, seed: int) -> Counter[str]:
    fleet = simulator.Fleet(machine, 1, OVERFLOW, policy, seed)
    with fleet.stream(OVERFLOW.batch, 1) as stream:
        list(stream)
    return fleet.counts()


def _one_batch(bench: Bench, seeds: range) -> dict[str, Any]:
    """With no sync, so that nothing but eviction prefills a token again."""
    machine, result = bench.machine(), dict[str, Any]()
    for name, policy, target in (("ours", RunScheduler, {"at_most": 1.15}), ("a7ff696", ByRequests, {})):
        runs = [bench.run(OVERFLOW, policy, seed, 1, syncs=False) for seed in seeds]
        least = [run["prefill_tokens"] - run["recomputed_tokens"] for run in runs]
        simulated = [_simulated(machine, policy, seed) for seed in seeds]
        result[name] = {
            "prefilled_over_least": ratio([run["prefill_tokens"] for run in runs], least, **target)
        }
        for count in ("steps", "prefill_tokens"):
            figures = ratio([each[count] for each in simulated], [run[count] for run in runs])
            result[name][f"simulated_{count}_over_real"] = judged(figures, at_least=0.9, at_most=1.1)
    return result


def _runs(bench: Bench, work: Workload, policies: dict[str, Policy], seeds: range, steps: int) -> Any:
    """Each figure by policy, with a value for each seed. The policies take turns to go first."""
    figures: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in seeds:
        for name in list(policies)[:: -1 if seed % 2 else 1]:
            for figure, value in bench.run(work, policies[name], seed, steps).items():
                figures[figure][name].append(value)
    return figures


def _overflow(bench: Bench, seeds: range) -> dict[str, Any]:
    tried: dict[str, Policy] = {str(most): functools.partial(Recipe, most=most) for most in (6, 8, 10, 13)}
    tuning = {
        name: rate for name, (rate,) in _runs(bench, OVERFLOW, tried, range(1), 2)["tokens_per_s"].items()
    }
    policies = _BOTH | {"recipe": tried[max(tuning, key=tuning.__getitem__)]}
    rates = _runs(bench, OVERFLOW, policies, seeds, 3)["tokens_per_s"]
    return {
        "recipe_by_runs_at_once": tuning,
        "tokens_per_s": {name: spread(values) for name, values in rates.items()},
        "over_a7ff696": ratio(rates["ours"], rates["a7ff696"], at_least=2),
        "over_recipe": ratio(rates["ours"], rates["recipe"], at_least=1.3),
    }


def _with_room(bench: Bench, work: Workload, seeds: range) -> dict[str, Any]:
    """The counts tell a policy's cost from the machine's drift."""
    figures = _runs(bench, work, _BOTH, seeds, 4)
    targets: dict[str, Any] = {"tokens_per_s": {"at_least": 0.97}, "steps": {}, "prefill_tokens": {}}
    return {
        f"{name}_over_a7ff696": ratio(figures[name]["ours"], figures[name]["a7ff696"], **target)
        for name, target in targets.items()
    }


def run(
    config: ServiceConfig, seeds: int, parts: Any = ("one_batch", "overflow", "fit", "single")
) -> dict[str, Any]:
    cache = {"num_gpu_blocks_override": CACHE // BLOCK + 1, "block_size": BLOCK}
    result: dict[str, Any] = {}
    with RolloutService.start(config.replace(engine_args=cache)) as service:
        client = service.client()
        with TrainerBridge(client, model := trainer_model(client)) as bridge:
            bench = Bench(client, bridge, model)
            bridge.sync()
            bench.run(FIT, RunScheduler, -1, 1)
            if "one_batch" in parts:
                result["one_batch"] = _one_batch(bench, range(seeds))
            if "overflow" in parts:
                result["overflow"] = _overflow(bench, range(seeds))
            for name, work in (("fit", FIT), ("single", SINGLE)):
                if name in parts:
                    result[name] = _with_room(bench, work, range(3 * seeds))
    return result
