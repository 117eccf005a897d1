"""Receives one push on one rank. A thread receives and checksums while the worker does other things."""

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
from rollout.sync import staging
from rollout.sync.route import Schedule
from rollout.sync.shares import Corrupt, Sums
from rollout.sync.transports.member import GroupMember
from rollout.sync.transports.monitor import CHECK_S

T = TypeVar("T")

WINDOW = 64
"""How many rounds may be queued on the GPU. Decoding does not wait for them, so it is as many as leave the launches
well short of the depth at which CUDA blocks."""


class Cargo(Protocol):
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


class Inbox:
    """Runs the exchanges of one order, from `start` on.

    If `paced`, only `post` launches them. NCCL needs that while an engine of several ranks decodes: all its
    ranks must launch on our communicator between the same two steps. Otherwise a rank that waits for the whole
    device could wait for a round that a sibling will launch only after the next all-reduce.
    """

    def __init__(self, member: GroupMember, cargo: Cargo, paced: bool) -> None:
        self.member, self.cargo = member, cargo
        self.sums: Sums | None = None
        """Set once everything has arrived. What happens to the senders after that does not matter."""
        self.ended = threading.Event()
        """Set once this writes nothing more, other than through the channel."""
        self._paced, self._device = paced, member.channel.device
        self._rounds = len(cargo.schedule.rounds)
        self._launched = self._done = 0
        self._flying: deque[tuple[int, dist.Work, Tensor]] = deque()
        self._queued: deque[tuple[dist.Work, Callable[[], bool]]] = deque()
        self._started, self._news = threading.Event(), threading.Event()
        member.expect(self._rounds or 1)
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
            with staging.beside_decoding(self._device):
                self._post(count, 0)
        except _GroupBroke:
            pass

    def _post(self, count: int, unfinished: int) -> None:
        while self._launched < min(count, self._rounds):
            if len(self._flying) == 2:
                self._land()
            number, channel = self._launched, self.member.channel
            data = self.cargo.memory(number)
            work = self._guarded(lambda: channel.exchange(data, self.cargo.schedule.rounds[number].sizes))  # noqa: B023
            self._flying.append((number, work, data))
            self._launched += 1
            self.member.posted += 1
        while len(self._flying) > unfinished:
            self._land()

    def _land(self) -> None:
        number, work, data = self._flying.popleft()
        self._guarded(lambda: self.member.channel.follow(work))
        self.cargo.accept(number, data)
        self._queued.append((work, staging.mark(self._device)))
        self._news.set()

    def _guarded(self, call: Callable[[], T]) -> T:
        try:
            return call()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.member.broke(error)
            raise _GroupBroke from None

    def _receive(self) -> None:
        try:
            with staging.beside_decoding(self._device):
                try:
                    self._run()
                finally:
                    if self._launched and self.sums is None:
                        self._await_quiet()
        finally:
            self.ended.set()

    def _run(self) -> None:
        member = self.member
        try:
            while not self._started.wait(CHECK_S):
                member.check()
            while self._done < self._rounds:
                self._finish_round()
                self._done += 1
                if self._done < self._rounds:
                    member.advance()
            self.sums = self.cargo.finish()
            member.advance(self.sums.tobytes())
        except (_GroupBroke, SyncError):
            pass  # the member knows
        except Corrupt as error:
            member.fail(str(error), "verify")
        except Exception as error:  # noqa: BLE001 - it is this rank's own, and the senders are told so
            member.fail(one_line(error), "transfer")

    def _finish_round(self) -> None:
        if not self._paced:
            self._post(self._done + 2, self._done + 1 < self._rounds)
        while not self._queued:
            self.member.check()
            self._news.wait(CHECK_S)
            self._news.clear()
        work, reached = self._queued.popleft()
        self._guarded(lambda: self.member.channel.wait(work))
        self._guarded(lambda: self.member.channel.poll(reached))

    def _await_quiet(self) -> None:
        """Copies that are queued behind an aborted exchange still run."""
        channel = self.member.channel
        while not channel.quiet.wait(CHECK_S):
            if channel.abort_error:
                return
        staging.drain(self._device)
