"""Clean-up that still happens when this process is killed with SIGKILL."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable

# The watcher is a grandchild in its own session, so that nothing aimed at us or our children hits it.
_SCRIPT = 'exec 3<&0; (read -r _ <&3; [ -z "$1" ] || kill -s KILL -- "-$1"; rm -rf -- "$2") &'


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
