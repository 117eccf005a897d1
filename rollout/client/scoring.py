"""The served model's logprobs of tokens that it did not sample, as a reference model or a teacher gives them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.client.job import finished, wait
from rollout.client.loop import ClientLoop
from rollout.common.plain import plain, unwrap
from rollout.errors import InputError, ServiceError
from rollout.prompts.codec import Codec, PromptRequest, as_ids
from rollout.prompts.images import LEAST_TOKENS, Encoded
from rollout.sampling import Sampling
from rollout.types import Image, Trajectory, images_in

_MOST_ROUNDS = 8
_PART_TOKENS = 1 << 17


@dataclass(frozen=True)
class Score:
    """What `RolloutClient.score` returns for one item. All of it is at temperature 1, over the whole vocabulary.

    Example:
        (score,) = reference.score([trajectory])
        kl = sum(trajectory.untruncated_logprobs) - sum(score.logprobs)
    """

    logprobs: list[float]
    """Of a trajectory's `token_ids`, or of each id in a list after the first."""
    version: int | None = None
    """The one version that computed it all. None if there was nothing to score."""
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If asked for: at each of those places the likeliest ids, best first."""
    error: str | None = None
    """Why it has no logprobs, if it could not be scored."""


def score(loop: ClientLoop, items: Any, top_logprobs: int, priority: int, adapter: str | None) -> list[Score]:
    sampling, batch = Sampling(max_tokens=1, top_logprobs=top_logprobs, adapter=adapter), _as_items(items)
    scores: dict[int, Score] = {}
    requests = [PromptRequest(index, [], sampling, 1, 0, priority=priority) for index in range(len(batch))]

    def parts() -> Iterator[list[PromptRequest]]:
        """So that the engines start on the first items while the rest are read."""
        part, tokens = [], 0
        for request, item in zip(requests, batch, strict=True):
            try:
                if not _fill(loop.service.codec, request, item):
                    scores[request.index], request.error = Score([]), "it has nothing to score"
            except InputError as error:
                request.error = str(error)
            part.append(request)
            if (tokens := tokens + len(request.prompt_ids)) >= _PART_TOKENS:
                yield part
                part, tokens = [], 0
        yield part

    for round_number in range(_MOST_ROUNDS):
        job = loop.submit(requests, parts=None if round_number else parts())
        for request, last in zip(requests, wait(job), strict=True):
            # If a sync that kept the KV landed in its prefill, it is scored again.
            if not last.stale_kv:
                scores.setdefault(request.index, _score(request, last))
        if not (requests := [request for request in requests if request.index not in scores]):
            return [scores[index] for index in range(len(batch))]
    raise _interrupted(requests[0])


async def score_ids(
    loop: ClientLoop, prompt: Encoded, top_logprobs: int, priority: int, adapter: str | None
) -> Score:
    """`score` for one prompt, from asyncio. It does not wait for room."""
    sampling = Sampling(max_tokens=1, top_logprobs=top_logprobs, adapter=adapter)
    request = PromptRequest(0, [], sampling, 1, 0, priority=priority)
    if not _fill(loop.service.codec, request, prompt.ids, prompt.images):
        return Score([])
    for _ in range(_MOST_ROUNDS):
        if not (last := (await finished(loop.submit([request], wait=False)))[0]).stale_kv:
            return _score(request, last)
    raise _interrupted(request)


def _interrupted(request: PromptRequest) -> ServiceError:
    return ServiceError(f"a sync interrupted item {request.index} {_MOST_ROUNDS} times: use `pin_version`")


def _as_items(items: Any) -> list[Any]:
    if isinstance(items, Trajectory):
        return [items]
    if isinstance(items := unwrap(items), str | bytes | Mapping) or not hasattr(items, "__iter__"):
        raise InputError(f"score takes a list of trajectories or of lists of ids, not {type(items).__name__}")
    batch = [plain(item) for item in items]
    return [batch] if batch and all(isinstance(item, int) for item in batch) else batch


def _fill(codec: Codec, request: PromptRequest, item: Any, images: Sequence[Image] = ()) -> bool:
    """False if it has nothing to score.

    All but the last id are a prompt, and the last is forced on it. So an item may fill the whole context.
    """
    if isinstance(item, Trajectory):
        # Reading its fields would leave them as lists, which take several times the memory.
        prompt, tokens = item._stored("prompt_ids"), item._stored("token_ids")
        ids, count = as_ids([*prompt, *tokens]), len(tokens)
        images, stray = images_in(item)
        if stray:
            raise InputError(f"the trajectory's ids have no image at position {stray.start}")
        if count and not len(prompt):
            raise InputError("the trajectory has no prompt")
    elif isinstance(item, list):
        ids, count = as_ids(item), len(item) - 1
        if not images:
            codec.images.refuse_placeholders(ids, LEAST_TOKENS)
    else:
        raise InputError(f"an item to score is a trajectory or a list of ids, not {type(item).__name__}")
    codec.check_ids(ids, "the item")
    if len(ids) > codec.model.max_model_len:
        raise InputError(f"the item has {len(ids)} tokens, and max_model_len is {codec.model.max_model_len}")
    if count < 1:
        return False
    last = ids.pop()
    if images:
        codec.images.check(ids, images)
    request.sampling = request.sampling.model_copy(update={"allowed_token_ids": (last,)})
    request.prompt_ids, request.scored, request.images = ids, count - 1, images
    return True


def _score(request: PromptRequest, last: Trajectory) -> Score:
    if last.finish_reason in ("error", "aborted"):
        return Score([], error=last.error or last.finish_reason)
    logprobs, top = request.scores or ([], [])
    if len(logprobs) != request.scored:
        return Score(
            [], error=f"the engine scored {len(logprobs)} tokens of its prompt, and not {request.scored}"
        )
    return Score([*logprobs, *last.untruncated_logprobs], last.versions[0], [*top, *last.top_logprobs])
