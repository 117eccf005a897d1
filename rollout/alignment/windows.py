"""Finds runs of tokens whose scores together are too high for chance, though each may be within the tolerance.

This is Fisher's method: the scores of n sound tokens add up to no more than a gamma variable of shape n.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rollout.alignment.evidence import Evidence
from rollout.alignment.noise import TOP_SCORE, Floats, RunNoise

SIZES = (2, 4, 8, 16, 32)

_SUSPICIOUS_SCORE, _SUSPICIOUS_PAIR = 8.0, 10.0
_NOT_NOISE = 1e-6
"""A window that is this unlikely is left out when the noise is learnt."""
_FAULTY_SCORE = 2.5
"""A fault is taken to begin where the scores start to average more than this. A sound token averages under 1."""
_FITTING_SCORE = 1.5
_ROUTED_WEIGHT = 0.75
"""Another expert at one token disturbs those that attend to it, so there misfits come in clusters."""
_ROUTED_TOKENS = 10**9
"""A routed model's windows are judged as strictly as in a run this long. Clusters are far likelier than independent
errors would be, and a short run has too few to learn that from. The soak's small audits test this figure."""


class Alarm(NamedTuple):
    """The tokens `start:end` fit badly. Unless that is `certain`, only a repair that makes them fit proves a fault."""

    start: int
    end: int
    certain: bool


@functools.lru_cache(256)
def threshold(size: int, chance: float) -> float:
    """The sum of scores that `size` sound tokens pass with this chance."""
    sums = torch.arange(0, 20 * size + 100, 0.05, dtype=torch.float64)
    return float(sums[torch.special.gammaincc(torch.tensor(size).double(), sums) < chance][0])


class WindowTest:
    """Learns the noise from `runs`, the scored tokens of each trajectory up to any that is out of tolerance.

    `false_alarms` is the chance that it is certain of an alarm anywhere in those runs, if all are sound.
    """

    def __init__(self, runs: Sequence[Evidence], routed: bool, false_alarms: float) -> None:
        tokens = max(sum(map(len, runs)), _ROUTED_TOKENS if routed else 0)
        self._chance = false_alarms / (len(SIZES) * tokens)
        self._routed, self._weight = routed, _ROUTED_WEIGHT if routed else 1.0
        self.noise = RunNoise.of_quietest(runs)
        starts = [_first(self.noise.scores(run, self._weight), max(self._chance, _NOT_NOISE)) for run in runs]
        sound = [run if alarm is None else run[: alarm[0]] for run, alarm in zip(runs, starts, strict=True)]
        self.noise = self.noise.widened(sound)

    def scan(self, evidence: Evidence, first_bad: int | None) -> Alarm | None:
        """The first alarm in one trajectory. `first_bad` is its first token that is out of tolerance."""
        scored = np.flatnonzero(~np.isnan(evidence["misfit"][: None if first_bad is None else first_bad + 1]))
        scores = self.noise.scores(evidence[scored], self._weight)
        found = _first(scores, self._chance)
        if found is None and first_bad is not None:
            scores[-1] = TOP_SCORE
            found = _onset(scores), len(scores)
        return found and Alarm(int(scored[found[0]]), int(scored[found[1] - 1]) + 1, True)

    def suspect(self, evidence: Evidence, repeated: NDArray[np.bool_]) -> Alarm | None:
        """Two tokens are too few to be certain of. Yet rounding seldom makes both lose their seeded draws, or makes
        one misfit that has `repeated` the id and the very logprob of the token before."""
        lost_draws = np.nan_to_num(self.noise.scores(evidence, 0.0) * evidence["replayed"])
        pairs = (lost_draws[:-1] + lost_draws[1:]) * (np.minimum(lost_draws[:-1], lost_draws[1:]) > 0)
        if len(pairs) and pairs.max() > _SUSPICIOUS_SCORE:
            return Alarm(int(pairs.argmax()), int(pairs.argmax()) + 2, False)
        for at in np.flatnonzero(repeated).tolist():
            if np.nansum(self.noise.scores(evidence[at : at + 2])) > _SUSPICIOUS_SCORE:
                return Alarm(at, at + 1, False)
        if self._routed:  # its windows are so strict that they let swapped neighbours pass
            scores = np.nan_to_num(self.noise.scores(evidence))
            if len(pairs := scores[:-1] + scores[1:]) and pairs.max() > _SUSPICIOUS_PAIR:
                return Alarm(int(pairs.argmax()), int(pairs.argmax()) + 2, False)
        return None

    def fits(self, evidence: Evidence) -> bool:
        """Whether these tokens look sound: the first two, and three quarters of them all."""
        scores = np.sort(self.noise.scores(evidence))
        begins_well = self.noise.scores(evidence[:2], self._weight).max() < TOP_SCORE / 3
        return bool(begins_well and scores[: len(scores) - len(scores) // 4].mean() < _FITTING_SCORE)


def _first(scores: Floats, chance: float) -> tuple[int, int] | None:
    """The onset and the end of the first window to pass its threshold."""
    if not len(over := np.flatnonzero(_excess(scores, chance) > 0)):
        return None
    return _onset(scores[: over[0] + 1]), int(over[0]) + 1


def _excess(scores: Floats, chance: float) -> Floats:
    """For each token, the most by which a window that ends with it passes its threshold."""
    sums = np.concatenate([np.zeros(SIZES[-1]), scores.cumsum()])
    ends = sums[SIZES[-1] :]
    return np.max([ends - sums[SIZES[-1] - size : -size] - threshold(size, chance) for size in SIZES], axis=0)


def _onset(scores: Floats) -> int:
    """Where the high scores at the end most likely begin."""
    gains = (scores[::-1][: SIZES[-1]] - _FAULTY_SCORE).cumsum()
    return len(scores) - 1 - int(gains.argmax())
