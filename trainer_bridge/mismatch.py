"""How far the trainer's model is from the engine that sampled a batch, under the same weights."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollout.client.client import service_info
from rollout.controller.actor import Controller
from rollout.errors import InputError, WaitTimeout
from rollout.sampling import Sampling
from rollout.types import ENVIRONMENT_VERSION, Trajectory
from trainer_bridge.batch import Batch, Inexact
from trainer_bridge.batches import padded_batch
from trainer_bridge.forward import evaluating
from trainer_bridge.logprobs import replay_routing, token_logprobs

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient

log = logging.getLogger("rollout.bridge")
_POLL_S = 1.0
_CANCEL_S = 5.0
"""How long the engines get to hand back what a cancelled probe has."""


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
    stale: Mismatch | None = None
    """From a `MismatchProbe`: the same figures for the training tokens that older weights sampled or attended to.
    They hold the policy's change since then too."""

    def metrics(self, prefix: str = "mismatch/") -> dict[str, float]:
        """Flat numbers for a logger, without the figures that are None."""
        figures = {
            name: value for name, value in vars(self).items() if name not in ("version", "skipped", "stale")
        }
        figures |= self.stale.metrics("stale_") if self.stale else {}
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
        logprobs = token_logprobs(model, replace(_unmasked(batch), loss_mask=compared))
    return _measure(version, (logprobs - batch.untruncated_logprobs)[compared], skipped)


class MismatchProbe:
    """Measures the mismatch at a step whose training samples all come from older weights.

    While the trainer works, the engines continue a few of `samples` for `tokens` more under the present weights.
    Make it after a sync, and call `check` before the optimizer steps.

    Example:
        probe = MismatchProbe(client, samples)
        for batch in micro_batches(samples, 32_768):
            logprobs = token_logprobs(model, batch)
            probe.add(batch, logprobs)
            ...
        logger.log(probe.check(model).metrics())
        optimizer.step()

    A rank of a sharded trainer that has no client passes None, and compares nothing.
    """

    def __init__(
        self,
        client: RolloutClient | None,
        samples: Iterable[Trajectory],
        *,
        count: int = 2,
        tokens: int = 32,
        priority: int = 1,
    ) -> None:
        """`priority` must be above the stream's, or the probe would wait behind its requests."""
        if not all(isinstance(each, int) and each > 0 for each in (count, tokens)):
            raise InputError(f"count and tokens must be positive integers, not {count!r} and {tokens!r}")
        self._client, self._job = client, None
        self._seen: list[tuple[Tensor, Tensor, Tensor]] = []
        """Of the training tokens: the log ratios, the versions, and which attended to stale KV."""
        if client is not None and (requests := _continuations(samples, count, tokens)):
            rows, samplings = zip(*requests, strict=True)
            self._job = client.submit(list(rows), list(samplings), priority=priority)

    def add(self, batch: Batch, logprobs: Tensor) -> None:
        """Count a training batch in the `stale` figures. `logprobs` is its untruncated `token_logprobs`."""
        if logprobs.shape != batch.loss_mask.shape:
            raise InputError(
                f"logprobs has shape {list(logprobs.shape)}, and the batch {list(batch.loss_mask.shape)}: "
                "give all that `token_logprobs` returned"
            )
        known = batch.loss_mask & ~batch.untruncated_logprobs.isnan()
        log_ratio = logprobs.detach() - batch.untruncated_logprobs
        self._seen.append((log_ratio[known], batch.versions[known], batch.inexact[known] == Inexact.STALE_KV))

    def check(self, model: nn.Module, *, replay: bool = False, timeout: float = 60.0) -> Mismatch:
        """Rescore the probe's tokens. It always runs the model once, so every rank of a sharded trainer calls it.

        `replay` does that under `replay_routing`. If the engines are paused or asleep, or `timeout` seconds pass,
        it compares the tokens that there are.
        """
        samples = self._collect(timeout)
        version = max((int(each.as_array("versions").max()) for each in samples), default=ENVIRONMENT_VERSION)
        batch = padded_batch(samples or [Trajectory([], [], [], [])], keep_aborted=True)
        batch = batch.to(_input_device(model, batch))
        with replay_routing(model, batch) if replay else contextlib.nullcontext():
            mismatch = check_batch(model, batch, version)
        if not (samples and self._seen):
            return mismatch
        log_ratio, versions, stale_kv = map(torch.cat, zip(*self._seen, strict=True))
        return replace(mismatch, stale=_measure(version, log_ratio[(versions < version) | stale_kv], {}))

    def _collect(self, timeout: float) -> list[Trajectory]:
        if self._client is None or self._job is None:
            return []
        deadline, cause = time.monotonic() + timeout, None
        try:
            while cause is None and not self._job.done():
                try:
                    self._job.result(min(_POLL_S, max(deadline - time.monotonic(), 0)))
                except WaitTimeout:
                    if time.monotonic() >= deadline:
                        cause = f"it took over {timeout:g} s"
                    elif service_info(self._client).controller.call(Controller.is_stopped):
                        cause = "the engines are paused or asleep"
        finally:
            self._job.cancel()
        try:
            samples = self._job.result(_CANCEL_S)
        except WaitTimeout:
            log.warning("the mismatch probe has no tokens: %s, and an engine does not answer", cause)
            return []
        if cause := cause or next((each.error for each in samples if each.error), None):
            log.warning("the mismatch probe lacks some of its tokens: %s", cause)
        return [each for each in samples if each.finish_reason != "error" and len(each.as_array("token_ids"))]


def _continuations(samples: Iterable[Trajectory], count: int, tokens: int) -> list[tuple[Any, Sampling]]:
    """Requests that go on from evenly spread places in the samples, since a mismatch can grow with the context."""
    usable = [s for s in samples if s.finish_reason != "error" and s.as_array("loss_mask").any()]
    requests = []
    for number in range(count if usable else 0):
        share = (number + 0.5) / count
        sample = usable[int(share * len(usable))]
        sampled = sample.as_array("loss_mask").nonzero()[0]
        at = int(sampled[int(share * max(len(sampled) - tokens, 0))])
        ids = [*sample.as_array("prompt_ids").tolist(), *sample.as_array("token_ids")[:at].tolist()]
        images = [image.data for image in sample.images if image.end <= len(ids)]
        own = next((turn.sampling for turn in sample.turns if turn.start <= at < turn.end), sample.sampling)
        settings = own.model_dump(include={"temperature", "top_k", "top_p", "min_p", "adapter"})
        sampling = Sampling(**settings, max_tokens=tokens, ignore_eos=True)
        requests.append(({"prompt": ids, "images": images} if images else ids, sampling))
    return requests


def _unmasked(batch: Batch) -> Batch:
    """Causal attention never sees padding on the right, and to mask it takes a dense [rows, width, width] tensor."""
    mask = batch.attention_mask
    if mask is None or (mask[:, 1:] > mask[:, :-1]).any():
        return batch
    # With None, transformers would take the padding's positions for packed samples, and mask those.
    return replace(batch, attention_mask=torch.ones_like(mask))


def _measure(version: int, log_ratio: Tensor, skipped: Mapping[str, int]) -> Mismatch:
    log_ratio = log_ratio.cpu().double()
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
