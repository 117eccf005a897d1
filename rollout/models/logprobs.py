"""Logprobs from a model's last hidden states, a block of logits at a time, so that no pass holds them all."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.common.token_set import TokenSet

BLOCK_ROWS, BLOCK_COLUMNS = 4096, 4096
"""Blocks cut the vocabulary too. A few whole rows at a time would wait on reading the head, and on its gradient."""


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: a scale, and then perhaps `cap * tanh(logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        scaled = logits * self.scale
        return scaled if self.cap is None else self.cap * torch.tanh(scaled / self.cap)


class KeptSets:
    """For each row, the tokens that a sampler kept, or None for all. It stays as small as those sets are."""

    def __init__(self, sets: Sequence[TokenSet | None], vocab: int, device: torch.device) -> None:
        data = [b"" if each is None else each.data for each in sets]
        rows = np.repeat(np.arange(len(data)), [len(each) // 8 for each in data])
        places, words = np.frombuffer(b"".join(data), "<i4").reshape(-1, 2).T
        # Sorted by block of columns and then by row, a block's words are one slice.
        order = np.argsort(blocks := places // (BLOCK_COLUMNS // 32), kind="stable")
        self._keys, self._count = blocks[order].astype(np.int64) * len(sets) + rows[order], len(sets)
        self._words = torch.from_numpy(np.stack([rows, places, words]).astype(np.int32)[:, order]).to(device)
        self._unset = torch.tensor([-(each is None) for each in sets], dtype=torch.int32, device=device)
        self._vocab = vocab

    def dropped(self, rows: range, first: int) -> Tensor:
        """Which tokens of the block of columns from `first` on these rows did not keep."""
        base = first // BLOCK_COLUMNS * self._count
        start, end = np.searchsorted(self._keys, [base + rows.start, base + rows.stop])
        own, places, values = self._words[:, start:end]
        words = self._unset[rows.start : rows.stop, None].repeat(1, BLOCK_COLUMNS // 32)
        words[own - rows.start, places - first // 32] = values
        bits = words.view(torch.uint8)[..., None] >> torch.arange(8, dtype=torch.uint8, device=words.device)
        return (bits & 1 == 0).flatten(1)[:, : self._vocab - first]

    def all_dropped(self, rows: range) -> Tensor:
        """The same for the whole vocabulary."""
        return torch.cat([self.dropped(rows, first) for first in range(0, self._vocab, BLOCK_COLUMNS)], 1)


@dataclass(frozen=True)
class Targets:
    """The tokens to score, with the temperature of each."""

    ids: Tensor
    temperatures: Tensor
    kept: Sequence[TokenSet | None] | None = None

    def kept_sets(self, vocab: int, device: torch.device) -> KeptSets | None:
        return None if self.kept is None else KeptSets(self.kept, vocab, device)


def logits_logprobs(logits: Tensor, targets: Targets, kept: KeptSets | None, rows: range) -> Tensor:
    """Of some `rows` of the targets, from their whole logits."""
    part = slice(rows.start, rows.stop)
    scores = logits.float() / targets.temperatures[part, None].to(logits.device)
    if kept is not None:
        scores = scores.masked_fill(kept.all_dropped(rows), -math.inf)
    return -torch.nn.functional.cross_entropy(scores, targets.ids[part].to(logits.device), reduction="none")


def linear_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, transform: LogitTransform
) -> Tensor:
    """Differentiable float32 logprobs under a linear head. `hidden` has a row for each target."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    blocks = _Blocks(targets, transform, len(weight), hidden.device)
    return _LinearLogprobs.apply(hidden.to(dtype), weight, bias, blocks)


