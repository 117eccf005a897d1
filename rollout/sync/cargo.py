"""The three kinds of push, as a receiving rank handles their rounds: staged, direct and delta."""

from __future__ import annotations

import torch
from torch import Tensor

from rollout.errors import SyncError
from rollout.sync import staging
from rollout.sync.placement import Unpacker
from rollout.sync.route import Round, Schedule
from rollout.sync.shares import Sums


class Direct:
    """Writes each round to the placement as it arrives. The engine must be paused."""

    def __init__(self, schedule: Schedule, unpacker: Unpacker, space: staging.Space) -> None:
        _check_room("a round", schedule.largest, space.buffers[0])
        self.schedule, self.unpacker = schedule, unpacker
        self._space, self._placement = space, unpacker.placement
        self._sums = torch.zeros(len(self._placement.parts), dtype=torch.int64, device=self._placement.device)

    def memory(self, number: int) -> Tensor:
        span = self.schedule.spans[number]
        return self._space.buffers[number % 2][: span.stop - span.start]

    def accept(self, number: int, data: Tensor) -> None:
        self.unpacker.add_checksums(number, data, self._sums)
        self.unpacker.write(number, data)

    def finish(self) -> Sums:
        return self._sums.cpu().numpy()

    def load(self) -> None:
        """Write whatever is not yet in the placement. The engine must be paused."""


class Staged(Direct):
    """Keeps the rounds in the image, end to end, so that each is one copy away from the GPU."""

    def __init__(
        self, schedule: Schedule, unpacker: Unpacker, space: staging.Space, image: Tensor | None
    ) -> None:
        super().__init__(schedule, unpacker, space)
        self._image = _check_room("staging", schedule.nbytes, image)
        self._in_place = self._image.device == self._placement.device

    def memory(self, number: int) -> Tensor:
        return self._image[self.schedule.spans[number]] if self._in_place else super().memory(number)

    def accept(self, number: int, data: Tensor) -> None:
        self.unpacker.add_checksums(number, data, self._sums)
        self._keep(number, data)

    def load(self) -> None:
        for number in range(len(self.schedule.rounds)):
            data = self.memory(number)
            if not self._in_place:
                data.copy_(self._image[self.schedule.spans[number]], non_blocking=True)
            self._write(number, data)

    def _keep(self, number: int, data: Tensor) -> None:
        if not self._in_place:
            self._image[self.schedule.spans[number]].copy_(data, non_blocking=True)

    def _write(self, number: int, data: Tensor) -> None:
        self.unpacker.write(number, data)


class Delta(Staged):
    """Keeps the changes in the image, or in a buffer if there is none. It takes no other memory, and never pauses for
    the transfer: the checksums that the weights will have are known before any is written."""

    def __init__(self, sizes: list[list[int]], unpacker: Unpacker, space: staging.Space, base: Sums) -> None:
        room = space.buffers[0] if space.image is None else space.image
        super().__init__(Schedule([Round([], each) for each in sizes]), unpacker, space, room)
        self._sums.copy_(torch.from_numpy(base))

    def accept(self, number: int, data: Tensor) -> None:
        self.unpacker.patch(number, data, self._sums)
        self._keep(number, data)

    def _write(self, number: int, data: Tensor) -> None:
        self.unpacker.patch(number, data)


def _check_room(what: str, needed: int, memory: Tensor | None) -> Tensor:
    if memory is None or needed > len(memory):
        reserved = 0 if memory is None else len(memory)
        raise SyncError(f"{what} needs {needed} bytes, and {reserved} were reserved", "check", "")
    return memory
