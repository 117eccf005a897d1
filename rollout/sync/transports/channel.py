"""A standalone `torch.distributed` group in which rank 0 broadcasts, and which can always be aborted."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rollout.common.env import environment
from rollout.common.threads import spawn
from rollout.sync.transports import Transport

POLL_S = 0.0005
_ABORT_TAG = 0xAB


def device_uuid(device: torch.device) -> str | None:
    """The id that identifies a GPU across processes and nodes. None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def plain_cause(error: Exception) -> str:
    """The first sentence of a backend's error, without the source location that gloo puts before it."""
    text = re.sub(r"^\[\S+:\d+\] ", "", str(error).strip())
    return re.split(r"\.\s|\n", text)[0] or type(error).__name__


def indexed(device: torch.device) -> torch.device:
    """Pin `cuda` to the caller's current GPU, which another thread would not inherit."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def backstop(timeout_s: float) -> timedelta:
    """The timeout for torch's own waits. It is later than the callers' deadlines, so it only ends abandoned waits."""
    return timedelta(seconds=2 * timeout_s + 5)


class Channel:
    """One rank's handle on the NCCL or gloo group. Any thread may `close` it to abort a broadcast."""

    def __init__(
        self, transport: Transport, rank: int, size: int, device: torch.device, timeout_s: float
    ) -> None:
        self.transport, self.rank, self.size, self.device = transport, rank, size, indexed(device)
        self._timeout = backstop(timeout_s)
        self._group: Any = None
        self._lock = threading.Lock()
        self._closed = False
        self.quiet = threading.Event()
        """Set after `close`, once no posted broadcast can write to its tensor any more."""

    def open(self, store: dist.Store, address: str) -> None:
        """Connect and warm up. This blocks until every rank does the same, so call it on a thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        store = dist.PrefixStore("group", store)
        group = self._nccl(store) if self.transport == "nccl" else self._gloo(store, address)
        with self._lock:
            if not self._closed:
                self._group = group
        del group
        self.wait(self.broadcast(torch.zeros(1 << 20, dtype=torch.uint8, device=self.device)))

    def _nccl(self, store: dist.Store) -> Any:
        # Blocking-wait mode starts no watchdog, which would end the process when a peer dies.
        with environment({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
            return dist.ProcessGroupNCCL(store, self.rank, self.size, self._timeout)  # type: ignore[arg-type]

    def _gloo(self, store: dist.Store, address: str) -> Any:
        # One device makes one set of connections, so that `_abort` reaches all of them.
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        where = {"interface": interface} if interface else {"hostname": address}
        options = gloo._Options()
        options._devices = [gloo.create_device(**where, lazy_init=False)]
        options._timeout = self._timeout
        return gloo(store, self.rank, self.size, options)

    def broadcast(self, data: torch.Tensor) -> dist.Work:
        """Post a broadcast from rank 0. On a GPU it follows the work queued on the current stream."""
        if (group := self._group) is None:
            raise RuntimeError("the group is closed")
        options = dist.BroadcastOptions()
        options.rootRank, options.asyncOp = 0, True
        return group.broadcast([data], options)

    def wait(self, work: dist.Work) -> None:
        """Block until `work` ends. There is no deadline here: another thread must `close` at one."""
        while self.transport == "nccl" and not (self._closed or work.is_completed()):
            time.sleep(POLL_S)
        if not self._closed:
            work.wait()
        if self._closed:
            raise RuntimeError("the group is closed")

    def close(self) -> None:
        """Abort and free the group on a thread, since either can block."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            held, self._group = [self._group], None

        def free() -> None:
            if held[0] is not None:
                self._abort(held[0])
            self.quiet.set()
            held.clear()

        spawn("abort", free)

    def _abort(self, group: Any) -> None:
        if self.transport == "nccl":
            group.abort()
            return
        # Gloo's abort() does nothing, but a receive that times out closes every connection. Left open,
        # they would let a frozen sender wake up and write into a buffer that a later sync has verified.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _ABORT_TAG).wait(timedelta(milliseconds=1))
