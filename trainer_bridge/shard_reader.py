"""Chooses how a sync reads the trainer: each rank its own shards if it can, or else its share of whole tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from torch import Tensor

from rollout.models.layout import TensorSpec
from rollout.sources import WeightSource
from rollout.sources.shards import NoView
from rollout.sources.weight import Named
from rollout.weights.plan import SourceSlice
from rollout.weights.sender import EvenShares, SingleRank, TrainerWeights, whole_blocks, whole_slices
from rollout.weights.sharding import Box, EngineSharding, blocks_of, rects_of, tiles
from rollout.weights.transports.group import device_uuid
from trainer_bridge.ranks import Ranks, read_to_end

T = TypeVar("T")

log = logging.getLogger("rollout.bridge")


def held_boxes(
    source: WeightSource, sharding: EngineSharding, leads: bool, prefix: str = ""
) -> list[tuple[int, Box]]:
    """The boxes that this rank holds of each tensor, in the order in which it is to send them."""
    found = source.find_shards(leads, lambda name: sharding.progress[sharding.index[prefix + name]])
    return [(sharding.index[prefix + name], box) for name, box in found]


class ShardReader:
    """Reads a trainer's weights for a sync: each rank its own shards, or else its share of gathered tensors.

    An unsharded trainer is read on the first rank alone.
    `sources` has the policy, and perhaps the draft model, by the prefix of their names.
    """

    def __init__(self, sharding: EngineSharding, sources: Mapping[str, WeightSource], ranks: Ranks) -> None:
        self._sharding, self._sources, self._ranks = sharding, sources, ranks
        self._revisions: list[list[int]] | None = None
        self._source_slices: list[list[SourceSlice]] | None = None
        """Each rank's, if they all send."""
        self._shares: EvenShares | None = None
        """If they must gather."""

    @property
    def sharded(self) -> bool:
        return any(source.sharded for source in self._sources.values())

    def run(self, work: Callable[[TrainerWeights], T]) -> T:
        """Run `work` on each rank that sends. It is collective, and the sources must have been checked."""
        sources, ranks = self._sources.values(), self._ranks
        device = self._sources[""].device
        facts = ranks.gather(lambda: ([source.revision for source in sources], device_uuid(device)))
        revisions, uuids = map(list, zip(*facts, strict=True))
        if revisions != self._revisions:
            self._survey()
            self._revisions = revisions
        if self._source_slices is not None and self._shares is not None:
            return work(
                TrainerWeights(
                    ranks,
                    self._specs,
                    self._source_slices,
                    uuids,
                    device,
                    self._open_shares,
                    False,
                    gathers=True,
                )
            )
        if self._source_slices is not None:
            for source in sources:
                source.confer(ranks.gather)
            return work(
                TrainerWeights(
                    ranks, self._specs, self._source_slices, uuids, device, self._open_shards, views=True
                )
            )

        views = all(source.only_views for source in sources)
        return ranks.decide(
            lambda: work(
                TrainerWeights(
                    SingleRank(), self._specs, self._whole, uuids[:1], device, self._open_whole, views
                )
            )
        )

    def _survey(self) -> None:
        sources = self._sources.items()
        self._specs = [
            spec._replace(name=prefix + spec.name) for prefix, source in sources for spec in source.specs
        ]
        self._whole, self._source_slices = [whole_slices(self._sharding, self._specs)], None
        self._shares = None
        if not self.sharded or self._ranks.size == 1:
            return
        found = self._ranks.gather(self._boxes)
        held = [each for each in found if not isinstance(each, str)]
        if obstacle := next((each for each in found if isinstance(each, str)), None) or self._gap(held):
            if self._ranks.rank == 0:
                log.info("syncs will gather the weights and then send them, because %s", obstacle)
            self._shares, names = (
                EvenShares(self._sharding, self._ranks.size),
                [spec.name for spec in self._specs],
            )
            self._source_slices = [
                self._shares.source_slices(names, rank) for rank in range(self._ranks.size)
            ]
            return
        rects = functools.cache(rects_of)
        self._source_slices = [
            [
                SourceSlice(index, rect)
                for index, box in boxes
                for rect in rects(box, self._sharding.specs[index].shape)
            ]
            for boxes in held
        ]

    def _boxes(self) -> list[tuple[int, Box]] | str:
        """What this rank holds, or why it cannot tell."""
        try:
            return [
                box
                for prefix, source in self._sources.items()
                for box in held_boxes(source, self._sharding, self._ranks.rank == 0, prefix)
            ]
        except NoView as obstacle:
            return str(obstacle)

    def _gap(self, held: list[list[tuple[int, Box]]]) -> str | None:
        boxes: defaultdict[int, set[Box]] = defaultdict(set)
        for index, box in itertools.chain(*held):
            boxes[index].add(box)
        adds_up = functools.cache(tiles)
        for name, shape, _ in self._specs:
            if not adds_up(frozenset(boxes[self._sharding.index[name]]), shape):
                return f"the ranks' shards do not add up to {name}"
        return None

    @contextlib.contextmanager
    def _open_shards(self) -> Iterator[Iterator[Tensor]]:
        yield (
            block
            for prefix, source in self._sources.items()
            for name, box, view in source.shards()
            for block in blocks_of(view, box, self._spec(prefix + name).shape)
        )

    @contextlib.contextmanager
    def _open_shares(self) -> Iterator[Iterator[Tensor]]:
        assert self._shares is not None
        with read_to_end(self._tensors()) as tensors:
            yield (block for _, block in self._shares.cut(tensors, self._ranks.rank))

    @contextlib.contextmanager
    def _open_whole(self) -> Iterator[Iterator[Tensor]]:
        yield whole_blocks(self._specs, self._tensors())

    def _spec(self, name: str) -> TensorSpec:
        return self._sharding.specs[self._sharding.index[name]]

    def _tensors(self) -> Named:
        for prefix, source in self._sources.items():
            yield from ((prefix + name, tensor) for name, tensor in source.tensors())
