"""Measures how much of a LoRA update is lost when the merged weights are rounded to the engine's dtype.

The engine's update is `cast(base + update) - cast(base)`. The loss is the norm of its difference from `update`,
over the norm of `update`, with all merged tensors taken as one vector.
"""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from rollout.models.layout import FLOATS, Layout
from rollout.sources.names import Names
from rollout.sources.weight import Weight
from rollout.types import SyncReport

log = logging.getLogger("rollout.bridge")  # users configure the `rollout` logger alone

WARN_ABOVE = 0.5
# Temporaries stay within a CPU's cache. On a GPU they are larger, so that kernel launches do not dominate.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 17, 1 << 24


class RoundingMeter:
    """Builds the weights of a pass, and sums on their devices what rounding will do to the merged ones."""

    def __init__(self, layout: Layout, names: Names) -> None:
        self._names, self._ties = names, layout.ties
        self._dtypes = {spec.name: spec.dtype for spec in layout.tensors if spec.dtype in FLOATS}
        # For a weight that is yet to be split or transformed, and so has no name in the layout.
        self._usual = max(counts := Counter(self._dtypes.values()), key=counts.__getitem__, default="float32")
        self._squares: dict[torch.device, Tensor] = {}
        """The squared norms of what is lost and of the update."""

    def reset(self) -> None:
        """Begin a pass."""
        self._squares = {}

    def build(self, weight: Weight, pieces: Sequence[Tensor]) -> Tensor:
        """`weight.build(pieces)`, measured. It does not wait for the device."""
        total = weight.build(pieces)
        if weight.updates and not any(update.replaces for update in weight.updates):
            name = self._names.find(weight.name) or ""
            if name not in self._ties:  # a tied head would count its embedding's update twice
                squares = _squared_norms(
                    pieces[0], total, getattr(torch, self._dtypes.get(name, self._usual))
                )
                self._squares[total.device] = self._squares.get(total.device, 0) + squares
        return total

    def loss(self) -> float | None:
        """The loss in the latest pass, or None if it merged nothing. It reads once from each device."""
        if not self._squares:
            return None
        lost, update = map(sum, zip(*(squares.tolist() for squares in self._squares.values()), strict=True))
        return math.sqrt(lost / update) if update else 0.0


def _squared_norms(base: Tensor, total: Tensor, dtype: torch.dtype) -> Tensor:
    elements = _HOST_ELEMENTS if total.is_cpu else _DEVICE_ELEMENTS
    rows, squares = max(1, elements // math.prod(total.shape[1:])), list[Tensor]()
    for before, after in zip(base.split(rows), total.split(rows), strict=True):
        before, after = before.flatten(), after.flatten()
        lost = _rounding_error(after, dtype)
        if base.dtype != dtype:  # the base's own rounding is no part of the update
            lost -= _rounding_error(before, dtype)
        update = before.to(torch.float32, copy=True).sub_(after)
        squares += lost.dot(lost), update.dot(update)
    return torch.stack(squares).view(-1, 2).sum(0, dtype=torch.float64)


def _rounding_error(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).to(torch.float32, copy=True).sub_(values)


class MergeLossReporter:
    """Puts the loss in a bridge's reports, and warns the first time that it is above `WARN_ABOVE`."""

    def __init__(self, meters: Iterable[RoundingMeter]) -> None:
        self._meters, self._warned = list(meters), False

    def add_to(self, report: SyncReport) -> SyncReport:
        """If both the policy and the draft have adapters, the larger loss counts."""
        loss = max((loss for meter in self._meters if (loss := meter.loss()) is not None), default=None)
        if loss is not None and loss > WARN_ABOVE and not self._warned:
            self._warned = True
            log.warning(
                "sync to version %d: merge_loss is %.2f, so rounding to the engine's dtype removed much of the "
                "LoRA update, and samples come from other weights than the trainer's. This is usual while an "
                "adapter is near zero. If it lasts, serve in float16 or float32. Later syncs do not warn again",
                *(report.version, loss),
            )
        return replace(report, merge_loss=loss)
