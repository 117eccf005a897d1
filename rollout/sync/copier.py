"""Writes a manifest's tensors into the policy by vLLM's load plan, which makes a load nearly one copy.

`load_weights` resolves every name anew on each call. The plan does that once, in the first update.
"""

from __future__ import annotations

import itertools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import ParamMeta
from vllm.model_executor.model_loader.reload import load_planned, plan_loads

from rollout.models.layout import TensorSpec
from rollout.sync.buckets import NamedTensors

logger = logging.getLogger(__name__)

_MOST_TENSORS = 4096
"""Planning is one call inside a pause, and its time grows with the number of tensors."""
_MOST_THREADS = 4


class Copier:
    """Copies tensors into a model by a cached load plan, on several threads if the engine uses one CPU thread."""

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self._model = model
        self._specs: Sequence[TensorSpec] | None = None
        self._plan: Any = None
        self._targets: set[int] = set()
        # One core cannot fill the memory bus, and a paused engine leaves the others idle.
        single = device.type == "cpu" and torch.get_num_threads() == 1
        self._threads = min(_MOST_THREADS, len(os.sched_getaffinity(0))) if single else 1
        self._pool = ThreadPoolExecutor(self._threads, "rollout-copy")

    def prepare(self, specs: Sequence[TensorSpec]) -> bool:
        """Return whether `copy` can load these tensors. Call it after `start_reload`."""
        if specs != self._specs:
            self._specs, self._plan = specs, None
            if len(specs) <= _MOST_TENSORS:
                self._make_plan(specs)
        if self._plan is not None:
            # Post-load processing may give a weight new memory. The plan would then write to the old.
            live = itertools.chain(self._model.parameters(), self._model.buffers())
            if not self._targets <= set(map(_address, live)):
                self._plan = None
        return self._plan is not None

    def copy(self, tensors: NamedTensors) -> None:
        """Write the tensors into the model. Each must stay valid until this returns."""
        shares: list[list[tuple[str, torch.Tensor]]] = [[] for _ in range(self._threads)]
        sizes = [0] * len(shares)
        for name, tensor in tensors:
            # What the plan leaves to `load_weights` stays on this thread, in order.
            index = 0 if self._plan.get_dest(name) is None else sizes.index(min(sizes))
            shares[index].append((name, tensor))
            sizes[index] += tensor.nbytes
        others = [self._pool.submit(load_planned, self._model, self._plan, share) for share in shares[1:]]
        try:
            load_planned(self._model, self._plan, shares[0])
        finally:
            errors = [other.exception() for other in others]
        for error in filter(None, errors):
            raise error

    def _make_plan(self, specs: Sequence[TensorSpec]) -> None:
        try:
            metadata = [ParamMeta(name, getattr(torch, dtype), shape) for name, shape, dtype in specs]
            self._plan = plan_loads(self._model, metadata)
        except Exception as error:  # noqa: BLE001 - `load_weights` works for any model
            logger.warning("Weights will load without a plan, which is slower: %s", error)
        else:
            places = (self._plan.get_dest(spec.name) or () for spec in specs)
            self._targets = {_address(tensor) for place in places for _, tensor in place}


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
