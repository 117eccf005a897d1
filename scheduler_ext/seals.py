"""A seal is a hash of one token, its position and the version that the worker sampled it with.

Seals add up. Each delivery to the client carries the sum so far, so the tokens that a client holds can be checked
even if their engine never gets to write a receipt.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from scheduler_ext.protocol import pack_tokens

_DROPPED_BITS = 24
"""What is left has 40 bits, so the sum over a request fits in an int64."""
_KEYS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64).view(np.int64)


def seal_tokens(positions: ArrayLike, token_ids: ArrayLike, versions: ArrayLike) -> NDArray[np.int64]:
    """Positions count from the start of the prompt."""
    mixed = (np.asarray(positions, np.int64) * _KEYS[0] + token_ids) * _KEYS[1] + versions
    mixed = (mixed ^ (mixed >> 29)) * _KEYS[2]
    return (mixed.view(np.uint64) >> _DROPPED_BITS).view(np.int64)


def seal_prompt(prompt_ids: Sequence[int]) -> int:
    """It is added to the seal of a request's first token."""
    return xxhash.xxh3_64_intdigest(pack_tokens(prompt_ids)) >> _DROPPED_BITS


def seal_output(prompt_ids: Sequence[int], token_ids: Sequence[int], versions: Sequence[int]) -> int:
    """The sum of the seals of a request's tokens."""
    if not len(token_ids):
        return 0
    positions = np.arange(len(prompt_ids), len(prompt_ids) + len(token_ids))
    return seal_prompt(prompt_ids) + int(seal_tokens(positions, token_ids, versions).sum())
