"""Divides a run into parts that are audited apart. Within a part, a version means one set of weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from rollout.alignment.adapters import VersionWeights
from rollout.alignment.given import GivenWeights
from rollout.alignment.matching import Match, Matcher, claims_of, versions_of
from rollout.alignment.recorded import size_of
from rollout.storage.record import length_of
from rollout.types import Trajectory

ROUND_BYTES = 512 << 20
"""Of the trajectories of a path that are rescored together, with their results. Each round loads its versions anew."""
_UNSCORED_BYTES = 16 << 20
_RESULT_BYTES = 100
"""For each token."""


@dataclass(eq=False)
class RunPart:
    """Some trajectories, and the weights of their versions."""

    positions: list[int] = field(default_factory=list)
    samples: list[Trajectory] = field(default_factory=list)
    contexts: list[list[int]] = field(default_factory=list)
    """For each, a cell with a lower bound on its engine's context, which later trajectories may raise."""
    matches: dict[int, Match | None] = field(default_factory=dict)
    weights: VersionWeights = field(default_factory=dict)


@dataclass
class AuditRound:
    """The parts that are in memory at once."""

    parts: list[RunPart]
    false_alarms: float
    """The share of the run's chance of a false alarm that each of them gets. All the shares add up to 1."""


def divide(
    rows: Iterable[tuple[str, Trajectory]], given: GivenWeights, matcher: Matcher | None, bounded: bool
) -> Iterator[AuditRound]:
    """Each of `rows` has its writer's id. With no `matcher`, the weights go by version."""
    numbered = {version: entry.load for version, entry in (given.by_version or {}).items()}
    longest: defaultdict[Hashable, list[int]] = defaultdict(lambda: [0])
    scored, unscored = _NextRound(), _NextRound()
    rounds = 0
    for position, (writer, sample) in enumerate(rows):
        if matcher is None:
            matches, kind, engines = dict[int, Match | None](), tuple[Hashable, ...](), (writer, "")
            has_weights = not bounded or not versions_of(sample).isdisjoint(numbered)
        else:
            matches, claims = matcher.match(sample), claims_of(sample)
            kind = sample.adapter, sample.dtype, sample.quantization, frozenset(claim.tag for claim in claims)
            # A writer has one service. With no writer, only equal weights show that the engines were the same.
            engines, has_weights = (writer, "" if writer else str(claims[-1:])), any(matches.values())
        pending = scored if has_weights else unscored
        part = pending.add(position, sample, kind, matches if has_weights else {})
        part.contexts.append(context := longest[engines])
        context[0] = max(context[0], _length_if_whole(sample))
        if has_weights and matcher is None:
            part.weights = numbered
        if bounded and scored.size >= ROUND_BYTES:
            rounds += 1
            yield scored.take(1 / rounds / (rounds + 1))  # how many will follow is not known
        if bounded and unscored.size >= _UNSCORED_BYTES:
            yield unscored.take(0)
    yield unscored.take(0)
    yield scored.take(1 / (rounds + 1))


class _NextRound:
    """The parts of the next round."""

    def __init__(self) -> None:
        self._parts: defaultdict[Hashable, list[RunPart]] = defaultdict(list)
        self.size = 0

    def add(
        self, position: int, sample: Trajectory, kind: Hashable, matches: dict[int, Match | None]
    ) -> RunPart:
        """To the latest part of its kind in which none of its versions means other weights."""
        parts = self._parts[kind]
        fitting = (p for p in reversed(parts) if all(p.matches.get(v, m) == m for v, m in matches.items()))
        if (part := next(fitting, None)) is None:
            parts.append(part := RunPart())
        part.matches |= matches
        part.positions.append(position)
        part.samples.append(sample)
        self.size += size_of(sample) + _RESULT_BYTES * len(sample._stored("token_ids"))
        return part

    def take(self, false_alarms: float) -> AuditRound:
        parts = [part for alike in self._parts.values() for part in alike]
        for part in parts:
            part.weights = part.weights or {v: match.source for v, match in part.matches.items() if match}
        self._parts.clear()
        self.size = 0
        return AuditRound(parts, false_alarms / max(len(parts), 1))


def _length_if_whole(sample: Trajectory) -> int:
    """The context was at least as long as a sample that met its budget exactly."""
    is_whole = not sample.turns and len(sample._stored("token_ids")) == sample.sampling.max_tokens
    return length_of(sample) if is_whole else 0
