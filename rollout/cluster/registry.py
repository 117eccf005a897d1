"""Records on disk that say which cluster each service is on, so that a name is enough to find it."""

from __future__ import annotations

import contextlib
import socket
from pathlib import Path

import msgspec
from platformdirs.unix import Unix

from rollout.cluster.connection import address, reachable

_FORMAT = 1


class _ServiceRecord(msgspec.Struct):
    """The JSON file that says which cluster a service is on."""

    format: int
    address: str | None


def records() -> Path:
    """Return the folder of this user's records. It has the host's name, since machines may share a home."""
    return Unix("rollout").user_cache_path / socket.gethostname()


def remember(name: str) -> None:
    """Note which cluster the service is on, so that other processes here can find it by name alone."""
    with contextlib.suppress(OSError):  # a read-only home only means that others need the address
        _record(name).parent.mkdir(parents=True, exist_ok=True)
        _record(name).write_bytes(msgspec.json.encode(_ServiceRecord(_FORMAT, address())))


def recall(name: str) -> str | None:
    """Return the address of the service's cluster, if it is recorded and still answers."""
    try:
        record = msgspec.json.decode(_record(name).read_bytes(), type=_ServiceRecord)
    except (OSError, UnicodeError, msgspec.DecodeError):
        return None
    return record.address if record.address and reachable(record.address) else None


def known() -> dict[str, str]:
    """Return the address of each recorded service whose cluster still answers, by name."""
    return {path.stem: place for path in records().glob("*.json") if (place := recall(path.stem))}


def forget(name: str) -> None:
    """Remove the service's record, unless it points to another cluster that still answers."""
    if recall(name) in (None, address()):
        with contextlib.suppress(OSError):
            _record(name).unlink()


def _record(name: str) -> Path:
    return records() / f"{name.replace('/', '_')}.json"
