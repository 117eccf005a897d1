"""What each token says about the engine, besides whether it is within the tolerance.

The tests of windows and of whole runs read these columns. They allow for usual noise at a top-k or top-p cut, where
the tolerance allows for the worst.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from rollout.alignment.distribution import SamplingRule, kept_range, over_best
from rollout.common import seeded_noise

COLUMNS = np.dtype(
    [
        # The reported logprob less the reference's.
        ("residual", np.float32),
        # How far a logprob moves when its logit does by 1: less for a near-certain token, more when it is cold.
        ("leverage", np.float32),
        # How far the logits would have to move for the reported logprob to be right.
        ("misfit", np.float32),
        # How far they would have to move for this token to be the one that was drawn.
        ("margin", np.float32),
        # The same, leaving out the seeded noise: only a cut or greedy decoding rules a token out.
        ("cut_margin", np.float32),
        # The usual noise of the dtype at these logits, and whether the draw was replayed.
        ("usual", np.float32),
        ("replayed", np.float32),
        # The token's logprob less the mean logprob of a draw, and the variance of that.
        ("surprise", np.float32),
        ("variance", np.float32),
        # The token's probability, the likeliest token's, and whether the two are one.
        ("chance", np.float32),
        ("top_chance", np.float32),
        ("is_top", np.float32),
    ]
)
Evidence = NDArray[np.void]
"""A row of `COLUMNS` for each token. All are NaN for a token that was not scored."""

_RIVALS = 256
"""Under vLLM's sampler, a token races only the likeliest this many. That can hide a wrong draw, not invent one."""
_LEAST_DOUBT = 2e-3


class _Cut(NamedTuple):
    """For each row: the least score that is kept, and the log of the kept tokens' total weight."""

    floor: Tensor
    total: Tensor


