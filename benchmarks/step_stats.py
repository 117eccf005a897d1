"""What an engine's actor pays for vLLM's metrics: ours, against the part of vLLM's own way that runs for each token."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from typing import Any

from benchmarks.synthetic_engine import BATCH, PUBLISHED_RATE
from rollout.engine.step_stats import StepStats

_STEPS = 400


def run() -> dict[str, Any]:
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.metrics.ray_wrappers import RayHistogramWrapper
    from vllm.v1.metrics.stats import IterationStats, RequestStateStats

    outputs = [EngineCoreOutput(f"request-{index}", [270]) for index in range(BATCH)]
    states, stats = [RequestStateStats() for _ in outputs], StepStats()
    gaps = RayHistogramWrapper("gaps", "", ["model_name", "engine"], [0.01, 0.1, 1.0]).labels("m", "0")

    def vllms(now: float) -> None:
        step = IterationStats()
        for output, state in zip(outputs, states, strict=True):
            step.update_from_output(output, now, False, state, None, None)
        for gap in step.inter_token_latencies_iter:
            gaps.observe(gap)

    def us_per_token(step: Callable[[float], None]) -> float:
        began = time.thread_time()
        for index in range(_STEPS):
            step(1 + index * BATCH / PUBLISHED_RATE)
        return (time.thread_time() - began) * 1e6 / (_STEPS * BATCH)

    rounds = [(us_per_token(lambda now: stats.record(outputs, now)), us_per_token(vllms)) for _ in range(5)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return {
        "us_per_token": {"ours": ours, "vllm": theirs},
        "ours_over_vllm": ours / theirs,
        "share_of_a_core_at_published_rate": ours * PUBLISHED_RATE / 1e6,
    }


if __name__ == "__main__":
    print(json.dumps(run(), indent=2))
