"""Tokens/s through the whole service, beside bare vLLM and, on a CPU, `transformers.generate`."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from typing import Any

import ray

from benchmarks.common import interleave, random_prompts, ratio, spread
from rollout import RolloutService, Sampling, ServiceConfig
from rollout.client.client import service_info
from rollout.common.reaper import reap_on_exit
from rollout.engine.args import engine_env, vllm_args
from rollout.models import checkpoint
from rollout.protocol.messages import Launch

_PROMPT_TOKENS = 16


class Bare:
    """`AsyncLLM` with the service's settings and vLLM's own scheduler, driven from its own process.

    It is as lean as vLLM allows: one output for each request, flat logprobs and no detokenising.
    """

    async def start(self, launch: Launch) -> None:
        reap_on_exit("", descendants=True)
        os.environ.update(engine_env(launch))
        import torch
        from vllm import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        if launch.device == "cpu":
            torch.set_num_threads(launch.threads)
        self.folder, self.model = str(checkpoint.locate_policy(launch.config)), None
        args = AsyncEngineArgs(**vllm_args(launch) | {"scheduler_cls": None, "model": self.folder})
        self.llm = AsyncLLM.from_engine_args(args, usage_context=UsageContext.LLM_CLASS)

    async def vllm(self, prompts: list[list[int]], length: int) -> float:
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

        began = time.perf_counter()
        return sum(await asyncio.gather(*(one(*pair) for pair in enumerate(prompts)))) / (
            time.perf_counter() - began
        )

    async def transformers(self, prompts: list[list[int]], length: int) -> float:
        import torch
        from transformers import AutoModelForCausalLM

        self.model = self.model or AutoModelForCausalLM.from_pretrained(
            self.folder, dtype=self.llm.model_config.dtype
        )
        ids, began = torch.tensor(prompts), time.perf_counter()
        neutral = {
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "eos_token_id": None,
            "pad_token_id": 0,
        }
        out = self.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=length, **neutral)
        return (out.numel() - ids.numel()) / (time.perf_counter() - began)


def run(
    config: ServiceConfig, rounds: int, batch: int, length: int, target: float, plugin: bool
) -> dict[str, Any]:
    """One engine each, taking turns. With `plugin`, a CPU engine is also held against transformers."""
    config = config.replace(engines=1, trainer_gpus=0)
    if "gpu_memory_utilization" in config.engine_args or config.device == "cuda":
        config = config.replace(engine_args={"gpu_memory_utilization": 0.4})  # they may share one GPU
    with RolloutService.start(config) as service:
        client = service.client()
        launch = service_info(client).launch
        options: dict[str, Any] = {"num_cpus": 0}
        if launch.device == "cuda" and ray.available_resources().get("GPU", 0) >= config.ranks:
            options["num_gpus"] = config.ranks
        elif launch.device == "cuda":
            options["runtime_env"] = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        bare = ray.remote(Bare).options(**options).remote()
        ray.get(bare.start.remote(launch))

        def ours(count: int = batch) -> float:
            prompts, began = random_prompts(count, _PROMPT_TOKENS), time.perf_counter()
            samples = client.generate(prompts, Sampling(max_tokens=length, ignore_eos=True))
            return sum(len(sample.token_ids) for sample in samples) / (time.perf_counter() - began)

        def theirs(method: Any) -> Any:
            return lambda: ray.get(method.remote(random_prompts(batch, _PROMPT_TOKENS), length))

        rivals = {"service": ours, "bare": theirs(bare.vllm)}
        if plugin and launch.device == "cpu":
            rivals["transformers"] = theirs(bare.transformers)
        rates = interleave(rivals, rounds)
        ray.kill(bare)
    result = {"batch": batch, "tokens_each": length, "threads": launch.threads}
    result |= {"tokens_per_s": {name: spread(values) for name, values in rates.items()}}
    result["service_over_bare"] = ratio(rates["service"], rates["bare"], at_least=target)
    if "transformers" in rates:
        result["plugin_over_transformers"] = ratio(rates["bare"], rates["transformers"], at_least=1.2)
    return result
