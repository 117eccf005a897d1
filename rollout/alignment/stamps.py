"""Checks each token's version by exact evidence, and says what backs the stamps where there is none."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollout.alignment.digests import GivenDigests
from rollout.alignment.plan import Chain, plan, version_starts
from rollout.alignment.report import Backing
from rollout.alignment.structure import Flaw
from rollout.models.layout import FLOATS
from rollout.protocol.manifest import TAG_LENGTH
from rollout.types import ENVIRONMENT_VERSION, Trajectory

_NEIGHBOUR_TOKENS = 1024
_KIND = "wrong_version"
_SIGMAS = 4.0
_DUST = 1e-5  # a different batch shape alone moves an fp32 logprob by nearly this much


def wanted_digests(samples: Iterable[Trajectory]) -> dict[int, dict[str, str]]:
    """For `GivenDigests`. A digest is computed for every version in each layout, so that a wrong one can be named."""
    layouts, versions = dict[str, str](), set[int]()
    for sample in samples:
        versions.update(sample.digests, sample.versions if sample.digests else ())
        if sample.dtype in FLOATS:
            layouts |= {digest[:TAG_LENGTH]: sample.dtype for digest in sample.digests.values()}
    return dict.fromkeys(versions, layouts)


def wrong_digest(sample: Trajectory, length: int, given: GivenDigests) -> Flaw | None:
    """The first token whose version has no digest in the trajectory, or another than the given weights have."""
    stamps = sample.versions[:length]
    if not sample.digests:
        return None
    for version in dict.fromkeys(stamps[at] for at in version_starts(sample, length)):
        if version == ENVIRONMENT_VERSION:
            continue
        if (claimed := sample.digests.get(version)) is None:
            known = ", ".join(map(str, sample.digests))
            detail = f"it is stamped with version {version}, and its engines read back only version {known}"
            return Flaw(stamps.index(version), _KIND, detail)
        if (ours := given.of(version, claimed)) not in (None, claimed):
            detail = f"the engine read back digest {claimed} for version {version}, and the given weights have {ours}"
            if other := [number for (number, _), digest in given.found.items() if digest == claimed]:
                detail += f"; the engine's is that of the weights given for version {other[0]}"
            return Flaw(stamps.index(version), _KIND, detail)
    return None


def misplaced_change(sample: Trajectory, length: int) -> Flaw | None:
    """The scheduler records each resume, and only there can the version change. That pins each stamp to its token."""
    if not sample.digests:
        return None
    stamps, resumed = sample.versions[:length], {resume.index for resume in sample.resumes}
    edges = resumed | {turn.start for turn in sample.turns}
    starts = version_starts(sample, length)
    for at in starts[1:]:
        before, after = stamps[at - 1 : at + 1]
        if at not in edges and ENVIRONMENT_VERSION not in (before, after):
            # If the change came late, the first wrong stamp is at the resume before it.
            idle = [i for i in resumed if 0 < i < length and stamps[i] == stamps[i - 1] in (before, after)]
            first = min(at, min(idle, key=lambda index: abs(index - at), default=at))
            return Flaw(
                first, _KIND, f"version {before} changes to {after} at token {at}, where nothing was resumed"
            )
    unused = sorted(sample.digests.keys() - {stamps[at] for at in starts})
    idle = [i for i in sorted(resumed) if 0 < i < length and stamps[i] == stamps[i - 1]]
    if unused and idle and length == len(sample.versions) and max(edges) < length:
        first = 0 if unused[0] < stamps[0] else idle[-1]
        return Flaw(
            first, _KIND, f"an engine sampled some of it with version {unused[0]}, which no token has"
        )
    return None


def under_neighbours(
    samples: Iterable[tuple[int, Trajectory]], given: Collection[int]
) -> list[tuple[int, Chain]]:
    """Some samples of one version each, by position, to be scored by the given versions on either side of theirs."""
    chains, tokens = [], defaultdict[int, int](int)
    for position, sample in samples:
        if (
            len(stamps := set(sample.versions)) != 1
            or sample.stale_kv
            or (version := min(stamps)) not in given
        ):
            continue
        if tokens[version] < _NEIGHBOUR_TOKENS:
            tokens[version] += (length := len(sample.versions))
            below, above = [v for v in given if v < version], [v for v in given if v > version]
            others = [
                replace(sample, versions=[v] * length) for v in (*sorted(below)[-1:], *sorted(above)[:1])
            ]
            chains += [(position, plan(other, length)[0]) for other in others]
    return chains


def backing(
    samples: Sequence[tuple[Trajectory, set[int], set[int]]],
    given: Mapping[str | None, GivenDigests],
    separation: Separation,
) -> dict[int, Backing]:
    """What backs each version's stamps. Each sample comes with its versions, and those rescored in full precision."""
    found: dict[int, Backing] = {}
    doubted, told_apart = separation.doubted(), separation.versions()
    for sample, versions, precise in samples:
        for version in versions:
            # A stamp that its own trajectory's digests contradict is a finding, and so has been checked.
            claimed = sample.digests.get(version)
            backed: Backing = "nothing"
            if sample.digests and (claimed is None or given[sample.adapter].of(version, claimed)):
                backed = "digests"
            elif version not in doubted and (version in precise or version in told_apart):
                backed = "rescoring"
            found[version] = weaker(found.get(version, backed), backed)
    return dict(sorted(found.items()))


def weaker(one: Backing, other: Backing) -> Backing:
    return min(one, other, key=("nothing", "rescoring", "digests").index)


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
    """Pools the evidence of all trajectories, for each pair of versions that scored the same tokens.

    Where rescoring cannot tell two versions apart, only digests can show a wrong stamp.
    """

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
