"""Turns the tensors of a trainer's export into the checkpoint's, as they come, and refuses a faulty one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from rollout.errors import WeightsError
from rollout.models.float32 import refuse_rounded
from rollout.models.fp8 import SCALE
from rollout.models.headers import is_mtp
from rollout.models.layout import Layout, TensorSpec, spec_of
from rollout.sources.adapters import refuse_adapter_keys
from rollout.sources.names import Names
from rollout.sources.source import Transform, tie_error, transformed
from rollout.sources.weight import Named
from rollout.weights.parts import Part
from rollout.weights.table import checksums

Export = Callable[[], Iterable[tuple[str, Tensor]]]
"""Gives each weight once, whole, in any order. A tensor may be overwritten once the next is asked for."""


class ExportConverter:
    """Does for an export what `WeightSource` does for a model: transform, rename, tie, quantise and check.

    `head` is the layout of the checkpoint's MTP layers, which an export may hold beside the policy, or leave out.
    """

    def __init__(
        self, layout: Layout, head: Layout | None, transform: Transform | None, rounded: Mapping[str, int]
    ) -> None:
        self._layout, self._head, self._transform, self._rounded = layout, head, transform, rounded
        self._layouts = [each for each in (layout, head) if each is not None]
        self._config = json.loads(layout.config or "{}")
        self._names = [Names(each.unquantised() if each.fp8 else each) for each in self._layouts]
        self.specs = {spec.name: spec for each in self._layouts for spec in each.tensors}
        self._schemes = {name: each.fp8 for each in self._layouts for name in each.quantised_names}
        self._is_native = transform is None
        """Whether the names are those of a loaded transformers model, as far as they have shown."""

    def is_head(self, name: str) -> bool:
        return self._head is not None and is_mtp(name, self._config)

    def convert(self, exported: Named) -> Named:
        """Each tensor once, not cast. It raises at the first wrong one, and at the end if any is missing."""
        if self._transform is not None:  # it may hold tensors until it has joined them
            exported = transformed(self._transform, ((name, each.clone()) for name, each in exported))
        tensors = self._names[0].conform(self._watch_names(exported), lambda: self._is_native, copy_held=True)
        for names in self._names[1:]:
            tensors = names.conform(tensors, lambda: False, copy_held=True)
        ties, offered, tied = self._layout.ties, dict[str, TensorSpec](), dict[str, tuple[str, int]]()
        for name, tensor in self._quantised(tensors):
            self._check(spec_of(name, tensor), offered)
            refuse_rounded(name, tensor, self._rounded)
            shared = ties.get(name, name)
            if shared in tied:
                if self._checksum(shared, tensor) != tied[shared][1]:
                    raise tie_error(name, tied[shared][0])
                continue
            if shared in ties.values():
                tied[shared] = name, self._checksum(shared, tensor)
            yield shared, tensor
        self._layout.check([spec for name, spec in offered.items() if not self.is_head(name)])
        if self._head is not None and (
            head := [spec for name, spec in offered.items() if self.is_head(name)]
        ):
            self._head.check(head)

    def _watch_names(self, tensors: Named) -> Named:
        """transformers may change a tensor on loading, and keep its name and shape. Only other names then tell."""
        names, doubtful = self._names[0], None
        for name, tensor in tensors:
            if self._is_native and names.is_only_stored(name):
                self._is_native = False
                if doubtful is not None:
                    raise WeightsError(
                        f"{doubtful} was taken to be as transformers holds it, and then came {name}, which only the "
                        "checkpoint has. The next sync takes all tensors to be the checkpoint's"
                    )
            elif self._is_native and names.is_ambiguous(name, tuple(tensor.shape)):
                doubtful = doubtful or name
            yield name, tensor

    def _quantised(self, tensors: Named) -> Named:
        for name, tensor in tensors:
            scheme = self._schemes.get(name)
            if scheme and tensor.element_size() > 1 and tensor.shape == self.specs[name].shape:
                yield from zip((name, name + SCALE), scheme.quantise(tensor), strict=True)
            else:
                yield name, tensor

    def _check(self, spec: TensorSpec, offered: dict[str, TensorSpec]) -> None:
        if spec.name in offered:
            raise WeightsError(f"repeated tensors: {spec.name}")
        if (wanted := self.specs.get(self._layout.ties.get(spec.name, spec.name))) is None:
            refuse_adapter_keys([spec.name])
            raise WeightsError(f"unexpected tensors: {spec.name}")
        if wrong := wanted.misfit(spec):
            raise WeightsError(f"wrong tensors: {wrong}")
        offered[spec.name] = spec

    def _checksum(self, name: str, tensor: Tensor) -> int:
        sent = tensor.to(getattr(torch, self.specs[name].dtype)).contiguous()
        return int(checksums([Part(sent.view(-1, sent.shape[-1]))]))
