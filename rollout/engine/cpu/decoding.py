"""Attention for one new token of each request, compiled at its first use. It reads the cache where it lies."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from .few_rows import widen


@numba.njit(nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
def attend(query: Any, cache: Any, pairs: Any, mask: Any, scale: float, out: Any) -> None:
    """`query` and `out` are float32 `[requests, kv_heads, heads that share a key, head_size]`.

    `pairs[request, kv_head]` are rows of `cache`, and `mask[request]` is 0 for those that count.
    """
    requests, kv_heads, sharing, size = query.shape
    scores = np.empty((sharing, pairs.shape[2]), np.float32)
    for request in range(requests):
        seen = np.flatnonzero(mask[request] == 0)
        for kv_head in range(kv_heads):
            q, total, rows = query[request, kv_head], out[request, kv_head], pairs[request, kv_head]
            for place in seen:
                key = cache[rows[place]]
                for head in range(sharing):
                    score = np.float32(0)
                    for col in range(size):
                        score += q[head, col] * widen(key[col])
                    scores[head, place] = score * np.float32(scale)
            for head in range(sharing):
                _softmax(scores[head], seen)
            total[:] = 0
            for place in seen:
                value = cache[rows[place], size:]
                for head in range(sharing):
                    share = scores[head, place]
                    for col in range(size):
                        total[head, col] += share * widen(value[col])


@numba.njit(nogil=True, error_model="numpy", inline="always")
def _softmax(scores: Any, seen: Any) -> None:
    best, mass = np.float32(-np.inf), np.float32(0)
    for place in seen:
        best = max(best, scores[place])
    for place in seen:
        scores[place] = np.exp(scores[place] - best)
        mass += scores[place]
    for place in seen:
        scores[place] /= mass
