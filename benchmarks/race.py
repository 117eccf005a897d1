"""The experiment that exposed vLLM's accepted-count race: the same generations with the fault and without it.

Run: python -m benchmarks.race [--config FILE]. The config's model must be a hybrid one with MTP layers.
"""

from __future__ import annotations

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import ray

from benchmarks.common import random_prompts
from rollout import RolloutClient, RolloutError, RolloutService, Sampling, ServiceConfig, Trajectory
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from rollout.models import checkpoint
from scheduler_ext import core_calls
from scheduler_ext.protocol import ALL
from tests.hybrids import save_hybrid

_DEPTH = 3


def _round(
    client: RolloutClient, seed: int, count: int, longest: Sampling, faulty: bool
) -> tuple[list[Trajectory], int]:
    """The samples, and how many of them the fault struck. Their lengths vary, so that rows move."""
    controller, rng = service_info(client).controller, random.Random(seed)
    ray.get(
        controller.on_engines(
            EngineActor.drill, core_calls.rollout_arm, "accepted-count-race" if faulty else None, ALL
        )
    )
    before = controller.totals()["faults_fired"]
    lengths = [rng.randint(longest.max_tokens // 2, longest.max_tokens) for _ in range(count)]
    samplings = [longest.model_copy(update={"max_tokens": length, "seed": seed}) for length in lengths]
    samples = client.generate(random_prompts(count, 12, seed), samplings)
    return samples, controller.totals()["faults_fired"] - before


def _ends_early(sample: Trajectory) -> bool:
    return len(sample.token_ids) < sample.sampling.max_tokens


def _figures(samples: list[Trajectory], struck: int, config: ServiceConfig) -> dict[str, int]:
    report = audit(samples, {0: checkpoint.locate_policy(config)})
    caught = [sample for sample in samples if "accepted count" in (sample.error or "")]
    return {
        "generations": len(samples),
        "tokens": sum(len(sample.token_ids) for sample in samples),
        "ended_early": sum(map(_ends_early, samples)),
        "struck": struck,
        "found_by_the_guard": len(caught),
        "found_by_rescoring": len(report.failed("rescore")),
        "found_and_of_full_length": sum(not _ends_early(sample) for sample in caught),
    }


def run(config: ServiceConfig, generations: int, minutes: float, longest: Sampling) -> dict[str, Any]:
    config = config.replace(speculative={"method": "mtp", "model": None, "num_speculative_tokens": _DEPTH})
    samples, struck = {False: list[Trajectory](), True: list[Trajectory]()}, {False: 0, True: 0}
    with RolloutService._start(config, drills=True) as service:
        client, began = service.client(), time.monotonic()
        size = 3 * service_info(client).model.max_num_seqs * config.engines
        while (done := len(samples[True])) < generations and time.monotonic() - began < 60 * minutes:
            for faulty in (False, True):
                new, hit = _round(client, done, min(size, generations - done), longest, faulty)
                samples[faulty] += new
                struck[faulty] += hit
        acceptance = client.status().engines[0].draft_acceptance
    result = {
        "faulty" if faulty else "fixed": _figures(samples[faulty], struck[faulty], config)
        for faulty in samples
    }
    changed = sum(a.token_ids != b.token_ids for a, b in zip(*samples.values(), strict=True))
    return {
        "format_version": 1,
        "depth": _DEPTH,
        "draft_acceptance": acceptance,
        "outputs_that_differ": changed,
    } | result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="by default, a two-layer Qwen3.5 on a CPU")
    parser.add_argument("--generations", type=int, default=20_480, help="with the fault, and as many without")
    parser.add_argument("--minutes", type=float, help="stop sooner; 60 without --config")
    parser.add_argument("--output", type=Path, default=Path("results/race.json"))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.config:
            config, minutes = ServiceConfig.load(args.config), args.minutes or float("inf")
            result = run(config, args.generations, minutes, Sampling(max_tokens=512))
        else:
            tiny = ServiceConfig(model=save_hybrid(folder), device="cpu", max_model_len=64, cpu_threads=1)
            tiny = tiny.replace(engine_args={"max_num_seqs": 8}, recovery={"stall_timeout_s": 180})
            # A random model is unsure of every token, so at temperature 1 it would accept next to no draft.
            result = run(tiny, args.generations, args.minutes or 60, Sampling(max_tokens=32, temperature=0.1))
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(text := json.dumps(result, indent=2) + "\n")
    print(text, end="")


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"benchmarks: {error}")
