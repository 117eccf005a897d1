"""Finding, awaiting and killing processes on this machine."""

from __future__ import annotations

import contextlib
import time

import psutil


def family(root: psutil.Process) -> list[psutil.Process]:
    try:
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def await_exit(processes: list[psutil.Process], timeout_s: float) -> None:
    """Unlike `psutil.wait_procs`, this does not wait for a zombie that nobody reaps."""
    deadline = time.monotonic() + timeout_s
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    await_exit(processes, 5)
