"""The tensors that must stay in float32 within a 16-bit model, such as a router's bias, and which a cast rounds."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

import torch
import xxhash
from torch import Tensor, nn

from rollout.errors import InputError, WeightsError
from rollout.models.checkpoint import locate
from rollout.models.fp8 import SCALE
from rollout.models.headers import read_layout, read_tensors, stays_float32
from rollout.models.layout import TensorSpec
from rollout.models.pretrained import destinations
from rollout.models.rotary import rotary_frequencies
from rollout.models.wrappers import unwrap

_ROUTER = re.compile(r"\.(gate|router)\.weight$")


def restore_float32(model: nn.Module, checkpoint: str | os.PathLike[str] | None = None) -> None:
    """Undo what a cast to 16 bits did to a transformers model's float32 tensors and rotary frequencies.

    Call it before sharding the model or making its optimizer. `checkpoint` is by default the one that the model was
    loaded from. A tensor that has been trained since keeps its values, in float32.

    Example:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        restore_float32(model)
    """
    model = unwrap(model)
    if not (name := os.fspath(checkpoint or getattr(model, "name_or_path", ""))):
        raise InputError("this model does not say which checkpoint it came from: pass `checkpoint`")
    specs = _float32_specs(folder := str(locate(name)))
    targets, held = destinations(model, [spec.name for spec in specs]), model.state_dict(keep_vars=True)
    for stored, exact in read_tensors(folder, [spec for spec in specs if spec.name in targets]):
        tensor = held[targets[stored].name]
        if hasattr(tensor, "device_mesh"):
            raise InputError("the model is sharded: call `restore_float32` before sharding it")
        tensor.data = (
            exact.to(tensor.device, copy=True) if is_rounding_of(tensor, exact) else tensor.data.float()
        )
    for frequencies in rotary_frequencies(model):
        if frequencies.is_rounded():
            frequencies.restore()


def rounded_hashes(folder: str) -> dict[str, int]:
    """For each float32 tensor of a checkpoint that bfloat16 cannot hold, a hash of what a cast leaves of it."""
    hashes = {}
    for name, exact in read_tensors(folder, _float32_specs(folder)):
        if not exact.equal(rounded := exact.bfloat16().float()):
            hashes[name] = _hash(rounded)
    return hashes


def refuse_rounded(name: str, tensor: Tensor, hashes: Mapping[str, int]) -> None:
    """Raise if the trainer's tensor is one of `rounded_hashes`, and is or has been in 16 bits."""
    if name in hashes and (tensor.element_size() < 4 or _hash(tensor) == hashes[name]):
        raise rounded_error(name)


def rounded_error(name: str) -> WeightsError:
    return WeightsError(
        f"{name} is float32 in the service's checkpoint, and the trainer has rounded it to 16 bits, which changes the "
        "model with no training. Call trainer_bridge.restore_float32(model) after loading or casting the trainer, "
        "or load it with dtype=torch.float32 and do not cast it. To use the rounded values, serve a checkpoint "
        "that holds them"
    )


def is_rounding_of(tensor: Tensor, exact: Tensor) -> bool:
    """Whether it has the values that a cast to 16 bits gives `exact`, which is on the host."""
    held = tensor.detach().cpu().float()
    return any(held.equal(exact.to(dtype).float()) for dtype in (torch.bfloat16, torch.float16))


def _float32_specs(folder: str) -> list[TensorSpec]:
    """A router's weight is among them only if a 16-bit checkpoint stores it in float32."""
    return [
        spec
        for spec in read_layout(folder, "bfloat16").tensors
        if spec.dtype == "float32" and not spec.name.endswith(SCALE)
        if stays_float32(spec.name) or _ROUTER.search(spec.name)
    ]


def _hash(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.detach().cpu().float().numpy().tobytes())
