"""What a stream wastes, and how busy it keeps the engines, when a filter turns down half of the groups."""

from __future__ import annotations

import itertools
import random
import time
from typing import Any

from benchmarks.common import interleave, judged, random_prompts, ratio, spread, trainer_model
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig
from trainer_bridge import TrainerBridge

_BATCH, _STEPS, _KEPT = 16, 8, 0.5
_TRAINING = 0.5
"""A training step takes this share of the time that the engines need for a batch."""


def _train(client: RolloutClient, bridge: TrainerBridge, how: str, step_s: float) -> dict[str, float]:
    """`how` is `keep`, `by hand` (the trainer filters what it takes), or `unpaced` (no limit on staleness)."""
    rng = random.Random()

    def generated() -> int:
        return sum(engine.counters["tokens"] for engine in client.status().engines)

    rows = (
        {
            "prompt": random_prompts(1, 12)[0],
            "good": rng.random() < _KEPT,
            "sampling": {"max_tokens": rng.randint(8, 32)},
        }
        for _ in itertools.count()
    )
    keep = None if how == "by hand" else lambda group: group.metadata["good"]
    options: dict[str, Any] = {"max_staleness": None, "max_in_flight": 8 * _BATCH} if how == "unpaced" else {}
    before, began = generated(), time.perf_counter()
    with client.stream(
        rows, Sampling(n=4, ignore_eos=True), batch_size=_BATCH, keep=keep, **options
    ) as stream:
        for _ in range(_STEPS):
            list(itertools.islice((group for group in stream if group.metadata["good"]), _BATCH))
            time.sleep(step_s)
            bridge.sync()
        seconds = time.perf_counter() - began
        tokens = generated() - before
    return {"seconds": seconds, "tokens_per_s": tokens / seconds, "waste": stream.dropped / (_STEPS * _BATCH)}


def run(config: ServiceConfig, rounds: int) -> dict[str, Any]:
    with RolloutService.start(config) as service:
        client = service.client()
        with TrainerBridge(client, trainer_model(client)) as bridge:
            step_s = _TRAINING * _train(client, bridge, "keep", 0)["seconds"] / _STEPS
            rivals = {
                how: lambda how=how: _train(client, bridge, how, step_s)
                for how in ("keep", "by hand", "unpaced")
            }
            runs = interleave(rivals, rounds)  # type: ignore[arg-type]

    def column(how: str, name: str) -> list[float]:
        return [each[name] for each in runs[how]]

    full = column("unpaced", "tokens_per_s")
    return {
        "wasted_over_taken": judged(spread(column("keep", "waste")), at_most=0.1),
        "tokens_per_s_over_unpaced": ratio(column("keep", "tokens_per_s"), full, at_least=0.9),
        "by_hand": {
            "wasted_over_taken": spread(column("by hand", "waste")),
            "tokens_per_s_over_unpaced": ratio(column("by hand", "tokens_per_s"), full),
            "seconds_over_keep": ratio(column("by hand", "seconds"), column("keep", "seconds")),
        },
    }
