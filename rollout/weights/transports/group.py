"""A standalone group in which ranks exchange bytes, and which any thread can abort."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.common.threads import spawn
from rollout.protocol.manifest import Transport
from rollout.weights.transports.nccl import NcclGroup
from rollout.weights.transports.shared import CudaWindow, HostWindow, SharedGroup, Window

log = logging.getLogger(__name__)

POLL_S = 0.0005
_LONGEST_POLL_S = 0.005
_ABORT_TAG = 0xAB
_WARM_UP_BYTES = 1 << 16


def device_uuid(device: torch.device) -> str | None:
    """The id that identifies a GPU across processes and nodes. None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def plain_cause(error: Exception) -> str:
    """The first sentence of a backend's error, and for NCCL its last line, which has the cause."""
    text = re.sub(r"^\[\S+:\d+\] ", "", str(error).strip())  # gloo begins with a source location
    first = re.split(r"\.\s|\n", text)[0] or type(error).__name__
    return ": ".join([first, *text.splitlines()[1:][-1:]]) if "NCCL" in first else first


def indexed(device: torch.device) -> torch.device:
    """Pin `cuda` to the caller's current GPU, which another thread would not inherit."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def backstop(timeout_s: float) -> timedelta:
    """The timeout for torch's own waits. It is later than the callers' deadlines, so it only ends abandoned waits."""
    return timedelta(seconds=2 * timeout_s + 5)


class TransferGroup:
    """One rank's handle on a group of any transport, whose first `senders` ranks send to the others."""

    def __init__(
        self, transport: Transport, rank: int, senders: int, size: int, device: torch.device, timeout_s: float
    ) -> None:
        self.transport, self.rank, self.senders, self.size = transport, rank, senders, size
        self.device = indexed(device)
        self.quiet = threading.Event()
        """Set after `close`, once no posted exchange can write to its tensor any more."""
        self.abort_error: str | None = None
        """Why it will never be quiet."""
        self._timeout = backstop(timeout_s)
        self._group: Any = None
        self._store: dist.Store | None = None
        """torch does not keep a store of ours alive."""
        self._calling = threading.RLock()
        """Held while the group is made or launches, so that it is not aborted under such a call."""
        self._closed = self._opened = False

    def open(self, store: dist.Store, address: str) -> None:
        """Connect and warm up. This blocks until every rank does the same, so call it on a thread."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        peers = self.size - self.senders if self.rank < self.senders else self.senders
        data = torch.zeros(peers * _WARM_UP_BYTES, dtype=torch.uint8, device=self.device)
        with self._calling:
            self._raise_if_closed()
            self._store = store
            if self.transport == "nccl":
                self._group = NcclGroup(self.device, self._raise_if_closed)
                self._group.connect(store, self.rank, self.size)
            else:
                self._group = self._gloo(store, address) if self.transport == "gloo" else self._shared(store)
            work = self.exchange(data, [_WARM_UP_BYTES] * peers)  # NCCL connects two ranks at their first use
        self.wait(work)
        self._opened = True

    def _gloo(self, store: dist.Store, address: str) -> Any:
        # One device makes one set of connections, so that `_abort` reaches all of them.
        gloo: Any = dist.ProcessGroupGloo
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
        where = {"interface": interface} if interface else {"hostname": address}
        options = gloo._Options()
        options._devices = [gloo.create_device(**where, lazy_init=False)]
        options._timeout = self._timeout
        return gloo(store, self.rank, self.size, options)

    def _shared(self, store: dist.Store) -> SharedGroup:
        kind: type[Window] = CudaWindow if self.transport == "ipc" else HostWindow
        return SharedGroup(
            store, self.rank, self.senders, self.size, kind, self.device, self._timeout.total_seconds()
        )

    def exchange(self, data: Tensor, sizes: Sequence[int]) -> Any:
        """Post one round. `data` has a segment of `sizes[i]` bytes for each rank of the other side.

        On a GPU it follows the work that is queued on the current stream.
        """
        sends = self.rank < self.senders
        with self._calling:
            self._raise_if_closed()
            if self.transport == "nccl":
                segments = zip(
                    itertools.count(sends * self.senders), itertools.accumulate([0, *sizes]), sizes
                )
                messages = [segment for segment in segments if segment[2]]
                return self._group.exchange(data, messages if sends else (), () if sends else messages)
            nothing, none = data.new_empty(0), [0] * self.size
            if sends:
                return self._group.alltoall_base(nothing, data, none, [*none[: self.senders], *sizes])
            return self._group.alltoall_base(data, nothing, [*sizes, *none[self.senders :]], none)

    def follow(self, work: dist.Work) -> None:
        """Make what comes next on this thread see the data. Under NCCL only the stream waits, and not the host."""
        if self.transport == "nccl":
            work.wait()
        else:
            self.wait(work)

    def wait(self, work: dist.Work) -> None:
        """Block until `work` ends. There is no deadline here: another thread must `close` at one."""
        self._raise_if_closed()
        if self.transport == "nccl":
            self.poll(work.is_completed)
        else:
            work.wait()
        self._raise_if_closed()

    def poll(self, ready: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not ready():
            self._raise_if_closed()
            time.sleep(min(max((time.monotonic() - began) / 4, POLL_S), _LONGEST_POLL_S))

    def close(self) -> None:
        """Abort and free the group on a thread, since either can block."""
        if not self._closed:
            self._closed = True
            if not self._opened:  # it may be connecting, but has none of the caller's memory
                self.quiet.set()
            spawn("abort", self._free)

    def _raise_if_closed(self) -> None:
        if self._closed:
            raise RuntimeError("the group is closed")

    def _free(self) -> None:
        with self._calling:
            group, self._group = self._group, None
        try:
            if group is not None:
                self._abort(group)
        except Exception as error:  # noqa: BLE001 - a kernel may still be running, which the owner must learn
            self.abort_error = plain_cause(error)
            log.error("a weight-transfer group could not be aborted: %s", self.abort_error)
        else:
            self.quiet.set()

    def _abort(self, group: Any) -> None:
        if self.transport != "gloo":
            group.abort()
            return
        close_gloo(
            group
        )  # or a frozen sender could wake, and write into a buffer that a later sync has verified


def close_gloo(group: Any) -> None:
    """Gloo's abort() does nothing, but a receive that times out closes every connection."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, _ABORT_TAG).wait(timedelta(milliseconds=1))
