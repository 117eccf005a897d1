"""Kernels for FP8 in blocks, which dequantise at each call. They are for checking, and save no time.

In a 16-bit dtype they also round each activation to FP8, as an H100's do. In float32, which no GPU pairs with FP8, they
do not, so that the engine can be held to 1e-4.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.fp8.block_base import (
    Fp8BlockLinearKernel,
)
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8
from vllm.platforms import PlatformEnum

from rollout.models.fp8 import Fp8

from . import layers, patches


def product(x: Tensor, values: Tensor, scales: Tensor, block: Any) -> Tensor:
    rounded, by_token = x, Fp8((1, block[1]))
    if x.dtype != torch.float32:
        rounded = by_token.dequantise(*by_token.quantise(x))
    return torch.nn.functional.linear(rounded, Fp8(tuple(block)).dequantise(values, scales)).to(x.dtype)


class Linear(Fp8BlockLinearKernel):
    """The CPU's kernel for an FP8 linear layer.

    vLLM picks it, since its own for CPUs need another build.
    """

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return product(A, B, Bs, self.weight_group_shape)


class Experts(CPUExpertsFp8):
    """The CPU's kernel for FP8 experts.

    It keeps the weights as they are loaded.
    """

    prepare_fp8_weights = None

    @staticmethod
    def _supports_current_device() -> bool:
        return True

    def apply(self, *, output: Tensor, hidden_states: Tensor, w1: Tensor, w2: Tensor, **given: Any) -> None:
        block = self.quant_config.block_shape or self.quant_config._w1.shape
        layers.mix_experts(
            output,
            hidden_states,
            lambda x, expert: product(x, w1[expert], self.w1_scale[expert], block),
            lambda x, expert: product(x, w2[expert], self.w2_scale[expert], block),
            None if given["apply_router_weight_on_input"] else given["topk_weights"],
            layers.own_experts(given["topk_ids"], given["expert_map"]),
            given["activation"].value,
        )


register_linear_kernel(Linear, PlatformEnum.CPU, "fp8_block")


def install() -> None:
    patches.FP8_EXPERTS.apply(Experts)
