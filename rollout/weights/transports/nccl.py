"""A group of GPUs that exchange bytes by NCCL's sends and receives, through NVIDIA's bindings.

torch's process group does not serve here. Its all-to-all connects every rank to every other, and it cannot be aborted
while it connects.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

MOST_CTAS = 8
"""A kernel that waits for its peer spins on this many of the GPU's multiprocessors, beside decoding."""
_STREAMS = 8
"""A sender's groups share these, so that all of its kernels that can run at once fit on the GPU. If they did not,
two senders could each wait for an engine that the other has no room to serve."""
_SPIN_S, _CONNECTING_POLL_S = 0.002, 0.001

Message = tuple[int, int, int]
"""A peer, an offset in a round's bytes, and a size."""

_groups: weakref.WeakSet[NcclGroup] = weakref.WeakSet()


def _library() -> Any:
    """The bindings take the NCCL that torch has loaded."""
    from nccl.bindings import nccl

    return nccl


@functools.cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """The other pool of streams holds vLLM's decoding stream."""
    return torch.cuda.Stream(device, priority=-1)


class NcclWork:
    """A launched round. It keeps its tensor, which torch's allocator does not know to be in use on this stream."""

    def __init__(self, group: NcclGroup, done: Any, data: Tensor) -> None:
        self._group, self._done, self._data = group, done, data

    def is_completed(self) -> bool:
        """Raises if the communicator has failed."""
        done = self._done.query()
        self._group.is_ready()
        return done

    def wait(self) -> None:
        """Make the current stream wait, and not the host."""
        torch.cuda.current_stream(self._data.device).wait_event(self._done)


class NcclGroup:
    """One rank's non-blocking communicator. Every failure is a `RuntimeError`, as torch's are.

    `check` is called while it waits for NCCL, and raises to give up.
    """

    def __init__(self, device: torch.device, check: Callable[[], None]) -> None:
        self._nccl, self._device, self._check = _library(), device, check
        self._comm: Any = None
        self._calling = threading.RLock()
        """A communicator takes one call at a time. Even asking for its state can free the last call's job."""
        taken = [group._number for group in _groups if group._device == device]
        self._number: int = min(range(_STREAMS), key=taken.count)
        _groups.add(self)

    def connect(self, store: dist.Store, rank: int, size: int) -> None:
        """NCCL connects two ranks only when they first exchange a message."""
        with self._call():
            if rank == 0:
                store.set("nccl", bytes(self._nccl.get_unique_id()))  # type: ignore[arg-type]
            name, config = bytearray(store.get("nccl")), self._nccl.Config()
            config.blocking, config.max_ctas = 0, MOST_CTAS
            self._check()
            self._comm = self._nccl.comm_init_rank_scalable(size, rank, 1, name, config.ptr)
            self._until_ready()

    def exchange(self, data: Tensor, sends: Sequence[Message], receives: Sequence[Message]) -> NcclWork:
        """Launch the messages in one kernel, behind the work that is queued on the current stream."""
        nccl, stream = self._nccl, _stream(self._device, self._number)
        address, byte, handle = data.data_ptr(), int(nccl.DataType.Uint8), stream.cuda_stream
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with self._call():
            nccl.group_start()
            try:
                for call, messages in ((nccl.send, sends), (nccl.recv, receives)):
                    for peer, offset, size in messages:
                        call(address + offset, size, byte, peer, self._comm, handle)
            finally:
                nccl.group_end()
            self._until_ready()  # until then the kernel may not be on the stream
        return NcclWork(self, stream.record_event(), data)

    def is_ready(self) -> bool:
        """Whether NCCL has finished the last call."""
        with self._call():
            self._nccl.check_status(state := self._nccl.comm_get_async_error(self._comm))
        return state == self._nccl.Result.Success

    def abort(self) -> None:
        """End its kernels, and any connecting. `check` must raise by now, so that no call can begin."""
        _groups.discard(self)
        with self._calling:
            comm, self._comm = self._comm, None
        if comm is not None:
            self._nccl.comm_abort(comm)

    def _until_ready(self) -> None:
        began = time.monotonic()
        while not self.is_ready():
            time.sleep(0 if time.monotonic() - began < _SPIN_S else _CONNECTING_POLL_S)

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        with self._calling:
            self._check()
            try:
                yield
            except self._nccl.NCCLError as error:
                cause = self._nccl.get_last_error(self._comm or self._nccl.Comm()).strip()
                raise RuntimeError(f"NCCL failed with {error}\n{cause}") from None
