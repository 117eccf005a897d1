"""One tensor of the model, as the pieces from which it is computed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Named = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Update:
    """An adapter's share of a weight. `add(total, *factors)` adds it to the fp32 total, in place."""

    factors: tuple[Tensor, ...]
    add: Callable[..., object]
    replaces: bool = False
    """It overwrites part of the total, as trainable tokens do, and is no difference from the base."""


@dataclass(frozen=True)
class Weight:
    """One named weight: a base tensor, and the LoRA updates to add to it."""

    name: str
    base: Tensor
    updates: tuple[Update, ...] = ()

    @property
    def pieces(self) -> list[Tensor]:
        """The trainer's own tensors, which may be sharded."""
        return [self.base, *(factor for update in self.updates for factor in update.factors)]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.updates else self.base.dtype

    def build(self, pieces: Sequence[Tensor]) -> Tensor:
        """The weight, from full and detached `pieces`, which it leaves untouched."""
        if not self.updates:
            return pieces[0]
        rest = iter(pieces[1:])
        total = pieces[0].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for update in self.updates:
            update.add(total, *(next(rest).to(total) for _ in update.factors))
        return total
