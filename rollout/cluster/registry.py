"""Records on disk that say which cluster each service is on, so that a name is enough to find it."""

from __future__ import annotations

import contextlib
import json
import os
import socket
from pathlib import Path

from rollout.cluster.connection import address, reachable

_RECORD_FORMAT = 1


def records() -> Path:
    """Where this user's notes on this machine's services are. Machines may share a home folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "rollout" / socket.gethostname()


def remember(name: str) -> None:
    """Note which cluster the service is on, so that other processes here can find it by name alone."""
    with contextlib.suppress(OSError):  # a read-only home only means that others need the address
        _record(name).parent.mkdir(parents=True, exist_ok=True)
        _record(name).write_text(json.dumps({"format": _RECORD_FORMAT, "address": address()}))


def recall(name: str) -> str | None:
    try:
        address = json.loads(_record(name).read_text())["address"]
    except (OSError, ValueError, KeyError):
        return None
    return address if reachable(address) else None


def known() -> dict[str, str]:
    """The address of each remembered service whose cluster still answers."""
    return {path.stem: place for path in records().glob("*.json") if (place := recall(path.stem))}


def forget(name: str) -> None:
    if recall(name) in (None, address()):
        with contextlib.suppress(OSError):
            _record(name).unlink()


def _record(name: str) -> Path:
    return records() / f"{name.replace('/', '_')}.json"
