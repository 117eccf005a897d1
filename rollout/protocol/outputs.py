"""How tokens travel from an engine to a client: one message of flat arrays, however many samples it covers."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

Note = dict[str, Any]
"""The scheduler's (`resume`, `stale_kv`, `receipt`), to which a sample's last segment adds `finish`, and may
add `error` and `cut`. A `finish` of `moved` asks the client to carry on elsewhere."""

Segment = tuple[int, int, list[int], list[float], Note | None]
"""A run of one sample's tokens from one version: the sample's id, the version, tokens, logprobs and a note."""


class OutputBatch(NamedTuple):
    """All that an engine has produced for one client since the last tick. Each segment is a row."""

    samples: array[int]
    versions: array[int]
    sizes: array[int]
    tokens: array[int]
    logprobs: array[float]
    """In float32, as vLLM computes them."""
    notes: dict[int, Note]
    """By row."""
    active: int
    """Requests on the engine, from every client."""

    @classmethod
    def pack(cls, segments: Sequence[Segment], active: int) -> OutputBatch:
        samples, versions, tokens, logprobs, notes = zip(*segments, strict=True) if segments else [()] * 5
        sizes = list(map(len, tokens))
        if sizes != list(map(len, logprobs)):  # flattening would give a sample its neighbour's
            raise ValueError("a segment's tokens and logprobs differ in number")
        return cls(
            array("q", samples),
            array("q", versions),
            array("i", sizes),
            array("i", list(chain.from_iterable(tokens))),
            array("f", list(chain.from_iterable(logprobs))),
            {row: note for row, note in enumerate(notes) if note is not None},
            active,
        )

    def segments(self) -> Iterator[tuple[int, int, array[int], array[float], Note | None]]:
        tokens, logprobs, note_of, end = self.tokens, self.logprobs, self.notes.get, 0
        rows = zip(self.samples, self.versions, self.sizes, strict=True)
        for row, (sample, version, size) in enumerate(rows):
            start, end = end, end + size
            yield sample, version, tokens[start:end], logprobs[start:end], note_of(row)
