"""Replays what a `Sampling` does to the logits before its temperature: bans, biases, penalties and forced tokens."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rollout.sampling import Sampling, bans_tokens, counts_tokens, shifts_logits
from rollout.types import Trajectory, Turn


def is_shaped(sampling: Sampling) -> bool:
    return shifts_logits(sampling) or bans_tokens(sampling)


def shape(logits: Tensor, allowed: Tensor, sample: Trajectory, turn: Turn, index: int) -> None:
    """Change, in place, the logits of token `index` and the mask of what its grammar allows. The order is vLLM's."""
    sampling, vocab, top = turn.sampling, len(logits), logits.max()

    def tensor(ids: object) -> Tensor:
        found = torch.tensor(ids, dtype=torch.long, device=logits.device)
        return found[found < vocab]

    context, count = [*sample.prompt_ids, *sample.token_ids[:index]], index - turn.start
    if sampling.allowed_token_ids:
        allowed &= torch.zeros_like(allowed).index_fill_(0, tensor(sampling.allowed_token_ids), True)
    if bias := {token: value for token, value in (sampling.logit_bias or {}).items() if token < vocab}:
        logits[tensor(list(bias))] += logits.new_tensor(list(bias.values()))
    if count < sampling.min_tokens:
        going_on = allowed.index_fill(0, tensor([*sample.eos_token_ids, *sampling.stop_token_ids]), False)
        if going_on.any() or not sampling.constraint:  # a finished grammar may stop early
            allowed &= going_on
    if (penalty := sampling.repetition_penalty) != 1:
        seen = tensor(context).unique()
        logits[seen] *= torch.where(logits[seen] > 0, 1 / penalty, penalty)
    if counts_tokens(sampling):
        counts = tensor(sample.token_ids[turn.start : index]).bincount(minlength=vocab)
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if (forced := _forced(context, sampling.thinking_budget, sample.thinking_ids)) is not None:
        allowed.copy_(torch.arange(vocab, device=allowed.device) == forced)
    # The tolerance grows with the largest logit, and a bias adds no noise.
    if math.isfinite(shift := float(top - logits.max())):
        logits += shift


def _forced(context: list[int], budget: int | None, markers: tuple[tuple[int, ...], ...]) -> int | None:
    """The next token of the closing marker, if the context ends in thinking that has used up its budget."""
    if budget is None or not markers:
        return None
    opening, closing = map(list, markers)
    opened, closed = _last(context, opening), _last(context, closing)
    if opened <= closed or len(context) - opened - len(opening) < budget:
        return None
    return closing[max((n for n in range(1, len(closing)) if context[-n:] == closing[:n]), default=0)]


def _last(ids: list[int], marker: list[int]) -> int:
    starts = range(len(ids) - len(marker), -1, -1)
    return next((at for at in starts if ids[at] == marker[0] and ids[at : at + len(marker)] == marker), -1)
