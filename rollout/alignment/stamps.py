"""Checks each token's version by exact evidence, and says what backs the stamps where there is none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from rollout.alignment.digests import GivenDigests
from rollout.alignment.plan import Chain, plan
from rollout.alignment.report import Backing
from rollout.alignment.separation import Separation
from rollout.alignment.structure import Flaw
from rollout.models.layout import FLOATS
from rollout.sync.manifest import TAG_LENGTH
from rollout.types import ENVIRONMENT_VERSION, Trajectory

_NEIGHBOUR_TOKENS = 1024
_KIND = "wrong_version"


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
    for version in dict.fromkeys(stamps) if sample.digests else ():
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
    for at, (before, after) in enumerate(pairwise(stamps), 1):
        if before != after and at not in edges and ENVIRONMENT_VERSION not in (before, after):
            # If the change came late, the first wrong stamp is at the resume before it.
            idle = [i for i in resumed if 0 < i < length and stamps[i] == stamps[i - 1] in (before, after)]
            first = min(at, min(idle, key=lambda index: abs(index - at), default=at))
            return Flaw(
                first, _KIND, f"version {before} changes to {after} at token {at}, where nothing was resumed"
            )
    unused = sorted(sample.digests.keys() - set(stamps))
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
    order = ("nothing", "rescoring", "digests")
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
            found[version] = min(found.get(version, backed), backed, key=order.index)
    return dict(sorted(found.items()))
