"""Writes a recorded run, on a thread of its own."""

from __future__ import annotations

import atexit
import itertools
import logging
import math
import os
import secrets
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from rollout.common.files import replacing
from rollout.errors import InputError, one_line
from rollout.storage import record
from rollout.storage.record import Entry, Interval, PartHeader, RecordedSync
from rollout.storage.writer import write_parquet
from rollout.types import Trajectory

log = logging.getLogger(__name__)
T = TypeVar("T")
_FLUSH_S = 2.0
_PART_ROWS, _PART_BYTES = 512, 32 << 20
_BLOCK_GROUPS, _BLOCK_TOKENS = 32, 1 << 18
"""Encoded at once. That holds Python's lock, so the trainer and the client wait for it."""
_TOKEN_BYTES = 16
_PATIENCE_S = 60.0


@dataclass(eq=False)
class RecordedGroup:
    """A group, or some of one, on its way into a record. If it is added again, it replaces its group's rows."""

    entry: Entry
    result: Callable[[], Sequence[Trajectory]]
    tokens: int = 0
    """About how many it has."""
    part: Path | None = None
    is_lost: bool = False


@dataclass(eq=False)
class _OpenPart:
    """A file's contents, while more may be added to it or it is not on the disk yet."""

    path: Path
    header: PartHeader
    groups: dict[str, list[pa.RecordBatch]] = field(default_factory=dict)
    rows: int = 0
    nbytes: int = 0
    unwritten: int = 0
    """How many groups the file lacks."""
    is_written: bool = True

    def append(self, group_id: str, rows: pa.RecordBatch, nbytes: int) -> None:
        self.groups.setdefault(group_id, []).append(rows)
        self.rows, self.nbytes = self.rows + rows.num_rows, self.nbytes + nbytes
        self.unwritten, self.is_written = self.unwritten + 1, False

    def replace(self, group_id: str, rows: pa.RecordBatch) -> None:
        self.groups[group_id], self.is_written = [rows], False

    @property
    def is_full(self) -> bool:
        return self.rows >= _PART_ROWS or self.nbytes >= _PART_BYTES


