"""Trajectories as tensors, and a model's logprobs of their tokens.

Nothing is shifted. Every per-token tensor has the shape of `input_ids`, and its entry at a position
describes the token at that same position. For the prompt `[7, 8]` and the sample `[5, 6]`:

    input_ids   7    8    5     6
    loss_mask   0    0    1     1
    logprobs    0    0   -1.2  -0.4
    versions   -1   -1    3     4
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollout.common.plain import plain
from rollout.errors import InputError
from rollout.models.image_inputs import (
    image_mask,
    pixel_inputs,
)
from rollout.models.routers import replaying
from rollout.sampling import Sampling, bans_tokens, cuts_tail, is_plain, shifts_logits
from rollout.types import ENVIRONMENT_VERSION, Trajectory, Turn, images_in
from trainer_bridge.batch import Batch, Inexact
from trainer_bridge.forward import check_packs, logits_of

_ROWS_PER_SOFTMAX = 1024


def padded_batch(
    trajectories: Iterable[Trajectory], *, pad_id: int = 0, keep_aborted: bool = False, multiple_of: int = 1
) -> Batch:
    """A row for each trajectory, padded on the right to a width that `multiple_of` divides."""
    if multiple_of < 1:
        raise InputError(f"multiple_of must be at least 1, not {multiple_of}")
    rows = _rows(samples := list(trajectories), pad_id, keep_aborted)
    lengths = torch.tensor([len(row["input_ids"]) for row in rows])
    width = -(-int(lengths.max()) // multiple_of) * multiple_of
    columns: dict[str, Any] = {}
    for name in rows[0]:
        padded = [
            torch.cat([row[name], _filler(name, width - len(row[name]), pad_id, index)])
            for index, row in enumerate(rows)
        ]
        columns[name] = torch.stack(padded)
    extras = _extras(samples, columns["loss_mask"], range(0, width * len(rows), width), lengths.tolist())
    return Batch(**columns, **extras, attention_mask=(torch.arange(width) < lengths[:, None]).long())


def packed_batch(trajectories: Iterable[Trajectory], *, pad_id: int = 0, keep_aborted: bool = False) -> Batch:
    """One row with no padding, in which `position_ids` start again at each trajectory."""
    rows = _rows(samples := list(trajectories), pad_id, keep_aborted)
    lengths = torch.tensor([0, *(len(row["input_ids"]) for row in rows)])
    columns: dict[str, Any] = {name: torch.cat([row[name] for row in rows])[None] for name in rows[0]}
    extras = _extras(samples, columns["loss_mask"], lengths.cumsum(0)[:-1].tolist(), lengths[1:].tolist())
    return Batch(**columns, **extras, cu_seqlens=lengths.cumsum(0, dtype=torch.int32))


def token_logprobs(model: nn.Module, batch: Batch, *, truncated: bool = False) -> Tensor:
    """Differentiable fp32 logprobs at each sample's temperature, to compare with `batch.untruncated_logprobs`.

    With `truncated` they are among the tokens that the engine kept, to compare with `batch.logprobs`.
    Masked positions hold 0. It runs the model even if all are masked, so that ranks stay in step. A model's
    first packed batch costs one more pass, of eight tokens, to prove that it keeps samples apart.
    """
    wanted = batch.loss_mask
    if truncated and (batch.replayable is None or not batch.replayable[wanted].all()):
        raise InputError(
            "truncated logprobs need samples from Sampling(return_kept_ids=True), with no penalty or logit_bias"
        )
    logits = logits_of(model, batch, wanted.roll(-1, dims=1))
    kept = batch.kept[wanted.cpu().numpy()] if truncated and batch.kept is not None else None
    columns, losses = (logits, batch.temperatures[wanted], batch.input_ids[wanted]), list[Tensor]()
    for some, temperatures, ids in zip(*(x.split(_ROWS_PER_SOFTMAX) for x in columns), strict=True):
        scores = some.float() / temperatures[:, None]
        if kept is not None:
            scores = scores.masked_fill(
                _dropped(kept[len(losses) * _ROWS_PER_SOFTMAX :][: len(ids)], scores), -math.inf
            )
        losses.append(nn.functional.cross_entropy(scores, ids, reduction="none"))
    return torch.zeros_like(batch.logprobs).masked_scatter(wanted, -torch.cat(losses))


@contextmanager
def replay_routing(model: nn.Module, batch: Batch) -> Iterator[None]:
    """Within the block, a mixture of experts sends this batch's tokens to the experts that the engine did.

    Keep the backward pass inside it, since gradient checkpointing runs the routers again.

    Example:
        with replay_routing(model, batch):
            loss_of(token_logprobs(model, batch)).backward()
    """
    if batch.cu_seqlens is not None:
        check_packs(model, batch)  # its trial pass is not of this batch
    if batch.routed_experts is None and batch.loss_mask.any():
        raise InputError(
            "the batch has no routed_experts: they need a mixture of experts, and that config key on"
        )
    experts = batch.routed_experts
    with nullcontext() if experts is None else replaying(model, experts.flatten(0, 1)):
        yield


def _dropped(kept: NDArray[np.object_], scores: Tensor) -> Tensor:
    """For each row of `scores`, the tokens that were not kept. A row with no set drops none."""
    vocab = scores.shape[1]
    words = np.full((len(kept), -(-vocab // 32)), 2**32 - 1, "<u4")
    for row, ids in zip(words, kept, strict=True):
        if ids is not None:
            places, values = (pairs := ids.words())[pairs[:, 0] < len(row)].T
            row[:] = 0
            row[places] = values
    packed = torch.from_numpy(words.view(np.uint8)).to(scores.device)
    bits = packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=scores.device)
    return (bits & 1 == 0).flatten(1)[:, :vocab]


def _extras(
    samples: list[Trajectory], loss_mask: Tensor, starts: Sequence[int], lengths: Sequence[int]
) -> dict[str, Any]:
    """The fields that only some samples have. `starts` are the samples' places in the flattened batch."""
    sampled, rows = loss_mask.flatten().numpy(), list(zip(samples, starts, lengths, strict=True))
    placed = [(sample, start) for sample, start, length in rows if sampled[start : start + length].any()]
    return {
        "kept": _kept(placed, loss_mask.shape) if any(sample.kept_ids for sample in samples) else None,
        "routed_experts": _routed_experts(placed, loss_mask.shape),
        "rewards": {
            name: torch.tensor([sample.rewards.get(name, 0.0) for sample in samples], dtype=torch.float32)
            for name in sorted({name for sample in samples for name in sample.rewards})
        },
        **_images(rows, loss_mask.shape),
    }


