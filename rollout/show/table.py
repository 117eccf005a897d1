"""A few numbers for each trajectory of a record or a file, read without building the trajectories."""

from __future__ import annotations

import itertools
import json
import numbers
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rollout.errors import InputError
from rollout.show.decoder import TokenDecoder
from rollout.storage import reader, record
from rollout.types import ENVIRONMENT_VERSION, FAILED, Trajectory

Numbers = NDArray[Any]
_COMMON = ["prompt_index", "sample_index", "finish_reason", "error", "run_id", "fork", "rewards", "timings"]
_OF_PLAIN_FILES = ["prompt_ids", "versions", "loss_mask", "metadata", "steps", "digests"]
_TEXTS = ["finish_reason", "error", "run_id", "fork", "group_id", "fate", "writer_id", "digest"]
_TRIES = 4
_CHUNK_BYTES = 16 << 20


class StringColumn:
    """A column of strings. `codes` index `values` in the order in which they first came, and are -1 for none."""

    def __init__(self, chunks: list[pa.Array]) -> None:
        encoded = pa.chunked_array(chunks, pa.string()).combine_chunks().dictionary_encode()
        self.codes: Numbers = encoded.indices.fill_null(-1).to_numpy()
        self.values: pa.Array = encoded.dictionary

    def __getitem__(self, row: int) -> str | None:
        return None if self.codes[row] < 0 else self.values[self.codes[row]].as_py()

    def is_in(self, *values: str) -> Numbers:
        return np.isin(
            self.codes, [code for value in values if (code := self.values.index(value).as_py()) >= 0]
        )

    def counts(self, rows: Any = slice(None), most: int = 20) -> dict[str, int]:
        """The commonest first."""
        counts = np.bincount(self.codes[rows] + 1, minlength=1)[1:]
        order = np.argsort(-counts, kind="stable")[:most]
        return {self.values[code].as_py(): int(counts[code]) for code in order if counts[code]}


class SampleTable:
    """Row `n` is of `load_trajectories(path)[n]`. `table[name]` is a column of floats, with NaN for what is unknown."""

    def __init__(self, path: Path) -> None:
        self.path, self.files = path, reader.list_files(path)
        self.headers: dict[int, record.PartHeader] = {}
        self._sizes = [0] * len(self.files)
        self._decoders: dict[str | None, TokenDecoder] = {None: TokenDecoder()}
        chunks = [_figures(batch) for batch in _joined(self._batches())]
        if not chunks:
            raise InputError(f"{path} has no trajectory in it")
        self._starts = np.cumsum([0, *self._sizes])
        self.file = np.repeat(np.arange(len(self.files)), self._sizes)
        self.labels = {
            name: StringColumn([chunk.pop(name) for chunk in chunks]) for name in [*_TEXTS, "part_name"]
        }
        self._columns = {
            name: np.concatenate([chunk.pop(name) for chunk in chunks]) for name in list(chunks[0])
        }
        self.failed = self.labels["finish_reason"].is_in(*FAILED)

        group, run = self.labels["group_id"].codes, self.labels["run_id"].codes
        self.run, self.run_row = distinct(group, np.where(run < 0, -1 - np.arange(len(self)), run))
        """Each row's run, and each run's first row. A row with no `run_id` is a run of its own."""
        # A plain file may hold several jobs, each of which numbers its prompts from 0.
        prompt = [np.where(group < 0, each, 0)[self.run_row] for each in (self.file, self["prompt_index"])]
        job = _occurrence(distinct(*prompt, self["sample_index"][self.run_row])[0]) * (
            group[self.run_row] < 0
        )
        of_run, first_run = distinct(group[self.run_row], *prompt, job)
        self.group, self.group_row = of_run[self.run], self.run_row[first_run]
        self.writer, self.writer_row = self._find_writers()

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, name: str) -> Numbers:
        return self._columns[name]

    def find_row(self, number: int) -> int:
        if not -len(self) <= number < len(self):
            raise InputError(f"{self.path} has trajectories 0 to {len(self) - 1}, and no trajectory {number}")
        return number % len(self)

    def find_run(self, start: str) -> list[int]:
        """The rows of the run whose id is `start`, or begins with it."""
        ids = self.labels["run_id"]
        rows = ids.is_in(start)
        if not rows.any():
            found = ids.values.filter(pc.starts_with(ids.values, start))
            if len(found) != 1:
                raise InputError(f"{self.path} has {len(found) or 'no'} runs whose id begins with {start!r}")
            rows = ids.is_in(found[0].as_py())
        return self.leaves(np.flatnonzero(rows)[-1])

    def leaves(self, row: int) -> list[int]:
        """The rows of that row's run."""
        return np.flatnonzero(self.run == self.run[row]).tolist()

    def load(self, rows: Iterable[int]) -> dict[int, Trajectory]:
        wanted, found = np.unique(np.fromiter(rows, int)), dict[int, Trajectory]()
        for file in np.unique(self.file[wanted]):
            own = wanted[self.file[wanted] == file]
            samples = self._read(file, (own - self._starts[file]).tolist())
            found.update(zip(own.tolist(), samples, strict=True))
        return found

    def decoder(self, row: int) -> TokenDecoder:
        """That of the row's record, if the folder still has it."""
        header = self.headers.get(self.file[row])
        name = header.tokenizer if header else None
        if name not in self._decoders:
            file = self.files[self.file[row]].parent / str(name)
            self._decoders[name] = TokenDecoder.load(file) if file.is_file() else TokenDecoder()
        return self._decoders[name]

    def _read(self, file: int, places: list[int]) -> list[Trajectory]:
        """A live record's part may have been replaced since, by one in which a group has grown and moved the rest."""
        path, ids = self.files[file], self.labels["run_id"]
        start, now = self._starts[file], places
        wanted = [(ids[start + place], self.labels["fork"][start + place]) for place in places]
        for _ in range(_TRIES):
            found = dict(zip(sorted(now), reader.read_rows(path, sorted(now)), strict=False))
            if [(found[at].run_id, found[at].fork) if at in found else None for at in now] == wanted:
                return [found[at] for at in now]
            batches = reader.read_columns(path, lambda _: ["run_id"])
            new = _numbered(each for _, batch in batches for each in batch["run_id"].to_pylist())
            old = _numbered(map(ids.__getitem__, range(start, start + places[-1] + 1)))
            place_of = {key: place for place, key in enumerate(new)}
            now = [place_of.get(old[place], len(new)) for place in places]
        raise InputError(f"{path} was replaced while it was being read: try again")

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for number, file in enumerate(self.files):
            for header, batch in reader.read_columns(file, _choose_columns):
                if header:
                    self.headers[number] = header
                self._sizes[number] += batch.num_rows
                yield batch

    def _find_writers(self) -> tuple[Numbers, Numbers]:
        """A plain file names no writer. There, a version that comes again with other weights means a new one."""
        digest = self.labels["digest"].codes
        weights, first = distinct(self["version"], digest)
        has_digest = digest[first] >= 0
        repeat = _occurrence(distinct(self["version"][first], has_digest)[0]) * has_digest
        return distinct(self.labels["writer_id"].codes, repeat[weights])


