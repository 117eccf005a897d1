"""Tokens/s through the whole service, beside bare vLLM and, on a CPU, `transformers.generate`."""

from __future__ import annotations

import asyncio
import functools
import os
import uuid
from collections.abc import Callable
from typing import Any

import ray

from benchmarks.common import random_prompts, ratio, spread
from benchmarks.slices import Rival, race
from rollout import RolloutService, Sampling, ServiceConfig
from rollout.client.client import service_info
from rollout.common.processes import reap_on_exit
from rollout.controller.placement.groups import SEES_EVERY_GPU
from rollout.engine.args import engine_env, vllm_args
from rollout.models import checkpoint
from rollout.protocol.messages import Launch

_PROMPT_TOKENS = 16


class Bare:
    """`AsyncLLM` with the service's settings and vLLM's own scheduler, driven from its own process.

    It is as lean as vLLM allows: one output for each request, flat logprobs and no detokenising.
    """

    async def start(self, launch: Launch, dtype: str) -> int:
        reap_on_exit("", descendants=True)
        os.environ.update(engine_env(launch))
        import torch
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        if launch.device == "cpu":
            torch.set_num_threads(launch.threads)
        folder = str(checkpoint.locate_policy(launch.config))
        args = AsyncEngineArgs(**vllm_args(launch) | {"scheduler_cls": None, "model": folder, "dtype": dtype})
        self.llm = AsyncLLM.from_engine_args(args, usage_context=UsageContext.LLM_CLASS)
        return os.getpid()

    async def generate(self, prompts: list[list[int]], length: int) -> int:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        async def one(seed: int, prompt: list[int]) -> int:
            lean = {"flat_logprobs": True, "detokenize": False, "output_kind": RequestOutputKind.FINAL_ONLY}
            params = SamplingParams(max_tokens=length, ignore_eos=True, logprobs=0, seed=seed, **lean)
            request = {"type": "token", "prompt_token_ids": prompt}
            return sum(
                [
                    len(out.outputs[0].token_ids)
                    async for out in self.llm.generate(request, params, uuid.uuid4().hex)
                ]
            )

        return sum(await asyncio.gather(*(one(*pair) for pair in enumerate(prompts))))


class Transformers:
    """`generate`, with neutral sampling and the engine's dtype and threads."""

    def start(self, launch: Launch, dtype: str) -> int:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(launch.threads)
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            checkpoint.locate_policy(launch.config), dtype=dtype
        )
        return os.getpid()

    def generate(self, prompts: list[list[int]], length: int) -> int:
        import torch

        ids = torch.tensor(prompts)
        neutral = {
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        out = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **neutral)
        return out.numel() - ids.numel()


def _rates(
    config: ServiceConfig, rounds: int, batch: int, length: int, plugin: bool
) -> dict[str, list[float]]:
    """One engine each, newly started. On a CPU they run in alternating slices, and on a GPU batch by batch."""
    config = config.replace(engines=1, trainer_gpus=0, colocate=False)
    if "gpu_memory_utilization" in config.engine_args or config.device == "cuda":
        config = config.replace(engine_args={"gpu_memory_utilization": 0.4})  # they may share one GPU
    with RolloutService.start(config) as service:
        client = service.client()
        launch = service_info(client).launch
        options: dict[str, Any] = {"num_cpus": 0}
        if launch.device == "cuda" and ray.available_resources().get("GPU", 0) >= config.ranks:
            options["num_gpus"] = config.ranks
        elif launch.device == "cuda":
            options["runtime_env"] = SEES_EVERY_GPU
        kinds: dict[str, type] = {"bare": Bare}
        if plugin and launch.device == "cpu":
            kinds["transformers"] = Transformers
        actors = {name: ray.remote(kind).options(**options).remote() for name, kind in kinds.items()}
        dtype = service_info(client).model.dtype
        pids = ray.get([actor.start.remote(launch, dtype) for actor in actors.values()])

        def ours() -> int:
            samples = client.generate(
                random_prompts(batch, _PROMPT_TOKENS), Sampling(max_tokens=length, ignore_eos=True)
            )
            return sum(len(sample.token_ids) for sample in samples)

        def theirs(actor: Any) -> int:
            return ray.get(actor.generate.remote(random_prompts(batch, _PROMPT_TOKENS), length))

        works: dict[str, Callable[[], int]] = {
            name: functools.partial(theirs, each) for name, each in actors.items()
        }
        works["service"] = ours
        sides = zip(works.items(), [*pids, client.status().engines[0].pid], strict=True)
        rates = race({name: Rival(work, [pid]) for (name, work), pid in sides}, rounds, launch.device)
        for actor in actors.values():
            ray.kill(actor)
    return rates


def run(
    config: ServiceConfig, rounds: int, batch: int, length: int, target: float, plugin: bool, starts: int = 1
) -> dict[str, Any]:
    """With `plugin`, a CPU engine is also held against transformers.

    A process can be a few percent quicker than its twin for all its life, so the rounds may span several `starts`.
    """
    runs = [_rates(config, -(-rounds // starts), batch, length, plugin) for _ in range(starts)]
    rates = {name: [rate for each in runs for rate in each[name]] for name in runs[0]}
    result = {"batch": batch, "tokens_each": length, "starts": starts}
    result |= {"tokens_per_s": {name: spread(values) for name, values in rates.items()}}
    result["service_over_bare"] = ratio(rates["service"], rates["bare"], at_least=target)
    if "transformers" in rates:
        result["plugin_over_transformers"] = ratio(rates["bare"], rates["transformers"], at_least=1)
    return result
