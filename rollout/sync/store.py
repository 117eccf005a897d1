"""The kept copy: the committed weights, in a file in the service's folder on the head node.

A process that can see the folder uses the file directly. Any other goes through the controller, a piece at a time.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, Protocol

import ray

from rollout.common.tasks import wait_awake
from rollout.errors import SyncError
from rollout.protocol.calls import call
from rollout.protocol.messages import Committed

PIECE_BYTES = 32 << 20


class _OpenFile:
    """A file descriptor that closes when nothing refers to it, and so never under a thread that is using it."""

    def __init__(self, path: Path, flags: int) -> None:
        self.descriptor = os.open(path, flags, 0o666)
        weakref.finalize(self, os.close, self.descriptor)


class WeightStore:
    """The controller's files of weights: the committed copy, and the one that a sync is writing.

    It holds both open, so that they can still be used after a cleaner of the temporary folder has removed them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _OpenFile] = {}

    def path(self, key: str) -> Path:
        return self.folder / f"{key}.weights"

    def reopen(self, committed: Committed) -> None:
        """Take over the copy that an earlier controller left, if it is still there."""
        with contextlib.suppress(OSError):
            self._files[committed.key] = _OpenFile(self.path(committed.key), os.O_RDONLY)

    def reserve(self, key: str, committed: Committed, bridge: str) -> str:
        """Return an unused file for the sync `key`. Older copies go, so that at most two ever exist.

        If the same bridge wrote the previous version's file, overwrite that, to avoid allocating new pages.
        Another bridge's file is not safe to reuse, since a bridge that was fenced out may still be writing.
        """
        self._files = {name: file for name, file in self._files.items() if name == committed.key}
        with _writing():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path, existing = self.path(key), list(self.folder.glob("*.weights"))
            recycle = all(old.name.startswith(bridge) for old in existing)
            for old in existing:
                if str(old) != committed.path and old != path:
                    with contextlib.suppress(FileNotFoundError):
                        old.replace(path) if recycle else old.unlink()
            self._files[key] = _OpenFile(path, os.O_RDWR | os.O_CREAT)
        return str(path)

    def write(self, key: str, offset: int, data: bytes) -> None:
        with _writing():
            file, rest = self._file(key), memoryview(data)
            try:
                while rest:
                    rest = rest[os.pwrite(file.descriptor, rest, offset + len(data) - len(rest)) :]
            except OSError:
                os.ftruncate(file.descriptor, 0)  # gives a full disk its room back
                raise

    def complete(self, key: str, size: int) -> str:
        """Cut a reused file to the size of the new weights, and return its path."""
        with _writing():
            file = self._file(key)
            os.ftruncate(file.descriptor, size)
        return str(self.path(key))

    def read(self, key: str, offset: int) -> bytes:
        try:
            file = self._file(key)
            return os.pread(file.descriptor, PIECE_BYTES, offset)
        except OSError as error:
            raise SyncError(
                f"cannot read {self.path(key)}: {error.strerror}", "verify", "sync.keep_dir"
            ) from None

    def _file(self, key: str) -> _OpenFile:
        """A sync goes on with the file that it reserved before the controller restarted."""
        return self._files.get(key) or self._files.setdefault(key, _OpenFile(self.path(key), os.O_RDWR))


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SyncError(f"cannot write the kept copy: {error.strerror}", "seal", "sync.keep_dir") from None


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
                await asyncio.to_thread(file.write, await wait_awake(reply, timeout_s))
        yield str(copy)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        copy.unlink(missing_ok=True)  # noqa: ASYNC240
