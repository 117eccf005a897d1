"""Computes the digest that an engine would read back from the weights that `audit` is given.

A digest covers the tensors under the names of the service's checkpoint, which a trajectory does not carry. Its first
characters identify that layout, so it is picked from those of the checkpoints at hand and of the model's own config.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from rollout.errors import InputError, RolloutError, WeightsError, one_line
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from rollout.models.headers import config_layouts, read_layout, read_tensors
from rollout.models.layout import Layout, TensorSpec
from rollout.protocol.manifest import TAG_LENGTH, WeightManifest, layout_tag
from rollout.sources.lora import Lora
from rollout.sources.lora_packer import Packer
from rollout.sources.quantised import open_source
from rollout.weights import adapter_format
from rollout.weights.digest import checksum_of


class GivenDigests:
    """The digests that engines would read back from the weights that `audit` was given.

    `wanted` has the dtype of each layout tag, for each version. `names` are checkpoints that may have a layout.
    """

    def __init__(
        self, wanted: Mapping[int, Mapping[str, str]], names: Iterable[str], scheme: Fp8 | None = None
    ) -> None:
        self._scheme = scheme
        self.found: dict[tuple[int, str], str] = {}
        """By version and layout tag."""
        self.obstacles: dict[int, str] = {}
        """Why a version's digest could not be computed."""
        self._wanted, self._names = dict(wanted), list(dict.fromkeys(names))
        self._layouts: dict[str, Layout] = {}
        self._dtypes = {tag: dtype for layouts in wanted.values() for tag, dtype in layouts.items()}

    def of(self, version: int, claimed: str) -> str | None:
        """The digest of the version's given weights, in the layout of the digest `claimed`."""
        return self.found.get((version, claimed[:TAG_LENGTH]))

    def take(self, version: int, source: Any, model: Any) -> None:
        """`source` is a checkpoint's name or the caller's module, and `model` the transformers model from it."""
        for tag, dtype in self._wanted.pop(version, {}).items():
            try:
                self.found[version, tag] = self.compute(source, model, tag, dtype)
            except RolloutError as error:
                self.obstacles[version] = getattr(error, "cause", None) or one_line(error)

    def of_adapter(self, lora: Lora, claimed: str) -> str:
        """An adapter's part of a digest, in the layout of the digest `claimed`, whose base has been taken."""
        tag = claimed[:TAG_LENGTH]
        return adapter_format.digest_of(Packer(self._layouts[tag], self._dtypes[tag]).pack(lora))

    def add_adapter(self, version: int, lora: Lora | None) -> None:
        """Complete the digests that were taken of a version's base."""
        for (number, tag), base in list(self.found.items()):
            if number != version or adapter_format.split_digest(base)[1]:
                continue
            if lora is None:
                return self.give_up(
                    version, "they have no adapter: give the PEFT model, or the adapter's folder"
                )
            try:
                self.found[version, tag] = adapter_format.join_digests(base, self.of_adapter(lora, tag))
            except WeightsError as error:
                return self.give_up(version, error.cause)
        return None

    def give_up(self, version: int, obstacle: str) -> None:
        for key in [key for key in self.found if key[0] == version]:
            del self.found[key]
            self.obstacles[version] = obstacle

    def fp8_layout(self, model: Any) -> Layout | None:
        """Which tensors the engines held in FP8: as the digests show, or else as the service would choose."""
        if self._scheme is None:
            return None
        layouts = itertools.chain(self._layouts.values(), self._candidates(model, "bfloat16"))
        if (found := next((layout for layout in layouts if layout.fp8), None)) is None:
            raise InputError(
                "cannot tell which tensors were in FP8: give a checkpoint folder for some version"
            )
        return found

    def compute(self, source: Any, model: Any, tag: str, dtype: str) -> str:
        """In the layout `tag`, or else a `RolloutError`. A local checkpoint needs no `model`."""
        self._dtypes.setdefault(tag, dtype)
        folder = checkpoint.find_local(source) if isinstance(source, str) else None
        if folder is not None and (covered := _covered(own := read_layout(str(folder), dtype), tag)):
            self._layouts[tag] = own
            return _digest(covered, read_tensors(str(folder), covered))
        if tag not in self._layouts:
            candidates = self._candidates(folder if model is None else model, dtype)
            layout = next((each for each in candidates if _covered(each, tag)), None)
            if layout is None:
                raise RolloutError("the engine's checkpoint has other tensors than any that was given")
            self._layouts[tag] = layout
        layout = self._layouts[tag]
        return _digest(_covered(layout, tag), open_source(folder or source, layout).tensors())

    def _candidates(self, model: Any, dtype: str) -> Iterator[Layout]:
        for layout in self._at_hand(model, dtype):
            yield layout.quantised(self._scheme) if self._scheme and not layout.fp8 else layout

    def _at_hand(self, model: Any, dtype: str) -> Iterator[Layout]:
        """`model` may be a checkpoint's folder."""
        name = str(model) if isinstance(model, Path) else model.name_or_path
        folders: Iterable[Path | None] = map(checkpoint.find_local, [name, *self._names])
        for folder in filter(None, folders):
            with contextlib.suppress(RolloutError):
                yield read_layout(str(folder), dtype)
        if isinstance(model, Path):
            yield from config_layouts((model / "config.json").read_text(encoding="utf-8"), dtype)
        else:
            yield from config_layouts(model.config.to_json_string(use_diff=False), dtype)


def _covered(layout: Layout, tag: str) -> list[TensorSpec]:
    """The tensors that `tag` names: those of the text model, or for a sample with images, all. Or else none."""
    text = [spec for spec in layout.tensors if spec.name not in layout.optional]
    return next((specs for specs in (text, list(layout.tensors)) if layout_tag(specs) == tag), [])


def _digest(covered: list[TensorSpec], tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    specs, sums = {spec.name: spec for spec in covered}, {}
    for name, tensor in tensors:
        if (spec := specs.get(name)) is not None:
            sums[spec] = checksum_of(spec, tensor)
    if len(sums) < len(specs):
        raise RolloutError("the given weights lack the engine's vision tower")
    return WeightManifest.of(sums).digest
