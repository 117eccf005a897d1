"""How far two correct computations of one logit may differ. docs/checker.md has the measurements."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from rollout.errors import InputError
from rollout.types import Trajectory

EXACT = 1e-4
"""An explanation whose misfit is below this accounts for the logprobs to within rounding."""


class Noise(NamedTuple):
    """The gap between two logits may be off by `base + relative * abs(largest logit)`.

    A logprob may be off by what that implies at its temperature, plus `floor`. A near-certain token is
    therefore held to a much tighter bound than an unlikely one.
    """

    base: float
    relative: float
    floor: float

    def slack(self, logits: Tensor) -> Tensor:
        return self.base + self.relative * logits.amax(-1).float().abs()


FLOAT32 = Noise(8e-4, 0.0, 1e-4)
_FLOAT16 = Noise(0.08, 0.006, 2e-3)
_BFLOAT16 = Noise(0.5, 0.04, 1e-2)
_FP8 = Noise(2.0, 0.1, 4e-2)
"""The reference has the same weights, but a GPU rounds activations to FP8 too."""
_OTHER_EXPERT = 8.0
_USUAL_SHARE = 8
_BY_DTYPE = {
    **dict.fromkeys(("float64", "float32", "float", "fp32"), FLOAT32),
    **dict.fromkeys(("float16", "half", "fp16", "tf32"), _FLOAT16),
    **dict.fromkeys(("bfloat16", "bf16"), _BFLOAT16),
    "fp8": _FP8,
}


def precision_of(sample: Trajectory) -> str | None:
    """What its engine computed in."""
    return "fp8" if sample.quantization and is_coarse(sample.dtype) else sample.dtype


def noise_for(*dtypes: str | None, tolerance: float | None = None, routed: bool = False) -> Noise:
    """The noise of the coarsest of `dtypes`, unless the caller gave a `tolerance` in nats.

    In a `routed` model (a mixture of experts), low precision now and then picks another expert. One token then
    proves next to nothing, and faults are left to the test of windows.
    """
    if tolerance is not None:
        if not 0 < tolerance < float("inf"):
            raise InputError(f"tolerance must be a positive number of nats, got {tolerance!r}")
        return Noise(tolerance, 0.0, tolerance)
    names = [dtype.removeprefix("torch.") for dtype in dtypes if dtype]
    for name in names:
        if name not in _BY_DTYPE:
            raise InputError(f"no tolerance is known for dtype {name!r}: give one with `tolerance`")
    noise = max((_BY_DTYPE[name] for name in names), default=FLOAT32)
    return noise._replace(base=_OTHER_EXPERT) if routed and noise != FLOAT32 else noise


def usual_noise(*dtypes: str | None) -> Noise:
    """What nearly every token stays within. Rounding in float32 is so small that its tolerance will do."""
    noise = noise_for(*dtypes)
    return noise if noise == FLOAT32 else Noise(*(part / _USUAL_SHARE for part in noise))


def is_coarse(dtype: str | None) -> bool:
    """Whether this is less precise than float32. So is any dtype that has no tolerance here."""
    return dtype is not None and _BY_DTYPE.get(dtype.removeprefix("torch.")) != FLOAT32
