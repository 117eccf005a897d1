"""Trajectories in a versioned Parquet file, one row each. Needs no torch."""

from __future__ import annotations

import contextlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rollout.common.plain import plain
from rollout.common.token_set import TokenSet
from rollout.errors import InputError, one_line
from rollout.sampling import Sampling
from rollout.types import Experts, Image, Rerouting, Resume, Trajectory, Turn

FORMAT_VERSION = 3
_FORMAT_KEY = b"rollout.trajectories.format"
_GROUP_ROWS, _GROUP_BYTES = 4096, 32 << 20

_INTS = pa.list_(pa.int64())
_RESUME = pa.struct([("index", pa.int64()), ("cause", pa.string()), ("recomputed", pa.bool_())])
_TURN = pa.struct([("start", pa.int64()), ("end", pa.int64()), ("sampling", pa.string())])
_DIGEST = pa.struct([("version", pa.int64()), ("digest", pa.string())])
_REROUTING = pa.struct([("index", pa.int64()), ("start", pa.int64()), ("experts", pa.large_binary())])
_IMAGE = pa.struct(
    [
        *((name, pa.int64()) for name in ("start", "length", "token_id")),
        ("data", pa.large_binary()),
        ("settings", pa.string()),
    ]
)
_SCHEMA = pa.schema(
    [
        ("prompt_index", pa.int64()),
        ("sample_index", pa.int64()),
        ("text", pa.string()),
        ("finish_reason", pa.string()),
        ("error", pa.string()),
        ("prompt_ids", _INTS),
        ("token_ids", _INTS),
        ("logprobs", pa.list_(pa.float64())),
        ("versions", _INTS),
        ("loss_mask", pa.list_(pa.int8())),
        ("stale_kv", pa.bool_()),
        ("sampling", pa.string()),
        ("seed", pa.uint64()),
        ("resumes", pa.list_(_RESUME)),
        ("turns", pa.list_(_TURN)),
        ("ledger_index", pa.int64()),
        ("dtype", pa.string()),
        ("eos_token_ids", _INTS),
        ("digests", pa.list_(_DIGEST)),
        ("sampler", pa.string()),
        ("untruncated_logprobs", pa.list_(pa.float64())),
        ("top_logprobs", pa.list_(pa.map_(pa.int64(), pa.float64()))),
        ("kept_ids", pa.list_(pa.large_binary())),
        ("metadata", pa.large_string()),
        ("stop_string", pa.string()),
        ("thinking_ids", pa.list_(_INTS)),
        ("strict_json", pa.bool_()),
        ("routed_experts", pa.large_binary()),
        ("rerouted", pa.list_(_REROUTING)),
        ("quantization", pa.string()),
        ("images", pa.list_(_IMAGE)),
    ],
    metadata={_FORMAT_KEY: str(FORMAT_VERSION)},
)
_ADDED_IN = {
    name: version
    for version, first in ((2, "digests"), (3, "routed_experts"))
    for name in _SCHEMA.names[_SCHEMA.names.index(first) :]
}
"""The format version that brought each column after those of version 1. An older file's trajectories get the
field's default."""
_NULLABLE = {
    "error",
    "seed",
    "ledger_index",
    "dtype",
    "sampler",
    "stop_string",
    "routed_experts",
    "quantization",
}


