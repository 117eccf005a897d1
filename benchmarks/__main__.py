"""Runs the speed benchmarks, and writes their figures as JSON. Run: python -m benchmarks [--config FILE]"""

from __future__ import annotations

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    adapters,
    audit,
    colocation,
    export,
    filtering,
    gateway,
    gateway_scale,
    gcs,
    long_contexts,
    long_tail,
    mismatch,
    plans,
    recording,
    scheduler_overhead,
    shards,
    show,
    step_stats,
    submit,
    sync,
    synthetic,
    throughput,
    trainer_endpoint,
)
from benchmarks.common import targets
from benchmarks.fleet import h100s
from benchmarks.fleet import real as real_fleet
from benchmarks.wire import relay
from benchmarks.wire import syncs as wire
from rollout import RolloutError, ServiceConfig, cluster
from tests.tiny import save_model


def suite(
    given: ServiceConfig | None, tiny: str, rounds: int, syncs: int = 100, rates: Path | None = None
) -> dict[str, Callable[[], dict[str, Any]]]:
    """A given config replaces both the 135M and the two-layer defaults, except where overhead is the point."""
    small = ServiceConfig(model="HuggingFaceTB/SmolLM2-135M", device="cpu", max_model_len=1024, cpu_threads=1)
    toy = small.replace(model=tiny, device=given.device if given else "cpu")
    pair = toy.replace(engines=2, engine_args={"max_num_seqs": 16})
    real = given or small
    starts = 1 if given else 3  # on a CPU, one process can be a few percent quicker than its twin

    def with_many_cpus() -> dict[str, Any]:
        cluster.start_private(num_cpus=17)
        try:
            return synthetic.run(tiny, rounds)
        finally:
            cluster.stop_private()

    return {
        "throughput": lambda: throughput.run(
            real, rounds, *((256, 256) if given else (32, 32)), 0.97, True, starts
        ),
        "throughput_two_layers": lambda: throughput.run(toy, rounds, 256, 96, 0.85, False),
        "sync": lambda: sync.run(given or small.replace(dtype="bfloat16"), rounds, syncs),
        "sync_float32": lambda: {} if given else sync.run(small, rounds, syncs),
        "adapters": lambda: adapters.run(
            given or small.replace(dtype="bfloat16"), rounds, *((256, 256) if given else ())
        ),
        "adapters_float32": lambda: {} if given else adapters.run(small, rounds, 32, 16),
        "colocation": lambda: colocation.run(small.replace(dtype="bfloat16"), rounds),
        "export": lambda: export.run(given or small.replace(dtype="bfloat16"), rounds),
        "audit": lambda: audit.against_forward(small.model, min(rounds, 3)),
        "audit_growth": lambda: audit.growth(min(rounds, 3)),
        "audit_long": audit.long_sample,
        "show": lambda: show.run(min(rounds, 3)),
        "audit_folder": audit.large_folder,
        "mismatch": lambda: mismatch.run(given or toy.replace(dtype="bfloat16")),
        "shards": shards.run,
        "plans": plans.run,
        "wire": lambda: wire.run(rates),
        "wire_relay": lambda: relay.run(rates),
        "whole_run": lambda: real_fleet.run(small.replace(dtype="bfloat16"), min(rounds, 2)),
        "whole_run_h100s": lambda: h100s.run(min(rounds, 3)),
        "long_tail": lambda: long_tail.run(given or pair, rounds, 256 if given else 24),
        "filtering": lambda: filtering.run(toy.replace(engine_args={"max_num_seqs": 32}), rounds),
        "recording": lambda: recording.cost(toy, 3 * rounds),
        "causes": lambda: recording.causes(toy),
        "submit": lambda: submit.run(rounds),
        "engine_metrics": step_stats.run,
        "synthetic_fleet": with_many_cpus,
        "gateway": lambda: gateway.run(given or toy, rounds, starts),
        "gateway_sessions": lambda: gateway_scale.run(rounds),
        "long_sessions": lambda: gateway_scale.run_long(rounds),
        "trainer_endpoint": lambda: trainer_endpoint.throughput(
            real, rounds, *((256, 256) if given else (32, 32))
        ),
        "trainer_endpoint_two_layers": lambda: trainer_endpoint.throughput(toy, rounds, 256, 96),
        "relay_memory": lambda: trainer_endpoint.memory(small.replace(dtype="bfloat16"), rounds),
        "trees": lambda: long_contexts.trees(min(rounds, 3)),
        "logprobs": lambda: long_contexts.logprobs(rounds),
        "trajectories": lambda: long_contexts.trajectories(rounds),
        "routing": long_contexts.routing,
        "images": long_contexts.images,
        "gcs": lambda: gcs.run(toy),
        "scheduler": scheduler_overhead.run,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="a service config, such as configs/h100-8.yaml")
    parser.add_argument("--only", nargs="+", choices=list(suite(None, "-", 0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--syncs", type=int, default=100, help="how many the memory figures span")
    parser.add_argument("--rates", type=Path, help="for `wire`: what `benchmarks.wire.measure` printed")
    parser.add_argument("--output", type=Path, default=Path("results/bench.json"))
    options = parser.parse_args()
    given = ServiceConfig.load(options.config) if options.config else None
    if given is None:
        torch.set_num_threads(1)  # the trainer's share of a small machine
    versions = {name: metadata.version(name) for name in ("vllm", "ray", "torch")}
    machine = {"platform": platform.machine(), "cores": os.cpu_count(), "gpus": torch.cuda.device_count()}
    results: dict[str, Any] = {"format_version": 1, "machine": machine | versions, "rounds": options.rounds}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as tiny:
        for name, benchmark in suite(
            given, save_model(tiny), options.rounds, options.syncs, options.rates
        ).items():
            if name in (options.only or [name]):
                began = time.monotonic()
                results[name] = benchmark()
                options.output.write_text(json.dumps(results, indent=2) + "\n")
                print(
                    f"{name}: {time.monotonic() - began:.0f} s",
                    *targets(results[name], name),
                    sep="\n  ",
                    flush=True,
                )
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    try:
        main()
    except RolloutError as error:
        sys.exit(f"benchmarks: {error}")
