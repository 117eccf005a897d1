"""Checks that rescoring can tell two versions apart. If it cannot, only digests can show a wrong stamp."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

_SIGMAS = 4.0
_DUST = 1e-5  # a different batch shape alone moves an fp32 logprob by nearly this much


@dataclass
class _Tally:
    """Tokens of one version, scored by their own weights and by another version's."""

    tokens: int = 0
    own_fits_better: int = 0
    other_fits_better: int = 0
    refuted: int = 0
    """Tokens that would be findings under the other version."""

    def __add__(self, other: _Tally) -> _Tally:
        return _Tally(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def sigmas(self) -> float:
        """A sign test, which pools many differences that are each within the tolerance."""
        votes = self.own_fits_better + self.other_fits_better
        return (self.own_fits_better - self.other_fits_better) / math.sqrt(votes) if votes else 0.0


class Separation:
    """Pools the evidence of all trajectories, for each pair of versions that scored the same tokens."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[int, int], _Tally] = defaultdict(_Tally)

    def add(self, stamped: int, other: int, own: np.ndarray, others: np.ndarray, refuted: np.ndarray) -> None:
        """`own` and `others` are the errors of the same tokens under the two versions."""
        both = np.isfinite(own) & ~np.isnan(others)
        if both.any():
            gain = others[both] - own[both]
            self._tallies[stamped, other] += _Tally(
                len(gain), int((gain > _DUST).sum()), int((gain < -_DUST).sum()), int(refuted[both].sum())
            )

    def versions(self) -> set[int]:
        """Those that were compared with another."""
        return {version for pair in self._tallies for version in pair}

    def doubted(self) -> set[int]:
        return {version for pair in self.doubts() for version in pair}

    def doubts(self) -> dict[tuple[int, int], str]:
        """For each pair of versions that rescoring did not tell apart, why."""
        found = {}
        for old, new in sorted({(min(pair), max(pair)) for pair in self._tallies}):
            sides = {pair: self._tallies.get(pair, _Tally()) for pair in ((old, new), (new, old))}
            total = sum(sides.values(), _Tally())
            if wrong := [pair for pair, tally in sides.items() if tally.sigmas <= -_SIGMAS]:
                stamped, other = wrong[0]
                found[old, new] = (
                    f"tokens of version {stamped} are within tolerance, but fit version {other} better: the "
                    "stamps are wrong, or the sync had no effect"
                )
            elif not total.refuted and total.sigmas < _SIGMAS:
                found[old, new] = (
                    f"versions {old} and {new} score closer than the noise on {total.tokens:,} tokens, so a "
                    "wrong stamp could not be seen"
                )
        return found
