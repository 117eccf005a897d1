"""The kept copy: the committed weights, in a file in the service's folder on the head node.

A process that can see the folder uses the file directly. Any other goes through the controller, a piece at a time.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Protocol

from rollout.errors import SyncError
from rollout.protocol.calls import call
from rollout.protocol.messages import Committed

PIECE_BYTES = 32 << 20


class WeightStore:
    """The controller's files of weights: the committed copy, and the one that a sync is writing."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.weights"

    def reserve(self, key: str, committed: Committed, bridge: str) -> str:
        """Return an unused file for the sync `key`. Older copies go, so that at most two ever exist.

        If the same bridge wrote the previous version's file, overwrite that, to avoid allocating new pages.
        Another bridge's file is not safe to reuse, since a bridge that was fenced out may still be writing.
        """
        path, existing = self.path(key), list(self.folder.glob("*.weights"))
        recycle = all(old.name.startswith(bridge) for old in existing)
        for old in existing:
            if str(old) != committed.path and old != path:
                if recycle:
                    old.replace(path)
                else:
                    old.unlink()
        path.touch()
        return str(path)

    def write(self, key: str, offset: int, data: bytes) -> None:
        try:
            with self.path(key).open("r+b") as file:
                file.seek(offset)
                file.write(data)
        except OSError as error:
            self.path(key).unlink(missing_ok=True)
            raise SyncError(
                f"cannot write the kept copy: {error.strerror}", "seal", "sync.keep_dir"
            ) from None

    def complete(self, key: str, size: int) -> str:
        """Cut a reused file to the size of the new weights, and return its path."""
        os.truncate(self.path(key), size)
        return str(self.path(key))

    def read(self, key: str, offset: int) -> bytes:
        with self.path(key).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)


class KeptCopyHost(Protocol):
    """The controller, as an engine calls it."""

    async def read_kept(self, key: str, offset: int) -> bytes: ...


@contextlib.asynccontextmanager
async def local_copy(
    committed: Committed, controller: Any, copy: Path, timeout_s: float
) -> AsyncIterator[str]:
    """Yield a path to the kept copy: the file itself if it is visible here, or else `copy`, filled from it."""
    assert committed.path is not None and committed.manifest is not None
    if await asyncio.to_thread(os.path.exists, committed.path):
        yield committed.path
        return
    try:
        with await asyncio.to_thread(copy.open, "wb") as file:
            for offset in range(0, committed.manifest.file_bytes, PIECE_BYTES):
                reply = call(controller, KeptCopyHost.read_kept, committed.key, offset)
                await asyncio.to_thread(file.write, await asyncio.wait_for(reply, timeout_s))
        yield str(copy)
    finally:
        copy.unlink(missing_ok=True)  # noqa: ASYNC240
