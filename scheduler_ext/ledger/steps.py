"""Checks, step by step, that each request was fed its own tokens, and committed what the worker sampled for it.

A frame is one request's share of one step. Nearly every frame is one token in and one token out, and those are
checked together, as arrays. A request's receipt carries its committed tokens and their versions to the client.

A token hash covers one token, its position and the version that the worker sampled it with.

Hashes add up. Each delivery to the client carries the sum so far, so the tokens that a client holds can be checked
even if their engine never gets to write a receipt.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from scheduler_ext.protocol import pack_tokens

_CLOSED = [-1]  # stands in for a request that ended while its frame was in flight
_LAST = itemgetter(-1)
_UNSTAMPED = -1
_DROPPED_BITS = 24
"""What is left has 40 bits, so the sum over a request fits in an int64."""
_KEYS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64).view(np.int64)


class LedgerFinding(NamedTuple):
    """Why a request cannot be trusted, from which of its output tokens on."""

    error: str
    position: int
    doubts_tokens: bool = True
    """False if the request only cannot go on, and nothing is wrong with how its tokens were handled."""


class Inputs(NamedTuple):
    """One forward pass. Row i of the batch was fed `token_ids[starts[i] : starts[i + 1]]`."""

    version: SupportsInt
    token_ids: NDArray[np.integer[Any]]
    positions: NDArray[np.integer[Any]]
    starts: NDArray[np.integer[Any]]
    counts: NDArray[np.integer[Any]] | None = None
    """For a hybrid model under speculation: each row's accepted count, before its state was moved and after."""
    adapters: NDArray[np.integer[Any]] | None = None
    """On an engine that takes adapters: the version of each row's, or 0."""


class LedgerStep(NamedTuple):
    """One step's frames, taken before the scheduler acts on them, since it trims them in place."""

    request_ids: Sequence[str]
    slots: NDArray[np.int64]
    lengths: NDArray[np.int64]
    """Of the contexts, before the step."""
    sampled: NDArray[np.int64]
    """All frames end to end."""
    sizes: NDArray[np.int64]
    ends: NDArray[np.int64]

    def frame(self, row: int) -> list[int]:
        return self.sampled[self.ends[row] - self.sizes[row] : self.ends[row]].tolist()


@dataclass(slots=True)
class _Account:
    """What the ledger knows of a request besides its tokens."""

    slot: int
    prompt_tokens: int
    versions: list[tuple[int, int]]
    """Each output index at which the worker's version changed, and that version."""


