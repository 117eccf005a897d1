"""`audit` reports the ledger's errors, checks each trajectory's structure and digests, and rescores its tokens."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from rollout.alignment import expert_replay, stamps
from rollout.alignment.diagnose import FailedSample, diagnose
from rollout.alignment.given import GivenWeights, Weights
from rollout.alignment.matching import Matcher
from rollout.alignment.parts import divide
from rollout.alignment.recorded import Record
from rollout.alignment.report import AuditReport, Finding, Level, as_samples
from rollout.alignment.scorer import Scorer
from rollout.alignment.signs import OutputCounts
from rollout.alignment.stamps import Separation
from rollout.alignment.structure import Flaw
from rollout.alignment.tolerance import is_coarse, noise_for, precision_of
from rollout.alignment.totals import AuditTotals
from rollout.alignment.whole_run import Stretch, judge_run, replay_fits
from rollout.alignment.windows import WindowTest
from rollout.alignment.work import Work
from rollout.alignment.writer_digests import WriterDigests
from rollout.errors import InputError
from rollout.storage import iter_trajectories
from rollout.types import NUMBER_FIELDS, Trajectory

Trajectories = Iterable[Trajectory] | str | os.PathLike[str]


def audit(
    trajectories: Trajectories,
    weights: Weights,
    *,
    tokenizer: Any = None,
    control: Trajectories | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    dtype: str = "float32",
    partial: bool = False,
    max_model_len: int | None = None,
    draws: bool = True,
    false_alarms: float = 1e-3,
    progress: Callable[[int, int], None] | None = None,
) -> AuditReport:
    """Checks every token against the digest, and a teacher-forced pass, of the version stamped on it.

    Args:
        trajectories: Or the path of a trajectory file or a recorded folder, which is read in bounded memory.
        weights: A list, which is matched to the tokens by digest, or a mapping from version. Each is a model, a
            state dict, a checkpoint folder or hub id, or a function that loads a model. For an adapter's push it is
            the PEFT model, or the adapter's folder. In a list, a folder of checkpoints stands for them all.
        tokenizer: A tokenizer or its name, for grammars. By default the checkpoint's.
        control: A comparable run, whose output lengths and finish reasons these must resemble.
        tolerance: In nats at temperature 1: one bound for each token, in place of the dtype's and of the tests.
        device: Where checkpoints run: by default the GPU, if it has room. Models stay where they are.
        dtype: What checkpoints are loaded as.
        partial: Skip the versions that `weights` lacks, instead of calling the audit inconclusive.
        max_model_len: The engines' context, which excuses a short `length`. By default the longest sample.
        draws: Test that the tokens were drawn fairly. Turn it off for samples that were picked by their content.
        false_alarms: The chance that the statistical tests fail a sound run, whatever its size.
        progress: Called with the number of versions done and their total.
    """
    samples = (
        Record(trajectories) if isinstance(trajectories, str | os.PathLike) else as_samples(trajectories)
    )
    controls = OutputCounts() if control is None else _count(control)
    given = GivenWeights(weights, samples.models if isinstance(samples, Record) else (), device, dtype)
    if not 1e-12 <= false_alarms <= 0.5:
        raise InputError(f"false_alarms must be a chance from 1e-12 to 0.5, got {false_alarms!r}")
    noise_for(tolerance=tolerance)  # refuses before anything loads

    def rows() -> Iterator[tuple[str, Trajectory]]:
        return samples.read() if isinstance(samples, Record) else (("", sample) for sample in samples)

    matcher = Matcher(given)
    by_digest = matcher if given.by_version is None or matcher.spans_services(rows()) else None
    served = WriterDigests(samples.syncs if isinstance(samples, Record) else {})
    totals, versions = AuditTotals(samples), _Progress(progress)
    for round_ in divide(served.counting(rows()), given, by_digest, bounded=isinstance(samples, Record)):
        while round_.parts:
            part = round_.parts.pop(0)
            views = [_unexpanded(sample) for sample in part.samples]
            noise_for(*{sample.dtype for sample in views}, tolerance=tolerance)
            scorer = Scorer(
                part.weights,
                names=given.names,
                tokenizer=tokenizer,
                tolerance=tolerance,
                device=device,
                dtype=dtype,
                samples=views,
            )
            scorer.replays = draws
            contexts = [max_model_len or context for (context,) in part.contexts]
            works, separation = _rescore(views, scorer, contexts, versions.of_next_part())
            chance = false_alarms * round_.false_alarms if tolerance is None and part.weights else None
            lacking = {leg.version for work in works for leg in work.legs} - scorer.versions
            totals.add(part, _judge(works, scorer, separation, chance, draws), lacking)
            del part, views, works  # before the next round is read

    totals.add_wrong_claims(served.wrong_claims(matcher.is_mapped))
    report = totals.report(controls, by_digest, partial)
    report.inconclusive += served.doubts(given.entries, report.matched)
    if tolerance is not None or not draws:
        report.caveats.append(
            "draws were not tested, since " + ("a tolerance was given" if draws else "that is off")
        )
    if control is not None and not controls.total:
        report.inconclusive.append("the control run is empty")
    return report


class _Progress:
    """Counts the versions of all parts together."""

    def __init__(self, show: Callable[[int, int], None] | None) -> None:
        self._show, self._done = show, 0

    def of_next_part(self) -> Callable[[int, int], None]:
        before = self._done

        def advance(done: int, total: int) -> None:
            self._done = before + done
            if self._show:
                self._show(self._done, before + total)

        return advance


def _count(control: Trajectories) -> OutputCounts:
    is_path = isinstance(control, str | os.PathLike)
    return OutputCounts(iter_trajectories(control) if is_path else as_samples(control))  # type: ignore[arg-type]


def _judge(
    works: list[Work], scorer: Scorer, separation: Separation, false_alarms: float | None, draws: bool
) -> AuditReport:
    """The report of one part. With no `false_alarms` it has no statistical tests."""
    report = AuditReport([], [work.errors for work in works])
    if false_alarms is not None:
        _prepare_tests(works, scorer, report, false_alarms / 2)
    cases = _explain(works, scorer) if scorer.versions else {}
    unchecked: Counter[str] = Counter()
    for position, work in enumerate(works):
        report.findings += _findings(position, work, cases.get(position), scorer)
        unchecked += work.unchecked(scorer.versions)
    report.unchecked = dict(unchecked)
    if false_alarms is not None:
        report.tests = judge_run(list(_stretches(works, cases, draws)), false_alarms / 2)
    _weigh_stamps(works, scorer, separation, report)
    return report


def _unexpanded(sample: Trajectory) -> Trajectory:
    """A copy whose lists of numbers read as they are held. The checker only reads them, so an `array` will do."""
    view = sample._replace()
    vars(view).update({name: sample._stored(name) for name in NUMBER_FIELDS})
    return view


def _rescore(
    samples: list[Trajectory], scorer: Scorer, contexts: list[int], progress: Callable[[int, int], None]
) -> tuple[list[Work], Separation]:
    """Where there are no digests, other versions score some of the tokens too, to see if rescoring can tell."""
    coarse = [is_coarse(sample.dtype) for sample in samples]
    works = [
        Work.start(s, context, not (s.digests and low))
        for s, context, low in zip(samples, contexts, coarse, strict=True)
    ]
    lacking = [
        (i, w.sample) for i, w in enumerate(works) if coarse[i] and not w.sample.digests and not w.flaw
    ]
    rivals = stamps.under_neighbours(lacking, scorer.versions)
    scorer.score([*(c for work in works for c in work.chains), *(c for _, c in rivals)], progress=progress)
    separation = Separation()
    for work in works:
        work.collect(separation)
    for position, chain in rivals:
        works[position].contrast(works[position].legs[0], chain.legs[0], separation)
    return works, separation


def _prepare_tests(works: list[Work], scorer: Scorer, report: AuditReport, false_alarms: float) -> None:
    """Decide whether the seeds explain the draws, and learn the noise of each low precision."""
    if not replay_fits([work.evidence for work in works]):
        report.caveats.append("draws were not replayed, since the seeds do not give these tokens")
        scorer.replays = False
        for work in works:
            work.evidence["margin"] = work.evidence["cut_margin"]
            work.evidence["replayed"] *= 0
    by_dtype: defaultdict[str | None, list[Work]] = defaultdict(list)
    for work in filter(lambda work: work.coarse, works):
        by_dtype[precision_of(work.sample)].append(work)
    for group in by_dtype.values():
        # Copies of a sample, as greedy decoding makes, would pass one unlucky token off as a common one.
        distinct = {work.content: work for work in group}.values()
        runs = ([tokens for _, tokens in work.sound_turns(work.first_bad)] for work in distinct)
        if joined := [run[0] if len(run) == 1 else np.concatenate(run) for run in runs if run]:
            test = WindowTest(joined, scorer.routed, false_alarms / len(by_dtype))
            for work in group:
                work.windows = test


def _explain(works: list[Work], scorer: Scorer) -> dict[int, FailedSample]:
    """The first fault of each trajectory that has one, by position."""
    cases: dict[int, FailedSample] = {}
    noise, open_positions = _observed_noise(works), list(range(len(works)))
    while batch := {position: case for position in open_positions if (case := works[position].case())}:
        diagnose(list(batch.values()), scorer, noise)
        cases |= {position: case for position, case in batch.items() if case.stands}
        open_positions = [position for position, case in batch.items() if case.excused]
        for position in open_positions:  # a later chain may still hold a true fault
            works[position].forget(batch[position].alarm)
    return cases


def _findings(position: int, work: Work, case: FailedSample | None, scorer: Scorer) -> list[Finding]:
    sample, flaw = work.sample, work.flaw
    if case and (flaw is None or case.index < flaw.at + (case.kind != "diverged")):
        flaw = Flaw(case.index, case.kind, case.detail)
    if flaw is None and (wrong := min(filter(None, (leg.wrong_detail for leg in work.legs)), default=None)):
        flaw = None if np.isnan(work.errors[wrong[0]]) else Flaw(wrong[0], "bad_logprob", wrong[1])
    if flaw is None and not sample.stale_kv:  # or else other weights may have routed its context
        flaw = expert_replay.foreign(work.legs, work.coarse)
    stamp = stamps.wrong_digest(sample, work.length, scorer.digests[sample.adapter])
    # A token that was lost or doubled moves the later stamps away from their resumes, and is the better finding.
    if stamp is None and (flaw is None or flaw.kind == "falling_version"):
        stamp = stamps.misplaced_change(sample, work.length)
    ledger = None
    if (at := sample.ledger_index) is not None:
        kinds = [stamp.kind] if stamp and stamp.at == at else [case.kind] if case and case.index == at else []
        ledger = Flaw(at, (*kinds, "diverged")[0], sample.error or "worker, scheduler and client disagree")
    levels: dict[Level, Flaw | None] = {"ledger": ledger, "digest": stamp, "rescore": flaw}
    return [Finding.at(position, sample, f.at, f.kind, level, f.detail) for level, f in levels.items() if f]


def _stretches(works: list[Work], cases: dict[int, FailedSample], draws: bool) -> Iterator[Stretch]:
    """Each distinct trajectory's tokens, up to any fault of its own, which is no fault of the whole run."""
    contents, seeds = set[Hashable](), set[Hashable]()
    for position, work in enumerate(works):
        sample = work.sample
        if (content := (work.content, sample.seed)) in contents:
            continue
        # One that was put together by hand does not claim that its tokens were drawn.
        claims = sample.seed is not None or sample.dtype or "max_tokens" in sample.sampling.model_fields_set
        independent = sample.seed is None or sample.seed not in seeds
        contents.add(content)
        seeds.add(sample.seed)
        for turn, tokens in work.sound_turns(cases[position].index if position in cases else None):
            yield Stretch(turn.sampling, tokens, draws and bool(claims), independent)


