"""One engine rank's side of the data: receiving a sync, sending its share to a peer, and the kept copy."""

from __future__ import annotations

import contextlib
import math
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, BinaryIO

import torch
import xxhash

from rollout.common.threads import spawn
from rollout.errors import SyncError
from rollout.protocol.manifest import WeightManifest
from rollout.weights import buffers, kept_copy, receive_loop
from rollout.weights.packer import BucketPacker
from rollout.weights.placement import Placement, Unpacker, digest_of
from rollout.weights.plan import Round, Schedule, SourceSlice, TransferPlan, plan_transfer
from rollout.weights.receive_loop import ReceiveLoop
from rollout.weights.sharding import Corrupt, Sums
from rollout.weights.transports.group import POLL_S
from rollout.weights.transports.monitor import TransferHeader
from rollout.weights.transports.receiver import ReceiverEndpoint
from rollout.weights.transports.rendezvous import RendezvousServer
from rollout.weights.transports.sender import SenderGroups

_PEER = "the peer"


class WeightReceiver:
    """Staged pushes and deltas arrive unasked, once it has joined. Nothing is written before `admit` or `load`."""

    def __init__(self, placement: Placement, space: buffers.Space, name: str) -> None:
        self.placement, self.space, self.name = placement, space, name
        self.endpoint: ReceiverEndpoint | None = None
        self.loaded_bytes = 0
        """What arrived of the last push that was loaded."""
        self._prepared: tuple[str, Unpacker] | None = None
        """For the last schedule, by its name."""
        self._push: tuple[str, receive_loop.DirectSink, ReceiveLoop] | None = None
        self._admitted: str | None = None
        self._lock = threading.Lock()

    def join(
        self, invitation: Mapping[str, Any], receiver: int, paced: bool = False, blocked_s: float = math.inf
    ) -> None:
        """Call it only once `leave` has returned True."""
        self.endpoint = ReceiverEndpoint(
            invitation, receiver, self.name, self.placement.device, self._on_header, paced, blocked_s
        )

    def joined_endpoint(self) -> ReceiverEndpoint:
        if self.endpoint is None:
            raise SyncError("it is in no group", "join", self.name)
        return self.endpoint

    def open_now(self) -> None:
        """Open an NCCL group, and block until that is done. The member's deadlines end the wait."""
        endpoint = self.joined_endpoint()
        endpoint.open()
        while not endpoint.joined():
            time.sleep(POLL_S)

    def leave(self, wait_s: float = 0) -> bool:
        """Leave the group and forget its push. Returns whether nothing can write to the space any more."""
        if (endpoint := self.endpoint) is None:
            return True
        with self._lock:
            endpoint.close()
            self._admitted = None
        quiet = endpoint.group.quiet.wait(wait_s) and (self._push is None or self._push[2].ended.wait(wait_s))
        if cause := endpoint.group.abort_error:
            raise SyncError(f"its last group could not be aborted: {cause}", "abort", self.name)
        if quiet:
            self.endpoint = self._push = None
        return quiet

    def admit(self, key: str) -> None:
        """Let the direct push `key` write to the placement."""
        with self._lock:
            self.placement.sums, self._admitted = None, key
            if loop := self._loop(key):
                loop.start()

    def pace(self, key: str, count: int) -> int | None:
        """Post up to `count` rounds of a paced push. Returns how many may be posted next, or None if none is left."""
        (endpoint := self.joined_endpoint()).between_steps()
        if not endpoint.paced:
            return None
        if (loop := self._loop(key)) is None:
            return 0
        loop.post(count)
        return None if loop.all_posted else loop.room()

    def arrived(self, key: str, wait_s: float = 0) -> Sums | None:
        """The checksums of a push that has arrived whole, or None. Raises if it never will."""
        endpoint = self.joined_endpoint()
        if loop := self._loop(key):
            loop.ended.wait(wait_s)
        elif wait_s:
            time.sleep(POLL_S)
        failed = endpoint.failure is not None
        if loop is not None and loop.sums is not None:
            return loop.sums
        if failed:
            endpoint.check()
        return None

    def load(self, key: str) -> None:
        """Write a push that has arrived to the placement."""
        with self._lock:
            if self._push is None or (loop := self._loop(key)) is None or loop.sums is None:
                raise SyncError("it no longer holds the pushed weights", "load", self.name)
            content, placement = self._push[1], self.placement
            placement.sums = None
            content.load()
            buffers.drain(placement.device)
            placement.sums, placement.pushed = loop.sums, content.unpacker.schedule.tensors
            self.loaded_bytes = content.schedule.nbytes

    def _loop(self, key: str) -> ReceiveLoop | None:
        push = self._push
        return push[2] if push is not None and push[0] == key else None

    def _on_header(
        self, endpoint: ReceiverEndpoint, header: TransferHeader, fetch: Callable[[], bytes]
    ) -> None:
        with buffers.beside_decoding(self.placement.device):
            try:
                if self._prepared is None or self._prepared[0] != header.schedule:
                    self._prepared = header.schedule, Unpacker(Schedule.decode(fetch()), self.placement)
                content = self._sink(header, self._prepared[1])
            except Corrupt as error:
                raise SyncError(str(error), "verify", self.name) from None
        with self._lock:
            endpoint.check()
            direct = header.kind == "direct"
            loop = ReceiveLoop(endpoint, content, endpoint.paced and not direct)
            self._push = header.key, content, loop
            if not direct:
                endpoint.between_steps()
            if not direct or self._admitted == header.key:
                loop.start()

    def _sink(self, header: TransferHeader, unpacker: Unpacker) -> receive_loop.DirectSink:
        base = self.placement.sums
        if header.kind == "direct":
            return receive_loop.DirectSink(unpacker.schedule, unpacker, self.space)
        if header.kind == "staged":
            return receive_loop.StagedSink(unpacker.schedule, unpacker, self.space, self.space.staging_buffer)
        if base is None or digest_of(base) != header.base:
            raise Corrupt("it does not hold the base of the delta")
        try:
            return receive_loop.DeltaSink(header.sizes, unpacker, self.space, base)
        except torch.OutOfMemoryError:  # a refusal, after which the trainer sends everything
            raise Corrupt("it has no memory for the delta") from None


