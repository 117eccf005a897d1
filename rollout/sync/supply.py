"""What a bridge gives a sync: its ranks, and the weights that each of them holds."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from rollout.models.layout import TensorSpec
from rollout.sync.geometry import rects_of, whole
from rollout.sync.route import Holding
from rollout.sync.shares import Shares
from rollout.sync.tensors import NamedTensors, in_order

T = TypeVar("T")


class Team(Protocol):
    """The ranks that send. Each call is collective, and returns or raises alike on all of them."""

    rank: int
    size: int

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank."""

    def decide(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank."""


class Solo:
    """A team of one."""

    rank, size = 0, 1

    def gather(self, work: Callable[[], T]) -> list[T]:
        return [work()]

    def decide(self, work: Callable[[], T]) -> T:
        return work()


@dataclass(frozen=True)
class Supply:
    """The weights of one sync, as one rank of the team sees them."""

    team: Team
    specs: Sequence[TensorSpec]
    holdings: Sequence[Sequence[Holding]]
    """Those of each rank."""
    uuids: list[str | None]
    """The GPU of each rank."""
    device: torch.device
    open_pass: Callable[[], contextlib.AbstractContextManager[Iterator[Tensor]]]
    """Gives a matrix for each of this rank's holdings."""
    views: bool
    """A pass only makes views, so one more costs little."""
    gathers: bool = False
    """A pass runs collectives on the trainer's own group."""


def whole_holdings(shares: Shares, specs: Sequence[TensorSpec]) -> list[Holding]:
    return [
        Holding(shares.index[name], rect)
        for name, shape, _ in specs
        for rect in rects_of(whole(shape), shape)
    ]


def whole_blocks(specs: Sequence[TensorSpec], tensors: NamedTensors) -> Iterator[Tensor]:
    """A matrix for each of `whole_holdings`."""
    for tensor in in_order(specs, tensors, "transfer"):
        if tensor.numel():
            yield tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)
