"""Adds the reports of a run's parts up to one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from rollout.alignment.matching import DigestClaim, Matcher
from rollout.alignment.parts import RunPart
from rollout.alignment.recorded import Record, SpilledErrors
from rollout.alignment.report import AuditReport, Finding, name_versions
from rollout.alignment.signs import OutputCounts
from rollout.alignment.stamps import weaker
from rollout.alignment.whole_run import RunTest
from rollout.alignment.writer_digests import first_wrong
from rollout.types import Trajectory


class AuditTotals:
    """What the parts so far have shown. Of a path it keeps few trajectories, and the errors on disk."""

    def __init__(self, samples: Sequence[Trajectory]) -> None:
        self._samples = samples
        self._errors = SpilledErrors() if isinstance(samples, Record) else [np.empty(0)] * len(samples)
        self._report = AuditReport(samples, self._errors)
        self._outputs, self._unchecked = OutputCounts(), Counter[str]()
        self._tests: list[tuple[str, list[RunTest]]] = []
        self._lacking: set[int] = set()
        self._rescored = 0

    def add(self, part: RunPart, own: AuditReport, lacking: set[int]) -> None:
        """`lacking` are its versions that had no weights."""
        report, failed = self._report, own.failed()
        for number, (position, sample) in enumerate(zip(part.positions, part.samples, strict=True)):
            self._errors[position] = errors = own.errors[number]
            self._rescored += (is_rescored := not np.isnan(errors).all())
            self._outputs.add(sample)
            if isinstance(self._samples, Record):
                self._samples.hold(position, sample, (is_rescored, number in failed))
        report.findings += [
            replace(each, trajectory=part.positions[each.trajectory]) for each in own.findings
        ]
        report.inconclusive += [line for line in own.inconclusive if line not in report.inconclusive]
        report.caveats += [line for line in own.caveats if line not in report.caveats]
        for version, backing in own.stamps.items():
            report.stamps[version] = weaker(report.stamps.get(version, backing), backing)
        if own.tests:
            self._tests.append((f"trajectories {part.positions[0]:,} to {part.positions[-1]:,}", own.tests))
        self._unchecked.update(own.unchecked)
        self._lacking |= lacking

    def add_wrong_claims(self, wrong: Mapping[tuple[str, DigestClaim], str]) -> None:
        """These are known only after the last part, so a record that has any is read again."""
        if not wrong or not isinstance(self._samples, Record):
            return
        known = self._report.failed("digest")
        for position, (writer, sample) in enumerate(self._samples.read_again()):
            if position not in known and (flaw := first_wrong(writer, sample, wrong)):
                self._report.findings.append(
                    Finding.at(position, sample, flaw.at, flaw.kind, "digest", flaw.detail)
                )
                self._samples.hold(position, sample, "wrong digest")

    def report(self, control: OutputCounts, matcher: Matcher | None, partial: bool) -> AuditReport:
        report = self._report
        report.findings.sort(key=lambda finding: finding.trajectory)
        report.stamps, report.unchecked = dict(sorted(report.stamps.items())), dict(self._unchecked)
        report.signs = self._outputs.signs(control)
        for where, tests in self._tests:
            suffix = f", among {where}" if len(self._tests) > 1 else ""
            report.tests += [replace(test, detail=test.detail + suffix) for test in tests]
        if self._lacking:
            versions = name_versions(sorted(self._lacking))
            by_digest = f"none of the given weights has the digest that some trajectories have for {versions}"
            lines = report.caveats if partial else report.inconclusive
            lines.append(by_digest if matcher else f"no weights were given for {versions}")
            report.caveats.append(f"rescored {self._rescored:,} of {len(self._samples):,} trajectories")
        if matcher is not None:
            doubts, caveats = matcher.remarks(bool(self._lacking))
            report.inconclusive += doubts
            report.caveats += caveats
            report.matched = matcher.matched()
        if not self._rescored:
            report.inconclusive.append("there was no token to compare")
        return report
