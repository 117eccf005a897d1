"""Checks what a trajectory has beside its logprobs: the untruncated ones, the top ones and the kept ids."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.alignment.distribution import SamplingRule, judge
from rollout.models.logprobs import KeptSets
from rollout.sampling import Sampling, is_plain, shifts_logits
from rollout.types import Trajectory


def turns_with_details(sample: Trajectory) -> Callable[[Sampling], bool]:
    """Tells whether a turn with some sampling has anything to check."""
    untruncated = _column(sample, sample.untruncated_logprobs)
    always = bool(_column(sample, sample.top_logprobs) or _column(sample, sample.kept_ids))
    always |= bool(untruncated) and not np.array_equal(untruncated, sample.logprobs)
    return lambda sampling: always or (bool(untruncated) and not is_plain(sampling))


def first_wrong(
    logits: Tensor, tokens: Tensor, sample: Trajectory, sampling: Sampling, first: int, rule: SamplingRule
) -> tuple[int, str] | None:
    """Of the `tokens` from `first` on, the first with a wrong detail, and what is wrong. `logits` are the raw ones."""
    whole, wrong = rule._replace(temperature=rule.temperature or 1.0, top_k=0, top_p=1.0, min_p=0.0), []
    own = slice(first, first + len(tokens))

    def compare(name: str, column: list[float], given: Any = True, allowed: Tensor | None = None) -> None:
        reported = np.asarray(column[own], np.float32)
        verdicts = judge(logits, tokens, torch.from_numpy(reported).to(logits.device), whole, allowed)
        expected, bad = torch.stack(verdicts).cpu().numpy()
        if len(rows := np.flatnonzero(bad * given)):
            row = int(rows[0])
            wrong.append((first + row, f"{name} is {reported[row]:.4f}, and not {expected[row]:.4f}"))

    if _column(sample, sample.untruncated_logprobs):
        compare("its untruncated logprob", sample.untruncated_logprobs)
    kept = _column(sample, sample.kept_ids)[own]
    if any(given := [bool(ids.data) for ids in kept]) and not shifts_logits(sampling):
        allowed = ~KeptSets(kept, logits.shape[1], logits.device).all_dropped(range(len(kept)))
        compare("its logprob among kept_ids", sample.logprobs, given, allowed)
    tops = _column(sample, sample.top_logprobs)[own]
    if any(tops) and not (fits := _tops_fit(logits, tops, whole)).all():
        wrong.append((first + int(fits.argmin()), "its top_logprobs are not those of the likeliest tokens"))
    return min(wrong, default=None)


def _tops_fit(logits: Tensor, tops: Sequence[dict[int, float]], rule: SamplingRule) -> np.ndarray:
    """For each row. One that has no top logprobs fits."""
    vocab, device = logits.shape[1], logits.device
    readable = np.array(
        [all(0 <= token < vocab for token in top) and not any(map(math.isnan, top.values())) for top in tops]
    )
    sizes = np.array([len(top) for top in tops]) * readable
    # A shorter row is filled up with its first entry.
    table = np.zeros((2, len(tops), max(sizes.max(), 1)))
    for row in np.flatnonzero(sizes).tolist():
        entries = list(tops[row].items())
        table[:, row] = np.transpose(entries + entries[:1] * (table.shape[2] - len(entries)))
    ids, reported = torch.from_numpy(table).to(device)
    room = rule.noise.slack(logits) / rule.temperature + rule.noise.floor
    expected = (logits.float() / rule.temperature).log_softmax(-1)
    ours, last = expected.gather(1, ids.long()), torch.from_numpy(np.maximum(sizes - 1, 0)).to(device)
    least = expected.topk(table.shape[2]).values.gather(1, last[:, None])[:, 0]
    fits = ((ours - reported.float()).abs().amax(-1) <= room) & (ours.amin(-1) >= least - room)
    return readable & (fits.cpu().numpy() | (sizes == 0))


def _column(sample: Trajectory, column: list[Any]) -> list[Any]:
    """Code that cuts a trajectory may not know of these columns, so one of another length counts as absent."""
    return column if len(column) == len(sample.token_ids) else []
