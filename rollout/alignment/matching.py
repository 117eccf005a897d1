"""Finds, among the given weights, those that have the digests which a trajectory carries.

Versions start again with each service, so only a digest says which weights a number meant.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from rollout.alignment.adapters import BaseAndAdapter
from rollout.alignment.digests import GivenDigests
from rollout.alignment.given import GivenSource, GivenWeights
from rollout.alignment.reference import WeightSource, check_scorable, load_checkpoint
from rollout.alignment.report import name_some, name_versions
from rollout.errors import InputError, RolloutError, WeightsError, one_line
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from rollout.models.layout import FLOATS
from rollout.models.wrappers import BaseLayers, unwrap
from rollout.protocol.manifest import TAG_LENGTH
from rollout.sources.lora import LoraFolder, LoraModel, has_lora, is_adapter_folder
from rollout.types import ENVIRONMENT_VERSION, Trajectory
from rollout.weights.adapter_format import split_digest


class DigestClaim(NamedTuple):
    """What a trajectory says of the weights of one of its versions."""

    version: int
    digest: str
    adapter: str | None
    dtype: str | None
    quantization: str | None

    @property
    def tag(self) -> str:
        return self.digest[:TAG_LENGTH]


def claims_of(sample: Trajectory) -> list[DigestClaim]:
    return [
        DigestClaim(*each, sample.adapter, sample.dtype, sample.quantization)
        for each in sample.digests.items()
    ]


def versions_of(sample: Trajectory) -> set[int]:
    return set(sample._stored("versions")) - {ENVIRONMENT_VERSION}


class Match(NamedTuple):
    """The given weights that have a digest."""

    base: GivenSource
    alone: bool = False
    """`base` is a PEFT model, and the digest is of it without its LoRA."""
    adapter: GivenSource | None = None

    @property
    def source(self) -> WeightSource | BaseAndAdapter:
        if self.adapter is (self.base if self.alone else None):
            return self.base.load
        return BaseAndAdapter(self.base.load, self.adapter.load if self.adapter else None, self.alone)


class Matcher:
    """Computes each digest once. A snapshot is read only if the digest that it states is wanted."""

    def __init__(self, given: GivenWeights) -> None:
        self._given = given
        self._computers: dict[str | None, GivenDigests] = {}
        """By quantization."""
        self._bases: dict[tuple[GivenSource, str], dict[str, bool]] = {}
        """By layout tag: an entry's digests, each with `Match.alone`."""
        self._adapters: dict[tuple[GivenSource, str, str], str | None] = {}
        self._matches: dict[DigestClaim, Match | None] = {}
        self._obstacles: dict[GivenSource, str] = {}
        self._changed: dict[GivenSource, str] = {}
        self._unreadable: dict[GivenSource, str] = {}
        """Folders that a search found, and that have a `config.json` and no model that loads."""
        self._used: defaultdict[GivenSource, set[int]] = defaultdict(set)
        self._named_bases = [GivenSource(name, partial(str, name)) for name in _named_bases(given.entries)]
        self._other_service: set[int] = set()
        """Versions of a mapping for which some trajectories had other weights."""
        self._without_digests = 0

    def match(self, sample: Trajectory) -> dict[int, Match | None]:
        """For each version that it has a digest of, or else a token."""
        found: dict[int, Match | None] = dict.fromkeys(versions_of(sample))
        self._without_digests += bool(found) and not sample.digests
        for claim in claims_of(sample):
            found[claim.version] = match = self._as_given(claim)
            if match is not None:
                for entry in filter(None, (match.base, match.adapter)):
                    self._used[entry].add(claim.version)
        numbered = self._given.by_version or {}
        self._other_service.update(v for v, match in found.items() if match is None and v in numbered)
        return found

    def spans_services(self, rows: Iterable[tuple[str, Trajectory]]) -> bool:
        """Whether a mapping cannot say what each of their versions meant, since they come from several services.

        One version with two digests shows that, unless both are of given weights and sampled in among each other,
        as when a sample has its neighbour's stamp. Each row has its writer's id, and a writer has only one service.
        """
        times: dict[DigestClaim, tuple[float, float]] = {}
        meanings: defaultdict[tuple[Any, ...], defaultdict[str, set[str]]] = defaultdict(
            lambda: defaultdict(set)
        )
        for writer, sample in rows:
            began = [timing.began_at for timing in sample.timings if timing.began_at]
            for claim in claims_of(sample):
                first, last = times.get(claim, (math.inf, -math.inf))
                times[claim] = min([first, *began]), max([last, *began])
                base, adapter = split_digest(claim.digest)
                meanings[claim.version, claim.tag if sample.images else None][writer].add(base)
                meanings[claim.version, "adapter", claim.adapter][writer].add(adapter)
        doubled = {
            key[0]
            for key, by_writer in meanings.items()
            if len(by_writer.get("", ())) > 1 or not set.intersection(*by_writer.values())
        }
        disputed = [claim for claim in times if claim.version in doubled]
        if not all(self._find(claim, None) for claim in disputed):
            return True
        if not (odd := [times[claim] for claim in disputed if not self._as_given(claim)]):
            return False
        # Two services may start from one checkpoint.
        usual = [span for claim, span in times.items() if claim.version and self._as_given(claim)] or [
            span for claim, span in times.items() if self._as_given(claim)
        ]
        (odd_first, odd_last), (first, last) = map(_extent, (odd, usual))
        is_timed = math.isfinite(odd_first) and math.isfinite(first)
        return is_timed and (odd_first > last or odd_last < first)

    def is_mapped(self, claim: DigestClaim) -> bool:
        """Whether a mapping has these weights under the claim's version."""
        return self._given.by_version is not None and self._as_given(claim) is not None

    def matched(self) -> dict[str, list[int]]:
        return {entry.name: sorted(versions) for entry, versions in self._used.items()}

    def remarks(self, some_lack_weights: bool) -> tuple[list[str], list[str]]:
        """Why the audit is inconclusive, even if it may skip versions, and its caveats."""
        doubts, caveats = list(self._changed.values()), list[str]()
        if self._given.by_version is not None:
            if self._other_service:
                doubts.append(
                    f"some trajectories of {name_versions(sorted(self._other_service))} had other weights than those "
                    "given, as after a restart of the service, and were not rescored: give all the weights as a list"
                )
            return doubts, caveats
        if self._without_digests:
            caveats.append(
                f"{self._without_digests:,} trajectories have no digests to match: give their weights by version"
            )
        used = {
            digest for claim, match in self._matches.items() if match for digest in split_digest(claim.digest)
        }
        idle = [
            entry for entry in self._given.entries if entry not in self._used and entry not in self._changed
        ]
        # A bridge wrote a snapshot as it would send it, and a folder may hold checkpoints that were never served.
        # Any other may be a wrong copy of what was served.
        named = [entry for entry in idle if not entry.label.digest and not entry.was_searched_for]
        for entry in named if some_lack_weights else ():
            if not used.intersection(self._digests_of(entry)):
                cause = f" ({self._obstacles[entry]})" if entry in self._obstacles else ""
                doubts.append(
                    f"{entry.name} has the digest of no trajectory, and some have no weights{cause}: "
                    "it is a wrong copy, or was never served and can be left out"
                )
                idle.remove(entry)
        if idle:
            caveats.append(f"not used: {name_some([entry.name for entry in idle])}")
        if self._unreadable:
            caveats.append(f"skipped: {name_some(list(self._unreadable.values()), 2)}")
        return doubts, caveats

    def _digests_of(self, entry: GivenSource) -> list[str]:
        """All that it has. Weights that were given twice are used once."""
        for claim in [claim for claim, match in self._matches.items() if match]:
            self._base_digests(entry, claim)
            if claim.adapter is not None:
                self._adapter_digest(entry, claim)
        bases = [digest for (each, _), found in self._bases.items() if each is entry for digest in found]
        return [*bases, *(found for (each, *_), found in self._adapters.items() if each is entry and found)]

    def _as_given(self, claim: DigestClaim) -> Match | None:
        """A mapping's weights count only under their own number."""
        if claim not in self._matches:
            if (numbered := self._given.by_version) is None:
                self._matches[claim] = self._find(claim, None)
            else:
                own = numbered.get(claim.version)
                self._matches[claim] = self._find(claim, own) if own else None
        return self._matches[claim]

    def _find(self, claim: DigestClaim, own: GivenSource | None) -> Match | None:
        """With `own`, that is the base or the adapter."""
        if claim.dtype not in FLOATS:
            return None
        base, adapter = split_digest(claim.digest)
        entries = self._given.entries if own is None else [own, *self._given.entries]
        if not adapter or claim.adapter is None:
            return self._find_base(claim, base, [own] if own else entries)
        if (found := self._find_base(claim, base, [*entries, *self._named_bases])) is None:
            return None
        for entry in [found.base, *entries] if own in (None, found.base) else [own]:
            stated = split_digest(entry.label.digest or "")[1]
            if stated not in ("", adapter):
                continue
            if (actual := self._adapter_digest(entry, claim)) == adapter:
                # Its own base is preferred, so that a PEFT model is scored through its own layers.
                return (self._find_base(claim, base, [entry]) or found)._replace(adapter=entry)
            if stated:
                self._note_change(entry, stated, actual)
        return None

    def _find_base(self, claim: DigestClaim, base: str, entries: list[GivenSource]) -> Match | None:
        def stated(entry: GivenSource) -> str | None:
            digests = filter(None, (entry.label.digest, entry.label.image_digest))
            return next((each for each in digests if each.startswith(claim.tag) and "+" not in each), None)

        for entry in sorted(entries, key=lambda entry: stated(entry) != base):
            if stated(entry) in (None, base):
                if base in (actual := self._base_digests(entry, claim)):
                    return Match(entry, actual[base])
                if stated(entry):
                    self._note_change(entry, base, next(iter(actual), None))
        return None

    def _note_change(self, entry: GivenSource, stated: str, actual: str | None) -> None:
        now = f"has {actual}" if actual else f"cannot be read as that: {self._obstacles.get(entry)}"
        self._changed[entry] = f"{entry.name} was changed or damaged: it states digest {stated}, and {now}"

    def _computer(self, claim: DigestClaim) -> GivenDigests:
        if (name := claim.quantization) not in self._computers:
            self._computers[name] = GivenDigests({}, self._given.names, Fp8.parse(name) if name else None)
        return self._computers[name]

    def _base_digests(self, entry: GivenSource, claim: DigestClaim) -> dict[str, bool]:
        if (entry, claim.tag) in self._bases:
            return self._bases[entry, claim.tag]
        found = self._bases[entry, claim.tag] = {}
        source, model = entry.load(), None
        if is_adapter_folder(source):
            return found
        if not isinstance(source, str):
            check_scorable(model := unwrap(source), entry.name)
        elif checkpoint.find_local(source) is None:
            try:
                model = load_checkpoint(source, entry.name, "cpu", "auto", towers=True)
            except InputError as error:
                if not entry.was_searched_for:
                    raise
                self._unreadable[entry] = self._obstacles[entry] = one_line(error)
                return found
        for alone in (True, False) if has_lora(source) else (False,):
            try:
                with BaseLayers(source).alone() if alone else contextlib.nullcontext():
                    digest = self._computer(claim).compute(source, model, claim.tag, str(claim.dtype))
                found.setdefault(digest, alone)
            except RolloutError as error:
                self._obstacles[entry] = getattr(error, "cause", None) or one_line(error)
        return found

    def _adapter_digest(self, entry: GivenSource, claim: DigestClaim) -> str | None:
        """The claim's base must have been found, which gives its layout."""
        if (key := (entry, claim.tag, str(claim.adapter))) not in self._adapters:
            source, self._adapters[key] = entry.load(), None
            try:
                if is_adapter_folder(source):
                    lora = LoraFolder(source).read()
                elif has_lora(source):
                    lora = LoraModel(source, key[2], trained_alone=False).read()
                else:
                    return None
                self._adapters[key] = self._computer(claim).of_adapter(lora, claim.digest)
            except (WeightsError, InputError) as error:
                self._obstacles[entry] = getattr(error, "cause", None) or one_line(error)
        return self._adapters[key]


def _named_bases(entries: list[GivenSource]) -> list[str]:
    """The bases that adapters' folders name, if they are on this machine."""
    names = []
    for entry in entries:
        if entry.path and is_adapter_folder(entry.path):
            with contextlib.suppress(WeightsError):
                names.append(str(LoraFolder(entry.path).config().get("base_model_name_or_path") or ""))
    return [name for name in dict.fromkeys(names) if checkpoint.find_local(name)]


def _extent(spans: list[tuple[float, float]]) -> tuple[float, float]:
    return min((a for a, _ in spans), default=math.inf), max((b for _, b in spans), default=-math.inf)
