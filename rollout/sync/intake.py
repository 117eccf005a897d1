"""One rank's receiving end, from joining a group to writing its placement. It knows nothing of vLLM."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rollout.errors import SyncError
from rollout.sync import cargo, staging
from rollout.sync.inbox import Inbox
from rollout.sync.placement import Placement, Unpacker, digest_of
from rollout.sync.route import Schedule
from rollout.sync.shares import Corrupt, Sums
from rollout.sync.transports.channel import POLL_S
from rollout.sync.transports.member import GroupMember
from rollout.sync.transports.monitor import Order


class Intake:
    """Staged pushes and deltas arrive unasked, once it has joined. Nothing is written before `admit` or `load`."""

    def __init__(self, placement: Placement, space: staging.Space, name: str) -> None:
        self.placement, self.space, self.name = placement, space, name
        self.member: GroupMember | None = None
        self.loaded_bytes = 0
        """What arrived of the last push that was loaded."""
        self._prepared: tuple[str, Unpacker] | None = None
        """For the last schedule, by its name."""
        self._push: tuple[str, cargo.Direct, Inbox] | None = None
        self._admitted: str | None = None
        self._lock = threading.Lock()

    def join(
        self, invitation: Mapping[str, Any], receiver: int, paced: bool = False, blocked_s: float = math.inf
    ) -> None:
        """Call it only once `leave` has returned True."""
        self.member = GroupMember(
            invitation, receiver, self.name, self.placement.device, self._on_order, paced, blocked_s
        )

    def joined_member(self) -> GroupMember:
        if self.member is None:
            raise SyncError("it is in no group", "join", self.name)
        return self.member

    def open_now(self) -> None:
        """Open an NCCL group, and block until that is done. The member's deadlines end the wait."""
        member = self.joined_member()
        member.open()
        while not member.joined():
            time.sleep(POLL_S)

    def leave(self, wait_s: float = 0) -> bool:
        """Leave the group and forget its push. Returns whether nothing can write to the space any more."""
        if (member := self.member) is None:
            return True
        with self._lock:
            member.close()
            self._admitted = None
        quiet = member.channel.quiet.wait(wait_s) and (self._push is None or self._push[2].ended.wait(wait_s))
        if cause := member.channel.abort_error:
            raise SyncError(f"its last group could not be aborted: {cause}", "abort", self.name)
        if quiet:
            self.member = self._push = None
        return quiet

    def admit(self, key: str) -> None:
        """Let the direct push `key` write to the placement."""
        with self._lock:
            self.placement.sums, self._admitted = None, key
            if inbox := self._inbox(key):
                inbox.start()

    def pace(self, key: str, count: int) -> int | None:
        """Post up to `count` rounds of a paced push. Returns how many may be posted next, or None if none is left."""
        (member := self.joined_member()).between_steps()
        if not member.paced:
            return None
        if (inbox := self._inbox(key)) is None:
            return 0
        inbox.post(count)
        return None if inbox.all_posted else inbox.room()

    def arrived(self, key: str, wait_s: float = 0) -> Sums | None:
        """The checksums of a push that has arrived whole, or None. Raises if it never will."""
        member = self.joined_member()
        if inbox := self._inbox(key):
            inbox.ended.wait(wait_s)
        elif wait_s:
            time.sleep(POLL_S)
        failed = member.failure is not None
        if inbox is not None and inbox.sums is not None:
            return inbox.sums
        if failed:
            member.check()
        return None

    def load(self, key: str) -> None:
        """Write a push that has arrived to the placement."""
        with self._lock:
            if self._push is None or (inbox := self._inbox(key)) is None or inbox.sums is None:
                raise SyncError("it no longer holds the pushed weights", "load", self.name)
            content, placement = self._push[1], self.placement
            placement.sums = None
            content.load()
            staging.drain(placement.device)
            placement.sums, placement.pushed = inbox.sums, content.unpacker.schedule.tensors
            self.loaded_bytes = content.schedule.nbytes

    def _inbox(self, key: str) -> Inbox | None:
        push = self._push
        return push[2] if push is not None and push[0] == key else None

    def _on_order(self, member: GroupMember, order: Order, fetch: Callable[[], bytes]) -> None:
        with staging.beside_decoding(self.placement.device):
            try:
                if self._prepared is None or self._prepared[0] != order.schedule:
                    self._prepared = order.schedule, Unpacker(Schedule.decode(fetch()), self.placement)
                content = self._cargo(order, self._prepared[1])
            except Corrupt as error:
                raise SyncError(str(error), "verify", self.name) from None
        with self._lock:
            member.check()
            direct = order.kind == "direct"
            inbox = Inbox(member, content, member.paced and not direct)
            self._push = order.key, content, inbox
            if not direct:
                member.between_steps()
            if not direct or self._admitted == order.key:
                inbox.start()

    def _cargo(self, order: Order, unpacker: Unpacker) -> cargo.Direct:
        base = self.placement.sums
        if order.kind == "direct":
            return cargo.Direct(unpacker.schedule, unpacker, self.space)
        if order.kind == "staged":
            return cargo.Staged(unpacker.schedule, unpacker, self.space, self.space.image)
        if base is None or digest_of(base) != order.base:
            raise Corrupt("it does not hold the base of the delta")
        try:
            return cargo.Delta(order.sizes, unpacker, self.space, base)
        except torch.OutOfMemoryError:  # a refusal, after which the trainer sends everything
            raise Corrupt("it has no memory for the delta") from None
