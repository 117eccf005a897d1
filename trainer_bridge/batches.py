"""Trajectories as tensors, and a model's logprobs of their tokens.

Nothing is shifted. Every per-token tensor has the shape of `input_ids`, and its entry at a position
describes the token at that same position. For the prompt `[7, 8]` and the sample `[5, 6]`:

    input_ids   7    8    5     6
    loss_mask   0    0    1     1
    logprobs    0    0   -1.2  -0.4
    versions   -1   -1    3     4
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollout.common.plain import plain
from rollout.errors import InputError
from rollout.models.image_inputs import (
    image_mask,
    pixel_inputs,
    rotary_owner,
    rotary_positions,
    sparing_text,
    tower_owner,
)
from rollout.models.routers import replaying
from rollout.sampling import Sampling, bans_tokens, cuts_tail, is_plain, shifts_logits
from rollout.sources.unwrap import is_fsdp2
from rollout.types import ENVIRONMENT_VERSION, Trajectory, Turn, images_in

_ROWS_PER_SOFTMAX = 1024
_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
# How far the logits of two packed copies of one sequence may differ, as a share of their spread.
_MOST_ROUNDING = 0.02
_KNOWN_TO_PACK: WeakSet[nn.Module] = WeakSet()


class Inexact(IntEnum):
    """Why a softmax at the sample's temperature cannot reproduce a token's behaviour logprob."""

    TOP_K_OR_TOP_P = 1
    """Or min-p."""
    GRAMMAR = 2
    STALE_KV = 3
    BANS = 4
    """`min_tokens`, `allowed_token_ids` or `thinking_budget`."""
    PENALTIES = 5
    """Or `logit_bias`."""


@dataclass(frozen=True)
class Batch:
    """Trajectories as tensors. Row `i` of a padded batch, or sequence `i` of a packed one, is trajectory `i`.

    A failed sample keeps its place, as one masked padding token.

    Example:
        batch = padded_batch(trajectories).to(model.device)
        ratio = (token_logprobs(model, batch) - batch.untruncated_logprobs).exp()[batch.loss_mask]
    """

    input_ids: Tensor
    position_ids: Tensor
    loss_mask: Tensor
    """True on sampled tokens. False on prompts, padding, failed samples and what an environment wrote."""
    logprobs: Tensor
    """The engine's logprobs. Masked positions hold 0, which stands for no value."""
    versions: Tensor
    """-1 on masked positions."""
    temperatures: Tensor
    """1 on greedy samples, whose logprobs are reported at that temperature."""
    inexact: Tensor
    """An `Inexact`, or 0 where `token_logprobs` reproduces `logprobs` under the same weights."""
    trajectory_index: Tensor
    """`advantages[batch.trajectory_index]` spreads a value for each trajectory over its tokens."""
    attention_mask: Tensor | None = None
    """Padded batches only."""
    cu_seqlens: Tensor | None = None
    """Packed batches only: trajectory `i` spans `cu_seqlens[i]:cu_seqlens[i + 1]`."""
    untruncated_logprobs: Tensor = None  # type: ignore[assignment]
    """What `token_logprobs` reproduces. NaN where a truncated sample was stored without them."""
    kept: NDArray[np.object_] | None = None
    """If any trajectory has `kept_ids`: each token's set, or None. It has the same shape, and stays on the host."""
    replayable: Tensor | None = None
    """Where `token_logprobs(..., truncated=True)` can rebuild the distribution that was sampled from."""
    routed_experts: Tensor | None = None
    """If any trajectory has them: two more dimensions, for layers and experts. -1 where a position has none."""
    image_inputs: dict[str, Tensor] | None = None
    """If any trajectory has images: the model's keywords for all of them in order, such as `pixel_values`."""
    image_mask: Tensor | None = None
    """With those: true where an image's embedding replaces the token's."""

    def __post_init__(self) -> None:
        if self.untruncated_logprobs is None:  # it was put together by hand
            object.__setattr__(self, "untruncated_logprobs", self.logprobs.where(self.inexact == 0, math.nan))

    def to(self, device: torch.device | str) -> Batch:
        moved: dict[str, Any] = {
            name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)
        }
        if self.image_inputs:
            moved["image_inputs"] = {name: t.to(device) for name, t in self.image_inputs.items()}
        return replace(self, **moved)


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
    logits = _logits(model, batch, wanted.roll(-1, dims=1))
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
        _check_packs(model, _core(model) or model, batch)  # its trial pass is not of this batch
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
    sampled, ends = loss_mask.flatten().numpy(), [*starts[1:], loss_mask.numel()]
    placed = [
        (s, start) for s, start, end in zip(samples, starts, ends, strict=True) if sampled[start:end].any()
    ]
    return {
        "kept": _kept(placed, loss_mask.shape) if any(sample.kept_ids for sample in samples) else None,
        "routed_experts": _routed_experts(placed, loss_mask.shape),
        **_images(zip(samples, starts, lengths, strict=True), loss_mask.shape),
    }


