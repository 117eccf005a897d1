"""Finds out why a token is bad. Each hypothesis edits the trajectory, and holds if the edit rescores well.

In float32 that means to within rounding. In low precision it means that a window of tokens then fits the run's
noise, and far better than before. A kind is named only if no other kind explains the window nearly as well.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product, takewhile
from typing import Any

import numpy as np

from rollout.alignment.evidence import Evidence
from rollout.alignment.noise import TOP_SCORE
from rollout.alignment.plan import Chain, Leg, plan, turn_at
from rollout.alignment.reference import Reference
from rollout.alignment.repair import best_insertions, search_width, splice, swap
from rollout.alignment.scorer import Scorer
from rollout.alignment.tolerance import EXACT
from rollout.alignment.windows import Alarm, WindowTest
from rollout.types import ENVIRONMENT_VERSION, Resume, Trajectory

WINDOW = 6
"""Tokens that a repair must explain."""
COARSE_WINDOW = 16
_LOOK_BACK = 2
"""In low precision, a fault may lie this many tokens before the first that shows it."""
_LEAST_GAIN, _LEAST_LEAD = 9.0, 4.0
"""By how much a repair must lower the window's score, and by how much more than a repair of another kind."""
MAX_CASES = 2000
_MIN_CASES = 8
_CPU_BUDGET = 1e12  # parameters times tokens; a GPU gets a hundred times as much
_MAX_FRAME = 16
_BLOCK_SIZES = (16, 32, 128)


@dataclass(eq=False)
class FailedSample:
    """A trajectory that failed rescoring, first at `index`."""

    sample: Trajectory
    length: int
    expected: np.ndarray
    errors: np.ndarray
    bad: np.ndarray
    evidence: Evidence
    alarm: Alarm
    index: int
    known_kv: bool
    """False if it is unknown which version computed the KV. Then only an exact repair proves a fault."""
    windows: WindowTest | None
    """Set in low precision."""
    kind: str = "diverged"
    detail: str = ""
    excused: bool = False
    """The mismatch may come from a KV history that was not recorded, so it is no finding."""
    misfit: float = math.inf
    """The mean error under the best hypothesis that holds."""
    gains: dict[str, float] = field(default_factory=dict)
    """In low precision, the best gain of each kind of repair that holds."""

    @property
    def stands(self) -> bool:
        return not self.excused and (self.alarm.certain or bool(self.gains))

    @property
    def window(self) -> int:
        return WINDOW if self.windows is None else COARSE_WINDOW

    @property
    def sites(self) -> list[int]:
        """The tokens at which the fault may be."""
        back = 0 if self.windows is None else _LOOK_BACK
        sites = range(self.index, max(self.index - back, 0) - 1, -1)
        return [at for at in sites if self.sample.versions[at] != ENVIRONMENT_VERSION]

    def scores(self, start: int, end: int) -> np.ndarray:
        assert self.windows is not None
        scores = np.where(self.bad[start:end], TOP_SCORE, self.windows.noise.scores(self.evidence[start:end]))
        return scores[~np.isnan(scores)]


@dataclass
class _Hypothesis:
    """A possible cause of a mismatch, with the chains that must rescore well if it is the true one."""

    case: FailedSample
    index: int
    kind: str
    detail: str
    chains: list[Chain]
    excuses: bool = False
    covers: int = 0
    """The trajectory's tokens up to here are those that the chains stand in for."""


