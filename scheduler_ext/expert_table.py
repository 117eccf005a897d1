"""Turns each step's routed experts into notes, which cover a request's whole context as the model computed it. Pure.

A prefix that is found in the cache was routed by whichever request computed it. So the experts are kept by KV slot,
and written in the order of the steps, just as the KV itself is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler_ext.ledger.steps import Inputs, LedgerStep
from scheduler_ext.protocol import ROUTED, ROUTING_SHAPE

Experts = NDArray[np.integer[Any]]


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
        self._contexts: dict[str, list[Experts]] = {}
        """What a request's prefill has covered so far."""
        self._step = self._table

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """vLLM copies a block that a request shares only in part."""
        if len(self._table):
            sources, targets = np.array(copies).T
            by_block = self._table.reshape(self._blocks, -1)
            by_block[targets] = by_block[sources]

    def write(self, experts: Experts, slots: Experts) -> None:
        """Take a step's experts, which are [tokens, all layers, k]."""
        if self._layers is None:
            self._layers = np.flatnonzero(experts[0, :, 0] >= 0)
            shape = (self._blocks * self._block_size, len(self._layers), experts.shape[2])
            self._table = np.zeros(shape, self._dtype)  # its pages are taken as they are first used
        self._step = experts.take(self._layers, axis=1).astype(self._dtype)
        self._table[slots[slots >= 0]] = self._step[slots >= 0]

    def admitted(self, request_id: str, block_ids: Sequence[int], cached_tokens: int) -> None:
        """Call it after `write`, since a prefix may be computed by another request of the same step."""
        positions = np.arange(cached_tokens)
        blocks = np.asarray(block_ids, np.int64)[positions // self._block_size]
        self._contexts[request_id] = [self._table[blocks * self._block_size + positions % self._block_size]]

    def forget(self, request_id: str) -> None:
        self._contexts.pop(request_id, None)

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
                note[ROUTED] = [0, b"".join(part.tobytes() for part in (*context, own))]
                note[ROUTING_SHAPE] = [*own.shape[1:], self._dtype.str]
            output.kv_transfer_params = note | (output.kv_transfer_params or {})
        for request_id in rows.keys() & self._contexts.keys():
            row = rows[request_id]
            self._contexts[request_id].append(self._step[starts[row] : starts[row + 1]])