def _images(rows: Iterable[tuple[Trajectory, int, int]], shape: torch.Size) -> dict[str, Any]:
    """Each row has its start and length. A masked sample keeps its images, so that it can keep a rank in step."""
    mask, images = torch.zeros(shape.numel(), dtype=torch.bool), []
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
    return {"image_inputs": pixel_inputs(images), "image_mask": mask.view(shape)} if images else {}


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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout and gradients, and restore each submodule's mode afterwards."""
    modes: list[tuple[Any, bool]] = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
            if is_fsdp2(module):
                # With no backward pass to free them, gathered weights would outlive the optimizer's step.
                module.reshard()


def _logits(model: nn.Module, batch: Batch, at: Tensor) -> Tensor:
    """The logits at the true positions of `at`, one row each."""
    inputs: dict[str, Any] = {"input_ids": batch.input_ids, "position_ids": batch.position_ids}
    # transformers keeps packed sequences apart only when it has neither a cache nor a mask.
    inputs |= {"attention_mask": batch.attention_mask, "use_cache": False}
    core = _core(model)
    if batch.cu_seqlens is not None:
        _check_packs(model, core or model, batch)
    if batch.image_inputs is None or batch.image_mask is None:
        return _logits_at(model, core, inputs, batch, at)
    if (owner := tower_owner(model)) is None:
        raise InputError(
            "the batch has images, and the model no vision tower: use AutoModelForImageTextToText"
        )
    if rotary := rotary_owner(model):
        positions = rotary_positions(rotary, batch.input_ids, batch.image_mask, batch.image_inputs)
        if batch.cu_seqlens is not None:
            # Each sample starts at 0, and a first row of plain positions marks where.
            firsts = torch.arange(positions.shape[-1], device=positions.device) - batch.position_ids[0]
            positions = torch.cat([batch.position_ids[None], positions - positions[:1, :, firsts]])
        inputs["position_ids"] = positions
    with sparing_text(owner, batch.input_ids, batch.image_mask) as ids:
        return _logits_at(model, core, inputs | batch.image_inputs | {"input_ids": ids}, batch, at)


def _logits_at(
    model: nn.Module, core: nn.Module | None, inputs: dict[str, Any], batch: Batch, at: Tensor
) -> Tensor:
    if core is None:
        return _run(model, inputs, batch)[at]
    if hasattr(inspect.getmodule(inspect.unwrap(core.forward)), "slice_logits_to_keep"):
        return _run(model, inputs | {"logits_to_keep": at}, batch)
    # Other models take only a list of positions, the same for every row.
    columns = at.any(0).nonzero()[:, 0]
    return _run(model, inputs | {"logits_to_keep": columns}, batch)[at[:, columns]]


def _core(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if "logits_to_keep" in _arguments(module)), None)


def _run(model: nn.Module, inputs: dict[str, Any], batch: Batch) -> Tensor:
    output = model(**inputs)
    return getattr(output, "logits", output).to(batch.input_ids.device)


def _arguments(module: nn.Module) -> Iterable[str]:
    return inspect.signature(type(module).forward).parameters


def _check_packs(model: nn.Module, core: nn.Module, batch: Batch) -> None:
    """Test once that the model keeps packed samples apart. Some silently ignore a restart of `position_ids`."""
    if model in _KNOWN_TO_PACK:
        return
    config = getattr(core, "config", None)
    text = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else None
    leaks = bool(set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS)
    leaks |= (
        text is not None and "logits_to_keep" in _arguments(core) and "position_ids" not in _arguments(core)
    )
    if not leaks:
        positions = torch.arange(4, device=batch.input_ids.device).repeat(2)[None]
        inputs = {"input_ids": positions + 4, "position_ids": positions, "attention_mask": None}
        with evaluating(model):
            first, second = _run(model, inputs | {"use_cache": False}, batch)[0].float().chunk(2)
        leaks = bool((first - second).abs().mean() > _MOST_ROUNDING * first.std(dim=-1).mean())
    if leaks:
        raise InputError(f"{type(core).__name__} would let packed samples see each other: use padded_batch")
    _KNOWN_TO_PACK.add(model)


_FILLERS = {
    "position_ids": (0, torch.long),
    "loss_mask": (False, torch.bool),
    "logprobs": (0.0, torch.float32),
    "untruncated_logprobs": (0.0, torch.float32),
    "versions": (ENVIRONMENT_VERSION, torch.long),
    "temperatures": (1.0, torch.float32),
    "inexact": (0, torch.uint8),
    "replayable": (True, torch.bool),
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
    for first, end, sampling in sample.turns or [Turn(0, count, sample.sampling)]:
        span = slice(start + first, start + end)
        row["temperatures"][span] = sampling.temperature or 1.0
        row["inexact"][span] = _inexact(sampling, sample.stale_kv)
        if is_plain(sampling):
            row["untruncated_logprobs"][span] = row["logprobs"][span]
        else:
            row["replayable"][span] = kept and sampling.return_kept_ids and not shifts_logits(sampling)
    row["inexact"] *= row["loss_mask"]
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