def diagnose(cases: Sequence[FailedSample], scorer: Scorer, noise: float) -> None:
    """Fill in each case's kind and detail. `noise` is the error that correct tokens stayed under."""
    budget = _CPU_BUDGET * (100 if scorer.on_gpu else 1) / scorer.parameters
    chosen: list[FailedSample] = []
    # Only a repair can confirm the uncertain ones, so they come first.
    for case in sorted(cases, key=lambda case: case.alarm.certain):
        _describe(case, noise)
        budget -= 10 * (len(case.sample.prompt_ids) + case.index + case.window) + 2 * search_width(scorer)
        if len(chosen) < _MIN_CASES or (budget > 0 and len(chosen) < MAX_CASES):
            chosen.append(case)
        else:
            case.detail += "; not diagnosed, as there are too many findings"
    symptoms = {case: case.detail for case in chosen}

    _test([h for case in chosen for h in _simple_hypotheses(case, scorer.versions)], scorer, noise, symptoms)
    unexplained = [case for case in chosen if _has_bad_context(case, noise)]
    stale = [h for case in unexplained for h in _stale_hypotheses(case, scorer.versions, noise)]
    _test(stale, scorer, noise, symptoms)
    unexplained = [case for case in unexplained if _has_bad_context(case, noise)]
    _test(_lost_tokens(unexplained, scorer), scorer, noise, symptoms)
    for case in cases:
        if not case.known_kv and (case.misfit > EXACT or case.kind == "stale_kv"):
            case.excused = True


def _describe(case: FailedSample, noise: float) -> None:
    sample, at = case.sample, case.index
    if case.windows is not None and not case.bad[at]:
        return _describe_window(case)
    token, version = sample.token_ids[at], sample.versions[at]
    if np.isinf(case.expected[at]):
        case.detail = f"version {version} could not have sampled id {token} here"
    else:
        case.detail = (
            f"id {token} has logprob {sample.logprobs[at]:.4f}, "
            f"but version {version} gives {case.expected[at]:.4f}"
        )
    # The true first token can fall within the tolerance by chance, and still stand far out of the noise.
    scale = min(turn_at(sample, at).sampling.temperature or 1.0, 1.0)
    while (
        case.windows is None
        and case.index > max(at - 2, 0)
        and case.errors[case.index - 1] > 4 * noise / scale
    ):
        case.index -= 1
    if _repeats(sample, case.index, 1, case.length):
        case.kind = "doubled"


def _describe_window(case: FailedSample) -> None:
    assert case.windows is not None
    (start, end, _), sample = case.alarm, case.sample
    tokens, scale = case.evidence[start:end], case.windows.noise.scale
    case.detail = (
        f"over {end - start} tokens from here the logprobs are off by {np.nanmean(case.errors[start:end]):.2g} nats on "
        f"average, where this run's noise is {scale:.2g}"
    )
    if missed := int((tokens["margin"] > 10 * scale).sum()):
        case.detail += f", and {missed} could not have been drawn"
    # A logprob that is the very float of the token before is no coincidence, unless it is that of a certainty.
    for at in case.sites:
        if _repeats(sample, at, 1, case.length) and sample.logprobs[at] < -1e-3 and case.alarm.certain:
            case.index, case.kind = at, "doubled"


def _repeats(sample: Trajectory, at: int, size: int, length: int) -> bool:
    """Whether the `size` tokens and logprobs from `at` are a copy of the `size` before them."""
    columns = (sample.token_ids, sample.logprobs)
    return size <= at <= length - size and all(c[at : at + size] == c[at - size : at] for c in columns)


def _around(sample: Trajectory, start: int, end: int) -> list[Chain]:
    """Chains that score only `start:end`."""
    chains = [chain for chain in plan(sample, end, contrast=0) if chain.legs[-1].end > start]
    for chain in chains:
        for leg in chain.legs:
            leg.low = min(max(leg.start, start), leg.high)
    return chains


