"""How far the trainer's model is from the engine that sampled a batch, under the same weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import nn

from trainer_bridge.batch import Batch, Inexact
from trainer_bridge.forward import evaluating
from trainer_bridge.logprobs import token_logprobs


@dataclass(frozen=True)
class Mismatch:
    """How the trainer's logprobs differ from the engine's, in nats. With no tokens, the figures are None.

    Example:
        mismatch = check_batch(model, batch, client.version)
        print(mismatch.max_abs_error, mismatch.metrics())
    """

    version: int
    tokens: int
    """How many were compared."""
    skipped: Mapping[str, int]
    """Sampled tokens left out, by cause: `other_version` and `stale_kv`. Samples that were stored without
    untruncated logprobs also count under `top_k_or_top_p` or `grammar`."""
    mean_abs_error: float | None = None
    max_abs_error: float | None = None
    kl: float | None = None
    """An estimate of KL(engine || trainer) for each token: the mean of `ratio - 1 - log(ratio)`."""
    min_ratio: float | None = None
    """The smallest ratio of the trainer's probability to the engine's."""
    max_ratio: float | None = None

    def metrics(self, prefix: str = "mismatch/") -> dict[str, float]:
        """Flat numbers for a logger, without the figures that are None."""
        figures = {name: value for name, value in vars(self).items() if name not in ("version", "skipped")}
        figures |= {f"skipped_{cause}": count for cause, count in self.skipped.items()}
        return {prefix + name: value for name, value in figures.items() if value is not None}

    def __str__(self) -> str:
        causes = ", ".join(f"{count} {cause}" for cause, count in self.skipped.items() if count)
        skipped = f" (skipped: {causes})" if causes else ""
        if not self.tokens:
            return f"version {self.version}: nothing to compare{skipped}"
        return (
            f"version {self.version}: {self.tokens} tokens, error {self.mean_abs_error:.2g} mean and "
            f"{self.max_abs_error:.2g} max, KL {self.kl:.2g}, "
            f"ratio {self.min_ratio:.3f} to {self.max_ratio:.3f}{skipped}"
        )


def check_batch(model: nn.Module, batch: Batch, version: int) -> Mismatch:
    """Rescore the tokens of `version`, which `model` must hold: call it before the optimizer steps.

    It always runs the model, so every rank of a sharded trainer calls it, each with its own batch.
    """
    batch = batch.to(_input_device(model, batch))
    current = batch.loss_mask & (batch.versions == version)
    compared = current & (batch.inexact != Inexact.STALE_KV) & ~batch.untruncated_logprobs.isnan()
    skipped = {"other_version": int((batch.loss_mask & ~current).sum())}
    for cause in Inexact:
        if (
            count := int((current & ~compared & (batch.inexact == cause)).sum())
        ) or cause <= Inexact.STALE_KV:
            skipped[cause.name.lower()] = count
    with evaluating(model):
        logprobs = token_logprobs(model, replace(batch, loss_mask=compared))
    log_ratio = (logprobs - batch.untruncated_logprobs)[compared].cpu().double()
    if not len(log_ratio):
        return Mismatch(version, 0, skipped)
    return Mismatch(
        version,
        len(log_ratio),
        skipped,
        mean_abs_error=log_ratio.abs().mean().item(),
        max_abs_error=log_ratio.abs().max().item(),
        kl=(log_ratio.expm1() - log_ratio).mean().item(),
        min_ratio=log_ratio.min().exp().item(),
        max_ratio=log_ratio.max().exp().item(),
    )


def _input_device(model: nn.Module, batch: Batch) -> torch.device:
    first = next(model.parameters(), batch.input_ids)
    # Weights on the host may be offloaded shards. In that case, leave the batch where the caller put it.
    return batch.input_ids.device if hasattr(first, "device_mesh") and first.is_cpu else first.device
