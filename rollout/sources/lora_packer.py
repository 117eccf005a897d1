"""Checks a trainer's LoRA against the served model, and packs it in the engine's dtype."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import torch

from rollout.errors import WeightsError
from rollout.models.layout import Layout
from rollout.sources.lora import MERGE_INSTEAD, Lora
from rollout.sources.names import Names
from rollout.weights.adapter_format import Header, Layer, factors_in
from rollout.weights.tensors import finite

_WEIGHT = ".weight"


class Packer:
    """Checks a trainer's LoRA against the served model, and packs it.

    `adaptable` has the layers that an engine can adapt. Without it any of the layout's are taken.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: str,
        max_rank: int | None = None,
        adaptable: Collection[str] | None = None,
    ) -> None:
        self._names, self._shapes = Names(layout), {spec.name: spec.shape for spec in layout.tensors}
        self._dtype, self._max_rank, self._adaptable = dtype, max_rank, adaptable
        self._outline: list[tuple[str, torch.Size, torch.Size]] = []

    @property
    def nbytes(self) -> int:
        """Of the factors that it last packed."""
        return self._values.nbytes

    def check(self, lora: Lora) -> Header:
        """Raises a `WeightsError` for what an engine would refuse or leave out. It reads no values."""
        outline = [(name, down.shape, up.shape) for name, (down, up, _) in lora.items()]
        if outline != self._outline:
            layers = sorted((self._layer(*each), each[0]) for each in outline)
            self._order = [name for _, name in layers]
            self._header = Header(self._dtype, tuple(layer for layer, _ in layers))
            self._outline, self._data = outline, torch.empty(0)
        return self._header

    @torch.no_grad()
    def pack(self, lora: Lora) -> np.ndarray:
        """Its bytes, which are valid until the next call."""
        header = self.check(lora)
        if not len(self._data):
            head = header.encode()
            self._data = torch.empty(len(head) + header.nbytes, dtype=torch.uint8, device="cpu")
            self._data.numpy()[: len(head)] = np.frombuffer(head, np.uint8)
            self._values = self._data[len(head) :].view(getattr(torch, self._dtype))
            self._factors = factors_in(self._values, header)
        downs, ups, scales = zip(*map(lora.__getitem__, self._order), strict=True)
        torch._foreach_copy_(self._factors[::2], list(downs))
        torch._foreach_copy_(
            self._factors[1::2], torch._foreach_mul([up.float() for up in ups], list(scales))
        )
        if not finite(self._values):
            broken = next(index for index, factor in enumerate(self._factors) if not finite(factor))
            raise WeightsError(
                f"the adapter of {self._order[broken // 2]} holds NaN or infinity as {self._dtype}"
            )
        return self._data.numpy()

    def _layer(self, module: str, down: torch.Size, up: torch.Size) -> Layer:
        if (weight := self._names.find(module + _WEIGHT)) is None:
            raise WeightsError(f"the adapter has a layer {module}, and the service's model does not")
        name = weight.removesuffix(_WEIGHT)
        if weight not in self._shapes or (self._adaptable is not None and name not in self._adaptable):
            raise WeightsError(
                f"engines cannot adapt {module} of this model: "
                f"leave it out of target_modules, or {MERGE_INSTEAD}"
            )
        if len(down) != 2 or up[1:] != down[:1] or sorted((up[0], down[1])) != sorted(self._shapes[weight]):
            raise WeightsError(
                f"the adapter of {module} has factors of {list(up)} and {list(down)}, and the service's model has "
                f"a weight of {list(self._shapes[weight])} there: it was made for another model"
            )
        if self._max_rank is not None and down[0] > self._max_rank:
            raise WeightsError(
                f"the adapter of {module} has rank {down[0]}, and the service's lora.max_rank is {self._max_rank}"
            )
        return Layer(name, down[0], down[1], up[0])