class Ledger:
    """Checks what each request was fed and what it committed.

    `begin` and `check_commits` surround a step. `check_inputs` comes between `begin` and the step.
    """

    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._free: list[int] = []
        self._contexts = np.empty(1, object)
        """By slot, the scheduler's own list of a request's tokens. Slot 0 is that of every closed request."""
        self._contexts[0] = _CLOSED
        self._lengths, self._lasts = np.ones(1, np.int64), np.full(1, -1)
        """Of each context after its last step. Reading them from the lists would miss the CPU's cache."""
        self._accounts: dict[str, _Account] = {}
        self._prefilling: dict[str, int] = {}
        """The position that each request's next input must have, until it has sampled."""
        self._stamps = np.full(1, _UNSTAMPED)
        """By slot, the version of the last token."""

    def open(self, request_id: str, context: list[int]) -> None:
        """Start tracking a request. `context` holds its prompt, and must be the list that the scheduler appends to."""
        if not self._free:
            self._free = list(range(size := len(self._contexts), 2 * size))
            self._contexts, self._lengths, self._lasts, self._stamps = (
                np.tile(each, 2) for each in (self._contexts, self._lengths, self._lasts, self._stamps)
            )
            self._contexts[size:] = None
        self._slots[request_id] = slot = self._free.pop()
        self._contexts[slot], self._lengths[slot], self._lasts[slot] = context, len(context), context[-1]
        self._accounts[request_id], self._stamps[slot] = _Account(slot, len(context), []), _UNSTAMPED

    def close(self, request_id: str) -> None:
        del self._slots[request_id]
        self._prefilling.pop(request_id, None)

    def forget(self, request_id: str) -> None:
        """Call it once a closed request has its receipt."""
        if (account := self._accounts.pop(request_id, None)) is not None:
            self._contexts[account.slot] = None
            self._free.append(account.slot)

    def versions(self, request_id: str) -> list[tuple[int, int]]:
        """Empty unless the workers record their inputs."""
        account = self._accounts.get(request_id)
        return [] if account is None else account.versions

    def admitted(self, request_id: str, cached_tokens: int) -> None:
        """The coming step begins the request's prefill, after the tokens that it found in the cache."""
        if request_id in self._slots:
            self._prefilling[request_id] = cached_tokens

    def begin(self, request_ids: Sequence[str], sampled: Sequence[list[int]]) -> LedgerStep:
        slots = _array(map(self._slots.get, request_ids, repeat(0)), rows := len(request_ids))
        sizes = _array(map(len, sampled), rows) if sampled else np.zeros(rows, np.int64)
        flat = _array(chain.from_iterable(sampled), int(sizes.sum()))
        return LedgerStep(
            request_ids,
            slots,
            self._lengths[slots],
            flat,
            sizes,
            sizes.cumsum(),
        )

    def check_inputs(
        self, step: LedgerStep, inputs: Inputs, discarded: Container[str]
    ) -> tuple[list[tuple[str, LedgerFinding]], NDArray[np.int64]]:
        """A finding for each request that was fed anything but its context, and a hash for each sampled token."""
        stamps: Any = int(inputs.version)
        if inputs.adapters is not None and stamps >= 0:
            stamps = np.maximum(inputs.adapters, stamps)
        if len(changed := np.flatnonzero(self._stamps[step.slots] != stamps)):
            self._note_stamps(step, changed, np.broadcast_to(stamps, len(step.slots)), discarded)
        stamps = stamps if np.isscalar(stamps) else np.repeat(stamps, step.sizes)
        positions = np.repeat(step.lengths + step.sizes - step.ends, step.sizes) + np.arange(
            len(step.sampled)
        )
        token_hashes, findings = hash_tokens(positions, step.sampled, stamps), []
        for row in self._unusual_rows(step, inputs):
            request_id, context = step.request_ids[row], self._contexts[step.slots[row]]
            if context is _CLOSED or request_id in discarded:
                continue
            done = len(context) - self._accounts[request_id].prompt_tokens
            if step.sizes[row] and not done:
                token_hashes[step.ends[row] - step.sizes[row]] += hash_prompt(context)
            if cause := self._check_row(step, inputs, row):
                findings.append((request_id, LedgerFinding(f"ledger: before token {done}, {cause}", done)))
        return findings, token_hashes

    def check_commits(
        self, step: LedgerStep, discarded: Collection[str], stopped: Container[str]
    ) -> Iterator[tuple[str, LedgerFinding]]:
        """Yield a finding for each request that did not commit what was sampled for it.

        A `discarded` frame must commit nothing. A request that `stopped` may leave out the end of its frame.
        """
        count = len(contexts := self._contexts[step.slots].tolist())
        self._lengths[step.slots] = lengths = _array(map(len, contexts), count)
        self._lasts[step.slots] = lasts = _array(map(_LAST, contexts), count)
        rows: Iterable[int] = range(count)
        if not discarded and len(step.sampled):
            plain = (step.sizes == 1) & (lengths == step.lengths + 1) & (lasts == step.sampled[step.ends - 1])
            rows = np.flatnonzero(~plain).tolist()
        for row in rows:
            request_id, context, start = step.request_ids[row], contexts[row], int(step.lengths[row])
            if context is _CLOSED:
                continue
            sampled, added = [] if request_id in discarded else step.frame(row), context[start:]
            if added == sampled:
                continue
            agreed = _agreed(added, sampled)
            if request_id in stopped and 0 < agreed == len(added):
                continue
            position = min(start + agreed, len(context)) - self._accounts[request_id].prompt_tokens
            yield request_id, LedgerFinding(_describe(position, sampled[agreed:], added[agreed:]), position)

    def _note_stamps(self, step: LedgerStep, rows: Any, stamps: Any, discarded: Container[str]) -> None:
        for row in rows[(step.sizes[rows] > 0) & (step.slots[rows] > 0)].tolist():
            if (request_id := step.request_ids[row]) not in discarded:
                account = self._accounts[request_id]
                account.versions.append((int(step.lengths[row]) - account.prompt_tokens, int(stamps[row])))
                self._stamps[account.slot] = stamps[row]

    def _unusual_rows(self, step: LedgerStep, inputs: Inputs) -> list[int]:
        """All rows but those that were fed their last token alone, in its place, and sampled one more."""
        last = inputs.starts[1:] - 1
        plain = (
            (last == inputs.starts[:-1]) & (step.sizes == 1) & (inputs.positions[last] + 1 == step.lengths)
        )
        plain &= inputs.token_ids[last] == self._lasts[step.slots]
        rows = np.flatnonzero(~plain).tolist()
        if hidden := self._prefilling.keys() - {step.request_ids[row] for row in rows}:
            rows += [row for row, request_id in enumerate(step.request_ids) if request_id in hidden]
        return rows

    def _check_row(self, step: LedgerStep, inputs: Inputs, row: int) -> str | None:
        request_id, context, frame = step.request_ids[row], self._contexts[step.slots[row]], step.frame(row)
        span = slice(inputs.starts[row], inputs.starts[row + 1])
        fed, places = inputs.token_ids[span].tolist(), inputs.positions[span].tolist()
        first = self._prefilling.pop(request_id, len(context) - 1)
        if frame:  # each of its tokens but the last is a draft that was fed, and the rest were rejected
            due = context[first:] + frame[:-1]
        else:
            due = context[first : first + len(fed)]
            self._prefilling[request_id] = first + len(fed)
        if places != (right := list(range(first, first + len(places)))):
            at = _agreed(places, right)
            return f"the model was given position {places[at]} in place of {right[at]}"
        if fed[: len(due)] != due:
            at = _agreed(fed, due)
            what = f"id {fed[at]}" if at < len(fed) else "nothing"
            return f"the model was fed {what} at position {first + at}, in place of id {due[at]}"
        return None


