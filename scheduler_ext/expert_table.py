"""Turns each step's routed experts into notes, which cover a request's whole context as the model computed it. Pure.

A prefix that is found in the cache was routed by whichever request computed it. So the experts are kept by KV slot,
and written in the order of the steps, just as the KV itself is.

Each slot also has the id of the admission that wrote it, which no other engine uses. An admission computes a position
once, so that id tells whether an agent's client already has the row.
"""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_ext.ledger.steps import Inputs, LedgerStep
from scheduler_ext.protocol import ROUTED, ROUTED_BY, ROUTING_SHAPE

Experts = NDArray[np.integer[Any]]


@dataclass(slots=True)
class _Prefill:
    """What a request's prefill has covered so far, from the position `start` on."""

    start: int
    rows: list[Experts]
    routed_by: bytes


class RoutingTable:
    """The routed experts of each slot of the KV cache.

    For a cache of `blocks` blocks of `block_size` slots, and a model of `experts` experts in a layer.
    """

    def __init__(self, blocks: int, block_size: int, experts: int) -> None:
        self._blocks, self._block_size = blocks, block_size
        self._dtype = np.dtype("u1" if experts <= 256 else "<u2")
        self._layers: NDArray[np.intp] | None = None
        """Those that have experts."""
        self._table: Experts = np.empty((0, 0, 0), self._dtype)
        self._writers = np.zeros(blocks * block_size, np.int64)
        self._ids, self._admissions = itertools.count(secrets.randbits(62)), dict[str, int]()
        self._contexts: dict[str, _Prefill] = {}
        self._step = self._table

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """vLLM copies a block that a request shares only in part."""
        if len(self._table):
            sources, targets = np.array(copies).T
            for by_block in (self._table.reshape(self._blocks, -1), self._writers.reshape(self._blocks, -1)):
                by_block[targets] = by_block[sources]

    def write(
        self, experts: Experts, slots: Experts, step: LedgerStep, inputs: Inputs, admitted: Iterable[str]
    ) -> None:
        """Take a step's experts, which are [tokens, all layers, k]."""
        self._admissions.update(zip(admitted, self._ids, strict=False))
        ids = [self._admissions.get(each) or next(self._ids) for each in step.request_ids]
        writers, own = np.repeat(ids, np.diff(inputs.starts)), slots[: inputs.starts[-1]]
        self._writers[own[own >= 0]] = writers[own >= 0]
        if self._layers is None:
            self._layers = np.flatnonzero(experts[0, :, 0] >= 0)
            shape = (self._blocks * self._block_size, len(self._layers), experts.shape[2])
            self._table = np.zeros(shape, self._dtype)  # its pages are taken as they are first used
        self._step = experts.take(self._layers, axis=1).astype(self._dtype)
        self._table[slots[slots >= 0]] = self._step[slots >= 0]

    def admitted(
        self, request_id: str, block_ids: Sequence[int], cached_tokens: int, known: Sequence[Any] | None
    ) -> None:
        """Call it after `write`, since a prefix may be computed by another request of the same step.

        `known` is the request's `ROUTED_BY`.
        """
        blocks = np.asarray(block_ids[: -(-cached_tokens // self._block_size)], np.int64)
        slots = (blocks[:, None] * self._block_size + np.arange(self._block_size)).ravel()[:cached_tokens]
        writers = self._writers[slots]
        firsts = np.flatnonzero(np.diff(writers, prepend=-1))
        own = [cached_tokens, self._admissions[request_id]]
        routed_by = np.vstack([np.stack([firsts, writers[firsts]], 1), own]).astype(np.int64)
        start = min(_agree_until(routed_by, known[0]), known[1], cached_tokens) if known else 0
        self._contexts[request_id] = _Prefill(start, [self._table[slots[start:]]], routed_by.tobytes())

    def forget(self, request_id: str) -> None:
        self._contexts.pop(request_id, None)
        self._admissions.pop(request_id, None)

    def attach(self, outputs: Iterable[Any], step: LedgerStep, inputs: Inputs) -> None:
        """Give each output the rows up to the one that sampled its last token. Rejected drafts' are left out."""
        starts, lengths = inputs.starts.tolist(), step.lengths.tolist()
        firsts = inputs.positions[inputs.starts[:-1]].tolist()
        rows = {request_id: row for row, request_id in enumerate(step.request_ids)}
        for output in outputs:
            if not output.new_token_ids or (row := rows.pop(output.request_id, None)) is None:
                continue
            count = lengths[row] + len(output.new_token_ids) - 1 - firsts[row]
            own = self._step[starts[row] : starts[row] + count]
            note: dict[str, Any] = {ROUTED: [firsts[row], own.tobytes()]}
            if (context := self._contexts.pop(output.request_id, None)) is not None:
                note[ROUTED] = [context.start, b"".join(part.tobytes() for part in (*context.rows, own))]
                note[ROUTED_BY] = context.routed_by
                note[ROUTING_SHAPE] = [*own.shape[1:], self._dtype.str]
            output.kv_transfer_params = note | (output.kv_transfer_params or {})
        for request_id in rows.keys() & self._contexts.keys():
            row = rows[request_id]
            self._contexts[request_id].rows.append(self._step[starts[row] : starts[row + 1]])


def _agree_until(ours: NDArray[np.int64], known: bytes) -> int:
    """The first position that two `routed_by` give to different admissions. The last of `ours` is a new one."""
    theirs = np.frombuffer(known, np.int64).reshape(-1, 2)[: len(ours)]
    if len(differing := np.flatnonzero((ours[: len(theirs)] != theirs).any(1))):
        return int(min(ours[differing[0], 0], theirs[differing[0], 0]))
    return int(ours[len(theirs), 0])
