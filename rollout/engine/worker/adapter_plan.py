"""Learns from vLLM's LoRA layers which part of each factor this rank needs, and where it goes in a slot.

vLLM is imported only where it is used.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollout.engine import vllm_patches
from rollout.errors import WeightsError
from rollout.weights import adapter_format, buffers
from rollout.weights.adapter_format import factors_in
from rollout.weights.parts import ADDRESS, Part, can_describe, describe, describe_packed
from rollout.weights.plan import padded
from rollout.weights.sharding import Rect, Sums
from rollout.weights.table import Table


@functools.cache
def leave_experts_alone() -> None:
    """Adapters have no factors for experts."""
    from vllm.lora.layers import FusedMoEWithLoRA

    classes, config = vllm_patches.LORA_CLASSES.stock(), vllm_patches.MOE_CONFIG.stock()
    vllm_patches.LORA_CLASSES.apply(tuple(each for each in classes if not issubclass(each, FusedMoEWithLoRA)))
    vllm_patches.MOE_CONFIG.apply(lambda **settings: config(**settings | {"is_lora_enabled": False}))


class LoraLayers:
    """A runner's LoRA layers, and the kernels' table of slots. Make it once the engine has warmed up."""

    def __init__(self, runner: Any) -> None:
        from vllm.distributed import get_world_group

        self._outer, self._manager = runner.lora_manager, runner.lora_manager._adapter_manager
        self._manager.remove_all_adapters()
        self.device: torch.device = runner.device
        self.slots: int = self._manager.lora_slots
        self.is_first_rank: bool = get_world_group().is_first_rank
        mapper = getattr(self._manager.model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        self._kernels = next(iter(self._manager.punica_wrapper_mapping.values()))
        self._members = {
            name: self._manager.packed_modules.get(name, [name])
            for name, module in self._manager.modules.items()
            if not getattr(module, "is_mla_kv_b_proj", False)  # a prefill would run its base alone
        }
        self._places = {m: (name, i) for name, each in self._members.items() for i, m in enumerate(each)}

    def find(self, layer: str) -> tuple[str, int] | None:
        """The module that holds a checkpoint's layer, and the layer's place among those that are fused in it."""
        weight = f"{layer}.weight"
        renamed = self._mapper._map_name(weight) if self._mapper else weight
        return self._places.get((renamed or "").removesuffix(".weight"))

    def set_first_slot(self, module: str, factors: Mapping[int, tuple[Tensor, Tensor]]) -> None:
        """`factors` are by the places that `find` gives."""
        # One layer may fill two places, as a key that is also the value does.
        pairs = [factors.get(self._places[member][1], (None, None)) for member in self._members[module]]
        arguments = map(list, zip(*pairs, strict=True)) if len(pairs) > 1 else pairs[0]
        self._manager.modules[module].set_lora(0, *arguments)

    def clear(self, slot: int) -> None:
        for module in self._manager.modules.values():
            module.reset_lora(slot)

    def assign(self, slot: int, number: int) -> None:
        self._manager.lora_index_to_id[slot] = number

    def slot_of_each_token(self) -> Tensor:
        """In the step that ran last."""
        return self._kernels.token_lora_indices

    def before_each_step(self, activate: Callable[[dict[str, int]], None]) -> None:
        """`activate` takes the place of vLLM's loading, and gets the number of each adapter by its name."""
        vllm_patches.APPLY_ADAPTERS.apply(
            lambda requests: activate({r.lora_name: r.lora_int_id for r in requests}), self._outer
        )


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
        header = adapter_format.decode_header(head)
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
        sums = torch.zeros(len(self._copies), dtype=torch.int64, device=buffers.HOST)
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
        return Table(described, buffers.HOST)

    @functools.cached_property
    def _buffer(self) -> tuple[Tensor, Table, Table]:
        """Host memory that the device can read, and the rank's parts in it, for the host and for the device."""
        *starts, nbytes = itertools.accumulate(
            (padded(each.source.nbytes) for each in self._copies), initial=0
        )
        on_gpu = self._device.type == "cuda"
        buffer = buffers.allocate_pinned(nbytes) if on_gpu else buffers.allocate(nbytes, buffers.HOST)
        rects = [Rect(0, len(each.source), 0, each.source.shape[1]) for each in self._copies]
        described = describe_packed(starts, rects, [self._dtype] * len(rects))
        from_buffer = Table(described, self._device)
        described[:, ADDRESS] += buffer.data_ptr()
        return buffer, Table(described, buffers.HOST), from_buffer


def _in_slot(view: Tensor, slot: int) -> Tensor:
    """The same view of another slot. Slots are the first dimension of the tensor that it is a view of."""
    stack = view._base
    assert stack is not None
    return stack.as_strided(view.shape, view.stride(), view.storage_offset() + slot * stack.stride(0))
