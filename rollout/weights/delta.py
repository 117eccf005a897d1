"""Deltas: the 16-bit words of a round that differ from the last committed push.

A change travels as three words: two for its position in the receiver's round, and one for its new value.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.weights.plan import TransferPlan

CHANGE_BYTES = 6
_COUNTED_WORDS = 1 << 23
"""CUDA counts a mask by way of a copy that has 8 bytes for each element."""


class Changes(NamedTuple):
    """One sender's delta for one round."""

    data: Tensor
    sizes: list[int]
    """The bytes for each receiver."""


def find_changes(
    new: Tensor, old: Tensor, most: int, route: TransferPlan, sender: int, number: int
) -> Changes | None:
    """How a sender's round differs from its old bytes, or None if more than `most` words do. It is in host memory."""
    new, old = new.view(torch.int16), old.view(torch.int16)
    changed = new != old
    if sum(part.count_nonzero() for part in changed.split(_COUNTED_WORDS)) > most:
        return None
    positions = changed.nonzero().flatten()
    values, segments = new[positions], route.senders[sender].rounds[number].sizes
    starts = list(itertools.accumulate((nbytes // 2 for nbytes in segments), initial=0))
    cuts = torch.searchsorted(positions, positions.new_tensor(starts)).tolist()
    for receiver, schedule in enumerate(route.receivers):
        shift = sum(schedule.rounds[number].sizes[:sender]) // 2 - starts[receiver]
        positions[cuts[receiver] : cuts[receiver + 1]].add_(shift)
    changes = torch.stack([positions.short(), (positions >> 16).short(), values], 1)
    sizes = [CHANGE_BYTES * (stop - start) for start, stop in itertools.pairwise(cuts)]
    return Changes(changes.reshape(-1).view(torch.uint8).cpu(), sizes)