def distinct(*columns: Numbers) -> tuple[Numbers, Numbers]:
    """Numbers the distinct rows in the order in which they first come. Gives each row's number, and each first row."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        own = pa.array(column, from_pandas=True).dictionary_encode(null_encoding="encode")
        joint = codes * len(own.dictionary) + own.indices.to_numpy()
        codes = pa.array(joint).dictionary_encode().indices.to_numpy().astype(np.int64)
    return codes, np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def _numbered(run_ids: Iterable[str | None]) -> list[tuple[str | None, int]]:
    """Each id, with the number of its leaf."""
    counts: dict[str | None, Iterator[int]] = defaultdict(itertools.count)
    return [(run_id, next(counts[run_id])) for run_id in run_ids]


def _occurrence(codes: Numbers) -> Numbers:
    """How many earlier rows have the same code."""
    order = np.argsort(codes, kind="stable")
    counts = np.empty(len(codes), np.int64)
    counts[order] = np.arange(len(codes)) - np.searchsorted(codes[order], codes[order])
    return counts


def _choose_columns(schema: pa.Schema) -> list[str]:
    names = set(schema.names)
    if names.issuperset(record.COLUMNS.names):
        return [name for name in [*_COMMON, *record.COLUMNS.names] if name in names]
    kind = schema.field("reward").type if "reward" in names else pa.null()
    added = ["reward"] if pa.types.is_floating(kind) or pa.types.is_integer(kind) else []
    return [name for name in [*_COMMON, *_OF_PLAIN_FILES, *added] if name in names]


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """A record has thousands of small parts, and each call into numpy has its cost."""
    waiting, size, names = list[pa.RecordBatch](), 0, None
    for batch in batches:
        if waiting and (size > _CHUNK_BYTES or batch.schema.names != names):
            yield pa.concat_batches(waiting)
            waiting, size = [], 0
        if batch.num_rows:
            waiting.append(batch)
            size, names = size + batch.get_total_buffer_size(), batch.schema.names
    if waiting:
        yield pa.concat_batches(waiting)


def _figures(batch: pa.RecordBatch) -> dict[str, Any]:
    def column(name: str) -> pa.Array:
        if name in batch.schema.names:
            return batch[name]
        return pa.nulls(batch.num_rows, record.SCHEMA.field(name).type if name != "digest" else pa.string())

    found = {name: column(name) for name in _TEXTS}
    found["error"] = pc.utf8_slice_codeunits(found["error"], 0, 200)
    for name in ("prompt_index", "sample_index", *record.COLUMNS.names):
        found.setdefault(name, None if name in _TEXTS else _floats(column(name)))
    _, parts = _entries(column("rewards"))
    found["part_count"] = _lengths(column("rewards"))
    found["part_name"], found["part_value"] = parts.field("name"), _floats(parts.field("value"))
    found |= _times(column("timings"))
    if "loss_mask" in batch.schema.names:
        found |= _of_plain_file(*map(column, ("reward", "rewards", *_OF_PLAIN_FILES)))
    return found


def _of_plain_file(
    added: pa.Array,
    rewards: pa.Array,
    prompt_ids: pa.Array,
    versions: pa.Array,
    loss_mask: pa.Array,
    metadata: pa.Array,
    steps: pa.Array,
    digests: pa.Array,
) -> dict[str, Any]:
    """What a record has as columns. A trajectory's version is its newest, and its reward as `record.reward_of` says."""
    newest = _reduce(np.maximum, versions, versions.flatten().fill_null(ENVIRONMENT_VERSION).to_numpy())
    newest[newest < 0] = np.nan
    reward = _reduce(np.add, rewards, _floats(rewards.flatten().field("value")))
    has_reward = pc.match_substring(metadata, '"reward"').fill_null(False).to_numpy(zero_copy_only=False)
    rows = np.flatnonzero(has_reward & (_lengths(rewards) == 0))
    reward[rows] = list(map(_reward_in, metadata.take(rows).to_pylist()))

    def of_newest(pairs: pa.Array, name: str) -> pa.Array:
        owners, entries = _entries(pairs)
        matches = np.flatnonzero(_floats(entries.field("version")) == newest[owners])
        places = np.full(len(pairs), -1)
        places[owners[matches]] = matches
        return entries.field(name).take(pa.array(places, mask=places < 0))

    return {
        "reward": np.where(np.isnan(own := _floats(added)), reward, own),
        "version": newest,
        "step": _floats(of_newest(steps, "step")),
        "digest": of_newest(digests, "digest"),
        "prompt_tokens": _lengths(prompt_ids).astype(float),
        "context_tokens": (_lengths(prompt_ids) + _lengths(loss_mask)).astype(float),
        "sampled_tokens": np.nan_to_num(
            _reduce(np.add, loss_mask, loss_mask.flatten().fill_null(0).to_numpy())
        ),
    }


