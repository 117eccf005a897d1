"""One sender's side of the data: it casts, packs and checksums each round in one pass over its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from rollout.errors import WeightsError
from rollout.sync import delta, packing, staging
from rollout.sync.checksum import suit_host_kernels
from rollout.sync.manifest import itemsize
from rollout.sync.route import Holding, Route
from rollout.sync.shares import Shares, Sums
from rollout.sync.tensors import RoundViews, refuse_unless_finite

_MOST_CHANGED, _MOST_CHANGED_IN_A_ROUND = 1 / 12, 1 / 6
"""Shares of the words. A change costs three words, and is slower to apply than to copy."""


class Outbox:
    """If `shadowed`, it keeps all that it packs in host memory: the base of the next delta, and the kept copy."""

    def __init__(
        self,
        shares: Shares,
        route: Route,
        sender: int,
        holdings: Sequence[Holding],
        device: torch.device,
        shadowed: bool,
    ) -> None:
        self.schedule = schedule = route.senders[sender]
        self._shares, self._route, self._sender = shares, route, sender
        self._holdings, self._device = holdings, device
        self._buffers = [staging.allocate(schedule.largest, device) for _ in range(2)]
        neighbours = min(len(route.senders), torch.cuda.device_count() or len(route.senders))
        self.shadow = (
            staging.allocate_on_host(schedule.nbytes, neighbours, device.type == "cuda") if shadowed else None
        )
        self._views = RoundViews([each.pieces for each in schedule.rounds], shares.specs)
        self._needs = [
            torch.tensor([piece.need for piece in each.pieces]).to(device, torch.long)
            for each in schedule.rounds
        ]
        self.begin(iter(()))

    def begin(self, blocks: Iterator[Tensor], lasting: bool = False) -> None:
        """Start a pass. `blocks` has a matrix for each holding. Unless `lasting`, each is valid only until the next."""
        self._lasting = lasting
        self._blocks, self._held, self._block = blocks, -1, torch.empty(0)
        self._packed = 0
        self._sums = torch.zeros(len(self._shares.needs), dtype=torch.int64, device=self._device)

    def round(self, number: int) -> Tensor:
        """A round's bytes on the device. They stay valid until the next but one is asked for."""
        kept, buffer = self._memory(number)
        data = kept if kept is not None and kept.device == buffer.device else buffer
        if number >= self._packed:
            self._pack(number, data, None)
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
        """How each round differs from the shadow, which it updates.

        As soon as the changes are too many, it returns None. `round` then goes on with the same pass.
        """
        if any(itemsize(self._shares.specs[tensor].dtype) < 2 for tensor in self.schedule.tensors):
            return None
        found, left = [], int(self.schedule.nbytes // 2 * _MOST_CHANGED)
        for number in range(len(self.schedule.rounds)):
            check()
            most = min(left, int(self.schedule.largest // 2 * _MOST_CHANGED_IN_A_ROUND))
            if (changes := self._changes(number, most)) is None:
                return None
            found.append(delta.address(changes, self._route, self._sender, number))
            left -= len(changes)
        return found

    def end(self) -> Sums | None:
        """This sender's part of each need's checksum, or None if the pass was cut short. The shadow is whole."""
        self._blocks, self._block = iter(()), torch.empty(0)
        sums = self._sums.cpu().numpy()  # waits for the copies to the shadow
        return sums if self._packed == len(self.schedule.rounds) else None

    def _memory(self, number: int) -> tuple[Tensor | None, Tensor]:
        span = self.schedule.spans[number]
        return None if self.shadow is None else self.shadow[span], self._buffers[number % 2][
            : span.stop - span.start
        ]

    def _changes(self, number: int, most: int) -> Tensor | None:
        kept, buffer = self._memory(number)
        assert kept is not None
        if kept.device == buffer.device and suit_host_kernels(self._views.parts(number, kept)):
            return self._pack(number, kept, most)
        self._pack(number, buffer, None)
        changes = packing.compare(buffer, kept.to(buffer.device, non_blocking=True), most)
        kept.copy_(buffer, non_blocking=True)
        return changes

    @torch.no_grad()
    def _pack(self, number: int, data: Tensor, most: int | None) -> Tensor | None:
        pieces, parts, seen = self.schedule.rounds[number].pieces, self._views.parts(number, data), []

        def sources() -> Iterator[Tensor]:
            for piece in pieces:
                while self._held < piece.holding:
                    self._held, self._block = self._held + 1, next(self._blocks)
                seen.append(piece.rect.within(self._holdings[piece.holding].rect, self._block))
                yield seen[-1]

        if most is None and sum(part.data.nbytes for part in parts) < len(data):
            data.zero_()  # or a buffer's padding would look like changes
        if suit_host_kernels(parts):
            given = list(sources()) if self._lasting else sources()
            sums, broken, changes = packing.pack_on_host(given, parts, data, self._buffers[0], most)
        else:
            sums, broken, changes = packing.pack(sources(), parts)
        if broken is not None:
            spec = self._shares.specs[pieces[broken].tensor]
            refuse_unless_finite(seen[broken], spec)  # which says whether the cast is to blame
            raise WeightsError(f"{spec.name} holds NaN or infinity")
        self._sums.index_add_(0, self._needs[number], sums.to(self._device))
        self._packed = number + 1
        if self._packed == len(self.schedule.rounds):
            for _ in self._blocks:  # a source may find a fault at its very end
                pass
        return changes
