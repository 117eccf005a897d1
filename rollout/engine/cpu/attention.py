"""Causal attention over a paged KV cache, batched.

A cache is `[blocks, kv_heads, block_size, 2 * head_size]`, each key followed by its value. A step is
planned once for all layers: requests of similar shape form a group, which costs one gather and one
batch of products in each layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# A group gathers about this many numbers, so that they are still in the CPU's cache when they are read.
GROUP_NUMBERS = 1 << 19


@dataclass(frozen=True)
class AttentionGroup:
    """Requests with the same number of new tokens, padded to the longest context among them. All are contiguous."""

    tokens: Tensor  # [requests * new tokens]: their places in the step
    pairs: Tensor  # [requests * kv_heads * context]: places in the cache's first three dimensions, flattened
    mask: Tensor  # [requests, 1, new tokens, context]: 0 where a token may look, else -inf


def write(cache: Tensor, key: Tensor, value: Tensor, places: Tensor) -> None:
    """Store each token's key and value. A negative place marks padding."""
    where = places.numpy()
    pairs = torch.cat((key, value), dim=-1)[: len(where)]
    if where.min(initial=0) < 0:
        pairs, where = pairs[places >= 0], where[where >= 0]
    block, offset = np.divmod(where, cache.shape[2])
    _bits(cache)[block, :, offset] = _bits(pairs)


def _bits(tensor: Tensor) -> np.ndarray:
    """A NumPy view, for its quick indexing. NumPy has no bfloat16, but a copy needs only the bits."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def plan(
    cache: Tensor, starts: Tensor, lengths: Tensor, table: Tensor, window: int | None
) -> list[AttentionGroup]:
    """Group a step whose row `i` has tokens `starts[i]:starts[i + 1]`, the last of `lengths[i]`."""
    _, heads, block_size, pair_size = cache.shape
    edges, blocks = starts.numpy(), table.numpy()
    counts = edges[1:] - edges[:-1]
    ends = lengths.numpy()[: len(counts)]
    held = np.minimum(ends, blocks.shape[1] * block_size)
    firsts = np.maximum(ends - counts + 1 - window, 0) if window else np.zeros_like(ends)
    spans = held - firsts
    groups = []
    for rows in _similar(counts, spans, max(1, GROUP_NUMBERS // (heads * pair_size))):
        new = np.arange(counts[rows[0]])
        context = firsts[rows, None] + np.arange(spans[rows[0]])
        behind = (ends[rows, None] - len(new) + new)[:, None, :, None] - context[:, None, None]
        hidden = behind < 0 if window is None else (behind < 0) | (behind >= window)
        mask = np.where(hidden, np.float32(-np.inf), np.float32(0))
        # Padding repeats the request's own last pair. A mask would not hide another request's leftover NaN.
        block, offset = np.divmod(np.minimum(context, held[rows, None] - 1), block_size)
        first_head = blocks[rows[:, None], block].astype(np.int64) * (heads * block_size) + offset
        pairs = first_head[:, None] + np.arange(heads)[:, None] * block_size
        tokens = edges[rows, None] + new
        arrays = tokens.astype(np.int64).ravel(), pairs.astype(np.int64).ravel(), np.ascontiguousarray(mask)
        groups.append(AttentionGroup(*map(torch.from_numpy, arrays)))
    return groups


def _similar(counts: np.ndarray, spans: np.ndarray, budget: int) -> Iterator[np.ndarray]:
    """Runs of rows with one token count, longest first, of at most `budget` positions once padded."""
    order = np.lexsort((-spans, counts))
    order = order[(counts[order] > 0) & (spans[order] > 0)]
    while len(order):
        rows = order[: max(1, budget // spans[order[0]])]
        rows = rows[counts[rows] == counts[rows[0]]]
        yield rows
        order = order[len(rows) :]


def attend(query: Tensor, cache: Tensor, groups: list[AttentionGroup], scale: float, out: Tensor) -> None:
    """Fill `out`, which like `query` is `[tokens, heads, head_size]`."""
    for group in groups:
        requests, _, count, context = group.mask.shape
        q = query.index_select(0, group.tokens).view(requests, count, *query.shape[1:])
        kv = (
            cache.view(-1, cache.shape[3])
            .index_select(0, group.pairs)
            .view(requests, cache.shape[1], context, -1)
        )
        out.index_copy_(0, group.tokens, _attend(q, kv, group.mask, scale).reshape(-1, *out.shape[1:]))


def _attend(q: Tensor, kv: Tensor, mask: Tensor, scale: float) -> Tensor:
    k, v = kv.chunk(2, dim=-1)
    requests, count, _, head_size = q.shape
    if count > 1:
        q = q.transpose(1, 2)
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True).transpose(1, 2)
    # The heads that share a key act as that key's rows of queries, so it is read once.
    q = q.view(requests, kv.shape[1], -1, head_size)
    if q.dtype == torch.float32:  # quicker than the fused call, which narrower dtypes need for precise sums
        return torch.add(mask, q @ k.mT, alpha=scale).softmax(-1) @ v
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)
