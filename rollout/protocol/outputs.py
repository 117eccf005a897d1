"""How tokens travel from an engine to a client: one message of flat arrays, however many samples it covers."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypedDict

from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import EngineLoad
from scheduler_ext.protocol import Cause, Receipt

Finish = Literal["stop", "length", "aborted", "error", "moved"]
"""How a request ended on an engine. `moved` asks the client to carry it on elsewhere."""


class Note(TypedDict, total=False):
    """What an engine says beside a sample's tokens. The first five keys are the scheduler's."""

    resume: tuple[Cause, bool]
    stale_kv: bool
    kept_kv: int
    receipt: Receipt | None
    """Absent if the engine core did not end the request, and None if it ended it without one."""
    times: Sequence[Any]
    """With a receipt: the request's `RequestTimes`."""
    adapter: tuple[int, str]
    """For the actor alone, on the first tokens under a version of an adapter: that version and its digest."""
    digest: tuple[int, str]
    """On a sample's first tokens of a version: that version, and the digest that the engine read back."""
    step: int
    """With that: the trainer's `step` for the version, if it gave one."""
    routed: list[Any]
    routed_by: bytes
    routing_shape: tuple[int, int, str]
    """As the scheduler gives them. `routed` grows to cover the whole segment."""
    scores: tuple[list[float], list[dict[int, float]]]
    """The logprobs of the prompt's `scored` tokens, and the top ones at their places."""
    cached_tokens: int
    """On a sample's first tokens: how many of the prompt's had their KV in the cache, if any did."""
    finish: Finish
    """Only on a sample's last segment."""
    error: str
    stop_string: str | None
    cut: bool
    """The actor cut the sample at a stop string, so the receipt may hold more tokens."""


@dataclass(slots=True)
class Segment:
    """Consecutive tokens of one sample. The note describes the first of them, or the sample's end."""

    sample_id: int
    columns: TokenColumns
    note: Note | None = None
    token_hash: int = 0
    """The sum of the hashes of the sample's tokens on this engine, up to the end of this segment."""


class OutputBatch(NamedTuple):
    """The segments that an engine has produced for one client since that client's last poll."""

    sample_ids: array[int]
    sizes: array[int]
    token_hashes: array[int]
    columns: TokenColumns
    notes: dict[int, Note]
    optional: dict[int, dict[str, list[Any]]]
    """The optional columns. Both are by the segment's position."""
    load: EngineLoad

    @classmethod
    def pack(cls, segments: Sequence[Segment], load: EngineLoad) -> OutputBatch:
        return cls(
            array("q", [segment.sample_id for segment in segments]),
            array("i", [len(segment.columns.token_ids) for segment in segments]),
            array("q", [segment.token_hash for segment in segments]),
            TokenColumns.concatenate([segment.columns for segment in segments]),
            {row: segment.note for row, segment in enumerate(segments) if segment.note is not None},
            {row: some for row, segment in enumerate(segments) if (some := segment.columns.optional())},
            load,
        )

    def segments(self) -> Iterator[Segment]:
        end = 0
        for row, (sample_id, size, token_hash) in enumerate(
            zip(self.sample_ids, self.sizes, self.token_hashes, strict=True)
        ):
            start, end = end, end + size
            columns = self.columns[start:end]
            if row in self.optional:
                columns = replace(columns, **self.optional[row])
            yield Segment(sample_id, columns, self.notes.get(row), token_hash)
