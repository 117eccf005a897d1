"""Tests of a whole run, for faults that touch every token too slightly to show in any one trajectory.

Each test first allows for as much of its effect as rounding could cause, so that a long sound run does not fail.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from rollout.alignment.evidence import Evidence, joined
from rollout.alignment.noise import Floats, logit_gaps
from rollout.sampling import Sampling

_MOST_GROUPS = 8
_TEMPERATURE_ROOM = 0.02
_CALIBRATION_ROOM = 0.01
_MISS_ROOM = 0.002
_MISS_SCALES = 10
"""A draw counts as wrong if it lost its race by more than this many typical errors."""


@dataclass(frozen=True)
class RunTest:
    """The result of one test of many trajectories together.

    Example:
        failures = [test.detail for test in report.tests if test.flagged]
    """

    name: str
    """`noise`, `temperature`, `cut`, `replayed draws`, `likeliest token` or `surprisal`."""
    group: str
    """`all`, or the sampling settings of the tokens."""
    tokens: int
    p_value: float
    flagged: bool
    detail: str

    def __str__(self) -> str:
        return f"{self.name} ({self.group}; {self.tokens:,} tokens): {self.detail} (p = {self.p_value:.1g})"


class Stretch(NamedTuple):
    """Scored tokens with one sampling."""

    sampling: Sampling
    evidence: Evidence
    drawn: bool
    """Whether to test its draws."""
    independent: bool
    """Whether no earlier stretch was drawn with the same seed."""


_Result = tuple[str, int, float, str]


def judge_run(stretches: Sequence[Stretch], false_alarms: float) -> list[RunTest]:
    """Test all the tokens together, and then those of each of the commonest settings."""
    by_settings: defaultdict[str, list[Stretch]] = defaultdict(list)
    for stretch in stretches:
        by_settings[_settings(stretch.sampling)].append(stretch)
    groups = {"all": list(stretches)} if stretches else {}
    if len(by_settings) > 1:
        groups |= sorted(by_settings.items(), key=lambda item: -len(item[1]))[:_MOST_GROUPS]
    results = [(group, result) for group, members in groups.items() for result in _test_group(members)]
    return [
        RunTest(name, group, tokens, p_value, p_value < false_alarms / len(results), detail)
        for group, (name, tokens, p_value, detail) in results
    ]


def replay_fits(runs: Sequence[Evidence]) -> bool:
    """False if the seeds do not give even the first unlikely token of most runs. Then they say nothing of faults."""
    firsts = [run[(run["replayed"] == 1) & (run["chance"] < 0.5)][:1] for run in runs]
    missed = [bool(first["margin"][0] > first["usual"][0]) for first in firsts if len(first)]
    return len(missed) < 4 or sum(missed) <= len(missed) / 2


def _settings(sampling: Sampling) -> str:
    if not sampling.temperature:
        return "greedy"
    cuts = {"top_k": sampling.top_k > 0, "top_p": sampling.top_p < 1, "min_p": sampling.min_p > 0}
    return ", ".join(
        f"{name} {getattr(sampling, name):g}" for name in ["temperature", *filter(cuts.get, cuts)]
    )


def _test_group(stretches: list[Stretch]) -> Iterator[_Result]:
    runs = [stretch.evidence for stretch in stretches]
    if not len(gaps := logit_gaps(runs)):
        return
    scale, usual = float(np.median(gaps)), joined(runs, "usual")["usual"]
    yield _noise(gaps, float(np.median(usual)))
    far, count = np.maximum(_MISS_SCALES * scale, usual.min() / 2), len(usual)
    del gaps, usual
    yield _temperature(runs, scale)

    # Noise that is large enough to change a draw shows in the logprobs too, and there at least ten times as often.
    allowed = _MISS_ROOM + sum(int((run["misfit"] > far / 2).sum()) for run in runs) / count / 10
    drawn = [stretch for stretch in stretches if stretch.drawn]
    if cut := [
        s.evidence for s in drawn if _settings(s.sampling) != f"temperature {s.sampling.temperature:g}"
    ]:
        outside, count = sum(int((run["cut_margin"] > 0).sum()) for run in cut), sum(map(len, cut))
        detail = f"{outside:,} lie outside what top-k, top-p, min-p or greedy decoding keeps"
        yield "cut", count, _too_many(outside, allowed * count), detail
    lost = [run["margin"][(run["replayed"] == 1) & (run["misfit"] < far / 2)] > far for _, run, *_ in drawn]
    if count := sum(map(len, lost)):
        missed = sum(int(each.sum()) for each in lost)
        detail = f"{missed:,} have the right logprob, and are not the token that their seed draws"
        yield "replayed draws", count, _too_many(missed, allowed * count), detail
    free = [s.evidence for s in drawn if s.independent and s.sampling.temperature]
    if free := [run for run in free if not run["replayed"].all()]:
        table = joined(free, "replayed", "top_chance", "is_top", "surprise", "variance")
        yield from _calibration(table[table["replayed"] == 0] if table["replayed"].any() else table)


def _noise(gaps: Floats, usual: float) -> _Result:
    """A sign test of the median error against the usual noise of the dtype."""
    excess = float((gaps > usual).sum()) - len(gaps) / 2
    detail = f"the median error is {np.median(gaps):.2g} nats, where the dtype explains up to {usual:.2g}"
    return "noise", len(gaps), math.exp(-2 * max(excess, 0) ** 2 / len(gaps)), detail


def _temperature(runs: Sequence[Evidence], scale: float) -> _Result:
    """If the engine's logits are `1 + b` times the right ones, each residual is `b` times the token's surprise."""
    signs, limit = np.array([[1], [-1]]), 5 * scale + 1e-12
    totals, squares, slopes = np.zeros(2), np.zeros(2), []
    for run in runs:
        x, y = (run[name].astype(np.float64) / run["leverage"] for name in ("surprise", "residual"))
        terms = signs * x.clip(-4, 4) * (y - signs * _TEMPERATURE_ROOM * x).clip(-limit, limit)
        totals, squares = totals + terms.sum(1), squares + (terms**2).sum(1)
        slopes.append((y[telling := np.abs(x) > 0.5] / x[telling]).astype(np.float32))
    sums = zip(totals, squares, strict=True)
    p_value = min([1.0, *(2 * math.exp(-(total**2) / (2 * square)) for total, square in sums if total > 0)])
    factor = 1 + float(np.median(np.concatenate(slopes))) if any(map(len, slopes)) else 1.0
    detail = (
        f"the logprobs fit logits that are {factor:.3f} times those at the temperature that was asked for"
    )
    return "temperature", sum(map(len, runs)), p_value, detail


def _calibration(evidence: Evidence) -> Iterator[_Result]:
    """Score tests against a sampler that sometimes takes the likeliest token, and one at another temperature."""
    top, count = evidence["top_chance"].astype(np.float64), len(evidence)
    weights = 1 / np.maximum(top, 0.1)
    total, variance = (weights * (evidence["is_top"] - top)).sum(), (weights**2 * top * (1 - top)).sum()
    detail = f"the likeliest token was drawn {int(evidence['is_top'].sum()):,} times, and {top.sum():,.0f} were due"
    yield "likeliest token", count, _too_far(total, variance, 10), detail
    total, variance = evidence["surprise"].sum(dtype=np.float64), evidence["variance"].sum(dtype=np.float64)
    detail = f"the tokens' mean logprob is {total / count:+.3f} from that of fair draws"
    yield "surprisal", count, _too_far(total, variance, 8), detail


def _too_many(count: int, expected: float) -> float:
    """The chance of a Poisson count this high."""
    return (
        float(torch.special.gammainc(*torch.tensor([count, expected], dtype=torch.float64))) if count else 1.0
    )


def _too_far(total: float, variance: float, largest: float) -> float:
    """Bernstein's bound, for a sum of terms of mean 0 that are seldom beyond `largest`."""
    if (excess := abs(total) - _CALIBRATION_ROOM * variance) <= 0:
        return 1.0
    return min(1.0, 2 * math.exp(-(excess**2) / (2 * (max(variance, 0) + largest * excess / 3))))
