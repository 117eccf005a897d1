"""Writes a folder of trajectory files, a part every few seconds."""

from __future__ import annotations

import atexit
import logging
import os
import secrets
import tempfile
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from rollout.errors import InputError, one_line
from rollout.storage.writer import save_trajectories
from rollout.types import Trajectory

log = logging.getLogger(__name__)
_FLUSH_S = 2.0
_MOST_A_PART = 64
"""Results are built as they are written, so this bounds the memory."""
Result = Callable[[], list[Trajectory]]


def part_name() -> str:
    """Names sort by time, and no two writers have the same."""
    return f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{secrets.token_hex(4)}.parquet"


class PartWriter:
    """Writes on a thread of its own, so `add` never waits. What a full disk refuses is kept, and tried again.

    Each part is a whole trajectory file, so a kill loses only the last seconds, and several writers can share a folder.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not str(folder).strip():
            raise InputError("cannot record in a folder whose name is empty")
        self.folder = Path(folder).expanduser().absolute()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            cause = "it is a file, and not a folder" if self.folder.is_file() else error.strerror
            raise InputError(f"cannot record in {self.folder}: {cause}") from None
        self.error: str | None = None
        """Why the last part could not be written."""
        self._waiting: list[Result] = []
        self._refused: list[Result] = []
        """Those that failed through no fault of the disk. Each is tried again by itself, and holds up no other."""
        self._lock, self._closed, self._pid = threading.Lock(), threading.Event(), os.getpid()
        threading.Thread(target=self._run, name="rollout-record", daemon=True).start()
        atexit.register(self.close)

    @property
    def unwritten(self) -> int:
        """How many results wait after a failure."""
        return len(self._waiting) + len(self._refused) if self.error else 0

    def add(self, result: Result) -> None:
        """The trajectories that `result` returns go into one part."""
        self._waiting.append(result)
        if self._closed.is_set():
            self._flush_or_warn()

    def flush(self) -> None:
        """After an `InputError` it can be called again."""
        with self._lock:
            while results := self._waiting[:_MOST_A_PART]:
                if self._write(results):
                    self._refused += results
                del self._waiting[: len(results)]
            cause = None
            for result in self._refused[:]:
                if failure := self._write([result]):
                    cause = failure
                else:
                    self._refused.remove(result)
            if cause:
                raise InputError(f"cannot record {len(self._refused):,} results in {self.folder}: {cause}")
            self.error = None

    def close(self) -> None:
        """After an `InputError` it can be called again."""
        if os.getpid() == self._pid:  # a forked child must not write its copy of the rows
            self._closed.set()
            self.flush()
            atexit.unregister(self.close)

    def _write(self, results: list[Result]) -> str | None:
        """Returns what is wrong with one of them, if anything. It raises only for the disk."""
        try:
            save_trajectories(self.folder / part_name(), [each for result in results for each in result()])
        except Exception as error:  # metadata may hold any object, which its owner may be changing
            if isinstance(error, InputError) and isinstance(error.__cause__, OSError):
                raise
            return one_line(error)
        return None

    def _run(self) -> None:
        while not self._closed.wait(_FLUSH_S):
            self._flush_or_warn()

    def _flush_or_warn(self) -> None:
        try:
            self.flush()
        except InputError as error:
            if self.error is None:
                log.warning("%s. Its trajectories are kept in memory until they can be written", error)
            self.error = str(error)
