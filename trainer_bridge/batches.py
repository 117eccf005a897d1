"""Trajectories as tensors.

Nothing is shifted. Every per-token tensor has the shape of `input_ids`, and its entry at a position
describes the token at that same position. For the prompt `[7, 8]` and the sample `[5, 6]`:

    input_ids   7    8    5     6
    loss_mask   0    0    1     1
    logprobs    0    0   -1.2  -0.4
    versions   -1   -1    3     4
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.common.plain import plain
from rollout.errors import InputError
from rollout.models.image_inputs import image_mask, pixel_inputs
from rollout.models.prefixes import PrefixTree, Tokens
from rollout.sampling import Sampling, bans_tokens, cuts_tail, is_plain, shifts_logits
from rollout.types import ENVIRONMENT_VERSION, Trajectory, Turn, images_in
from trainer_bridge.batch import Batch, Inexact

_MASKED = {
    "loss_mask": (False, np.bool_),
    "logprobs": (0.0, np.float32),
    "untruncated_logprobs": (0.0, np.float32),
    "versions": (ENVIRONMENT_VERSION, np.int64),
    "temperatures": (1.0, np.float32),
    "inexact": (0, np.uint8),
    "replayable": (True, np.bool_),
    "turn_index": (-1, np.int64),
    "turn_rewards": (0.0, np.float32),
}
"""The columns that describe a sampled token, each with its entry for any other."""


def padded_batch(
    trajectories: Iterable[Trajectory], *, pad_id: int = 0, keep_aborted: bool = False, multiple_of: int = 1
) -> Batch:
    """A row for each trajectory, padded on the right to a width that `multiple_of` divides."""
    if multiple_of < 1:
        raise InputError(f"multiple_of must be at least 1, not {multiple_of}")
    lengths = lengths_of(samples := list(trajectories), keep_aborted)
    width = -(-max(lengths) // multiple_of) * multiple_of
    fields = _fields(
        samples, lengths, range(0, width * len(samples) + 1, width), (len(samples), width), pad_id
    )
    return Batch(**fields, attention_mask=(torch.arange(width) < torch.tensor(lengths)[:, None]).long())


def packed_batch(trajectories: Iterable[Trajectory], *, pad_id: int = 0, keep_aborted: bool = False) -> Batch:
    """One row with no padding, in which `position_ids` start again at each trajectory."""
    return _packed(list(trajectories), pad_id, keep_aborted, share=False)


def tree_batch(trajectories: Iterable[Trajectory], *, pad_id: int = 0, keep_aborted: bool = False) -> Batch:
    """A packed batch whose shared prefixes `token_logprobs` computes once. It needs a transformers model."""
    return _packed(list(trajectories), pad_id, keep_aborted, share=True)


def lengths_of(samples: Sequence[Trajectory], keep_aborted: bool) -> list[int]:
    """The tokens that each has in a batch. It is 1 for a sample that is left out, and more for any other."""
    if not samples:
        raise InputError("a batch needs at least one trajectory")
    lengths = []
    for index, sample in enumerate(samples):
        if not isinstance(sample, Trajectory):
            raise InputError(f"item {index} is a {type(sample).__name__}, not a Trajectory")
        prompt, count = len(sample._stored("prompt_ids")), len(sample._stored("token_ids"))
        if (
            not count
            or sample.finish_reason == "error"
            or (sample.finish_reason == "aborted" and not keep_aborted)
        ):
            lengths.append(1)
            continue
        if any(len(sample._stored(name)) != count for name in ("logprobs", "versions", "loss_mask")):
            raise InputError(
                f"trajectory {index}: token_ids, logprobs, versions and loss_mask differ in length"
            )
        if not prompt and sample._stored("loss_mask")[0]:
            raise InputError(f"trajectory {index} has no prompt")
        if 0 < len(sample.turn_rewards) < len(sample.turns):
            raise InputError(f"trajectory {index} has fewer turn_rewards than turns")
        lengths.append(prompt + count)
    return lengths


def tokens_of(sample: Trajectory, length: int, pad_id: int) -> Tokens:
    """What a batch gives a model for it."""
    if length == 1:
        return Tokens(np.array([pad_id]))
    ids = np.concatenate([sample.as_array("prompt_ids"), sample.as_array("token_ids")])
    return Tokens(
        ids, sample.routed_experts if sample.as_array("loss_mask").any() else None, images_in(sample)[0]
    )


def rewards_of(samples: Sequence[Trajectory]) -> dict[str, Tensor] | None:
    names = sorted({name for sample in samples for name in sample.rewards})
    columns = {name: [float(sample.rewards.get(name, 0)) for sample in samples] for name in names}
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in columns.items()} or None


def _packed(samples: list[Trajectory], pad_id: int, keep_aborted: bool, *, share: bool) -> Batch:
    lengths, tree = lengths_of(samples, keep_aborted), None
    edges = [0, *itertools.accumulate(lengths)]
    if share:
        tree = PrefixTree.of(
            [tokens_of(*each, _token_id(pad_id)) for each in zip(samples, lengths, strict=True)]
        )
    fields = _fields(samples, lengths, edges, (1, edges[-1]), pad_id, tree)
    return Batch(**fields, cu_seqlens=torch.tensor(edges, dtype=torch.int32), tree=tree)


def _token_id(pad_id: Any) -> int:
    if not isinstance(pad_id := plain(pad_id), int) or pad_id < 0:
        raise InputError(f"pad_id must be a token id, not {pad_id!r}")
    return pad_id


def _fields(
    samples: list[Trajectory],
    lengths: Sequence[int],
    edges: Sequence[int],
    shape: tuple[int, int],
    pad_id: int,
    tree: PrefixTree | None = None,
) -> dict[str, Any]:
    """Sample `i` and its padding take the flattened batch from `edges[i]` to `edges[i + 1]`."""
    size, pad_id, counting = edges[-1], _token_id(pad_id), np.arange(max(lengths))
    columns: dict[str, Any] = {
        name: np.full(size, *entry) if entry[0] else np.zeros(size, entry[1])
        for name, entry in _MASKED.items()
    }
    ids, positions, owners = np.empty(size, np.int64), np.zeros(size, np.int64), np.empty(size, np.int64)
    rows, placed = list(zip(samples, edges, lengths, strict=False)), []
    for index, (sample, start, length) in enumerate(rows):
        end, owners[start : edges[index + 1]] = start + length * (length > 1), index
        ids[end : edges[index + 1]], positions[start : start + length] = pad_id, counting[:length]
        if length > 1:
            first = end - len(sample._stored("token_ids"))
            ids[start:first], ids[first:end] = sample.as_array("prompt_ids"), sample.as_array("token_ids")
            _describe(sample, {name: column[first:end] for name, column in columns.items()})
            if columns["loss_mask"][first:end].any():
                placed.append((sample, start))
    columns |= {"input_ids": ids, "position_ids": positions, "trajectory_index": owners}
    return {
        **{name: torch.from_numpy(column).view(shape) for name, column in columns.items()},
        "kept": _kept(placed, torch.Size(shape)) if any(sample.kept_ids for sample in samples) else None,
        "routed_experts": _routed_experts(placed, torch.Size(shape)),
        "rewards": rewards_of(samples),
        **_images(rows, ids, torch.Size(shape), tree),
    }


def _describe(sample: Trajectory, own: dict[str, NDArray[Any]]) -> None:
    """Fill in the `_MASKED` columns' entries for its `token_ids`."""
    for name in ("loss_mask", "logprobs", "versions"):
        own[name][:] = sample.as_array(name)
    # Code that cuts a trajectory may not know of these two, so a list of another length counts as absent.
    count, untruncated = len(own["loss_mask"]), sample._stored("untruncated_logprobs")
    has_kept, has_untruncated = len(sample.kept_ids) == count, len(untruncated) == count
    own["untruncated_logprobs"][:] = sample.as_array("untruncated_logprobs") if has_untruncated else math.nan
    for number, (first, end, sampling) in enumerate(sample.turns or [Turn(0, count, sample.sampling)]):
        span = slice(first, end)
        own["turn_index"][span] = number
        if sample.turn_rewards:
            own["turn_rewards"][span] = sample.turn_rewards[number]
        if sampling.temperature not in (0, 1):
            own["temperatures"][span] = sampling.temperature
        if cause := _inexact(sampling, sample.stale_kv):
            own["inexact"][span] = cause
        if is_plain(sampling):
            own["untruncated_logprobs"][span] = own["logprobs"][span]
        else:
            own["replayable"][span] = has_kept and sampling.return_kept_ids and not shifts_logits(sampling)
    if not own["loss_mask"].all():
        masked = ~own["loss_mask"]
        for name in ("logprobs", "untruncated_logprobs", "versions", "inexact", "turn_index", "turn_rewards"):
            np.copyto(own[name], _MASKED[name][0], where=masked)


