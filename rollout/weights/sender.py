"""One trainer rank's side of the data in a sync: the weights that it holds, and the loop that sends them."""

from __future__ import annotations

import contextlib
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rollout.errors import SyncError
from rollout.models.layout import TensorSpec
from rollout.weights.delta import Changes
from rollout.weights.packer import BucketPacker
from rollout.weights.placement import digest_of
from rollout.weights.plan import Round, Schedule, SourceSlice, buffer_size, plan_transfer
from rollout.weights.sharding import Box, EngineSharding, Sums, blocks_of, extent, rects_of, slices, whole
from rollout.weights.tensors import NamedTensors, in_order, refuse_unless_finite
from rollout.weights.transports.monitor import TransferHeader
from rollout.weights.transports.sender import Check, SenderGroups

T = TypeVar("T")

_UNCUT_IN_A_SHARE = 64
"""Tensors so small that a share holds this many are sent whole, so that thousands of experts make few pieces."""


class RankGroup(Protocol):
    """The ranks that send. Each call is collective, and returns or raises alike on all of them."""

    rank: int
    size: int

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank."""

    def decide(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank."""


class SingleRank:
    """A `RankGroup` of one."""

    rank, size = 0, 1

    def gather(self, work: Callable[[], T]) -> list[T]:
        return [work()]

    def decide(self, work: Callable[[], T]) -> T:
        return work()


@dataclass(frozen=True)
class TrainerWeights:
    """The weights of one sync, as one rank of the trainer sees them."""

    rank_group: RankGroup
    specs: Sequence[TensorSpec]
    source_slices: Sequence[Sequence[SourceSlice]]
    """Those of each rank."""
    uuids: list[str | None]
    """The GPU of each rank."""
    device: torch.device
    open_pass: Callable[[], contextlib.AbstractContextManager[Iterator[Tensor]]]
    """Gives a matrix for each of this rank's source slices."""
    views: bool
    """A pass only makes views, so one more costs little."""
    gathers: bool = False
    """A pass runs collectives on the trainer's own groups. So it is read whole before any is sent: ranks that waited
    both for a round and for each other could deadlock, and our communicators must not run beside the trainer's."""
    once: bool = False
    """Only one pass can be opened."""


class EvenShares:
    """Divides the sending among ranks that all have every tensor. A large tensor is cut along its first dimension."""

    def __init__(self, sharding: EngineSharding, ranks: int) -> None:
        self._sharding, self._ranks = sharding, ranks
        sizes = [math.prod(spec.shape) for spec in sharding.specs]
        largest_uncut, loads = sum(sizes) // (ranks * _UNCUT_IN_A_SHARE), [0] * ranks
        self._owners: list[int | None] = []
        for spec, size in zip(sharding.specs, sizes, strict=True):
            owner = None
            if size <= largest_uncut or not spec.shape:
                owner = loads.index(min(loads))
                loads[owner] += size
            self._owners.append(owner)

    def box(self, name: str, rank: int) -> Box | None:
        index = self._sharding.index[name]
        box, owner = whole(self._sharding.specs[index].shape), self._owners[index]
        if owner is None:
            rows = box[0][1]
            box = ((rows * rank // self._ranks, rows * (rank + 1) // self._ranks), *box[1:])
        return box if owner in (None, rank) and 0 not in extent(box) else None

    def source_slices(self, names: Iterable[str], rank: int) -> list[SourceSlice]:
        index, specs = self._sharding.index, self._sharding.specs
        return [
            SourceSlice(index[name], rect)
            for name in names
            if (box := self.box(name, rank)) is not None
            for rect in rects_of(box, specs[index[name]].shape)
        ]

    def cut(self, tensors: NamedTensors, rank: int) -> Iterator[tuple[str, Tensor]]:
        """A rank's share of each whole tensor, as a matrix for each of `source_slices`."""
        for name, tensor in tensors:
            if (box := self.box(name, rank)) is not None:
                (block,) = blocks_of(tensor[slices(box)], box, tuple(tensor.shape))
                yield name, block


def whole_slices(sharding: EngineSharding, specs: Sequence[TensorSpec]) -> list[SourceSlice]:
    return [
        SourceSlice(sharding.index[name], rect)
        for name, shape, _ in specs
        for rect in rects_of(whole(shape), shape)
    ]


def whole_blocks(specs: Sequence[TensorSpec], tensors: NamedTensors) -> Iterator[Tensor]:
    """A matrix for each of `whole_slices`."""
    for tensor in in_order(specs, tensors, "transfer"):
        if tensor.numel():
            yield tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1] if tensor.ndim else 1)


class Base(NamedTuple):
    """The push that each rank's `last_sent` holds."""

    key: str
    sums: Sums


class Sent(NamedTuple):
    """How a transfer ended. Every rank of the trainer has the same."""

    sums: Sums | None
    """None if every engine failed before the end."""
    failures: dict[str, SyncError]


