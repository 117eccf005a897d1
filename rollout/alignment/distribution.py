"""Could this token, with this logprob, have been sampled from these logits?

The order is the engine's: bans, biases, penalties and forced tokens; then grammar mask, temperature, min-p, top-k,
and top-p over what those left. A logprob is `logsigmoid` of the token's log-odds against its rivals, and noise is
applied to those odds.
"""

from __future__ import annotations

import math
import sys
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from rollout.alignment.tolerance import FLOAT32, Noise
from rollout.sampling import Sampling, bans_tokens, counts_tokens, shifts_logits
from rollout.types import Trajectory, Turn

_FIRST_WIDTH = 512  # most nuclei fit in this many tokens, which spares a full sort
SORT_ELEMENTS = 1 << 20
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

    @property
    def first_width(self) -> int:
        """How many of the best tokens to try first. Top-p after min-p needs the mass of all that min-p keeps."""
        return sys.maxsize if self.min_p and self.top_p < 1 else self.top_k + _FIRST_WIDTH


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
        expected, excess, possible = _truncated(scores, own, reported, slack, rule, rule.first_width)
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


def _truncated(
    scores: Tensor, own: Tensor, reported: Tensor, slack: Tensor, rule: SamplingRule, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Try the best `width` tokens, then the whole vocabulary for rows whose cut lies beyond them."""
    vocab = scores.shape[1]
    width = min(width, vocab)
    step = max(1, SORT_ELEMENTS // width)
    parts = [
        _try_cuts(
            scores[i : i + step], own[i : i + step], reported[i : i + step], slack[i : i + step], rule, width
        )
        for i in range(0, len(scores), step)
    ]
    expected, excess, possible, deep = (torch.cat(column) for column in zip(*parts, strict=True))
    if width < vocab and deep.any():
        expected[deep], excess[deep], possible[deep] = _truncated(
            scores[deep], own[deep], reported[deep], slack[deep], rule, vocab
        )
    return expected, excess, possible


def _try_cuts(
    scores: Tensor, own: Tensor, reported: Tensor, slack: Tensor, rule: SamplingRule, width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The engine kept its best n tokens. Ties and noise leave a range of n, each with its own normaliser."""
    best = scores.topk(width).values.double()
    own, reported, slack = (column.double()[:, None] for column in (own, reported, slack))
    top = best[:, :1]
    weight = (best - top).exp()
    mass = weight.cumsum(-1)
    total = (scores - top.float()).exp().sum(-1, keepdim=True).double()
    fewest, most = kept_range(best, mass, total, slack, rule, scores.shape[1])

    kept = torch.arange(1, width + 1, device=scores.device)
    rank = (best > own).sum(-1, keepdim=True)
    rivals = torch.where(kept[:-1] <= rank, weight[:, :-1], weight[:, 1:])
    odds = own - top - pad(rivals.cumsum(-1), (1, 0)).log()
    feasible = (kept >= fewest) & (kept <= most) & (own >= best - slack)
    candidates = logsigmoid(odds)
    nearest = (candidates - reported).abs().masked_fill(~feasible, math.inf).argmin(-1, keepdim=True)
    excess = _excess(odds, reported, slack).masked_fill(~feasible, math.inf).amin(-1)
    return candidates.gather(1, nearest)[:, 0].float(), excess.float(), feasible.any(-1), most[:, 0] >= width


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
