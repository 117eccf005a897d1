"""Checks and views of the tensors that travel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.errors import WeightsError
from rollout.models.layout import TensorSpec
from rollout.weights.parts import Descriptions, describe_packed
from rollout.weights.plan import Piece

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


def _extremes(tensor: Tensor) -> tuple[Tensor, ...]:
    """Its least and greatest value, which are NaN if any is. This does not wait for a GPU."""
    if not tensor.is_floating_point() or not tensor.numel():
        return ()
    return tuple(
        (tensor.bfloat16() if tensor.element_size() == 1 else tensor).aminmax()
    )  # float8 lacks the op


def finite(tensor: Tensor) -> bool:
    return all(value.isfinite() for value in _extremes(tensor))


def refuse_unless_finite(tensors: Iterable[tuple[TensorSpec, Tensor]]) -> None:
    """Test the tensors as they will be once cast, without casting them, and wait for a GPU only at the end."""
    alike: defaultdict[tuple[Any, ...], tuple[list[str], list[Tensor]]] = defaultdict(lambda: ([], []))
    for spec, tensor in tensors:
        for value in _extremes(tensor.detach()):
            names, values = alike[tensor.device, value.dtype, spec.dtype]
            names.append(spec.name)
            values.append(value)
    for (*_, dtype), (names, values) in alike.items():
        given = torch.tensor(torch.stack(values).tolist(), dtype=torch.float64, device="cpu")
        for found, how in ((given, ""), (given.to(getattr(torch, dtype)).double(), f" once cast to {dtype}")):
            for index in found.isfinite().logical_not().nonzero():
                raise WeightsError(f"{names[index]} holds NaN or infinity{how}")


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
