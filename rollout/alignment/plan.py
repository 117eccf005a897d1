"""Plans which version must read which tokens to reproduce a trajectory. It needs no model."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np

from rollout.sampling import sample_seed
from rollout.types import ENVIRONMENT_VERSION, Trajectory, Turn

CONTRAST = 32
"""Tokens on each side of a version change that are also scored by the other side's weights."""


@dataclass
class Leg:
    """The tokens `start:end`, which one `version` sampled.

    That version scores `low:high`, which may reach into the neighbouring legs.
    """

    version: int
    start: int
    end: int
    low: int
    high: int
    expected: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))
    """The logprobs of `low:high`, once they are scored. NaN where there is no score."""
    bad: np.ndarray = field(default_factory=lambda: np.empty(0, np.bool_))
    evidence: np.ndarray = field(default_factory=lambda: np.empty(0))
    """A row of `evidence.COLUMNS` for each of them."""
    wrong_detail: tuple[int, str] | None = None
    """The first of `start:end` whose untruncated logprob, top logprobs or kept ids are wrong, and how."""
    strays: tuple[int, int] = (0, 0)
    """How many of the replayed experts its own routers would not have picked, and how many were replayed."""
    is_context: bool = False
    """It scores nothing, and only computes KV up to `end` for the legs after it. Another chain has its tokens."""

    @property
    def scored(self) -> bool:
        return len(self.expected) > 0

    def add_strays(self, strays: int, total: int) -> None:
        self.strays = self.strays[0] + strays, self.strays[1] + total

    def window(self, start: int, end: int) -> slice:
        return slice(start - self.low, end - self.low)


@dataclass(eq=False)
class Chain:
    """The legs that share one KV cache. The first leg computes its whole context, and later legs inherit it.

    The step that samples token i also computes the KV of token i - 1. So the last token before a pause
    gets its KV from the new weights.
    """

    sample: Trajectory
    legs: list[Leg]
    sure_until: int | None = None
    """From this token on, it is unknown which version computed the KV, so a mismatch proves nothing."""
    problem: tuple[int, str, str] | None = None
    """The index, kind and detail of something that only loading the model revealed."""


def turn_at(sample: Trajectory, index: int) -> Turn:
    return next(turn for turn in spans(sample) if turn.start <= index < turn.end)


def seed_of(sample: Trajectory, turn: Turn) -> int | None:
    """The seed that a turn was drawn with, if it is known. A trajectory records that of its first turn.

    Another turn's follows from its sampling's seed and the trajectory's indices, if those still give the first.
    """
    first, own, indices = sample.sampling.seed, turn.sampling.seed, (sample.prompt_index, sample.sample_index)
    if own == first:
        return sample.seed
    if own is None or first is None or sample_seed(first, *indices) != sample.seed:
        return None
    return sample_seed(own, *indices)


def version_starts(sample: Trajectory, length: int) -> list[int]:
    """The first token of each run of one version, among the first `length`."""
    stamps = np.asarray(sample.versions[:length])
    return [0, *(np.flatnonzero(stamps[1:] != stamps[:-1]) + 1).tolist()] if len(stamps) else []


def spans(sample: Trajectory) -> list[Turn]:
    """The runs of sampled tokens, each with its sampling."""
    if sample.turns:
        return sample.turns
    found, start = [], 0
    if ENVIRONMENT_VERSION not in sample.versions:
        return [Turn(0, len(sample.versions), sample.sampling)]
    for observed, run in groupby(sample.versions, lambda version: version == ENVIRONMENT_VERSION):
        end = start + len(list(run))
        if not observed:
            found.append(Turn(start, end, sample.sampling))
        start = end
    return found


def plan(sample: Trajectory, length: int, contrast: int = CONTRAST) -> list[Chain]:
    """The chains that cover the first `length` tokens."""
    rebuilt, kept, paused = set(), set(), set()
    if sample.stale_kv:
        rebuilt = {resume.index for resume in sample.resumes if resume.recomputed}
        rebuilt |= {turn.start for turn in spans(sample)}  # each turn is a new request
        kept = {resume.index for resume in sample.resumes if not resume.recomputed}
        paused = {resume.index for resume in sample.resumes if resume.cause == "pause"}

    inherited = dict(sample.kept_kv)
    chains: list[Chain] = []
    legs: list[Leg] = []
    count = min(length, len(sample.versions))
    starts = sorted({*version_starts(sample, count), *(index for index in rebuilt if 0 <= index < count)})
    for index, end in pairwise([*starts, count]):
        if (version := sample.versions[index]) == ENVIRONMENT_VERSION:
            continue
        if legs and version == legs[-1].version and index not in rebuilt:
            legs[-1].end = legs[-1].high = end
            continue
        leg = Leg(version, index, end, index, end)
        if index in inherited:
            edge = inherited[index] - (len(sample.prompt_ids) - 1)
            # Its run's earlier turns may be in another trajectory.
            unsure = not chains or chains[-1].sure_until is not None or index in paused
            earlier = _context(chains[-1].legs, edge) if chains else []
            if earlier and earlier[-1].version == version:
                earlier.pop()
            last = chains[-1].legs if chains else []
            if not unsure and last[-1].version == version and _ends(earlier) == _ends(last[:-1]):
                legs[-1].end = legs[-1].high = end  # the same weights computed the same KV again
                continue
            chains.append(Chain(sample, [*earlier, leg], index if unsure else None))
        elif not legs or not sample.stale_kv or index in rebuilt:
            # A pause that keeps KV may land in a prefill or a recomputation, at an unrecorded place.
            same_weights = bool(legs) and legs[-1].version == version
            unsure = index in kept | paused and not same_weights
            chains.append(Chain(sample, [leg], index if unsure else None))
        else:
            chains[-1].legs.append(leg)
            if index not in kept and chains[-1].sure_until is None:
                chains[-1].sure_until = index
        legs.append(leg)

    if sample.stale_kv and length == len(sample.versions) and not _explains_staleness(chains):
        for chain in chains:
            chain.sure_until = chain.legs[0].start
    first_legs = {id(chain.legs[0]) for chain in chains}
    for before, after in pairwise(legs):
        if before.version != after.version and contrast:
            before.high = min(after.end, after.start + contrast)
            if id(after) in first_legs:
                after.low = max(before.start, before.end - contrast)
    return chains


def _context(legs: list[Leg], edge: int) -> list[Leg]:
    """Legs that compute the KV which these left, up to `edge`. That is where the prefix cache's last block ended."""
    context: list[Leg] = []
    for leg in legs:
        if context and context[-1].end == edge:
            break
        if context and context[-1].version == leg.version:
            context.pop()
        end = min(leg.end, edge)
        context.append(Leg(leg.version, end, end, end, end, is_context=True))
    return context


def _ends(legs: list[Leg]) -> list[tuple[int, int]]:
    return [(leg.version, leg.end) for leg in legs]


def _explains_staleness(chains: list[Chain]) -> bool:
    return any(len(chain.legs) > 1 or chain.sure_until is not None for chain in chains)
