"""The columns of a trajectory file, and how a trajectory becomes a row and comes back, in every format version."""

from __future__ import annotations

import io
import itertools
import json
from array import array
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollout.common.plain import plain
from rollout.common.token_set import TokenSet
from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.types import NUMBER_FIELDS, Experts, Image, KeptKv, Rerouting, Resume, Timing, Trajectory, Turn

FORMAT_VERSION = 4
VERSION_COLUMN = "format_version"
_FORMAT_KEY = b"rollout.trajectories.format"

_INTS = pa.list_(pa.int64())
_RESUME = pa.struct([("index", pa.int64()), ("cause", pa.string()), ("recomputed", pa.bool_())])
_TURN = pa.struct([("start", pa.int64()), ("end", pa.int64()), ("sampling", pa.string())])
_KEPT_KV = pa.struct([("index", pa.int64()), ("positions", pa.int64())])
_DIGEST = pa.struct([("version", pa.int64()), ("digest", pa.string())])
_STEP = pa.struct([("version", pa.int64()), ("step", pa.int64())])
_TIMING = pa.struct(
    [
        *((name, pa.float64()) for name in ("queued_s", "prefill_s", "decode_s", "outside_s")),
        *((name, pa.int64()) for name in ("prefill_tokens", "cached_tokens")),
        ("engine", pa.string()),
        *((name, pa.float64()) for name in ("began_at", "kv_wait_s", "paused_s", "recompute_s")),
    ]
)
_REWARD = pa.struct([("name", pa.string()), ("value", pa.float64())])
_TOP_LOGPROB = pa.struct([("token_id", pa.int64()), ("logprob", pa.float64())])
_REROUTING = pa.struct([("index", pa.int64()), ("start", pa.int64()), ("experts", pa.large_binary())])
_IMAGE = pa.struct(
    [
        *((name, pa.int64()) for name in ("start", "length", "token_id")),
        ("data", pa.large_binary()),
        ("settings", pa.string()),
    ]
)
SCHEMA = pa.schema(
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
        ("seed", pa.decimal128(20)),  # pandas would round integers to floats, if any is null
        ("resumes", pa.list_(_RESUME)),
        ("turns", pa.list_(_TURN)),
        ("ledger_index", pa.int64()),
        ("dtype", pa.string()),
        ("eos_token_ids", _INTS),
        ("digests", pa.list_(_DIGEST)),
        ("sampler", pa.string()),
        ("untruncated_logprobs", pa.list_(pa.float64())),
        ("top_logprobs", pa.list_(pa.list_(_TOP_LOGPROB))),  # `datasets` cannot open a map
        ("kept_ids", pa.list_(pa.large_binary())),
        ("metadata", pa.large_string()),
        ("stop_string", pa.string()),
        ("thinking_ids", pa.list_(_INTS)),
        ("strict_json", pa.bool_()),
        ("routed_experts", pa.large_binary()),
        ("rerouted", pa.list_(_REROUTING)),
        ("quantization", pa.string()),
        ("images", pa.list_(_IMAGE)),
        ("kept_kv", pa.list_(_KEPT_KV)),
        ("run_id", pa.string()),
        ("fork", pa.string()),
        ("discarded", pa.bool_()),
        ("rewards", pa.list_(_REWARD)),
        ("turn_rewards", pa.list_(pa.float64())),
        ("timings", pa.list_(_TIMING)),
        ("steps", pa.list_(_STEP)),
        (VERSION_COLUMN, pa.int64()),
    ],
    metadata={_FORMAT_KEY: str(FORMAT_VERSION)},
)
_FIELDS = [name for name in SCHEMA.names if name != VERSION_COLUMN]
_ADDED_IN = {
    name: version
    for version, first in ((2, "digests"), (3, "routed_experts"), (4, "kept_kv"))
    for name in _FIELDS[_FIELDS.index(first) :]
}
"""The format version that brought each column after those of version 1. An older file's trajectories get the
field's default."""
_DTYPES = {name: SCHEMA.field(name).type.value_type.to_pandas_dtype() for name in NUMBER_FIELDS}
_NULLABLE = {
    "error",
    "seed",
    "ledger_index",
    "dtype",
    "sampler",
    "stop_string",
    "routed_experts",
    "quantization",
    "run_id",
    "fork",
}


def to_batch(*trajectories: Trajectory) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist(list(map(_to_row, trajectories)), SCHEMA)


def from_batch(batch: pa.RecordBatch, images: dict[bytes, bytes]) -> list[Trajectory]:
    """`batch` has the columns that `columns_of` chose. `images` has those so far, which trajectories then share."""
    columns = {name: _values(name, batch[name]) for name in batch.schema.names}
    rows = zip(*columns.values(), strict=True)
    return [_from_row(dict(zip(columns, row, strict=True)), images) for row in rows]


def to_message(trajectories: Iterable[Trajectory]) -> list[bytes]:
    """For another process that has this release."""
    return [to_batch(each).serialize().to_pybytes() for each in trajectories]


def from_message(rows: Iterable[bytes]) -> list[Trajectory]:
    images: dict[bytes, bytes] = {}
    return [from_batch(pa.ipc.read_record_batch(row, SCHEMA).select(_FIELDS), images)[0] for row in rows]


