"""Computes a step's grammar masks on other threads, so that the scheduler can walk away from one that is stuck.

One call into xgrammar can take minutes, and cannot be interrupted. It releases the GIL, though, so the
scheduler's thread is free to watch the clock.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from scheduler_ext.grammar.guard import GrammarGuard

_CHECKS = 20
"""The limit is counted in this many waits, so that time for which the process was frozen counts as one."""
_SERIAL_REQUESTS = 128
_MOST_THREADS = max(1, min((os.cpu_count() or 1) // 2, 8))

MaskJob = tuple[GrammarGuard, Sequence[int]]
"""A request's guard, and its draft tokens in this step."""


def threads_for(requests: int) -> int:
    """As vLLM does, use several threads only for a large batch."""
    return _MOST_THREADS if requests > _SERIAL_REQUESTS else 1


class _Worker:
    """Takes jobs from a queue that it shares, until the queue is empty or the worker is abandoned."""

    def __init__(self, jobs: deque[MaskJob]) -> None:
        self.guard: GrammarGuard | None = None
        self.thread_id = 0
        self.abandoned = False
        self._jobs = jobs

    def run(self) -> None:
        self.thread_id = threading.get_native_id()
        with contextlib.suppress(IndexError):
            while not self.abandoned:
                self.guard, drafts = self._jobs.popleft()
                self.guard.compute_masks(drafts)


class MaskComputer:
    """Gives each request at most `limit_s` for its masks of one step."""

    def __init__(self, limit_s: float) -> None:
        self._wait_s = limit_s / _CHECKS
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "rollout-masks")

    def compute(self, jobs: Sequence[MaskJob]) -> None:
        """Return when each guard has its masks, or has an error."""
        queue = deque(jobs)
        while queue:  # it has jobs left only if every worker was abandoned
            self._run([_Worker(queue) for _ in range(threads_for(len(jobs)))])

    def _run(self, workers: list[_Worker]) -> None:
        running = {self._pool.submit(worker.run): worker for worker in workers}
        seen: dict[_Worker, deque[GrammarGuard | None]] = {
            worker: deque(maxlen=_CHECKS) for worker in workers
        }
        while running:
            done, _ = wait(running, self._wait_s)
            for future, worker in list(running.items()):
                seen[worker].append(guard := worker.guard)
                if future in done:
                    del running[future]
                    future.result()
                elif guard is not None and seen[worker].count(guard) == _CHECKS:
                    del running[future]
                    self._abandon(worker, guard)

    def _abandon(self, worker: _Worker, guard: GrammarGuard) -> None:
        """The thread runs on until xgrammar returns. It gets the lowest priority, and is never used again."""
        worker.abandoned = True
        guard.run_out_of_time()
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, worker.thread_id, 19)
        self._pool.shutdown(wait=False)
        self._pool = ThreadPoolExecutor(_MOST_THREADS, "rollout-masks")