def send_to_peer(
    placement: Placement, key: str, name: str, host: str, bucket_bytes: int, timeout_s: float
) -> dict[str, Any]:
    """Start to offer the placement as the direct push `key`, and return the invitation.

    It uses gloo, so it makes no communicator beside the engine's own. A sync may change the weights under it,
    which the peer's checksums then show.

    It goes to the same rank of an engine that lacks the weights, while this one decodes.
    """
    if placement.sums is None:
        raise SyncError("it holds no pushed weights", "restore", name)
    server = RendezvousServer(host)
    sender = SenderGroups(server.address, 0, 1, buffers.HOST, timeout_s, name)
    invitation = sender.invite(_PEER, [_PEER], "gloo", key)

    def send() -> None:
        try:
            route, packer = _pack_share(placement, bucket_bytes)
            header = TransferHeader(key, "direct", f"schedule/{secrets.token_hex(8)}")
            sender.store.set(header.schedule, route.receivers[0].encode())
            sender.connect([_PEER], dict)
            with buffers.beside_decoding(placement.device):
                sender.send([_PEER], [header], packer.schedule.sizes, packer.round, dict)
        finally:
            sender.drop([_PEER])
            server.close()

    _read_on_thread(placement, "send_to_peer", send)
    return invitation


def _pack_share(placement: Placement, bucket_bytes: int) -> tuple[TransferPlan, BucketPacker]:
    """A plan that takes what was pushed to this rank to one like it, and a packer that has begun its pass."""
    held = [
        (SourceSlice(target_slice.tensor, target_slice.rect), part)
        for target_slice, part in zip(placement.target_slices, placement.parts, strict=True)
        if target_slice.tensor in placement.pushed
    ]
    source_slices = [source_slice for source_slice, _ in held]
    route = plan_transfer(placement.sharding, [source_slices], bucket_bytes, only=placement.rank)
    packer = BucketPacker(placement.sharding, route, 0, source_slices, buffers.HOST, keeps_last_sent=False)
    packer.begin(part.read() for _, part in held)
    return route, packer


