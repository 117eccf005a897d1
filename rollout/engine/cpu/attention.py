"""Paged attention in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def cpu_attn_reshape_and_cache(
    k: Tensor, v: Tensor, ks: Tensor, vs: Tensor, places: Tensor, *_: object
) -> None:
    keep = places >= 0
    block, offset = places[keep] // ks.shape[2], places[keep] % ks.shape[2]
    ks[block, :, offset], vs[block, :, offset] = k[: len(keep)][keep], v[: len(keep)][keep]


def cpu_attention_with_kv_cache(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    starts: Tensor,
    lengths: Tensor,
    scale: float,
    causal: bool,
    alibi: object,
    window: int,
    table: Tensor,
    *_: object,
) -> None:
    edges = starts.tolist()
    for blocks, length, begin, end in zip(table, lengths.tolist(), edges, edges[1:], strict=False):
        if end > begin:
            at = torch.arange(length)
            where = blocks[at // keys.shape[2]], slice(None), at % keys.shape[2]
            q, k, v = (t.transpose(0, 1)[None] for t in (query[begin:end], keys[where], values[where]))
            seen = at <= at[begin - end :, None]
            result = scaled_dot_product_attention(q, k, v, seen, scale=scale, enable_gqa=True)
            out[begin:end] = result[0].transpose(0, 1)
