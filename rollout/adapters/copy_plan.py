"""Learns from vLLM, once for each header, which part of each factor this rank needs and where it goes in a slot."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollout.adapters import packed
from rollout.adapters.packed import factors_in
from rollout.compat.lora import LoraLayers
from rollout.errors import WeightsError
from rollout.sync import staging
from rollout.sync.geometry import Rect
from rollout.sync.parts import ADDRESS, Part, can_describe, describe, describe_packed
from rollout.sync.route import padded
from rollout.sync.shares import Sums
from rollout.sync.table import Table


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
        self.head, self._dtype = head, getattr(torch, header.dtype)
        values = torch.empty(sum(layer.size for layer in header.layers), dtype=self._dtype, device="meta")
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
                source._base is values
                and (source.shape, source.dtype) == (target.shape, target.dtype)
                and all(each.ndim == 2 and can_describe(each) for each in (source, target))
                for source, target in recorder.copies
            ):
                raise WeightsError(
                    f"vLLM does not load the adapter of {module} by plain copies that fit its slot"
                )
        self._copies, self._device = copies, layers.device
        self._slots: dict[int, Table] = {}

    def checksums(self, adapter: Tensor) -> Sums:
        """Of this rank's part of each factor, in the bytes of a packed adapter."""
        sums = torch.zeros(len(self._copies), dtype=torch.int64, device=staging.HOST)
        self._sources.add_checksums(sums, adapter)
        return sums.numpy()

    def load(self, adapter: Tensor, expected: Sums, slot: int) -> str | None:
        """Copy an adapter into a slot, and read it back. Returns a layer that differs, if any does.

        Whatever the number of layers, that takes one pass on the host, two kernels, and one wait for the GPU.
        """
        buffer, in_buffer, from_buffer = self._buffer
        if slot not in self._slots:
            parts = [Part(_in_slot(each.target, slot)) for each in self._copies]
            self._slots[slot] = Table(describe(parts), self._device)
        sums = torch.zeros(len(self._copies), dtype=torch.int64, device=self._device)
        self._sources.copy_to(in_buffer, adapter)
        from_buffer.copy_to(self._slots[slot], buffer)
        self._slots[slot].add_checksums(sums)
        wrong = np.flatnonzero(sums.cpu().numpy() != expected)
        return self._copies[wrong[0]].layer if len(wrong) else None

    @functools.cached_property
    def _sources(self) -> Table:
        described = describe([Part(each.source) for each in self._copies])
        offsets = [each.source.storage_offset() for each in self._copies]
        described[:, ADDRESS] = len(self.head) + self._dtype.itemsize * np.array(offsets, np.int64)
        return Table(described, staging.HOST)

    @functools.cached_property
    def _buffer(self) -> tuple[Tensor, Table, Table]:
        """Host memory that the device can read, and the rank's parts in it, for the host and for the device."""
        *starts, nbytes = itertools.accumulate(
            (padded(each.source.nbytes) for each in self._copies), initial=0
        )
        on_gpu = self._device.type == "cuda"
        buffer = staging.allocate_pinned(nbytes) if on_gpu else staging.allocate(nbytes, staging.HOST)
        rects = [Rect(0, len(each.source), 0, each.source.shape[1]) for each in self._copies]
        described = describe_packed(starts, rects, [self._dtype] * len(rects))
        from_buffer = Table(described, self._device)
        described[:, ADDRESS] += buffer.data_ptr()
        return buffer, Table(described, staging.HOST), from_buffer


def _in_slot(view: Tensor, slot: int) -> Tensor:
    """The same view of another slot. Slots are the first dimension of the tensor that it is a view of."""
    stack = view._base
    assert stack is not None
    return stack.as_strided(view.shape, view.stride(), view.storage_offset() + slot * stack.stride(0))
