"""The memory and the stream that a sync works in. An engine's rank reserves its memory when it starts."""

from __future__ import annotations

import contextlib
import functools
import logging
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from rollout.errors import ConfigError
from rollout.weights.plan import buffer_size, padded
from rollout.weights.sharding import EngineSharding

log = logging.getLogger(__name__)

HOST = torch.device("cpu")
Staging = Literal["device", "host", "none"]

_DEVICE_SHARE = 1 / 3
"""The most that `auto` takes of the GPU memory that would otherwise hold the KV cache."""
_HOST_SHARE = 1 / 2
_descriptors: dict[int, int] = {}


def choose_staging(requested: str, nbytes: int, device_room: int | None, host_room: int) -> Staging:
    """Where an image of `nbytes` goes. `device_room` is None for a CPU, whose memory is the host's."""
    if requested == "auto":
        if device_room is not None and nbytes <= device_room * _DEVICE_SHARE:
            return "device"
        return "host" if nbytes <= host_room * _HOST_SHARE else "none"
    if requested == "none":
        return "none"
    room = device_room if requested == "device" and device_room is not None else host_room
    if nbytes > room:
        raise ConfigError(
            f"staging in {requested} memory needs {nbytes / 2**30:.2f} GiB, "
            f"and {max(room, 0) / 2**30:.2f} GiB is available"
        )
    return "device" if requested == "device" else "host"


def host_room(root: Path = Path("/")) -> int:
    """The bytes that this process could still take: the machine's, within its container's limit."""
    room = _fields(root / "proc/meminfo")["MemAvailable:"] * 1024
    for folder, limit, used, cache in (
        ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
        ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ):
        try:
            spare = int((root / folder / limit).read_text()) - int((root / folder / used).read_text())
            room = min(room, spare + _fields(root / folder / "memory.stat").get(cache, 0))
        except (OSError, ValueError):  # no such controller, or no limit
            continue
    return room


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}


def allocate(nbytes: int, device: torch.device) -> Tensor:
    """Zeroed bytes on `device`. Host pages are huge where allowed, and are taken only when first written."""
    if device.type != "cpu" or not nbytes:
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)
    return torch.frombuffer(_map(nbytes), dtype=torch.uint8)


def _map(nbytes: int) -> mmap.mmap:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def allocate_on_host(nbytes: int, sharers: int = 1, pinned: bool = False, shared: bool = False) -> Tensor:
    """Like `allocate`, but in a temporary file if `sharers` processes that each took as much would crowd the host."""
    if nbytes * sharers <= host_room() * _HOST_SHARE or not nbytes:
        if shared and nbytes:
            return allocate_shared(nbytes)
        return allocate_pinned(nbytes) if pinned else allocate(nbytes, HOST)
    log.warning("%.1f GiB of weights do not fit in host memory, and go to a temporary file", nbytes / 2**30)
    with tempfile.TemporaryFile() as file:
        os.posix_fallocate(
            file.fileno(), 0, nbytes
        )  # a write to a page that the disk lacks kills the process
        return torch.frombuffer(mmap.mmap(file.fileno(), nbytes), dtype=torch.uint8)


def allocate_shared(nbytes: int) -> Tensor:
    """Zeroed host bytes that another process can map, from their `descriptor_of`.

    They are a file with no name, which needs no room in `/dev/shm`, and goes with its last process however that ends.
    """
    os.ftruncate(descriptor := os.memfd_create("rollout-weights"), nbytes)
    data = torch.frombuffer(pages := mmap.mmap(descriptor, nbytes), dtype=torch.uint8)
    _descriptors[address := data.data_ptr()] = descriptor
    weakref.finalize(pages, lambda: os.close(_descriptors.pop(address)))
    return data


def descriptor_of(data: Tensor) -> int | None:
    """Of the memory that it is a view of, if that is from `allocate_shared`."""
    return _descriptors.get(data.untyped_storage().data_ptr()) if data.is_cpu else None


def allocate_pinned(nbytes: int) -> Tensor:
    """Zeroed host bytes that a GPU can reach by itself, for as long as any view of them lives.

    torch's own allocator would round up to a power of two, and never give them back.
    """
    if not nbytes:
        return allocate(0, HOST)
    pages = _map(nbytes)
    owner = np.frombuffer(pages, np.uint8)  # every view's storage holds this, and this holds the pages
    data = torch.from_numpy(owner).zero_()
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(data.data_ptr(), nbytes, 0))
    weakref.finalize(owner, _unpin, runtime, data.data_ptr(), pages).atexit = False
    return data


def _unpin(runtime: Any, address: int, pages: mmap.mmap) -> None:
    """It is given the pages so that they are still mapped."""
    runtime.cudaHostUnregister(address)


def staging_bytes(sharding: EngineSharding, rank: int) -> int:
    """Room for a rank's share, with the padding between its pieces."""
    nbytes = sharding.nbytes(rank)
    return padded(nbytes + nbytes // 64 + 256 * len(sharding.spans[rank]) + (1 << 16))


@dataclass(frozen=True)
class Space:
    """One rank's reserved memory. `staging_buffer` holds its share of a staged sync, if there is room for that."""

    buffers: tuple[Tensor, Tensor]
    staging_buffer: Tensor | None

    @classmethod
    def reserve(
        cls,
        where: Staging,
        nbytes: int,
        bucket_bytes: int,
        device: torch.device,
        staged: bool = True,
        staging_buffer: Tensor | None = None,
    ) -> Space:
        """It makes an image only if `staged`, and if it is given none."""
        size = min(buffer_size(bucket_bytes), nbytes)
        if where != "none" and staged and staging_buffer is None:
            pinned = where == "host" and device.type == "cuda"
            staging_buffer = (
                allocate_pinned(nbytes) if pinned else allocate(nbytes, device).zero_()
            )  # takes the pages now
        return cls((allocate(size, device), allocate(size, device)), staging_buffer)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """torch deals streams from a pool of 32 that holds vLLM's decoding stream. High-priority ones have their own."""
    return torch.cuda.Stream(device, priority=-1)


@contextlib.contextmanager
def beside_decoding(device: torch.device) -> Iterator[None]:
    """Queue this thread's GPU work on the one stream that syncs use."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(_side_stream(device)):
        yield


def mark(device: torch.device) -> Callable[[], bool]:
    """Returns a test of whether the device has done all that is now queued on the current stream."""
    return torch.cuda.current_stream(device).record_event().query if device.type == "cuda" else lambda: True


def drain(device: torch.device) -> None:
    """Wait for the current stream, and not for the whole device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
