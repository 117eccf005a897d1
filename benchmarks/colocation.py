"""A sync within one machine, through shared memory and over gloo, and the cost of taking turns with a trainer."""

from __future__ import annotations

import contextlib
import functools
import time
from typing import Any

from benchmarks.common import change, interleave, ratio, spread, trainer_model, until
from rollout import RolloutService, ServiceConfig
from trainer_bridge import TrainerBridge


def run(config: ServiceConfig, rounds: int) -> dict[str, Any]:
    """Two services that differ only in their transport, each with one idle engine. Every element changes."""
    with contextlib.ExitStack() as stack:
        clients, bridges, models = {}, {}, {}
        for transport in ("shm", "gloo"):
            own = config.replace(name=transport, colocate=True, sync={"transport": transport})
            clients[transport] = client = stack.enter_context(RolloutService.start(own)).client()
            models[transport] = trainer_model(client)
            bridges[transport] = stack.enter_context(TrainerBridge(client, models[transport]))

        def sync(transport: str, asleep: bool) -> dict[str, float]:
            client, seconds = clients[transport], {}
            change(models[transport].parameters())
            calls = {"sleep": client.sleep, "sync": bridges[transport].sync, "wake": client.wake}
            for name in calls if asleep else ["sync"]:
                began = time.perf_counter()
                calls[name]()
                seconds[name] = time.perf_counter() - began
            until(lambda: client.status().kept)
            return seconds

        result: dict[str, Any] = {}
        for state in ("awake", "asleep"):  # apart, since a sleep ends the group
            runs = interleave(
                {each: functools.partial(sync, each, state == "asleep") for each in clients}, 3 * rounds
            )
            result[state] = {
                "seconds": {
                    each: {key: spread([r[key] for r in rs]) for key in rs[0]} for each, rs in runs.items()
                },
                "shm_over_gloo": ratio(*([run["sync"] for run in runs[each]] for each in clients)),
            }
    return result
