"""Deltas: the 16-bit words of a round that differ from the last committed push.

A change travels as three words: two for its position in the receiver's round, and one for its new value.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.sync import checksum
from rollout.sync.placement import Unpacker
from rollout.sync.route import Piece, Route
from rollout.sync.shares import Corrupt

CHANGE_BYTES = 6
_ASTRAY = "a change of the delta is out of order, or outside the weights"
_WINDOW = 1 << 30
"""A storage is addressed in windows of this many words, so that an offset fits in 32 bits."""


class Changes(NamedTuple):
    """One sender's delta for one round."""

    data: Tensor
    sizes: list[int]
    """The bytes for each receiver."""


def _positions(changes: Tensor) -> Tensor:
    return (changes[:, 1].int() << 16) | (changes[:, 0].int() & 0xFFFF)


def address(changes: Tensor, route: Route, sender: int, number: int) -> Changes:
    """Renumber the changes of a sender's round for each receiver's. The result is in host memory."""
    sizes = [CHANGE_BYTES * len(changes)]
    if len(route.senders) > 1 or len(route.receivers) > 1:
        segments, positions = route.senders[sender].rounds[number].sizes, _positions(changes)
        starts = list(itertools.accumulate((nbytes // 2 for nbytes in segments), initial=0))
        cuts = torch.searchsorted(positions, positions.new_tensor(starts)).tolist()
        for receiver, schedule in enumerate(route.receivers):
            shift = sum(schedule.rounds[number].sizes[:sender]) // 2 - starts[receiver]
            positions[cuts[receiver] : cuts[receiver + 1]] += shift
        changes[:, 0], changes[:, 1] = positions.short(), (positions >> 16).short()
        sizes = [CHANGE_BYTES * (stop - start) for start, stop in itertools.pairwise(cuts)]
    return Changes(changes.reshape(-1).view(torch.uint8).cpu(), sizes)


class _Table(NamedTuple):
    """The pieces of one round, with those that land in the same storage together."""

    columns: Tensor
    """For each piece, in words: where it starts and stops in the round, its width, its offset and row stride in
    its storage, its first row and column in its tensor, and its need. The ninth row is 1 if a word is two elements, and
    the column is then in bytes."""
    runs: list[tuple[Tensor, int]]
    """Each storage's words, and how many pieces it has."""


Runs = list[tuple[Tensor, int]]
"""Storages, and how many of a round's changes each takes."""
_Resolved = tuple[Tensor, Tensor, list[int]]
"""The changes' offsets and values in the order of the table, and how many each of its runs has."""


def _by_run(by_piece: list[int], table: _Table) -> list[int]:
    counts = iter(by_piece)
    return [sum(itertools.islice(counts, pieces)) for _, pieces in table.runs]


def _addresses(runs: Runs) -> NDArray[np.int64]:
    return np.array([words.data_ptr() for words, _ in runs], np.int64)


class Patcher:
    """Applies deltas to a placement. All the arithmetic is done while the engine still decodes."""

    def __init__(self, unpacker: Unpacker) -> None:
        self._placement = unpacker.placement
        rounds = zip(unpacker.schedule.rounds, unpacker.targets, strict=True)
        self._tables = [self._table(each.pieces, targets) for each, targets in rounds]
        self._large = unpacker.schedule.nbytes >= checksum.HOST_KERNEL_BYTES
        self._has_bytes = any(table.columns[8].any() for table in self._tables)
        rects = [piece.rect for each in unpacker.schedule.rounds for piece in each.pieces]
        self._keys = max((max(rect.row + rect.rows, 4 * (rect.col + rect.cols)) for rect in rects), default=0)

    @staticmethod
    def compile() -> None:
        """Compile the host kernels now, and not in the first delta's pause."""
        from rollout.sync import host_kernels

        offsets, values, counts = (np.empty(0, kind) for kind in (np.int32, np.int16, np.int64))
        changes, pieces, keys = values.reshape(0, 3), offsets.reshape(8, 0), (counts, offsets)
        host_kernels.resolve(changes, pieces, counts, keys, counts, (offsets, values, counts))
        host_kernels.scatter(counts, counts, offsets, values)

    def resolve(self, number: int, data: Tensor, sums: Tensor) -> Runs:
        """Add a round's effect to `sums`, and rewrite `data` as the offsets and values that `apply` takes."""
        if not len(data):
            return []
        changes = data.to(self._placement.device).view(torch.int16).view(-1, 3)
        table = self._tables[number]
        resolve = (
            self._resolve_on_host if self._large and changes.is_cpu and not self._has_bytes else self._resolve
        )
        offsets, values, counts = resolve(changes, table, sums)
        if sum(counts) != len(changes):
            raise Corrupt(_ASTRAY)
        data[: 4 * len(offsets)].view(torch.int32).copy_(offsets)
        data[4 * len(offsets) :].view(torch.int16).copy_(values)
        return [(words, count) for (words, _), count in zip(table.runs, counts, strict=True) if count]

    def _resolve(self, changes: Tensor, table: _Table, sums: Tensor) -> _Resolved:
        device, positions, (columns, runs) = changes.device, _positions(changes), table
        if not (positions[1:] > positions[:-1]).all():
            raise Corrupt(_ASTRAY)
        firsts, stops = torch.searchsorted(positions, columns[:2])
        counts = stops - firsts
        ends, piece = counts.cumsum(0), torch.repeat_interleave(counts)
        order = torch.arange(len(piece), device=device) + (firsts - (ends - counts))[piece]
        start, _, width, offset, stride, row, col, _, halved = columns[:, piece]
        within, values = positions[order] - start, changes[order, 2]
        rows, cols = within // width, within % width
        offsets = offset + rows * stride + cols

        by_run = _by_run(counts.tolist(), table)
        spots = zip(runs, offsets.split(by_run), strict=True)
        old = torch.cat([words[at.to(words.device)].to(device) for (words, _), at in spots])
        row_keys, col_keys = checksum.keys(self._keys, device)
        moved = (values.long() - old) * col_keys[col + cols]
        if self._has_bytes:
            pairs = values.contiguous().view(torch.int8).long() - old.view(torch.int8)
            keys = col_keys[(col + 2 * cols)[:, None] + torch.arange(2, device=device)]
            moved = (pairs.view(-1, 2) * keys).sum(1).where(halved > 0, moved)
        moved *= row_keys[row + rows]
        totals = torch.cat([ends.new_zeros(1), moved.cumsum(0)])
        sums.index_add_(0, columns[7].long(), totals[ends] - totals[ends - counts])
        return offsets, values, by_run

    def _resolve_on_host(self, changes: Tensor, table: _Table, sums: Tensor) -> _Resolved:
        from rollout.sync import host_kernels

        offsets, values = np.empty(len(changes), np.int32), np.empty(len(changes), np.int16)
        keys = tuple(each.numpy() for each in checksum.keys(self._keys, sums.device))
        storages = np.repeat(_addresses(table.runs), [pieces for _, pieces in table.runs])
        found = offsets, values, (counts := np.zeros(len(storages), np.int64))
        if not host_kernels.resolve(
            changes.numpy(), table.columns[:8].numpy(), storages, keys, sums.numpy(), found
        ):
            raise Corrupt(_ASTRAY)
        return torch.from_numpy(offsets), torch.from_numpy(values), _by_run(counts.tolist(), table)

    def apply(self, data: Tensor, runs: Runs) -> None:
        if not runs:
            return
        data, counts = data.to(self._placement.device, non_blocking=True), [count for _, count in runs]
        offsets, values = data[: 4 * sum(counts)].view(torch.int32), data[4 * sum(counts) :].view(torch.int16)
        if self._large and data.is_cpu:
            from rollout.sync import host_kernels

            return host_kernels.scatter(_addresses(runs), np.array(counts), offsets.numpy(), values.numpy())
        for (words, _), at, new in zip(runs, offsets.long().split(counts), values.split(counts), strict=True):
            words.scatter_(0, at.to(words.device), new.to(words.device))

    def _table(self, pieces: Sequence[Piece], targets: Sequence[Tensor]) -> _Table:
        windows: defaultdict[tuple[torch.UntypedStorage, int], list[list[int]]] = defaultdict(list)
        for piece, target in zip(pieces, targets, strict=True):
            size, rect, start = target.element_size(), piece.rect, piece.start // 2
            spans = int(target.storage_offset()), target.stride(0) if rect.rows > 1 else 0, rect.cols
            first, stride, width = (elements * size // 2 for elements in spans)
            window, offset = divmod(first, _WINDOW)
            if any(elements * size % 2 for elements in spans) or offset + rect.rows * stride + width >= 2**31:
                raise Corrupt(f"{self._placement.shares.specs[piece.tensor].name} cannot take a delta")
            place = [
                offset,
                stride,
                rect.row,
                rect.col * max(size // 2, 1),
                piece.need - self._placement.first_need,
            ]
            windows[target.untyped_storage(), window].append(
                [start, start + rect.rows * width, width, *place, size == 1]
            )
        runs = [
            (
                torch.empty(0, dtype=torch.int16, device=storage.device).set_(storage)[window * _WINDOW :],
                len(rows),
            )
            for (storage, window), rows in windows.items()
        ]
        table = torch.tensor(list(itertools.chain(*windows.values())), dtype=torch.int32).view(-1, 9)
        return _Table(table.T.contiguous().to(self._placement.device), runs)
