"""What a batch holds. `trainer_bridge.batches` makes one."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.models.prefixes import PrefixTree
from rollout.types import Image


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
    """Trajectories as tensors. A padded batch has a row for each, in order, and the others one row for all.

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
    """Packed and tree batches only: trajectory `i` spans `cu_seqlens[i]:cu_seqlens[i + 1]`."""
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
    smallest_image: tuple[Image, int] | None = None
    """With those: an image and its number of embeddings, for a rank of a sharded trainer that has none."""
    turn_index: Tensor | None = None
    """A token's index into its trajectory's `turns`, or 0 if that has none. -1 on masked positions."""
    turn_rewards: Tensor | None = None
    """What `reward_turn` gave that turn. 0 on masked positions."""
    rewards: dict[str, Tensor] | None = None
    """If any trajectory has them: each named part, with a value for each trajectory, which is 0 if it lacks it."""
    tree: PrefixTree | None = None
    """Tree batches only. `tree.tokens` is how many tokens the model computes."""
    image_order: Tensor | None = None
    """In a tree batch, `image_inputs` has a shared image once. This is the place there of each in `input_ids`."""

    def __post_init__(self) -> None:
        if self.untruncated_logprobs is None:  # it was put together by hand
            object.__setattr__(self, "untruncated_logprobs", self.logprobs.where(self.inexact == 0, math.nan))

    def to(self, device: torch.device | str) -> Batch:
        moved: dict[str, Any] = {
            name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)
        }
        for name in ("image_inputs", "rewards"):
            if tensors := getattr(self, name):
                moved[name] = {key: t.to(device) for key, t in tensors.items()}
        return replace(self, **moved)
