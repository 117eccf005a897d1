"""Checks that the model's own parameters hold the weights that its rank was given.

Most tensors are in the model just as they were sent, and their checksums are taken there. vLLM lays the others out
anew for its kernels. Their checksums are taken in the host copy, and the model must then hold the same values in some
order. It covers the policy, with its towers if it takes images. A draft model cannot change what is sampled.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollout.engine.worker.load_plan import LoadPlan
from rollout.weights import buffers
from rollout.weights.placement import Placement
from rollout.weights.sharding import Box, Corrupt, Sums, whole

log = logging.getLogger(__name__)

_ELEMENTS_AT_ONCE = 1 << 22

Slot = tuple[torch.nn.Module, str]
"""A module, and the name of one of its tensors. vLLM may put a new tensor there in each update."""


class _Chunk(NamedTuple):
    """A box of a tensor, and the dtype that the model holds it in."""

    tensor: int
    box: Box
    dtype: torch.dtype


class _Relaid(NamedTuple):
    """Parameters that together hold the values of `pieces`, in another order and perhaps with zeros between."""

    pieces: list[_Chunk]
    slots: list[Slot]


class ReadBack:
    """Checksums one rank's parameters after a load.

    Make it while the model and the host copy hold the checkpoint. `tensors` are those to cover.
    """

    def __init__(
        self, model: torch.nn.Module, plan: LoadPlan, placement: Placement, tensors: frozenset[int]
    ) -> None:
        self.tensors, self._placement = tensors, placement
        self._addresses: dict[Slot, tuple[int, int]] = {}
        """Where each parameter that is read in place must stay, and a tensor in it."""
        self._relaid: list[_Relaid] = []
        self.unread: list[str] = []
        """The tensors whose values vLLM changes as it loads them. Only their host copy is checked."""
        via_host, specs = set(placement.via_host), placement.sharding.specs
        for group in _group_by_parameter(model, plan, placement, tensors):
            if not (outside := via_host.intersection(piece.tensor for piece in group.pieces)):
                self._addresses |= {s: (getattr(*s).data_ptr(), group.pieces[0].tensor) for s in group.slots}
            elif self._tally_pieces(group) == self._tally_slots(group) != [0, 0]:  # zeros prove no layout
                self._relaid.append(group)
            else:
                self.unread += [specs[index].name for index in sorted(outside)]
        if self.unread:
            log.warning(
                "%d tensors, such as %s, cannot be read back from the model, which does not hold their values as "
                "they are sent. They are checked up to their load.",
                *(len(self.unread), self.unread[0]),
            )

    def run(self, expected: Sums) -> Sums:
        """Return the checksums of the rank's needs, or raise `Corrupt`. The engine may decode meanwhile."""
        placement = self._placement
        specs, target_slices = placement.sharding.specs, placement.target_slices
        with buffers.beside_decoding(placement.device):
            found = placement.measure(self.tensors)
            for index in np.flatnonzero(found != expected):
                if target_slices[index].tensor in self.tensors:
                    raise Corrupt(
                        f"{specs[target_slices[index].tensor].name} in the model is not what was loaded"
                    )
            for slot, (address, tensor) in self._addresses.items():
                if getattr(*slot).data_ptr() != address:
                    raise Corrupt(f"the model has another parameter in place of {specs[tensor].name}")
            for group in self._relaid:
                if self._tally_pieces(group) != self._tally_slots(group):
                    name = specs[group.pieces[0].tensor].name
                    raise Corrupt(f"the parameter that holds {name} is not what was loaded")
        return found

    def _tally_pieces(self, group: _Relaid) -> list[int]:
        values = ((self._placement.piece(tensor, box), dtype) for tensor, box, dtype in group.pieces)
        return _tally(values, self._placement.device)

    def _tally_slots(self, group: _Relaid) -> list[int]:
        tensors = (getattr(*slot, None) for slot in group.slots)
        return _tally(
            ((t, t.dtype) for t in tensors if t is not None and not t.is_meta), self._placement.device
        )


def _group_by_parameter(
    model: torch.nn.Module, plan: LoadPlan, placement: Placement, tensors: frozenset[int]
) -> list[_Relaid]:
    """A group for each parameter that the plan writes, and one for all the tensors and parameters outside it."""
    sharding, groups, rest = placement.sharding, dict[Slot, _Relaid](), _Relaid([], [])
    for index in sorted(tensors):
        name, shape, dtype = sharding.specs[index]
        if name not in plan.writes:
            rest.pieces.append(_Chunk(index, whole(shape), getattr(torch, dtype)))
        for write in plan.writes.get(name, ()):
            slot = model.get_submodule(write.module), write.tensor
            piece = _Chunk(index, write.src, write.dtype or getattr(torch, dtype))
            groups.setdefault(slot, _Relaid([], [slot])).pieces.append(piece)
    if not rest.pieces:
        return list(groups.values())
    planned = {
        id(getattr(model.get_submodule(write.module), write.tensor, None))
        for writes in plan.writes.values()
        for write in writes
    }
    # A quantised model has a scalar for each KV scale, even if its checkpoint has none.
    has_scalars = any(not sharding.specs[piece.tensor].shape for piece in rest.pieces)
    for name, parameter in model.named_parameters():
        if id(parameter) not in planned and (parameter.ndim or has_scalars):
            module, _, attribute = name.rpartition(".")
            rest.slots.append((model.get_submodule(module), attribute))
    # A loader that narrows a tensor can keep the checkpoint's values, and still round those of a later version.
    if len({getattr(*slot).dtype for slot in rest.slots} | {piece.dtype for piece in rest.pieces}) > 1:
        rest.slots.clear()
    return [*groups.values(), rest]


def _tally(values: Iterable[tuple[Tensor, torch.dtype]], device: torch.device) -> list[int]:
    """The sum of the 16-bit words, and of their squares. Neither depends on their order."""
    total = torch.zeros(2, dtype=torch.int64, device=device)
    for tensor, dtype in values:
        rows = torch.atleast_1d(tensor.detach())
        for chunk in rows.split(max(_ELEMENTS_AT_ONCE * len(rows) // max(rows.numel(), 1), 1)):
            flat = chunk.to(device, non_blocking=True).to(dtype).flatten().contiguous()
            words = flat.view(torch.int16 if dtype.itemsize > 1 else torch.int8).int()
            total += torch.stack([words.sum(), (words * words).sum()])
    return total.tolist()
