"""Writes trajectory files."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from rollout.common.files import fsync, replacing
from rollout.errors import InputError, one_line
from rollout.storage import partial
from rollout.storage.rows import SCHEMA, to_batch
from rollout.types import Trajectory

log = logging.getLogger(__name__)
_FLUSH_S = 2.0
_BLOCK_ROWS, _BLOCK_BYTES = 256, 1 << 20
_GROUP_ROWS, _GROUP_BYTES = 4096, 32 << 20
_GROUP_BYTES_WITH_COPIES = 512 << 20
_UNSTORABLE = (pa.ArrowException, AttributeError, OverflowError, TypeError, ValueError)
_REPEATED = [
    *("finish_reason", "error", "sampling", "dtype", "sampler", "quantization", "fork", "metadata"),
    *(f"{name}.list.element" for name in ("prompt_ids", "token_ids", "versions", "loss_mask")),
    *(
        f"{name}.list.element.{part}"
        for name, part in [("images", "data"), ("images", "settings"), ("turns", "sampling")]
    ),
]
"""These get Parquet's dictionary encoding. So an image is stored once in a row group, and yet each row has it."""


class TrajectoryWriter:
    """A trajectory file that is being written, in bounded memory. It is safe to use from threads.

    Rows go to a partial file beside `path` within two seconds. `path` is replaced, whole, only by `close`. If the
    `with` block raises or the process dies, `load_trajectories(path, partial=True)` gives the rows.

    Example:
        with TrajectoryWriter("run.parquet") as writer:
            for trajectory in job.as_completed():
                writer.write(trajectory)
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.count = Path(path).expanduser(), 0
        with _writing(self.path):
            self._target = _prepare(self.path)
            self._partial = partial.create(self._target)
        self._lock = threading.RLock()  # a signal's handler may flush
        self._rows: list[pa.RecordBatch] = []
        self._bytes = self._offset = 0
        self._timer: threading.Timer | None = None
        self._failed = self._closed = False
        self._pid = os.getpid()

    def write(self, trajectory: Trajectory) -> None:
        """Raises `InputError` if the trajectory cannot be stored or the disk is full.

        The trajectory is then not taken, and the writer stays usable.
        """
        if os.getpid() != self._pid:
            raise InputError(f"the writer of {self.path} belongs to another process: give each its own file")
        row = _encode(trajectory, self.count)
        with self._lock:
            if self._closed:
                raise InputError(f"the writer of {self.path} is closed")
            if self._failed:
                self.flush()
            elif len(self._rows) >= _BLOCK_ROWS or self._bytes >= _BLOCK_BYTES:
                self._write_block()
            self._rows.append(row)
            self.count += 1
            self._bytes += row.get_total_buffer_size()
            if self._timer is None:
                # Python waits for this thread at exit, so a writer that is never closed keeps its last rows.
                self._flush_later(daemon=False)

    def flush(self) -> None:
        """Return when every row so far is on the disk. After an `InputError` it can be called again."""
        with self._lock:
            if self._closed:
                return
            self._write_block()
            with self._keeping_rows():
                fsync(self._partial)
            self._failed = False
            self._stop_timer()

    def close(self) -> None:
        """Replace `path` with a file of every row. After an `InputError` it can be called again."""
        with self._lock:
            if self._closed:
                return
            self.flush()
            with self._keeping_rows():
                write_parquet(self._target, self._read_back())
            self.discard()

    def discard(self) -> None:
        """End the writer and delete its rows. `path` is left as it is."""
        with self._lock:
            if self._closed:
                return  # the partial file's name may be another writer's by now
            self._closed, self._rows = True, []
            self._stop_timer()
            self._partial.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if os.getpid() != self._pid:
            return  # a forked child must not write its copy of the rows over the parent's
        if error is None:
            self.close()
        elif self.count == 0:
            self.discard()
        elif not self._closed:
            try:
                self.flush()
            except InputError as failure:
                if str(failure) != str(error):
                    error.add_note(str(failure))
            else:
                error.add_note(f"{self.count} trajectories are kept: {self._advice()}")

    def _write_block(self) -> None:
        if self._rows:
            with self._keeping_rows():
                end = partial.write_block(self._partial, self._offset, self._rows)
            # One statement, so that a Ctrl-C leaves the rows either written or waiting, and never both.
            self._offset, self._rows, self._bytes = end, [], 0

    def _read_back(self) -> Iterator[pa.RecordBatch]:
        found = 0
        for batch in partial.read_blocks(self._partial):
            found += batch.num_rows
            yield batch
        if found < self.count:
            raise OSError(f"{self._partial} has only {found} of its {self.count} rows")

    def _flush_later(self, daemon: bool) -> None:
        timer = threading.Timer(_FLUSH_S, self._flush_on_time)
        timer.daemon = daemon
        try:
            timer.start()
        except RuntimeError:  # Python is exiting, and starts no thread
            self.flush()
        else:
            self._timer = timer

    def _flush_on_time(self) -> None:
        with self._lock:
            failed_before = self._failed
            try:
                self.flush()
            except InputError as error:
                if not failed_before:
                    log.warning("%s", error)
                self._stop_timer()
                with contextlib.suppress(InputError):
                    self._flush_later(daemon=True)  # a disk that stays full must not hold up the exit

    def _stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()

    @contextlib.contextmanager
    def _keeping_rows(self) -> Iterator[None]:
        try:
            with _writing(self.path):
                yield
        except InputError as error:
            self._failed = True
            raise InputError(f"{error}. For the rows that reached the disk, {self._advice()}") from error

    def _advice(self) -> str:
        return f"use load_trajectories({str(self.path)!r}, partial=True)"


def save_trajectories(path: str | os.PathLike[str], trajectories: Iterable[Trajectory]) -> None:
    """Replaces `path` atomically. An iterator cannot be read again, so its rows are kept as a writer's are."""
    if isinstance(trajectories, Collection):
        path = Path(path).expanduser()
        with _writing(path):
            write_parquet(_prepare(path), _encode_in_blocks(trajectories))
        return
    with TrajectoryWriter(path) as writer:
        for trajectory in trajectories:
            writer.write(trajectory)


