"""A hash of a whole row, which is the same in every process and whatever container the row came in.

A stream's saved state holds these hashes, so a change to them needs a new format of that state.
"""

from __future__ import annotations

import dataclasses
import re
from collections import deque
from collections.abc import Mapping, Set
from typing import Any

import PIL.Image
import pydantic
import xxhash

from rollout.common import image_files
from rollout.common.plain import unwrap

_ADDRESS = re.compile(" at 0x[0-9a-f]+")
_OBJECT_LEVELS = 2
"""A task's attributes count, and theirs. Deeper ones tend to be of a client or a pool, and differ in each process."""


def hash_row(row: Any) -> bytes:
    """It raises for no row, and uses up no iterator in one. The order of a mapping's keys does not count."""
    return _hash(row, _OBJECT_LEVELS, ())


def _hash(value: Any, levels: int, parents: tuple[int, ...]) -> bytes:
    if id(value) in parents:
        return xxhash.xxh3_128_digest(b"cycle")
    try:
        data = _serialised(unwrap(value), levels, (*parents, id(value)))
    except Exception:  # noqa: BLE001 - such as a damaged image, which then fails as its row's samples
        data = b"unreadable"
    return xxhash.xxh3_128_digest(data)


def _serialised(value: Any, levels: int, parents: tuple[int, ...]) -> bytes:
    """Its kind, and its content or the hashes of its parts."""

    def part(each: Any) -> bytes:
        return _hash(each, levels, parents)

    if isinstance(value, str):
        return b"text:" + value.encode(errors="surrogatepass")
    if isinstance(value, bytes | bytearray | memoryview):
        return b"bytes:" + bytes(value)
    if value is None or isinstance(value, int | float):
        return b"number:" + ascii(value).encode()
    if isinstance(value, Mapping):
        return b"mapping:" + b"".join(sorted(part(key) + part(item) for key, item in value.items()))
    if isinstance(value, Set):
        return b"set:" + b"".join(sorted(map(part, value)))
    if isinstance(value, list | tuple | deque):
        items = list(value) if set(map(type, value)) <= {int, float} else list(map(unwrap, value))
        if set(map(type, items)) <= {int, float}:  # token ids are too many to hash one by one
            return b"numbers:" + ascii(items).encode()
        return b"list:" + b"".join(map(part, value))
    if isinstance(value, PIL.Image.Image):
        image_files.load(value)
        return f"image:{value.mode}{value.size}{value.getpalette()}".encode() + value.tobytes()
    if isinstance(value, pydantic.BaseModel):  # a later release may add fields to a `Sampling`
        return b"model:" + part({name: getattr(value, name) for name in value.model_fields_set})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return b"model:" + part({name: getattr(value, name, None) for name in names})
    if (attributes := _attributes(value)) is None:
        return b"repr:" + _ADDRESS.sub("", ascii(value)).encode()
    name = type(value).__qualname__.encode()
    return b"object:" + name + (_hash(attributes, levels - 1, parents) if levels else b"")


def _attributes(value: Any) -> dict[str, Any] | None:
    """An object's public attributes. None if its repr says more, as that of a path, a date or a function does."""
    has_repr = type(value).__repr__ is not object.__repr__
    if isinstance(value, type) or (has_repr and not hasattr(value, "__dict__")):
        return None
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    public = [name for name in names if not name.startswith("_")]
    if has_repr and not public:
        return None
    return {name: getattr(value, name, None) for name in public or names}
