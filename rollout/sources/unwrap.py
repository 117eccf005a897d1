"""Lists a model's weights under the names that they have without wrappers. Reads no tensor data."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from rollout.errors import WeightsError
from rollout.models.layout import Layout
from rollout.models.wrappers import DATA_PARALLEL, unwrapped_name
from rollout.sources.adapters import check_method, merged, module_in_use
from rollout.sources.flat import FlatShard, FlatShards, without_fsdp1
from rollout.sources.folder import CheckpointFolder
from rollout.sources.weight import Weight

Model = nn.Module | Mapping[str, Tensor] | str | os.PathLike[str]

_KINDS = {
    "DTensor": "torch.distributed.tensor",
    "FSDPModule": "torch.distributed.fsdp",
    "PeftModel": "peft.peft_model",
    "BaseTunerLayer": "peft.tuners.tuners_utils",
    "AuxiliaryTrainingWrapper": "peft.utils.other",
}


def open_model(model: Model, layout: Layout, transformed: bool) -> Model | CheckpointFolder:
    """What `list_weights` takes. Which of a folder's tensors count depends on the layout that they are for."""
    return CheckpointFolder(model, layout, transformed) if isinstance(model, str | os.PathLike) else model


def list_weights(model: Model | CheckpointFolder, adapters: bool = True) -> list[Weight]:
    """Without `adapters`, a PEFT model's weights are those of its base."""
    shards = FlatShards(model)
    if isinstance(model, CheckpointFolder):
        weights = model.weights()
    elif isinstance(model, nn.Module):
        weights = list(_walk(model, "", adapters, shards))
    elif isinstance(model, Mapping):
        weights = [Weight(str(name), value) for name, value in model.items()]
        weights = [weight for weight in weights if not weight.name.endswith("_extra_state")]
    else:
        kind = type(model).__name__
        raise WeightsError(
            f"expected a Module, a mapping of name to tensor or a folder, not {kind}. A bridge also takes a "
            "function that returns a new iterator of (name, tensor) at each call"
        )
    if not weights:
        raise WeightsError("the model has no tensors")
    weights = [_resolved(weight, shards) for weight in weights]
    for weight in weights:
        for piece in weight.pieces:
            check_readable(weight.name, piece)
    named = ((weight, unwrapped_name(weight.name)) for weight in weights)
    return [weight if weight.name == name else replace(weight, name=name) for weight, name in named]


def is_dtensor(value: object) -> bool:
    return "DTensor" in _kinds(value)


def is_sharded(value: object) -> bool:
    return isinstance(value, FlatShard) or is_dtensor(value)


def is_fsdp2(module: nn.Module) -> bool:
    return "FSDPModule" in _kinds(module)


def _kinds(value: object) -> frozenset[str]:
    kind: type = type(value)
    return _bases(kind)


@functools.lru_cache(1024)
def _bases(kind: type) -> frozenset[str]:
    """Those of `_KINDS` that it derives from. Nothing derives from a class that was never imported."""
    loaded = {name: getattr(sys.modules.get(module), name, ()) for name, module in _KINDS.items()}
    return frozenset(name for name, base in loaded.items() if issubclass(kind, base))


def _resolved(weight: Weight, shards: FlatShards) -> Weight:
    resolve = functools.partial(shards.resolve, weight.name)
    if all(resolve(piece) is piece for piece in weight.pieces):
        return weight
    updates = (replace(update, factors=tuple(map(resolve, update.factors))) for update in weight.updates)
    return replace(weight, base=resolve(weight.base), updates=tuple(updates))


def _walk(module: nn.Module, prefix: str, adapters: bool, shards: FlatShards) -> Iterator[Weight]:
    """Unlike `state_dict`, this sees each adapter layer, and so its scaling and whether it is active."""
    module = without_fsdp1(module)
    layer: Any = module
    kinds = _kinds(module)
    if "FSDPModule" in kinds:
        # After a forward pass it may show gathered copies, in the compute dtype, in place of the masters.
        layer.reshard()
    if "PeftModel" in kinds:
        check_method(module)
    if isinstance(module, DATA_PARALLEL):
        yield from _walk(module.module, prefix, adapters, shards)
    elif "BaseTunerLayer" in kinds:
        base = _walk(layer.base_layer, prefix, adapters, shards)
        yield from merged(module, prefix, base) if adapters else base
    elif "AuxiliaryTrainingWrapper" in kinds:
        yield from _walk(
            module_in_use(module, prefix) if adapters else layer.original_module, prefix, adapters, shards
        )
    else:
        # DeepSpeed's own dict of parameters may gather one that is looked up in it.
        own = dict(dict.items(module._parameters)) | shards.flattened.get(module, {}) | module._buffers
        for name, tensor in own.items():
            if (
                tensor is not None
                and name != "_flat_param"
                and name not in module._non_persistent_buffers_set
            ):
                yield Weight(prefix + name, tensor)
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{prefix}{name}.", adapters, shards)


def check_readable(name: str, value: object) -> None:
    if "_flat_param" in name or "_fsdp_wrapped_module" in name or type(value).__name__ == "ShardedTensor":
        raise WeightsError(f"{name} is a shard of FSDP1: pass the model itself, or a full state dict")
    if not isinstance(value, Tensor):
        raise WeightsError(f"{name} is a {type(value).__name__}, not a tensor")
    if value.is_meta:
        raise WeightsError(f"{name} is on the meta device, so it has no values")
