"""Sampling whose randomness is a pure function of a request's seed and the token's position."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from rollout.common.seeded_noise import cpu_race_times


def draw(probs: np.ndarray, seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """One token for each row, by two Gumbel races: among runs of tokens, then inside the winning run.

    That is exact, with noise for only twice the square root of the vocabulary. An inverse CDF would
    need less, but there the rounding that differs between batch shapes changes the token far too often.
    """
    rows, vocab = probs.shape
    among, within = cpu_race_times(seeds, positions, vocab)
    width = within.shape[1]
    masses = np.add.reduceat(probs, np.arange(0, vocab, width), axis=1)
    first = (masses / among).argmax(axis=1) * width
    members = first[:, None] + np.arange(width)
    inside = probs[np.arange(rows)[:, None], np.minimum(members, vocab - 1)] * (members < vocab)
    return first + (inside / within).argmax(axis=1)


def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_drafting_and_precision: bool,
) -> Tensor:
    """One token for each row: the likeliest at temperature 0, else a draw."""
    index = slots.numpy()
    heat, logits = temperature.numpy()[index], logits.float()
    greedy = heat == 0
    if greedy.all():
        return torch.from_numpy(logits.numpy().argmax(axis=1))
    if apply_temperature:
        logits = logits / torch.from_numpy(np.where(greedy, 1, heat))[:, None]
    tokens = draw(logits.softmax(-1).numpy(), seeds.numpy()[index], positions.numpy())
    tokens[greedy] = logits.numpy()[greedy].argmax(axis=1)
    return torch.from_numpy(tokens)


def top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, **_hints: bool) -> Tensor:
    """Keep each row's `k` best tokens and their ties, then the fewest of those that hold mass `p`."""
    scores = logits.float().numpy()
    rows, vocab = np.arange(len(scores)), scores.shape[1]
    ranked = np.sort(scores, axis=1)[:, ::-1]  # many times quicker than torch's sort, and NaN comes first
    if not (sound := np.isfinite(ranked[:, 0])).all():
        # Such a row has no distribution. Left as it is, it gives a NaN logprob, and its request fails alone.
        if (index := torch.from_numpy(np.flatnonzero(sound))).numel():
            logits[index] = top_k_top_p(logits[index], *(None if x is None else x[index] for x in (k, p)))
        return logits
    floor = ranked[rows, vocab - 1 if k is None else k.numpy() - 1]
    kept = np.count_nonzero(scores >= floor[:, None], axis=1)
    if p is not None:
        best = ranked[:, : kept.max()]
        weights = np.exp(best - best[:, :1]) * (best >= floor[:, None])
        mass = torch.from_numpy(weights).cumsum(1, dtype=torch.float64)
        needed = torch.searchsorted(mass, p[:, None] * mass[:, -1:])[:, 0].numpy() + 1
        kept = np.where(p.numpy() < 1, np.minimum(needed, kept), kept)
        floor = ranked[rows, kept - 1]
    dropped = scores < floor[:, None]
    for row in np.flatnonzero((kept < vocab) & (ranked[rows, kept % vocab] == floor)):
        surplus = vocab - np.count_nonzero(dropped[row]) - kept[row]  # top-p ended among equal scores
        dropped[row, np.flatnonzero(scores[row] == floor[row])[-surplus:]] = True
    return logits.masked_fill_(torch.from_numpy(dropped), -math.inf)


def token_logprobs(logits: Tensor, tokens: Tensor) -> Tensor:
    """The log-probabilities of `tokens`, `[rows, n]`."""
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens.long())


def token_ranks(logits: Tensor, tokens: Tensor) -> Tensor:
    """How many tokens score at least as well as each row's token."""
    scores = logits.float().numpy()
    ahead = scores >= scores[np.arange(len(scores)), tokens.numpy(), None]
    return torch.from_numpy(ahead.view(np.uint8).sum(axis=1, dtype=np.uint32).astype(np.int64))


def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    num_stops: Tensor,
    has_grammar: Tensor,
    stops: Tensor,
    _any_grammar: bool,
) -> None:
    """vLLM's `allowed_token_ids`, `logit_bias` and `min_tokens`."""
    for row, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=True):
        if num_allowed[slot]:
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed[slot, : num_allowed[slot]]] = False
            row[banned] = -math.inf
        row[biased[slot, : num_biased[slot]]] += biases[slot, : num_biased[slot]]
        if position + 1 < min_lengths[slot]:
            going_on = row.index_fill(0, stops[slot, : num_stops[slot]].long(), -math.inf)
            if not has_grammar[slot] or going_on.max() > -math.inf:  # a finished grammar may stop early
                row.copy_(going_on)
