"""A vLLM platform plugin that runs the stock CUDA wheel with no GPU.

It has two runners. `torch` is vLLM's CPU model runner, with its compiled ops written in PyTorch.
`triton` is vLLM's GPU model runner under Triton's interpreter: far slower, but it can speculate.

This module loads neither vLLM nor torch, because vLLM calls `detect` in every process, on GPUs too.
"""

from __future__ import annotations

import os
from typing import Any, Literal, get_args

from rollout.errors import ConfigError

__all__ = ["Runner", "detect", "engine_args", "engine_env"]

Runner = Literal["torch", "triton"]
RUNNER_VARIABLE = "ROLLOUT_CPU_RUNNER"


def detect() -> str | None:
    """vLLM's plugin entry point. It names our platform only on request, because a plugin overrides CUDA."""
    if os.environ.get(RUNNER_VARIABLE) in get_args(Runner):
        return "rollout.engine.cpu.platform.RolloutCpuPlatform"
    return None


def engine_env(runner: Runner) -> dict[str, str]:
    """The variables to set in an engine's process before it imports vLLM."""
    _check(runner)
    return {
        RUNNER_VARIABLE: runner,
        # Both hide every GPU. Only with the empty string does vLLM keep Triton when it has no driver.
        "CUDA_VISIBLE_DEVICES": "" if runner == "triton" else "-1",
        # vLLM's samplers would otherwise call a C++ compiler at the first token.
        "TORCHDYNAMO_DISABLE": "1",
        "TRITON_INTERPRET": "1" if runner == "triton" else "0",
        # vLLM would pin every engine to the same cores, and override OMP_NUM_THREADS.
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }


def engine_args(runner: Runner) -> dict[str, Any]:
    """Default keywords for vLLM's `EngineArgs`."""
    _check(runner)
    return {
        "enforce_eager": True,
        "block_size": 32,
        "kv_cache_memory_bytes": 1 << 30 if runner == "torch" else 1 << 26,
        "max_num_seqs": 256 if runner == "torch" else 16,
        "max_num_batched_tokens": 2048 if runner == "torch" else 512,
    }


def _check(runner: str) -> None:
    if runner not in get_args(Runner):
        raise ConfigError(f"unknown CPU runner {runner!r}: use 'torch' or 'triton'")
