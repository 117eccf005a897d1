"""Estimates from a run how noisy its engine is, and so how unusual each token is.

A token has two errors, the `misfit` of its logprob and the `margin` of its draw. The **score** of an error is minus
the log of the chance that a sound token has one so large. That chance is overstated on purpose, since neighbouring
tokens are not independent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from rollout.alignment.evidence import Evidence, joined

TOP_SCORE = 10.0
"""One token cannot count for more. Rounding at a cut or in a router can make any single error large."""

Floats = NDArray[np.floating]

_BLOCK = 8
_LEAST_SCALE = 1e-5
_LEAST_SHARE = 1 / 16
"""Of the dtype's usual noise. A reference that rounds as the engine does agrees to the bit, until it does not."""
_SPREADS, _SHAPE = {"misfit": 1.5, "margin": 3.0}, 6
"""The least that each error's distribution is taken to be: a Lomax of this many scales, and this shape."""
_TAIL_POINTS = 10
"""The run's own distribution is used up to its tenth largest error, and falls as a square from there."""
_TAIL_ROOM = 1.25


def logit_gaps(runs: Sequence[Evidence]) -> Floats:
    """The residuals in logits, of the tokens that are uncertain enough to show one."""
    return np.concatenate([np.abs(run["residual"] / run["leverage"])[run["chance"] < 0.95] for run in runs])


@dataclass(frozen=True)
class RunNoise:
    """The errors of a run's sound tokens."""

    scale: float
    """A typical error."""
    seen: Mapping[str, Floats] = field(default_factory=dict)
    """Each error of the tokens that were taken to be sound, in order of size."""

    @classmethod
    def of_quietest(cls, runs: Sequence[Evidence]) -> RunNoise:
        """From the quietest quarter of the run, so that faults in most of it do not pass for noise."""
        gaps, most = logit_gaps(runs), float(np.median(joined(runs, "usual")["usual"]))
        if not (count := len(gaps) // _BLOCK):
            return cls(most)
        blocks = gaps[: count * _BLOCK].reshape(count, _BLOCK).mean(1)
        # The lower quartile of such means lies about a quarter below their mean, and is unsure if there are few.
        scale = float(np.quantile(blocks, 0.25)) * (1.3 + 1 / count)
        return cls(min(max(scale, most * _LEAST_SHARE), most))

    def widened(self, sound: Sequence[Evidence]) -> RunNoise:
        """Also allow for whatever tails these tokens have."""
        if len(evidence := joined(sound, *_SPREADS)) < 10 * _TAIL_POINTS:
            return self
        return replace(self, seen={name: np.sort(evidence[name]) for name in _SPREADS})

    def scores(self, evidence: Evidence, misfit_weight: float = 1.0) -> Floats:
        """Each token's higher score. NaN for a token that was not scored."""
        return np.maximum(misfit_weight * self._score(evidence, "misfit"), self._score(evidence, "margin"))

    def _score(self, evidence: Evidence, name: str) -> Floats:
        errors = evidence[name]
        chance = (1 + errors.astype(np.float64) / (_SPREADS[name] * _SHAPE * self.scale)) ** -_SHAPE
        if (seen := self.seen.get(name)) is not None:
            errors, knee = errors / np.float32(_TAIL_ROOM), max(seen[-_TAIL_POINTS], np.float32(_LEAST_SCALE))
            share = 1 - np.searchsorted(seen, np.minimum(errors, knee)) / len(seen)
            chance = np.maximum(chance, share * (knee / np.maximum(errors, knee)) ** 2)
        return -np.log(np.maximum(chance, np.exp(-TOP_SCORE)))
