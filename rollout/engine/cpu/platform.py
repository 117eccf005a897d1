"""The platform class that vLLM loads when `detect` names it."""

from __future__ import annotations

import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import RUNNER_VARIABLE, attention, batch, sampling


class RolloutCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return os.environ[RUNNER_VARIABLE] == "torch"

    @classmethod
    def import_kernels(cls) -> None:
        ops: list[Any] = [*batch.OPS, sampling.gumbel_sample_cpu]
        for op in [*ops, attention.cpu_attn_reshape_and_cache, attention.cpu_attention_with_kv_cache]:
            setattr(torch.ops._C, op.__name__, op)
        for name in ("init_cpu_memory_env", "get_scheduler_metadata"):
            setattr(torch.ops._C, name, lambda *_: None)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        asked = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = asked
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
