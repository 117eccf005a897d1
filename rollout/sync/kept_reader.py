"""Loads one rank's share from the kept copy. The caller holds the resulting checksums against the manifest."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import xxhash

from rollout.sync import kept, staging
from rollout.sync.manifest import WeightManifest
from rollout.sync.placement import Placement
from rollout.sync.route import Schedule
from rollout.sync.shares import Corrupt


def load_kept(placement: Placement, paths: Sequence[str], manifest: WeightManifest) -> Iterator[None]:
    """Write the files to the placement. It yields often, so that the caller can stop."""
    placement.sums = None
    for path in paths:
        with open(path, "rb") as file:
            yield from _load_file(placement, file)
    placement.pushed = frozenset(placement.shares.index[spec.name] for spec in manifest.specs)
    placement.sums = placement.measure(placement.pushed)


def _load_file(placement: Placement, file: BinaryIO) -> Iterator[None]:
    """Reads only this rank's segment of each round."""
    prelude, rank = kept.Prelude.decode(file.read(kept.PRELUDE_BYTES)), placement.rank
    if prelude.shares != placement.shares.fingerprint:
        raise Corrupt("it was written for engines that divide the weights in another way")
    end = kept.DATA_START + prelude.data_bytes + prelude.schedule_bytes
    if (size := os.fstat(file.fileno()).st_size) < end:
        raise Corrupt(f"a file holds {size} bytes, not {end}")
    file.seek(kept.DATA_START + prelude.data_bytes)
    if xxhash.xxh3_64_intdigest(table := file.read(prelude.schedule_bytes)) != prelude.schedule_checksum:
        raise Corrupt("its schedule does not match its checksum")
    schedule = Schedule.decode(table)
    buffer = staging.allocate(schedule.largest, staging.HOST)
    for (pieces, sizes), span in zip(schedule.rounds, schedule.spans, strict=True):
        if ours := [piece for piece in pieces if piece.peer == rank]:
            start, segment = sum(sizes[:rank]), buffer[: sizes[rank]]
            file.seek(kept.DATA_START + span.start + start)
            file.readinto(segment.numpy().data)  # type: ignore[attr-defined]
            packed, targets = placement.tables([piece._replace(start=piece.start - start) for piece in ours])
            packed.copy_to(targets, segment.to(placement.device))
        yield
