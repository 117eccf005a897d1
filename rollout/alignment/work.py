"""The audit's state for one trajectory: what rescoring said of each token, and which of them to explain."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import xxhash

from rollout.alignment import evidence
from rollout.alignment.diagnose import FailedSample
from rollout.alignment.evidence import Evidence
from rollout.alignment.plan import CONTRAST, Chain, Leg, plan, spans
from rollout.alignment.stamps import Separation
from rollout.alignment.structure import Flaw, inspect
from rollout.alignment.tolerance import FLOAT32
from rollout.alignment.windows import Alarm, WindowTest
from rollout.types import ENVIRONMENT_VERSION, Trajectory, Turn

_NO_WEIGHTS = "the weights of their version were not given"
_NO_OLDER_WEIGHTS = "they attended to stale KV from a version whose weights were not given"
_OPEN_HISTORY = "they attended to stale KV whose history the trajectory does not record"
_UNREADABLE = "they follow a structural fault"


@dataclass
class Work:
    """The arrays have an entry for each token."""

    sample: Trajectory
    flaw: Flaw | None
    length: int
    """How many leading tokens can be rescored."""
    chains: list[Chain]
    errors: np.ndarray
    expected: np.ndarray
    bad: np.ndarray
    evidence: Evidence
    windows: WindowTest | None = None
    """Set in low precision, where the tolerance alone is too wide."""

    @classmethod
    def start(cls, sample: Trajectory, context: int, contrast: bool) -> Work:
        """With `contrast`, the tokens around a change of version are scored by both versions."""
        flaw, length = inspect(sample, context)
        count, chains = len(sample.token_ids), plan(sample, length, CONTRAST if contrast else 0)
        blank = np.full(count, np.nan, np.float32)
        return cls(
            sample, flaw, length, chains, blank, blank.copy(), np.zeros(count, bool), evidence.blank(0)
        )

    @property
    def legs(self) -> list[Leg]:
        return [leg for chain in self.chains for leg in chain.legs if not leg.is_context]

    @property
    def content(self) -> bytes:
        """A hash of the ids that can be rescored, with their prompt."""
        parts = (self.sample.prompt_ids, self.sample.token_ids[: self.length]) if self.length else ()
        return xxhash.xxh3_128_digest(b"".join(np.asarray(part, np.int64).tobytes() for part in parts))

    @property
    def coarse(self) -> bool:
        """Whether the engine or the reference computed in low precision."""
        return bool((self.evidence["usual"] > 2 * FLOAT32.base).any())

    @property
    def first_bad(self) -> int | None:
        return int(self.bad.argmax()) if self.bad.any() else None

    def collect(self, separation: Separation) -> None:
        """Takes over the legs' evidence, so that a run's is never held twice."""
        self.evidence = evidence.blank(len(self.errors))
        for chain in self.chains:
            if chain.problem:
                self.length = min(self.length, chain.problem[0])
                if self.flaw is None or chain.problem[0] <= self.flaw.at:
                    self.flaw = Flaw(*chain.problem)
            for leg in chain.legs:
                if leg.scored:
                    own, span = leg.window(leg.start, leg.end), slice(leg.start, leg.end)
                    self.expected[span], self.bad[span] = leg.expected[own], leg.bad[own]
                    self.evidence[span], leg.evidence = leg.evidence[own], evidence.blank(0)
        reported = np.asarray(self.sample.logprobs[: self.length], np.float32)
        self.errors[: self.length] = np.abs(self.expected[: self.length] - reported)
        for before, after in pairwise(self.legs):
            self.contrast(before, after, separation)
            self.contrast(after, before, separation)

    def contrast(self, owner: Leg, other: Leg, separation: Separation) -> None:
        """Count the tokens of `owner` that the version of `other` has scored too."""
        sound = self.length if self.first_bad is None else self.first_bad
        start, end = max(owner.start, other.low), min(owner.end, other.high, sound)
        if other.scored and start < end:
            window = other.window(start, end)
            others = np.abs(other.expected[window] - np.asarray(self.sample.logprobs[start:end], np.float32))
            separation.add(owner.version, other.version, self.errors[start:end], others, other.bad[window])

    def sound_turns(self, end: int | None) -> Iterator[tuple[Turn, Evidence]]:
        """The scored tokens before `end`, leaving out those whose KV may have come from unknown weights."""
        usable = ~np.isnan(self.evidence["misfit"])
        usable[self.length if end is None else min(end, self.length) :] = False
        for chain in self.chains:
            if chain.sure_until is not None:
                usable[chain.sure_until : chain.legs[-1].end] = False
        if usable.any():
            for turn in spans(self.sample):
                if (chosen := usable[turn.start : turn.end]).any():
                    tokens = self.evidence[turn.start : turn.end]
                    yield turn, tokens if chosen.all() else tokens[chosen]

    def case(self) -> FailedSample | None:
        """The mismatch to explain, unless a structural flaw comes first."""
        at = self.first_bad
        alarm = None if at is None else Alarm(at, at + 1, True)
        if self.windows is not None:
            alarm = self.windows.scan(self.evidence, at) or self.windows.suspect(
                self.evidence, self._repeated()
            )
        if alarm is None:
            return None
        if self.flaw and self.flaw.at <= alarm.start and self.flaw.kind not in ("overrun", "falling_version"):
            return None
        chain = next(chain for chain in self.chains if chain.legs[-1].end >= alarm.end)
        known = chain.sure_until is None or alarm.end <= chain.sure_until
        if not known and not alarm.certain:
            return None
        arrays = self.expected, self.errors, self.bad, self.evidence
        return FailedSample(self.sample, self.length, *arrays, alarm, alarm.start, known, self.windows)

    def _repeated(self) -> np.ndarray:
        """Which tokens have the id and the logprob of the one before, and are not certainties."""
        rows = np.array(
            [self.sample.token_ids[: self.length], self.sample.logprobs[: self.length]], np.float64
        )
        return np.append(False, (rows[:, 1:] == rows[:, :-1]).all(0) & (rows[1, 1:] < -1e-3))

    def forget(self, alarm: Alarm) -> None:
        """Count the alarm's tokens, and the rest of their chain, as unchecked."""
        end = next(chain.legs[-1].end for chain in self.chains if chain.legs[-1].end >= alarm.end)
        span = slice(alarm.start, end)
        self.expected[span] = self.errors[span] = np.nan
        self.bad[span], self.evidence[span] = False, evidence.blank(1)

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
