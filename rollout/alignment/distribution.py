"""Could this token, with this logprob, have been sampled from these logits?

The order is the engine's: bans, biases, penalties and forced tokens; then grammar mask, temperature, min-p, top-k,
and top-p over what those left. A logprob is `logsigmoid` of the token's log-odds against its rivals, and noise is
applied to those odds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from rollout.alignment.tolerance import FLOAT32, Noise
from rollout.sampling import Sampling

_FIRST_WIDTH = 512  # most nuclei fit in this many tokens, which spares a full sort
_WIDENING = 8
_SORT_ELEMENTS = 1 << 23
_MASS_SLACK = 1e-4  # the engine sums probabilities in fp32, and its GPU kernel searches for the cut


class SamplingRule(NamedTuple):
    """What turns logits into a distribution."""

    temperature: float
    top_k: int
    top_p: float
    noise: Noise
    usual: Noise = FLOAT32
    sampler: str | None = None
    """Set if the draws can be replayed."""
    min_p: float = 0.0

    @classmethod
    def of(
        cls, sampling: Sampling, noise: Noise, usual: Noise = FLOAT32, sampler: str | None = None
    ) -> SamplingRule:
        if sampling.temperature == 0:
            return cls(0.0, 0, 1.0, noise, usual)
        top_k = max(sampling.top_k, 0)
        return cls(sampling.temperature, top_k, sampling.top_p, noise, usual, sampler, sampling.min_p)

    @property
    def truncates(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0


def judge(
    logits: Tensor, tokens: Tensor, reported: Tensor, rule: SamplingRule, allowed: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's expected logprob (-inf for a token that could not be drawn), and whether it is bad."""
    scale = rule.temperature or 1.0
    logits = logits.float()
    slack = rule.noise.slack(logits) / scale
    scores = logits / scale
    if allowed is not None:
        scores.masked_fill_(~allowed, -math.inf)
    own = scores.gather(1, tokens[:, None])[:, 0]
    vocab = scores.shape[1]
    if 0 < rule.top_k < vocab or rule.top_p < 1 or rule.min_p:
        expected, excess, possible = _truncated(scores, own, reported, slack, rule)
    else:
        rivals = scores.scatter_(1, tokens[:, None], -math.inf)
        odds = own - rivals.logsumexp(-1)
        expected, excess = logsigmoid(odds), _excess(odds, reported, slack)
        possible = own >= rivals.amax(-1) - slack if rule.temperature == 0 else own > -math.inf
    possible &= own > -math.inf
    return expected.masked_fill(~possible, -math.inf), ~(possible & (excess <= rule.noise.floor))


def kept_range(
    best: Tensor, mass: Tensor, total: Tensor, slack: Tensor, rule: SamplingRule, vocab: int
) -> tuple[Tensor, Tensor]:
    """The fewest and the most tokens that each row may have kept, if its scores were off by up to `slack`.

    `best` has a row's best scores in order, `mass` their running weight, and `total` the weight of all its scores.
    """
    fewest = most = (best > -math.inf).sum(-1, keepdim=True).clamp(min=1)
    least_total = most_total = total
    if 0 < rule.top_k < vocab:
        fewest = most.clamp(max=rule.top_k)
        most = torch.minimum(most, (best >= best[:, rule.top_k - 1, None] - slack).sum(-1, keepdim=True))
        most = torch.maximum(most, fewest)
        least_total, most_total = mass.gather(1, fewest - 1), mass.gather(1, most - 1)
    if rule.min_p:
        floor = best[:, :1] + math.log(rule.min_p)
        fewest = torch.minimum(fewest, (best >= floor + slack).sum(-1, keepdim=True).clamp(min=1))
        most = torch.minimum(most, (best >= floor - slack).sum(-1, keepdim=True).clamp(min=1))
        least_total, most_total = mass.gather(1, fewest - 1), mass.gather(1, most - 1)
    if rule.top_p < 1:
        cut = math.log(rule.top_p / (1 - rule.top_p))
        low = ((cut - slack).sigmoid() - _MASS_SLACK) * least_total
        high = ((cut + slack).sigmoid() + _MASS_SLACK) * most_total
        fewest = torch.minimum(fewest, 1 + (mass < low).sum(-1, keepdim=True))
        most = torch.minimum(most, 1 + (mass < high).sum(-1, keepdim=True))
    return fewest, most


