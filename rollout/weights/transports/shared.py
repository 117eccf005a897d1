"""A group of ranks on one machine, which exchange bytes through shared memory: the host's, or a GPU's by CUDA IPC.

A sender puts a round in a window, unless it lies in one already, and tells each receiver over a Unix socket where its
part is. The receiver copies that out and answers. Only a receiver writes to its own memory, so a frozen sender that
wakes can spoil nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, Self

import torch
import torch.distributed as dist
from torch import Tensor

from rollout.weights import buffers

_HANDLE_BYTES = 64
_ROUND = struct.Struct("<4Q")
"""The window's number and size, and the offset and size of a receiver's part. The window's handle follows."""
_CREDENTIALS = struct.Struct("3i")
_MESSAGE_BYTES = 256
_LEAST_WINDOW = 1 << 16
_IN_FLIGHT = 2
"""A sender waits for a round before it posts the next but one."""


class Window(Protocol):
    """Another process opens it from its `handle` and its file `descriptors`.

    Each call that copies returns once the copy is complete.
    """

    nbytes: int
    handle: bytes
    descriptors: Sequence[int]

    @classmethod
    def create(cls, nbytes: int, device: torch.device) -> Self: ...

    @classmethod
    def open(cls, nbytes: int, device: torch.device, handle: bytes, descriptors: Sequence[int]) -> Self: ...

    @classmethod
    def around(cls, data: Tensor) -> Self | None:
        """A window on the memory that `data` lies in, if that can be shared as it is."""

    def write(self, data: Tensor) -> None: ...

    def read(self, offset: int, data: Tensor) -> None: ...

    def close(self) -> None: ...


class HostWindow:
    """Host memory. Its descriptor belongs to its tensor."""

    handle = b""
    descriptors: Sequence[int]

    def __init__(self, data: Tensor) -> None:
        self.nbytes, self._bytes = len(data), data
        self.descriptors = [] if (descriptor := buffers.descriptor_of(data)) is None else [descriptor]

    @classmethod
    def create(cls, nbytes: int, device: torch.device) -> Self:
        return cls(buffers.allocate_shared(nbytes))

    @classmethod
    def open(cls, nbytes: int, device: torch.device, handle: bytes, descriptors: Sequence[int]) -> Self:
        return cls(torch.frombuffer(mmap.mmap(descriptors[0], nbytes), dtype=torch.uint8))

    @classmethod
    def around(cls, data: Tensor) -> Self | None:
        if buffers.descriptor_of(data) is None:
            return None
        return cls(torch.empty(0, dtype=torch.uint8, device="cpu").set_(data.untyped_storage()))

    def write(self, data: Tensor) -> None:
        self._bytes[: len(data)].copy_(data)

    def read(self, offset: int, data: Tensor) -> None:
        data.copy_(self._bytes[offset : offset + len(data)])

    def close(self) -> None:
        del self._bytes


class CudaWindow:
    """GPU memory that other processes read by CUDA IPC.

    It bypasses torch's allocator, whose expandable segments can be shared only with rights that containers lack.

    A reader maps it on its own GPU, so it need not see the sender's.
    """

    descriptors: Sequence[int] = ()

    def __init__(self, nbytes: int, device: torch.device, address: int, handle: bytes, owned: bool) -> None:
        self.nbytes, self.handle = nbytes, handle
        self._device, self._address, self._owned = device, address, owned

    @classmethod
    def create(cls, nbytes: int, device: torch.device) -> Self:
        with _runtime(device) as cuda:
            address = _checked("cudaMalloc", cuda.cudaMalloc(nbytes))
            handle = _checked("cudaIpcGetMemHandle", cuda.cudaIpcGetMemHandle(address))
        return cls(nbytes, device, address, ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), owned=True)

    @classmethod
    def open(cls, nbytes: int, device: torch.device, handle: bytes, descriptors: Sequence[int]) -> Self:
        with _runtime(device) as cuda:
            theirs = cuda.cudaIpcMemHandle_t()
            ctypes.memmove(theirs.getPtr(), handle, _HANDLE_BYTES)
            opened = cuda.cudaIpcOpenMemHandle(theirs, cuda.cudaIpcMemLazyEnablePeerAccess)
        what = "CUDA IPC, for which sync.transport 'shm' can stand in,"
        return cls(nbytes, device, _checked(what, opened), handle, owned=False)

    @classmethod
    def around(cls, data: Tensor) -> Self | None:
        return None

    def write(self, data: Tensor) -> None:
        self._copy(self._address, data.data_ptr(), len(data))

    def read(self, offset: int, data: Tensor) -> None:
        self._copy(data.data_ptr(), self._address + offset, len(data))

    def close(self) -> None:
        with _runtime(self._device) as cuda:
            (cuda.cudaFree if self._owned else cuda.cudaIpcCloseMemHandle)(self._address)

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        """On the current stream, and so after whatever is queued for the tensor."""
        with _runtime(self._device) as cuda:
            stream, kind = (
                torch.cuda.current_stream(self._device).cuda_stream,
                cuda.cudaMemcpyKind.cudaMemcpyDefault,
            )
            _checked("cudaMemcpyAsync", cuda.cudaMemcpyAsync(target, source, nbytes, kind, stream))
        buffers.drain(self._device)


