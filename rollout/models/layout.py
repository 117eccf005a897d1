"""The tensors that make up a model, by checkpoint name, and the check of a trainer's tensors against them."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout.errors import WeightsError
from rollout.models.fp8 import DTYPE, SCALE, Fp8

DRAFT_PREFIX = "draft::"
"""Marks a tensor of the draft model, which travels in the same push as the policy's."""

FLOATS = ("float64", "float32", "float16", "bfloat16")


class TensorSpec(NamedTuple):
    """A tensor's name, shape and dtype, without its data."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """torch's name without the prefix, such as `bfloat16`."""

    def misfit(self, offered: TensorSpec) -> str | None:
        """Why that cannot be cast to this, if it cannot."""
        if tuple(offered.shape) != self.shape:
            return f"{offered.name} has shape {list(offered.shape)}, not {list(self.shape)}"
        if offered.dtype != self.dtype and not {offered.dtype, self.dtype}.issubset(FLOATS):
            return f"{offered.name} has dtype {offered.dtype}, not {self.dtype}"
        return None


def spec_of(name: str, tensor: Any) -> TensorSpec:
    return TensorSpec(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))


@dataclass(frozen=True)
class Layout:
    """The tensors that an engine needs, in the order and the dtypes in which they travel."""

    tensors: tuple[TensorSpec, ...]
    ties: Mapping[str, str] = field(default_factory=dict)
    """Maps a tied name, such as `lm_head.weight`, to the name in `tensors` whose storage it shares."""
    optional: frozenset[str] = frozenset()
    """The names in `tensors` that text never passes through, such as a vision tower's. A push may lack them."""
    config: str | None = field(default=None, compare=False, repr=False)
    """The checkpoint's `config.json`, from which transformers can tell what it calls each tensor."""
    fp8: Fp8 | None = None
    """The scheme, if some of `tensors` are in FP8 and have their scales beside them."""

    @property
    def quantised_names(self) -> frozenset[str]:
        names = {spec.name for spec in self.tensors} if self.fp8 else set()
        return frozenset(name for name, _, dtype in self.tensors if dtype == DTYPE and name + SCALE in names)

    def unquantised(self) -> Layout:
        """What a trainer holds."""
        names = self.quantised_names
        scales = {name + SCALE for name in names}
        tensors = (
            s._replace(dtype="bfloat16") if s.name in names else s
            for s in self.tensors
            if s.name not in scales
        )
        config = self.config and json.dumps(without_quantization(json.loads(self.config)))
        return Layout(tuple(tensors), self.ties, self.optional - scales, config)

    def quantised(self, scheme: Fp8) -> Layout:
        """With the text model's projections in FP8."""
        names = scheme.choose({name: shape for name, shape, _ in self.tensors if name not in self.optional})
        tensors, others = list[TensorSpec](), set[str]()
        for spec in self.tensors:
            if spec.name in names:
                tensors += (
                    spec._replace(dtype=DTYPE),
                    TensorSpec(spec.name + SCALE, scheme.grid(spec.shape), "float32"),
                )
            else:
                tensors.append(spec)
                others |= {spec.name.removesuffix(".weight")} if len(spec.shape) > 1 else set()
        config = json.loads(self.config or "{}") | {"quantization_config": scheme.to_config(others)}
        return Layout(tuple(tensors), self.ties, self.optional, json.dumps(config), scheme)

    def check(self, offered: Sequence[TensorSpec]) -> None:
        """Refuse, by name, whatever is missing, extra, repeated, misshapen or of a dtype that cannot be cast."""
        wanted = {spec.name: spec for spec in self.tensors}
        counts = Counter(spec.name for spec in offered)
        pairs = ((wanted.get(self.ties.get(spec.name, spec.name)), spec) for spec in offered)
        misfits = [misfit for want, spec in pairs if want and (misfit := want.misfit(spec))]
        present = {self.ties.get(name, name) for name in counts} | self.optional
        problems = {
            "missing": [name for name in wanted if name not in present],
            "unexpected": [name for name in counts if name not in wanted and name not in self.ties],
            "repeated": [name for name, count in counts.items() if count > 1],
            "wrong": misfits,
        }
        if found := [f"{kind} tensors: {_few(names)}" for kind, names in problems.items() if names]:
            raise WeightsError("; ".join(found))


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def _few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
