"""Finds the prefixes that trajectories share, and lays them out so that each is computed once."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from rollout.types import Experts, Image


@dataclass(frozen=True)
class Tokens:
    """What a model is given for one trajectory. Two share a position if all of this is the same up to it."""

    ids: NDArray[np.integer[Any]]
    experts: Experts | None = None
    images: Sequence[Image] = ()

    def at(self, position: int) -> tuple[Any, ...]:
        """Orders two that first differ here."""
        if position >= len(self.ids):
            return ()
        experts = [] if self.experts is None else self.experts[position : position + 1].tolist()
        images = [(each.data, each.settings) for each in self.images if each.start == position]
        return int(self.ids[position]), experts, images

    def first_difference(self, other: Tokens) -> int:
        end = common_length(self.ids, other.ids)
        ours, theirs = (() if each.experts is None else each.experts[:end] for each in (self, other))
        if len(ours) or len(theirs):
            rows = common_length(ours, theirs)
            end = end if rows == len(ours) == len(theirs) else rows
        for one, two in itertools.zip_longest(self.images, other.images):
            if one != two:
                return min(end, *(each.start for each in (one, two) if each))
        return end

    def shared_with(self, other: Tokens) -> int:
        """An image is encoded whole, so a prefix cannot end inside one."""
        end = self.first_difference(other)
        return next((each.start for each in self.images if each.start < end < each.end), end)


def common_length(one: Any, two: Any) -> int:
    """How many of two arrays' first entries are equal."""
    if not (count := min(len(one), len(two))):
        return 0
    differs = (one[:count] != two[:count]).reshape(count, -1)
    first = int(differs.argmax())
    return first // differs.shape[1] if differs.flat[first] else count


def sorted_by_prefix(samples: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """An order in which those with a common prefix are together, and what each shares with the one before it."""

    def compare(one: int, two: int) -> int:
        position = samples[one].first_difference(samples[two])
        ours, theirs = samples[one].at(position), samples[two].at(position)
        return (ours > theirs) - (ours < theirs)

    order = sorted(range(len(samples)), key=functools.cmp_to_key(compare))
    return order, [0, *(samples[one].shared_with(samples[two]) for one, two in itertools.pairwise(order))]


class PrefixTree:
    """The layout of a tree batch. The model is given the packed batch without the prefixes that it has already had.

    Sample `i` has `lengths[i]` tokens, of which the first `shared[i]` are also those of the earlier `sources[i]`:

        packed     7 8 5 6 | 7 8 4 | 7 8 5 9
        computed   7 8 5 6 |     4 |       9
        places     0 1 2 3 | 0 1 4 | 0 1 2 5

    `pieces` has the lengths of the computed tokens' stretches without a branch: here `7 8`, `5`, `6`, `4` and `9`.
    """

    def __init__(self, lengths: Sequence[int], shared: Sequence[int], sources: Sequence[int]) -> None:
        self.lengths, self.shared, self.sources = list(lengths), list(shared), list(sources)
        self.tokens = sum(lengths) - sum(shared)
        """How many the model computes."""
        self.places = np.empty(sum(lengths), np.int64)
        """For each packed token, where it is among those."""
        starts, done = [0, *itertools.accumulate(lengths)], 0
        is_computed, cuts = np.ones(len(self.places), np.bool_), {0}
        for start, length, common, source in zip(starts, lengths, shared, sources, strict=False):
            self.places[start : start + common] = self.places[starts[source] : starts[source] + common]
            self.places[start + common : start + length] = np.arange(done, done := done + length - common)
            is_computed[start : start + common] = False
            cuts.add(done)
            if common:
                cuts.add(int(self.places[start + common - 1]) + 1)
        self.computed = np.flatnonzero(is_computed)
        """The packed tokens that the model is given."""
        edges = sorted(cuts)
        self.pieces = [end - start for start, end in itertools.pairwise(edges)]
        self.paths: list[list[int]] = []
        """For each sample, the numbers of its pieces."""
        for start, length in zip(starts, lengths, strict=False):
            self.paths.append(path := [])
            at = start
            while at < start + length:
                path.append(bisect.bisect_left(edges, self.places[at]))
                at += self.pieces[path[-1]]

    @classmethod
    def of(cls, samples: Sequence[Tokens]) -> PrefixTree:
        """An earlier sample that shares the most with one is its nearest such neighbour in sorted order."""
        order, common = sorted_by_prefix(samples)
        best = [(0, 0)] * len(samples)
        for indices, gaps in ((order, common), (order[::-1], [0, *common[:0:-1]])):
            stack: list[tuple[int, float]] = []  # rising indices, each with what it shares with the one below
            for index, gap in zip(indices, gaps, strict=True):
                least: float = gap
                while stack and stack[-1][0] > index:
                    least = min(least, stack.pop()[1])
                if stack:
                    best[index] = max(best[index], (int(least), stack[-1][0]))
                stack.append((index, least if stack else math.inf))
        return cls([len(each.ids) for each in samples], *zip(*best, strict=True))

    def with_sample(self, length: int) -> PrefixTree:
        """With one more that shares nothing."""
        return PrefixTree([*self.lengths, length], [*self.shared, 0], [*self.sources, 0])
