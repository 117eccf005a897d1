"""The tensors that make up a model, by checkpoint name, and the check of a trainer's tensors against them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollout.errors import WeightsError

DRAFT_PREFIX = "draft::"
"""Marks a tensor of the draft model, which travels in the same push as the policy's."""

FLOATS = ("float64", "float32", "float16", "bfloat16")


class TensorSpec(NamedTuple):
    """A tensor's name, shape and dtype, without its data."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    """torch's name without the prefix, such as `bfloat16`."""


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

    def lacking(self, offered: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The optional tensors that `offered` leaves out. They keep the checkpoint's values."""
        names = self.optional - {spec.name for spec in offered}
        return [spec for spec in self.tensors if spec.name in names]

    def check(self, offered: Sequence[TensorSpec]) -> None:
        """Refuse, by name, whatever is missing, extra, repeated, misshapen or of a dtype that cannot be cast."""
        wanted = {spec.name: spec for spec in self.tensors}
        counts = Counter(spec.name for spec in offered)
        misfits = []
        for name, shape, dtype in offered:
            if (want := wanted.get(self.ties.get(name, name))) is None:
                continue
            if tuple(shape) != want.shape:
                misfits.append(f"{name} has shape {list(shape)}, not {list(want.shape)}")
            elif dtype != want.dtype and not {dtype, want.dtype}.issubset(FLOATS):
                misfits.append(f"{name} has dtype {dtype}, not {want.dtype}")
        present = {self.ties.get(name, name) for name in counts} | self.optional
        problems = {
            "missing": [name for name in wanted if name not in present],
            "unexpected": [name for name in counts if name not in wanted and name not in self.ties],
            "repeated": [name for name, count in counts.items() if count > 1],
            "wrong": misfits,
        }
        if found := [f"{kind} tensors: {_few(names)}" for kind, names in problems.items() if names]:
            raise WeightsError("; ".join(found))


def _few(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