@contextlib.contextmanager
def _runtime(device: torch.device) -> Iterator[Any]:
    """CUDA's runtime API, on that device. Its bindings come with torch."""
    from cuda.bindings import runtime

    with torch.cuda.device(device):
        _checked("cudaSetDevice", runtime.cudaSetDevice(device.index))  # torch may put this off
        yield runtime


def _checked(what: str, result: tuple[Any, ...]) -> Any:
    error, *values = result
    if int(error):
        raise RuntimeError(f"{what} failed with {error.name}")
    return values[0] if values else None


class Exchange:
    """A posted round. `advance(block)` does what it can of it, and says whether it has ended."""

    def __init__(self, advance: Callable[[bool], bool]) -> None:
        self._advance, self._done = advance, False

    def is_completed(self) -> bool:
        self._done = self._done or self._advance(False)
        return self._done

    def wait(self) -> None:
        self._done = self._done or self._advance(True)


class SharedGroup:
    """Making one blocks until every rank does. Every failure is a `RuntimeError`, as torch's are."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        senders: int,
        size: int,
        kind: type[Window],
        device: torch.device,
        timeout_s: float,
    ) -> None:
        self._sends, self._senders, self._kind, self._device = rank < senders, senders, kind, device
        self._peers: list[socket.socket] = []
        self._windows: dict[tuple[int, int], Window] = {}
        """By sender and number. None is closed before the group is, since a peer may have it mapped."""
        self._turns = [0] * _IN_FLIGHT
        self._in_place: dict[int, int] = {}
        """The windows that rounds are copied into, in turn, and by address those that are the sender's own memory."""
        self._posted, self._answers = 0, [0] * (size - senders)
        self._copying, self._aborted = threading.Lock(), False
        with _as_runtime_error():
            if self._sends:
                self._accept(store, rank, size - senders, timeout_s)
            else:
                self._connect(store, rank - senders, timeout_s)

    def alltoall_base(
        self, target: Tensor, source: Tensor, ins: Sequence[int], outs: Sequence[int]
    ) -> Exchange:
        if not self._sends:
            return Exchange(lambda block: block and self._receive(target, ins[: self._senders]))
        self._send(source, outs[self._senders :])
        posted = self._posted
        return Exchange(lambda block: self._hear(posted, block))

    def abort(self) -> None:
        """From any thread. Afterwards nothing is copied."""
        for peer in self._peers:
            with contextlib.suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
        with self._copying:
            self._aborted = True
            while self._windows:
                self._windows.popitem()[1].close()

    def __del__(self) -> None:
        for (
            peer
        ) in self._peers:  # not in `abort`, when another thread may still be about to use the descriptor
            peer.close()

    def _accept(self, store: dist.Store, rank: int, receivers: int, timeout_s: float) -> None:
        peers: dict[int, socket.socket] = {}
        with _socket(timeout_s) as listener:
            listener.bind(f"\0{(name := f'rollout-{secrets.token_hex(16)}')}")
            listener.listen(receivers)
            store.set(f"socket/{rank}", name)
            while len(peers) < receivers:
                peer = listener.accept()[0]
                credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if _CREDENTIALS.unpack(credentials)[1] != os.geteuid():  # any user can reach such a socket
                    peer.close()
                    continue
                _set_timeout(peer, timeout_s)
                peers[int(_unless_closed(peer.recv(_MESSAGE_BYTES)))] = peer
        self._peers = [peers[receiver] for receiver in range(receivers)]

    def _connect(self, store: dist.Store, receiver: int, timeout_s: float) -> None:
        for sender in range(self._senders):
            self._peers.append(peer := _socket(timeout_s))
            peer.connect(b"\0" + store.get(f"socket/{sender}"))
            peer.send(str(receiver).encode())

    def _send(self, data: Tensor, sizes: Sequence[int]) -> None:
        with self._unless_aborted():
            known = len(self._windows)
            number, start = self._place(data)
            window, offsets = self._windows[0, number], itertools.accumulate(sizes, initial=start)
            for peer, offset, size in zip(self._peers, offsets, sizes, strict=False):
                message = _ROUND.pack(number, window.nbytes, offset, size) + window.handle
                socket.send_fds(peer, [message], window.descriptors if number > known else [])
        self._posted += 1

    def _place(self, data: Tensor) -> tuple[int, int]:
        """The number of a window that now has the data, and its offset there."""
        memory, turn, new = data.untyped_storage(), self._posted % _IN_FLIGHT, len(self._windows) + 1
        if memory.data_ptr() not in self._in_place and (around := self._kind.around(data)):
            self._in_place[memory.data_ptr()], self._windows[0, new] = new, around
        if memory.data_ptr() in self._in_place:
            return self._in_place[memory.data_ptr()], int(data.storage_offset())
        window = self._windows.get((0, self._turns[turn]))
        if window is None or window.nbytes < len(data):
            # On a GPU a round is part of a buffer that fits them all, and memory is too dear to double.
            enough = 2 * window.nbytes if window and data.is_cpu else 0 if data.is_cpu else memory.nbytes()
            window = self._kind.create(max(len(data), enough, _LEAST_WINDOW), self._device)
            self._turns[turn], self._windows[0, new] = new, window
        window.write(data)
        return self._turns[turn], 0

    def _hear(self, rounds: int, block: bool) -> bool:
        """Whether every receiver has answered that many rounds."""
        with _as_runtime_error():
            for receiver, peer in enumerate(self._peers):
                while self._answers[receiver] < rounds:
                    try:
                        _unless_closed(peer.recv(1, 0 if block else socket.MSG_DONTWAIT))
                    except BlockingIOError:
                        if block:
                            raise TimeoutError("a receiver did not answer") from None
                        return False
                    self._answers[receiver] += 1
        return True

    def _receive(self, data: Tensor, sizes: Sequence[int]) -> bool:
        for sender, (peer, part) in enumerate(zip(self._peers, data.split(list(sizes)), strict=True)):
            with _as_runtime_error(), contextlib.ExitStack() as stack:
                message, descriptors, *_ = socket.recv_fds(peer, _MESSAGE_BYTES, 1)
                for descriptor in descriptors:
                    stack.callback(os.close, descriptor)
                number, nbytes, offset, size = _ROUND.unpack_from(_unless_closed(message))
                if size != len(part):
                    raise RuntimeError(f"a sender has {size} bytes for this rank, which expects {len(part)}")
                with self._unless_aborted():
                    if (sender, number) not in self._windows:
                        handle = message[_ROUND.size :]
                        self._windows[sender, number] = self._kind.open(
                            nbytes, self._device, handle, descriptors
                        )
                    self._windows[sender, number].read(offset, part)
                    peer.send(b".")
        return True

    @contextlib.contextmanager
    def _unless_aborted(self) -> Iterator[None]:
        with self._copying, _as_runtime_error():
            if self._aborted:
                raise RuntimeError("the group is closed")
            yield


def _socket(timeout_s: float) -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    _set_timeout(made, timeout_s)
    return made


def _set_timeout(connection: socket.socket, timeout_s: float) -> None:
    """In the kernel. Under Python's own timeout a call could not be told not to wait."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("2l", int(timeout_s), 0))


def _unless_closed(message: bytes) -> bytes:
    if not message:
        raise ConnectionError("a peer closed the connection")
    return message


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RuntimeError(f"shared memory: {error.strerror or error}") from None
