"""Linear and mixture-of-experts layers. They keep no packed copy, so a weight reload repacks nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

_PIECE = 4096
"""Outputs that are computed at once, so that they stay in the CPU's cache."""
Projection = Callable[[Tensor, int], Tensor]
"""Of some tokens, through one expert."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    rows = x.shape[:-1].numel()
    if weight.numel() < 1 << 17 or not rows:
        return functional.linear(x, weight, bias)
    if x.dtype == torch.bfloat16 and not _multiplies_bfloat16():
        wide = x.reshape(rows, -1).float()  # torch's fallback is eight times slower than float32
        return _finished(torch.cat([linear(wide, part.float()) for part in weight.split(_PIECE)], 1), x, bias)
    if x.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # oneDNN, as torch's compiler uses it. On AMD processors torch's BLAS takes twice as long.
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
    return functional.linear(x, weight, bias)


def _finished(product: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    out = product.contiguous().view(*x.shape[:-1], -1)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


@cache
def _multiplies_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def prepack_moe_weight(weight: Tensor, out: Tensor, _isa: str) -> None:
    out.copy_(weight)


def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    shares: Tensor,
    experts: Tensor,
    already_weighted: bool,
    activation: str,
    _isa: str,
) -> None:
    def through(weights: Tensor, biases: Tensor | None) -> Projection:
        return lambda x, expert: linear(x, weights[expert], None if biases is None else biases[expert])

    projections = through(gate_up, gate_up_bias), through(down, down_bias)
    mix_experts(out, x, *projections, None if already_weighted else shares, experts, activation)


def mix_experts(
    out: Tensor,
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    shares: Tensor | None,
    experts: Tensor,
    activation: str,
) -> None:
    """For each token, the sum of its `experts`' outputs, weighted by `shares`."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts.unique().tolist():
        if expert < 0:  # padding
            continue
        tokens, choice = torch.nonzero(experts == expert, as_tuple=True)
        gate, up = gate_up(x[tokens], expert).chunk(2, dim=-1)
        y = down(ACTIVATIONS[activation](gate) * up, expert).float()
        total.index_add_(0, tokens, y if shares is None else y * shares[tokens, choice, None])
    out.copy_(total)


def own_experts(experts: Tensor, expert_map: Tensor | None) -> Tensor:
    """Under expert parallelism a rank has its own numbers for its experts, and -1 for the others'."""
    return experts if expert_map is None else expert_map[experts.long()].where(experts >= 0, -1)


def _activation(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda out, x: out.copy_(function(x))


OPS = {
    "prepack_moe_weight": prepack_moe_weight,
    "cpu_fused_moe": cpu_fused_moe,
    "gelu_new": _activation(ACTIVATIONS["gelu_tanh"]),
    "gelu_fast": _activation(ACTIVATIONS["gelu_tanh"]),
    "gelu_quick": _activation(lambda x: x * torch.sigmoid(1.702 * x)),
}
