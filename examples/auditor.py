"""Audits every batch beside the training loop, with copies of only the latest few versions."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from rollout import RolloutError, Trajectory
from rollout.alignment import AuditReport, audit

Weights = dict[str, torch.Tensor]


class Auditor:
    """Runs one audit at a time on a thread, and keeps the weights of the latest `versions` versions for it."""

    def __init__(self, model: Any, versions: int, totals: dict[str, float]) -> None:
        """`model` is a spare one, which each version is loaded into in turn. Results add to `totals`."""
        self._model, self._versions, self._totals = model, versions, totals
        self._held: dict[int, Weights] = {}
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[AuditReport] | None = None

    @property
    def latest(self) -> Weights | None:
        return next(reversed(self._held.values()), None)

    def hold(self, version: int, weights: Weights) -> None:
        self._held = dict([*self._held.items(), (version, weights)][-self._versions :])

    def check(self, samples: list[Trajectory]) -> None:
        self.wait()
        loaders = {version: partial(self._load, weights) for version, weights in self._held.items()}
        # A run audits many times, and one failure stops it.
        self._running = self._thread.submit(audit, samples, loaders, false_alarms=1e-6)

    def wait(self) -> None:
        """Wait for the running audit and add it to the totals. Raise if it failed."""
        running, self._running = self._running, None
        if running is None:
            return
        report, totals = running.result(), self._totals
        totals["tokens"] += report.checked_tokens
        totals["findings"] += len(report.findings)
        totals["inconclusive"] += report.verdict == "inconclusive"
        if report.verdict == "fail":
            raise RolloutError(f"the audit failed, so training stops\n{report.summary()}")
        totals["max_error"] = max(totals["max_error"], report.max_error)
        if not report.ok:
            print(report.summary(), flush=True)

    @torch.no_grad()
    def _load(self, weights: Weights) -> Any:
        for name, parameter in self._model.named_parameters():
            parameter.copy_(weights[name])
        return self._model


def audit_summary(totals: dict[str, float]) -> str:
    return (
        "Audit: {findings} findings in {tokens:,} tokens, largest logprob error {max_error:.1e}, "
        "{inconclusive} inconclusive batches"
    ).format(**totals)
