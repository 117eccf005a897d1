"""Reads trajectory files, their partial files, and the copies that other programs save."""

from __future__ import annotations

import bisect
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from rollout.errors import InputError, one_line
from rollout.storage import partial as partial_files
from rollout.storage.record import SCHEMA, PartHeader, header_of
from rollout.storage.rows import VERSION_COLUMN, columns_of, from_batch
from rollout.types import Trajectory

log = logging.getLogger(__name__)
_BATCH_ROWS, _BATCH_BYTES = 128, 4 << 20
_COLUMN_ROWS = 8192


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


def list_files(path: Path) -> list[Path]:
    """Those that `load_trajectories` reads, in its order. For a file that is not there yet, what its writer flushed."""
    with _reading(path):
        return _choose_files(path, partial=not path.exists())


def read_columns(
    file: Path, choose: Callable[[pa.Schema], list[str]]
) -> Iterator[tuple[PartHeader | None, pa.RecordBatch]]:
    """The columns that `choose` picks from the file's, in a record's types. Of Parquet it reads no others."""
    with _reading(file):
        if not _is_parquet(file):
            for batch in _whole_batches(file):
                _checked_columns(file, batch)
                yield None, _standard(batch.select(choose(batch.schema)))
            return
        with _open_parquet(file) as (parquet, schema, header, _):
            for index in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(index)
                rows = _batch_rows(group.num_rows, group.total_byte_size // 8, _COLUMN_ROWS)
                for batch in parquet.iter_batches(rows, [index], choose(schema), use_threads=False):
                    yield header, batch if header else _standard(batch)


def read_rows(file: Path, rows: Sequence[int]) -> list[Trajectory]:
    """The trajectories at those places, which must rise."""

    def among(start: int, count: int) -> list[int]:
        own = rows[bisect.bisect_left(rows, start) : bisect.bisect_left(rows, start + count)]
        return [row - start for row in own]

    found, images = list[Trajectory](), dict[bytes, bytes]()
    with _reading(file):
        for start, batch in _batches(file, lambda start, count: bool(among(start, count))):
            if own := among(start, batch.num_rows):
                found += from_batch(batch.take(own), images)
            if len(found) == len(rows):
                break
    return found


def _iterate(files: list[Path], images: dict[bytes, bytes] | None = None) -> Iterator[Trajectory]:
    for file in files:
        with _reading(file):
            for _, batch in _batches(file):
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


def _batches(
    path: Path, is_wanted: Callable[[int, int], bool] = lambda start, count: True
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """A few rows at a time, with the first one's place, and only the columns of a trajectory's fields.

    It skips the row groups that are not wanted.
    """
    start = 0
    if not _is_parquet(path):
        for batch in _whole_batches(path):
            fields, rows = (
                batch.select(_checked_columns(path, batch)),
                _batch_rows(batch.num_rows, batch.nbytes),
            )
            for offset in range(0, batch.num_rows, rows):
                yield start + offset, fields.slice(offset, rows)
            start += batch.num_rows
        return
    with _open_parquet(path) as (parquet, _, _, columns):
        for index in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(index)
            if not group.num_rows or not is_wanted(start, group.num_rows):
                start += group.num_rows
                continue
            rows = _batch_rows(group.num_rows, group.total_byte_size)
            for batch in parquet.iter_batches(rows, [index], columns, use_threads=False):
                yield start, batch
                start += batch.num_rows


def _is_parquet(path: Path) -> bool:
    """If not, it is a partial file or a dataset's folder."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        start = file.read(len(partial_files.MARKER))
    if start.startswith(b"PAR1"):
        return True
    if start == partial_files.MARKER or path.suffix == partial_files.SUFFIX:
        return False
    raise InputError(f"{path} is not a Parquet file")


@contextlib.contextmanager
def _open_parquet(path: Path) -> Iterator[tuple[pq.ParquetFile, pa.Schema, PartHeader | None, list[str]]]:
    """Also gives the columns of a trajectory's fields. It refuses a later format."""
    with path.open("rb") as file:
        parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False, buffer_size=1 << 20)
        header = header_of(path, schema := parquet.schema_arrow)
        has_versions = header is None and VERSION_COLUMN in schema.names
        versions = _versions(parquet.read([VERSION_COLUMN])) if has_versions else []
        yield parquet, schema, header, columns_of(path, schema, versions)


def _whole_batches(path: Path) -> Iterator[pa.RecordBatch]:
    return _dataset_batches(path) if path.is_dir() else partial_files.read_blocks(path)


def _dataset_batches(folder: Path) -> Iterator[pa.RecordBatch]:
    """The rows of a folder that `datasets.Dataset.save_to_disk` wrote."""
    for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]:
        with (folder / entry["filename"]).open("rb") as file:
            yield from pa.ipc.open_stream(file)


def _checked_columns(path: Path, batch: pa.RecordBatch) -> list[str]:
    return columns_of(path, batch.schema, _versions(batch) if VERSION_COLUMN in batch.schema.names else [])


def _standard(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.cast(pa.schema([SCHEMA.field(name) for name in batch.schema.names]))


def _versions(table: pa.Table | pa.RecordBatch) -> list[int | None]:
    return table[VERSION_COLUMN].unique().to_pylist()


def _batch_rows(rows: int, size: int, most: int = _BATCH_ROWS) -> int:
    return min(max(rows * _BATCH_BYTES // max(size, 1), 1), most)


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