def _weigh_stamps(works: list[Work], scorer: Scorer, separation: Separation, report: AuditReport) -> None:
    checked = [
        (
            work.sample,
            {leg.version for leg in work.legs},
            {leg.version for leg in work.legs if leg.scored and not work.coarse},
        )
        for work in works
    ]
    report.stamps = stamps.backing(checked, scorer.digests, separation)
    unproven = {version for version, backing in report.stamps.items() if backing != "digests"}
    report.inconclusive += [
        doubt for pair, doubt in separation.doubts().items() if unproven.intersection(pair)
    ]
    obstacles = {each for digests in scorer.digests.values() for each in digests.obstacles.items()}
    for version, obstacle in sorted(obstacles):
        lines = report.inconclusive if report.stamps.get(version) == "nothing" else report.caveats
        lines.append(
            f"the digest of the weights given for version {version} could not be computed: {obstacle}"
        )


def _observed_noise(works: list[Work]) -> float:
    """The error that 99.9% of the tokens before any mismatch stay under."""
    sound = [
        work.errors[: max(work.bad.argmax() - 2, 0)] if work.bad.any() else work.errors for work in works
    ]
    errors = np.concatenate([np.empty(0, np.float32), *sound])
    errors = errors[np.isfinite(errors)]
    return max(float(np.quantile(errors, 0.999)), 1e-5) if len(errors) >= 16 else float("inf")