class _Blocks:
    """Computes blocks of scores, which are the logits after the transform, the temperature and the kept sets."""

    def __init__(self, targets: Targets, transform: LogitTransform, vocab: int, device: torch.device) -> None:
        self._ids, self._cooling = (
            targets.ids.to(device)[:, None],
            1 / targets.temperatures.to(device)[:, None],
        )
        self._transform, self._kept = transform, targets.kept_sets(vocab, device)
        count = len(self._ids)
        self.rows = [slice(first, min(first + BLOCK_ROWS, count)) for first in range(0, count, BLOCK_ROWS)]
        self._vocab = vocab

    def heads(self, weight: Tensor, bias: Tensor | None, like: Tensor) -> Iterator[tuple[slice, list[Any]]]:
        """Each block of columns, with its part of the head and a buffer for its scores."""
        buffer = like.new_empty(
            min(len(like), BLOCK_ROWS) * min(self._vocab, BLOCK_COLUMNS), dtype=torch.float32
        )
        for first in range(0, self._vocab, BLOCK_COLUMNS):
            columns = slice(first, first + BLOCK_COLUMNS)
            offset = None if bias is None else bias[columns].to(like.dtype)
            yield columns, [weight[columns].to(like.dtype), offset, buffer]

    def scores(
        self, hidden: Tensor, rows: slice, columns: slice, head: list[Any], *, with_slope: bool = False
    ) -> tuple[Tensor, Tensor]:
        """With `with_slope`, the second is their derivative by the head's output."""
        (weight, bias, buffer), own = head, hidden[rows]
        scores = buffer[: len(own) * len(weight)].view(len(own), -1)
        scale, cap = self._transform.scale, self._transform.cap
        slope = self._cooling[rows] * scale
        if own.dtype == scores.dtype and bias is None:
            logits = torch.mm(own, weight.T, out=scores)
        else:
            logits = torch.nn.functional.linear(own, weight, bias)
        if cap is None:
            torch.mul(logits, slope, out=scores)
        else:
            torch.mul(logits, slope.new_full((1, 1), scale / cap), out=scores).tanh_()
            if with_slope:
                slope = scores.square().neg_().add_(1).mul_(slope)
            scores.mul_(self._cooling[rows] * cap)
        if self._kept is not None:
            scores.masked_fill_(self._kept.dropped(range(rows.start, rows.stop), columns.start), -math.inf)
        return scores, slope

    def targets_in(self, rows: slice, columns: slice, width: int) -> tuple[Tensor, Tensor]:
        """Each target's column in a block, and whether it is really there."""
        places = self._ids[rows] - columns.start
        return (within := places.clamp(0, width - 1)), within == places


class _LinearLogprobs(torch.autograd.Function):
    """It keeps only each row's log-sum-exp, and computes the logits again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, blocks: _Blocks) -> Tensor:
        total = hidden.new_full((len(hidden), 1), -math.inf, dtype=torch.float32)
        chosen = torch.full_like(total, math.nan)  # which an id outside the vocabulary keeps
        with torch.autocast(hidden.device.type, enabled=False):
            for columns, head in blocks.heads(weight, bias, hidden):
                for rows in blocks.rows:
                    scores, _ = blocks.scores(hidden, rows, columns, head)
                    places, is_here = blocks.targets_in(rows, columns, scores.shape[1])
                    chosen[rows] = scores.gather(1, places).where(is_here, chosen[rows])
                    top = scores.amax(1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
                    total[rows] = total[rows].logaddexp(
                        scores.sub_(top).exp_().sum(1, keepdim=True).log_() + top
                    )
        ctx.save_for_backward(hidden, weight, bias, total)
        ctx.blocks = blocks
        return (chosen - total)[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, bias, total), blocks = ctx.saved_tensors, ctx.blocks
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32) if ctx.needs_input_grad[0] else None
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for columns, head in blocks.heads(weight, bias, hidden):
                summed = None if of_weight is None else torch.zeros_like(head[0], dtype=torch.float32)
                for rows in blocks.rows:
                    scores, slope = blocks.scores(hidden, rows, columns, head, with_slope=True)
                    places, is_here = blocks.targets_in(rows, columns, scores.shape[1])
                    excess = scores.sub_(total[rows]).exp_().scatter_add_(1, places, -is_here.float())
                    of_logits = excess.mul_(slope.mul_(-grad[rows, None])).to(hidden.dtype)
                    if of_hidden is not None:
                        of_hidden[rows] += of_logits @ head[0]
                    if summed is not None:
                        summed += of_logits.T @ hidden[rows]
                    if of_bias is not None:
                        of_bias[columns] += excess.sum(0)
                if of_weight is not None and summed is not None:
                    of_weight[columns] = summed
        return of_hidden, of_weight, of_bias, None
