"""A transformers model's rotary frequencies. They are buffers that no checkpoint stores, and that a cast rounds."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rollout.models.configs import rope_sections


class Frequencies(NamedTuple):
    """One buffer of rotary frequencies, and the values that its module's config gives."""

    path: str
    module: nn.Module
    buffer: str
    exact: Tensor

    @property
    def held(self) -> Tensor:
        return self.module.get_buffer(self.buffer)

    def is_near(self) -> bool:
        """Whether it is within bfloat16's and float16's rounding of the exact values."""
        held = self.held.cpu().float()
        return held.shape == self.exact.shape and torch.allclose(held, self.exact, rtol=2**-7, atol=1e-7)

    def is_rounded(self) -> bool:
        """Also if it was cast back to float32 since."""
        held = self.held.cpu().float()
        halves = torch.bfloat16, torch.float16
        return self.is_near() and any(_fits(held, dtype) and not _fits(self.exact, dtype) for dtype in halves)

    def is_foreign(self) -> bool:
        """Whether it came from another config. Some types of rope change their frequencies as they run."""
        kinds = {rope.get("rope_type") for rope in rope_sections(self.module.config).values()}
        return kinds.isdisjoint({"dynamic", "longrope"}) and not self.is_near()

    def restore(self) -> None:
        self.module._buffers[self.buffer] = self.exact.to(self.held.device)


def rotary_frequencies(model: nn.Module) -> list[Frequencies]:
    found = []
    for path, module in model.named_modules():
        buffers = [name for name in module._buffers if name.endswith("inv_freq")]
        if buffers and (fresh := _built_again(module)) is not None:
            found += [
                Frequencies(f"{path}.{name}", module, name, fresh.get_buffer(name).float())
                for name in buffers
                if name in fresh._buffers and not module.get_buffer(name).is_meta
            ]
    return found


@contextlib.contextmanager
def exact_frequencies(model: nn.Module) -> Iterator[None]:
    """For a while, the model has the frequencies that it had before it was cast."""
    rounded = [(each, each.held) for each in rotary_frequencies(model) if each.is_rounded()]
    try:
        for each, _ in rounded:
            each.restore()
        yield
    finally:
        for each, held in rounded:
            each.module._buffers[each.buffer] = held


def _built_again(module: Any) -> nn.Module | None:
    """None unless it is one of transformers' own, which are made from a config alone."""
    kind: Any = type(module)
    if not kind.__module__.startswith("transformers.") or "config" not in vars(module):
        return None
    with contextlib.suppress(TypeError), torch.device("cpu"):
        return kind(module.config)
    return None


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    return values.equal(values.to(dtype).float())
