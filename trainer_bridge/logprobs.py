"""A trainer's logprobs of a batch's tokens, under the same conditions as the engine's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from rollout.errors import InputError
from rollout.models.logprobs import Targets
from rollout.models.routers import replaying
from trainer_bridge.batch import Batch
from trainer_bridge.forward import check_layout, computed, logprobs_of


def token_logprobs(model: nn.Module, batch: Batch, *, truncated: bool = False) -> Tensor:
    """Differentiable fp32 logprobs at each sample's temperature, to compare with `batch.untruncated_logprobs`.

    With `truncated` they are among the tokens that the engine kept, to compare with `batch.logprobs`.
    Masked positions hold 0. It runs the model even if all are masked, so that ranks stay in step. A model's
    first packed or tree batch costs one more pass, of a few tokens, to prove that it keeps samples apart.
    """
    wanted = batch.loss_mask
    if truncated and (batch.replayable is None or not batch.replayable[wanted].all()):
        raise InputError(
            "truncated logprobs need samples from Sampling(return_kept_ids=True), with no penalty or logit_bias"
        )
    kept = batch.kept[wanted.cpu().numpy()].tolist() if truncated and batch.kept is not None else None
    targets = Targets(batch.input_ids[wanted], batch.temperatures[wanted], kept)
    return torch.zeros_like(batch.logprobs).masked_scatter(wanted, logprobs_of(model, batch, wanted, targets))


@contextmanager
def replay_routing(model: nn.Module, batch: Batch) -> Iterator[None]:
    """Within the block, a mixture of experts sends this batch's tokens to the experts that the engine did.

    Keep the backward pass inside it, since gradient checkpointing runs the routers again.

    Example:
        with replay_routing(model, batch):
            loss_of(token_logprobs(model, batch)).backward()
    """
    check_layout(model, batch)  # its trial pass is not of this batch
    if batch.routed_experts is None and batch.loss_mask.any():
        raise InputError(
            "the batch has no routed_experts: they need a mixture of experts, and that config key on"
        )
    experts = batch.routed_experts
    with nullcontext() if experts is None else replaying(model, computed(batch, experts).flatten(0, 1)):
        yield
