"""What a record and timings cost, and whether a stream's metrics name a cause of slowness that was planted."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import random
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

from benchmarks.common import Unwatched, interleave, judged, random_prompts, ratio, spread, trainer_model
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig
from rollout.client import stream as streams
from rollout.client.turn_clock import TurnClock
from rollout.storage.record import CAUSES
from scheduler_ext.protocol import RequestTimes
from scheduler_ext.timings import Prefilled, Timings
from trainer_bridge import TrainerBridge

_GROUPS, _SAMPLING = 128, Sampling(n=8, max_tokens=96, ignore_eos=True)
_BATCH, _STEPS, _TURNS = 8, 6, 3
PLANTS = {
    "tools": "slow tools",
    "kv_room": "too little KV",
    "stragglers": "a straggler",
    "trainer": "a slow trainer",
}


def _sample(client: RolloutClient, is_recorded: bool) -> dict[str, float]:
    """The time includes the record's last write."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if not is_recorded:
            stack.enter_context(mock.patch.object(streams, "StreamMonitor", Unwatched))
        rows, steps = random_prompts(_GROUPS, 32), _engine_steps(client)
        began, cpu_s = time.perf_counter(), time.process_time()
        with client.stream(rows, _SAMPLING, max_staleness=None, record=folder) as stream:
            for number, group in enumerate(stream, 1):
                group.set_rewards(range(len(group)))
                if not number % 32:
                    stream.metrics()
        seconds, cpu_s = time.perf_counter() - began, time.process_time() - cpu_s
    return {"seconds": seconds, "cpu_s": cpu_s, "steps": _engine_steps(client) - steps}


def _engine_steps(client: RolloutClient) -> float:
    return client._loop.service.controller.totals()["steps"]


def _timings_s(samples: int, steps: int) -> float:
    """Timings cannot be turned off. This is the time of all that they add for so many samples and steps."""
    timings, began = Timings(), time.perf_counter()
    for step in range(steps):
        timings.launch(step, samples, (), False)
        timings.land()
    for step, name in enumerate(map(str, range(samples))):
        clock = TurnClock()
        timings.add(name)
        timings.enter(name, "prefill")
        timings.launch(step, 1, [Prefilled(name, 32, 0, True)], False)
        timings.land()
        clock.leave_engine(RequestTimes(*list(timings.take(name))), 0)
        clock.timing(0)
    return time.perf_counter() - began


def cost(config: ServiceConfig, rounds: int) -> dict[str, Any]:
    with RolloutService.start(config) as service:
        client = service.client()
        runs = interleave(
            {"on": lambda: _sample(client, True), "off": lambda: _sample(client, False)}, rounds
        )
    on, off = ([each["seconds"] for each in runs[how]] for how in ("on", "off"))
    timings_s = [_timings_s(_GROUPS * _SAMPLING.n, int(each["steps"])) for each in runs["off"]]
    without = [seconds - own for seconds, own in zip(off, timings_s, strict=True)]
    more_cpu_s = [
        ours["cpu_s"] - theirs["cpu_s"] for ours, theirs in zip(runs["on"], runs["off"], strict=True)
    ]
    return {
        "tokens_per_s": spread([_GROUPS * _SAMPLING.n * _SAMPLING.max_tokens / seconds for seconds in on]),
        "tokens_per_s_over_none": ratio(without, on, at_least=0.98),
        "timings_share": ratio(timings_s, off),
        "client_cpu_share": ratio(more_cpu_s, off),
    }


def _train(
    client: RolloutClient, bridge: TrainerBridge, plant: str | None, step_s: float
) -> dict[str, float]:
    """Agents in the manual's loop, at the stream's defaults. The first step, which fills the pipeline, is left out.

    What is planted is measured in `step_s`, the time of a step with nothing planted.
    """
    rng = random.Random(0)

    def rows() -> Iterator[dict[str, Any]]:
        for number in itertools.count():
            is_slow = plant == "stragglers" and number % (2 * _BATCH) == _BATCH + 1
            yield {"prompt": random_prompts(1, 200)[0], "is_slow": is_slow}

    async def agent(episode: Any, row: dict[str, Any]) -> float:
        for turn in range(_TURNS):
            if turn:
                await asyncio.sleep(rng.lognormvariate(0, 0.2) * (2 * step_s if plant == "tools" else 0.01))
                episode.observe(random_prompts(1, 20)[0])
            reply = await episode.agenerate(Sampling(max_tokens=rng.randint(32, 64), ignore_eos=True))
        if row["is_slow"] and reply.sample_index == 0:
            await asyncio.sleep(6 * step_s)
        return 0.0

    with client.stream(rows(), Sampling(n=4), batch_size=_BATCH, agent=agent) as stream:
        for step in range(_STEPS + 1):
            list(itertools.islice(stream, _BATCH))
            time.sleep(3 * step_s if plant == "trainer" else 0.1)
            bridge.sync(step=step)
            if not step:
                stream.metrics()
        return stream.metrics()


def _shares(metrics: dict[str, float], plant: str | None) -> dict[str, Any]:
    waits = {cause: metrics.get(f"wait/{cause}_s", metrics["trainer/work_s"]) for cause in CAUSES}
    result: dict[str, Any] = {"seconds": round(metrics["time/total_s"], 1)}
    for whose, seconds in (("trainer", waits), ("engines", {c: metrics[f"engines/{c}_s"] for c in CAUSES})):
        ranked = sorted(seconds.items(), key=lambda each: -each[1])
        result[whose] = {cause: round(amount / metrics["time/total_s"], 2) for cause, amount in ranked[:3]}
        if plant:
            rival = next(amount for cause, amount in ranked if cause != plant)
            result[f"{whose}_over_next_cause"] = judged(spread([seconds[plant] / rival]), at_least=1)
    return result


def causes(config: ServiceConfig) -> dict[str, Any]:
    small_cache = config.replace(
        engine_args={"num_gpu_blocks_override": 129, "block_size": 16}, max_model_len=512
    )
    results, step_s = {}, 0.0
    for own, plants in ((config, [None, "tools", "stragglers", "trainer"]), (small_cache, ["kv_room"])):
        with RolloutService.start(own) as service:
            client = service.client()
            with TrainerBridge(client, trainer_model(client)) as bridge:
                for plant in plants:
                    metrics = _train(client, bridge, plant, step_s)
                    step_s = step_s or metrics["time/total_s"] / _STEPS
                    results[PLANTS.get(plant or "", "nothing")] = _shares(metrics, plant)
    return results
