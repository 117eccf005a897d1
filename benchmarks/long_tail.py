"""Time to finish a batch in which a tenth of the samples are ten times longer, with syncs on the way."""

from __future__ import annotations

import contextlib
import itertools
import random
import time
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import interleave, random_prompts, ratio, spread
from rollout import RolloutService, Sampling, ServiceConfig, checkpoint
from trainer_bridge import TrainerBridge

_WAVES = 4


def run(config: ServiceConfig, rounds: int, short: int) -> dict[str, Any]:
    """Each wave is one training batch, and fills the fleet. All rivals do the same samples and syncs."""
    config = config.replace(engines=max(config.engines, 2))
    with RolloutService.start(config) as service:
        client = service.client()
        wave = config.engines * client._model.max_num_seqs
        model = AutoModelForCausalLM.from_pretrained(checkpoint.locate(config.model))
        bridge = TrainerBridge(
            client, model.cuda() if config.trainer_gpus and torch.cuda.is_available() else model
        )
        seeds = {name: itertools.count() for name in ("keep", "drain", "static")}

        def work(rival: str) -> tuple[list[list[int]], list[Sampling]]:
            count = _WAVES * wave
            lengths = [short * (10 if i < count // 10 else 1) for i in range(count)]
            random.Random(next(seeds[rival])).shuffle(lengths)
            return random_prompts(count, 16), [Sampling(max_tokens=n, ignore_eos=True) for n in lengths]

        def keep(rival: str = "keep") -> float:
            """Sync whenever another wave's worth has finished, with the rest still running."""
            batch, began = work(rival), time.perf_counter()
            for done, _ in enumerate(client.submit(*batch).as_completed(), 1):
                if done % wave == 0:
                    bridge.sync()
            return time.perf_counter() - began

        def drain() -> float:
            (prompts, samplings), began = work("drain"), time.perf_counter()
            for at in range(0, len(prompts), wave):
                client.generate(prompts[at : at + wave], samplings[at : at + wave])
                bridge.sync()
            return time.perf_counter() - began

        def static() -> float:
            """Samples are dealt to the engines in turn, up front."""
            turns = itertools.count()

            def deal(size: int, loads: dict[str, int], *_: Any) -> tuple[str, int] | None:
                return (sorted(loads)[next(turns) % len(loads)], size) if loads else None

            with mock.patch("rollout.client.routing.route", deal):
                return keep("static")

        with contextlib.closing(bridge):
            times = interleave({"keep": keep, "drain": drain, "static": static}, rounds)
    return {
        "samples": _WAVES * wave,
        "seconds": {name: spread(values) for name, values in times.items()},
        "gain_from_keep_mode": ratio(times["drain"], times["keep"]),
        "gain_from_routing": ratio(times["static"], times["keep"]),
    }
