"""What the controller stores, so that its successor can carry on after it dies."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec
import xxhash

from rollout.cluster import ray_internals
from rollout.errors import one_line

T = TypeVar("T")

log = logging.getLogger(__name__)


class _Envelope(msgspec.Struct):
    """A stored record, in MessagePack. It ends with its service, so it has no format version."""

    checksum: int
    content: bytes


class StateStore:
    """Named records, each in Ray's GCS and in a file in the service's folder. Either copy may be lost or damaged."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._removed = False
        self._file_error: str | None = None

    def save(self, name: str, value: object) -> None:
        """Raises only if the GCS did not take it. That copy is read first, so the file may lag behind."""
        if self._removed:  # a sync that is still rolling back would bring the records back
            return
        data, draft = _encode(value), self.folder / f"{name}.new"
        ray_internals.put_record(self._key(name), data)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.write_bytes(data)
            draft.replace(self.folder / name)
        except OSError as error:
            if self._file_error != (cause := error.strerror):
                log.warning("cannot write %s: %s", self.folder / name, cause)
            self._file_error = cause

    def load(self, name: str, kind: type[T]) -> T | None:
        """None if there is no copy that can be read."""
        path = self.folder / name
        for read in (
            lambda: ray_internals.get_record(self._key(name)),
            lambda: path.exists() and path.read_bytes(),
        ):
            try:
                if isinstance(data := read(), bytes):
                    return _decode(data, kind)
            except Exception as error:  # noqa: BLE001 - damaged bytes can raise nearly anything
                log.warning("a copy of %s cannot be read: %s", path, one_line(error))
        return None

    def remove(self) -> None:
        self._removed = True
        ray_internals.delete_records(self._key(""))
        shutil.rmtree(self.folder, ignore_errors=True)

    def _key(self, name: str) -> str:
        return f"{self.folder.name}/{name}"


def _encode(value: object) -> bytes:
    content = msgspec.msgpack.encode(value)
    return msgspec.msgpack.encode(_Envelope(xxhash.xxh3_64_intdigest(content), content))


def _decode(data: bytes, kind: type[T]) -> T:
    envelope = msgspec.msgpack.decode(data, type=_Envelope)
    if envelope.checksum != xxhash.xxh3_64_intdigest(envelope.content):
        raise ValueError("it does not match its checksum")
    return msgspec.msgpack.decode(envelope.content, type=kind)
