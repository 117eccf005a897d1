"""Where one rank of an engine keeps its share of the weights, and how a schedule's pieces get there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import numpy as np
import torch
import xxhash
from torch import Tensor

from rollout.errors import ConfigError
from rollout.protocol.manifest import itemsize
from rollout.weights import buffers
from rollout.weights.parts import INTERLEAVE, SLOT, Part, describe, narrow
from rollout.weights.plan import Piece, Schedule, padded
from rollout.weights.sharding import Box, EngineSharding, Shape, Sums, blocks_of, extent, rects_of, slices
from rollout.weights.table import Table, checksums
from rollout.weights.tensors import NamedTensors, describe_round


def digest_of(sums: Sums) -> int:
    """Names what one rank holds, as the base of a delta."""
    return xxhash.xxh3_64_intdigest(sums.tobytes())


def parts_of(home: Tensor, box: Box, shape: Shape, experts: Tensor | None = None) -> list[Part]:
    """A part for each of `rects_of`, from a tensor that holds the box.

    `experts` is the `w13` weight that `home` is a view of, if vLLM interleaves it. Each block must then be the gate
    or the up projection of one expert.
    """
    pairs = zip(blocks_of(home, box, shape), rects_of(box, shape), strict=True)
    if experts is None:
        return [Part(block, rect.row, rect.col) for block, rect in pairs]
    parts, (_, rows, width) = [], experts.shape
    for block, rect in pairs:
        expert, up = divmod(int(block.storage_offset() - experts.storage_offset()) // (rows // 2 * width), 2)
        first = experts.storage_offset() + (expert * rows + (0 if up else INTERLEAVE)) * width
        moved = block.as_strided(block.shape, block.stride(), first)
        parts.append(Part(moved, rect.row, rect.col, int(block.stride(1) != 1)))
    return parts


class Placement:
    """Holds each of the rank's boxes, with the very bytes that were sent.

    Those in `live` are views of the model's own parameters, and `interleaved` has the `experts` of those that need
    one for `parts_of`. The rest are its host copy, in the memory of a host that `neighbours` ranks share.
    """

    def __init__(
        self,
        sharding: EngineSharding,
        rank: int,
        device: torch.device,
        live: Mapping[str, Sequence[Tensor]],
        neighbours: int = 1,
        interleaved: Mapping[str, Tensor] = {},
    ) -> None:
        self.sharding, self.rank, self.device = sharding, rank, device
        self.via_host = [index for index, spec in enumerate(sharding.specs) if spec.name not in live]
        host_copy = self._host_copy(neighbours)
        self.parts: list[Part] = []
        """One for each of the rank's needs."""
        self._spans: list[slice] = []
        """Each tensor's parts."""
        self._homes: dict[int, Sequence[Tensor]] = {}
        for index, ((name, shape, _), boxes) in enumerate(
            zip(sharding.specs, sharding.boxes[rank], strict=True)
        ):
            homes, first = live[name] if name in live else host_copy[index], len(self.parts)
            for box, home in zip(boxes, homes, strict=True):
                self.parts += parts_of(home, box, shape, interleaved.get(name))
            self._spans.append(slice(first, len(self.parts)))
            if name not in interleaved:
                self._homes[index] = homes
        self.first_need = sharding.spans[rank].start
        self.target_slices = sharding.target_slices[self.first_need : sharding.spans[rank].stop]
        self.sums: Sums | None = None
        """The checksums of the parts, while they hold a whole push. Those of tensors that it lacked are 0."""
        self.pushed: frozenset[int] = frozenset()
        """The tensors of that push."""
        self.readers: list[Future[None]] = []
        """The threads that read it for other engines, or for the kept copy."""
        self._described = describe(self.parts)
        self._measured: tuple[frozenset[int], Table] | None = None

    def tables(self, pieces: Sequence[Piece]) -> tuple[Table, Table]:
        """Where the pieces of a round are in its bytes, and where they belong here."""
        packed = describe_round(pieces, self.sharding.specs)
        packed[:, SLOT] = [piece.target_slice - self.first_need for piece in pieces]
        return Table(packed, self.device), Table(
            narrow(self._described[packed[:, SLOT]], packed), self.device
        )

    def piece(self, tensor: int, box: Box) -> Tensor:
        """One of the rank's boxes of a tensor, or any box of a tensor that it holds whole. It is not interleaved."""
        boxes, homes = self.sharding.boxes[self.rank][tensor], self._homes[tensor]
        return homes[boxes.index(box)] if box in boxes else homes[0][slices(box)]

    def write_tensors(self, tensors: NamedTensors) -> None:
        """Take the rank's boxes from whole tensors."""
        for name, tensor in tensors:
            self.write_parts(
                self.sharding.index[name], [part.data for part in self._own_parts(name, tensor)[1]]
            )

    def cut(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Copies of the rank's parts of a whole tensor, for `write_parts`."""
        return [part.data.clone() for part in self._own_parts(name, tensor)[1]]

    def write_parts(self, index: int, values: Sequence[Tensor]) -> None:
        for part, value in zip(self.parts[self._spans[index]], values, strict=True):
            part.write(value)

    def measure(self, tensors: frozenset[int]) -> Sums:
        """Checksum the parts of these tensors as they are now."""
        if self._measured is None or self._measured[0] != tensors:
            chosen = [
                number
                for number, target_slice in enumerate(self.target_slices)
                if target_slice.tensor in tensors
            ]
            self._measured = tensors, Table(self._described[chosen], self.device)
        sums = torch.zeros(len(self.target_slices), dtype=torch.int64, device=self.device)
        self._measured[1].add_checksums(sums)
        return sums.cpu().numpy()

    def expect(self, tensors: NamedTensors) -> Sums:
        """The checksums that the parts would have if they held these whole tensors, which are on the host."""
        sums = np.zeros(len(self.target_slices), np.int64)
        for name, tensor in tensors:
            span, values = self._own_parts(name, tensor)
            if values:
                sums[span] = checksums(values).numpy()
        return sums

    def _own_parts(self, name: str, tensor: Tensor) -> tuple[slice, list[Part]]:
        """The rank's parts of a whole tensor, and their place among its needs."""
        index, tensor = self.sharding.index[name], tensor.contiguous()
        boxes, shape = self.sharding.boxes[self.rank][index], self.sharding.specs[index].shape
        return self._spans[index], [
            part for box in boxes for part in parts_of(tensor[slices(box)], box, shape)
        ]

    def _host_copy(self, neighbours: int) -> dict[int, list[Tensor]]:
        specs, boxes = self.sharding.specs, self.sharding.boxes[self.rank]
        shapes = {index: [torch.Size(extent(box)) for box in boxes[index]] for index in self.via_host}
        total = sum(padded(s.numel() * itemsize(specs[i].dtype)) for i, each in shapes.items() for s in each)
        if self.device.type == "cuda" and total * neighbours > (room := buffers.host_room()):
            raise ConfigError(
                f"each rank needs {total / 2**30:.1f} GiB of pinned host memory for the weights that vLLM does not "
                f"hold as they are sent, and {room / neighbours / 2**30:.1f} GiB is available"
            )
        on_gpu, start = self.device.type == "cuda", 0
        memory = buffers.allocate_pinned(total) if on_gpu else buffers.allocate_on_host(total, neighbours)
        host_copy: dict[int, list[Tensor]] = {index: [] for index in shapes}
        for index, each in shapes.items():
            dtype = getattr(torch, specs[index].dtype)
            for shape in each:
                nbytes = shape.numel() * dtype.itemsize
                host_copy[index].append(memory[start : start + nbytes].view(dtype).view(shape))
                start += padded(nbytes)
        return host_copy


class Unpacker:
    """Checksums the rounds of one schedule, and writes them or their deltas to a placement. None waits for a GPU."""

    def __init__(self, schedule: Schedule, placement: Placement) -> None:
        self.schedule, self.placement = schedule, placement
        self._tables = [placement.tables(each.pieces) for each in schedule.rounds]

    def add_checksums(self, number: int, data: Tensor, sums: Tensor) -> None:
        self._tables[number][0].add_checksums(sums, data)

    def write(self, number: int, data: Tensor) -> None:
        packed, targets = self._tables[number]
        packed.copy_to(targets, data)

    def patch(self, number: int, changes: Tensor, sums: Tensor | None = None) -> None:
        """Write a round's changes. Given `sums`, write nothing, and add what they would do to the checksums."""
        packed, targets = self._tables[number]
        packed.patch(targets, changes, sums)
