"""One sender's side of the data: it casts, packs and checksums each round in one pass over its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.errors import WeightsError
from rollout.weights import buffers, delta
from rollout.weights.parts import SLOT, Part
from rollout.weights.plan import SourceSlice, TransferPlan
from rollout.weights.sharding import EngineSharding, Sums
from rollout.weights.table import Table, checksums
from rollout.weights.tensors import describe_round, views_in

_MOST_CHANGED, _MOST_CHANGED_IN_A_ROUND = 1 / 12, 1 / 6
"""Shares of the words. A change costs three words, and is slower to apply than to copy."""


class BucketPacker:
    """Casts, packs and checksums one sender's rounds.

    With `keeps_last_sent` it keeps them in host memory, as the base of the next delta and for the kept copy.
    """

    @torch.inference_mode(False)  # or only syncs in that mode could write to its buffers
    def __init__(
        self,
        sharding: EngineSharding,
        route: TransferPlan,
        sender: int,
        source_slices: Sequence[SourceSlice],
        device: torch.device,
        keeps_last_sent: bool,
    ) -> None:
        self.schedule = schedule = route.senders[sender]
        self._sharding, self._route, self._sender = sharding, route, sender
        self._source_slices, self._device = source_slices, device
        self._buffers = [buffers.allocate(schedule.largest, device) for _ in range(2)]
        self.last_sent: Tensor | None = None
        if keeps_last_sent:
            self.keep_last_sent()
        self.target_slices: NDArray[np.int64] = np.unique(
            np.array([piece.target_slice for each in schedule.rounds for piece in each.pieces], np.int64)
        )
        """Those that it sends a part of."""
        self._tables = []
        for pieces, _ in schedule.rounds:
            described = describe_round(pieces, sharding.specs, test_finite=True)
            described[:, SLOT] = np.searchsorted(self.target_slices, [piece.target_slice for piece in pieces])
            self._tables.append(Table(described, device))
        self._views: dict[tuple[int, int], list[Tensor]] = {}
        """Each round's pieces, by the round and its address."""
        checksums(
            [Part(torch.zeros(1, 1, device=device))]
        )  # compiles the kernel before any engine waits for it
        self.begin(iter(()))

    @torch.inference_mode(False)
    def keep_last_sent(self) -> None:
        """From the next pass on."""
        if self.last_sent is None:
            senders = len(self._route.senders)
            neighbours = min(senders, torch.cuda.device_count() or senders)
            on_gpu = self._device.type == "cuda"  # or else rounds are sent from `last_sent` itself
            self.last_sent = buffers.allocate_on_host(self.schedule.nbytes, neighbours, on_gpu, not on_gpu)

    def begin(self, blocks: Iterator[Tensor]) -> None:
        """Start a pass. `blocks` has a matrix for each source slice, which need be valid only until the next."""
        self._blocks, self._held, self._block = blocks, -1, torch.empty(0)
        self._packed = 0
        self._sums = torch.zeros(len(self.target_slices), dtype=torch.int64, device=self._device)

    def round(self, number: int) -> Tensor:
        """A round's bytes on the device. They stay valid until the next but one is asked for."""
        kept, buffer = self._memory(number)
        data = kept if kept is not None and kept.device == buffer.device else buffer
        if number >= self._packed:
            self._pack(number, data)
            if kept is not None and data is not kept:
                kept.copy_(data, non_blocking=True)
        elif data is not kept:
            assert kept is not None
            data.copy_(kept, non_blocking=True)
        return data

    def pack_all(self, check: Callable[[], object]) -> None:
        for number in range(self._packed, len(self.schedule.rounds)):
            check()
            self.round(number)

    def scan(self, check: Callable[[], object]) -> list[delta.Changes] | None:
        """How each round differs from `last_sent`, which it updates.

        As soon as the changes are too many, or there is no memory to list them, it returns None. `round` then goes
        on with the same pass.
        """
        found, left = [], int(self.schedule.nbytes // 2 * _MOST_CHANGED)
        most = int(self.schedule.largest // 2 * _MOST_CHANGED_IN_A_ROUND)
        for number in range(len(self.schedule.rounds)):
            check()
            kept, new = self._memory(number)
            assert kept is not None
            self._pack(number, new)
            old, spare = kept, self._buffers[1 - number % 2][: len(new)]
            if kept.device != spare.device:
                old = spare.copy_(kept, non_blocking=True)
            try:
                changes = delta.find_changes(new, old, min(most, left), self._route, self._sender, number)
            except torch.OutOfMemoryError:
                changes = None
            kept.copy_(new, non_blocking=True)
            if changes is None:
                return None
            found.append(changes)
            left -= len(changes.data) // delta.CHANGE_BYTES
        return found

    def end(self) -> Sums | None:
        """Its part of the checksum of each of `target_slices`, or None if the pass was cut short.

        A pass that was cut short can go on.
        """
        sums = self._sums.cpu().numpy()  # waits for the copies to `last_sent`
        return sums if self._packed == len(self.schedule.rounds) else None

    def release(self) -> None:
        """Let go of the trainer's tensors."""
        self._blocks, self._block = iter(()), torch.empty(0)

    def _memory(self, number: int) -> tuple[Tensor | None, Tensor]:
        span = self.schedule.spans[number]
        buffer = self._buffers[number % 2][: span.stop - span.start]
        return None if self.last_sent is None else self.last_sent[span], buffer

    @torch.no_grad()
    def _pack(self, number: int, data: Tensor) -> None:
        pieces, table, dtypes = self.schedule.rounds[number].pieces, self._tables[number], []
        if (key := (number, data.data_ptr())) not in self._views:
            with torch.inference_mode(False):
                self._views[key] = views_in(data, pieces, self._sharding.specs)
        if table.nbytes < len(data):
            data.zero_()  # or a buffer's padding would look like changes
        for piece, view in zip(pieces, self._views[key], strict=True):
            while self._held < piece.source_slice:
                self._held, self._block = self._held + 1, next(self._blocks)
            view.copy_(piece.rect.within(self._source_slices[piece.source_slice].rect, self._block))
            dtypes.append(self._block.dtype)
        broken = torch.zeros(len(pieces), dtype=torch.int64, device=self._device)
        table.add_checksums(self._sums, data, broken)
        for index in np.flatnonzero(broken.cpu().numpy()):
            spec, view = self._sharding.specs[pieces[index].tensor], self._views[key][index]
            may_overflow = dtypes[index] != view.dtype and not view.float().isnan().any()
            raise WeightsError(
                f"{spec.name} holds NaN or infinity" + f" once cast to {spec.dtype}" * may_overflow
            )
        self._packed = number + 1
        if self._packed == len(self.schedule.rounds):
            for _ in self._blocks:  # a source may find a fault at its very end
                pass
            self.release()