class RecordWriter:
    """`add` never waits. What a full disk refuses is kept, and tried again. Several writers can share a folder.

    Every two seconds the newest part is replaced by one that has the new rows too, until it is full. So at every
    moment, and after a kill, the folder holds whole Parquet files with each row once, and not a file for each flush.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: str = "",
        tokenizer_json: str | None = None,
        most_bytes: float = math.inf,
        syncs: Callable[[], Iterable[RecordedSync]] = tuple,
    ) -> None:
        """While over `most_bytes` wait for the disk, new groups are counted as `lost`. `syncs` gives new ones."""
        self.folder = _make_folder(folder)
        self.id = secrets.token_hex(4)
        self.error: str | None = None
        """Why the last flush failed."""
        self.lost = 0
        self._model, self._most_bytes, self._unwritten_tokenizer = model, most_bytes, tokenizer_json
        self._tokenizer = tokenizer_json and record.tokenizer_name(tokenizer_json)
        self._stem, self._numbers = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-{self.id}", itertools.count()
        self._waiting, self._intervals, self._syncs = deque[RecordedGroup](), deque[Interval](), syncs
        self._waiting_tokens, self._flush_began = 0, math.inf
        self._refused: list[RecordedGroup] = []
        """Those that failed through no fault of the disk. Each is tried again, and holds up no other."""
        self._newest = self._new_part()
        self._parts = {self._newest.path: self._newest}
        self._lock, self._closed, self._pid = threading.Lock(), threading.Event(), os.getpid()
        threading.Thread(target=self._run, name="rollout-record", daemon=True).start()
        atexit.register(self._at_exit)

    @property
    def unwritten(self) -> int:
        """How many groups wait after a failure, or for a disk that does not answer."""
        if not self.error and time.monotonic() - self._flush_began < _PATIENCE_S:
            return 0
        in_parts = sum(part.unwritten for part in list(self._parts.values()))
        return len(self._waiting) + len(self._refused) + in_parts

    def add(self, group: RecordedGroup) -> None:
        if self._waiting_tokens * _TOKEN_BYTES > self._most_bytes:  # the disk does not answer
            return self._lose(group)
        self._waiting.append(group)
        self._waiting_tokens += group.tokens
        if self._closed.is_set():  # its own thread may have ended
            self._start_flush(daemon=False)

    def note(self, interval: Interval) -> None:
        self._intervals.append(interval)

    def flush(self) -> None:
        """After an `InputError` it can be called again."""
        with self._lock:
            self._flush_began, self._waiting_tokens = time.monotonic(), 0
            try:
                self._flush()
            finally:
                self._flush_began = math.inf

    def _flush(self) -> None:
        groups, cause = list(dict.fromkeys([*self._refused, *_drain(self._waiting)])), None
        self._refused = []
        disk_error = self._write(list(self._parts.values())) if self.error else None
        for block in _blocks(groups):
            is_over = disk_error and sum(part.nbytes for part in self._parts.values()) > self._most_bytes
            cause = self._encode(block, bool(is_over)) or cause
            # The last two stay, since the next block may have more of their groups' rewards.
            disk_error = disk_error or self._write(list(self._parts.values())[:-2])
        intervals, syncs = _drain(self._intervals), [] if self._closed.is_set() else list(self._syncs())
        self._newest.header.intervals.extend(intervals)
        self._newest.header.syncs.extend(syncs)
        self._newest.is_written &= not (intervals or syncs)
        if disk_error := disk_error or self._write(list(self._parts.values())):
            raise InputError(f"cannot write the record in {self.folder}: {disk_error}")
        if cause:
            raise InputError(f"cannot record some results in {self.folder}: {cause}")
        self.error = None

    def close(self) -> None:
        """Write everything, or raise an `InputError`. It can then be called again."""
        if os.getpid() == self._pid:  # a forked child must not write its copy of the rows
            try:
                self.flush()
            finally:
                self.finish()

    def try_flush(self) -> None:
        """`flush` for a caller that must go on whatever the disk does."""
        if os.getpid() == self._pid and (thread := self._start_flush(daemon=True)):
            thread.join(_PATIENCE_S)
            if thread.is_alive():
                log.error(
                    "%s has not answered for %g s, so the record lacks its end", self.folder, _PATIENCE_S
                )

    def finish(self) -> None:
        """Let its thread end, once that has written everything. This waits for nothing."""
        self._closed.set()

    def _start_flush(self, daemon: bool) -> threading.Thread | None:
        thread = threading.Thread(target=self._flush_or_warn, name="rollout-record", daemon=daemon)
        try:
            thread.start()
        except RuntimeError:  # Python is exiting, and starts no thread
            self._flush_or_warn()
            return None
        return thread

    def _new_part(self) -> _OpenPart:
        """Names sort by their writers' start, and then in the order of their rows."""
        path = self.folder / f"{self._stem}-{next(self._numbers):06}.parquet"
        return _OpenPart(path, PartHeader(writer_id=self.id, model=self._model, tokenizer=self._tokenizer))

    def _encode(self, groups: list[RecordedGroup], is_over: bool) -> str | None:
        """Put their rows into parts. Returns what is wrong with one of them, if anything."""
        groups = [group for group in groups if not group.is_lost and not self._has_left(group)]
        try:
            results = [(group.entry, group.result()) for group in groups]
            batch = record.to_batch(results, self.id)
            for path in {group.part for group in groups if group.part} - self._parts.keys():
                self._parts[path] = _read_part(path)
        except Exception as error:  # noqa: BLE001 - metadata may hold any object, which its owner may be changing
            if len(groups) > 1:
                return max(self._encode([group], is_over) or "" for group in groups) or None
            self._refused += groups
            return one_line(error)
        row_bytes, start = batch.nbytes // max(batch.num_rows, 1), 0
        for group, (entry, trajectories) in zip(groups, results, strict=True):
            rows, start = batch.slice(start, len(trajectories)), start + len(trajectories)
            if group.part is not None:
                self._parts[group.part].replace(entry.group_id, rows)
            elif is_over:
                self._lose(group)
            else:
                if self._newest.is_full:
                    self._newest = self._new_part()
                    self._parts[self._newest.path] = self._newest
                self._newest.append(entry.group_id, rows, row_bytes * rows.num_rows)
                group.part = self._newest.path
        return None

    def _has_left(self, group: RecordedGroup) -> bool:
        if (
            has_left := group.part is not None
            and group.part not in self._parts
            and not os.path.exists(group.part)
        ):
            log.warning("%s has gone, so the new rewards of a group in it are not recorded", group.part)
        return has_left

    def _lose(self, group: RecordedGroup) -> None:
        if group.is_lost or group.part:
            return
        group.is_lost, self.lost = True, self.lost + 1
        if self.lost.bit_count() == 1:
            log.error("%s stays unwritable and memory is full, so it lacks %d groups", self.folder, self.lost)

    def _write(self, parts: list[_OpenPart]) -> str | None:
        """Returns why one could not be written."""
        try:
            for part in parts:
                if not part.is_written and part.rows:
                    self.folder.mkdir(parents=True, exist_ok=True)
                    self._write_tokenizer()
                    write_parquet(
                        part.path, itertools.chain(*part.groups.values()), record.schema_with(part.header)
                    )
                    part.is_written, part.unwritten = True, 0
                if part is not self._newest:
                    del self._parts[part.path]
        except Exception as error:  # noqa: BLE001 - its rows stay, for the next try
            return getattr(error, "strerror", None) or one_line(error)
        return None

    def _write_tokenizer(self) -> None:
        if self._tokenizer and self._unwritten_tokenizer:
            if not (path := self.folder / self._tokenizer).exists():
                path.parent.mkdir(exist_ok=True)
                with replacing(path) as file:
                    file.write(self._unwritten_tokenizer.encode())
            self._unwritten_tokenizer = None

    def _run(self) -> None:
        while not self._closed.wait(_FLUSH_S):
            self._flush_or_warn()
        self._flush_or_warn()
        while self.error:
            time.sleep(_FLUSH_S)
            self._flush_or_warn()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        self.finish()
        self.try_flush()
        if os.getpid() == self._pid and self.error:
            log.error("%s. The record lacks its last %d groups", self.error, self.unwritten)

    def _flush_or_warn(self) -> None:
        try:
            self.flush()
        except Exception as error:  # noqa: BLE001 - the thread must go on
            if self.error != str(error):
                log.warning("%s. Its trajectories are kept in memory until they can be written", error)
            self.error = str(error)


