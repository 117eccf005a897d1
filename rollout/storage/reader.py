"""Reads trajectory files, their partial files, and the copies that other programs save."""

from __future__ import annotations

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollout.errors import InputError, one_line
from rollout.storage import partial as partial_files
from rollout.storage.record import PartHeader, header_of
from rollout.storage.rows import VERSION_COLUMN, columns_of, from_batch
from rollout.types import Trajectory

log = logging.getLogger(__name__)
_BATCH_ROWS, _BATCH_BYTES = 128, 4 << 20


def load_trajectories(path: str | os.PathLike[str], partial: bool = False) -> list[Trajectory]:
    """Every trajectory of a file, or of a recorded folder.

    With `partial`, those that a file's latest writer flushed, if that did not close.
    """
    images: dict[bytes, bytes] = {}
    with _reading(path):
        files = _choose_files(Path(path).expanduser(), partial)
    return list(_iterate(files, images))


def iter_trajectories(path: str | os.PathLike[str], partial: bool = False) -> Iterator[Trajectory]:
    """`load_trajectories` in bounded memory. Damage raises only when it is reached."""
    with _reading(path):
        return _iterate([file.absolute() for file in _choose_files(Path(path).expanduser(), partial)])


def headers_of(path: str | os.PathLike[str]) -> Iterator[tuple[Path, PartHeader | None]]:
    """The files that `iter_trajectories` would read, each with its header if it is a part of a record."""
    with _reading(path):
        files = [file.absolute() for file in _choose_files(Path(path).expanduser(), False)]
    for file in files:
        header = None
        with contextlib.suppress(
            pa.ArrowException, OSError
        ):  # reading its rows says what is wrong, if anything
            header = header_of(file, pq.read_schema(file))
        yield file, header


def _iterate(files: list[Path], images: dict[bytes, bytes] | None = None) -> Iterator[Trajectory]:
    for file in files:
        with _reading(file):
            for batch in _batches(file):
                yield from from_batch(batch, {} if images is None else images)


def _choose_files(path: Path, partial: bool) -> list[Path]:
    """A folder's parts are in the order in which they were begun. One that is still being written counts too."""
    if not path.is_dir() or (path / "state.json").is_file():
        return [_choose_file(path, partial)]
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    parts = [file for file in files if file.suffix in (".parquet", partial_files.SUFFIX)]
    if not parts:
        raise InputError(f"cannot read {path}: it is a folder with no trajectory file in it")
    closed = {file.name for file in parts if file.suffix == ".parquet"}
    return [file for file in parts if file.name in closed or file.name.rsplit(".", 2)[0] not in closed]


def _choose_file(path: Path, partial: bool) -> Path:
    """`path`, or the partial file of the latest writer that has written since `path` was."""
    saved = path.stat().st_mtime_ns if path.exists() else None
    unclosed = {}
    for file in partial_files.find(path):
        with contextlib.suppress(FileNotFoundError):  # its writer has just closed
            unclosed[file] = file.stat()
    later = [file for file, status in unclosed.items() if saved is None or status.st_mtime_ns >= saved]
    with_rows = [file for file in later if unclosed[file].st_size]
    advice = f"use load_trajectories({str(path)!r}, partial=True), or give this file's name"
    if not later and saved is None:
        raise InputError(f"cannot read {path}: No such file or directory")
    if partial:
        chosen = (with_rows or later or [path])[-1]
        if others := [str(file) for file, status in unclosed.items() if status.st_size and file != chosen]:
            log.warning(
                "reading %s. Other writers did not close, and their rows are in %s", chosen, ", ".join(others)
            )
        return chosen
    if saved is None:
        raise InputError(
            f"cannot read {path}: its writer has not closed. For the rows in {(with_rows or later)[-1]}, {advice}"
        )
    if with_rows:
        log.warning(
            "%s is older than a writer that has not closed. For the rows in %s, %s",
            path,
            with_rows[-1],
            advice,
        )
    return path


def _batches(path: Path) -> Iterator[pa.RecordBatch]:
    """A few rows at a time, with only the columns of a trajectory's fields."""
    if path.is_dir():
        return _selected(path, _dataset_batches(path))
    with path.open("rb") as file:
        start = file.read(len(partial_files.MARKER))
    if start.startswith(b"PAR1"):
        return _parquet_batches(path)
    if start == partial_files.MARKER or path.suffix == partial_files.SUFFIX:
        return _selected(path, partial_files.read_blocks(path))
    raise InputError(f"{path} is not a Parquet file")


def _parquet_batches(path: Path) -> Iterator[pa.RecordBatch]:
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)
        header_of(path, schema := parquet.schema_arrow)  # refuses a record of a later format
        versions = _versions(parquet.read([VERSION_COLUMN])) if VERSION_COLUMN in schema.names else []
        columns = columns_of(path, schema, versions)
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if group.num_rows:
                rows = _batch_rows(group.num_rows, group.total_byte_size)
                yield from parquet.iter_batches(rows, [index], columns, use_threads=False)


def _dataset_batches(folder: Path) -> Iterator[pa.RecordBatch]:
    """The rows of a folder that `datasets.Dataset.save_to_disk` wrote."""
    for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]:
        with (folder / entry["filename"]).open("rb") as file:
            yield from pa.ipc.open_stream(file)


def _selected(path: Path, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        versions = _versions(batch) if VERSION_COLUMN in batch.schema.names else []
        fields = batch.select(columns_of(path, batch.schema, versions))
        rows = _batch_rows(batch.num_rows, batch.nbytes)
        for start in range(0, batch.num_rows, rows):
            yield fields.slice(start, rows)


def _versions(table: pa.Table | pa.RecordBatch) -> list[int | None]:
    return table[VERSION_COLUMN].unique().to_pylist()


def _batch_rows(rows: int, size: int) -> int:
    return min(max(rows * _BATCH_BYTES // max(size, 1), 1), _BATCH_ROWS)


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(f"{path} is truncated or damaged: {one_line(error)}") from error
