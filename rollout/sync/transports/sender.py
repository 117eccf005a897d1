"""The trainer's end of a transfer. It is rank 0 of the group, and hosts the group's store."""

from __future__ import annotations

import contextlib
import errno
import json
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line
from rollout.sync.buckets import NamedTensors, as_bytes, in_order, unpack
from rollout.sync.manifest import FORMAT, Bucket, WeightManifest
from rollout.sync.transports import Transport, choose_transport
from rollout.sync.transports.channel import Channel, backstop, device_uuid, plain_cause
from rollout.sync.transports.monitor import BEAT_S, GO, SILENT_S, VERDICT, PeerMonitor, PeerReport, report_key

Check = Callable[[], None]

_PORT_TRIES = 5
_LINGER_S = 0.5
_LONGEST_NAP_S = 0.002


class Sender:
    """Broadcasts weights to `peers`, where `peers[i]` names rank i + 1. It cannot be used after a failure."""

    def __init__(
        self,
        host: str,
        peers: Sequence[str],
        transport: Transport,
        device: torch.device,
        timeout_s: float,
    ) -> None:
        self.channel = Channel(transport, 0, len(peers) + 1, device, timeout_s)
        self._host, self._timeout_s = host, timeout_s
        self._monitor = PeerMonitor(peers)
        self._goal = 1  # broadcasts that each rank has finished once the current call is over
        self._read_at = 0.0
        self._failed = False
        self._buffers: deque[torch.Tensor] = deque()
        self._server: dist.TCPStore | None = _serve(host, timeout_s)
        self.invitation: dict[str, Any] = {
            "format": FORMAT,
            "host": host,
            "port": self._server.port,
            "size": len(peers) + 1,
            "transport": transport,
            "timeout_s": timeout_s,
            "key": f"store/{secrets.token_hex(8)}",  # tells this store from a later one on its port
        }
        self._keys = [report_key(rank + 1) for rank in range(len(peers))]
        for key in self._keys:
            self._server.set(key, PeerReport().encode())
        for key in (GO, VERDICT, self.invitation["key"]):
            self._server.set(key, "")

    def connect(self, check: Check) -> None:
        """Wait for every peer to reach the store, then make the group and warm it up."""
        with self._phase("join") as store:
            monitor = self._monitor
            self._until(lambda: all(report.beat for report in monitor.reports), "join", check)
            uuids = [report.uuid for report in monitor.reports]
            choose_transport(self.channel.transport, device_uuid(self.channel.device), uuids)
            store.set(GO, "1")
            own = store.clone()  # a store's client serves one call at a time
            opened = spawn("open", lambda: self.channel.open(own, self._host))
            self._until(opened.done, "join", check)
            with self._blaming("join", check):
                opened.result()
            self._until(self._acknowledged, "join", check)

    @torch.no_grad()
    def send(self, manifest: WeightManifest, tensors: NamedTensors, check: Check) -> None:
        """Broadcast the tensors that `manifest` describes, and wait until all peers verify them."""
        with self._phase("transfer"):
            self._goal += len(manifest.buckets)
            source = in_order(manifest.specs, tensors, "transfer")
            flying: deque[tuple[dist.Work, torch.Tensor | None]] = deque()
            for bucket in manifest.buckets:
                check()
                data, buffer = self._pack(bucket, source)
                flying.append((self._post(data, check), buffer))
                # A tensor sent as it is must outlive its broadcast. And the next pull may gather on the
                # trainer's own NCCL group, which must not run beside ours. Otherwise packing overlaps.
                overlap = buffer is not None and self.channel.device.type == "cpu"
                while len(flying) > overlap:
                    self._land(*flying.popleft(), check)
            while flying:
                self._land(*flying.popleft(), check)
            next(source, None)
            self._until(self._acknowledged, "transfer", check)
            if self.channel.device.type != "cpu":
                self._buffers.clear()  # torch's allocator caches them; host pages would fault again

    def close(self) -> None:
        """Abort the group and stop the store. This never blocks."""
        self.channel.close()
        self._buffers.clear()
        held, self._server = [self._server], None

        def stop() -> None:
            time.sleep(_LINGER_S if self._failed else 0)  # lets the receivers read the verdict
            held.clear()

        if held[0] is not None:
            spawn("store", stop)

    def _pack(
        self, bucket: Bucket, source: Iterator[torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The bucket's bytes, and the buffer that holds them unless they are the trainer's own."""
        tensor, device = next(source), self.channel.device
        ready = tensor.device == device and tensor.dtype == getattr(torch, bucket.slots[0].spec.dtype)
        if len(bucket.slots) == 1 and ready and tensor.is_contiguous():
            return as_bytes(tensor), None
        buffer = self._buffers.pop() if self._buffers else None
        if buffer is None or len(buffer) < bucket.nbytes:
            del buffer
            buffer = torch.zeros(bucket.nbytes, dtype=torch.uint8, device=device)
        for index, (_, view) in enumerate(unpack(bucket, buffer)):
            view.copy_(next(source) if index else tensor)
        return buffer[: bucket.nbytes], buffer

    def _post(self, data: torch.Tensor, check: Check) -> dist.Work:
        with self._blaming("transfer", check):
            if self.channel.transport == "gloo":
                return self.channel.broadcast(data)
            timer = threading.Timer(self._timeout_s, self.channel.close)  # an NCCL launch can block
            timer.start()
            try:
                return self.channel.broadcast(data)
            finally:
                timer.cancel()

    def _land(self, work: dist.Work, buffer: torch.Tensor | None, check: Check) -> None:
        self._until(work.is_completed, "transfer", check)
        with self._blaming("transfer", check):
            work.wait()  # a failed broadcast counts as completed too
        if buffer is not None:
            self._buffers.append(buffer)

    def _acknowledged(self) -> bool:
        self._read()
        return all(report.done >= self._goal for report in self._monitor.reports)

    def _until(self, ready: Callable[[], bool], phase: str, check: Check) -> None:
        began, deadline, progress = time.monotonic(), 0.0, None
        while not ready():
            check()
            if time.monotonic() - self._read_at >= BEAT_S:
                self._read()
            reports = self._monitor.reports
            if progress != (seen := [(report.beat > 0, report.done) for report in reports]):
                deadline, progress = time.monotonic() + self._timeout_s, seen
            if any(report.left and report.done < self._goal for report in reports):
                raise self._inquest("the group broke up", phase, check)
            if time.monotonic() > deadline:
                peer, how = self._monitor.blame(self._goal, time.monotonic())
                raise SyncError(f"{how}: no progress for {self._timeout_s:g} s", phase, peer)
            time.sleep(min(_LONGEST_NAP_S, (time.monotonic() - began) / 8))

    def _read(self) -> None:
        if (store := self._server) is None:
            raise SyncError("the sender is closed", "transfer", SENDER)
        verdict, *reports = store.multi_get([VERDICT, *self._keys])
        self._read_at = time.monotonic()
        self._monitor.update([PeerReport.decode(raw) for raw in reports], self._read_at)
        if verdict:
            raise SyncError(*json.loads(verdict))

    @contextlib.contextmanager
    def _blaming(self, phase: str, check: Check) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise self._inquest(plain_cause(error), phase, check) from error

    def _inquest(self, symptom: str, phase: str, check: Check) -> SyncError:
        """Build the error for a broken connection, which names no peer. A moment of heartbeats shows who is gone."""
        self._read()
        end = time.monotonic() + SILENT_S
        while time.monotonic() < end:
            check()
            time.sleep(BEAT_S / 4)
            self._read()
        peer, how = self._monitor.blame(self._goal, time.monotonic())
        return SyncError(f"{how} ({symptom})", phase, peer)

    @contextlib.contextmanager
    def _phase(self, phase: str) -> Iterator[dist.Store]:
        """If the block raises, tell the receivers why and abort the group."""
        if (store := self._server) is None:
            raise SyncError("the sender is closed", phase, SENDER)
        try:
            yield store
        except BaseException as error:
            told = error if isinstance(error, SyncError) else SyncError(one_line(error), phase, SENDER)
            with contextlib.suppress(RuntimeError):
                store.compare_set(VERDICT, "", json.dumps([told.cause, told.phase, told.peer]))
            self._failed = True
            self.close()
            raise
        finally:
            del store  # or a traceback that someone keeps would keep the port open


def _serve(host: str, timeout_s: float) -> dist.TCPStore:
    """A store on a socket of ours, because torch's own listens on every interface."""
    for _ in range(_PORT_TRIES):
        try:
            listener = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            failure = one_line(error)
            if error.errno == errno.EADDRINUSE:
                continue
            break
        return dist.TCPStore(
            host,
            listener.getsockname()[1],
            is_master=True,
            timeout=backstop(timeout_s),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    raise SyncError(f"cannot open a port on {host}: {failure}", "join", SENDER)