def _blocks(groups: list[RecordedGroup]) -> Iterator[list[RecordedGroup]]:
    block, tokens = [], 0
    for group in groups:
        block.append(group)
        if (tokens := tokens + group.tokens) >= _BLOCK_TOKENS or len(block) >= _BLOCK_GROUPS:
            yield block
            block, tokens = [], 0
    if block:
        yield block


def _drain(queue: deque[T]) -> list[T]:
    return [queue.popleft() for _ in range(len(queue))]


def _make_folder(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"record must be the name of a folder, not {name!r:.80}")
    if not str(name).strip():
        raise InputError("cannot record in a folder whose name is empty")
    folder = Path(name).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file, and not a folder" if folder.is_file() else error.strerror
        raise InputError(f"cannot record in {folder}: {cause}") from None
    return folder


def _read_part(path: Path) -> _OpenPart:
    table = pq.read_table(path, use_threads=False, partitioning=None)
    part = _OpenPart(path, record.header_of(path, table.schema) or PartHeader())
    (batch,), start = table.cast(record.SCHEMA).combine_chunks().to_batches(), 0
    for group_id, rows in itertools.groupby(batch["group_id"].to_pylist()):
        part.append(
            group_id, batch.slice(start, count := len(list(rows))), batch.nbytes * count // len(batch)
        )
        start += count
    part.is_written, part.unwritten = True, 0
    return part
