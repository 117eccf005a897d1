"""Bans, biases, penalties and forced tokens, in vLLM's order, for many consecutive tokens of a turn at once."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rollout.sampling import Sampling, bans_tokens, counts_tokens, shifts_logits
from rollout.types import Trajectory, Turn


def is_shaped(sampling: Sampling) -> bool:
    return shifts_logits(sampling) or bans_tokens(sampling)


class Shaper:
    """For one sample, whose prompt and tokens are `ids`. What depends on the whole context is found once."""

    def __init__(self, sample: Trajectory, ids: np.ndarray) -> None:
        self._sample, self._ids, self._prompt = sample, ids, len(sample.prompt_ids)

    def shift(self, logits: Tensor, turn: Turn, first: int) -> None:
        """Apply biases and penalties, in place, to the logits of the tokens from `first` on."""
        sampling, (count, vocab), device = turn.sampling, logits.shape, logits.device
        if not shifts_logits(sampling):
            return
        top, start = logits.amax(-1, keepdim=True), self._prompt + first
        if bias := {token: value for token, value in (sampling.logit_bias or {}).items() if token < vocab}:
            logits[:, torch.tensor(list(bias), device=device)] += logits.new_tensor(list(bias.values()))
        if (penalty := sampling.repetition_penalty) != 1:
            ids, places = torch.from_numpy(self._first_places).to(device)
            seen, own = places < torch.arange(start, start + count, device=device)[:, None], logits[:, ids]
            logits[:, ids] = torch.where(seen, own * torch.where(own > 0, 1 / penalty, penalty), own)
        if counts_tokens(sampling):
            ids, counts = self._counts(self._prompt + turn.start, start, count, device)
            logits[:, ids] -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
        # The tolerance grows with the largest logit, and a bias adds no noise.
        logits += (top - logits.amax(-1, keepdim=True)).nan_to_num(0, 0, 0)

    def ban(self, allowed: Tensor, turn: Turn, first: int) -> None:
        """Take what is banned out of `allowed`, which has the grammar's masks for the tokens from `first` on."""
        sampling, (count, vocab) = turn.sampling, allowed.shape

        def among(ids: Iterable[int]) -> Tensor:
            found = torch.tensor([each for each in ids if each < vocab], dtype=torch.long)
            return allowed.new_zeros(vocab).index_fill_(0, found.to(allowed.device), True)

        if sampling.allowed_token_ids:
            allowed &= among(sampling.allowed_token_ids)
        if len(early := allowed[: max(turn.start + sampling.min_tokens - first, 0)]):
            going_on = early & ~among([*self._sample.eos_token_ids, *sampling.stop_token_ids])
            if sampling.constraint:  # a finished grammar may stop early
                going_on = going_on.where(going_on.any(-1, keepdim=True), early)
            early.copy_(going_on)
        if sampling.thinking_budget is not None and self._sample.thinking_ids:
            spent, closers = self._thinking[:, self._prompt + first :][:, :count]
            if len(rows := np.flatnonzero(spent >= sampling.thinking_budget)):
                places, forced = torch.from_numpy(np.stack([rows, closers[rows]])).to(allowed.device)
                allowed[places] = torch.arange(vocab, device=allowed.device) == forced[:, None]

    @cached_property
    def _first_places(self) -> np.ndarray:
        """Two rows: each distinct id, and where it first stands."""
        return np.stack(np.unique(self._ids, return_index=True))

    def _counts(self, since: int, start: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Some ids, and for each of `count` positions from `start`, how often each stands between `since` and it."""
        before, recent = self._ids[since:start], self._ids[start : start + count - 1]
        tally = np.bincount(before, minlength=recent.max(initial=0) + 1)
        ids = np.union1d(np.flatnonzero(tally), recent)
        steps = torch.zeros(count, len(ids), device=device)
        steps[0] = torch.from_numpy(tally[ids]).to(device)
        steps[1:].scatter_(1, torch.from_numpy(np.searchsorted(ids, recent)).to(device)[:, None], 1)
        return torch.from_numpy(ids).to(device), steps.cumsum_(0)

    @cached_property
    def _thinking(self) -> np.ndarray:
        """Two rows, by the context's length: the tokens of thinking that is still open, or -1; and the next token
        of the closing marker."""
        opening, closing = self._sample.thinking_ids
        lengths = np.arange(len(self._ids) + 1)
        opened, closed = (
            np.maximum.accumulate(np.where(self._ends_with(marker), lengths - len(marker), -1))
            for marker in (opening, closing)
        )
        closers = np.full(len(lengths), closing[0])
        for size in range(1, len(closing)):
            closers[self._ends_with(closing[:size])] = closing[size]
        return np.stack([np.where(opened > closed, lengths - opened - len(opening), -1), closers])

    def _ends_with(self, marker: tuple[int, ...]) -> np.ndarray:
        """For each length of the context."""
        found = np.arange(len(self._ids) + 1) >= len(marker)
        for back, token in enumerate(reversed(marker), 1):
            found[back:] &= self._ids[: max(len(found) - back, 0)] == token
        return found
