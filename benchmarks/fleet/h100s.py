"""Whole runs on 32 SIMULATED H100s, beside a trainer on 32 more, under our policy and its rivals."""

from __future__ import annotations

import functools
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from benchmarks.common import ratio, spread
from benchmarks.fleet.engine import Machine
from benchmarks.fleet.rivals import ByRequests, Recipe
from benchmarks.fleet.simulator import train
from benchmarks.fleet.workloads import Workload
from rollout.client.load_balancing import RunScheduler

GPUS = 32
SMALL = Machine.h100s(gpus=2, cache=750_000, parameters=8.2e9, layers=36, width=4096, step_s=0.002)
LARGE = Machine.h100s(gpus=4, cache=850_000, parameters=32.8e9, layers=64, width=8192, step_s=0.004)
AGENTS = Workload(
    3000, group_size=16, batch=32, context=131_072, reply=360, turns=29, observation=1000, wait_s=3
)
LONG = Workload(256, group_size=16, batch=128, context=256 + 32_768, reply=3000)


class Case(NamedTuple):
    """A fleet and its work, with our targets over `a7ff696` when stragglers are waited for, and when they are kept."""

    machine: Machine
    work: Workload
    waiting: float = 0.97
    keeping: float | None = None


CASES = {
    "agents_8b": Case(SMALL, AGENTS, 2.5),
    "agents_32b": Case(LARGE, AGENTS, 2.5),
    "outputs_32k_8b": Case(SMALL, LONG, 1.2, 1.5),
    "outputs_32k_32b": Case(LARGE, LONG, 1.2, 1.5),
}
UNTUNED = {
    "slow_tools": Case(LARGE, replace(AGENTS, wait_s=45, batch=16)),
    "short_turns_long_prompt": Case(
        LARGE, replace(AGENTS, prompt=12_500, turns=12, reply=150, observation=2500)
    ),
    "groups_of_4": Case(LARGE, replace(AGENTS, group_size=4, batch=64, turns=15, reply=1200, wait_s=1)),
    "half_the_cache": Case(replace(SMALL, cache=375_000), replace(AGENTS, batch=16)),
    "agents_that_fit": Case(SMALL, replace(AGENTS, turns=6, batch=16)),
    "outputs_8k_stale_4": Case(SMALL, replace(LONG, context=8448, group_size=8, batch=128, staleness=4)),
}
"""Workloads that no constant of the policy was chosen on."""


def _bound(case: Case, seed: int) -> float:
    """Tokens for each GPU-second if every cache were always full, and no token were ever computed twice."""
    machine, work, _, _ = case
    tokens = seconds = 0.0
    for index in range(8 * work.batch):
        seconds += machine.forward(work.prompt)
        for run in work.runs(index, seed):
            context = work.prompt
            for sampled, observed, _ in run:
                middle = context + sampled / 2
                batch = min(
                    machine.cache / (middle - work.prompt * (1 - 1 / work.group_size)), machine.max_num_seqs
                )
                seconds += sampled * machine.step(batch, batch * middle) / batch
                seconds += machine.forward(context + sampled + observed) - machine.forward(context + sampled)
                context += sampled + observed
            tokens += context
    return tokens / seconds / machine.gpus / 2


def _measure(case: Case, seeds: int) -> dict[str, Any]:
    machine, work, waiting, keeping = case

    def rate(policy: Any, seed: int) -> float:
        return train(machine, GPUS, work, policy, seed)["tokens_per_gpu_s"]

    # The recipe's number is tuned around as many runs as the cache holds at their full length.
    held = machine.cache / statistics.fmean(work.length(run) for i in range(64) for run in work.runs(i, 0))
    tuned = functools.cache(lambda step: rate(functools.partial(Recipe, most=round(held * 1.2**step)), 0))
    best = 1
    while (better := max(best, best - 1, best + 1, key=tuned)) != best:
        best = better
    recipe = functools.partial(Recipe, most=round(held * 1.2**best))
    theirs = [rate(ByRequests, seed) for seed in range(seeds)]
    recipes = [tuned(best), *(rate(recipe, seed) for seed in range(1, seeds))]
    result: dict[str, Any] = {"recipe_runs_an_engine": recipe.keywords["most"]}
    for stragglers, target in (("wait", waiting), *([("keep", keeping)] if keeping else [])):
        runs = [train(machine, GPUS, work, RunScheduler, seed, stragglers) for seed in range(seeds)]
        ours = [run["tokens_per_gpu_s"] for run in runs]
        result[stragglers] = {name: spread([run[name] for run in runs]) for name in runs[0]} | {
            "over_a7ff696": ratio(ours, theirs, at_least=target),
            "over_recipe": ratio(ours, recipes),
        }
    return result | {"bound_over_a7ff696": ratio([_bound(case, seed) for seed in range(seeds)], theirs)}


def run(seeds: int = 3) -> dict[str, Any]:
    """The workloads that were not tuned to get one seed."""
    with ProcessPoolExecutor() as pool:
        results = {name: pool.submit(_measure, case, seeds) for name, case in CASES.items()}
        results |= {name: pool.submit(_measure, case, 1) for name, case in UNTUNED.items()}
        return {"engines": "simulated"} | {name: result.result() for name, result in results.items()}
