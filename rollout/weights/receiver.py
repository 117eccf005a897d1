"""One engine rank's side of the data: receiving a sync, sending its share to a peer, and loading the kept copy."""

from __future__ import annotations

import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import torch
import xxhash

from rollout.common.threads import spawn
from rollout.errors import SyncError
from rollout.protocol.manifest import WeightManifest
from rollout.weights import buffers, kept_copy, receive_loop
from rollout.weights.packer import Outbox
from rollout.weights.placement import Placement, Unpacker, digest_of
from rollout.weights.plan import Holding, Schedule, plan_route
from rollout.weights.receive_loop import Inbox
from rollout.weights.sharding import Corrupt, Sums
from rollout.weights.transports.group import POLL_S
from rollout.weights.transports.monitor import Order
from rollout.weights.transports.receiver import GroupMember
from rollout.weights.transports.rendezvous import Hub
from rollout.weights.transports.sender import Sender

_BORROWER = "the borrower"


class Intake:
    """Staged pushes and deltas arrive unasked, once it has joined. Nothing is written before `admit` or `load`."""

    def __init__(self, placement: Placement, space: buffers.Space, name: str) -> None:
        self.placement, self.space, self.name = placement, space, name
        self.member: GroupMember | None = None
        self.loaded_bytes = 0
        """What arrived of the last push that was loaded."""
        self._prepared: tuple[str, Unpacker] | None = None
        """For the last schedule, by its name."""
        self._push: tuple[str, receive_loop.Direct, Inbox] | None = None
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
            buffers.drain(placement.device)
            placement.sums, placement.pushed = inbox.sums, content.unpacker.schedule.tensors
            self.loaded_bytes = content.schedule.nbytes

    def _inbox(self, key: str) -> Inbox | None:
        push = self._push
        return push[2] if push is not None and push[0] == key else None

    def _on_order(self, member: GroupMember, order: Order, fetch: Callable[[], bytes]) -> None:
        with buffers.beside_decoding(self.placement.device):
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

    def _cargo(self, order: Order, unpacker: Unpacker) -> receive_loop.Direct:
        base = self.placement.sums
        if order.kind == "direct":
            return receive_loop.Direct(unpacker.schedule, unpacker, self.space)
        if order.kind == "staged":
            return receive_loop.Staged(unpacker.schedule, unpacker, self.space, self.space.image)
        if base is None or digest_of(base) != order.base:
            raise Corrupt("it does not hold the base of the delta")
        try:
            return receive_loop.Delta(order.sizes, unpacker, self.space, base)
        except torch.OutOfMemoryError:  # a refusal, after which the trainer sends everything
            raise Corrupt("it has no memory for the delta") from None


def lend(
    placement: Placement, key: str, name: str, host: str, bucket_bytes: int, timeout_s: float
) -> dict[str, Any]:
    """Start to offer the placement as the direct push `key`, and return the invitation.

    It uses gloo, so it makes no communicator beside the engine's own. A sync may change the weights under it,
    which the borrower's checksums then show.

    It goes to the same rank of an engine that lacks the weights, while this one decodes.
    """
    if placement.sums is None:
        raise SyncError("it holds no pushed weights", "restore", name)
    hub = Hub(host)
    sender = Sender(hub.address, 0, 1, buffers.HOST, timeout_s, name)
    invitation = sender.invite(_BORROWER, [_BORROWER], "gloo", key)

    def send() -> None:
        shares, rank = placement.shares, placement.rank
        needs = zip(placement.needs, placement.parts, strict=True)
        held = [
            (Holding(need.tensor, need.rect), part) for need, part in needs if need.tensor in placement.pushed
        ]
        holdings = [holding for holding, _ in held]
        try:
            route = plan_route(shares, [holdings], bucket_bytes, only=rank)
            order = Order(key, "direct", f"schedule/{secrets.token_hex(8)}")
            sender.store.set(order.schedule, route.receivers[0].encode())
            outbox = Outbox(shares, route, 0, holdings, buffers.HOST, shadowed=False)
            outbox.begin(part.read() for _, part in held)
            sender.connect([_BORROWER], dict)
            with buffers.beside_decoding(placement.device):
                sender.send([_BORROWER], [order], outbox.schedule.sizes, outbox.round, dict)
        finally:
            sender.drop([_BORROWER])
            hub.close()

    placement.loans = [loan for loan in placement.loans if not loan.done()] + [spawn("lend", send)]
    return invitation


def load_kept(placement: Placement, paths: Sequence[str], manifest: WeightManifest) -> Iterator[None]:
    """Write the files to the placement. It yields often, so that the caller can stop.

    The caller holds the resulting checksums against the manifest.
    """
    placement.sums = None
    for path in paths:
        with open(path, "rb") as file:
            yield from _load_file(placement, file)
    placement.pushed = frozenset(placement.shares.index[spec.name] for spec in manifest.specs)
    placement.sums = placement.measure(placement.pushed)


def _load_file(placement: Placement, file: BinaryIO) -> Iterator[None]:
    """Reads only this rank's segment of each round."""
    prelude, rank = kept_copy.Prelude.decode(file.read(kept_copy.PRELUDE_BYTES)), placement.rank
    if prelude.shares != placement.shares.fingerprint:
        raise Corrupt("it was written for engines that divide the weights in another way")
    end = kept_copy.DATA_START + prelude.data_bytes + prelude.schedule_bytes
    if (size := os.fstat(file.fileno()).st_size) < end:
        raise Corrupt(f"a file holds {size} bytes, not {end}")
    file.seek(kept_copy.DATA_START + prelude.data_bytes)
    if xxhash.xxh3_64_intdigest(table := file.read(prelude.schedule_bytes)) != prelude.schedule_checksum:
        raise Corrupt("its schedule does not match its checksum")
    schedule = Schedule.decode(table)
    buffer = buffers.allocate(schedule.largest, buffers.HOST)
    for (pieces, sizes), span in zip(schedule.rounds, schedule.spans, strict=True):
        if ours := [piece for piece in pieces if piece.peer == rank]:
            start, segment = sum(sizes[:rank]), buffer[: sizes[rank]]
            file.seek(kept_copy.DATA_START + span.start + start)
            file.readinto(segment.numpy().data)  # type: ignore[attr-defined]
            packed, targets = placement.tables([piece._replace(start=piece.start - start) for piece in ours])
            packed.copy_to(targets, segment.to(placement.device))
        yield