def _simple_hypotheses(case: FailedSample, given: set[int]) -> Iterator[_Hypothesis]:
    sample = case.sample
    end, stamp = min(case.index + case.window, case.length), sample.versions[case.index]

    def hypothesis(kind: str, detail: str, repaired: Trajectory, stop: int = end) -> _Hypothesis:
        return _Hypothesis(case, at, kind, detail, _around(repaired, at, stop), covers=end)

    for at in case.sites:
        size = next((n for n in range(1, _MAX_FRAME + 1) if _repeats(sample, at, n, case.length)), 0)
        same_id = at > 0 and sample.token_ids[at] == sample.token_ids[at - 1]
        count = size or 1
        if size or same_id or (at == case.index and case.alarm.certain):
            what = "it" if count == 1 else f"these {count} tokens"
            yield hypothesis(
                "doubled" if size or same_id else "diverged",
                f"without {what}, the tokens that follow match",
                splice(sample, at, remove=count),
                min(end, case.length - count),
            )
        if at + 1 < end and sample.versions[at + 1] != ENVIRONMENT_VERSION:
            yield hypothesis(
                "diverged", "swapped with the next token, it and those that follow match", swap(sample, at)
            )
    if not case.alarm.certain:
        return

    at = case.index
    run = list(takewhile(lambda i: sample.versions[i] == stamp, range(at, end)))
    last = max(i for i in run if i == at or case.bad[i])
    # With kept KV, one wrong stamp also disturbs the replay of the tokens after it.
    extents = [(last + 1, last + 1), *([(at + 1, end)] if sample.stale_kv else [])]
    if case.windows is not None:  # the tolerance does not show how far the fault reaches
        extents = [(edge, end) for edge in sorted({at + 1, run[-1] + 1})]
    nearest = sorted(given - {stamp}, key=lambda version: (abs(version - stamp), version))[:4]
    beside = given.intersection(sample.versions[max(at - 1, 0) : end]) - {stamp}
    for other, (edge, stop) in product(sorted({*nearest, *beside}), extents):
        restamped = replace(
            sample, versions=[*sample.versions[:at], *[other] * (edge - at), *sample.versions[edge:]]
        )
        yield hypothesis("wrong_version", f"it matches version {other}", restamped, stop)

    if sample.stale_kv:
        rebuilt = replace(sample, resumes=[*sample.resumes, Resume(at, "preemption", True)])
        yield replace(hypothesis("diverged", "", rebuilt), excuses=True)


def _stale_hypotheses(case: FailedSample, given: set[int], noise: float) -> Iterator[_Hypothesis]:
    sample, at = case.sample, case.index
    stamp = sample.versions[at]
    start = at
    while start and sample.versions[start - 1] == stamp:
        start -= 1
    if at - start >= WINDOW and noise < EXACT:
        return  # in full precision, older KV shows at once
    end = min(at + case.window, case.length)
    end = next((i for i in range(at, end) if sample.versions[i] != stamp), end)
    older = max((version for version in given if version < stamp), default=None)
    previous = next((v for v in reversed(sample.versions[:start]) if v != ENVIRONMENT_VERSION), older)
    if previous is None:
        return
    # Either the request kept its own cache, or it found whole blocks of older KV in the prefix cache.
    offset = len(sample.prompt_ids) - 1
    cached = {offset + start} | {n - n % size for size in _BLOCK_SIZES for n in (offset, offset + start)}
    for count in sorted(cached - {0}):
        edge = count - offset
        legs = [Leg(previous, edge, edge, edge, edge), Leg(stamp, edge, end, at, end)]
        detail = f"it matches once the first {count} positions have the KV of version {previous}"
        yield _Hypothesis(case, at, "stale_kv", detail, [Chain(sample, legs)], covers=end)
    if len(set(sample.versions[:end])) > 2:
        never_rebuilt = replace(sample, stale_kv=True, resumes=[])
        detail = "it matches once every older version's KV is kept"
        yield _Hypothesis(case, at, "stale_kv", detail, _around(never_rebuilt, at, end), covers=end)


def _has_bad_context(case: FailedSample, noise: float) -> bool:
    """Whether the case is still unexplained, and the tokens after its mismatch are off too."""
    if case.windows is not None:
        rest = case.scores(case.index + 2, case.index + case.window)
        explained = case.gains or case.excused or case.kind == "doubled"
        return case.alarm.certain and not explained and (rest > 1).sum() > len(rest) / 4
    following = case.errors[case.index + 1 : case.index + WINDOW]
    undisturbed = len(following) >= 2 and bool((following <= min(2 * noise, EXACT)).all())
    return case.misfit > EXACT and case.kind != "doubled" and not case.excused and not undisturbed


