"""The base under a trainer's adapters: its tensors, and a cheap test of whether they have changed."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rollout.models.fp8 import SCALE
from rollout.models.headers import stays_float32
from rollout.models.wrappers import unwrap
from rollout.sources.shards import local_tensor
from rollout.sources.unwrap import is_sharded, list_weights
from rollout.weights.parts import Part, can_describe
from rollout.weights.table import checksums

_IN_LAYER = re.compile(r"\.\d+\.")
_RESCALES_NORMS = ("awq", "compressed-tensors")
_HOST_BYTES = 128 << 10
"""How much of a tensor in host memory is read at each push. A GPU reads all of its tensors in one kernel."""


def base_tensors(model: nn.Module) -> tuple[dict[str, Tensor], bool]:
    """The tensors that can be compared with the service's, and whether any were left out for being quantised."""
    tensors = {weight.name: weight.base for weight in list_weights(model, adapters=False)}
    method = _quantisation(model)

    def is_quantised(name: str, tensor: Tensor) -> bool:
        if method and _IN_LAYER.search(name):  # packed weights may pass for floats, as under FSDP
            return tensor.ndim > 1 or method in _RESCALES_NORMS
        plain = type(tensor) in (Tensor, nn.Parameter) or is_sharded(tensor)
        packed = not tensor.is_floating_point() or tensor.element_size() < 2
        return not plain or (packed and (tensor.ndim > 1 or name.endswith(".weight")))

    modules = {_module_of(name) for name, tensor in tensors.items() if is_quantised(name, tensor)}
    kept = {
        name: tensor
        for name, tensor in tensors.items()
        if _module_of(name) not in modules or (stays_float32(name) and not name.endswith(SCALE))
    }
    return kept, len(kept) < len(tensors)


def fingerprint(tensors: Mapping[str, Tensor]) -> list[Any]:
    """A value that changes when this rank's shards do. It does not communicate.

    torch counts the writes to a tensor, but not those through `.data`, as in PEFT's merge. So values are read too.
    """
    found: list[Any] = []
    parts: defaultdict[torch.device, list[Part]] = defaultdict(list)
    for name, tensor in tensors.items():
        found.append((name, tensor.dtype, tensor.shape, 0 if tensor.is_inference() else tensor._version))
        if not (local := local_tensor(tensor)).numel():
            continue
        rows = local.reshape(-1, local.shape[-1] if local.ndim else 1)
        if rows.is_cpu:
            rows = rows[:: -(-rows.nbytes // _HOST_BYTES)]
        parts[rows.device].append(Part(rows if can_describe(rows) else rows.contiguous()))
    for on_device in parts.values():
        found += checksums(on_device).tolist()
    return found


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _quantisation(model: nn.Module) -> str | None:
    """The method that transformers loaded the model with."""
    scheme = getattr(getattr(unwrap(model), "config", None), "quantization_config", None)
    if not scheme:
        return None
    method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme.quant_method
    return str(getattr(method, "value", method))
