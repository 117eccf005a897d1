"""Checks that need no model."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from rollout.alignment.plan import spans, version_starts
from rollout.types import ENVIRONMENT_VERSION, Trajectory, images_in


class Flaw(NamedTuple):
    """Something wrong with a trajectory at token `at`."""

    at: int
    kind: str
    detail: str


def inspect(sample: Trajectory, context: int) -> tuple[Flaw | None, int]:
    """Return the first flaw, and how many tokens can be rescored.

    `context` is a lower bound on the engine's context length.
    """
    flaws = list(_unreadable(sample))
    length = min((flaw.at for flaw in flaws), default=len(sample.token_ids))
    if not flaws:
        flaws += _endings(sample, context)
    flaws += _stamps(sample, length)
    return min(flaws, key=lambda flaw: flaw.at, default=None), length


def _unreadable(sample: Trajectory) -> Iterator[Flaw]:
    sizes = {name: len(getattr(sample, name)) for name in ("token_ids", "logprobs", "versions")}
    if len(set(sizes.values())) > 1:
        listed = ", ".join(f"{size} {name}" for name, size in sizes.items())
        yield Flaw(min(sizes.values()), "length_mismatch", f"it has {listed}")
    if sample.token_ids and (not sample.prompt_ids or not _are_indices(sample.prompt_ids)):
        yield Flaw(0, "bad_token", "the prompt is empty or holds something that is no token id")
    if flaw := _bad_number(sample):
        yield flaw
    if sample.token_ids and (stray := images_in(sample)[1]):
        at = max(stray.start - len(sample.prompt_ids), 0)
        yield Flaw(at, "bad_token", f"its ids have no image at positions {stray.start} to {stray.end}")
    if sample.turns:
        yield from _turns(sample)


def _bad_number(sample: Trajectory) -> Flaw | None:
    columns = sample.token_ids, sample.logprobs, sample.versions
    if all(
        isinstance(column, array) for column in columns
    ):  # as a file gives them, with no Python object each
        ids, logprobs, versions = map(np.asarray, columns)
        if (ids >= 0).all() and np.isfinite(logprobs).all() and (versions >= ENVIRONMENT_VERSION).all():
            return None
    for at, (token, logprob, version) in enumerate(zip(*columns, strict=False)):
        if not _is_index(token):
            return Flaw(at, "bad_token", f"{token!r} is no token id")
        if not ((type(logprob) is float or isinstance(logprob, Real)) and math.isfinite(logprob)):
            return Flaw(at, "bad_logprob", f"the logprob is {logprob!r}")
        if not _is_index(version) and version != ENVIRONMENT_VERSION:
            return Flaw(at, "bad_version", f"{version!r} is no version")
    return None


def _observed(sample: Trajectory) -> np.ndarray:
    """Which tokens an environment wrote. A list may hold anything."""
    versions = sample.versions
    if isinstance(versions, array):
        return np.asarray(versions) == ENVIRONMENT_VERSION
    return np.array([version == ENVIRONMENT_VERSION for version in versions], bool)


def _turns(sample: Trajectory) -> Iterator[Flaw]:
    sampled, edge = np.zeros(len(sample.versions), bool), 0
    for start, end, _ in sample.turns:
        if not edge <= start <= end:
            yield Flaw(min(edge, max(start, 0)), "bad_turns", f"turn {start}:{end} is out of order")
            return
        sampled[start:end], edge = True, end
    for at in _first(sampled == _observed(sample)):
        where = "inside a turn" if sampled[at] else "outside every turn"
        yield Flaw(at, "bad_turns", f"a token of version {sample.versions[at]} lies {where}")


def _stamps(sample: Trajectory, length: int) -> Iterator[Flaw]:
    newest = 0
    for at in version_starts(sample, length):
        if (version := sample.versions[at]) != ENVIRONMENT_VERSION:
            if version < newest:
                yield Flaw(at, "falling_version", f"version {version} follows version {newest}")
                return
            newest = version


def _endings(sample: Trajectory, context: int) -> Iterator[Flaw]:
    count = len(sample.token_ids)
    if len(sample.loss_mask) != count:
        detail = f"it has {count} tokens and a loss mask of {len(sample.loss_mask)}"
        yield Flaw(min(count, len(sample.loss_mask)), "length_mismatch", detail)
    else:
        for at in _first(_observed(sample) & np.asarray(sample.loss_mask, bool)):
            yield Flaw(at, "bad_turns", "an environment's token is not masked out of the loss")

    for start, end, sampling in spans(sample):
        stops = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else sample.eos_token_ids)}
        if not stops.isdisjoint(
            ids := sample.token_ids[start : max(min(end, count) - 1, start)] if stops else []
        ):
            at = next(at for at, token in enumerate(ids, start) if token in stops)
            yield Flaw(at + 1, "overrun", f"it goes on after stop token {sample.token_ids[at]}")
        # A trajectory that was put together by hand may just have the default budget.
        if sample.seed is None and "max_tokens" not in sampling.model_fields_set:
            continue
        if end - start > sampling.max_tokens:
            yield Flaw(start + sampling.max_tokens, "overrun", f"max_tokens is {sampling.max_tokens}")
        if sample.turns or end - start != count:  # an episode has a budget of its own
            continue
        has_room = len(sample.prompt_ids) + count < context
        if sample.finish_reason == "length" and count < sampling.max_tokens and has_room:
            detail = f"it ends as `length` after {count} of {sampling.max_tokens} tokens, with room left"
            yield Flaw(count, "lost", detail)
        needs_stop_token = sample.finish_reason == "stop" and sample.eos_token_ids and not sampling.stop
        if needs_stop_token and not sampling.constraint and not stops.intersection(sample.token_ids[-1:]):
            yield Flaw(count, "lost", "it ends as `stop`, but without a stop token")


def _first(mask: np.ndarray) -> list[int]:
    """The first true place, if there is one."""
    return [int(mask.argmax())] if mask.any() else []


def _are_indices(values: list[int]) -> bool:
    return bool((np.asarray(values) >= 0).all()) if isinstance(values, array) else all(map(_is_index, values))


def _is_index(value: object) -> bool:
    return (type(value) is int or isinstance(value, Integral)) and 0 <= int(value) < 1 << 62
