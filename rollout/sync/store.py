"""The service's folder on the head node: the controller's state, and the kept copy of the weights.

A process that can see the folder uses it directly. Any other goes through the controller, a piece at a time.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

from rollout.errors import ServiceError, SyncError
from rollout.protocol.messages import Committed

PIECE_BYTES = 32 << 20
_FORMAT = 1


class Keep:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ServiceError(f"cannot use {folder.parent} as sync.keep_dir: {error.strerror}") from None

    def save(self, name: str, value: Any) -> None:
        draft = self.folder / f"{name}.new"
        draft.write_bytes(pickle.dumps((_FORMAT, value)))
        draft.replace(self.folder / name)

    def load(self, name: str) -> Any:
        if not (path := self.folder / name).exists():
            return None
        stored_format, value = pickle.loads(path.read_bytes())
        if stored_format != _FORMAT:
            raise ServiceError(f"{path} has format {stored_format}, and this release reads {_FORMAT}")
        return value

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.weights"

    def reserve(self, key: str, committed: Committed, recycle: bool) -> str:
        """An unused file for a push. Other copies than the committed one go, so at most two ever exist.

        With `recycle` the last but one is reused, which spares the page faults. That is safe only if whoever
        wrote it has finished, which a bridge that was fenced out may not have.
        """
        path = self.path(key)
        for old in self.folder.glob("*.weights"):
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

    def read(self, key: str, offset: int) -> bytes:
        with self.path(key).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)

    def seal(self, key: str, size: int) -> str:
        os.truncate(self.path(key), size)
        return str(self.path(key))

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


async def fetch(committed: Committed, controller: Any, copy: Path, timeout_s: float) -> str:
    """A local path to the kept copy: the file itself if it is visible here, or else `copy`, filled from it."""
    assert committed.path is not None and committed.manifest is not None
    if await asyncio.to_thread(os.path.exists, committed.path):
        return committed.path
    with await asyncio.to_thread(copy.open, "wb") as file:
        for offset in range(0, committed.manifest.file_bytes, PIECE_BYTES):
            piece = await asyncio.wait_for(controller.read_kept.remote(committed.key, offset), timeout_s)
            await asyncio.to_thread(file.write, piece)
    return str(copy)
