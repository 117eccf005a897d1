"""LoRA's kernels for the CPU. vLLM's own make a copy of an adapter's factors for every token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class TorchPunica(PunicaWrapperCPU):
    """Runs every token through all the slots in use, as two products, and keeps the part of the token's own."""

    def update_metadata(self, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(*args, **kwargs)
        slots = self.token_lora_indices
        self._used = int(slots.max()) + 1 if len(slots) else 0
        self._foreign = (slots[:, None] != torch.arange(self._used))[..., None]

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        if not (used := self._used):
            return
        rows, foreign = x.float()[: len(self._foreign)], self._foreign[: len(x)]
        for down, up, part in zip(
            lora_a_stacked, lora_b_stacked, y.split(list(output_slices), 1), strict=True
        ):
            narrow = torch.mm(rows, down[:used].flatten(0, 2).float().T).view(len(rows), used, -1)
            wide = up[:used, 0].transpose(0, 1).flatten(1).float()
            part[: len(rows)].add_(torch.mm(narrow.masked_fill_(foreign, 0).flatten(1), wide.T), alpha=scale)
