"""The internals of vLLM's LoRA layers that a worker uses. vLLM is imported only where it is used."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


@functools.cache
def leave_experts_alone() -> None:
    """Adapters have no factors for experts. Slots for them would take gigabytes, and force a slower kernel."""
    from vllm.lora import utils
    from vllm.lora.layers import FusedMoEWithLoRA
    from vllm.model_executor.layers.fused_moe import layer

    utils._all_lora_classes = tuple(c for c in utils._all_lora_classes if not issubclass(c, FusedMoEWithLoRA))
    stock = layer.FusedMoEConfig
    layer.FusedMoEConfig = lambda **settings: stock(**settings | {"is_lora_enabled": False})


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
        assert callable(self._outer._apply_adapters)
        self._outer._apply_adapters = lambda requests: activate(
            {r.lora_name: r.lora_int_id for r in requests}
        )
