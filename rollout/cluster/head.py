"""The background Ray head that `rollout up` starts where there is no cluster.

Each user has at most one on a machine. It is a process that holds a private cluster (see
`cluster.start_private`) until it gets SIGTERM.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import filelock
import msgspec
import psutil

from rollout.cluster import connection, nodes, private, ray_internals, registry
from rollout.common.processes import await_exit, family, kill
from rollout.errors import ServiceError, one_line

_MODULE = "rollout.cluster.head"
_FORMAT = 1
_START_S, _STOP_S = 180.0, 20.0


class Head(msgspec.Struct, frozen=True):
    """A running head: its process, and where to reach its cluster."""

    pid: int
    address: str
    jobs: str
    """The job API's URL."""
    folder: str
    """A temporary folder that is removed when the head ends."""
    trainer_gpus: int
    """How many GPUs are hidden from Ray."""


class _HeadRecord(msgspec.Struct):
    """The JSON file that a head writes once its cluster is ready."""

    format: int
    head: Head


def find() -> Head | None:
    """Return the running head, if there is one.

    A killed head leaves its record behind, and its process id may be reused, so the command line is checked.
    """
    try:
        record = msgspec.json.decode(_file("record").read_bytes(), type=_HeadRecord)
        ours = psutil.Process(record.head.pid).cmdline()[1:4] == _arguments()
    except (OSError, ValueError, msgspec.DecodeError, psutil.Error):
        return None
    return record.head if ours and record.format == _FORMAT else None


@contextlib.contextmanager
def lease(trainer_gpus: int, metrics_port: int | None) -> Iterator[Head]:
    """Connect to the head, and start it first if there is none.

    The head is not ended while any process holds a lease. After the block, it is ended if it is idle.
    """
    child = None
    try:
        with _open("leases") as leases:
            with _turn():
                # A lease is a shared flock, which `filelock` cannot take.
                fcntl.flock(leases, fcntl.LOCK_SH)
                if (head := find()) is None:
                    child = _spawn(trainer_gpus, metrics_port)
                    head = _await_start(child)
            connection.acquire(head.address, start=False, hold=False)
            yield head
    finally:
        end_if_idle()
        if child is not None and child.stdin is not None:
            child.stdin.close()


def end_if_idle() -> bool:
    """If the head is idle, end it and wait until its processes have gone. Return whether it was ended."""
    with _turn():
        head = find()
        if head is None or not _is_idle(head):
            return False
        private.stop_private()  # a driver that outlives its cluster aborts
        with contextlib.suppress(psutil.NoSuchProcess):
            _end(psutil.Process(head.pid), _STOP_S)
        _file("record").unlink(missing_ok=True)
        return True


def _is_idle(head: Head) -> bool:
    """Return whether nobody holds a lease and the cluster has no service. The caller holds `_turn`."""
    try:
        with _lock("leases").acquire(blocking=False):
            pass
    except filelock.Timeout:
        return False
    if connection.address() is None:
        try:
            connection.acquire(head.address, start=False, hold=False)
        except ServiceError:
            return False
    return connection.address() == head.address and not nodes.services()


def _file(name: str) -> Path:
    return registry.records() / "head" / name


def _open(name: str, mode: str = "a") -> IO[str]:
    try:
        _file(name).parent.mkdir(parents=True, exist_ok=True)
        return _file(name).open(mode)
    except OSError as error:
        raise ServiceError(f"cannot write {_file(name)}: {error.strerror}; set XDG_CACHE_HOME") from None


def _lock(name: str) -> filelock.BaseFileLock:
    _open(name).close()  # so that a folder which cannot be written is explained
    return filelock.FileLock(_file(name))


def _turn() -> filelock.BaseFileLock:
    """Return the lock under which the head is started or ended. Both have a deadline, so the wait is bounded."""
    return _lock("turn")


def _arguments() -> list[str]:
    return ["-m", _MODULE, str(registry.records())]


def _spawn(trainer_gpus: int, metrics_port: int | None) -> subprocess.Popen[bytes]:
    _file("record").unlink(missing_ok=True)
    with _open("log", "w") as log:
        return subprocess.Popen(
            [sys.executable, *_arguments(), str(trainer_gpus), str(metrics_port or 0)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd="/",  # workers inherit it, and the caller's folder may be removed
            start_new_session=True,
        )


def _await_start(child: subprocess.Popen[bytes]) -> Head:
    process, deadline = psutil.Process(child.pid), time.monotonic() + _START_S
    try:
        while (head := find()) is None:
            if child.poll() is not None:
                last = _file("log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise ServiceError(f"the Ray head did not start: {last} (see {_file('log')})")
            if time.monotonic() > deadline:
                raise ServiceError(f"the Ray head did not start within {_START_S:g} s (see {_file('log')})")
            time.sleep(0.05)
    except BaseException:
        _end(process, 0)
        raise
    return head


def _end(root: psutil.Process, patience_s: float) -> None:
    """Send SIGTERM to `root`, wait up to `patience_s`, then kill what is left of it and its descendants."""
    processes = family(root)
    with contextlib.suppress(psutil.NoSuchProcess):
        root.terminate()
    await_exit([root], patience_s)
    kill(processes + family(root))


def _serve(trainer_gpus: int, metrics_port: int) -> None:
    """Start the cluster, write its record, and keep it running. This is the head process."""
    # Ray gives a job the address that is noted in the cluster's temporary folder. Without a note, or with a
    # shared folder, the job could join another cluster on this machine.
    temp = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", f"up-{os.getpid()}")
    private.start_private(
        trainer_gpus=trainer_gpus,
        include_dashboard=True,
        **ray_internals.head_options(temp, metrics_port or None),
    )
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    places = connection.endpoints()
    ray_internals.write_cluster_address(places["address"], temp)
    head = Head(os.getpid(), places["address"], places["jobs"], str(private.private_folder()), trainer_gpus)
    _file("draft").write_bytes(msgspec.json.encode(_HeadRecord(_FORMAT, head)))
    _file("draft").replace(_file("record"))
    # Wait until the command that started this head has ended. If it was killed, it left an idle head behind.
    sys.stdin.read()
    with _turn():
        if _is_idle(head):
            _file("record").unlink(missing_ok=True)
            return
    while True:
        time.sleep(3600)


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[2]), int(sys.argv[3]))
    except Exception as error:  # noqa: BLE001 - the last line of the log is what the user is told
        sys.exit(one_line(error))
    finally:
        private.stop_private()
        kill(psutil.Process().children(recursive=True))
