"""The thread that receives one push on one rank, and what it does with each round: stage, load or patch."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.common.threads import spawn
from rollout.errors import SyncError, one_line
from rollout.weights import buffers
from rollout.weights.placement import Unpacker
from rollout.weights.plan import Round, Schedule
from rollout.weights.sharding import Corrupt, Sums
from rollout.weights.transports.monitor import CHECK_S
from rollout.weights.transports.receiver import ReceiverEndpoint

T = TypeVar("T")

WINDOW = 64
"""How many rounds may be queued on the GPU. Decoding does not wait for them, so it is as many as leave the launches
well short of the depth at which CUDA blocks."""


class BucketSink(Protocol):
    """What one kind of push does with its rounds."""

    schedule: Schedule

    def memory(self, number: int) -> Tensor:
        """Where a round arrives. It may be the memory of the round before the last."""

    def accept(self, number: int, data: Tensor) -> None:
        """Deal with a round that has arrived, without waiting for a GPU."""

    def finish(self) -> Sums:
        """The checksums that the rank's share will have."""


class _GroupBroke(Exception):
    """The backend raised, which is not necessarily this rank's fault."""


class ReceiveLoop:
    """Runs the exchanges of one order, from `start` on.

    If `paced`, only `post` launches them. NCCL needs that while an engine of several ranks decodes: all its
    ranks must launch on our communicator between the same two steps. Otherwise a rank that waits for the whole
    device could wait for a round that a sibling will launch only after the next all-reduce.
    """

    def __init__(self, endpoint: ReceiverEndpoint, sink: BucketSink, paced: bool) -> None:
        self.endpoint, self.sink = endpoint, sink
        self.sums: Sums | None = None
        """Set once everything has arrived. What happens to the senders after that does not matter."""
        self.ended = threading.Event()
        """Set once this writes nothing more, other than through the group."""
        self._paced, self._device = paced, endpoint.group.device
        self._rounds = len(sink.schedule.rounds)
        self._launched = self._done = 0
        self._flying: deque[tuple[int, dist.Work, Tensor]] = deque()
        self._queued: deque[tuple[dist.Work, Callable[[], bool]]] = deque()
        self._started, self._news = threading.Event(), threading.Event()
        endpoint.expect(self._rounds or 1)
        spawn("receive", self._receive)

    def start(self) -> None:
        self._started.set()

    def room(self) -> int:
        """How many rounds, counted from the first, may be posted by now."""
        return min(self._done + WINDOW, self._rounds)

    @property
    def all_posted(self) -> bool:
        return self._launched == self._rounds

    def post(self, count: int) -> None:
        """Launch rounds until `count` are posted. Under NCCL this does not block."""
        try:
            with buffers.beside_decoding(self._device):
                self._post(count, 0)
        except _GroupBroke:
            pass

    def _post(self, count: int, unfinished: int) -> None:
        while self._launched < min(count, self._rounds):
            if len(self._flying) == 2:
                self._land()
            number, group = self._launched, self.endpoint.group
            data = self.sink.memory(number)
            work = self._guarded(lambda: group.exchange(data, self.sink.schedule.rounds[number].sizes))  # noqa: B023
            self._flying.append((number, work, data))
            self._launched += 1
            self.endpoint.posted += 1
        while len(self._flying) > unfinished:
            self._land()

    def _land(self) -> None:
        number, work, data = self._flying.popleft()
        self._guarded(lambda: self.endpoint.group.follow(work))
        self.sink.accept(number, data)
        self._queued.append((work, buffers.mark(self._device)))
        self._news.set()

    def _guarded(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.endpoint.broke(error)
            raise _GroupBroke from None

    def _receive(self) -> None:
        try:
            with buffers.beside_decoding(self._device):
                try:
                    self._run()
                finally:
                    if self._launched and self.sums is None:
                        self._await_quiet()
        finally:
            self.ended.set()

    def _run(self) -> None:
        endpoint = self.endpoint
        try:
            while not self._started.wait(CHECK_S):
                endpoint.check()
            while self._done < self._rounds:
                self._finish_round()
                self._done += 1
                if self._done < self._rounds:
                    endpoint.advance()
            self.sums = self.sink.finish()
            endpoint.advance(self.sums.tobytes())
        except (_GroupBroke, SyncError):
            pass  # the member knows
        except Corrupt as error:
            endpoint.fail(str(error), "verify")
        except Exception as error:  # noqa: BLE001 - it is this rank's own, and the senders are told so
            endpoint.fail(one_line(error), "transfer")

    def _finish_round(self) -> None:
        if not self._paced:
            self._post(self._done + 2, self._done + 1 < self._rounds)
        while not self._queued:
            self.endpoint.check()
            self._news.wait(CHECK_S)
            self._news.clear()
        work, reached = self._queued.popleft()
        self._guarded(lambda: self.endpoint.group.wait(work))
        self._guarded(lambda: self.endpoint.group.poll(reached))

    def _await_quiet(self) -> None:
        """Copies that are queued behind an aborted exchange still run."""
        group = self.endpoint.group
        while not group.quiet.wait(CHECK_S):
            if group.abort_error:
                return
        buffers.drain(self._device)


class DirectSink:
    """Writes each round to the placement as it arrives. The engine must be paused."""

    def __init__(self, schedule: Schedule, unpacker: Unpacker, space: buffers.Space) -> None:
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


class StagedSink(DirectSink):
    """Keeps the rounds in the image, end to end, so that each is one copy away from the GPU."""

    def __init__(
        self, schedule: Schedule, unpacker: Unpacker, space: buffers.Space, staging_buffer: Tensor | None
    ) -> None:
        super().__init__(schedule, unpacker, space)
        self._staging_buffer = _check_room("staging", schedule.nbytes, staging_buffer)
        self._in_place = self._staging_buffer.device == self._placement.device

    def memory(self, number: int) -> Tensor:
        return self._staging_buffer[self.schedule.spans[number]] if self._in_place else super().memory(number)

    def accept(self, number: int, data: Tensor) -> None:
        self.unpacker.add_checksums(number, data, self._sums)
        self._keep(number, data)

    def load(self) -> None:
        for number in range(len(self.schedule.rounds)):
            data = self.memory(number)
            if not self._in_place:
                data.copy_(self._staging_buffer[self.schedule.spans[number]], non_blocking=True)
            self._write(number, data)

    def _keep(self, number: int, data: Tensor) -> None:
        if not self._in_place:
            self._staging_buffer[self.schedule.spans[number]].copy_(data, non_blocking=True)

    def _write(self, number: int, data: Tensor) -> None:
        self.unpacker.write(number, data)


class DeltaSink(StagedSink):
    """Keeps the changes in the image, or in a buffer if there is none. It takes no other memory, and never pauses for
    the transfer: the checksums that the weights will have are known before any is written."""

    def __init__(self, sizes: list[list[int]], unpacker: Unpacker, space: buffers.Space, base: Sums) -> None:
        room = space.buffers[0] if space.staging_buffer is None else space.staging_buffer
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
