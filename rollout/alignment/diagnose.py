"""Finds out why a token is bad. Each hypothesis edits the trajectory, and holds if the edit rescores well."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

import numpy as np

from rollout.alignment.insertion import best_insertions, search_width
from rollout.alignment.plan import Chain, Leg, plan, turn_at
from rollout.alignment.reference import Reference
from rollout.alignment.repair import splice
from rollout.alignment.scorer import Scorer
from rollout.alignment.tolerance import EXACT
from rollout.types import ENVIRONMENT_VERSION, Resume, Trajectory

WINDOW = 6
"""Tokens that a repair must explain."""
MAX_CASES = 2000
_MIN_CASES = 8
_CPU_BUDGET = 1e12  # parameters times tokens; a GPU gets a hundred times as much
_MAX_FRAME = 16
_BLOCK_SIZES = (16, 32, 128)


@dataclass(eq=False)
class Case:
    """A trajectory that failed rescoring, first at `index`."""

    sample: Trajectory
    length: int
    expected: np.ndarray
    errors: np.ndarray
    bad: np.ndarray
    index: int
    proven: bool
    """False if it is unknown which version computed the KV. Then only an exact repair proves a fault."""
    kind: str = "diverged"
    detail: str = ""
    excused: bool = False
    """The mismatch may come from a KV history that was not recorded, so it is no finding."""
    misfit: float = math.inf
    """The mean error under the best hypothesis that holds."""


@dataclass
class _Hypothesis:
    """A possible cause of a mismatch, with the chains that must rescore well if it is the true one."""

    case: Case
    index: int
    kind: str
    detail: str
    chains: list[Chain]
    excuses: bool = False


def diagnose(cases: Sequence[Case], scorer: Scorer, noise: float) -> None:
    """Fill in each case's kind and detail. `noise` is the error that correct tokens stayed under."""
    budget = _CPU_BUDGET * (100 if scorer.on_gpu else 1) / scorer.parameters
    chosen: list[Case] = []
    for case in cases:
        _describe(case, noise)
        budget -= 10 * (len(case.sample.prompt_ids) + case.index + WINDOW) + 2 * search_width(scorer)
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
        if not case.proven and (case.misfit > EXACT or case.kind == "stale_kv"):
            case.excused = True


def _describe(case: Case, noise: float) -> None:
    sample, at = case.sample, case.index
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
    while case.index > max(at - 2, 0) and case.errors[case.index - 1] > 4 * noise / scale:
        case.index -= 1
    if _repeats(sample, case.index, 1, case.length):
        case.kind = "doubled"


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


def _simple_hypotheses(case: Case, given: set[int]) -> Iterator[_Hypothesis]:
    sample, at = case.sample, case.index
    end, stamp = min(at + WINDOW, case.length), sample.versions[at]

    def hypothesis(kind: str, detail: str, repaired: Trajectory, stop: int = end) -> _Hypothesis:
        return _Hypothesis(case, at, kind, detail, _around(repaired, at, stop))

    size = next((n for n in range(1, _MAX_FRAME + 1) if _repeats(sample, at, n, case.length)), 0)
    same_id = at > 0 and sample.token_ids[at] == sample.token_ids[at - 1]
    count = size or 1
    what = "it" if count == 1 else f"these {count} tokens"
    yield hypothesis(
        "doubled" if size or same_id else "diverged",
        f"without {what}, the tokens that follow match",
        splice(sample, at, remove=count),
        min(at + WINDOW, case.length - count),
    )

    run = list(takewhile(lambda i: sample.versions[i] == stamp, range(at, end)))
    last = max(i for i in run if i == at or case.bad[i])
    # With kept KV, one wrong stamp also disturbs the replay of the tokens after it.
    extents = [(last + 1, last + 1), *([(at + 1, end)] if sample.stale_kv else [])]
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


def _stale_hypotheses(case: Case, given: set[int], noise: float) -> Iterator[_Hypothesis]:
    sample, at = case.sample, case.index
    stamp = sample.versions[at]
    start = at
    while start and sample.versions[start - 1] == stamp:
        start -= 1
    if at - start >= WINDOW and noise < EXACT:
        return  # in full precision, older KV shows at once
    end = min(at + WINDOW, case.length)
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
        yield _Hypothesis(case, at, "stale_kv", detail, [Chain(sample, legs)])
    if len(set(sample.versions[:end])) > 2:
        never_rebuilt = replace(sample, stale_kv=True, resumes=[])
        detail = "it matches once every older version's KV is kept"
        yield _Hypothesis(case, at, "stale_kv", detail, _around(never_rebuilt, at, end))


def _has_bad_context(case: Case, noise: float) -> bool:
    """Whether the case is still unexplained, and the tokens after its mismatch are off too."""
    following = case.errors[case.index + 1 : case.index + WINDOW]
    undisturbed = len(following) >= 2 and bool((following <= min(2 * noise, EXACT)).all())
    return case.misfit > EXACT and case.kind != "doubled" and not case.excused and not undisturbed


def _lost_tokens(cases: Sequence[Case], scorer: Scorer) -> list[_Hypothesis]:
    sites: dict[Chain, tuple[Case, int]] = {}
    for case in cases:
        # In low precision the first tokens after a loss may pass, so a resume just before is a suspect too.
        suspects = {
            r.index for r in case.sample.resumes if 0 < case.index - r.index < WINDOW and r.index >= 0
        }
        for at in {case.index, *sorted(suspects)[-1:]}:
            if case.sample.versions[at] != ENVIRONMENT_VERSION:
                chain = _around(case.sample, at, at + 1)[-1]
                chain.legs[-1].end = chain.legs[-1].high = chain.legs[-1].low = at
                sites[chain] = case, at
    found = []

    def search(reference: Reference, chain: Chain, cache: Any) -> None:
        case, at = sites[chain]
        for token in best_insertions(scorer, reference, case.sample, at, case.length, cache):
            chains = _around(
                splice(case.sample, at, insert=token), at + 1, min(case.index + WINDOW, case.length) + 1
            )
            detail = f"with id {token} put back before it, the tokens from here match"
            found.append(_Hypothesis(case, at, "lost", detail, chains))

    scorer.score(list(sites), after=search)
    return found


def _test(hypotheses: list[_Hypothesis], scorer: Scorer, noise: float, symptoms: dict[Case, str]) -> None:
    scorer.score([chain for hypothesis in hypotheses for chain in hypothesis.chains])
    for hypothesis in hypotheses:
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
            continue
        case, misfit = hypothesis.case, sum(errors) / len(errors)
        if misfit < case.misfit / 2:  # simpler hypotheses come first, and win a tie
            case.index, case.kind, case.misfit = hypothesis.index, hypothesis.kind, misfit
            case.detail, case.excused = f"{symptoms[case]}; {hypothesis.detail}", hypothesis.excuses
