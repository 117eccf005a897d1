"""The format of a recorded run: a folder of trajectory files that also say what became of each group.

Every part has the same columns, so other programs read the folder as one table. What is not a row (the syncs, and
where the time went) is in each part's metadata. The tokenizer is in a subfolder, which those programs skip.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from rollout.errors import InputError, one_line
from rollout.storage import rows
from rollout.types import FAILED, Trajectory

FORMAT_VERSION = 1
_HEADER_KEY = b"rollout.record"
Fate = Literal["taken", "filtered", "dropped", "failed"]
JUDGED = ("taken", "filtered")
"""The fates whose rewards count. In another group only some runs have ended, and those are a biased sample."""
RUN_CAUSES = ("queue", "kv_room", "prefill", "recompute", "decode", "tools", "sync")
CAUSES = (*RUN_CAUSES[:-1], "stragglers", "sync", "source", "trainer")
"""What a stream's time goes to. The `RUN_CAUSES` are those that a run's own timings can tell."""

COLUMNS = pa.schema(
    [
        ("group_id", pa.string()),
        ("fate", pa.string()),
        ("step", pa.int64()),
        ("version", pa.int64()),
        ("staleness", pa.int64()),
        ("recorded_at", pa.float64()),
        ("writer_id", pa.string()),
        ("reward", pa.float64()),
        ("prompt_tokens", pa.int64()),
        ("sampled_tokens", pa.int64()),
    ]
)
"""What a row has beside a trajectory's columns: the fields of its `Entry`, its writer, and three figures."""
SCHEMA = pa.schema([*rows.SCHEMA, *COLUMNS], metadata=rows.SCHEMA.metadata)


@dataclass(frozen=True)
class Entry:
    """What a record says of a group. A gateway's session, or a request to the trainer's endpoint, is a group too."""

    group_id: str
    """A prompt that is sampled again gets a new one."""
    fate: Fate
    recorded_at: float
    """When it met its fate, in Unix time."""
    version: int | None = None
    """The latest of its weights at that time. Versions start again with each service."""
    step: int | None = None
    """What the trainer gave in the sync that made that version."""
    staleness: int | None = None


class RecordedSync(msgspec.Struct, frozen=True):
    """A push that was committed."""

    version: int
    began_at: float
    total_s: float
    paused_s: float
    step: int | None = None
    digest: str = ""
    adapter: str | None = None


class Interval(msgspec.Struct, frozen=True):
    """Where a stream's time went. Intervals do not overlap, and each ends after a sync or a minute."""

    began_at: float
    ended_at: float
    version: int
    step: int | None
    trainer_s: dict[str, float]
    """Seconds by cause, which add up to its length. `trainer` is the trainer's own work, and the rest is its wait."""
    engines_s: dict[str, float]
    """The same for the mean engine. `trainer` is time that it lost for want of a sync or of new prompts."""


class PartHeader(msgspec.Struct, frozen=True):
    """A part's metadata. Each sync and interval is in one part of its writer."""

    format: int = FORMAT_VERSION
    writer_id: str = ""
    """Each stream, gateway and endpoint has its own, so a restart begins a new one."""
    model: str = ""
    tokenizer: str | None = None
    """The path of a `tokenizer.json`, from the folder."""
    syncs: list[RecordedSync] = []
    intervals: list[Interval] = []


class _Version(msgspec.Struct):
    """What the header of every format has."""

    format: int


def schema_with(header: PartHeader) -> pa.Schema:
    return SCHEMA.with_metadata(SCHEMA.metadata | {_HEADER_KEY: msgspec.json.encode(header)})


def header_of(path: Path, schema: pa.Schema) -> PartHeader | None:
    """None for a plain trajectory file, and for a copy that another program saved."""
    if (text := (schema.metadata or {}).get(_HEADER_KEY)) is None:
        return None
    try:
        if (version := msgspec.json.decode(text, type=_Version).format) <= FORMAT_VERSION:
            return msgspec.json.decode(text, type=PartHeader)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged: {one_line(error)}") from error
    raise InputError(
        f"{path} is of a record of format {version}, and this release reads up to {FORMAT_VERSION}: "
        "upgrade rollout-service"
    )


def tokenizer_name(tokenizer_json: str) -> str:
    """`datasets` skips a folder whose name starts with two underscores, and pandas one that starts with one."""
    return f"__tokenizers__/{xxhash.xxh3_64_hexdigest(tokenizer_json.encode())}.json"


def reward_of(trajectory: Trajectory) -> float | None:
    """The sum of its `rewards`, or else a number in `metadata["reward"]`. A failed sample has none."""
    if trajectory.finish_reason in FAILED:
        return None
    reward = sum(trajectory.rewards.values()) if trajectory.rewards else trajectory.metadata.get("reward")
    return float(reward) if isinstance(reward, numbers.Real) and abs(float(reward)) < 1e300 else None


def length_of(trajectory: Trajectory) -> int:
    return len(trajectory._stored("prompt_ids")) + len(trajectory._stored("token_ids"))


def sampled_tokens(trajectory: Trajectory) -> int:
    return int(np.count_nonzero(trajectory.as_array("loss_mask")))


def to_batch(groups: Iterable[tuple[Entry, Sequence[Trajectory]]], writer_id: str) -> pa.RecordBatch:
    groups = [(_completed(entry, whole), whole) for entry, whole in groups]
    pairs = [(entry, each) for entry, whole in groups for each in whole]
    own = pa.RecordBatch.from_pylist(
        [
            vars(entry)
            | {
                "writer_id": writer_id,
                "reward": reward_of(each),
                "prompt_tokens": len(each._stored("prompt_ids")),
                "sampled_tokens": sampled_tokens(each),
            }
            for entry, each in pairs
        ],
        COLUMNS,
    )
    shared = rows.to_batch(*(_storable(each) for _, each in pairs))
    return pa.RecordBatch.from_arrays([*shared.columns, *own.columns], schema=SCHEMA)


def _completed(entry: Entry, trajectories: Sequence[Trajectory]) -> Entry:
    """Where no stream has judged it, a group with no result has failed, and its version is its newest token's."""
    if entry.version is None and all(each.finish_reason in FAILED for each in trajectories):
        entry = replace(entry, fate="failed")
    if entry.version is not None or not (
        newest := [max(each.digests) for each in trajectories if each.digests]
    ):
        return entry
    steps = {version: step for each in trajectories for version, step in each.steps.items()}
    return replace(entry, version=max(newest), step=steps.get(max(newest)))


def _storable(trajectory: Trajectory) -> Trajectory:
    """A refused prompt can have ids that no column holds. Its error names the first."""
    if trajectory.error and trajectory.as_array("prompt_ids").dtype.kind != "i":
        return trajectory._replace(prompt_ids=[])
    return trajectory