def _encode(trajectory: Trajectory, number: int) -> pa.RecordBatch:
    try:
        return to_batch(trajectory)
    except _UNSTORABLE as error:
        raise InputError(f"cannot store trajectory {number}: {one_line(error)}") from error


def _encode_in_blocks(trajectories: Iterable[Trajectory]) -> Iterator[pa.RecordBatch]:
    """Making a batch has a cost of its own, which is many times that of a short row."""
    rest, done, count = iter(trajectories), 0, 1
    while block := list(itertools.islice(rest, count)):
        try:
            batch = to_batch(*block)
        except _UNSTORABLE:  # one by one, the error has its row's number
            batch = pa.concat_batches([_encode(each, number) for number, each in enumerate(block, done)])
        yield batch
        fitting = len(block) * _BLOCK_BYTES // batch.get_total_buffer_size()
        done, count = done + len(block), max(min(fitting, 2 * count, _BLOCK_ROWS), 1)


def _prepare(path: Path) -> Path:
    """Make its folder, and return it in a form that holds after a change of the working directory."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.absolute()


def write_parquet(path: Path, batches: Iterable[pa.RecordBatch], schema: pa.Schema = SCHEMA) -> None:
    with (
        replacing(path) as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            write_page_checksum=True,
            use_dictionary=_REPEATED,
            dictionary_pagesize_limit=1 << 30,
        ) as parquet,
    ):
        for group in _row_groups(batches):
            parquet.write_table(pa.Table.from_batches(group).combine_chunks())


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    group, rows, size, copies, images = [], 0, 0, 0, set[int]()
    for batch in batches:
        group.append(batch)
        rows, size = rows + batch.num_rows, size + batch.get_total_buffer_size()
        for image in batch["images"].flatten().field("data"):
            key = xxhash.xxh3_64_intdigest(data := image.as_buffer())
            copies += data.size * (key in images)
            images.add(key)
        if rows >= _GROUP_ROWS or size - copies >= _GROUP_BYTES or size >= _GROUP_BYTES_WITH_COPIES:
            yield group
            group, rows, size, copies, images = [], 0, 0, 0, set()
    if group:
        yield group


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error
