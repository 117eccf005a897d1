"""Converts the names and layout of a trainer's tensors to those of the checkpoint.

transformers' own mapping decides wherever it has one. What it does not cover, such as a draft head, remote code
or experts that a trainer holds one by one, is matched by what the spellings of a name have in common.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rollout.errors import WeightsError
from rollout.models.headers import is_mtp, is_unused
from rollout.models.layout import Layout
from rollout.sources.conversions import Conversion, conversions
from rollout.sources.folder import StoredWeight
from rollout.sources.unwrap import Model, list_weights
from rollout.sources.weight import Named, Weight

_CONTAINERS = frozenset({"model", "transformer", "language_model"})
_SYNONYMS = {
    "block_sparse_moe": "mlp",
    "embed_out": "lm_head",
    "router": "gate",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_GRANITE = {
    "mlp.gate.layer.weight": "mlp.gate.weight",
    "mlp.input_linear.weight": "mlp.experts.gate_up_proj",
    "mlp.output_linear.weight": "mlp.experts.down_proj",
}
_ONE_EXPERT = re.compile(r"(.*experts)\.(\d+)\.(gate|up|down)_proj\.weight")
_ALL_EXPERTS = re.compile(r"(.*experts)\.(gate_up|down)_proj")


def common_key(name: str) -> str:
    """What the spellings of one tensor's name have in common."""
    key = ".".join(_SYNONYMS.get(part, part) for part in name.split(".") if part not in _CONTAINERS)
    for stored, in_memory in _GRANITE.items():
        key = key.replace(f".{stored}", f".{in_memory}")
    return key


def _parts(fused: re.Match[str], experts: int) -> list[str]:
    """The keys of a fused tensor's matrices, in the order in which it holds them."""
    return [f"{fused[1]}.{i}.{kind}_proj.weight" for i in range(experts) for kind in fused[2].split("_")]


class Names:
    """Matches a trainer's tensors to a layout. An unknown name passes through, for `Layout.check` to refuse."""

    def __init__(self, layout: Layout) -> None:
        self._shapes = {spec.name: spec.shape for spec in layout.tensors}
        self._order = {name: 2 * index for index, name in enumerate(self._shapes)}
        self._order |= {alias: self._order[name] + 1 for alias, name in layout.ties.items()}
        self._conversions = conversions(layout)
        keys = {name: common_key(name) for name in self._order}
        counts = Counter(keys.values())
        self._by_key = {key: name for name, key in keys.items() if counts[key] == 1}

    def as_in_transformers(self, weights: Sequence[Weight]) -> bool:
        """Whether these are a loaded transformers model's weights, with no name that only the checkpoint uses."""
        if any(isinstance(weight, StoredWeight) for weight in weights):
            return False  # a conversion may keep every name and shape, and a saved model has been through it
        return not any(self.is_only_stored(weight.name) for weight in weights)

    def is_only_stored(self, name: str) -> bool:
        return name in self._order and name not in self._conversions

    def is_ambiguous(self, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the checkpoint and transformers both have such a tensor, with different values."""
        if (conversion := self._conversions.get(name)) is None or self._shapes.get(name) != shape:
            return False
        return conversion.held[name] == shape if conversion.revert else conversion.stored[0] != name

    def find(self, name: str) -> str | None:
        """The checkpoint's name for the same tensor."""
        if name in self._order:
            return name
        if (conversion := self._conversions.get(name)) and conversion.revert is None:
            return conversion.stored[0]
        return self._by_key.get(common_key(name))

    def position(self, name: str) -> int:
        """Sorts a trainer's tensors as the layout does, with a tied name right after the one it shares."""
        if conversion := self._conversions.get(name):
            return self._order[conversion.stored[0]]
        found = self.find(name) or self._stack_of(name) or next(iter(self._split_of(name, 1)), "")
        return self._order.get(found, -1)

    def conform(self, tensors: Named, is_native: Callable[[], bool], copy_held: bool = False) -> Named:
        """Yield the tensors under the checkpoint's names, and in its shapes.

        Unless the tensors are native to transformers, one that already fits the checkpoint is left as it is.
        With `copy_held`, a tensor need be valid only until the next is asked for.
        """
        waiting: defaultdict[str, dict[str, tuple[str, Tensor]]] = defaultdict(dict)
        gathered: defaultdict[Conversion, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in tensors:
            fits = not is_native() and self._shapes.get(name) == tensor.shape
            conversion = None if fits else self._conversions.get(name)
            if conversion and conversion.revert is None:
                yield conversion.stored[0], tensor
            elif conversion and conversion.revert and conversion.held[name] == tensor.shape:
                if name in gathered[conversion]:
                    raise WeightsError(f"repeated tensors: {name}")
                waits = len(gathered[conversion]) + 1 < len(conversion.held)
                gathered[conversion][name] = tensor.clone() if copy_held and waits else tensor
                if len(gathered[conversion]) == len(conversion.held):
                    yield from conversion.revert(gathered.pop(conversion))
            elif found := self.find(name):
                yield found, tensor
            elif tensor.ndim == 3 and (parts := self._split_of(name, len(tensor))):
                each = len(parts) // len(tensor)
                matrices = (matrix for expert in tensor for matrix in expert.tensor_split(each))
                yield from zip(parts, matrices, strict=True)
            elif (stack := self._stack_of(name)) and common_key(name) not in waiting[stack]:
                waiting[stack][common_key(name)] = name, tensor.clone() if copy_held else tensor
                if (whole := self._stacked(stack, waiting[stack])) is not None:
                    del waiting[stack]
                    yield stack, whole
            elif not is_unused(name):
                yield name, tensor
        for incomplete in waiting.values():
            yield from incomplete.values()
        for partial in gathered.values():
            yield from partial.items()

    def _split_of(self, name: str, experts: int) -> list[str]:
        """The layout's names for the matrices of a fused tensor, if it has them one by one."""
        fused = _ALL_EXPERTS.fullmatch(common_key(name))
        if fused is None or _parts(fused, 1)[0] not in self._by_key:
            return []
        return [self._by_key.get(key, key) for key in _parts(fused, experts)]

    def _stack_of(self, name: str) -> str | None:
        """The layout's fused tensor that one expert's matrix belongs in."""
        if (one := _ONE_EXPERT.fullmatch(common_key(name))) is None:
            return None
        return self._by_key.get(f"{one[1]}.{'down' if one[3] == 'down' else 'gate_up'}_proj")

    def _stacked(self, stack: str, held: dict[str, tuple[str, Tensor]]) -> Tensor | None:
        fused, experts = _ALL_EXPERTS.fullmatch(common_key(stack)), self._shapes[stack][0]
        assert fused is not None
        if len(held) != experts * len(fused[2].split("_")):
            return None
        keys = _parts(fused, experts)
        if held.keys() != set(keys) or len({tensor.shape for _, tensor in held.values()}) > 1:
            return None
        return torch.cat([held[key][1] for key in keys]).unflatten(0, (experts, -1))


def held_head(model: Model, policy: Layout) -> Callable[[str], bool] | None:
    """If the model has a head beside the policy, a test of whether a tensor's name is the head's."""
    config = json.loads(policy.config or "{}")
    with contextlib.suppress(WeightsError):  # its first sync says what is wrong
        if not isinstance(model, str | os.PathLike) and any(
            is_mtp(each.name, config) for each in list_weights(model)
        ):
            return lambda name: is_mtp(name, config)
    return None
