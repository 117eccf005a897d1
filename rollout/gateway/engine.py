"""The service, in the shape of the engine client that vLLM's handlers call."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import random
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import GenerationError
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind

from rollout.client.feed import TokenChunk
from rollout.client.job import Job
from rollout.client.loop import ClientLoop
from rollout.client.scoring import score_ids
from rollout.client.tree import failed
from rollout.errors import InputError, RolloutError
from rollout.gateway.call import Call, current
from rollout.gateway.choices import Choices
from rollout.gateway.errors import HttpError, http_error_of
from rollout.gateway.outputs import Writer, as_logprobs
from rollout.gateway.prompts import PlacedPrompt
from rollout.gateway.renderer import PLACEMENT, Renderer
from rollout.gateway.sampling import Thinking, count_logprobs, to_sampling
from rollout.prompts.codec import PromptRequest
from rollout.prompts.images import Encoded
from rollout.sampling import NEUTRAL, Sampling
from rollout.types import Trajectory

_EVENTS_A_SECOND = 2000
"""Over all streams. An event costs about the same whatever its size, so many streams get fewer and fuller ones."""
_SHORTEST_GAP_S, _LONGEST_GAP_S = 0.02, 0.15


class FleetEngine:
    """Sends each request through the client, so that it outlives syncs and engines like any other."""

    errored, input_processor = False, None

    def __init__(self, loop: ClientLoop, renderer: Renderer) -> None:
        self.renderer, self.model_config = renderer, renderer.model_config
        self.parser: Any = None
        self._streams, self._seeds = 0, random.Random()
        self._loop, self._codec = loop, loop.service.codec

    def check_admission(self, n: int) -> None:
        """The client's `limits.max_pending` decides, once the prompt is ready."""

    async def generate(
        self, prompt: Mapping[str, Any], params: Any, request_id: str, *, priority: int = 0, **hints: Any
    ) -> AsyncIterator[RequestOutput]:
        call, placement = current.get(), prompt[PLACEMENT]
        try:
            defaults = call.session._spec.sampling if call.session else NEUTRAL
            if lora := hints.get("lora_request"):
                defaults = defaults.model_copy(update={"adapter": lora.lora_name})
            call.samples(placement, defaults.adapter)
            scores = await self._score(placement.prompt, params.prompt_logprobs, -priority, defaults.adapter)

            def output(
                choices: list[CompletionOutput], is_last: bool, cached: int | None = 0
            ) -> RequestOutput:
                given = request_id, prompt.get("prompt"), placement.ids, scores
                return RequestOutput(*given, choices, is_last, num_cached_tokens=cached or 0)

            if call.body.get("echo") and call.body.get("max_tokens") == 0:
                call.has_output = True
                yield output(
                    [CompletionOutput(i, "", [], None, [], None, "length") for i in range(params.n)], True
                )
                return
            request = self._request(call, placement, params, defaults, hints)
            request.priority = -priority  # in vLLM's API the lowest goes first
            choices = call.choose(self._loop, placement, request)
            new_writer, left = self._writer_factory(hints), params.n
            writers = [new_writer(placement.ids, params, request.sampling, i) for i in range(left)]
            if params.output_kind != RequestOutputKind.DELTA:
                turns = await choices.job._wait()
                for choice, turn in enumerate(turns):
                    _conclude(call, choices, choice, turn)
                call.has_output = True
                written = [each.write(turn, turn) for each, turn in zip(writers, turns, strict=True)]
                yield output(written, True, choices.requests[0].cached_tokens)
                return
            async with contextlib.aclosing(self._paced(choices.job, left)) as chunks:
                async for chunk in chunks:
                    if chunk.trajectory is not None:
                        _conclude(call, choices, chunk.position, chunk.trajectory)
                        left -= 1
                    call.has_output = True
                    written = [writers[chunk.position].write(chunk, chunk.trajectory)]
                    yield output(written, not left, choices.requests[0].cached_tokens)
        except (RolloutError, ValueError) as error:
            call.refusal = call.refusal or http_error_of(error)
            raise GenerationError(call.refusal.message) from None

    def _writer_factory(self, hints: Mapping[str, Any]) -> Callable[..., Writer]:
        return functools.partial(Writer, self.renderer.tokenizer)

    async def _paced(self, job: Job, count: int) -> AsyncGenerator[TokenChunk]:
        self._streams += count
        try:
            async for chunk in job.tokens():
                yield chunk
                if not job.done() and self._streams > _EVENTS_A_SECOND * _SHORTEST_GAP_S:
                    await asyncio.sleep(min(self._streams / _EVENTS_A_SECOND, _LONGEST_GAP_S) / count)
        finally:
            self._streams -= count

    def _request(
        self, call: Call, placement: PlacedPrompt, params: Any, defaults: Sampling, hints: Mapping[str, Any]
    ) -> PromptRequest:
        thinking = params.structured_outputs and self._thinking(placement.ids, hints)
        sampling = to_sampling(params, call.body, defaults, thinking)
        seed = self._seeds.getrandbits(63) if sampling.seed is None else sampling.seed
        room = self._codec.model.max_model_len - len(placement.ids)
        request = PromptRequest(0, placement.ids, sampling, min(sampling.max_tokens, room), seed)
        request.images = placement.prompt.images
        self._codec.check(request, placement.checked)
        return request

    def _thinking(self, ids: list[int], hints: Mapping[str, Any]) -> Thinking | None:
        """None if the reply to this prompt has none."""
        if (settings := hints.get("reasoning_parser_kwargs")) is None or hints.get("reasoning_ended"):
            return None
        parser = self.parser(self.renderer.tokenizer, model_config=self.model_config, **settings)
        if parser.is_reasoning_end(ids):
            return None
        parser.set_prompt_token_ids(ids)
        markers, plain = parser.reasoning_parser, ChatCompletionRequest(messages=[])
        is_optional = parser.parse("Answer", plain)[1] == "Answer"
        end = markers.reasoning_end_str or self._loop.service.launch.config.thinking_markers[1]
        return Thinking(markers.reasoning_start_str if is_optional else None, end)

    async def _score(
        self, prompt: Encoded, count: int | None, priority: int, adapter: str | None
    ) -> list[Any] | None:
        if count is None:
            return None
        if (score := await score_ids(self._loop, prompt, count_logprobs(count), priority, adapter)).error:
            raise HttpError(500, score.error)
        return [None, *as_logprobs(prompt.ids[1:], score.logprobs, score.top_logprobs, count)]


def _conclude(call: Call, choices: Choices, choice: int, turn: Trajectory) -> None:
    choices.record(choice, turn)
    if call.on_sample:
        call.on_sample(turn)
    if not failed(turn):
        return
    if turn.finish_reason == "aborted":
        closed = call.session and call.session._closed
        raise HttpError(*closed.args) if closed else HttpError(503, "the request was cancelled")
    if any(request.is_invalid for request in choices.requests):  # such as a grammar that does not compile
        raise InputError(turn.error)
    raise HttpError(500, turn.error or "the sample failed")
