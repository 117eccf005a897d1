"""Merges PEFT's adapters into plain weights that give the same forward pass.

Products are scaled and added in separate steps, as PEFT's own merge does, so that in float32 both have one digest.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import WeightsError
from rollout.sources.weight import Update, Weight

_ADAPTER_KEY = re.compile(r"\.(lora_[a-zA-Z_]+|base_layer|modules_to_save|original_module)(\.|$)")
_ADVICE = "only plain LoRA is merged on the way, so push a merged copy of the model"


def check_method(model: Any) -> None:
    config = model.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise WeightsError(f"PEFT's {type(config).__name__} cannot be expressed as weights of the model")


def refuse_adapter_keys(names: Iterable[str]) -> None:
    if name := next(filter(_ADAPTER_KEY.search, names), None):
        raise WeightsError(
            f"{name} comes from a LoRA state dict, which holds neither the adapters' scaling nor which of "
            "them are active: pass the PEFT model itself, or merge them in a transform"
        )


def module_in_use(wrapper: Any, prefix: str) -> nn.Module:
    """The module that a `modules_to_save` or `trainable_token_indices` wrapper runs."""
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(wrapper, TrainableTokensWrapper):
        return wrapper.token_adapter  # also when it is disabled, which that layer handles
    if not isinstance(wrapper, ModulesToSaveWrapper):
        raise WeightsError(f"{prefix.rstrip('.')} is a PEFT {type(wrapper).__name__}: {_ADVICE}")
    active = wrapper.active_adapters
    if wrapper.disable_adapters or not active or any(name not in wrapper.modules_to_save for name in active):
        return wrapper.original_module
    return wrapper.modules_to_save[active[0]]


def merged(layer: Any, prefix: str, base: Iterable[Weight]) -> Iterator[Weight]:
    """The weights of the layer's base, each with the updates that its adapters make."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    weights = {weight.name.removeprefix(prefix): weight for weight in base}
    updates = _token_updates if isinstance(layer, TrainableTokensLayer) else _lora_updates
    for name, update in updates(layer, prefix.rstrip(".")):
        if name not in weights or not weights[name].base.is_floating_point():
            raise WeightsError(f"{prefix}{name} is absent or quantized, so no LoRA can be merged into it")
        weights[name] = replace(weights[name], updates=(*weights[name].updates, update))
    yield from weights.values()


def _token_updates(layer: Any, where: str) -> Iterator[tuple[str, Update]]:
    """Trainable tokens replace their rows of an embedding or a head."""
    active = [adapter for adapter in layer.active_adapters if adapter in layer.trainable_tokens_delta]
    if layer.disable_adapters or not active:
        # The next forward pass puts the original rows back in place of merged ones.
        adapters, rows = layer.merged_adapters, layer.trainable_tokens_original
    else:
        adapters, rows = [] if layer.merged else active, layer.trainable_tokens_delta
    tokens = [set(layer.token_indices[adapter]) for adapter in adapters]
    if sum(map(len, tokens)) > len(set().union(*tokens)):
        raise WeightsError(f"{where}: the active adapters {', '.join(adapters)} train the same token")
    for adapter in adapters:
        yield (
            "weight",
            _rows(layer.token_indices[adapter], rows[adapter], layer.get_base_layer().weight.dtype),
        )


def _rows(tokens: Sequence[int], rows: Tensor, dtype: torch.dtype) -> Update:
    def put(total: Tensor, rows: Tensor) -> None:
        # The forward pass rounds the rows to the base's dtype.
        total[list(tokens)] = rows.to(dtype).to(total)

    return Update((rows,), put, replaces=True)


def _lora_updates(layer: Any, where: str) -> Iterator[tuple[str, Update]]:
    if layer.disable_adapters:
        # A disabled layer takes merged adapters back out at its next forward pass.
        adapters, sign = layer.merged_adapters, -1.0
    else:
        adapters, sign = [] if layer.merged else layer.active_adapters, 1.0
    for adapter in adapters:
        yield from _updates(layer, where, adapter, sign)


def _updates(layer: Any, where: str, adapter: str, sign: float) -> Iterator[tuple[str, Update]]:
    from peft.tuners import lora

    if not isinstance(layer, lora.Linear | lora.Embedding | lora.ParamWrapper):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        raise WeightsError(f"{where} is a {kind}: {_ADVICE}")
    if adapter not in layer.lora_A and adapter not in layer.lora_embedding_A:
        return
    if variant := layer.lora_variant.get(adapter):
        kind = type(variant).__name__.replace("Dora", "DoRA")
        raise WeightsError(f"{where} uses {kind} in adapter '{adapter}': {_ADVICE}")
    scale = sign * layer.scaling[adapter]
    if isinstance(layer, lora.Embedding):
        yield (
            "weight",
            _low_rank(layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter], scale, True),
        )
        return
    down, up = layer.lora_A[adapter], layer.lora_B[adapter]
    if isinstance(layer, lora.ParamWrapper) and layer.get_param().ndim == 3:
        transposed = not layer._did_swap_in_out_features
        yield layer.parameter_name, _per_expert(down.weight, up.weight, scale, transposed)
        return
    name = layer.parameter_name if isinstance(layer, lora.ParamWrapper) else "weight"
    yield name, _low_rank(down.weight, up.weight, scale, layer.fan_in_fan_out)
    if up.bias is not None:
        yield "bias", Update((up.bias,), lambda total, bias: total.add_(bias * scale))


def _low_rank(down: Tensor, up: Tensor, scale: float, transposed: bool) -> Update:
    def add(total: Tensor, down: Tensor, up: Tensor) -> None:
        left, right = (down.T, up.T) if transposed else (up, down)
        # Contiguous factors make an adapter that a tied head shares with its embedding give equal bits.
        total += torch.mm(left.contiguous(), right.contiguous(), out=torch.empty_like(total)).mul_(scale)

    return Update((down, up), add)


def _per_expert(down: Tensor, up: Tensor, scale: float, transposed: bool) -> Update:
    def add(total: Tensor, down: Tensor, up: Tensor) -> None:
        experts = len(total)
        down, up = down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1)
        for weight, *factors in zip(total, down, up, strict=True):
            _low_rank(factors[0], factors[1], scale, transposed).add(weight, *factors)

    return Update((down, up), add)
