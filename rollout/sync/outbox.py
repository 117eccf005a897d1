"""One sender's side of the data: it casts, packs and checksums each round in one pass over its weights."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

import torch
from torch import Tensor

from rollout.common.threads import copy_threads
from rollout.errors import WeightsError
from rollout.sync import checksum, delta, packing, staging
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
        on_gpu = device.type == "cuda"  # or else rounds are sent from the shadow itself
        self.shadow = (
            staging.allocate_on_host(schedule.nbytes, neighbours, on_gpu, not on_gpu) if shadowed else None
        )
        self._views = RoundViews([each.pieces for each in schedule.rounds], shares.specs)
        self._needs = [
            torch.tensor([piece.need for piece in each.pieces]).to(device, torch.long)
            for each in schedule.rounds
        ]
        narrow = [
            (piece.rect, shares.needs[piece.need].rect)
            for each in schedule.rounds
            for piece in each.pieces
            if itemsize(shares.specs[piece.tensor].dtype) < 2
        ]
        self._has_bytes = bool(narrow)
        self._splits_words = any((rect.col | rect.cols) % 2 for rects in narrow for rect in rects)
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
        """How each round differs from the shadow, which it updates.

        As soon as the changes are too many, it returns None. `round` then goes on with the same pass.
        """
        if self._splits_words:
            return None
        found, left = [], int(self.schedule.nbytes // 2 * _MOST_CHANGED)
        most = min(left, int(self.schedule.largest // 2 * _MOST_CHANGED_IN_A_ROUND))
        with closing(self._search(most)) as rounds:
            for number, changes in enumerate(rounds):
                check()
                if changes is None or (left := left - len(changes)) < 0:
                    return None
                found.append(delta.address(changes, self._route, self._sender, number))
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

    def _search(self, most: int) -> Generator[Tensor | None]:
        """Each round's changes, or None where they are more than `most`."""
        on_host = self._device.type == "cpu" and self.schedule.nbytes >= checksum.HOST_KERNEL_BYTES
        on_host &= not self._has_bytes
        if on_host and self._lasting:
            yield from self._search_on_threads(most)
            return
        for number in range(len(self.schedule.rounds)):
            kept, buffer = self._memory(number)
            assert kept is not None
            if on_host:
                parts, seen = self._views.parts(number, kept), list[Tensor]()
                packed = packing.pack_on_host(self._sources(number, seen), parts, kept, most)
                yield self._record(number, packed, seen)
            else:
                self._pack(number, buffer)
                changes = packing.compare(buffer, kept.to(buffer.device, non_blocking=True), most)
                kept.copy_(buffer, non_blocking=True)
                yield changes

    def _search_on_threads(self, most: int) -> Generator[Tensor | None]:
        """The first round runs alone, since it often shows too many changes."""
        threads = copy_threads()
        running: deque[tuple[int, Future[packing.Packed], list[Tensor]]] = deque()

        def finish() -> Tensor | None:
            number, future, seen = running.popleft()
            return self._record(number, future.result(), seen)

        def prepare(number: int) -> tuple[Callable[[], packing.Packed], list[Tensor]]:
            kept, sources = self._memory(number)[0], list(self._sources(number, []))
            assert kept is not None
            return partial(
                packing.pack_on_host, sources, self._views.parts(number, kept), kept, most
            ), sources

        search, sources = prepare(0)
        yield self._record(0, search(), sources)
        with ThreadPoolExecutor(threads, "rollout-search") as pool:
            try:
                for number in range(1, len(self.schedule.rounds)):
                    search, sources = prepare(number)
                    running.append((number, pool.submit(search), sources))
                    if len(running) > 2 * threads:
                        yield finish()
                while running:
                    yield finish()
            except GeneratorExit:  # the pass goes on as a full push, and these rounds are in the shadow
                while running:
                    finish()

    def _pack(self, number: int, data: Tensor) -> None:
        parts, seen = self._views.parts(number, data), list[Tensor]()
        sources = self._sources(number, seen)
        if sum(part.data.nbytes for part in parts) < len(data):
            data.zero_()  # or a buffer's padding would look like changes
        if checksum.suit_host_kernels(parts):
            packed = packing.pack_on_host(list(sources) if self._lasting else sources, parts, data, None)
        else:
            packed = packing.pack(sources, parts)
        self._record(number, packed, seen)

    def _sources(self, number: int, seen: list[Tensor]) -> Iterator[Tensor]:
        """The trainer's own data for each piece of a round. They are also added to `seen`."""
        for piece in self.schedule.rounds[number].pieces:
            while self._held < piece.holding:
                self._held, self._block = self._held + 1, next(self._blocks)
            seen.append(piece.rect.within(self._holdings[piece.holding].rect, self._block))
            yield seen[-1]

    def _record(self, number: int, packed: packing.Packed, sources: Sequence[Tensor]) -> Tensor | None:
        """Count a round as packed, and return its changes."""
        if packed.broken is not None:
            spec = self._shares.specs[self.schedule.rounds[number].pieces[packed.broken].tensor]
            refuse_unless_finite(sources[packed.broken], spec)  # which says whether the cast is to blame
            raise WeightsError(f"{spec.name} holds NaN or infinity")
        self._sums.index_add_(0, self._needs[number], packed.sums.to(self._device))
        self._packed = number + 1
        if self._packed == len(self.schedule.rounds):
            for _ in self._blocks:  # a source may find a fault at its very end
                pass
        return packed.changes
