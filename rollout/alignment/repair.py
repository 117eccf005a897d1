"""Removes, inserts or swaps tokens in a trajectory, so that a diagnosis can be tested."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from rollout.types import Trajectory

T = TypeVar("T")
_NO_DETAILS: dict[str, Any] = {"untruncated_logprobs": [], "top_logprobs": [], "kept_ids": []}


def splice(sample: Trajectory, at: int, remove: int = 0, insert: int | None = None) -> Trajectory:
    """Copy `sample`, removing `remove` tokens at `at` or inserting `insert` there with a logprob of 0."""
    new = [] if insert is None else [insert]

    def move(index: int) -> int:
        return index if index <= at else max(at, index - remove) + len(new)

    return replace(
        sample,
        token_ids=[*sample.token_ids[:at], *new, *sample.token_ids[at + remove :]],
        logprobs=[*sample.logprobs[:at], *[0.0] * len(new), *sample.logprobs[at + remove :]],
        versions=[*sample.versions[:at], *[sample.versions[at]] * len(new), *sample.versions[at + remove :]],
        loss_mask=[],
        **_NO_DETAILS,
        resumes=[resume._replace(index=move(resume.index)) for resume in sample.resumes],
        # Routing is kept by the engine's own positions, which a true repair gives the tokens back.
        rerouted=[change._replace(index=move(change.index)) for change in sample.rerouted],
        turns=[turn._replace(start=move(turn.start), end=move(turn.end)) for turn in sample.turns],
    )


def swap(sample: Trajectory, at: int) -> Trajectory:
    """Copy `sample`, with token `at` and the next one changing places, each with its logprob."""

    def swapped(column: list[T]) -> list[T]:
        return [*column[:at], column[at + 1], column[at], *column[at + 2 :]]

    return replace(
        sample, token_ids=swapped(sample.token_ids), logprobs=swapped(sample.logprobs), **_NO_DETAILS
    )
