"""The kept copy, format 2: a file for each sender, with a prelude, `last_sent`, and then its schedule.

The prelude is written last, so a file that has one is complete. The controller reads only preludes, and so this
file needs no torch.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from rollout.protocol.manifest import FORMAT
from rollout.weights.sharding import Corrupt

DATA_START = 4096
_MAGIC = b"rollout\n"
_PRELUDE = struct.Struct("<8s5Q")
PIECE_BYTES = 32 << 20
"""A process that cannot see a file reads it through the controller, this much at a time."""
PRELUDE_BYTES = _PRELUDE.size


class Prelude(NamedTuple):
    """What a file begins with, after the magic bytes and the format's number."""

    sharding: int
    """The fingerprint of the sharding that its schedule refers to."""
    data_bytes: int
    schedule_bytes: int
    schedule_checksum: int

    @classmethod
    def decode(cls, raw: bytes) -> Prelude:
        if len(raw) < PRELUDE_BYTES or not raw.startswith(_MAGIC):
            raise Corrupt("it was not written to its end")
        _, version, *fields = _PRELUDE.unpack_from(raw)
        if version != FORMAT:
            raise Corrupt(f"it has format {version}, and this release reads up to {FORMAT}")
        return cls(*fields)


def writes(
    weights: memoryview, schedule: bytes, sharding: int, chunk_bytes: int
) -> Iterator[tuple[int, bytes | memoryview]]:
    """The offsets and bytes of one file, in the order in which they must be written."""
    for start in range(0, len(weights), chunk_bytes):
        yield DATA_START + start, weights[start : start + chunk_bytes]
    yield from ending(len(weights), schedule, sharding)


def ending(data_bytes: int, schedule: bytes, sharding: int) -> Iterator[tuple[int, bytes]]:
    """The writes that follow those of the weights."""
    yield DATA_START + data_bytes, schedule
    prelude = Prelude(sharding, data_bytes, len(schedule), xxhash.xxh3_64_intdigest(schedule))
    yield 0, _PRELUDE.pack(_MAGIC, FORMAT, *prelude)


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
    except OSError:
        os.ftruncate(descriptor, 0)  # gives a full disk its room back
        raise