def _images(
    rows: Iterable[tuple[Trajectory, int, int]],
    ids: NDArray[np.int64],
    shape: torch.Size,
    tree: PrefixTree | None,
) -> dict[str, Any]:
    """Each row has its start and length. A masked sample keeps its images, so that it can keep a rank in step."""
    mask, images, sizes = torch.zeros(shape.numel(), dtype=torch.bool), [], []
    places = list[int]()
    for sample, start, length in rows:
        if sample.images and length > 1:
            own, stray = images_in(sample)
            if stray:
                raise InputError(
                    f"a trajectory's ids have no image at position {stray.start}: was its prompt cut?"
                )
            mask[start : start + length] = image_mask(torch.from_numpy(ids[start : start + length]), own)
            images += own
            places += [start + image.start for image in own]
            sizes += [int(mask[start + image.start : start + image.end].sum()) for image in own]
    if not images:
        return {}
    smallest = min(zip(images, sizes, strict=True), key=lambda pair: pair[1])
    fields = {"image_mask": mask.view(shape), "smallest_image": smallest}
    if tree:
        _, firsts, order = np.unique(tree.places[places], return_index=True, return_inverse=True)
        images, fields["image_order"] = [images[first] for first in firsts], torch.from_numpy(order)
    return fields | {"image_inputs": pixel_inputs(images)}