def blank(*shape: int) -> Evidence:
    return np.full((*shape, COLUMNS.itemsize // 4), np.nan, np.float32).view(COLUMNS)[..., 0]


def joined(runs: Sequence[Evidence], *names: str) -> Evidence:
    """Only these columns of the runs, end to end. All of them would be most of an audit's memory."""
    table = np.empty(sum(map(len, runs)), [(name, np.float32) for name in names])
    for name in names if runs else ():
        np.concatenate([run[name] for run in runs], out=table[name])
    return table


def measure(
    logits: Tensor,
    tokens: Tensor,
    reported: Tensor,
    rule: SamplingRule,
    allowed: Tensor | None,
    seeds: NDArray[np.int64],
    positions: NDArray[np.int64],
) -> Tensor:
    """A row of `COLUMNS` for each token.

    `seeds` and `positions` are those of each row's draw. They are read only if the rule has a sampler.
    """
    scale = rule.temperature or 1.0
    scores = logits.float() / scale
    slack = rule.usual.slack(logits) / scale
    if allowed is not None:
        scores.masked_fill_(~allowed, -math.inf)
    top = scores.amax(-1)
    own = scores.gather(1, tokens[:, None])[:, 0] - top
    scores -= top[:, None]
    weights = scores.exp()
    inner, nominal, outer = _cuts(scores, weights, slack, rule)

    kept = weights * (scores >= nominal.floor[:, None]) if rule.truncates else weights
    mass, weighted = kept.sum(-1), kept * scores.clamp(min=-1e4)
    mean = weighted.sum(-1) / mass
    variance = (weighted * scores.clamp(min=-1e4)).sum(-1) / mass - mean**2

    expected = (own - nominal.total).clamp(max=0)
    doubt = 1 - torch.minimum(expected, reported).exp()
    leverage = (doubt.clamp(min=0) + _LEAST_DOUBT) / scale
    nearest = reported.clamp(own - outer.total, own - inner.total)
    margin = cut_margin = (
        (outer.floor - own).clamp(min=0) if rule.temperature else (-own - slack).clamp(min=0)
    )
    if rule.sampler is not None:
        sure = weights * (scores >= inner.floor[:, None]) if rule.truncates else weights
        possible = weights * (scores >= outer.floor[:, None]) if rule.truncates else weights
        race = _cpu_race if rule.sampler == seeded_noise.CPU else _vllm_race
        margin = torch.maximum(margin, race(sure, possible, own, tokens, seeds, positions).to(margin))

    columns = [reported - expected, leverage, (reported - nearest).abs() / leverage]
    columns += [
        margin * scale,
        cut_margin * scale,
        slack * scale,
        torch.full_like(own, rule.sampler is not None),
    ]
    columns += [
        own - mean,
        variance.clamp(min=0),
        expected.exp(),
        (scores == 0).sum(-1) / mass,
        (own == 0).float(),
    ]
    return torch.stack(columns, 1)


def _cuts(scores: Tensor, weights: Tensor, slack: Tensor, rule: SamplingRule) -> tuple[_Cut, _Cut, _Cut]:
    """The tokens that the engine surely kept, those that the reference keeps, and those that it may have kept."""
    vocab, total = scores.shape[1], weights.sum(-1)
    if not rule.truncates:
        return (_Cut(torch.full_like(total, -math.inf), total.log()),) * 3
    columns = over_best(
        scores, slack, rule, lambda best, rows: _cut_among(best, total[rows], slack[rows], rule, vocab)
    )
    return _Cut(*columns[:2]), _Cut(*columns[2:4]), _Cut(*columns[4:])


def _cut_among(best: Tensor, total: Tensor, slack: Tensor, rule: SamplingRule, vocab: int) -> list[Tensor]:
    """The fields of the three cuts among each row's `best` scores, and the most tokens that it may have kept."""
    mass, total, slack = best.exp().cumsum(-1), total.double()[:, None], slack.double()[:, None]
    fewest, most = kept_range(best, mass, total, slack, rule, vocab)
    exact, _ = kept_range(best, mass, total, 0 * slack, rule, vocab)
    first_dropped = pad(best, (0, 1), value=-math.inf).gather(1, fewest)
    floors = first_dropped + slack, best.gather(1, exact - 1), best.gather(1, most - 1) - slack
    totals = (mass.gather(1, count - 1).log() for count in (fewest, exact, most))
    fields = [column[:, 0].float() for cut in zip(floors, totals, strict=True) for column in cut]
    return [*fields, most[:, 0]]


def _vllm_race(
    sure: Tensor,
    _possible: Tensor,
    own: Tensor,
    tokens: Tensor,
    seeds: NDArray[np.int64],
    positions: NDArray[np.int64],
) -> Tensor:
    """By how much, in nats, the token lost to the best of the rivals that were surely kept."""
    weights, rivals = (each.cpu() for each in sure.topk(min(_RIVALS, sure.shape[1])))
    runners = torch.cat([tokens.cpu()[:, None], rivals], 1).numpy()
    times = torch.from_numpy(seeded_noise.vllm_race_times(seeds, positions, runners))
    return (weights / times[:, 1:]).amax(1).log() - (own.cpu() - times[:, 0].log())


def _cpu_race(
    sure: Tensor,
    possible: Tensor,
    own: Tensor,
    tokens: Tensor,
    seeds: NDArray[np.int64],
    positions: NDArray[np.int64],
) -> Tensor:
    """The same for two races: of the token's run against the other runs, and of the token within its run."""
    among, within = (
        torch.from_numpy(times).to(sure.device)
        for times in seeded_noise.cpu_race_times(seeds, positions, sure.shape[1])
    )
    rows, shape = torch.arange(len(sure), device=sure.device), (among.shape[1], within.shape[1])
    sure, possible = (
        pad(each, (0, math.prod(shape) - each.shape[1])).unflatten(1, shape) for each in (sure, possible)
    )
    run, place = tokens // shape[1], tokens % shape[1]
    own_run = torch.maximum(possible[rows, run].sum(-1).log(), own) - among[rows, run].log()
    first = (sure.sum(-1) / among).amax(1).log() - own_run
    second = (sure[rows, run] / within).amax(1).log() - (own - within[rows, place].log())
    return torch.maximum(first, second)
