"""Edits a trajectory so that a diagnosis can be tested, and searches for a token that was lost."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

import torch

from rollout.alignment.distribution import judge
from rollout.alignment.grammar import unpack
from rollout.alignment.plan import turn_at
from rollout.alignment.reference import Reference
from rollout.alignment.scorer import BATCH_KV_BYTES, LOGIT_ELEMENTS, Scorer
from rollout.alignment.tolerance import EXACT
from rollout.types import Trajectory

T = TypeVar("T")
_NO_DETAILS: dict[str, Any] = {"untruncated_logprobs": [], "top_logprobs": [], "kept_ids": []}
_EVIDENCE = 2  # tokens that rank the candidates
_FINALISTS = 3


def splice(sample: Trajectory, at: int, remove: int = 0, insert: int | None = None) -> Trajectory:
    """Copy `sample`, removing `remove` tokens at `at` or inserting `insert` there with a logprob of 0."""
    new = [] if insert is None else [insert]

    def move(index: int) -> int:
        return index if index <= at else max(at, index - remove) + len(new)

    return replace(
        sample,
        token_ids=[*sample.token_ids[:at], *new, *sample.token_ids[at + remove :]],
        logprobs=[*sample.logprobs[:at], *[0.0] * len(new), *sample.logprobs[at + remove :]],
        versions=[*sample.versions[:at], *[sample.versions[at]] * len(new), *sample.versions[at + remove :]],
        loss_mask=[],
        **_NO_DETAILS,
        resumes=[resume._replace(index=move(resume.index)) for resume in sample.resumes],
        kept_kv=[kept._replace(index=move(kept.index)) for kept in sample.kept_kv],
        # Routing is kept by the engine's own positions, which a true repair gives the tokens back.
        rerouted=[change._replace(index=move(change.index)) for change in sample.rerouted],
        turns=[turn._replace(start=move(turn.start), end=move(turn.end)) for turn in sample.turns],
    )


def swap(sample: Trajectory, at: int) -> Trajectory:
    """Copy `sample`, with token `at` and the next one changing places, each with its logprob."""

    def swapped(column: list[T]) -> list[T]:
        return [*column[:at], column[at + 1], column[at], *column[at + 2 :]]

    return replace(
        sample, token_ids=swapped(sample.token_ids), logprobs=swapped(sample.logprobs), **_NO_DETAILS
    )


def search_width(scorer: Scorer) -> int:
    """How many candidate tokens to try. A larger model gets fewer."""
    return int(min(max((3e12 if scorer.on_gpu else 3e10) / scorer.parameters, 32), 1024))


def best_insertions(
    scorer: Scorer, reference: Reference, sample: Trajectory, at: int, length: int, cache: Any
) -> list[int]:
    """The best few ids to put before token `at`. `cache` holds everything but the last token before it."""
    turn = turn_at(sample, at)
    end = at + 1
    while end < min(at + _EVIDENCE, turn.end, length) and sample.versions[end] == sample.versions[at]:
        end += 1
    seen = len(sample.prompt_ids) + at
    if reference.positions and seen + end - at > reference.positions:
        return []
    last = torch.tensor([[sample.token_ids[at - 1] if at else sample.prompt_ids[-1]]])
    states, cache = reference.read(last, seen - 1, cache, keep=True)
    logits = reference.logits(states[0])
    scores, device = logits[0].cpu(), logits.device
    masks = list(scorer.grammars.masks(reference, sample, at, at + 1))
    if (allowed := unpack(masks, len(scores), scores.device)) is not None:
        scores = scores.masked_fill(~allowed[0], -torch.inf)
    width = min(search_width(scorer), int(scores.isfinite().sum()))
    candidates = scores.topk(width).indices

    rule = scorer.rule(reference, sample, turn)
    following = torch.tensor(sample.token_ids[at:end])
    reported = torch.tensor(sample.logprobs[at:end], dtype=torch.float32, device=device)
    most = min(LOGIT_ELEMENTS // (_EVIDENCE * reference.vocab), BATCH_KV_BYTES // (seen * reference.kv_bytes))
    misfits: list[torch.Tensor] = []
    start = 0
    while start < width and not (misfits and misfits[-1].min() < EXACT):
        group = candidates[start : start + max(1, min(most, 8 + 8 * start))]  # likely ids first, and cheaply
        start += len(group)
        branches = reference.branches(cache, len(group))
        inputs = torch.cat([group[:, None], following[:-1].expand(len(group), -1)], dim=1)
        states, _ = reference.read(inputs, seen, branches, keep=False)
        masks = [
            mask
            for token in (group.tolist() if turn.sampling.constraint else ())
            for mask in scorer.grammars.masks(reference, splice(sample, at, insert=token), at + 1, end + 1)
        ]
        expected, _ = judge(
            reference.logits(states.flatten(0, 1)),
            following.repeat(len(group)).to(device),
            reported.repeat(len(group)),
            rule,
            unpack(masks, len(scores), device),
        )
        misfits.append((expected.view(len(group), -1) - reported).abs().amax(-1).cpu())
    if not misfits:
        return []
    ranked = torch.cat(misfits).sort(stable=True)
    return candidates[ranked.indices[ranked.values.isfinite()][:_FINALISTS]].tolist()
