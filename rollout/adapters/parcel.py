"""How an adapter's bytes pass between processes: within a machine as shared memory, and otherwise through Ray.

The shared memory is a sealed file with no name. Workers map the very pages that the trainer wrote.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import functools
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import ray

from rollout import cluster

Bytes = str | np.ndarray
"""A path from `shared`, or the bytes themselves."""
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE


@contextlib.contextmanager
def shared(data: Any) -> Iterator[str]:
    """A path at which this user's other processes can open a copy of the bytes, until the block ends."""
    with open(os.memfd_create("rollout-adapter", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb") as file:
        file.write(data)
        file.flush()
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, _SEALS)
        yield _path_of(file.fileno())


def can_read(path: str, expected: bytes) -> bool:
    """Whether this process sees what another has `shared`. It may be on another node, or in another container."""
    try:
        if "rollout-adapter" not in os.readlink(path):
            return False
        with open(path, "rb") as file:
            return file.read(len(expected)) == expected
    except OSError:
        return False


def _path_of(descriptor: int) -> str:
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class Parcel:
    """The controller's hold on an adapter's bytes, which outlasts the trainer. `content` outlasts `close` too."""

    def __init__(self, given: Bytes) -> None:
        self._descriptor = os.open(given, os.O_RDONLY) if isinstance(given, str) else None
        self.content = (
            given
            if self._descriptor is None
            else np.frombuffer(mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
        )

    def path_on(self, machine: str) -> str | None:
        """Where an engine there can map the bytes, if it can."""
        if self._descriptor is None or machine != cluster.memory_domain():
            return None
        return _path_of(self._descriptor)

    async def for_machine(self, machine: str) -> Any:
        """What to pass to an engine there. Ray replaces its own object by the bytes."""
        return self.path_on(machine) or await asyncio.shield(self._stored)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    @functools.cached_property
    def _stored(self) -> asyncio.Future[Any]:
        return asyncio.ensure_future(asyncio.to_thread(ray.put, self.content))