def _read_on_thread(placement: Placement, name: str, read: Callable[[], None]) -> Future[None]:
    placement.readers = [*(each for each in placement.readers if not each.done()), spawn(name, read)]
    return placement.readers[-1]


class ShareWriter:
    """Writes this rank's share as one file of the kept copy, on a thread, while the engine decodes.

    If it cannot see `path`, its writes wait to be taken, for the controller to make.
    """

    def __init__(self, placement: Placement, path: str, timeout_s: float) -> None:
        self._placement, self._sums, self._timeout_s = placement, placement.sums, timeout_s
        self._writes = queue.Queue[tuple[int, bytes]](1)
        self._stopped = False
        self._ended = _read_on_thread(placement, "kept-copy", lambda: self._run(path))

    def take(self) -> list[tuple[int, bytes]] | None:
        """The offsets and bytes that are waiting. None once it has ended, and if it failed, it raises."""
        ended = self._ended.done()
        if not self._writes.empty():
            return [self._writes.get()]
        return self._ended.result() if ended else []

    def stop(self) -> None:
        self._stopped = True

    def _run(self, path: str) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(buffers.beside_decoding(self._placement.device))
            file = stack.enter_context(open(path, "r+b", buffering=0)) if os.access(path, os.W_OK) else None
            for offset, data in self._contents():
                if file is not None:
                    kept_copy.write_at(file.fileno(), offset, data)
                    continue
                deadline = time.monotonic() + self._timeout_s
                while self._writes.full():
                    if self._stopped or time.monotonic() > deadline:
                        return
                    time.sleep(POLL_S)
                self._writes.put((offset, bytes(data)))

    def _contents(self) -> Iterator[tuple[int, bytes | memoryview]]:
        """It ends early, and so without the prelude, if it is stopped or a load changes the weights under it."""
        placement, rank = self._placement, self._placement.rank
        _, packer = _pack_share(placement, kept_copy.PIECE_BYTES)
        for number, span in enumerate(packer.schedule.spans):
            if self._stopped or placement.sums is not self._sums:
                return
            yield kept_copy.DATA_START + span.start, packer.round(number).numpy().data
        sums = packer.end()
        if self._sums is None or placement.sums is not self._sums:
            return
        if sums is None or (sums != self._sums[packer.target_slices - placement.first_need]).any():
            raise Corrupt("its weights no longer match their checksums")
        # In a file, a piece's peer is the rank that loads it.
        rounds = [
            Round([piece._replace(peer=rank) for piece in pieces], [0] * rank + sizes)
            for pieces, sizes in packer.schedule.rounds
        ]
        yield from kept_copy.ending(
            packer.schedule.nbytes, Schedule(rounds).encode(), placement.sharding.fingerprint
        )


def load_kept(placement: Placement, paths: Sequence[str], manifest: WeightManifest) -> Iterator[None]:
    """Write the files to the placement. It yields often, so that the caller can stop.

    The caller holds the resulting checksums against the manifest.
    """
    placement.sums = None
    for path in paths:
        with open(path, "rb") as file:
            yield from _load_file(placement, file)
    placement.pushed = frozenset(placement.sharding.index[spec.name] for spec in manifest.specs)
    placement.sums = placement.measure(placement.pushed)


def _load_file(placement: Placement, file: BinaryIO) -> Iterator[None]:
    """Reads only this rank's segment of each round."""
    prelude, rank = kept_copy.Prelude.decode(file.read(kept_copy.PRELUDE_BYTES)), placement.rank
    if prelude.sharding != placement.sharding.fingerprint:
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