class TrajectoryWriter:
    """Writes trajectories as they come, in bounded memory. `path` appears, whole, only on `close`.

    If the `with` block raises, an existing `path` is left as it was and the unfinished file is removed.
    To keep what was written, call `close` first.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path, self.count = Path(path).expanduser(), 0
        if self.path.is_dir():
            raise InputError(f"cannot write {self.path}: it is a folder")
        self._draft = self.path.with_name(f".{self.path.name[:100]}.{uuid.uuid4().hex[:8]}.tmp")
        self._rows: list[pa.RecordBatch] = []
        self._bytes = 0
        with self._writing():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._draft.open("wb")
        self._writer = pq.ParquetWriter(self._file, _SCHEMA, compression="zstd", write_page_checksum=True)

    def write(self, trajectory: Trajectory) -> None:
        """A trajectory that cannot be stored raises InputError, and leaves the writer usable."""
        if self._file.closed:
            raise InputError(f"the writer of {self.path} is closed")
        try:
            self._rows.append(pa.RecordBatch.from_pylist([_to_row(trajectory)], _SCHEMA))
        except (pa.ArrowException, AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"cannot store trajectory {self.count}: {one_line(error)}") from error
        self.count += 1
        self._bytes += self._rows[-1].nbytes
        if len(self._rows) >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES:
            with self._writing():
                self._flush()

    def close(self) -> None:
        if self._file.closed:
            return
        try:
            with self._writing():
                self._flush()
                self._writer.close()
                self._file.flush()
                os.fsync(self._file.fileno())
                self._draft.replace(self.path)
        finally:
            self._discard()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()

    def _flush(self) -> None:
        if self._rows:
            self._writer.write_table(pa.Table.from_batches(self._rows).combine_chunks())
        self._rows, self._bytes = [], 0

    def _discard(self) -> None:
        for stream in (self._writer, self._file):
            with contextlib.suppress(OSError, ValueError):
                stream.close()
        self._draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror or one_line(error)}") from error


def save_trajectories(path: str | os.PathLike[str], trajectories: Iterable[Trajectory]) -> None:
    """Replaces `path` atomically."""
    with TrajectoryWriter(path) as writer:
        for trajectory in trajectories:
            writer.write(trajectory)


def load_trajectories(path: str | os.PathLike[str]) -> list[Trajectory]:
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    with file:
        if file.read(4) != b"PAR1":
            raise InputError(f"{path} is not a Parquet file")
        try:
            parquet = pq.ParquetFile(file, page_checksum_verification=True)
            batches = parquet.iter_batches(_GROUP_ROWS, columns=_columns_of(path, parquet.schema_arrow))
            files: dict[bytes, bytes] = {}
            return [_from_row(row, files) for batch in batches for row in batch.to_pylist()]
        except InputError:
            raise
        except (pa.ArrowException, OSError, TypeError, ValueError) as error:
            raise InputError(f"{path} is truncated or damaged: {one_line(error)}") from error


def _columns_of(path: str | os.PathLike[str], schema: pa.Schema) -> list[str]:
    """The columns that a file of its format version has. Raises `InputError` if it lacks one."""
    stamp = (schema.metadata or {}).get(_FORMAT_KEY, b"")
    if not stamp.isdigit() or int(stamp) < 1:
        raise InputError(f"{path} is a Parquet file, but not one of trajectories")
    if int(stamp) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {int(stamp)}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade rollout-service"
        )
    columns = [column for column in _SCHEMA if _ADDED_IN.get(column.name, 1) <= int(stamp)]
    for column in columns:
        if column.name not in schema.names or schema.field(column.name).type != column.type:
            raise InputError(f"{path} has no column {column.name!r} of type {column.type}")
    return [column.name for column in columns]


def _to_row(trajectory: Trajectory) -> dict[str, Any]:
    row = {name: getattr(trajectory, name) for name in _SCHEMA.names}
    _refuse_nulls(row)
    row["sampling"] = _dump_sampling(trajectory.sampling)
    row["resumes"] = [tuple(resume) for resume in trajectory.resumes]
    row["turns"] = [(start, end, _dump_sampling(sampling)) for start, end, sampling in trajectory.turns]
    row["digests"] = list(trajectory.digests.items())
    row["kept_ids"] = [kept.data for kept in trajectory.kept_ids]
    row["metadata"] = json.dumps({str(key): as_json(value) for key, value in trajectory.metadata.items()})
    row["routed_experts"] = (
        None if trajectory.routed_experts is None else _dump_array(trajectory.routed_experts)
    )
    row["rerouted"] = [(index, start, _dump_array(experts)) for index, start, experts in trajectory.rerouted]
    row["images"] = list(map(vars, trajectory.images))
    # An error may quote a bad prompt, and UTF-8 has no room for a lone surrogate.
    row["error"] = trajectory.error and trajectory.error.encode(errors="backslashreplace").decode()
    return row


def _from_row(row: dict[str, Any], files: dict[bytes, bytes]) -> Trajectory:
    """`files` has the images so far, so that the samples of a prompt share theirs."""
    _refuse_nulls(row)
    row["sampling"] = _parse_sampling(row["sampling"])
    row["resumes"] = [Resume(**resume) for resume in row["resumes"]]
    row["turns"] = [Turn(t["start"], t["end"], _parse_sampling(t["sampling"])) for t in row["turns"]]
    row["eos_token_ids"] = tuple(row["eos_token_ids"])
    row["digests"] = {entry["version"]: entry["digest"] for entry in row.get("digests", ())}
    row["top_logprobs"] = list(map(dict, row.get("top_logprobs", ())))
    row["kept_ids"] = list(map(TokenSet, row.get("kept_ids", ())))
    row["metadata"] = json.loads(row.get("metadata", "{}"))
    row["thinking_ids"] = tuple(map(tuple, row.get("thinking_ids", ())))
    if row.get("routed_experts") is not None:
        row["routed_experts"] = _parse_array(row["routed_experts"])
    row["rerouted"] = [
        Rerouting(r["index"], r["start"], _parse_array(r["experts"])) for r in row.get("rerouted", ())
    ]
    row["images"] = [
        Image(**i | {"data": files.setdefault(i["data"], i["data"])}) for i in row.get("images", ())
    ]
    return Trajectory(**row)


def _dump_array(array: Experts) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _parse_array(data: bytes) -> Experts:
    return np.lib.format.read_array(io.BytesIO(data))


def as_json(value: Any) -> Any:
    """A row may hold anything, and that must not cost its tokens. Dates, bytes and other objects become text."""
    try:
        return msgspec.to_builtins(plain(value), str_keys=True, enc_hook=str)
    except (TypeError, ValueError, RecursionError):
        return str(value)


def _refuse_nulls(row: dict[str, Any]) -> None:
    for name, value in row.items():
        if value is None and name not in _NULLABLE:
            raise ValueError(f"{name} is missing")


def _dump_sampling(sampling: Sampling) -> str:
    return json.dumps(sampling.model_dump(exclude_unset=True))


@lru_cache(maxsize=256)
def _parse_sampling(text: str) -> Sampling:
    values = json.loads(text)
    if isinstance(values, dict) and isinstance(heat := values.get("temperature"), int | float) and heat > 2:
        # Format 1 has such samples, as errors.
        return Sampling.model_validate(values | {"temperature": 2}).model_copy(update={"temperature": heat})
    return Sampling(**values)