def _images(rows: Iterable[tuple[Trajectory, int, int]], shape: torch.Size) -> dict[str, Any]:
    """Each row has its start and length. A masked sample keeps its images, so that it can keep a rank in step."""
    mask, images, sizes = torch.zeros(shape.numel(), dtype=torch.bool), [], []
    for sample, start, length in rows:
        if sample.images and length > 1:
            own, stray = images_in(sample)
            if stray:
                raise InputError(
                    f"a trajectory's ids have no image at position {stray.start}: was its prompt cut?"
                )
            mask[start : start + length] = image_mask(
                torch.tensor([*sample.prompt_ids, *sample.token_ids]), own
            )
            images += own
            sizes += [int(mask[start + image.start : start + image.end].sum()) for image in own]
    if not images:
        return {}
    smallest = min(zip(images, sizes, strict=True), key=lambda pair: pair[1])
    return {"image_inputs": pixel_inputs(images), "image_mask": mask.view(shape), "smallest_image": smallest}


def _kept(placed: list[tuple[Trajectory, int]], shape: torch.Size) -> NDArray[np.object_]:
    kept = np.full(shape.numel(), None, object)
    for sample, start in placed:
        if len(sample.kept_ids) == len(sample.token_ids):
            for at, ids in enumerate(sample.kept_ids, start + len(sample.prompt_ids)):
                kept[at] = ids if ids.data else None
    return kept.reshape(shape)


def _routed_experts(placed: list[tuple[Trajectory, int]], shape: torch.Size) -> Tensor | None:
    known = [(rows, s, start) for s, start in placed if (rows := s.routed_experts) is not None]
    if not known:
        return None
    if len(shapes := {rows.shape[1:] for rows, _, _ in known}) > 1:
        raise InputError(f"the trajectories' routed_experts are of different models: {sorted(shapes)}")
    experts = np.full((shape.numel(), *shapes.pop()), -1, np.int16)
    for rows, sample, start in known:
        rows = rows[: len(sample.prompt_ids) + len(sample.token_ids)]  # its tokens may have been cut
        experts[start : start + len(rows)] = rows
    return torch.from_numpy(experts).unflatten(0, shape)