def _reward_in(metadata: str) -> float:
    try:
        reward = json.loads(metadata).get("reward")
        return float(reward) if isinstance(reward, numbers.Real) else np.nan
    except (ValueError, AttributeError, OverflowError):
        return np.nan


def _times(timings: pa.Array) -> dict[str, Numbers]:
    turns = timings.flatten()
    of = {field.name: _floats(turns.field(field.name)) for field in turns.type if field.name != "engine"}
    began = np.where(of["began_at"] > 0, of["began_at"], np.nan)
    sums = {
        "queue": np.maximum(of["queued_s"] - of["kv_wait_s"] - of["paused_s"], 0),
        "kv_room": of["kv_wait_s"],
        "prefill": np.maximum(of["prefill_s"] - of["recompute_s"], 0),
        "recompute": of["recompute_s"],
        "decode": of["decode_s"],
        "tools": of["outside_s"],
        "sync": of["paused_s"],
    }
    return {name: _reduce(np.add, timings, values) for name, values in sums.items()} | {
        "began_at": _reduce(np.fmin, timings, began),
        "ended_at": _reduce(np.fmax, timings, began + of["queued_s"] + of["prefill_s"] + of["decode_s"]),
        "context_tokens": _reduce(np.fmax, timings, of["prefill_tokens"] + of["cached_tokens"]),
    }


def _floats(column: pa.Array) -> Numbers:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _lengths(lists: pa.Array) -> Numbers:
    return lists.value_lengths().fill_null(0).to_numpy()


def _entries(lists: pa.Array) -> tuple[Numbers, pa.Array]:
    return np.repeat(np.arange(len(lists)), _lengths(lists)), lists.flatten()


def _reduce(how: np.ufunc, lists: pa.Array, values: Numbers) -> Numbers:
    """Over each list, where `values` has one for each of their entries. An empty list gives NaN."""
    lengths, result = _lengths(lists), np.full(len(lists), np.nan)
    if len(values):
        result[lengths > 0] = how.reduceat(values, (np.cumsum(lengths) - lengths)[lengths > 0], dtype=float)
    return result
