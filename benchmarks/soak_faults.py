"""The faults that the soak benchmark makes in a running engine: the drills, and samplers that are subtly wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ray
import torch

from benchmarks.common import until
from benchmarks.recipe import RecipeEngine
from rollout import RolloutClient, Sampling, Trajectory
from rollout.alignment import AuditReport
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from rollout.engine.worker.drills import LOAD_FAULTS
from scheduler_ext import core_calls

DRILLS = (*LOAD_FAULTS, "early-stamp", "first-token-drop", "accepted-count-race")
"""The others are repaired before they reach a token, and need speculation or a deeper queue."""
SAMPLERS: dict[str, dict[str, Any]] = {
    "temperature 10% off": {},
    "ignores top-p 0.95": {"top_p": 0.95},
    "takes the argmax 1 time in 10": {},
}


def _break_sampler(worker: Any, fault: str | None) -> None:
    sampler = worker.model_runner.sampler
    sampler.sample = sound = vars(sampler).setdefault("sound_sample", sampler.sample)

    def sample(logits: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        raw = logits.to(torch.float32, copy=True)
        tokens, scores = sound(raw / 1.1 if fault == "temperature 10% off" else logits, *args, **kwargs)
        luck = torch.rand(len(tokens), device=tokens.device)
        if fault == "takes the argmax 1 time in 10":
            tokens = torch.where(luck < 0.1, scores.argmax(-1), tokens)
        elif (
            fault == "ignores top-p 0.95"
        ):  # the cut tokens get their share back, and the others keep their logprobs
            cut = raw.softmax(-1) * scores.isinf()
            tokens = torch.where(luck < cut.sum(-1), (cut + 1e-30).multinomial(1)[:, 0], tokens)
            scores = scores.float().scatter(1, tokens[:, None], raw.gather(1, tokens[:, None]))
        return tokens, scores

    if fault is not None:
        sampler.sample = sample


class SoakEngine(RecipeEngine):
    async def break_sampler(self, fault: str | None) -> None:
        await self.core.llm.collective_rpc(_break_sampler, args=(fault,))


def on_engines(client: RolloutClient, *call: Any) -> list[Any]:
    return ray.get(service_info(client).controller.on_engines(*call))


def drill(
    client: RolloutClient,
    fault: str,
    prompts: list[Any],
    sync: Callable[[], None],
    check: Callable[[list[Trajectory]], AuditReport],
) -> dict[str, Any]:
    """Make one fault in mid-generation, around a sync. A spoiled load must reach no token, and the rest must fail."""
    totals, spoils_load = service_info(client).controller.totals, fault in LOAD_FAULTS
    arm = (EngineActor.drill_load,) if spoils_load else (EngineActor.drill, core_calls.rollout_arm)
    before, job = totals(), client.submit(prompts, Sampling(max_tokens=100, ignore_eos=True))
    until(lambda: job.num_tokens >= 2 * len(job))
    on_engines(client, *arm, fault)
    sync()
    samples = job.result()
    fired = on_engines(client, *arm, None)
    growth, report = totals() - before, check(samples)
    errors = {position for position, sample in enumerate(samples) if sample.error}
    if spoils_load:
        found = 0 < sum(fired) == growth["read_back_failures"] and report.ok and not errors
        return {
            "engines_struck": sum(fired),
            "failed_read_back": growth["read_back_failures"],
            "found": found,
        }
    found = (
        growth["faults_fired"] > 0 and bool(errors) and errors == report.failed("ledger") == report.failed()
    )
    return {"samples_failed": len(errors), "found": found}
