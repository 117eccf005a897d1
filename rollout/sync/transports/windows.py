"""Memory that a sender writes and that other processes on its machine read: the host's, or a GPU's by CUDA IPC.

Each call that copies returns once the copy is complete.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from rollout.sync import staging

_HANDLE_BYTES = 64


class Window(Protocol):
    """Another process opens it from its `handle` and its file `descriptors`."""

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
        self.descriptors = [] if (descriptor := staging.descriptor_of(data)) is None else [descriptor]

    @classmethod
    def create(cls, nbytes: int, device: torch.device) -> Self:
        return cls(staging.allocate_shared(nbytes))

    @classmethod
    def open(cls, nbytes: int, device: torch.device, handle: bytes, descriptors: Sequence[int]) -> Self:
        return cls(torch.frombuffer(mmap.mmap(descriptors[0], nbytes), dtype=torch.uint8))

    @classmethod
    def around(cls, data: Tensor) -> Self | None:
        if staging.descriptor_of(data) is None:
            return None
        return cls(torch.empty(0, dtype=torch.uint8, device="cpu").set_(data.untyped_storage()))

    def write(self, data: Tensor) -> None:
        self._bytes[: len(data)].copy_(data)

    def read(self, offset: int, data: Tensor) -> None:
        data.copy_(self._bytes[offset : offset + len(data)])

    def close(self) -> None:
        del self._bytes


class CudaWindow:
    """It bypasses torch's allocator, whose expandable segments can be shared only with rights that containers lack.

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
        staging.drain(self._device)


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
