"""What the scheduler adds to a request's outputs: its logprobs, and notes that it was resumed or saw stale KV."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scheduler_ext.ledger.steps import LedgerStep
from scheduler_ext.protocol import KEPT_KV, LOGPROBS, RESUME, STALE_KV, Cause

NONFINITE_LOGITS = (
    "the model's logits are NaN or infinite: its activations overflowed, as they do once training diverges "
    "or a weight is far too large"
)


@dataclass
class _Pending:
    """One request's unsent notes: its resumes, and the steps that attend to stale KV."""

    resumes: list[tuple[int, Cause, bool]] = field(default_factory=list)
    stale_steps: range = range(0)
    kept_kv: int = 0


class Notes:
    """Holds each note until the tokens that it describes come out.

    Frames already in flight at a pause or a preemption come out after it, yet were computed before it. So
    a note names the first step that it applies to, and waits for tokens from that step or a later one.
    """

    def __init__(self) -> None:
        self.pending: dict[str, _Pending] = {}
        self._told_stale: set[str] = set()

    def interrupted(self, request_id: str, next_step: int, cause: Cause, recomputed: bool) -> None:
        pending = self.pending.setdefault(request_id, _Pending())
        pending.resumes.append((next_step, cause, recomputed))
        if recomputed:
            stale = pending.stale_steps
            pending.stale_steps = range(stale.start, min(stale.stop, next_step))

    def kept_old_kv(self, request_id: str, next_step: int, from_earlier_turns: int = 0) -> None:
        if request_id in self._told_stale:
            return
        pending = self.pending.setdefault(request_id, _Pending())
        if pending.stale_steps.stop != sys.maxsize:  # or else an earlier step has old KV already
            pending.stale_steps, pending.kept_kv = range(next_step, sys.maxsize), from_earlier_turns

    def take(self, request_id: str, step: int) -> dict[str, Any]:
        """The notes for tokens that `step` produced."""
        pending = self.pending[request_id]
        notes: dict[str, Any] = {}
        if due := [resume for resume in pending.resumes if resume[0] <= step]:
            del pending.resumes[: len(due)]
            paused = any(cause == "pause" for _, cause, _ in due)
            notes[RESUME] = ["pause" if paused else "preemption", any(again for _, _, again in due)]
        if step in pending.stale_steps:
            notes |= {STALE_KV: True} | ({KEPT_KV: pending.kept_kv} if pending.kept_kv else {})
            self._told_stale.add(request_id)
        if step >= pending.stale_steps.start:
            pending.stale_steps = range(0)
        if not pending.resumes and not pending.stale_steps:
            del self.pending[request_id]
        return notes

    def forget(self, request_id: str) -> None:
        self.pending.pop(request_id, None)
        self._told_stale.discard(request_id)


def attach(outputs: Iterable[Any], request_ids: Sequence[str], scores: Any) -> None:
    """`scores` is the step's `LogprobsLists`, whose first column is the sampled token's.

    An output whose tokens are not the ones that were scored gets no logprobs.
    """
    scored, logprobs = scores.logprob_token_ids[:, 0].tolist(), scores.logprobs[:, 0].tolist()
    starts = dict(zip(request_ids, scores.cu_num_generated_tokens or range(len(scored)), strict=False))
    for output in outputs:
        if tokens := output.new_token_ids:
            start = starts[output.request_id]
            end = start + len(tokens)
            if scored[start:end] == tokens:
                note = {LOGPROBS: logprobs[start:end]}
                output.kv_transfer_params = note | other if (other := output.kv_transfer_params) else note


def packed_logprobs(step: LedgerStep, scores: Any) -> bytes:
    """A float32 for each token that the step sampled, or NaN where the worker scored another token."""
    starts = np.array(scores.cu_num_generated_tokens or range(len(step.sizes)))[: len(step.sizes)]
    rows = np.repeat(starts + step.sizes - step.ends, step.sizes) + np.arange(len(step.sampled))
    is_own = scores.logprob_token_ids[rows, 0] == step.sampled
    return np.where(is_own, scores.logprobs[rows, 0], np.nan).astype(np.float32).tobytes()


def attach_details(outputs: Iterable[Any], details: Any) -> None:
    """`details` is the step's `Details`."""
    for output in outputs:
        if output.request_id in details.requests and output.new_token_ids:
            note = details.note(output.request_id, len(output.new_token_ids))
            output.kv_transfer_params = note | (output.kv_transfer_params or {})


def append_output(batch: Any, output: Any) -> None:
    """Add an output that has no tokens to a step's `EngineCoreOutputs`, and to its `packed_logprobs`."""
    batch.outputs.append(output)
    if (packed := batch.packed_logprobs) is not None:
        packed.cu_num_generated_tokens.append(len(packed.logprobs))


def repack_logprobs(batch: Any) -> None:
    """Drop from a step's `packed_logprobs` those of the tokens that were cut from the end of an output."""
    if (packed := batch.packed_logprobs) is not None:
        kept = [
            (row, row, min(len(output.new_token_ids), len(packed.slice_request(row).logprobs)))
            for row, output in enumerate(batch.outputs)
        ]
        batch.packed_logprobs = packed.gather_requests(kept, len(kept))


def withhold(request_ids: Sequence[str], sampled: Sequence[list[int]], scores: Any) -> list[str]:
    """Cut each frame, in place, before its first token that was drawn from NaN or infinite logits.

    Returns the requests whose frames were cut.

    `scores` is the step's `LogprobsLists`, whose first column is the sampled token's.
    """
    finite = np.isfinite(scores.logprobs[:, 0])
    if finite.all():
        return []
    cut = []
    starts = scores.cu_num_generated_tokens or range(len(finite))
    for request_id, frame, start in zip(request_ids, sampled, starts, strict=False):
        if not (good := finite[start : start + len(frame)]).all():
            del frame[int(good.argmin()) :]
            cut.append(request_id)
    return cut
