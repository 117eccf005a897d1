"""What a check found, and what it could not decide."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, Literal

import numpy as np

from rollout.alignment.recorded import error_blocks
from rollout.alignment.signs import Sign
from rollout.alignment.whole_run import RunTest
from rollout.errors import InputError
from rollout.types import Trajectory

FORMAT_VERSION = 1
Level = Literal["digest", "ledger", "rescore", "replay"]
Backing = Literal["digests", "rescoring", "nothing"]


@dataclass(frozen=True)
class Finding:
    """The first bad token of one trajectory, and what is wrong with it.

    Example:
        for finding in report.findings:
            print(finding.kind, report.trajectories[finding.trajectory].token_ids[: finding.index + 1])
    """

    trajectory: int
    """Its position among the trajectories that were checked."""
    index: int
    """The first bad token."""
    kind: str
    """`lost`, `doubled`, `wrong_version`, `stale_kv`, `diverged`, or a structural kind."""
    level: Level
    detail: str
    resume_distance: int | None = None
    """`index` minus that of the nearest resume: 0 is the first token after it. None without resumes."""

    @classmethod
    def at(
        cls, position: int, sample: Trajectory, index: int, kind: str, level: Level, detail: str
    ) -> Finding:
        distances = (int(index - resume.index) for resume in sample.resumes)
        nearest = min(distances, key=lambda distance: (abs(distance), distance < 0), default=None)
        return cls(position, int(index), kind, level, detail, nearest)

    @property
    def place(self) -> str:
        distance = self.resume_distance
        if distance is None:
            return f"token {self.index}"
        where = "at" if distance == 0 else f"{abs(distance)} {'after' if distance > 0 else 'before'}"
        return f"token {self.index} ({where} a resume)"

    def __str__(self) -> str:
        return f"trajectory {self.trajectory}, {self.place}: {self.kind} [{self.level}]: {self.detail}"


@dataclass(repr=False, eq=False)
class AuditReport:
    """The result of `audit`, `compare` or `replay_tails`.

    Example:
        report = audit(trajectories, {0: base, 1: model})
        if not report.ok:
            print(report.summary())
    """

    trajectories: Sequence[Trajectory]
    errors: Sequence[np.ndarray]
    """For each trajectory and token, the logprob's absolute error: NaN if it was not compared, and
    infinite if the token could not have been sampled."""
    findings: list[Finding] = field(default_factory=list)
    """At most one for each trajectory and level, in the trajectories' order."""
    inconclusive: list[str] = field(default_factory=list)
    """Why the check cannot count as a pass, even without a finding."""
    unchecked: dict[str, int] = field(default_factory=dict)
    """Sampled tokens that were not compared, by reason."""
    signs: list[Sign] = field(default_factory=list)
    stamps: dict[int, Backing] = field(default_factory=dict)
    """From `audit`: for each version, what its stamps were checked against."""
    tests: list[RunTest] = field(default_factory=list)
    """From `audit`: the tests of all trajectories together. One that is `flagged` fails the report."""
    caveats: list[str] = field(default_factory=list)
    """What else was not verified. It does not fail the report."""
    matched: dict[str, list[int]] = field(default_factory=dict)
    """From `audit`, for weights that it matched by digest: the versions under which each was served."""

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        if self.findings or self.beyond_chance():
            return "fail"
        return "inconclusive" if self.inconclusive else "pass"

    @property
    def checked_tokens(self) -> int:
        return sum(map(len, error_blocks(self.errors)))

    @property
    def max_error(self) -> float:
        return max((float(errors.max(initial=0.0)) for errors in error_blocks(self.errors)), default=0.0)

    @property
    def mean_error(self) -> float:
        """The mean of the finite errors."""
        finite = (errors[np.isfinite(errors)] for errors in error_blocks(self.errors))
        sums = [(float(errors.sum(dtype=np.float64)), len(errors)) for errors in finite]
        return sum(total for total, _ in sums) / max(sum(count for _, count in sums), 1)

    def failed(self, level: Level | None = None) -> set[int]:
        """The positions of the trajectories that have a finding at `level`, or at any level."""
        return {finding.trajectory for finding in self.findings if level in (None, finding.level)}

    def beyond_chance(self) -> list[str]:
        """What is wrong with the run as a whole."""
        signs = [
            f"{sign.name}: {sign.count:,} of {sign.total:,}, against "
            f"{sign.control_count:,} of {sign.control_total:,} in the control (p = {sign.p_value:.1g})"
            for sign in self.signs
            if sign.flagged
        ]
        return signs + [str(test) for test in self.tests if test.flagged]

    def evidence(self) -> list[str]:
        """What backs the stamps, and how the draws were tested."""
        words = {
            "digests": "stamps checked against digests",
            "rescoring": "stamps checked by rescoring alone",
            "nothing": "versions not verified",
        }
        lines = [
            f"{text}: {name_versions(versions)}"
            for backing, text in words.items()
            if (versions := [version for version, backed in self.stamps.items() if backed == backing])
        ]
        ways = {"replayed draws": "replayed from their seeds", "surprisal": "tested for calibration"}
        tested = Counter[str]()
        for test in self.tests:
            if test.group == "all" and test.name in ways:
                tested[test.name] += test.tokens
        matched = [f"{name} ({name_versions(versions)})" for name, versions in self.matched.items()]
        if matched:
            lines.insert(0, f"matched by digest: {name_some(matched)}")
        return lines + [f"draws {ways[name]}: {tokens:,} tokens" for name, tokens in tested.items()]

    def summary(self, max_findings: int = 10) -> str:
        lines = [
            f"{self.verdict.upper()}: findings in {len(self.failed()):,} of {len(self.trajectories):,} "
            "trajectories; "
            f"{self.checked_tokens:,} tokens checked, largest logprob error {self.max_error:.2g}"
        ]
        for items, label in ((self.findings, ""), (self.inconclusive, "inconclusive: ")):
            lines += [f"  {label}{item}" for item in items[:max_findings]]
            if len(items) > max_findings:
                lines.append(f"  {label}and {len(items) - max_findings:,} more")
        lines += [f"  beyond chance: {line}" for line in self.beyond_chance()]
        lines += [f"  {line}" for line in (*self.evidence(), *self.caveats)]
        lines += [f"  not checked: {count:,} tokens: {reason}" for reason, count in self.unchecked.items()]
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        max_error = self.max_error
        return {
            "format_version": FORMAT_VERSION,
            "ok": self.ok,
            "verdict": self.verdict,
            "trajectories": len(self.trajectories),
            "checked_tokens": self.checked_tokens,
            "max_error": max_error if math.isfinite(max_error) else None,
            "mean_error": self.mean_error,
            "findings": [asdict(finding) for finding in self.findings],
            "inconclusive": self.inconclusive,
            "unchecked": self.unchecked,
            "signs": [asdict(sign) | {"flagged": sign.flagged} for sign in self.signs],
            "stamps": {str(version): backing for version, backing in self.stamps.items()},
            "tests": [asdict(test) for test in self.tests],
            "caveats": self.caveats,
            "matched": self.matched,
        }

    def to_json(self, indent: int | None = 2) -> str:
        return json.dumps(self.to_dict(), indent=indent, allow_nan=False)

    def __repr__(self) -> str:
        return f"<AuditReport {self.summary()}>"


def name_some(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def name_versions(versions: Sequence[int]) -> str:
    """Such as `version 0 to 3, 7`. The versions are in order."""
    runs = [[v for _, v in run] for _, run in groupby(enumerate(versions), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return "version " + ", ".join(spans[:10]) + (", ..." if len(spans) > 10 else "")


def as_samples(trajectories: Iterable[Trajectory]) -> list[Trajectory]:
    if not isinstance(trajectories, Iterable):
        raise InputError(f"expected a list of trajectories, got {type(trajectories).__name__}")
    samples = list(trajectories)
    for position, sample in enumerate(samples):
        if not isinstance(sample, Trajectory):
            raise InputError(f"item {position} is a {type(sample).__name__}, not a Trajectory")
    return samples
