"""The memory that a receiver reserves at start-up: two bucket buffers, and perhaps a copy of all the weights."""

from __future__ import annotations

import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from rollout.errors import ConfigError

Staging = Literal["device", "host", "none"]

_DEVICE_SHARE = 1 / 3
"""The most that `auto` takes of the GPU memory that would otherwise hold the KV cache."""
_HOST_SHARE = 1 / 2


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


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    """Bytes on `device`. Host pages are huge where allowed, and are taken only when first written."""
    if device.type != "cpu" or not nbytes:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def create_shared(nbytes: int) -> str:
    """Create anonymous shared memory, and return a path that opens it while this process lives.

    The memory is freed when its last user exits.
    """
    descriptor = os.memfd_create("rollout-staging")
    os.posix_fallocate(descriptor, 0, nbytes)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def open_shared(path: str, nbytes: int) -> torch.Tensor:
    with open(path, "r+b") as file:
        pages = mmap.mmap(file.fileno(), nbytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(pages, dtype=torch.uint8)


@dataclass(frozen=True)
class Space:
    """One rank's reserved memory. `image` holds all the weights of a staged sync, if there is room for them."""

    buffers: tuple[torch.Tensor, torch.Tensor]
    image: torch.Tensor | None = None
    share: tuple[int, int] = (0, 1)
    """(i, n): n ranks share the image, and this one writes the buckets whose number is i modulo n."""

    @classmethod
    def reserve(
        cls,
        buffer_bytes: int,
        device: torch.device,
        image: torch.Tensor | None = None,
        share: tuple[int, int] = (0, 1),
    ) -> Space:
        return cls((allocate(buffer_bytes, device), allocate(buffer_bytes, device)), image, share)