def _lost_tokens(cases: Sequence[FailedSample], scorer: Scorer) -> list[_Hypothesis]:
    sites: dict[Chain, tuple[FailedSample, int]] = {}
    for case in cases:
        # In low precision the first tokens after a loss may pass, so a resume just before is a suspect too.
        suspects = {
            r.index for r in case.sample.resumes if 0 < case.index - r.index < WINDOW and r.index >= 0
        }
        for at in {*case.sites[:2], *sorted(suspects)[-1:]}:
            if case.sample.versions[at] != ENVIRONMENT_VERSION:
                chain = _around(case.sample, at, at + 1)[-1]
                chain.legs[-1].end = chain.legs[-1].high = chain.legs[-1].low = at
                sites[chain] = case, at
    found = []

    def search(reference: Reference, chain: Chain, cache: Any) -> None:
        case, at = sites[chain]
        for token in best_insertions(scorer, reference, case.sample, at, case.length, cache):
            end = min(case.index + case.window, case.length)
            chains = _around(splice(case.sample, at, insert=token), at + 1, end + 1)
            detail = f"with id {token} put back before it, the tokens from here match"
            found.append(_Hypothesis(case, at, "lost", detail, chains, covers=end))

    scorer.score(list(sites), after=search)
    return found


def _test(
    hypotheses: list[_Hypothesis], scorer: Scorer, noise: float, symptoms: dict[FailedSample, str]
) -> None:
    scorer.score([chain for hypothesis in hypotheses for chain in hypothesis.chains])
    for hypothesis in hypotheses:
        case = hypothesis.case
        if _is_best_exactly(hypothesis, noise) if case.windows is None else _is_best_in_noise(hypothesis):
            case.index, case.kind, case.excused = hypothesis.index, hypothesis.kind, hypothesis.excuses
            case.detail = f"{symptoms[case]}; {hypothesis.detail}"
    for case in {hypothesis.case for hypothesis in hypotheses}:
        if len(gains := sorted(case.gains.values())) > 1 and gains[-1] - gains[-2] < _LEAST_LEAD:
            case.kind, case.detail = (
                "diverged",
                f"{symptoms[case]}; repairs of several kinds explain it alike",
            )


def _is_best_exactly(hypothesis: _Hypothesis, noise: float) -> bool:
    errors: list[float] = []
    for chain in hypothesis.chains:
        for leg in chain.legs:
            if leg.scored:
                gaps = np.abs(leg.expected - np.asarray(chain.sample.logprobs[leg.low : leg.high]))
                errors += np.where(leg.bad, np.inf, gaps)[~np.isnan(gaps)].tolist()
            elif leg.low < leg.high and not errors:
                errors.append(math.inf)  # the tokens in question could not be scored
    # One token can match by chance, so alone it must match as closely as correct tokens do.
    if not errors or (len(errors) == 1 and errors[0] > 2 * noise):
        return False
    case, misfit = hypothesis.case, sum(errors) / len(errors)
    if better := misfit < case.misfit / 2:  # simpler hypotheses come first, and win a tie
        case.misfit = misfit
    return better


def _is_best_in_noise(hypothesis: _Hypothesis) -> bool:
    case, legs = (
        hypothesis.case,
        [leg for chain in hypothesis.chains for leg in chain.legs if leg.low < leg.high],
    )
    assert case.windows is not None
    if not legs or not all(leg.scored for leg in legs) or any(leg.bad.any() for leg in legs):
        return False
    repaired = np.concatenate([leg.evidence for leg in legs])
    repaired = repaired[~np.isnan(repaired["misfit"])]
    if len(repaired) < 2 or not case.windows.fits(repaired):  # one token can match by chance
        return False
    after = case.windows.noise.scores(repaired)
    gain = float((case.scores(hypothesis.index, hypothesis.covers) - 1).sum() - (after - 1).sum())
    best = max(case.gains.values(), default=0.0)
    if gain > max(case.gains.get(hypothesis.kind, 0.0), _LEAST_GAIN):
        case.gains[hypothesis.kind] = gain
    return gain > max(best, _LEAST_GAIN)
