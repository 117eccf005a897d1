"""Linear, norm and mixture-of-experts layers. They keep no packed copy, so a weight reload repacks nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

PIECE = 4096  # outputs computed at once, so that they are transposed while still in the CPU's cache
FEW_ROWS = 16
WIDE = 512  # narrower layers belong to toy models, which would spend more time on compiling than it saves
Projection = Callable[[Tensor, int], Tensor]
"""Of some tokens, through one expert."""

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, any_strides: bool = False) -> Tensor:
    """`x @ weight.T + bias`.

    For a decoding batch, BLAS spends much of its time rearranging the weight. With the operands swapped
    it reads the weight as it lies, about as fast as it reads a packed one. The result then comes out
    transposed, and with `any_strides` it stays so in memory, which is how the next such product wants it.
    """
    rows = x.shape[:-1].numel()
    if weight.numel() < 1 << 17 or not rows:
        return functional.linear(x, weight, bias)
    emulated = x.dtype == torch.bfloat16 and not _multiplies_bfloat16()
    alone = _suit_kernels(x, weight, bias)
    if alone and rows <= FEW_ROWS and (emulated or x.dtype == torch.float32):
        from . import few_rows

        return few_rows.product(x, weight, bias)
    if emulated:  # torch's fallback is eight times slower than float32
        wide = x.reshape(rows, -1).float()
        return _finished(
            torch.cat([linear(wide, piece.float()) for piece in weight.split(PIECE)], 1), x, bias
        )
    if not 8 <= rows <= 64 or x.dtype != torch.float32:
        return functional.linear(x, weight, bias)
    if alone:
        from . import tiles

        shape = tiles.SHAPES.get(torch.backends.cpu.get_cpu_capability())
        if shape and not len(weight) % shape[0]:
            return _finished(tiles.product(x.reshape(rows, -1), weight, *shape), x, bias)
    # NumPy transposes in half the time that torch takes.
    columns = torch.from_numpy(np.ascontiguousarray(x.reshape(rows, -1).numpy().T))
    if any_strides:
        out = torch.mm(weight, columns).t()
    else:
        out = x.new_empty(rows, len(weight))
        for start in range(0, len(weight), PIECE):
            piece = torch.mm(weight[start : start + PIECE], columns)
            out.numpy()[:, start : start + PIECE] = piece.numpy().T
    return _finished(out, x, bias)


def _suit_kernels(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """The compiled kernels use one thread, and check nothing of what they are given by address."""
    return (
        torch.get_num_threads() == 1
        and x.dtype == weight.dtype != torch.float16
        and x.shape[-1] == weight.shape[-1]
        and weight.is_contiguous()
        and (
            bias is None
            or (bias.dtype == x.dtype and bias.shape == weight.shape[:1] and bias.is_contiguous())
        )
    )


def rms_norm(stock: Callable[..., Any], layer: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    """For vLLM's `RMSNorm`, whose own method is `stock`."""
    plain = residual is None and layer.pass_weight and layer.variance_size_override is None
    if not (plain and layer.hidden_size >= WIDE and _suit_kernels(x, weight := layer.weight)):
        return stock(layer, x, residual)
    from . import norm

    return norm.rms_norm(x, weight, layer.variance_epsilon)


def _finished(product: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    out = product.view(*x.shape[:-1], -1)
    return (out if bias is None else out.add_(bias)).to(x.dtype)


@cache
def _multiplies_bfloat16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def layer_linear(layer: torch.nn.Module, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` for a vLLM layer. A gated MLP only slices and multiplies its first product, so any strides do."""
    return linear(x, weight, bias, any_strides=getattr(layer, "prefix", "").endswith(".gate_up_proj"))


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
