"""Makes a model compute with its weights as an engine holds them: with LoRA merged, and rounded or quantised.

A trainer's float32 weights are further from a bfloat16 engine's than that engine's arithmetic is from float32.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import InputError, WeightsError
from rollout.models.headers import stays_float32
from rollout.models.layout import FLOATS, Layout
from rollout.models.overrides import overriding
from rollout.sources.names import Names
from rollout.sources.unwrap import list_weights
from rollout.sources.weight import Weight

COPY_BYTES = 2 << 30
"""A caller's model that is larger than this is rounded a layer at a time, in each pass."""


@contextmanager
def as_served(
    model: nn.Module, dtype: str | None, restore: bool, fp8: Layout | None = None
) -> Iterator[None]:
    """No tensor is written to. With `restore`, the model gets its own tensors back at the end."""
    weights = _changed_by_serving(model, dtype, quantised=fp8 is not None)
    with ExitStack() as stack:
        if any(weight.updates for weight in weights.values()):
            for layer in model.modules():
                if isinstance(base := getattr(layer, "base_layer", None), nn.Module):
                    stack.enter_context(
                        overriding(layer, "forward", base.__call__)
                    )  # it has the adapter merged in
        swap = _Swap(getattr(torch, dtype or "float32"), _Quantiser(fp8) if fp8 else None)
        stack.callback(swap.undo, list(weights.values()))
        if not restore or sum(weight.base.nbytes for weight in weights.values()) <= COPY_BYTES:
            swap.do(list(weights.values()), keep=restore)
        else:
            for layer in model.modules():
                if own := [
                    weights[id(each)] for each in layer.parameters(recurse=False) if id(each) in weights
                ]:
                    stack.enter_context(layer.register_forward_pre_hook(partial(swap.do, own, keep=True)))
                    stack.enter_context(layer.register_forward_hook(partial(swap.undo, own)))
        yield


class _Quantiser:
    """Gives a weight the values that it has in FP8. Blocks are those of the checkpoint's tensors within it."""

    def __init__(self, layout: Layout) -> None:
        assert layout.fp8 is not None
        self._scheme, self._quantised, self._names = (
            layout.fp8,
            layout.quantised_names,
            Names(layout.unquantised()),
        )

    def apply(self, name: str, weight: Tensor, rounded: Tensor) -> Tensor:
        """`rounded` is what it is where it is not quantised."""
        served = rounded.to(torch.float32, copy=True)
        given, out = (self._names.conform(iter([(name, each)]), lambda: True) for each in (weight, served))
        for (stored, part), (_, target) in zip(given, out, strict=True):
            if stored in self._quantised:
                if target.untyped_storage() is not served.untyped_storage():
                    raise InputError(
                        f"{name} cannot be quantised where it lies: audit a `bridge.snapshot(path)`"
                    )
                target.copy_(self._scheme.dequantise(*self._scheme.quantise(part)))
        return served


class _Swap:
    """Points parameters at rounded copies, and back. Its methods also serve as a module's hooks."""

    def __init__(self, dtype: torch.dtype, quantiser: _Quantiser | None) -> None:
        self._dtype, self._quantiser = dtype, quantiser
        self._own: dict[int, Tensor] = {}

    def do(self, weights: list[Weight], *_: Any, keep: bool) -> None:
        for weight in weights:
            if id(base := weight.base) not in self._own:
                built = weight.build([piece.detach() for piece in weight.pieces])
                served = built.to(self._dtype)
                if self._quantiser:
                    served = self._quantiser.apply(weight.name, built, served)
                if keep:
                    self._own[id(base)] = base.data
                base.data = served.to(base.dtype)

    def undo(self, weights: list[Weight], *_: Any) -> None:
        for weight in weights:
            if (own := self._own.pop(id(weight.base), None)) is not None:
                weight.base.data = own


def _changed_by_serving(model: nn.Module, dtype: str | None, quantised: bool) -> dict[int, Weight]:
    """By the id of their base."""
    target = getattr(torch, dtype) if dtype and dtype in FLOATS else torch.float32
    if target.itemsize > 2 and not quantised:
        return {}
    try:
        weights = list_weights(model)
    except WeightsError:
        # No bridge could have sent it, so the user has made the engine's weights in another way.
        return {}
    return {
        id(weight.base): weight
        for weight in weights
        if weight.base.is_floating_point() and not stays_float32(weight.name)
        if quantised or weight.updates or torch.finfo(weight.dtype).eps < torch.finfo(target).eps
    }
