"""Passes each step's testimony down a pipeline, since only the last stage answers the scheduler.

The first stage knows which ids the model was fed, and each stage knows its own version, positions, accepted counts and
experts. They travel behind the step's hidden states, in the same group, so no stage waits for its GPU.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group

from scheduler_ext.protocol import NO_VERSION


class Testimony(NamedTuple):
    """Of one step, on the device. A part that the model does not have is empty."""

    version: Tensor
    token_ids: Tensor
    positions: Tensor
    counts: Tensor
    experts: Tensor
    adapters: Tensor

    def after(self, earlier: Testimony) -> Testimony:
        """Where two stages disagree, the result is a value that the ledger never accepts."""
        return Testimony(
            self.version.where(self.version == earlier.version, NO_VERSION),
            earlier.token_ids,
            self.positions.where(self.positions == earlier.positions, -1),
            self.counts.where(self.counts == earlier.counts, -1),
            self.experts.maximum(earlier.experts),  # each has -1 for the other's layers
            self.adapters.where(self.adapters == earlier.adapters, NO_VERSION),
        )


class Relay:
    """It runs on the first tensor-parallel rank of each stage."""

    def __init__(self) -> None:
        self._stages, self._speaks = get_pp_group(), get_tp_group().is_first_rank
        self._sending: tuple[Any, Tensor] | None = None

    def pass_on(self, own: Testimony) -> Testimony:
        """Returns that of all stages up to this one."""
        stages = self._stages
        if self._speaks and not stages.is_first_rank:
            sizes = [part.numel() for part in own]
            flat = own.version.new_empty(sum(sizes), dtype=torch.int32)
            torch.distributed.recv(flat, stages.prev_rank, stages.device_group)
            parts = zip(flat.split(sizes), own, strict=True)
            own = own.after(Testimony(*(part.view(like.shape).to(like.dtype) for part, like in parts)))
        if self._speaks and not stages.is_last_rank:
            if self._sending is not None:
                self._sending[0].wait()
            flat = torch.cat([part.flatten().int() for part in own])
            self._sending = torch.distributed.isend(flat, stages.next_rank, stages.device_group), flat
        return own
