"""Checks what a trajectory has beside its logprobs: the untruncated ones, the top ones and the kept ids."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.alignment.distribution import SamplingRule, judge
from rollout.sampling import Sampling, is_plain, shifts_logits
from rollout.types import Trajectory


def has_details(sample: Trajectory, sampling: Sampling) -> bool:
    untruncated = _column(sample, sample.untruncated_logprobs)
    differs = bool(untruncated) and (not is_plain(sampling) or untruncated != sample.logprobs)
    return differs or bool(_column(sample, sample.top_logprobs) or _column(sample, sample.kept_ids))


def first_wrong(
    logits: Tensor, sample: Trajectory, sampling: Sampling, indices: list[int], rule: SamplingRule
) -> tuple[int, str] | None:
    """The first of the tokens at `indices` that has a wrong detail, and what is wrong. `logits` are the raw ones."""
    whole, wrong = rule._replace(temperature=rule.temperature or 1.0, top_k=0, top_p=1.0, min_p=0.0), []
    tokens = torch.tensor([sample.token_ids[at] for at in indices], device=logits.device)

    def compare(name: str, column: list[float], rows: list[int], allowed: Tensor | None = None) -> None:
        reported = logits.new_tensor([column[indices[row]] for row in rows], dtype=torch.float32)
        expected, bad = judge(logits[rows], tokens[rows], reported, whole, allowed)
        if bad.any():
            place = int(bad.nonzero()[0])
            wrong.append(
                (indices[rows[place]], f"{name} is {reported[place]:.4f}, and not {expected[place]:.4f}")
            )

    if _column(sample, sample.untruncated_logprobs):
        compare("its untruncated logprob", sample.untruncated_logprobs, list(range(len(indices))))
    kept = [sample.kept_ids[at] for at in indices] if _column(sample, sample.kept_ids) else []
    if (rows := [row for row, ids in enumerate(kept) if ids.data]) and not shifts_logits(sampling):
        allowed = np.stack([np.isin(np.arange(logits.shape[1]), kept[row].ids()) for row in rows])
        compare(
            "its logprob among kept_ids", sample.logprobs, rows, torch.from_numpy(allowed).to(logits.device)
        )
    for row, at in enumerate(indices if _column(sample, sample.top_logprobs) else ()):
        if sample.top_logprobs[at] and not _top_fits(logits[row], sample.top_logprobs[at], whole):
            wrong.append((at, "its top_logprobs are not those of the likeliest tokens"))
            break
    return min(wrong, default=None)


def _top_fits(logits: Tensor, top: dict[int, float], rule: SamplingRule) -> bool:
    if not all(0 <= token < len(logits) for token in top) or any(map(math.isnan, top.values())):
        return False
    room = float(rule.noise.slack(logits)) / rule.temperature + rule.noise.floor
    expected = (logits.float() / rule.temperature).log_softmax(-1)
    ours = expected[list(top)]
    near = (ours - ours.new_tensor(list(top.values()))).abs().max() <= room
    return bool(near and ours.min() >= expected.topk(len(top)).values[-1] - room)


def _column(sample: Trajectory, column: list[Any]) -> list[Any]:
    """Code that cuts a trajectory may not know of these columns, so one of another length counts as absent."""
    return column if len(column) == len(sample.token_ids) else []
