"""Writing to the KV cache, and attention for one new token of each request, compiled at their first use."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from .elements import KINDS, at, kernel, narrow, widen


def write(kv: Tensor, key: Tensor, value: Tensor, places: Tensor) -> None:
    """`attention.write`, for a contiguous cache of the dtype of `key` and `value`."""
    key, value, places = key.contiguous(), value.contiguous(), places.long().contiguous()
    addresses = map(Tensor.data_ptr, (kv, key, value, places))
    _write(*addresses, min(places.numel(), key.shape[0]), *kv.shape, KINDS[kv.dtype])


@kernel
def _write(
    kv_at: int,
    key_at: int,
    value_at: int,
    places_at: int,
    tokens: int,
    blocks: int,
    heads: int,
    block_size: int,
    pair_size: int,
    kind: Any,
) -> None:
    kv, key, value, size = at(kv_at, kind), at(key_at, kind), at(value_at, kind), pair_size // 2
    for token in range(tokens):
        block, offset = divmod(at(places_at, np.int64(0))[token], block_size)
        if block >= blocks:
            raise IndexError("a token's place is outside the KV cache")
        for head in range(heads if block >= 0 else 0):
            pair, first = (
                ((block * heads + head) * block_size + offset) * pair_size,
                (token * heads + head) * size,
            )
            for col in range(size):
                kv[pair + col], kv[pair + size + col] = key[first + col], value[first + col]


def attend(
    query: Tensor, kv: Tensor, tokens: Tensor, pairs: Tensor, mask: Tensor, scale: float, out: Tensor
) -> None:
    """Fill the rows `tokens` of `out`. The first three tensors have one dtype, and `kv` and `out` are contiguous.

    `tokens`, `pairs` and `mask` are those of an `attention.Group`.
    """
    query, (_, heads, size), (requests, _, _, context) = query.contiguous(), query.shape, mask.shape
    addresses = tuple(map(Tensor.data_ptr, (query, kv, tokens, pairs, mask, out)))
    _compiled(heads // kv.shape[1], size)(*addresses, requests, kv.shape[1], context, scale, KINDS[kv.dtype])


@cache
def _compiled(sharing: int, size: int) -> Any:
    """For `sharing` heads to a key. Loops as short as a head are quick only if their length is a constant."""

    @kernel
    def run(
        query_at: int,
        kv_at: int,
        tokens_at: int,
        pairs_at: int,
        mask_at: int,
        out_at: int,
        requests: int,
        kv_heads: int,
        context: int,
        scale: float,
        kind: Any,
    ) -> None:
        query, kv, out = at(query_at, kind), at(kv_at, kind), at(out_at, kind)
        tokens, pairs, mask = (
            at(tokens_at, np.int64(0)),
            at(pairs_at, np.int64(0)),
            at(mask_at, np.float32(0)),
        )
        q, total = np.empty(sharing * size, np.float32), np.empty(sharing * size, np.float32)
        scores, keys = np.empty((sharing, context), np.float32), np.empty(context, np.int64)
        for group in range(requests * kv_heads):
            request, seen = group // kv_heads, 0
            first = (tokens[request] * kv_heads + group % kv_heads) * sharing * size
            for place in range(context):
                keys[seen] = pairs[group * context + place] * 2 * size
                seen += mask[request * context + place] == 0
            for col in range(sharing * size):
                q[col], total[col] = widen(query[first + col]), 0
            for place in range(seen):
                key = keys[place]
                for head in range(sharing):
                    score = np.float32(0)
                    for col in range(size):
                        score += q[head * size + col] * widen(kv[key + col])
                    scores[head, place] = score * np.float32(scale)
            for head in range(sharing):
                _softmax(scores[head, :seen])
            for place in range(seen):
                value = keys[place] + size
                for head in range(sharing):
                    share = scores[head, place]
                    for col in range(size):
                        total[head * size + col] += share * widen(kv[value + col])
            for col in range(sharing * size):
                out[first + col] = narrow(total[col], kind)

    return run


@kernel
def _softmax(scores: Any) -> None:
    best, mass = np.float32(-np.inf), np.float32(0)
    for place in range(len(scores)):
        best = max(best, scores[place])
    for place in range(len(scores)):
        scores[place] = np.exp(scores[place] - best)
        mass += scores[place]
    for place in range(len(scores)):
        scores[place] /= mass
