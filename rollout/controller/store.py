"""What the controller stores, so that its successor can carry on after it dies."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from rollout.controller import format_1
from rollout.errors import ServiceError

T = TypeVar("T")

log = logging.getLogger(__name__)

_FORMAT = 2
_MAGIC = b"rollout\n"


class _Envelope(msgspec.Struct):
    """What follows `_MAGIC` in a stored record, in MessagePack."""

    format: int
    checksum: int
    content: bytes


class StateStore:
    """Named records in the service's folder. They hold plain fields, so classes can be renamed or moved."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ServiceError(f"cannot use {folder.parent} as sync.keep_dir: {error.strerror}") from None

    def save(self, name: str, value: object) -> None:
        draft = self.folder / f"{name}.new"
        draft.write_bytes(_encode(value))
        draft.replace(self.folder / name)

    def load(self, name: str, kind: type[T]) -> T | None:
        path = self.folder / name
        return _decode(path.read_bytes(), kind) if path.exists() else None

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _encode(value: object) -> bytes:
    content = msgspec.msgpack.encode(value)
    return _MAGIC + msgspec.msgpack.encode(_Envelope(_FORMAT, xxhash.xxh3_64_intdigest(content), content))


def _decode(data: bytes, kind: type[T]) -> T:
    if not data.startswith(_MAGIC):
        return msgspec.convert(format_1.read(data), kind, from_attributes=True)
    envelope = msgspec.msgpack.decode(data.removeprefix(_MAGIC), type=_Envelope)
    if envelope.format != _FORMAT:
        raise ValueError(f"it has format {envelope.format}, and this release reads up to {_FORMAT}")
    if envelope.checksum != xxhash.xxh3_64_intdigest(envelope.content):
        raise ValueError("it does not match its checksum")
    return msgspec.msgpack.decode(envelope.content, type=kind)
