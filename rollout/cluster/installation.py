"""Checks that a process has the same Python, Ray and code as the service that it is about to call.

The two exchange pickles and name each other's methods, so any difference could fail late, or give a wrong result.
The service's side is a JSON record in Ray's GCS, since even an actor's handle comes with pickled code.
"""

from __future__ import annotations

import functools
import platform
import socket
import sys
from pathlib import Path

import msgspec
import ray
import xxhash

from rollout.cluster import ray_internals
from rollout.common.version import VERSION
from rollout.errors import ServiceError

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("rollout", "scheduler_ext")
"""The service never runs `trainer_bridge`, so a trainer is free to change it."""


class Installation(msgspec.Struct, frozen=True):
    """What one process runs. Other versions of this package read it, so never remove or rename a field."""

    python: str
    ray: str
    version: str
    files: dict[str, str]
    """A hash of each source file, by its path within `folder`."""
    folder: str
    executable: str
    host: str

    def __str__(self) -> str:
        return (
            f"rollout-service {self.version} from {self.folder}, with Ray {self.ray} and Python {self.python} "
            f"({self.executable} on {self.host})"
        )


@functools.cache
def this_installation() -> Installation:
    paths = (path for package in _PACKAGES for path in (_ROOT / package).rglob("*.py") if path.is_file())
    files = {str(path.relative_to(_ROOT)): xxhash.xxh3_64_hexdigest(path.read_bytes()) for path in paths}
    python = platform.python_version()
    return Installation(
        python, ray.__version__, VERSION, files, str(_ROOT), sys.executable, socket.gethostname()
    )


def publish(service: str) -> None:
    """Record this process's installation as that of the service."""
    ray_internals.put_record(_key(service), msgspec.json.encode(this_installation()))


def check(service: str) -> None:
    """Raise a `ServiceError` that names both sides, unless this process can work with the service."""
    if (record := ray_internals.get_record(_key(service))) is None:
        return
    ours, theirs = this_installation(), msgspec.json.decode(record, type=Installation)
    if cause := difference(ours, theirs):
        raise ServiceError(
            f"service {service!r} and this process have {cause}. The service has {theirs}. This process has {ours}. "
            "Install the same on both sides. If that changes the service's, run `rollout down` and start it again"
        )


def difference(one: Installation, other: Installation) -> str | None:
    # Ray itself decides whether Python's patch releases may differ.
    if one.python.split(".")[:2] != other.python.split(".")[:2]:
        return "different versions of Python"
    if one.ray != other.ray:
        return "different versions of Ray"
    if one.version != other.version:
        return "different versions of rollout-service"
    # A file that only one side has is either left over from an earlier build, or imported by one that differs.
    changed = sorted(path for path, digest in one.files.items() if other.files.get(path, digest) != digest)
    if not changed:
        return None
    more = f" and {len(changed) - 1} more file(s)" if len(changed) > 1 else ""
    return f"different code in {changed[0]}{more}"


def _key(service: str) -> str:
    return f"installation/{service}"