def _array(values: Iterable[int], count: int) -> NDArray[np.int64]:
    """It is read-only, and takes a quarter less time than `np.fromiter`."""
    return np.frombuffer(struct.pack(f"{count}q", *values), np.int64)


def _agreed(one: Sequence[int], other: Sequence[int]) -> int:
    """The length of their common start."""
    shared = min(len(one), len(other))
    return next((i for i in range(shared) if one[i] != other[i]), shared)


def _describe(position: int, sampled: list[int], committed: list[int]) -> str:
    if not committed:
        return f"ledger: token {position} was lost: the worker sampled {sampled}, and none was committed"
    if not sampled:
        return f"ledger: token {position} is extra: {committed} was committed, and none was due"
    return f"ledger: token {position} differs: the worker sampled {sampled}, and {committed} was committed"


def hash_tokens(positions: ArrayLike, token_ids: ArrayLike, versions: ArrayLike) -> NDArray[np.int64]:
    """Positions count from the start of the prompt."""
    mixed = (np.asarray(positions, np.int64) * _KEYS[0] + token_ids) * _KEYS[1] + versions
    mixed = (mixed ^ (mixed >> 29)) * _KEYS[2]
    return (mixed.view(np.uint64) >> _DROPPED_BITS).view(np.int64)


def hash_prompt(prompt_ids: Sequence[int]) -> int:
    """It is added to the hash of a request's first token."""
    return xxhash.xxh3_64_intdigest(pack_tokens(prompt_ids)) >> _DROPPED_BITS


def hash_output(prompt_ids: Sequence[int], token_ids: Sequence[int], versions: Sequence[int]) -> int:
    """The sum of the hashes of a request's tokens."""
    if not len(token_ids):
        return 0
    positions = np.arange(len(prompt_ids), len(prompt_ids) + len(token_ids))
    return hash_prompt(prompt_ids) + int(hash_tokens(positions, token_ids, versions).sum())
