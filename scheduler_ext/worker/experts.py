"""Runs in each worker of a mixture of experts, and reads which experts a step's tokens were sent to.

It uses vLLM's hooks in the routers, and not vLLM's own delivery. That sends no new rows after a recompute, and needs
prefix caching and a single pipeline stage.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    RoutedExpertsCapturer,
    bind_routed_experts_capturer,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

logger = init_logger("vllm.rollout")


def whole_context_group(kv_cache_config: Any) -> int | None:
    """The KV cache group that has a slot for every position of a context."""
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        if group.manager_config.manager_cls is FullAttentionManager and group.uses_slot_mapping:
            return number
    return None


class RouterReader:
    """Reads which experts a step's tokens were sent to.

    Make it before the model is compiled or captured in CUDA graphs, so that they write to its buffer too.
    """

    def __init__(self, vllm_config: Any, model: torch.nn.Module) -> None:
        self._capturer = RoutedExpertsCapturer(
            vllm_config.scheduler_config.max_num_batched_tokens, vllm_config
        )
        self._buffer = self._capturer.device_buffer
        bind_routed_experts_capturer(model, self._capturer)
        self._buffer.fill_(-1)

    @classmethod
    def bind(cls, vllm_config: Any, model: torch.nn.Module) -> RouterReader | None:
        """None for a dense model, and for one whose kernels hide their routing."""
        if not vllm_config.model_config.is_moe:
            return None
        try:
            if vllm_config.parallel_config.decode_context_parallel_size > 1:
                raise ValueError("Context parallelism splits a context's slots.")
            return cls(vllm_config, model)
        except ValueError as error:
            logger.warning("Trajectories will have no routed_experts. %s", error)
            return None

    def take(self, tokens: int) -> Tensor:
        """[tokens, layers, k], on the device, with each token's experts in order. A dense layer has -1."""
        return self._buffer[:tokens].sort().values.short()
