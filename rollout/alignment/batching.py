"""Arranges the legs of one version so that the model reads little twice: in rows, under shared prefixes, in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rollout.alignment.plan import Chain, Leg
from rollout.models.prefixes import Tokens, sorted_by_prefix
from rollout.types import Trajectory

LEAST_SHARED = 128
"""A shorter prefix saves less than its own pass costs."""
_LEAST_SAVED = 512


@dataclass(eq=False)
class BatchRow:
    """One sequence that the model reads, and the legs that are scored on the way."""

    legs: list[tuple[Chain, Leg]]

    @property
    def sample(self) -> Trajectory:
        return self.legs[0][0].sample

    @property
    def length(self) -> int:
        """With the last token that is scored, which is not read."""
        return len(self.sample.prompt_ids) + max(leg.high for _, leg in self.legs)

    @property
    def context(self) -> int:
        """How many positions come before the first that predicts a scored token."""
        return len(self.sample.prompt_ids) - 1 + min(leg.low for _, leg in self.legs)

    def ids(self, count: int) -> np.ndarray:
        prompt = self.sample.prompt_ids[:count]
        return np.concatenate(
            [np.asarray(part, np.int64) for part in (prompt, self.sample.token_ids[: count - len(prompt)])]
        )


def as_rows(legs: Sequence[tuple[Chain, Leg]], is_routed: Callable[[Trajectory], bool]) -> list[BatchRow]:
    """The legs of one sample share a row, as an agent's turns do. A replayed routing is a leg's own."""
    rows: dict[int, BatchRow] = {}
    for chain, leg in legs:
        owner = leg if chain.sample.rerouted and is_routed(chain.sample) else chain.sample
        rows.setdefault(id(owner), BatchRow([])).legs.append((chain, leg))
    return list(rows.values())


def by_prefix(
    rows: Sequence[BatchRow], most: int, is_routed: Callable[[Trajectory], bool]
) -> Iterator[tuple[int, list[BatchRow]]]:
    """Groups of rows, each with the number of positions, up to `most`, whose KV is the same for them all."""
    distinct: dict[bytes, bytes] = {}  # so that a group's prompt is held once

    def context(row: BatchRow) -> Tokens:
        """It ends where a later token saw other experts."""
        sample, routed = row.sample, is_routed(row.sample)
        count = min(max(row.context, 0), most, *(change.start for change in sample.rerouted if routed))
        ids = distinct.setdefault(key := row.ids(count).astype(np.int32).tobytes(), key)
        return Tokens(np.frombuffer(ids, np.int32), sample.routed_experts if routed else None, sample.images)

    order, common = sorted_by_prefix([context(row) for row in rows])
    ordered, common = [rows[index] for index in order], [*common, 0]

    alone, start = list[BatchRow](), 0
    while start < len(ordered):
        end, shared = start + 1, most
        # A row joins if that saves positions, and it has not far more in common with the next.
        while (less := min(shared, common[end])) >= LEAST_SHARED and common[end + 1] <= 2 * less:
            if (end - start) * less <= (end - start - 1) * shared:
                break
            end, shared = end + 1, less
        if (end - start - 1) * shared >= _LEAST_SAVED:
            yield shared, ordered[start:end]
        else:
            alone += ordered[start:end]
        start = end
    yield 0, alone


def batches(
    rows: Sequence[BatchRow], shared: int, most_tokens: int, most_kv: int
) -> Iterator[list[BatchRow]]:
    """Rows of like length together, longest first. One with images is alone, and next to others with the same."""
    with_images = (row for row in rows if row.sample.images)
    for row in sorted(with_images, key=lambda row: [image.data for image in row.sample.images]):
        yield [row]
    rows = sorted((row for row in rows if not row.sample.images), key=lambda row: row.length, reverse=True)
    start = 0
    while start < len(rows):
        length = rows[start].length
        count = max(1, min(most_tokens // max(length - shared, 16), most_kv // max(length, 1)))
        yield rows[start : start + count]
        start += count
