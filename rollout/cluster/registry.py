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
    """Where this user's notes on this machine's services are. Machines may share a home folder."""
    return Unix("rollout").user_cache_path / socket.gethostname()


def remember(name: str) -> None:
    """Note which cluster the service is on, so that other processes here can find it by name alone."""
    with contextlib.suppress(OSError):  # a read-only home only means that others need the address
        _record(name).parent.mkdir(parents=True, exist_ok=True)
        _record(name).write_bytes(msgspec.json.encode(_ServiceRecord(_FORMAT, address())))


def recall(name: str) -> str | None:
    try:
        record = msgspec.json.decode(_record(name).read_bytes(), type=_ServiceRecord)
    except (OSError, UnicodeError, msgspec.DecodeError):
        return None
    return record.address if record.address and reachable(record.address) else None


def known() -> dict[str, str]:
    """The address of each remembered service whose cluster still answers."""
    return {path.stem: place for path in records().glob("*.json") if (place := recall(path.stem))}


def forget(name: str) -> None:
    if recall(name) in (None, address()):
        with contextlib.suppress(OSError):
            _record(name).unlink()


def _record(name: str) -> Path:
    return records() / f"{name.replace('/', '_')}.json"
