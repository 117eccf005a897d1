"""Lists a model's weights under the names that they have without wrappers. Reads no tensor data."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from rollout.errors import WeightsError
from rollout.models.layout import Layout
from rollout.models.wrappers import DATA_PARALLEL, unwrapped_name
from trainer_bridge.sources.adapters import check_method, merged, module_in_use
from trainer_bridge.sources.folder import CheckpointFolder
from trainer_bridge.sources.weight import Weight

Model = nn.Module | Mapping[str, Tensor] | str | os.PathLike[str]

_FSDP1 = "FSDP1 (FullyShardedDataParallel) is not supported: use fully_shard, or pass a full state dict"


def open_model(model: Model, layout: Layout, transformed: bool) -> Model | CheckpointFolder:
    """What `list_weights` takes. Which of a folder's tensors count depends on the layout that they are for."""
    return CheckpointFolder(model, layout, transformed) if isinstance(model, str | os.PathLike) else model


def list_weights(model: Model | CheckpointFolder) -> list[Weight]:
    if isinstance(model, CheckpointFolder):
        weights = model.weights()
    elif isinstance(model, nn.Module):
        weights = list(_walk(model, ""))
    elif isinstance(model, Mapping):
        weights = [Weight(str(name), value) for name, value in model.items()]
        weights = [weight for weight in weights if not weight.name.endswith("_extra_state")]
    else:
        kind = type(model).__name__
        raise WeightsError(f"expected a Module, a mapping of name to tensor or a folder, not {kind}")
    if not weights:
        raise WeightsError("the model has no tensors")
    for weight in weights:
        for piece in weight.pieces:
            _check_readable(weight.name, piece)
    return [replace(weight, name=unwrapped_name(weight.name)) for weight in weights]


def is_a(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: nothing is an instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def _walk(module: nn.Module, prefix: str) -> Iterator[Weight]:
    """Unlike `state_dict`, this sees each adapter layer, and so its scaling and whether it is active."""
    if is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        raise WeightsError(_FSDP1)
    layer: Any = module
    if is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        # After a forward pass it may show gathered copies, in the compute dtype, in place of the masters.
        layer.reshard()
    if is_a(module, "peft.peft_model", "PeftModel"):
        check_method(module)
    if isinstance(module, DATA_PARALLEL):
        yield from _walk(module.module, prefix)
    elif is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer"):
        yield from merged(module, prefix, _walk(layer.base_layer, prefix))
    elif is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper"):
        yield from _walk(module_in_use(module, prefix), prefix)
    else:
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield Weight(prefix + name, tensor)
        for name, child in module._modules.items():
            if child is not None:
                yield from _walk(child, f"{prefix}{name}.")


def _check_readable(name: str, value: object) -> None:
    if "_flat_param" in name or "_fsdp_wrapped_module" in name or type(value).__name__ == "ShardedTensor":
        raise WeightsError(f"{name}: {_FSDP1}")
    if not isinstance(value, Tensor):
        raise WeightsError(f"{name} is a {type(value).__name__}, not a tensor")
    if value.is_meta:
        raise WeightsError(f"{name} is on the meta device, so it has no values")
    if hasattr(value, "ds_id") and not value.numel():
        raise WeightsError(f"{name} is partitioned by DeepSpeed ZeRO-3: pass a gathered state dict")
