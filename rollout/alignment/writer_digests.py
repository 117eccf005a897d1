"""Checks the tokens' digests against each other, the recorded syncs and the snapshots' labels. It reads no weights.

A record's writer belongs to one service, in which a version means one set of weights.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rollout.alignment.given import GivenSource
from rollout.alignment.matching import DigestClaim, claims_of
from rollout.alignment.structure import Flaw
from rollout.protocol.manifest import TAG_LENGTH
from rollout.storage.record import RecordedSync
from rollout.types import Trajectory
from rollout.weights.adapter_format import split_digest


class _Subject(NamedTuple):
    """What can have only one digest: a version's base in one layout, or else one of its adapters."""

    writer: str
    version: int
    tag: str | None
    adapter: str | None


class WriterDigests:
    """Counts the digests that each writer's trajectories have. Those that are of no record have the writer ""."""

    def __init__(self, syncs: Mapping[str, Sequence[RecordedSync]]) -> None:
        self._counts = Counter[tuple[str, DigestClaim, int | None]]()
        """By writer, claim and step."""
        self._syncs: defaultdict[tuple[str, int], list[RecordedSync]] = defaultdict(list)
        for writer, own in syncs.items():
            for sync in own:
                self._syncs[writer, sync.version].append(sync)

    def counting(self, rows: Iterable[tuple[str, Trajectory]]) -> Iterator[tuple[str, Trajectory]]:
        for writer, sample in rows:
            self._counts.update((writer, each, sample.steps.get(each.version)) for each in claims_of(sample))
            yield writer, sample

    def wrong_claims(self, is_right: Callable[[DigestClaim], bool]) -> dict[tuple[str, DigestClaim], str]:
        """Why each is wrong, by writer. The right digest is the sync's, or one that `is_right`, or the commonest."""
        claims: defaultdict[_Subject, defaultdict[str, Counter[DigestClaim]]] = defaultdict(
            lambda: defaultdict(Counter)
        )
        for (writer, claim, _), count in self._counts.items():
            if writer:
                for subject, digest in _subjects(writer, claim.version, claim.digest, claim.adapter).items():
                    claims[subject][digest][claim] += count
        wrong: dict[tuple[str, DigestClaim], str] = {}
        for subject, by_digest in claims.items():
            if right := self._synced(subject):
                against = f"the recorded sync of that version sent {right[0]}"
            elif len(by_digest) > 1:
                ranks = {each: (any(map(is_right, own)), own.total()) for each, own in by_digest.items()}
                right = [max(ranks, key=ranks.__getitem__)]
                against = f"{ranks[right[0]][1]:,} trajectories of the same service have {right[0]}"
            else:
                continue
            of = f"adapter {subject.adapter!r} at " if subject.adapter else ""
            for digest in by_digest.keys() - right:
                detail = (
                    f"the engine read back digest {digest} for {of}version {subject.version}, and {against}"
                )
                wrong |= {(subject.writer, claim): detail for claim in by_digest[digest]}
        return wrong

    def _synced(self, subject: _Subject) -> list[str]:
        syncs = self._syncs.get((subject.writer, subject.version), ())
        sent = (_subjects(subject.writer, sync.version, sync.digest, sync.adapter) for sync in syncs)
        return [digests[subject] for digests in sent if subject in digests]

    def doubts(self, entries: Sequence[GivenSource], matched: Mapping[str, list[int]]) -> list[str]:
        """A line for each snapshot whose version and step were served only with other weights."""
        snapshots: defaultdict[tuple[int | None, int | None], list[GivenSource]] = defaultdict(list)
        for entry in entries:
            snapshots[entry.label.version, entry.label.step].append(entry)
        doubts: dict[str, str] = {}
        for writer, claim, step in self._counts:
            alike = snapshots.get((claim.version, step), [])
            # A step that was done again after a crash has a snapshot, or a recorded sync, of its own.
            if not all(_contradicts(entry, claim.digest) for entry in alike):
                continue
            for entry in alike:
                syncs = self._syncs.get((writer, claim.version), ())
                was_redone = any(_contradicts(entry, sync.digest) for sync in syncs)
                if not was_redone and claim.version not in matched.get(entry.name, ()):
                    place = f"version {claim.version}" + ("" if step is None else f", step {step}")
                    doubts[entry.name] = (
                        f"{entry.name} has the weights of {place}, and the tokens of {place} have digest "
                        f"{claim.digest}: the engines served other weights, or it is of another service and can be "
                        "left out"
                    )
        return list(doubts.values())


def first_wrong(writer: str, sample: Trajectory, wrong: Mapping[tuple[str, DigestClaim], str]) -> Flaw | None:
    """At its first token whose version has one of the `wrong_claims`."""
    stamps = sample._stored("versions")
    flaws = (
        Flaw(stamps.index(claim.version) if claim.version in stamps else 0, "wrong_version", detail)
        for claim in claims_of(sample)
        if (detail := wrong.get((writer, claim)))
    )
    return min(flaws, default=None)


def _subjects(writer: str, version: int, digest: str, adapter: str | None) -> dict[_Subject, str]:
    """The parts of a digest. A sample with images has another tag, since its digest covers the vision tower too."""
    base, own = split_digest(digest)
    subjects = _Subject(writer, version, base[:TAG_LENGTH], None), _Subject(writer, version, None, adapter)
    return {subject: part for subject, part in zip(subjects, (base, own), strict=True) if part}


def _contradicts(snapshot: GivenSource, digest: str) -> bool:
    """Whether its label has another digest for the same tensors."""
    theirs = _subjects("", 0, digest, None)
    stated = filter(None, (snapshot.label.digest, snapshot.label.image_digest))
    return any(
        theirs.get(subject, part) != part
        for each in stated
        for subject, part in _subjects("", 0, each, None).items()
    )
