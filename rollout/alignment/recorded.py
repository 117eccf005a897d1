"""The trajectories and the errors of a run that may not fit in memory."""

from __future__ import annotations

import bisect
import os
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rollout.storage.reader import headers_of, iter_trajectories
from rollout.storage.record import PartHeader, RecordedSync
from rollout.types import NUMBER_FIELDS, Trajectory

HELD_BYTES = 32 << 20
"""Of each kind of trajectory that a report keeps in memory: rescored or not, and with a finding or not."""
_BLOCK_BYTES = 16 << 20


def size_of(sample: Trajectory) -> int:
    """Roughly how many bytes it takes."""
    numbers = 8 * sum(len(sample._stored(name)) for name in NUMBER_FIELDS)
    details = 100 * sum(map(len, sample.top_logprobs)) + 200 * len(sample.kept_ids)
    experts = getattr(sample.routed_experts, "nbytes", 0) + sum(
        each.experts.nbytes for each in sample.rerouted
    )
    return 3000 + numbers + details + experts + sum(len(image.data) for image in sample.images)


class Record(Sequence[Trajectory]):
    """The rows of a file or a folder that `read` has given. Those that it does not hold are read again."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._parts: list[tuple[Path, str]] = []
        self.syncs: dict[str, list[RecordedSync]] = {}
        """By writer."""
        models: dict[str, None] = {}
        for file, found in headers_of(path):
            header = found or PartHeader()
            self._parts.append((file, header.writer_id))
            self.syncs.setdefault(header.writer_id, []).extend(header.syncs)
            models[header.model] = None
        self.models = list(filter(None, models))
        """The checkpoints that its services started from."""
        self.held: dict[int, Trajectory] = {}
        self._held_bytes, self._edges = Counter[Hashable](), [0]

    def read(self) -> Iterator[tuple[str, Trajectory]]:
        """Each row, after the id of its writer."""
        self._edges = [0]
        for file, writer in self._parts:
            self._edges.append(self._edges[-1])
            for sample in iter_trajectories(file):
                self._edges[-1] += 1
                yield writer, sample

    def read_again(self) -> Iterator[tuple[str, Trajectory]]:
        """The rows that `read` gave, and no later ones."""
        for number in range(len(self._edges) - 1):
            for sample in self._rows(number, 0):
                yield self._parts[number][1], sample

    def hold(self, position: int, sample: Trajectory, kind: Hashable) -> None:
        if self._held_bytes[kind] < HELD_BYTES:
            self._held_bytes[kind] += size_of(sample)
            self.held[position] = sample

    def __len__(self) -> int:
        return self._edges[-1]

    def __iter__(self) -> Iterator[Trajectory]:
        return (sample for _, sample in self.read_again())

    def __getitem__(self, index: Any) -> Any:
        if isinstance(position := range(len(self))[index], range):
            return [self[each] for each in position]
        if position in self.held:
            return self.held[position]
        number = bisect.bisect_right(self._edges, position) - 1
        return next(self._rows(number, position - self._edges[number]))

    def _rows(self, number: int, start: int) -> Iterator[Trajectory]:
        """A running stream may have added rows to the part since it was read."""
        file = self._parts[number][0]
        return islice(iter_trajectories(file), start, self._edges[number + 1] - self._edges[number])


class SpilledErrors(Sequence[np.ndarray]):
    """Each trajectory's errors, in a temporary file. One that was not rescored takes no room there."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lengths, self._offsets, self._size = array("q"), array("q"), 0

    def __setitem__(self, position: int, errors: np.ndarray) -> None:
        for column in (self._lengths, self._offsets):
            column.extend([-1] * (position + 1 - len(column)))
        self._lengths[position] = len(errors)
        if not np.isnan(errors).all():
            self._offsets[position], data = self._size, memoryview(errors.astype(np.float32).tobytes())
            self._size += len(data)
            while data:
                data = data[self._file.write(data) :]

    def blocks(self) -> Iterator[np.ndarray]:
        """All that were compared, among some NaNs, in no order."""
        return (self._read(offset, _BLOCK_BYTES) for offset in range(0, self._size, _BLOCK_BYTES))

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        length, offset = self._lengths[index], self._offsets[index]
        return np.full(length, np.nan, np.float32) if offset < 0 else self._read(offset, 4 * length)

    def _read(self, offset: int, size: int) -> np.ndarray:
        return np.frombuffer(os.pread(self._file.fileno(), size, offset), np.float32)


def error_blocks(errors: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The errors of all the tokens that were compared, in no order."""
    if isinstance(errors, SpilledErrors):
        blocks = errors.blocks()
    else:
        blocks = iter([np.concatenate([np.empty(0, np.float32), *errors])])
    return (block[~np.isnan(block)] for block in blocks)
