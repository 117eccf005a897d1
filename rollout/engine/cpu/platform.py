"""The platform class that vLLM loads when `detect` names it."""

from __future__ import annotations

import os
from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from . import RUNNER_VARIABLE, batch, layers, patches, sampling, startup, support
from .startup import START_METHOD

startup.begin()


class RolloutCpuPlatform(CpuPlatform):
    """vLLM's CPU platform, with Python versions of the compiled ops that the CUDA wheel lacks."""

    simple_compile_backend = "eager"  # naming Inductor would import it

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # for one that it knows, vLLM expects kernels that this wheel lacks

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return os.environ[RUNNER_VARIABLE] == "torch"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False  # nothing is compiled, and a direct call is quicker

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **_: Any) -> str:
        wanted = attn_selector_config
        support.refuse(
            {
                "multi-head latent attention (MLA)": wanted.use_mla,
                "sparse attention": wanted.use_sparse,
                "attention sinks": wanted.has_sink,
            }
        )
        return "rollout.engine.cpu.backend.TorchAttentionBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "rollout.engine.cpu.lora.TorchPunica"

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        support.refuse({f"quantisation ({quant})": quant != "fp8"})
        dtypes = staticmethod(lambda: [torch.bfloat16, torch.float16, torch.float32])
        patches.FP8_DTYPES.apply(dtypes)

    @classmethod
    def import_kernels(cls) -> None:
        functions: list[Any] = [*batch.OPS, sampling.gumbel_sample_cpu, sampling.apply_logit_bias_cpu]
        ops = {op.__name__: op for op in functions} | layers.OPS
        ops["init_cpu_memory_env"] = lambda _nodes: None  # it would bind memory to one NUMA node
        for name, op in ops.items():
            setattr(torch.ops._C, name, op)

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Register none. vLLM's are tuned for a compiler, and the interpreter does better with large blocks."""

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        patches.INSPECT_MODEL.apply(lambda inspect: inspect())

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        startup.end()
        support.check_config(vllm_config)
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "rollout.engine.cpu.worker.RolloutCpuWorker"

        # vLLM's CPU platform turns async scheduling off, adds a worker process and preloads libraries
        # into every later child process, all for the sake of its thread binding.
        asked = scheduler.async_scheduling, parallel.distributed_executor_backend
        preload, start_method = os.environ.get("LD_PRELOAD", ""), os.environ.get(START_METHOD, "spawn")
        super().check_and_update_config(vllm_config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = asked
        os.environ.update({"LD_PRELOAD": preload, START_METHOD: start_method})

        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
