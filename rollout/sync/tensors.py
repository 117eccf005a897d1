"""Checks and views of the tensors that travel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from rollout.errors import WeightsError
from rollout.models.layout import TensorSpec
from rollout.sync.parts import Descriptions, describe_packed
from rollout.sync.route import Piece

NamedTensors = Iterable[tuple[str, Tensor]]


def in_order(specs: Sequence[TensorSpec], tensors: NamedTensors, phase: str) -> Iterator[Tensor]:
    """Yield the tensors one at a time, and refuse any whose name or shape differs from its spec."""
    source = iter(tensors)
    for spec in specs:
        name, tensor = next(source, ("nothing", None))
        if tensor is None or name != spec.name:
            raise WeightsError(f"expected {spec.name} next, and got {name}", phase)
        if tuple(tensor.shape) != tuple(spec.shape):
            raise WeightsError(f"{name} has shape {list(tensor.shape)}, not {list(spec.shape)}", phase)
        if tensor.is_meta:
            raise WeightsError(f"{name} is on the meta device, and holds no data", phase)
        yield tensor.detach()
    if extra := next(source, None):
        raise WeightsError(f"got {extra[0]} after the last tensor", phase)


def finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.element_size() == 1:  # float8 has no reductions
        tensor = tensor.bfloat16()
    # A sum is the quickest test and allocates nothing, but finite values can overflow it.
    return bool(tensor.sum().isfinite()) or bool(torch.stack(tensor.aminmax()).isfinite().all())


def refuse_unless_finite(tensor: Tensor, spec: TensorSpec) -> None:
    """Test the tensor as it will be once cast, without casting it."""
    if not finite(tensor):
        raise WeightsError(f"{spec.name} holds NaN or infinity")
    dtype = getattr(torch, spec.dtype)
    narrows = tensor.is_floating_point() and torch.finfo(tensor.dtype).max > torch.finfo(dtype).max
    if narrows and tensor.numel() and not finite(torch.stack(tensor.aminmax()).to(dtype)):
        raise WeightsError(f"{spec.name} holds NaN or infinity once cast to {spec.dtype}")


def views_in(data: Tensor, pieces: Sequence[Piece], specs: Sequence[TensorSpec]) -> list[Tensor]:
    """The pieces of a round, as views of its bytes."""
    typed = {
        name: data.view(getattr(torch, name)) for name in {specs[piece.tensor].dtype for piece in pieces}
    }
    views = []
    for tensor, rect, *_, start in pieces:
        flat = typed[specs[tensor].dtype]
        offset = flat.storage_offset() + start // flat.element_size()
        views.append(flat.as_strided((rect.rows, rect.cols), (rect.cols, 1), offset))
    return views


def describe_round(
    pieces: Sequence[Piece], specs: Sequence[TensorSpec], test_finite: bool = False
) -> Descriptions:
    """The pieces of a round, by their offsets in its bytes."""
    dtypes = [getattr(torch, specs[piece.tensor].dtype) for piece in pieces]
    return describe_packed(
        [each.start for each in pieces], [each.rect for each in pieces], dtypes, test_finite
    )
