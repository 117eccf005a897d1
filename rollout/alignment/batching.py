"""Arranges the legs of one version so that the model reads little twice: in rows, under shared prefixes, in batches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rollout.alignment.plan import Chain, Leg
from rollout.models.prefixes import common_length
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
    numbers: dict[tuple[bytes, str], int] = {}

    def context(row: BatchRow) -> bytes:
        """Its ids, in which each image's placeholders are a negative number of its own."""
        ids = row.ids(min(max(row.context, 0), most)).astype(np.int32)
        for image in row.sample.images:
            number = numbers.setdefault((image.data, image.settings), len(numbers))
            span = ids[image.start : image.end]
            span[span == image.token_id] = ~number
        return ids.tobytes()

    distinct: dict[bytes, bytes] = {}  # so that a group's prompt is held once
    keys = {row: distinct.setdefault(key := context(row), key) for row in rows}
    ordered = sorted(rows, key=keys.__getitem__)
    common = [0] * (len(rows) + 1)
    for place, (one, other) in enumerate(pairwise(ordered), 1):
        count = common_length(*(np.frombuffer(keys[row], np.int32) for row in (one, other)))
        if is_routed(one.sample) or is_routed(other.sample):
            count = _routed_alike(one.sample, other.sample, count)
        images = [*one.sample.images, *other.sample.images]
        common[place] = min(
            (image.start for image in images if image.start < count < image.end), default=count
        )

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


def _routed_alike(one: Trajectory, other: Trajectory, count: int) -> int:
    """How many of the first `count` positions went to the same experts, whichever token saw them."""
    ours, theirs = one.routed_experts, other.routed_experts
    if ours is None or theirs is None or ours.shape[1:] != theirs.shape[1:]:
        return 0
    count = min([count, *(change.start for change in (*one.rerouted, *other.rerouted))])
    return common_length(ours[:count], theirs[:count])