def _kept(placed: list[tuple[Trajectory, int]], shape: torch.Size) -> NDArray[np.object_]:
    kept = np.full(shape.numel(), None, object)
    for sample, start in placed:
        if len(sample.kept_ids) == len(sample._stored("token_ids")):
            first, sets = (
                start + len(sample._stored("prompt_ids")),
                (ids if ids.data else None for ids in sample.kept_ids),
            )
            kept[first : first + len(sample.kept_ids)] = np.fromiter(sets, object, len(sample.kept_ids))
    return kept.reshape(shape)


def _routed_experts(placed: list[tuple[Trajectory, int]], shape: torch.Size) -> Tensor | None:
    known = [(rows, s, start) for s, start in placed if (rows := s.routed_experts) is not None]
    if not known:
        return None
    if len(shapes := {rows.shape[1:] for rows, _, _ in known}) > 1:
        raise InputError(f"the trajectories' routed_experts are of different models: {sorted(shapes)}")
    experts = np.full((shape.numel(), *shapes.pop()), -1, np.int16)
    for rows, sample, start in known:
        rows = rows[
            : len(sample._stored("prompt_ids")) + len(sample._stored("token_ids"))
        ]  # they may have been cut
        experts[start : start + len(rows)] = rows
    return torch.from_numpy(experts).unflatten(0, shape)


def _inexact(sampling: Sampling, stale_kv: bool) -> int:
    causes = {
        Inexact.STALE_KV: stale_kv,
        Inexact.GRAMMAR: sampling.constraint is not None,
        Inexact.TOP_K_OR_TOP_P: cuts_tail(sampling),
        Inexact.BANS: bans_tokens(sampling),
        Inexact.PENALTIES: shifts_logits(sampling),
    }
    return next((cause for cause, holds in causes.items() if holds), 0)
