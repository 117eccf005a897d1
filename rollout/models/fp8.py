"""FP8 in blocks, as DeepSeek and Qwen publish it: e4m3 weights, each with a float32 scale for every block.

One function quantises for the trainer, for version 0 and for the checker. It uses only correctly rounded operations, so
every device and every sharding gives the same bits.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollout.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

DTYPE = "float8_e4m3fn"
SCALE = "_scale_inv"
"""A weight's name with this added is that of its scales."""

_LARGEST = 448.0
_LEAST_PEAK = 1e-12
_ELEMENTS_AT_ONCE = 1 << 22
_PROJECTION = re.compile(
    r"(?P<block>.*\.layers\.\d+\.\w+)(\..+)?\."
    r"((([qkvo]|gate|up|down|gate_up|qkv|out|q_[ab]|kv_b)_proj|kv_a_proj_with_mqa|in_proj_(qkvz?|z)|w[123])\.weight"
    r"|(gate_up|down)_proj)"
)


@dataclass(frozen=True)
class Fp8:
    """A scheme. A tensor's blocks are over its last two dimensions."""

    block: tuple[int, int] = (128, 128)
    powers_of_two: bool = False
    """Scales are rounded up to one."""

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Fp8 | None:
        """The scheme that a `config.json` declares, if it is one of these."""
        given = (
            config.get("quantization_config")
            or (config.get("text_config") or {}).get("quantization_config")
            or {}
        )
        if given.get("quant_method") != "fp8" or not given.get("weight_block_size"):
            return None
        return cls(tuple(given["weight_block_size"]), given.get("scale_fmt") == "ue8m0")

    def to_config(self, unquantised: Iterable[str]) -> dict[str, Any]:
        config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        config |= {"scale_fmt": "ue8m0"} if self.powers_of_two else {}
        return config | {"weight_block_size": list(self.block), "modules_to_not_convert": sorted(unquantised)}

    @classmethod
    def parse(cls, name: str) -> Fp8:
        if not (found := re.fullmatch(r"fp8-([1-9]\d*)x([1-9]\d*)(-ue8m0)?", name)):
            raise InputError(f"unknown quantization {name!r}")
        return cls((int(found[1]), int(found[2])), bool(found[3]))

    def __str__(self) -> str:
        """As a trajectory names it."""
        return f"fp8-{self.block[0]}x{self.block[1]}{'-ue8m0' if self.powers_of_two else ''}"

    def choose(self, shapes: Mapping[str, Sequence[int]]) -> frozenset[str]:
        """The projections of each attention or MLP, if whole blocks fill them all. vLLM fuses them in one kernel."""
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for name, shape in shapes.items():
            if len(shape) > 1 and (found := _PROJECTION.fullmatch(name)):
                groups[found["block"]].append(name)

        def fits(name: str) -> bool:
            rows, cols = shapes[name][-2:]
            return not cols % self.block[1] and (not rows % self.block[0] or "with_mqa" in name)

        return frozenset(name for names in groups.values() if all(map(fits, names)) for name in names)

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of a tensor's scales."""
        return (*shape[:-2], -(-shape[-2] // self.block[0]), -(-shape[-1] // self.block[1]))

    def peaks(self, part: Tensor, corner: Sequence[int] = (0, 0)) -> Tensor:
        """The largest magnitude in each block that a part touches. `corner` is its first row and column."""
        return self._blocks(part.bfloat16(), corner).abs().amax((-3, -1)).float()

    def quantise(
        self, part: Tensor, corner: Sequence[int] = (0, 0), peaks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The FP8 values, and the scales of the blocks that they touch. A part of a block needs the whole's `peaks`.

        It rounds to bfloat16 first, so float32 master weights give what their bfloat16 checkpoint does.
        """
        import torch

        scales = (self.peaks(part, corner) if peaks is None else peaks).clamp(min=_LEAST_PEAK) * (
            1 / _LARGEST
        )
        if self.powers_of_two:
            rounded = ((scales.view(torch.int32) + 0x7FFFFF) & ~0x7FFFFF).view(torch.float32)
            scales = rounded.where(scales.isfinite(), scales)
        blocks = self._blocks(part.bfloat16(), corner)
        values = torch.empty(blocks.shape, dtype=getattr(torch, DTYPE), device=part.device)
        step = max(
            _ELEMENTS_AT_ONCE * len(blocks) // max(blocks.numel(), 1), 1
        )  # float32 takes four times the room
        for out, given, by in zip(
            *(t.split(step) for t in (values, blocks, scales[..., None, :, None])), strict=True
        ):
            out.copy_((given / by).clamp_(-_LARGEST, _LARGEST))
        return self._cut(values, corner, part.shape), scales

    def dequantise(self, values: Tensor, scales: Tensor) -> Tensor:
        """In float32."""
        blocks = self._blocks(values.float(), (0, 0)) * scales.float()[..., None, :, None]
        return self._cut(blocks, (0, 0), values.shape)

    def _blocks(self, part: Tensor, corner: Sequence[int]) -> Tensor:
        """[..., blocks down, rows, blocks across, columns], with zeros around the part."""
        from torch.nn.functional import pad

        (rows, cols), (top, left) = self.block, self._inset(corner)
        margins = left, -(left + part.shape[-1]) % cols, top, -(top + part.shape[-2]) % rows
        return (
            (pad(part, margins) if any(margins) else part).unflatten(-1, (-1, cols)).unflatten(-3, (-1, rows))
        )

    def _cut(self, blocks: Tensor, corner: Sequence[int], shape: Sequence[int]) -> Tensor:
        top, left = self._inset(corner)
        return blocks.flatten(-2).flatten(-3, -2)[..., top : top + shape[-2], left : left + shape[-1]]

    def _inset(self, corner: Sequence[int]) -> tuple[int, int]:
        return corner[0] % self.block[0], corner[1] % self.block[1]
