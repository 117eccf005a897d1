"""Undoes what transformers does to a checkpoint's tensors when it loads them.

The loading direction is followed from the names that the checkpoint really has. `save_pretrained` starts from
the model instead, and for some families writes another layout than the published one.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.models import pretrained
from rollout.models.layout import Layout
from rollout.models.pretrained import Destination

Shapes = Mapping[str, tuple[int, ...]]
Revert = Callable[[Mapping[str, Tensor]], Iterable[tuple[str, Tensor]]]


@dataclass(frozen=True, eq=False)
class Conversion:
    """Some tensors of a transformers model, and the checkpoint's tensors that they were made from."""

    held: Shapes
    """The model's tensors, with their shapes."""
    stored: tuple[str, ...]
    """The names of the checkpoint's tensors."""
    revert: Revert | None = None
    """Takes all of `held` by name, and gives all of `stored`. None if only the name changes."""


def conversions(layout: Layout) -> Mapping[str, Conversion]:
    """Map each tensor's name in memory to its conversion. It is empty if transformers does not know the model."""
    if layout.config is None:
        return {}
    shapes = {spec.name: spec.shape for spec in layout.tensors}
    shapes |= {alias: shapes[name] for alias, name in layout.ties.items()}
    return _conversions(layout.config, tuple(shapes.items()))


@functools.lru_cache(maxsize=4)
def _conversions(config: str, stored: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Conversion]:
    shapes, found = dict(stored), dict[str, Conversion]()
    for model in pretrained.empty_models(config):
        held = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
        groups: defaultdict[str, dict[str, Destination]] = defaultdict(dict)
        for name, destination in pretrained.destinations(model, shapes).items():
            groups[destination.name][name] = destination
        for target, sources in groups.items():
            conversion = _invert(model, target, held[target], sources, shapes)
            found |= dict.fromkeys(conversion.held, conversion)
    return found


def _invert(
    model: Any, target: str, shape: tuple[int, ...], sources: dict[str, Destination], shapes: Shapes
) -> Conversion:
    """The common conversions are undone with views. transformers' own inverses would copy each tensor."""
    from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose

    first, *_ = stored = tuple(sources)
    converter = sources[first].converter
    match converter.operations if converter else []:
        case []:
            return Conversion({target: shape}, (first,))
        case [Transpose(check_dims=True)] if shapes[first] == shape:
            return Conversion({target: shape}, stored)
        case [Transpose(dim0=one, dim1=other)]:
            return Conversion(
                {target: shape}, stored, lambda held: [(first, held[target].transpose(one, other))]
            )
        case [MergeModulelist(dim=0)] | [MergeModulelist(dim=0), Concatenate(dim=1)]:
            kinds = [[n for n in stored if sources[n].pattern == each] for each in converter.source_patterns]
            experts = list(zip(*filter(None, kinds), strict=False))
            rows = [shapes[name][0] for name in experts[0]]
            if shape[:2] == (len(experts), sum(rows)):
                return Conversion({target: shape}, stored, functools.partial(_unstack, target, experts, rows))
    return _by_transformers(model, target, sources, shapes)


def _unstack(
    target: str, experts: list[tuple[str, ...]], rows: list[int], held: Mapping[str, Tensor]
) -> Iterable[tuple[str, Tensor]]:
    for names, expert in zip(experts, held[target], strict=True):
        yield from zip(names, expert.split(rows), strict=True)


def _by_transformers(model: Any, target: str, sources: dict[str, Destination], shapes: Shapes) -> Conversion:
    """Runs the converter on meta tensors to learn what it makes, and reverses it as `save_pretrained` does."""
    converter = next(iter(sources.values())).converter
    forward = copy.deepcopy(converter)
    for name, destination in sources.items():
        forward.add_tensor(target, name, destination.pattern, torch.empty(shapes[name], device="meta"))
    made = {name: tuple(tensor.shape) for name, tensor in _run(forward, target, model).items()}
    original = {destination.renamed: name for name, destination in sources.items()}

    def revert(held: Mapping[str, Tensor]) -> Iterable[tuple[str, Tensor]]:
        backward = converter.reverse_transform()
        for name in made:
            key, pattern = backward.rename_source_key(name)
            backward.add_tensor(key, name, pattern, held[name])
        results = _run(backward, backward.rename_source_key(target)[0], model)
        return [(original.get(name, name), tensor) for name, tensor in results.items()]

    return Conversion(made, tuple(sources), revert)


def _run(converter: Any, name: str, model: Any) -> dict[str, Tensor]:
    results = converter.convert(name, model=model, config=model.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
