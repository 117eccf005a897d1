"""Where one rank of an engine keeps its share of the weights, and how a schedule's pieces get there."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
import xxhash
from torch import Tensor

from rollout.common.threads import copy_threads
from rollout.sync import staging
from rollout.sync.checksum import Part, checksums, suit_host_kernels
from rollout.sync.geometry import Box, blocks_of, extent, slices
from rollout.sync.manifest import itemsize
from rollout.sync.route import Piece, Schedule, padded
from rollout.sync.shares import Shares, Sums
from rollout.sync.tensors import NamedTensors, RoundViews

_BATCH_BYTES = 1 << 26


def digest_of(sums: Sums) -> int:
    """Names what one rank holds, as the base of a delta."""
    return xxhash.xxh3_64_intdigest(sums.tobytes())


class Placement:
    """Holds a tensor for each of the rank's boxes, with the very bytes that were sent.

    Those in `live` are views of the model's own parameters. The rest are its mirror, in host memory, which
    `neighbours` ranks share.
    """

    def __init__(
        self,
        shares: Shares,
        rank: int,
        device: torch.device,
        live: Mapping[str, Sequence[Tensor]],
        neighbours: int = 1,
    ) -> None:
        self.shares, self.rank, self.device = shares, rank, device
        self.mirrored = [index for index, spec in enumerate(shares.specs) if spec.name not in live]
        mirror = self._mirror(neighbours)
        self.homes = [live[s.name] if s.name in live else mirror[i] for i, s in enumerate(shares.specs)]
        """By tensor, then by box."""
        self.blocks = [
            block
            for spec, boxes, homes in zip(shares.specs, shares.boxes[rank], self.homes, strict=True)
            for box, home in zip(boxes, homes, strict=True)
            for block in blocks_of(home, box, spec.shape)
        ]
        """A matrix for each of the rank's needs."""
        self.first_need = shares.spans[rank].start
        self.needs = shares.needs[self.first_need : shares.spans[rank].stop]
        self.sums: Sums | None = None
        """The checksums of the blocks, while they hold a whole push. Those of tensors that it lacked are 0."""
        self.pushed: frozenset[int] = frozenset()
        """The tensors of that push."""
        self.loans: list[Future[None]] = []
        """The threads that read it for other engines."""
        # A paused engine leaves the other cores idle.
        single = device.type == "cpu" and torch.get_num_threads() == 1
        self._threads = copy_threads() if single else 1
        self._batched: tuple[frozenset[int], list[tuple[list[int], list[Part]]]] | None = None
        self._pool = ThreadPoolExecutor(self._threads, "rollout-copy")

    def target(self, piece: Piece) -> Tensor:
        return piece.rect.within(
            self.shares.needs[piece.need].rect, self.blocks[piece.need - self.first_need]
        )

    def piece(self, tensor: int, box: Box) -> Tensor:
        """One of the rank's boxes of a tensor, or any box of a tensor that it holds whole."""
        boxes, homes = self.shares.boxes[self.rank][tensor], self.homes[tensor]
        return homes[boxes.index(box)] if box in boxes else homes[0][slices(box)]

    def write_tensors(self, tensors: NamedTensors) -> None:
        """Take the rank's boxes from whole tensors."""
        for name, tensor in tensors:
            index = self.shares.index[name]
            for box, home in zip(self.shares.boxes[self.rank][index], self.homes[index], strict=True):
                home.copy_(tensor[slices(box)])

    def measure(self, tensors: frozenset[int]) -> Sums:
        """Checksum the blocks of these tensors as they are now."""
        sums = np.zeros(len(self.needs), np.int64)
        for chosen, parts in self._batches(tensors):
            sums[chosen] = checksums(parts).cpu().numpy()
        return sums

    def expect(self, tensors: NamedTensors) -> Sums:
        """The checksums that the blocks would have if they held these whole tensors."""
        sums, first = np.zeros(len(self.needs), np.int64), dict[int, int]()
        for number, need in enumerate(self.needs):
            first.setdefault(need.tensor, number)
        for name, tensor in tensors:
            if (index := self.shares.index[name]) in first:
                boxes, shape = self.shares.boxes[self.rank][index], self.shares.specs[index].shape
                blocks = [
                    block
                    for box in boxes
                    for block in blocks_of(tensor.contiguous()[slices(box)], box, shape)
                ]
                span = slice(first[index], first[index] + len(blocks))
                rects = [need.rect for need in self.needs[span]]
                parts = [Part(block, rect.row, rect.col) for block, rect in zip(blocks, rects, strict=True)]
                sums[span] = checksums(parts).numpy()
        return sums

    def _batches(self, tensors: frozenset[int]) -> list[tuple[list[int], list[Part]]]:
        """Blocks of one device. On a GPU a checksum copies its small parts, so a batch there is bounded."""
        if self._batched is None or self._batched[0] != tensors:
            batches: defaultdict[tuple[torch.device, int], tuple[list[int], list[Part]]] = defaultdict(
                lambda: ([], [])
            )
            nbytes = 0
            for number, (need, block) in enumerate(zip(self.needs, self.blocks, strict=True)):
                if need.tensor in tensors:
                    chosen, parts = batches[block.device, 0 if block.is_cpu else nbytes // _BATCH_BYTES]
                    chosen.append(number)
                    parts.append(Part(block, need.rect.row, need.rect.col))
                    nbytes += block.nbytes
            self._batched = tensors, list(batches.values())
        return self._batched[1]

    def each(self, work: Callable[[int], None], numbers: Iterable[int]) -> None:
        """Run `work` on each number, on several threads if the engine uses one CPU thread."""
        if self._threads == 1:
            for number in numbers:
                work(number)
            return
        futures = [self._pool.submit(work, number) for number in numbers]
        for error in filter(None, [future.exception() for future in futures]):
            raise error

    def _mirror(self, neighbours: int) -> dict[int, list[Tensor]]:
        specs, boxes = self.shares.specs, self.shares.boxes[self.rank]
        shapes = {index: [torch.Size(extent(box)) for box in boxes[index]] for index in self.mirrored}
        total = sum(padded(s.numel() * itemsize(specs[i].dtype)) for i, each in shapes.items() for s in each)
        memory, start = staging.allocate_on_host(total, neighbours, self.device.type == "cuda"), 0
        mirror: dict[int, list[Tensor]] = {index: [] for index in shapes}
        for index, each in shapes.items():
            dtype = getattr(torch, specs[index].dtype)
            for shape in each:
                nbytes = shape.numel() * dtype.itemsize
                mirror[index].append(memory[start : start + nbytes].view(dtype).view(shape))
                start += padded(nbytes)
        return mirror


class Unpacker:
    """Checksums the rounds of one schedule, and writes them to a placement. Neither waits for a GPU."""

    def __init__(self, schedule: Schedule, placement: Placement) -> None:
        self.schedule, self.placement = schedule, placement
        self._views = RoundViews([each.pieces for each in schedule.rounds], placement.shares.specs)
        self._needs = [
            torch.tensor([piece.need - placement.first_need for piece in each.pieces]).to(
                placement.device, torch.long
            )
            for each in schedule.rounds
        ]

    @functools.cached_property
    def targets(self) -> list[list[Tensor]]:
        return [list(map(self.placement.target, each.pieces)) for each in self.schedule.rounds]

    def add_checksums(self, number: int, data: Tensor, sums: Tensor) -> None:
        if parts := self._views.parts(number, data):
            sums.index_add_(0, self._needs[number], checksums(parts))

    def write(self, number: int, data: Tensor) -> None:
        parts, targets = self._views.parts(number, data), self.targets[number]
        sources = [part.data for part in parts]
        if suit_host_kernels(parts) and all(map(_is_plain_twin, targets, sources)):
            from rollout.sync import host_kernels

            host_kernels.copy(sources, targets)
        elif parts:
            torch._foreach_copy_(targets, sources, non_blocking=True)


def _is_plain_twin(target: Tensor, source: Tensor) -> bool:
    return (
        target.is_cpu
        and target.is_contiguous()
        and (target.dtype, target.shape) == (source.dtype, source.shape)
    )
