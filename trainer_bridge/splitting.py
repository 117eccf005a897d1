"""Splits a step's trajectories into micro-batches of about equal size."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import torch
import torch.distributed as dist
from pydantic import PositiveInt

from rollout.common.plain import plain
from rollout.common.strict import check_arguments
from rollout.errors import InputError
from rollout.models.prefixes import sorted_by_prefix
from rollout.types import Trajectory
from trainer_bridge.batch import Batch
from trainer_bridge.batches import lengths_of, packed_batch, rewards_of, tokens_of

Make = Callable[[list[Trajectory]], Batch]
_NOTHING = Trajectory([], [], [], [], finish_reason="error")


class MicroBatches(Sequence[Batch]):
    """Each batch is made when it is asked for, so a step's are never all in memory."""

    def __init__(self, samples: list[Trajectory], indices: list[list[int]], make: Make) -> None:
        self.indices = indices
        """For each batch, the places of its trajectories in the whole list."""
        self._samples, self._make, self._rewards = samples, make, rewards_of(samples)

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, at: int) -> Batch: ...
    @overload
    def __getitem__(self, at: slice) -> MicroBatches: ...
    def __getitem__(self, at: int | slice) -> Batch | MicroBatches:
        if isinstance(at, slice):
            return MicroBatches(self._samples, self.indices[at], self._make)
        return self._batch(self.indices[at])

    def __iter__(self) -> Any:
        return map(self._batch, self.indices)

    def _batch(self, indices: list[int]) -> Batch:
        batch = self._make([self._samples[index] for index in indices] or [_NOTHING])
        places = torch.tensor(indices or [0], device=batch.trajectory_index.device)
        return replace(batch, trajectory_index=places[batch.trajectory_index], rewards=self._rewards)


def micro_batches(
    trajectories: Iterable[Trajectory],
    max_tokens: int,
    make: Make = packed_batch,
    *,
    group: dist.ProcessGroup | None = None,
) -> MicroBatches:
    """Batches in each of which the model computes at most `max_tokens`. `trajectory_index` counts in the whole list.

    `make` is `packed_batch`, `padded_batch`, `tree_batch`, or a partial of one. Padding counts, and a tree's shared
    prefixes count once. With `group` it is a collective, after which every rank has the same number of batches, as a
    sharded trainer needs.

    Example:
        for batch in micro_batches(samples, 32_768, tree_batch):
            loss_of(token_logprobs(model, batch), advantages[batch.trajectory_index]).backward()
    """
    samples = list(trajectories)
    try:
        split = _splitter(samples, plain(max_tokens), make)
        outcome: list[list[int]] | InputError = split(1)
    except InputError as error:
        outcome = error
    outcomes: list[Any] = [len(outcome) if isinstance(outcome, list) else outcome]
    if group is not None:  # a rank that raised alone would leave the others waiting
        outcomes *= group.size()
        dist.all_gather_object(outcomes, outcomes[0], group)
    for each in (outcome, *outcomes):
        if isinstance(each, InputError):
            raise each
    assert isinstance(outcome, list)
    indices = outcome if len(outcome) == (count := max(outcomes)) else split(count)
    while len(indices) < count:
        indices.sort(key=len)
        largest = indices.pop()
        indices += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return MicroBatches(
        samples, sorted(map(sorted, indices), key=lambda each: each[:1] or [len(samples)]), make
    )


def _splitter(samples: list[Trajectory], max_tokens: int, make: Make) -> Callable[[int], list[list[int]]]:
    """The call that splits them into at least so many batches, as far as it can."""
    check_arguments(PositiveInt, max_tokens=max_tokens)
    trial = (
        make([Trajectory([1], [1], [0.0], [0], finish_reason="aborted"), _NOTHING])
        if callable(make)
        else None
    )
    if not isinstance(trial, Batch):
        raise InputError(
            f"make must be packed_batch, padded_batch, tree_batch or a partial of one, not {make!r:.80}"
        )
    keep_aborted, pad_id = bool(trial.loss_mask.any()), int(trial.input_ids[-1, -1])
    multiple = 1 if trial.attention_mask is None else make([_NOTHING]).input_ids.shape[1]
    lengths = [-(-each // multiple) * multiple for each in lengths_of(samples, keep_aborted)]
    if (longest := max(lengths)) > max_tokens:
        raise InputError(
            f"trajectory {lengths.index(longest)} takes {longest:,} tokens, and max_tokens is {max_tokens:,}"
        )
    if trial.attention_mask is not None:
        return lambda least: _by_length(lengths, max_tokens, least)
    order, shared = list(range(len(samples))), [0] * len(samples)
    if trial.tree:
        order, shared = sorted_by_prefix(
            [tokens_of(*each, pad_id) for each in zip(samples, lengths, strict=True)]
        )
    leaves = [_Bundle(lengths[index], [index]) for index in order]
    return lambda least: [part.indices for part in _by_prefix(leaves, shared, max_tokens, least)]


def _by_length(lengths: list[int], max_tokens: int, least: int) -> list[list[int]]:
    """Samples of like length go together, under the lowest limit that needs no more batches."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)

    def cut(limit: int) -> list[list[int]]:
        batches, start = [], 0
        while start < len(order):
            batches.append(order[start : (start := start + limit // lengths[order[start]])])
        return batches

    count, limits = max(len(cut(max_tokens)), least), range(max(lengths), max_tokens + 1)
    return cut(limits[bisect.bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= count)])


@dataclass(frozen=True)
class _Bundle:
    """Samples that stay together, with the tokens that they take."""

    tokens: int
    indices: list[int]


def _by_prefix(leaves: list[_Bundle], shared: list[int], max_tokens: int, least: int) -> list[_Bundle]:
    """Joins the samples below each branch, the deepest first. A prefix is repeated only if its samples overflow."""
    top = min(shared[1:], default=0)
    branches: list[tuple[int, list[_Bundle]]] = [(top, [])]
    for leaf, depth in zip(leaves, [*shared[1:], top], strict=True):
        parts = [leaf]
        while depth < branches[-1][0]:
            common, earlier = branches.pop()
            parts = _balanced(earlier + parts, common, max_tokens, 1)
        if depth > branches[-1][0]:
            branches.append((depth, []))
        branches[-1][1].extend(parts)
    return _balanced(branches[0][1], top, max_tokens, least)


def _balanced(parts: list[_Bundle], common: int, max_tokens: int, least: int) -> list[_Bundle]:
    """As few as fit, each of which has the `common` prefix once. The largest part goes first, to the emptiest."""
    parts = sorted(parts, key=lambda part: -part.tokens)

    def spread(count: int) -> list[tuple[int, int, list[int]]]:
        bins: list[tuple[int, int, list[int]]] = [(common, number, []) for number in range(count)]
        for part in parts:
            tokens, number, indices = bins[0]
            indices += part.indices
            heapq.heapreplace(bins, (tokens + part.tokens - common, number, indices))
        return bins

    fewest = -(-sum(part.tokens - common for part in parts) // max(max_tokens - common, 1))
    counts = range(min(max(fewest, least), len(parts)), len(parts) + 1)
    count = counts[bisect.bisect_left(counts, True, key=lambda count: max(spread(count))[0] <= max_tokens)]
    return [_Bundle(tokens, indices) for tokens, _, indices in spread(count) if indices]
