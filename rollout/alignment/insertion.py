"""Searches for the token that was lost: the one that best explains the logprobs after it."""

from __future__ import annotations

import copy
from typing import Any

import torch

from rollout.alignment.distribution import judge
from rollout.alignment.grammar import unpack
from rollout.alignment.plan import turn_at
from rollout.alignment.reference import Reference
from rollout.alignment.repair import splice
from rollout.alignment.scorer import BATCH_KV_BYTES, LOGIT_ELEMENTS, Scorer
from rollout.alignment.tolerance import EXACT
from rollout.types import Trajectory

_EVIDENCE = 2  # tokens that rank the candidates
_FINALISTS = 3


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
    logits, cache = reference.forward(last, torch.tensor([0]), seen - 1, cache, keep=True)
    scores, device = logits[0, 0].float().cpu(), logits.device
    if (
        allowed := unpack(list(scorer.grammars.masks(reference, sample, at, at + 1)), len(scores))
    ) is not None:
        scores = scores.masked_fill(~torch.from_numpy(allowed[0]), -torch.inf)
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
        branches = copy.deepcopy(cache)
        branches.reorder_cache(torch.zeros(len(group), dtype=torch.long, device=reference.device))
        inputs = torch.cat([group[:, None], following[:-1].expand(len(group), -1)], dim=1)
        logits, _ = reference.forward(inputs, torch.arange(end - at), seen, branches, keep=False)
        masks = [
            mask
            for token in (group.tolist() if turn.sampling.constraint else ())
            for mask in scorer.grammars.masks(reference, splice(sample, at, insert=token), at + 1, end + 1)
        ]
        allowed = unpack(masks, len(scores))
        expected, _ = judge(
            logits.flatten(0, 1),
            following.repeat(len(group)).to(device),
            reported.repeat(len(group)),
            rule,
            None if allowed is None else torch.from_numpy(allowed).to(device),
        )
        misfits.append((expected.view(len(group), -1) - reported).abs().amax(-1).cpu())
    if not misfits:
        return []
    ranked = torch.cat(misfits).sort(stable=True)
    return candidates[ranked.indices[ranked.values.isfinite()][:_FINALISTS]].tolist()
