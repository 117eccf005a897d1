"""Samples as vLLM gives them with `--logprobs-mode processed_logprobs --return-sampling-mask`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from vllm.outputs import CompletionOutput, SamplingMask

from rollout.client.feed import TokenChunk
from rollout.client.loop import ClientLoop
from rollout.gateway.call import Call
from rollout.gateway.engine import FleetEngine
from rollout.gateway.outputs import Writer, as_logprobs
from rollout.gateway.prompts import PlacedPrompt
from rollout.gateway.renderer import Renderer
from rollout.prompts.codec import PromptRequest
from rollout.sampling import Sampling, cuts_tail, shifts_logits
from rollout.types import Trajectory

WANTS_MASK, WRITER = "rollout_wants_mask", "rollout_writer"
"""Keywords of `generate`. The second names a subclass of `ProcessedWriter`."""


class TrainerEngine(FleetEngine):
    """Its logprobs are of the distribution that was really sampled from."""

    def __init__(self, loop: ClientLoop, renderer: Renderer) -> None:
        super().__init__(loop, renderer)
        self.labels: dict[str, str] = {}
        """The trainer's own `weight_version` for a version of the service, if it gave one."""

    def _request(
        self, call: Call, placement: PlacedPrompt, params: Any, defaults: Sampling, hints: Mapping[str, Any]
    ) -> PromptRequest:
        request = super()._request(call, placement, params, defaults, hints)
        if cuts_tail(sampling := request.sampling) and (hints.get(WANTS_MASK) or sampling.top_logprobs):
            request.sampling = sampling.model_copy(update={"return_kept_ids": True})
        return request

    def _writer_factory(self, hints: Mapping[str, Any]) -> Callable[..., Writer]:
        return functools.partial(hints.get(WRITER, ProcessedWriter), self.labels, self.renderer.tokenizer)


class ProcessedWriter(Writer):
    """Makes one choice's outputs for a trainer."""

    def __init__(
        self,
        labels: Mapping[str, str],
        tokenizer: Any,
        prompt_ids: list[int],
        params: Any,
        sampling: Sampling,
        index: int,
    ) -> None:
        super().__init__(tokenizer, prompt_ids, params, sampling, index)
        self._labels, self._sampling = labels, sampling
        self._kept: list[list[int]] = []
        """For each of the tokens that are being written."""

    def write(self, new: TokenChunk | Trajectory, whole: Trajectory | None) -> CompletionOutput:
        self._kept = [each.ids().tolist() for each in new.kept_ids]
        output = super().write(new, whole)
        if self._kept:
            output.sampling_mask = SamplingMask(self._kept)
        for span in output.weight_versions or ():
            span.version = self._labels.get(span.version, span.version)
        return output

    def _rows(self, new: TokenChunk | Trajectory) -> list[Any]:
        return as_logprobs(new.token_ids, new.logprobs, self._top_logprobs(new), self._logprobs)

    def _top_logprobs(self, new: TokenChunk | Trajectory) -> list[dict[int, float]]:
        """There are none where a penalty has moved the logits, or where it is not known which tokens were left out."""
        sampling, count = self._sampling, len(new.token_ids)
        if not self._logprobs or shifts_logits(sampling):
            return [{}] * count
        if self._kept:
            tokens = new.token_ids, new.logprobs, new.untruncated_logprobs, new.top_logprobs, self._kept
            return list(map(_among_kept, *tokens))
        if sampling.allowed_token_ids or sampling.thinking_budget is not None or sampling.constraint:
            return [{}] * count
        start = new.start if isinstance(new, TokenChunk) else 0
        too_early = min(max(sampling.min_tokens - start, 0), count)
        return [{}] * too_early + new.top_logprobs[too_early:]


def _among_kept(
    sampled: int, logprob: float, untruncated: float, top: dict[int, float], kept: list[int]
) -> dict[int, float]:
    """The service's top logprobs are of the whole softmax. Leaving tokens out raises all the others' alike."""
    gain, allowed = logprob - untruncated, top.keys() & kept
    return {
        token: logprob if token == sampled else min(value + gain, 0.0)
        for token, value in top.items()
        if token in allowed
    }
