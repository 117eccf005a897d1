"""Whether an engine has stalled, and why its core died.

vLLM tells the actor only that the core died, so the cause is read from the actor's log.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

_SIGNS_OF_PROGRESS = ("prefill_tokens", "steps")
_TAIL_BYTES = 1 << 20
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_ERROR_LINE = re.compile(
    r"^\((?P<process>(?:EngineCore|Worker)[^)]*)\).*? ERROR .*?\[(?P<site>\S+:\d+)\] (?P<text>.*)"
)
_FATAL = re.compile(
    r"(EngineCore|WorkerProc) (failed|encountered a fatal error|hit an exception)|Error getting async"
)
_WORKER_EXIT = re.compile(r"Worker proc \S+ died unexpectedly \(exit code: [^)]*\)")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(: .*)?")
_ECHO = re.compile(r"root cause|Executor failed|EngineDeadError|: cancelled$")
"""What the core raises when the fault is a worker's."""


class StallTimer:
    """Times how long an engine core has been stalled.

    It adds up the short intervals that `advance` is given, so that an actor which was frozen does not count that.
    """

    def __init__(self) -> None:
        self.stats: dict[str, Any] = {}
        """The scheduler's latest."""
        self._silent_s = self._stuck_s = 0.0
        self._excused: Hashable | None = None

    @property
    def stalled_s(self) -> float:
        """For how long the core has not answered, or has had work and done none."""
        return max(self._silent_s, self._stuck_s)

    def advance(self, seconds: float, *, update: Hashable | None, has_work: bool) -> None:
        """`update` names the sync or restore whose step is running, which has a deadline of its own.

        Only one update excuses a silence. Each ends the one before it, so together they could excuse it for ever.
        """
        if self._excused is None:
            self._excused = update
        if update is None or update != self._excused:
            self._silent_s += seconds
        self._stuck_s = self._stuck_s + seconds if has_work and update is None else 0.0

    def answered(self, stats: Mapping[str, Any]) -> None:
        self._silent_s, self._excused = 0.0, None
        if any(stats.get(key) != self.stats.get(key) for key in _SIGNS_OF_PROGRESS):
            self._stuck_s = 0.0
        self.stats = dict(stats)


def logged_cause() -> str | None:
    """The fatal error in this process's output, which its engine core and workers share."""
    logs = {path.resolve() for stream in (1, 2) if (path := Path(f"/proc/self/fd/{stream}")).is_file()}
    return fatal_error("\n".join(map(_tail, sorted(logs))))


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return file.read().decode(errors="replace")


def fatal_error(log: str) -> str | None:
    """The exception that vLLM logged as the end of its core or of a worker. Other tracebacks do not count."""
    reports: list[tuple[str, list[str]]] = []
    open_reports: dict[tuple[str, str], list[str]] = {}  # the ranks' lines are interleaved
    for line in _COLOUR.sub("", log).splitlines():
        if found := _ERROR_LINE.match(line):
            source, text = (found["process"], found["site"]), found["text"]
            if _FATAL.match(text) or _WORKER_EXIT.match(text):
                reports.append((found["process"], open_reports.setdefault(source, [])))
            open_reports.get(source, []).append(text)
    causes = [(process, cause) for process, lines in reports if (cause := _raised(lines))]
    # A worker's error can be survived, so the core's own word comes first. Of workers, the first to fail does.
    causes.sort(key=lambda each: (bool(_ECHO.search(each[1])), not each[0].startswith("EngineCore")))
    return causes[0][1][:500] if causes else None


def _raised(lines: list[str]) -> str | None:
    """The exception that ends the last traceback in `lines`, unless they tell of a worker's exit."""
    if found := _WORKER_EXIT.match(lines[0]):
        return found[0]
    last = max((index for index, line in enumerate(lines) if line.startswith("Traceback (")), default=None)
    return None if last is None else next(filter(_EXCEPTION.fullmatch, lines[last + 1 :]), None)


def exit_cause(code: int | None) -> str | None:
    """For a core that logged nothing."""
    if code == -signal.SIGKILL:
        return "it was killed by SIGKILL, as when the host runs out of memory"
    if code is not None and code < 0:
        return f"it was killed by signal {-code} ({signal.strsignal(-code)})"
    return f"it exited with code {code}" if code else None
