"""Finding, awaiting and killing processes on this machine, and cleaning up even after a SIGKILL."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing import resource_tracker

import psutil

_SCRIPT = 'exec 3<&0; (read -r _ <&3; [ -z "$1" ] || kill -s KILL -- "-$1"; rm -rf -- "$2") &'
_REMOVE_AFTER = """
folder=$1; shift
running() { for pid; do read -r stat <"/proc/$pid/stat" && [ "${stat%) Z *}" = "$stat" ] && return; done; false; }
(while [ -d "$folder" ] && running "$@"; do sleep 0.5; done; running "$@" || rm -rf -- "$folder") >/dev/null &
echo $!
"""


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


# Each watcher below is a grandchild in its own session, so that nothing aimed at us or our children hits it.


def reap_on_exit(folder: str, *, descendants: bool = False) -> Callable[[], None]:
    """When this process ends, remove `folder` and, if asked, kill every process started from now on.

    A shell waits on a pipe that only this process holds open. Descendants are found by process group,
    so that one which is frozen, or still importing, dies like any other. Returns a call that cleans up now.
    """
    if descendants and os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    watched, held = os.pipe()
    ours = [held]

    def let_go() -> None:
        if ours:
            os.close(ours.pop())

    os.register_at_fork(after_in_child=let_go)
    subprocess.run(
        ["sh", "-c", _SCRIPT, "rollout-reaper", str(os.getpid()) if descendants else "", folder],
        stdin=watched,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(watched)
    return let_go


def remove_after(folder: str, processes: Sequence[psutil.Process]) -> psutil.Process:
    """Remove `folder` once all the processes have ended. Returns the watcher, which also ends if the folder goes."""
    command = ["sh", "-c", _REMOVE_AFTER, "rollout-reaper", folder, *(str(each.pid) for each in processes)]
    return psutil.Process(
        int(subprocess.check_output(command, stderr=subprocess.DEVNULL, start_new_session=True))
    )


def reap_shared_memory() -> None:
    """Remove the shared memory and semaphores of this process and its later descendants, once all have ended.

    That is the job of multiprocessing's resource tracker, which would otherwise be a child, and be killed with them.
    """
    watched, held = os.pipe()
    track = f"from multiprocessing.resource_tracker import main; main({watched})"
    subprocess.run(
        ["sh", "-c", '"$@" &', "rollout-reaper", sys.executable, "-I", "-S", "-c", track],
        pass_fds=[watched],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(watched)
    resource_tracker._resource_tracker._fd = held  # type: ignore[attr-defined]  # as in a spawned child
