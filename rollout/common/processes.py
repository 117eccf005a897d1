"""Finding, awaiting and killing processes on this machine."""

from __future__ import annotations

import contextlib
import time

import psutil


def family(root: psutil.Process) -> list[psutil.Process]:
    """Return `root` and all its descendants, or nothing if it has gone."""
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def is_running(process: psutil.Process) -> bool:
    """Return whether the process is alive. A zombie is not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def await_exit(processes: list[psutil.Process], timeout_s: float) -> None:
    """Wait until the processes have ended, or the time is up.

    Unlike `psutil.wait_procs`, this does not wait for a zombie that nobody reaps.
    """
    deadline = time.monotonic() + timeout_s
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def kill(processes: list[psutil.Process]) -> None:
    """Send SIGKILL to the processes, and wait a few seconds for them to end."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    await_exit(processes, 5)
