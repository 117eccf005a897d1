"""An adapter as one run of bytes, which is what travels, what the workers hold and what the kept copy is.

It has a prelude, a header that names each layer and its shapes, and then each layer's two factors. The controller
reads it too, so this file needs no torch.
"""

from __future__ import annotations

import functools
import struct
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import xxhash

from rollout.protocol.manifest import itemsize
from rollout.weights.sharding import Corrupt

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
_MAGIC = b"adapter\n"
_PRELUDE = struct.Struct("<8s2I")
_ALIGNMENT = 16
_JOINT = "+"


class Layer(NamedTuple):
    """A linear layer's update: `down` of [rank, inputs], and then `up` of [outputs, rank] with the scaling in it."""

    name: str
    """The checkpoint's name for its weight, without `.weight`."""
    rank: int
    inputs: int
    outputs: int

    @property
    def size(self) -> int:
        return self.rank * (self.inputs + self.outputs)


class Header(NamedTuple):
    """All of an adapter but its values. The layers are sorted by name, so equal adapters have equal bytes."""

    dtype: str
    layers: tuple[Layer, ...]

    @property
    def nbytes(self) -> int:
        """Of the factors."""
        return sum(layer.size for layer in self.layers) * itemsize(self.dtype)

    def encode(self) -> bytes:
        """All that comes before the factors."""
        body = msgspec.msgpack.encode(self)
        head = _PRELUDE.pack(_MAGIC, FORMAT, len(body)) + body
        return head + bytes(-len(head) % _ALIGNMENT)


def head_of(data: Any) -> bytes:
    """The encoded header that packed bytes begin with."""
    magic, version, length = _PRELUDE.unpack_from(data)
    if magic != _MAGIC or version != FORMAT:
        raise Corrupt(f"it is no adapter of format {FORMAT}")
    end = _PRELUDE.size + length
    return bytes(data[: end + -end % _ALIGNMENT])


@functools.lru_cache(64)
def decode_header(head: bytes) -> Header:
    length = _PRELUDE.unpack_from(head)[2]
    return msgspec.msgpack.decode(head[_PRELUDE.size : _PRELUDE.size + length], type=Header)


def digest_of(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def require_digest(data: Any, digest: str) -> None:
    if digest_of(data) != digest:
        raise Corrupt("the adapter does not match its checksum")


def join_digests(base: str, adapter: str) -> str:
    """The digest of a base with an adapter on it."""
    return f"{base}{_JOINT}{adapter}"


def split_digest(digest: str) -> tuple[str, str]:
    base, _, adapter = digest.partition(_JOINT)
    return base, adapter


def factors_in(values: Tensor, header: Header) -> list[Tensor]:
    """Each layer's `down` and `up`, as views of an adapter's values."""
    shapes = [s for each in header.layers for s in ((each.rank, each.inputs), (each.outputs, each.rank))]
    parts = values.split([rows * cols for rows, cols in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