def _excess(odds: Tensor, reported: Tensor, slack: Tensor) -> Tensor:
    """How far `reported` lies outside the logprobs that odds within `slack` would give."""
    return torch.maximum(logsigmoid(odds - slack) - reported, reported - logsigmoid(odds + slack))


def over_best(
    scores: Tensor, slack: Tensor, rule: SamplingRule, find: Callable[[Tensor, Tensor], Sequence[Tensor]]
) -> list[Tensor]:
    """Runs `find` on each row's best scores in order, and again on more of them for rows whose cut may lie beyond.

    `find` also takes the numbers of those rows. It returns columns, of which the last is the most tokens that a row
    may have kept. The others are returned.
    """
    vocab, found = scores.shape[1], list[Tensor]()
    rows, width = torch.arange(len(scores), device=scores.device), min(rule.top_k + _FIRST_WIDTH, vocab)
    while True:
        deep = []
        for some in rows.split(max(1, _SORT_ELEMENTS // width)):
            best = _best(scores if len(some) == len(scores) else scores[some], width).double()
            *columns, most = find(best, some)
            found = found or [column.new_empty(len(scores)) for column in columns]
            for whole, column in zip(found, columns, strict=True):
                whole[some] = column
            deep.append(most >= width)
            if rule.min_p and rule.top_p < 1:  # top-p needs the mass of all that min-p keeps
                deep[-1] |= best[:, -1] >= best[:, 0] + math.log(rule.min_p) - slack[some]
        if width == vocab or not len(rows := rows[torch.cat(deep)]):
            return found
        width = min(width * _WIDENING, vocab)


def _best(scores: Tensor, width: int) -> Tensor:
    """On a CPU, NumPy is many times faster, since it moves no indices."""
    if not scores.is_cpu:
        return scores.topk(width).values
    best = np.partition(scores.numpy(), -width)[:, -width:]
    return torch.from_numpy(np.sort(best)).flip(1)


def _truncated(
    scores: Tensor, own: Tensor, reported: Tensor, slack: Tensor, rule: SamplingRule
) -> list[Tensor]:
    total = (scores - scores.amax(-1, keepdim=True)).exp_().sum(-1)
    table = torch.stack([own, reported, slack, total]).double()[..., None]
    return over_best(
        scores, slack, rule, lambda best, rows: _try_cuts(best, table[:, rows], rule, scores.shape[1])
    )


def _try_cuts(best: Tensor, table: Tensor, rule: SamplingRule, vocab: int) -> Sequence[Tensor]:
    """The engine kept its best n tokens. Ties and noise leave a range of n, each with its own normaliser."""
    own, reported, slack, total = table
    top = best[:, :1]
    weight = (best - top).exp()
    mass = weight.cumsum(-1)
    fewest, most = kept_range(best, mass, total, slack, rule, vocab)

    kept = torch.arange(1, best.shape[1] + 1, device=best.device)
    rank = (best > own).sum(-1, keepdim=True)
    rivals = torch.where(kept[:-1] <= rank, weight[:, :-1], weight[:, 1:])
    odds = own - top - pad(rivals.cumsum(-1), (1, 0)).log()
    feasible = (kept >= fewest) & (kept <= most) & (own >= best - slack)
    candidates = logsigmoid(odds)
    nearest = (candidates - reported).abs().masked_fill(~feasible, math.inf).argmin(-1, keepdim=True)
    excess = _excess(odds, reported, slack).masked_fill(~feasible, math.inf).amin(-1)
    return candidates.gather(1, nearest)[:, 0].float(), excess.float(), feasible.any(-1), most[:, 0]
