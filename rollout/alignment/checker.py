"""`audit` reports the ledger's errors, checks each trajectory's structure, and rescores its tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

import numpy as np

from rollout.alignment.diagnose import Case, diagnose
from rollout.alignment.plan import Chain, plan
from rollout.alignment.reference import WeightSource
from rollout.alignment.report import AuditReport, Finding, as_samples
from rollout.alignment.scorer import Scorer
from rollout.alignment.separation import Separation
from rollout.alignment.signs import fleet_signs
from rollout.alignment.structure import Flaw, inspect
from rollout.alignment.tolerance import noise_for
from rollout.errors import InputError
from rollout.types import ENVIRONMENT_VERSION, Trajectory

_NO_WEIGHTS = "the weights of their version were not given"
_NO_OLDER_WEIGHTS = "they attended to stale KV from a version whose weights were not given"
_OPEN_HISTORY = "they attended to stale KV whose history the trajectory does not record"
_UNREADABLE = "they follow a structural fault"


def audit(
    trajectories: Iterable[Trajectory],
    weights: Mapping[int, WeightSource],
    *,
    tokenizer: Any = None,
    control: Iterable[Trajectory] | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    dtype: str = "float32",
    partial: bool = False,
    max_model_len: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> AuditReport:
    """Checks every token against a teacher-forced pass of the version stamped on it.

    Args:
        weights: For each version a model, a checkpoint folder or hub id, or a function that loads a model.
        tokenizer: A tokenizer or its name, for grammars. By default the checkpoint's.
        control: A comparable run, whose output lengths and finish reasons these must resemble.
        tolerance: In nats at temperature 1. By default it follows the engine's and the model's dtype.
        device: Where checkpoints run: by default the GPU, if it has room. Models stay where they are.
        dtype: What checkpoints are loaded as.
        partial: Skip the versions that `weights` lacks, instead of calling the audit inconclusive.
        max_model_len: The engines' context, which excuses a short `length`. By default the longest sample.
        progress: Called with the number of versions done and their total.
    """
    samples = as_samples(trajectories)
    controls = None if control is None else as_samples(control)
    if not isinstance(weights, Mapping) or not all(isinstance(v, Integral) and int(v) >= 0 for v in weights):
        raise InputError(
            "weights must map version numbers to models or checkpoints, as in {0: base, 1: model}"
        )
    noise_for(*{sample.dtype for sample in samples}, tolerance=tolerance)  # refuses before anything loads
    scorer = Scorer(
        weights,
        tokenizer=tokenizer,
        tolerance=tolerance,
        device=device,
        dtype=dtype,
    )

    context = max_model_len or _longest(samples)
    works = [_Work.start(sample, context) for sample in samples]
    scorer.score([chain for work in works for chain in work.chains], progress=progress)
    separation = Separation()
    for work in works:
        work.collect(separation)

    cases: dict[int, Case] = {}
    noise, open_positions = _observed_noise(works), list(range(len(works)))
    while batch := {position: case for position in open_positions if (case := works[position].case())}:
        diagnose(list(batch.values()), scorer, noise)
        cases |= {position: case for position, case in batch.items() if not case.excused}
        open_positions = [position for position in batch if position not in cases]
        for position in open_positions:  # a later chain may still hold a true fault
            works[position].forget_first_mismatch()

    report = AuditReport(samples, [work.errors for work in works], signs=fleet_signs(samples, controls))
    unchecked: Counter[str] = Counter()
    for position, work in enumerate(works):
        report.findings += work.findings(position, cases.get(position))
        unchecked += work.unchecked(scorer.versions)
    report.unchecked = dict(unchecked)
    stamped = {leg.version for work in works for chain in work.chains for leg in chain.legs}
    if (missing := sorted(stamped - scorer.versions)) and not partial:
        listed = ", ".join(map(str, missing[:10])) + (", ..." if len(missing) > 10 else "")
        report.inconclusive.append(f"no weights were given for version {listed}")
    if not report.checked_tokens:
        report.inconclusive.append("there was no token to compare")
    if controls == []:
        report.inconclusive.append("the control run is empty")
    report.inconclusive += separation.doubts()
    return report


@dataclass
class _Work:
    """The audit's state for one trajectory."""

    sample: Trajectory
    flaw: Flaw | None
    length: int
    """How many leading tokens can be rescored."""
    chains: list[Chain]
    errors: np.ndarray
    expected: np.ndarray
    bad: np.ndarray

    @classmethod
    def start(cls, sample: Trajectory, context: int) -> _Work:
        flaw, length = inspect(sample, context)
        blank = np.full(len(sample.token_ids), np.nan, np.float32)
        return cls(
            sample, flaw, length, plan(sample, length), blank, blank.copy(), np.zeros(len(blank), bool)
        )

    def collect(self, separation: Separation) -> None:
        for chain in self.chains:
            if chain.problem:
                self.length = min(self.length, chain.problem[0])
                if self.flaw is None or chain.problem[0] <= self.flaw.at:
                    self.flaw = Flaw(*chain.problem)
            for leg in chain.legs:
                if leg.scored:
                    own = leg.window(leg.start, leg.end)
                    self.expected[leg.start : leg.end] = leg.expected[own]
                    self.bad[leg.start : leg.end] = leg.bad[own]
        reported = np.asarray(self.sample.logprobs[: self.length], np.float32)
        self.errors[: self.length] = np.abs(self.expected[: self.length] - reported)

        sound = int(self.bad.argmax()) if self.bad.any() else self.length
        for before, after in pairwise(leg for chain in self.chains for leg in chain.legs):
            for owner, other in ((before, after), (after, before)):
                start, end = max(owner.start, other.low), min(owner.end, other.high, sound)
                if other.scored and start < end:
                    window = other.window(start, end)
                    others = np.abs(other.expected[window] - reported[start:end])
                    separation.add(
                        owner.version, other.version, self.errors[start:end], others, other.bad[window]
                    )

    def case(self) -> Case | None:
        """The mismatch to explain, unless a structural flaw comes first."""
        if not self.bad.any():
            return None
        at = int(self.bad.argmax())
        if self.flaw and self.flaw.at <= at and self.flaw.kind not in ("overrun", "falling_version"):
            return None
        chain = next(chain for chain in self.chains if chain.legs[-1].end > at)
        proven = chain.sure_until is None or at < chain.sure_until
        return Case(self.sample, self.length, self.expected, self.errors, self.bad, at, proven)

    def findings(self, position: int, case: Case | None) -> list[Finding]:
        sample, flaw, found = self.sample, self.flaw, []
        if case and (flaw is None or case.index < flaw.at + (case.kind != "diverged")):
            flaw = Flaw(case.index, case.kind, case.detail)
        if sample.ledger_index is not None:
            kind = case.kind if case and case.index == sample.ledger_index else "diverged"
            detail = sample.error or "worker, scheduler and client disagree"
            found.append(Finding.at(position, sample, sample.ledger_index, kind, "ledger", detail))
        if flaw:
            found.append(Finding.at(position, sample, flaw.at, flaw.kind, "rescore", flaw.detail))
        return found

    def unchecked(self, given: set[int]) -> Counter[str]:
        counts: Counter[str] = Counter()
        for chain in self.chains:
            complete = True
            for leg in chain.legs:
                complete = complete and leg.version in given
                span = slice(leg.start, min(leg.end, self.length))
                observed = self.sample.versions[span].count(ENVIRONMENT_VERSION)
                reason = (
                    _OPEN_HISTORY if complete else _NO_OLDER_WEIGHTS if leg.version in given else _NO_WEIGHTS
                )
                counts[reason] += int(np.isnan(self.errors[span]).sum()) - observed
        rest = slice(self.length, len(self.errors))
        counts[_UNREADABLE] += len(self.errors[rest]) - self.sample.versions[rest].count(ENVIRONMENT_VERSION)
        return counts

    def forget_first_mismatch(self) -> None:
        start = int(self.bad.argmax())
        end = next(chain.legs[-1].end for chain in self.chains if chain.legs[-1].end > start)
        self.expected[start:end] = self.errors[start:end] = np.nan
        self.bad[start:end] = False


def _longest(samples: list[Trajectory]) -> int:
    """A lower bound on the engines' context: the longest sample that met its budget exactly."""
    whole = (s for s in samples if not s.turns and len(s.token_ids) == s.sampling.max_tokens)
    return max((len(sample.prompt_ids) + len(sample.token_ids) for sample in whole), default=0)


def _observed_noise(works: list[_Work]) -> float:
    """The error that 99.9% of the tokens before any mismatch stay under."""
    sound = [
        work.errors[: max(work.bad.argmax() - 2, 0)] if work.bad.any() else work.errors for work in works
    ]
    errors = np.concatenate([np.empty(0, np.float32), *sound])
    errors = errors[np.isfinite(errors)]
    return max(float(np.quantile(errors, 0.999)), 1e-5) if len(errors) >= 16 else float("inf")