class WeightSender:
    """Holds the plan for one set of source slices, and `last_sent`.

    Its methods are collective over the trainer's ranks.

    A push is `begin` and perhaps `scan`, or else `read_whole` or `resume`, and then `send`.
    """

    def __init__(
        self,
        sharding: EngineSharding,
        weights: TrainerWeights,
        sender: SenderGroups,
        bucket_bytes: int,
        keeps_last_sent: bool,
    ) -> None:
        self.base: Base | None = None
        self._sharding, self._sender, self._bucket_bytes = sharding, sender, bucket_bytes
        self._route = plan_transfer(sharding, weights.source_slices, bucket_bytes)
        rank, self._name = weights.rank_group.rank, f"schedule/{secrets.token_hex(8)}"
        self.packer = BucketPacker(
            sharding, self._route, rank, weights.source_slices[rank], weights.device, keeps_last_sent
        )
        for receiver, schedule in enumerate(self._route.receivers if rank == 0 else ()):
            sender.store.set(f"{self._name}/{receiver}", schedule.encode())

    def refuse_unless_finite(self, weights: TrainerWeights, check: Check) -> None:
        """A pass that only reads."""

        def named(blocks: Iterator[Tensor]) -> Iterator[tuple[TensorSpec, Tensor]]:
            for source_slice, block in zip(
                weights.source_slices[weights.rank_group.rank], blocks, strict=True
            ):
                check()
                yield self._sharding.specs[source_slice.tensor], block

        with weights.open_pass() as blocks:
            refuse_unless_finite(named(blocks))

    def begin(self, weights: TrainerWeights, blocks: Iterator[Tensor]) -> None:
        """From here on `last_sent` is a mixture, until the caller names its `base`."""
        self._weights, self._old = weights, self.base
        self.resume()
        self.packer.begin(blocks)

    def resume(self) -> None:
        """After a failed push, send the same pass again in full. What has been read of it is in `last_sent`."""
        self.base, self._inbound = None, self._route.receivers
        self._changes: list[Changes] = []

    def scan(self, no_staging: bool, check: Check) -> bool:
        """Find what has changed since the base. Returns whether that is what `send` will send."""
        return self._choose_delta(
            self._weights.rank_group.gather(lambda: self._find_changes(check)), no_staging
        )

    def read_whole(self, weights: TrainerWeights, scan: bool, no_staging: bool, check: Check) -> bool:
        """Like `begin` and `scan`, but it opens a pass and reads it to its end, into `last_sent`."""

        def beat() -> None:
            with contextlib.suppress(SyncError):  # the next check raises it, when no rank waits for this one
                check()

        def read() -> list[list[int]] | None:
            with weights.open_pass() as blocks:
                self.packer.keep_last_sent()
                self.begin(weights, blocks)
                sizes = self._find_changes(beat) if scan else None
                self.packer.pack_all(beat)
            return sizes

        return self._choose_delta(weights.rank_group.gather(read), no_staging)

    def _find_changes(self, check: Callable[[], object]) -> list[list[int]] | None:
        found = self.packer.scan(check)
        self._changes = found or []
        return None if found is None else [each.sizes for each in found]

    def _choose_delta(self, sizes: list[list[list[int]] | None], no_staging: bool) -> bool:
        if None not in sizes:
            by_receiver = np.array(sizes).transpose().tolist()
            inbound = [Schedule([Round([], each) for each in rounds]) for rounds in by_receiver]
            if all(self._fits(schedule, rank, no_staging) for rank, schedule in enumerate(inbound)):
                self._inbound = inbound
                return True
        self._changes = []
        return False

    @property
    def nbytes(self) -> int:
        """What one engine is sent."""
        return sum(sum(map(sum, schedule.sizes)) for schedule in self._inbound)

    def send(self, key: str, engines: Sequence[str], direct: bool, check: Check) -> Sent:
        """Send to the engines, and hold each rank's checksums against the senders' own."""
        weights, sender, packer = self._weights, self._sender, self.packer
        orders = [self._order(key, rank, direct) for rank in range(self._sharding.ranks)]

        def transmit() -> tuple[Sums, Sums | None, dict[str, SyncError]]:
            if changes := self._changes:
                sizes = [each.sizes for each in changes]
                sender.send(
                    engines, orders, sizes, lambda number: changes[number].data.to(weights.device), check
                )
            else:
                sender.send(engines, orders, packer.schedule.sizes, packer.round, check)
            if not engines:
                packer.pack_all(check)
            return packer.target_slices, packer.end(), sender.failures

        def compare() -> dict[str, SyncError]:
            assert sums is not None
            found = {engine: self._mismatch(engine, sums) for engine in engines if engine not in failures}
            return {engine: failure for engine, failure in found.items() if failure}

        target_slices, parts, each_failures = zip(*weights.rank_group.gather(transmit), strict=True)
        failures = {engine: why for each in reversed(each_failures) for engine, why in each.items()}
        sums = None
        if all(part is not None for part in parts):
            sums = np.zeros(len(self._sharding.target_slices), np.int64)
            np.add.at(sums, np.concatenate(target_slices), np.concatenate(parts))
            failures |= weights.rank_group.decide(compare)
        for engine, failure in failures.items():
            sender.endpoints[engine].fail(failure)
        sender.drop(failures)
        self._changes = []
        return Sent(sums, failures)

    def _fits(self, schedule: Schedule, rank: int, no_staging: bool) -> bool:
        share, buffer = self._route.receivers[rank].nbytes, buffer_size(self._bucket_bytes)
        return schedule.largest <= buffer and schedule.nbytes <= (min(share, buffer) if no_staging else share)

    def _order(self, key: str, rank: int, direct: bool) -> TransferHeader:
        name = f"{self._name}/{rank}"
        if not self._changes:
            return TransferHeader(key, "direct" if direct else "staged", name)
        assert self._old is not None
        span = self._sharding.spans[rank]
        return TransferHeader(
            key, "delta", name, self._inbound[rank].sizes, digest_of(self._old.sums[span.start : span.stop])
        )

    def _mismatch(self, engine: str, sums: Sums) -> SyncError | None:
        theirs = np.frombuffer(b"".join(self._sender.endpoints[engine].sums()), np.int64)
        if not len(wrong := np.flatnonzero(theirs != sums)):
            return None
        target_slice = self._sharding.target_slices[wrong[0]]
        name = self._sharding.specs[target_slice.tensor].name
        cause = f"{name} does not match its checksum: it was damaged on the way"
        return SyncError(cause, "verify", f"{engine} rank {target_slice.rank}")
