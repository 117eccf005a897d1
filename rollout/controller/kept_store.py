"""The files of the kept copies, the base's and the adapters', in the service's folder on the head node.

A process that can see the folder uses them directly. Any other goes through the controller, a piece at a time.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path

from rollout.errors import SyncError
from rollout.protocol.messages import kept_paths
from rollout.weights import kept_copy
from rollout.weights.sharding import Corrupt


class _OpenFile:
    """A file descriptor that closes when nothing refers to it, and so never under a thread that is using it."""

    def __init__(self, path: str, flags: int) -> None:
        self.descriptor = os.open(path, flags, 0o666)
        weakref.finalize(self, os.close, self.descriptor)


class WeightStore:
    """The controller's files of weights, by the key of their push.

    It holds them open, so that they can still be used after a cleaner of the temporary folder has removed them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unfinished: set[str] = set()
        """The keys of copies that are being written again, which `keep_only` spares."""
        self._files: dict[str, list[_OpenFile]] = {}

    def reopen(self, parts: Mapping[str, int]) -> None:
        """Take over the copies that an earlier controller left, if they are still there."""
        for key, count in parts.items():
            with contextlib.suppress(OSError):
                self._files[key] = [
                    _OpenFile(path, os.O_RDWR) for path in kept_paths(str(self.folder / key), count)
                ]

    def reserve(self, key: str, parts: int) -> str:
        """Create a file for each sender, and return what their paths begin with."""
        stem = str(self.folder / key)
        try:
            if key not in self._files:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._files[key] = [
                    _OpenFile(path, os.O_RDWR | os.O_CREAT) for path in kept_paths(stem, parts)
                ]
        except OSError as error:
            raise SyncError(
                f"cannot write the kept copy: {error.strerror}", "seal", "sync.keep_dir"
            ) from None
        return stem

    async def keep_only(self, keys: Iterable[str]) -> None:
        """Remove the copies of other pushes. Freeing a large file takes long, so a thread does it."""
        keys = {*keys, *self.unfinished}
        doomed = [path for path in self.folder.glob("*.weights") if path.name.rsplit(".", 2)[0] not in keys]
        files = [self._files.pop(key) for key in list(self._files) if key not in keys]

        def remove() -> None:
            for path in doomed:
                with contextlib.suppress(OSError):
                    path.unlink()
            files.clear()

        await asyncio.to_thread(remove)

    def fault(self, key: str) -> str | None:
        """Why the copy of a push cannot be loaded, as far as can be told without reading the weights."""
        if not (files := self._files.get(key)):
            return "there is none"
        try:
            for file in files:
                kept_copy.Prelude.decode(os.pread(file.descriptor, kept_copy.PRELUDE_BYTES, 0))
        except (Corrupt, OSError) as error:
            return str(error)
        return None

    def size(self, key: str) -> int:
        return sum(os.fstat(file.descriptor).st_size for file in self._files.get(key, ()))

    def write(self, key: str, part: int, offset: int, data: bytes | memoryview) -> None:
        """A copy that a later version has replaced is no longer written."""
        try:
            if files := self._files.get(key):
                kept_copy.write_at(files[part].descriptor, offset, data)
        except OSError as error:
            raise SyncError(str(error.strerror), "seal", "sync.keep_dir") from None

    def read(self, key: str, part: int, offset: int) -> bytes:
        try:
            file = self._files[key][part]
            return os.pread(file.descriptor, kept_copy.PIECE_BYTES, offset)
        except (OSError, KeyError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is gone"
            raise SyncError(f"it cannot be read: {cause}", "verify", "sync.keep_dir") from None

    def write_whole(self, key: str, data: memoryview) -> None:
        """For a copy of one file, whose bytes the controller has."""
        for offset, piece in kept_copy.writes(data, b"", 0, kept_copy.PIECE_BYTES):
            self.write(key, 0, offset, piece)

    def read_whole(self, key: str) -> bytes:
        """What `write_whole` was given, unless the file has been damaged."""
        if fault := self.fault(key):
            raise Corrupt(fault)
        offsets = itertools.count(kept_copy.DATA_START, kept_copy.PIECE_BYTES)
        return b"".join(itertools.takewhile(bool, (self.read(key, 0, offset) for offset in offsets)))
