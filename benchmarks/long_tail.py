"""Time to finish a batch in which a tenth of the samples are ten times longer, with syncs on the way."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import ray

from benchmarks.common import interleave, random_prompts, ratio, spread, trainer_model
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig
from rollout.client.client import service_info
from rollout.client.load_balancing import RunScheduler
from rollout.engine.actor import EngineActor
from trainer_bridge import TrainerBridge

_WAVES = 4

Work = tuple[list[list[int]], list[Sampling]]


class _Bench:
    """Each wave is one training batch, and fills the fleet. All rivals do the same samples and syncs."""

    def __init__(self, client: RolloutClient, bridge: TrainerBridge, short: int) -> None:
        self.client, self.bridge, self.short = client, bridge, short
        self.wave = service_info(client).launch.config.engines * service_info(client).model.max_num_seqs

    def keep(self, work: Work) -> None:
        """Sync whenever another wave's worth has finished, with the rest still running."""
        for done, _ in enumerate(self.client.submit(*work).as_completed(), 1):
            if done % self.wave == 0:
                self.bridge.sync()

    def drain(self, work: Work) -> None:
        prompts, samplings = work
        for at in range(0, len(prompts), self.wave):
            self.client.generate(prompts[at : at + self.wave], samplings[at : at + self.wave])
            self.bridge.sync()

    def static(self, work: Work) -> None:
        """As `keep`, but the samples are dealt to the engines in turn, up front."""
        turns = itertools.count()

        def deal(_: RunScheduler, claim: Any, left: int, fleet: Any, since: float) -> Any:
            return fleet.rooms[sorted(fleet.rooms)[next(turns) % len(fleet.rooms)]]

        with mock.patch.object(RunScheduler, "_choose", deal):
            self.keep(work)

    def timed(self, rival: Callable[[Work], None]) -> Callable[[], dict[str, float]]:
        """The seconds, and the steps of the engine that ran most. Round n has the same lengths for all."""
        seeds, count = itertools.count(), _WAVES * self.wave

        def once() -> dict[str, float]:
            lengths = [self.short * (10 if i < count // 10 else 1) for i in range(count)]
            random.Random(next(seeds)).shuffle(lengths)
            work = random_prompts(count, 16), [Sampling(max_tokens=n, ignore_eos=True) for n in lengths]
            before, began = self._steps(), time.perf_counter()
            rival(work)
            seconds = time.perf_counter() - began
            return {
                "seconds": seconds,
                "steps": max(b - a for a, b in zip(before, self._steps(), strict=True)),
            }

        return once

    def _steps(self) -> list[int]:
        return [
            stats["steps"]
            for stats in ray.get(service_info(self.client).controller.on_engines(EngineActor.refresh))
        ]


def run(config: ServiceConfig, rounds: int, short: int) -> dict[str, Any]:
    """One engine leaves nothing to route, so it is compared with draining alone."""
    with RolloutService.start(config) as service:
        client = service.client()
        with TrainerBridge(client, trainer_model(client)) as bridge:
            bench = _Bench(client, bridge, short)
            names = ("keep", "drain", "static") if config.engines > 1 else ("keep", "drain")
            runs = interleave({name: bench.timed(getattr(bench, name)) for name in names}, rounds)
    seconds, steps = ({n: [run[unit] for run in runs[n]] for n in names} for unit in ("seconds", "steps"))
    result = {
        "samples": _WAVES * bench.wave,
        "seconds": {name: spread(values) for name, values in seconds.items()},
        "gain_from_keep_mode": ratio(seconds["drain"], seconds["keep"]),
    }
    if "static" in runs:
        result["gain_from_routing"] = ratio(seconds["static"], seconds["keep"])
        result["gain_from_routing_in_steps"] = ratio(steps["static"], steps["keep"])
    return result
