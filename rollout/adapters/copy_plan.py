"""Learns from vLLM, once for each header, which part of each factor this rank needs and where it goes in a slot."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollout.adapters import packed
from rollout.adapters.packer import factors_in
from rollout.compat.lora import LoraLayers
from rollout.errors import WeightsError


class _Copy(NamedTuple):
    """From a view of an adapter's values, to a view of the first slot."""

    layer: str
    source: Tensor
    target: Tensor


class _Recorder(TorchFunctionMode):
    """Notes each copy, and lets nothing be written."""

    def __init__(self) -> None:
        super().__init__()
        self.copies: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.copy_:
            self.copies.append((args[1], args[0]))
        return args[0] if func in (Tensor.copy_, Tensor.__setitem__) else func(*args, **(kwargs or {}))


class CopyPlan:
    """Making one rehearses vLLM's own load with factors that have no values, and so changes no slot."""

    def __init__(self, head: bytes, layers: LoraLayers) -> None:
        header = packed.decode_header(head)
        self.head, self.dtype = head, getattr(torch, header.dtype)
        values = torch.empty(sum(layer.size for layer in header.layers), dtype=self.dtype, device="meta")
        factors = factors_in(values, header)
        by_module: defaultdict[str, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
        for layer, down, up in zip(header.layers, factors[::2], factors[1::2], strict=True):
            if found := layers.find(layer.name):  # or else another stage of the pipeline has it
                by_module[found[0]][found[1]] = down, up
        copies: list[_Copy] = []
        for module, members in by_module.items():
            with _Recorder() as recorder:
                layers.set_first_slot(module, members)
            copies += (_Copy(module, *each) for each in recorder.copies)
            if len(recorder.copies) < 2 * len(members) or not all(
                source._base is values and (source.shape, source.dtype) == (target.shape, target.dtype)
                for source, target in recorder.copies
            ):
                raise WeightsError(
                    f"vLLM does not load the adapter of {module} by plain copies that fit its slot"
                )
        self._copies = copies
        self._sources = [
            (each.source.shape, each.source.stride(), each.source.storage_offset()) for each in copies
        ]
        self._targets: dict[int, list[Tensor]] = {}

    @torch.no_grad()
    def load(self, values: Tensor, slot: int) -> str | None:
        """Copy an adapter into a slot, and read it back. Returns a layer that differs, if any does."""
        if slot not in self._targets:
            self._targets[slot] = [_in_slot(each.target, slot) for each in self._copies]
        sources, targets = [values.as_strided(*view) for view in self._sources], self._targets[slot]
        if targets:
            torch._foreach_copy_(targets, sources)
        for each, source, target in zip(self._copies, sources, targets, strict=True):
            if not torch.equal(target.cpu(), source):
                return each.layer
        return None


def _in_slot(view: Tensor, slot: int) -> Tensor:
    """The same view of another slot. Slots are the first dimension of the tensor that it is a view of."""
    stack = view._base
    assert stack is not None
    return stack.as_strided(view.shape, view.stride(), view.storage_offset() + slot * stack.stride(0))
