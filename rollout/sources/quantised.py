"""Quantises a trainer's weights for an FP8 engine, as they are read: whole, or each rank its own shards."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollout.errors import WeightsError
from rollout.models.fp8 import SCALE, Fp8
from rollout.models.headers import read_tensors
from rollout.models.layout import Layout, TensorSpec
from rollout.sources.source import Order, WeightSource
from rollout.sources.unwrap import Model, list_weights, open_model
from rollout.sources.weight import Named
from rollout.weights.sharding import Box, extent, slices

Peaks = list[tuple[str, Box, Any]]
"""For some tensors: a box of their blocks, and a NumPy array of the largest magnitude that a rank has in each."""


def open_source(model: Model, layout: Layout, **options: Any) -> WeightSource:
    """A `WeightSource`, which quantises if the layout has FP8 tensors and the model does not."""
    if layout.fp8 is None:
        return WeightSource(model, layout, **options)
    if options.get("transform") is None:
        with contextlib.suppress(WeightsError):  # its first check says what is wrong
            if any(
                each.name.endswith(SCALE)
                for each in list_weights(open_model(model, layout, transformed=False))
            ):
                return WeightSource(model, layout, **options)
    return QuantisingSource(model, layout, **options)


def read_quantised(folder: Path, specs: Sequence[TensorSpec], scheme: Fp8) -> Named:
    """These tensors of an FP8 layout, from a checkpoint that is not quantised."""
    layout = Layout(tuple(specs), fp8=scheme)
    return _quantising(
        read_tensors(str(folder), layout.unquantised().tensors), layout.quantised_names, scheme
    )


def _quantising(tensors: Named, names: Container[str], scheme: Fp8) -> Named:
    with contextlib.closing(tensors):  # type: ignore[type-var]
        for name, tensor in tensors:
            if name in names:
                yield from zip((name, name + SCALE), scheme.quantise(tensor), strict=True)
            else:
                yield name, tensor


class QuantisingSource(WeightSource):
    """A source of weights that quantises them for an FP8 engine.

    Each quantised weight is followed by its scales.
    """

    def __init__(self, model: Model, layout: Layout, **options: Any) -> None:
        super().__init__(model, layout.unquantised(), **options)
        assert layout.fp8 is not None
        self._fp8, self._quantised = layout.fp8, layout.quantised_names
        self._sent = {spec.name: spec for spec in layout.tensors}
        self._split: dict[str, Tensor] = {}
        """The peaks of the tensors whose blocks lie across ranks."""

    def check(self) -> None:
        super().check()
        self.only_views = False

    @property
    def specs(self) -> Sequence[TensorSpec]:
        names = (
            each
            for name, *_ in super().specs
            for each in (name, name + SCALE)[: 1 + (name in self._quantised)]
        )
        return [self._sent[name] for name in names]

    def tensors(self) -> Named:
        return _quantising(super().tensors(), self._quantised, self._fp8)

    def find_shards(self, leads: bool, order: Order = lambda _: 0) -> list[tuple[str, Box]]:
        """A block's scale is sent by the rank that has its first element."""
        found = []
        for name, box in super().find_shards(leads, order):
            found.append((name, box))
            if name in self._quantised and 0 not in extent(own := self._begun(box)):
                found.append((name + SCALE, own))
        return found

    def confer(self, gather: Callable[[Callable[[], Peaks]], list[Peaks]]) -> None:
        def measure() -> Peaks:
            return [
                (name, self._touched(box), self._fp8.peaks(view, _corner(box)).cpu().numpy())
                for name, box, view in WeightSource.shards(self)
                if name in self._quantised and self._cuts_blocks(name, box)
            ]

        self._split = {}
        for name, blocks, peaks in (each for rank in gather(measure) for each in rank):
            if name not in self._split:
                self._split[name] = torch.zeros(
                    self._sent[name + SCALE].shape, dtype=torch.float32, device="cpu"
                )
            known = self._split[name][slices(blocks)]
            torch.maximum(known, torch.from_numpy(peaks), out=known)

    def shards(self) -> Iterator[tuple[str, Box, Tensor]]:
        for name, box, view in super().shards():
            if name not in self._quantised:
                yield name, box, view
                continue
            touched, own = self._touched(box), self._begun(box)
            peaks = (
                self._split[name][slices(touched)].to(view.device) if self._cuts_blocks(name, box) else None
            )
            values, scales = self._fp8.quantise(view, _corner(box), peaks)
            yield name, box, values
            if 0 not in extent(own):
                yield (
                    name + SCALE,
                    own,
                    scales[..., own[-2][0] - touched[-2][0] :, own[-1][0] - touched[-1][0] :],
                )

    def _touched(self, box: Box) -> Box:
        last = zip(box[-2:], self._fp8.block, strict=True)
        return (*box[:-2], *((start // size, -(-stop // size)) for (start, stop), size in last))

    def _begun(self, box: Box) -> Box:
        last = zip(box[-2:], self._fp8.block, strict=True)
        return (*box[:-2], *((-(-start // size), -(-stop // size)) for (start, stop), size in last))

    def _cuts_blocks(self, name: str, box: Box) -> bool:
        last = zip(box[-2:], self._fp8.block, self._sent[name].shape[-2:], strict=True)
        return any(start % size or (stop % size and stop != end) for (start, stop), size, end in last)


def _corner(box: Box) -> tuple[int, int]:
    return box[-2][0], box[-1][0]
