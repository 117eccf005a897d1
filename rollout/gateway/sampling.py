"""From the `SamplingParams` that vLLM makes of a request, to the service's `Sampling`."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache, cached
from vllm.parser.abstract_parser import structured_outputs_to_format

from rollout.gateway.errors import HttpError
from rollout.gateway.fields import LENGTHS, STOPS
from rollout.sampling import CONSTRAINTS, MAX_TOP_LOGPROBS, NEUTRAL, Sampling

_SAME = """n min_tokens temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty logit_bias
    allowed_token_ids seed stop stop_token_ids ignore_eos""".split()  # noqa: SIM905
_CALL = "<tool_call>"


class Thinking(NamedTuple):
    """How a reply thinks before it answers. Without a `start`, all is thinking until the `end`."""

    start: str | None
    end: str


def to_sampling(
    params: Any, body: Mapping[str, Any], defaults: Sampling, thinking: Thinking | None
) -> Sampling:
    """The fields that were set in `defaults` fill those that the request's `body` leaves out.

    With `thinking`, a constraint holds only from its end, as it does in vLLM's own server.
    """
    values = {name: getattr(defaults, name) for name in defaults.model_fields_set - {"n", "seed"}}
    for name in _SAME:
        value = getattr(params, name)
        if body.get(name) is not None or (value or None) != (getattr(NEUTRAL, name) or None):
            values[name] = value
    if stops := next(filter(None, map(body.get, STOPS)), None):
        values["stop"] = [*(stops if isinstance(stops, list) else [stops]), *params.stop]
    if "max_tokens" not in values or any(body.get(name) is not None for name in LENGTHS):
        values["max_tokens"] = params.max_tokens
    if "min_tokens" in values:
        values["min_tokens"] = min(values["min_tokens"], values["max_tokens"])
    if params.thinking_token_budget is not None:
        values["thinking_budget"] = params.thinking_token_budget
    if params.logprobs:
        values["top_logprobs"] = max(count_logprobs(params.logprobs), defaults.top_logprobs)
    if constraint := _constraint(params.structured_outputs, thinking):
        values = {name: value for name, value in values.items() if name not in CONSTRAINTS} | constraint
    return _validated(values)


@cached(LRUCache(16), ascii, threading.Lock())
def _validated(values: Mapping[str, Any]) -> Sampling:
    """A run's agents send the same few settings, and the same grammar for their tools, in every request."""
    return Sampling(**values)


def count_logprobs(count: int) -> int:
    if not 0 <= count <= MAX_TOP_LOGPROBS:
        raise HttpError(
            400, f"`top_logprobs`, `logprobs` and `prompt_logprobs` can be from 0 to {MAX_TOP_LOGPROBS}"
        )
    return count


def _constraint(asked: Any, thinking: Thinking | None) -> dict[str, Any]:
    if asked is None:
        return {}
    if thinking is not None:
        answer = structured_outputs_to_format(asked)
        return {"structural_tag": _after(thinking, answer.model_dump())} if answer else {}
    kinds = {kind: getattr(asked, "json" if kind == "json_schema" else kind) for kind in CONSTRAINTS}
    if asked.json_object:
        kinds["json_schema"] = {"type": "object"}
    return {kind: value for kind, value in kinds.items() if value is not None}


def _after(thinking: Thinking, answer: dict[str, Any]) -> dict[str, Any]:
    """A parser takes a call for the end of the thinking, so none may begin inside it."""
    calls = [_CALL] if _CALL in json.dumps(answer) else []
    text = {"type": "any_text", "excludes": calls}
    thought = {"type": "tag", "begin": thinking.start or "", "content": text, "end": thinking.end}
    whole = {"type": "sequence", "elements": [thought, answer]}
    # A free text with calls in it may also do without thinking.
    if thinking.start or (answer["type"] == "triggered_tags" and not answer.get("at_least_one")):
        whole = {"type": "or", "elements": [whole, answer]}
    return {"type": "structural_tag", "format": whole}
