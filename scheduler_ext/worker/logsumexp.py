"""A Triton kernel for the normaliser of each row's softmax. vLLM's own reads a row twice, and takes no temperature."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 8192, 16


def logsumexp(logits: Tensor, rows: Tensor, temperatures: Tensor) -> Tensor:
    """Of `logits[rows] / temperatures[:, None]`, in float32. It reads each logit once, and makes no temporary."""
    totals = torch.empty(len(rows), dtype=torch.float32, device=logits.device)
    sizes = logits.stride(0), logits.shape[1]
    _logsumexp[(len(rows),)](totals, rows, temperatures, logits, *sizes, BLOCK=BLOCK, num_warps=WARPS)
    return totals


@triton.jit
def _logsumexp(
    totals: tl.tensor,
    rows: tl.tensor,
    temperatures: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = logits + tl.load(rows + tl.program_id(0)) * stride
    temperature = tl.load(temperatures + tl.program_id(0))
    peak, total = (
        tl.full([], -3e38, tl.float32),
        tl.zeros([], tl.float32),
    )  # finite, since a block may be all -inf
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = tl.load(row + columns, columns < width, float("-inf")).to(tl.float32)
        higher = tl.maximum(peak, tl.max(scores))
        total = total * tl.exp((peak - higher) / temperature) + tl.sum(
            tl.exp((scores - higher) / temperature)
        )
        peak = higher
    tl.store(totals + tl.program_id(0), tl.div_rn(peak, temperature) + tl.log(total))