_FILLERS = {
    "position_ids": (0, torch.long),
    "loss_mask": (False, torch.bool),
    "logprobs": (0.0, torch.float32),
    "untruncated_logprobs": (0.0, torch.float32),
    "versions": (ENVIRONMENT_VERSION, torch.long),
    "temperatures": (1.0, torch.float32),
    "inexact": (0, torch.uint8),
    "replayable": (True, torch.bool),
    "turn_index": (-1, torch.long),
    "turn_rewards": (0.0, torch.float32),
}


def _filler(name: str, length: int, pad_id: int, index: int) -> Tensor:
    """A column's entries on masked padding."""
    own = {"input_ids": (pad_id, torch.long), "trajectory_index": (index, torch.long)}
    value, dtype = own.get(name) or _FILLERS[name]
    return torch.full((length,), value, dtype=dtype)


def _rows(trajectories: Iterable[Trajectory], pad_id: int, keep_aborted: bool) -> list[dict[str, Tensor]]:
    if not isinstance(pad_id := plain(pad_id), int) or pad_id < 0:
        raise InputError(f"pad_id must be a token id, not {pad_id!r}")
    rows = [_row(trajectory, index, pad_id, keep_aborted) for index, trajectory in enumerate(trajectories)]
    if not rows:
        raise InputError("a batch needs at least one trajectory")
    return rows


def _row(sample: Trajectory, index: int, pad_id: int, keep_aborted: bool) -> dict[str, Tensor]:
    if not isinstance(sample, Trajectory):
        raise InputError(f"item {index} is a {type(sample).__name__}, not a Trajectory")
    failed = sample.finish_reason == "error" or (sample.finish_reason == "aborted" and not keep_aborted)
    empty = failed or not sample.token_ids
    start, count = len(sample.prompt_ids), len(sample.token_ids)
    names = ("input_ids", "trajectory_index", *_FILLERS)
    row = {name: _filler(name, 1 if empty else start + count, pad_id, index) for name in names}
    if empty:
        return row
    if not count == len(sample.logprobs) == len(sample.versions) == len(sample.loss_mask):
        raise InputError(f"trajectory {index}: token_ids, logprobs, versions and loss_mask differ in length")
    if not start and sample.loss_mask[0]:
        raise InputError(f"trajectory {index} has no prompt")
    sampled = torch.tensor(sample.loss_mask, dtype=torch.bool)
    row["input_ids"] = torch.tensor([*sample.prompt_ids, *sample.token_ids], dtype=torch.long)
    row["position_ids"] = torch.arange(start + count)
    row["loss_mask"][start:] = sampled
    row["logprobs"][start:] = torch.tensor(sample.logprobs).where(sampled, 0.0)
    row["versions"][start:] = torch.tensor(sample.versions).where(sampled, ENVIRONMENT_VERSION)
    # Code that cuts a trajectory may not know of these two, so a list of another length counts as absent.
    untruncated = (
        sample.untruncated_logprobs if len(sample.untruncated_logprobs) == count else [math.nan] * count
    )
    kept = len(sample.kept_ids) == count
    row["untruncated_logprobs"][start:] = torch.tensor(untruncated).where(sampled, 0.0)
    turns = sample.turns or [Turn(0, count, sample.sampling)]
    if len(rewards := sample.turn_rewards or [0.0] * len(turns)) < len(turns):
        raise InputError(f"trajectory {index} has fewer turn_rewards than turns")
    for number, (first, end, sampling) in enumerate(turns):
        span = slice(start + first, start + end)
        row["turn_index"][span], row["turn_rewards"][span] = number, rewards[number]
        row["temperatures"][span] = sampling.temperature or 1.0
        row["inexact"][span] = _inexact(sampling, sample.stale_kv)
        if is_plain(sampling):
            row["untruncated_logprobs"][span] = row["logprobs"][span]
        else:
            row["replayable"][span] = kept and sampling.return_kept_ids and not shifts_logits(sampling)
    for name in ("inexact", "turn_index", "turn_rewards"):
        row[name].masked_fill_(~row["loss_mask"], _FILLERS[name][0])
    return row


def _inexact(sampling: Sampling, stale_kv: bool) -> int:
    causes = {
        Inexact.STALE_KV: stale_kv,
        Inexact.GRAMMAR: sampling.constraint is not None,
        Inexact.TOP_K_OR_TOP_P: cuts_tail(sampling),
        Inexact.BANS: bans_tokens(sampling),
        Inexact.PENALTIES: shifts_logits(sampling),
    }
    return next((cause for cause, holds in causes.items() if holds), 0)