def columns_of(path: Path, schema: pa.Schema, versions: Iterable[Any] = ()) -> list[str]:
    """The columns that hold a trajectory's fields in this file. `versions` are the values of its `VERSION_COLUMN`.

    pandas, DuckDB and polars drop a file's metadata. A copy from before that column has the version of its newest one.
    """
    known = [name for name in schema.names if name in _FIELDS]
    if stamp := (schema.metadata or {}).get(_FORMAT_KEY):
        versions = [stamp]
    try:
        version = max(map(int, versions), default=max((_ADDED_IN.get(name, 1) for name in known), default=1))
    except (TypeError, ValueError):
        raise InputError(
            f"{path} has rows without a format version. To join files of several versions, "
            "use load_trajectories and save_trajectories"
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}: "
            "upgrade rollout-service"
        )
    if "token_ids" not in known and VERSION_COLUMN not in schema.names:
        raise InputError(f"{path} is a table, but not one of trajectories")
    columns = [name for name in _FIELDS if _ADDED_IN.get(name, 1) <= version]
    for name in columns:
        if name not in known:
            raise InputError(f"{path} has no column {name!r}: a copy must keep every column")
    return columns


def _values(name: str, column: pa.Array) -> list[Any]:
    """Other programs choose their own types: wider ones, floats for integers beside nulls, and null for empty lists."""
    if name == "seed":
        return list(map(_parse_seed, column.to_pylist()))
    if name == "top_logprobs":
        return [row and list(map(_parse_top_logprobs, row)) for row in column.to_pylist()]
    try:
        column = column.cast(SCHEMA.field(name).type)
    except pa.ArrowException as error:
        raise ValueError(f"the column {name!r} has the type {column.type}: {error}") from error
    if name in NUMBER_FIELDS and not column.null_count and not (flat := column.flatten()).null_count:
        return _arrays(flat.to_numpy(), column.offsets.to_numpy())
    return column.to_pylist()


def _arrays(values: NDArray[Any], offsets: NDArray[Any]) -> list[Any]:
    """Each row's numbers, in 32 bits where that loses nothing."""
    if values.itemsize > 4:
        with np.errstate(over="ignore"):
            narrow = values.astype(np.float32 if values.dtype.kind == "f" else np.int32)
        values = narrow if (narrow == values).all() else values
    rows, zero = [], array(values.dtype.char, [0])
    for start, end in itertools.pairwise((offsets - offsets[0]).tolist()):
        rows.append(zero * (end - start))
        memoryview(rows[-1])[:] = values[start:end].data
    return rows


def _parse_seed(seed: Any) -> int | None:
    if isinstance(seed, float) and seed >= 2**53:
        raise ValueError(
            "its seeds were rounded to floats, as pandas does to a file before format 4. "
            "Copy the original again, after read_parquet(path, dtype_backend='pyarrow')"
        )
    return None if seed is None else int(seed)


def _parse_top_logprobs(entries: list[Any]) -> dict[int, float]:
    """Before format 4 they were a map, which its copies have as pairs, or as structs of `key` and `value`."""
    top = {}
    for entry in entries:
        if not isinstance(entry, dict):
            token_id, logprob = entry
        elif "key" in entry:
            token_id, logprob = entry["key"], entry["value"]
        else:
            token_id, logprob = entry["token_id"], entry["logprob"]
        top[int(token_id)] = logprob
    return top


def _to_row(trajectory: Trajectory) -> dict[str, Any]:
    row = {
        name: trajectory._stored(name) if name in NUMBER_FIELDS else getattr(trajectory, name)
        for name in _FIELDS
    }
    for name, dtype in _DTYPES.items():
        if type(row[name]) is array:
            row[name] = np.asarray(row[name], dtype)
    _refuse_nulls(row)
    row[VERSION_COLUMN] = FORMAT_VERSION
    row["seed"] = None if trajectory.seed is None else int(trajectory.seed)
    row["top_logprobs"] = [list(top.items()) for top in trajectory.top_logprobs]
    row["sampling"] = _dump_sampling(trajectory.sampling)
    row["resumes"] = [tuple(resume) for resume in trajectory.resumes]
    row["turns"] = [(start, end, _dump_sampling(sampling)) for start, end, sampling in trajectory.turns]
    row["kept_kv"] = [tuple(kept) for kept in trajectory.kept_kv]
    row["digests"] = list(trajectory.digests.items())
    row["steps"] = list(trajectory.steps.items())
    row["timings"] = list(map(tuple, trajectory.timings))
    row["rewards"] = list(trajectory.rewards.items())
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


def _from_row(row: dict[str, Any], images: dict[bytes, bytes]) -> Trajectory:
    _refuse_nulls(row)
    row["sampling"] = _parse_sampling(row["sampling"])
    row["resumes"] = [Resume(**resume) for resume in row["resumes"]]
    row["turns"] = [Turn(t["start"], t["end"], _parse_sampling(t["sampling"])) for t in row["turns"]]
    row["kept_kv"] = [KeptKv(**kept) for kept in row.get("kept_kv", ())]
    row["eos_token_ids"] = tuple(row["eos_token_ids"])
    row["digests"] = {entry["version"]: entry["digest"] for entry in row.get("digests", ())}
    row["steps"] = {entry["version"]: entry["step"] for entry in row.get("steps", ())}
    row["timings"] = [Timing(**timing) for timing in row.get("timings", ())]
    row["rewards"] = {entry["name"]: entry["value"] for entry in row.get("rewards", ())}
    row["kept_ids"] = list(map(TokenSet, row.get("kept_ids", ())))
    row["metadata"] = json.loads(row.get("metadata", "{}"))
    row["thinking_ids"] = tuple(map(tuple, row.get("thinking_ids", ())))
    if row.get("routed_experts") is not None:
        row["routed_experts"] = _parse_array(row["routed_experts"])
    row["rerouted"] = [
        Rerouting(r["index"], r["start"], _parse_array(r["experts"])) for r in row.get("rerouted", ())
    ]
    row["images"] = [
        Image(**i | {"data": images.setdefault(i["data"], i["data"])}) for i in row.get("images", ())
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
