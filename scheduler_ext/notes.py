"""Notes tell the client that a request was resumed, or that it attended to KV from older weights.

Frames already in flight at a pause or a preemption come out after it, yet were computed before it. So
a note names the first step that it applies to, and waits for tokens from that step or a later one.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

from scheduler_ext.protocol import RESUME, STALE_KV, Cause


@dataclass
class _Pending:
    """One request's unsent notes: its resumes, and the steps that attend to stale KV."""

    resumes: list[tuple[int, Cause, bool]] = field(default_factory=list)
    stale_steps: range = range(0)


class Notes:
    """Holds each note until the tokens that it describes come out."""

    def __init__(self) -> None:
        self.pending: dict[str, _Pending] = {}
        self._told_stale: set[str] = set()

    def interrupted(self, request_id: str, next_step: int, cause: Cause, recomputed: bool) -> None:
        pending = self.pending.setdefault(request_id, _Pending())
        pending.resumes.append((next_step, cause, recomputed))
        if recomputed:
            stale = pending.stale_steps
            pending.stale_steps = range(stale.start, min(stale.stop, next_step))

    def kept_old_kv(self, request_id: str, next_step: int) -> None:
        if request_id not in self._told_stale:
            self.pending.setdefault(request_id, _Pending()).stale_steps = range(next_step, sys.maxsize)

    def take(self, request_id: str, step: int) -> dict[str, Any]:
        """The notes for tokens that `step` produced."""
        pending = self.pending[request_id]
        notes: dict[str, Any] = {}
        if due := [resume for resume in pending.resumes if resume[0] <= step]:
            del pending.resumes[: len(due)]
            paused = any(cause == "pause" for _, cause, _ in due)
            notes[RESUME] = ["pause" if paused else "preemption", any(again for _, _, again in due)]
        if step in pending.stale_steps:
            notes[STALE_KV] = True
            self._told_stale.add(request_id)
        if step >= pending.stale_steps.start:
            pending.stale_steps = range(0)
        if not pending.resumes and not pending.stale_steps:
            del self.pending[request_id]
        return notes

    def forget(self, request_id: str) -> None:
        self.pending.pop(request_id, None)
        self._told_stale.discard(request_id)
