"""Receives one set of weights on one rank. A thread receives and verifies while the worker does other things."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

from rollout.common.threads import spawn
from rollout.errors import SyncError, one_line
from rollout.sync.buckets import CorruptBucket, verify
from rollout.sync.manifest import WeightManifest
from rollout.sync.staging import Space
from rollout.sync.transports.member import GroupMember
from rollout.sync.transports.monitor import BEAT_S

_WINDOW = 64
"""The most broadcasts in flight, well below the depth at which a CUDA launch blocks."""


class BucketReceiver:
    """Receives and verifies the buckets of one manifest.

    If `staged`, they go into the space's image. Otherwise they wait in its buffers for `take`.

    If `paced`, only `post` launches broadcasts. NCCL needs that while the engine decodes: all its ranks
    must launch on our communicator between the same two steps, or two communicators can deadlock.
    """

    def __init__(
        self, member: GroupMember, manifest: WeightManifest, space: Space, staged: bool, paced: bool
    ) -> None:
        check_room(manifest, space, staged, member.name)
        self.member, self.manifest = member, manifest
        self._space, self._staged, self._paced = space, staged, paced
        self._buckets = manifest.buckets
        self._posted = self.verified = self._released = 0
        self._flying: deque[tuple[dist.Work, torch.Tensor]] = deque()
        self._ready: deque[torch.Tensor] = deque()
        self._free = list(space.buffers)
        self._held: dict[int, torch.Tensor] = {}
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        device = member.channel.device
        self._stream: Any = torch.cuda.Stream(device) if device.type == "cuda" else None
        member.expect(len(self._buckets))
        spawn("receive", self._receive)

    def finished(self) -> bool:
        """Whether every bucket is verified. What happens to the sender after that does not matter."""
        failed = self.member.failure is not None
        if self.verified == len(self._buckets):
            return True
        if failed:
            self.member.check()
        return False

    def room(self) -> int:
        """How many buckets, counted from the first, could have been posted by now."""
        with self._changed:
            count, free = self._posted, len(self._free)
            while count < min(len(self._buckets), self.verified + _WINDOW):
                free -= not self._in_place(count)
                if free < 0:
                    break
                count += 1
            return count

    def post(self, count: int) -> None:
        """Launch broadcasts until `count` buckets are posted. It must not exceed `room()`."""
        with self._changed, self._on_stream():
            while self._posted < count and self.member.failure is None:
                index = self._posted
                size = self._buckets[index].nbytes
                data = self._home(index) if self._in_place(index) else self._free[-1][:size]
                try:
                    self._flying.append((self.member.channel.broadcast(data), data))
                except RuntimeError as error:
                    self.member.broke(error)
                    return
                if not self._in_place(index):
                    self._held[index] = self._free.pop()
                self._posted += 1
                self.member.posted += 1
                self._changed.notify_all()

    def take(self, timeout_s: float) -> torch.Tensor | None:
        """The next verified bucket's bytes, valid until `release`, or None if it is not here yet."""
        with self._changed:
            if self._changed.wait_for(lambda: self._ready or self.member.failure, timeout_s) and self._ready:
                return self._ready.popleft()
        self.finished()
        return None

    def release(self) -> None:
        with self._changed:
            if (buffer := self._held.pop(self._released, None)) is not None:
                self._free.append(buffer)
            self._released += 1
            if not self._paced:
                self.post(self.room())

    def abandon(self) -> None:
        """Leave the group, unless every bucket has arrived. Writes to the space end once `channel.quiet` is set."""
        if self.verified < len(self._buckets):
            with self._writing:
                self.member.close()

    def _keeps(self, index: int) -> bool:
        turn, ranks = self._space.share
        return self._staged and index % ranks == turn

    def _in_place(self, index: int) -> bool:
        image = self._space.image
        return self._keeps(index) and image is not None and image.device == self._space.buffers[0].device

    def _home(self, index: int) -> torch.Tensor:
        assert self._space.image is not None
        bucket = self._buckets[index]
        return self._space.image[bucket.start : bucket.start + bucket.nbytes]

    def _on_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _receive(self) -> None:
        try:
            if self._stream is not None:
                torch.cuda.set_device(self._stream.device)
            if not self._paced:
                with self._changed:
                    self.post(self.room())
            with self._on_stream():
                for index in range(len(self._buckets)):
                    if (data := self._arrival()) is None:
                        return
                    self._accept(index, data)
        except CorruptBucket as error:
            self.member.fail(f"{error}: it was damaged on the way, or changed during the sync", "verify")
        except Exception as error:  # noqa: BLE001 - reported to the worker and the sender
            self.member.fail(one_line(error), "transfer")

    def _arrival(self) -> torch.Tensor | None:
        with self._changed:
            while not self._flying:
                if self.member.failure is not None:
                    return None
                self._changed.wait(BEAT_S)
            work, data = self._flying.popleft()
        try:
            self.member.channel.wait(work)
        except RuntimeError as error:
            self.member.broke(error)
            return None
        return data

    def _accept(self, index: int, data: torch.Tensor) -> None:
        if self._keeps(index) or not self._staged:  # otherwise another rank verifies the shared copy
            verify(self.manifest, self._buckets[index], data)
        if self._keeps(index) and not self._in_place(index):
            with self._writing:
                self.member.check()
                self._home(index).copy_(data)
        with self._changed:
            self.verified += 1
            self.member.advance()
            if self._staged:
                self.release()
            else:
                self._ready.append(data)
                self._changed.notify_all()


def check_room(manifest: WeightManifest, space: Space, staged: bool, name: str) -> None:
    """Refuse a manifest that needs more than was reserved."""
    needs = [("a bucket", max(bucket.nbytes for bucket in manifest.buckets), len(space.buffers[0]))]
    if staged:
        needs.append(("staging", manifest.file_bytes, 0 if space.image is None else len(space.image)))
    for what, needed, reserved in needs:
        if needed > reserved:
            raise SyncError(f"{what} needs {needed} bytes, and {reserved} were reserved", "check", name)
