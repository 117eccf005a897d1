"""From the `SamplingParams` that vLLM makes of a request, to the service's `Sampling`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from vllm.parser.abstract_parser import structured_outputs_to_format

from rollout.gateway.fields import MOST_CHOICES
from rollout.gateway.refusal import Refusal
from rollout.sampling import CONSTRAINTS, MAX_TOP_LOGPROBS, Sampling

_SAME = """n min_tokens temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty logit_bias
    allowed_token_ids seed stop stop_token_ids ignore_eos""".split()  # noqa: SIM905
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_NEUTRAL = Sampling()


def to_sampling(
    params: Any, body: Mapping[str, Any], defaults: Sampling, thinking_end: str | None
) -> Sampling:
    """The fields that were set in `defaults` fill those that the request's `body` leaves out.

    With `thinking_end`, a constraint holds only from the end of the model's thinking, as it does in vLLM's own server.
    """
    if params.n > MOST_CHOICES:
        raise Refusal(400, f"`n` can be at most {MOST_CHOICES}", "n")
    values = defaults.model_dump(exclude_unset=True, exclude={"n", "seed"})
    for name in _SAME:
        value = getattr(params, name)
        if body.get(name) is not None or (value or None) != (getattr(_NEUTRAL, name) or None):
            values[name] = value
    if "max_tokens" not in values or any(body.get(name) is not None for name in _LENGTHS):
        values["max_tokens"] = params.max_tokens
    if "min_tokens" in values:
        values["min_tokens"] = min(values["min_tokens"], values["max_tokens"])
    if params.thinking_token_budget is not None:
        values["thinking_budget"] = params.thinking_token_budget
    if params.logprobs:
        values["top_logprobs"] = max(count_logprobs(params.logprobs), defaults.top_logprobs)
    if constraint := _constraint(params.structured_outputs, thinking_end):
        values = {name: value for name, value in values.items() if name not in CONSTRAINTS} | constraint
    return Sampling(**values)


def count_logprobs(count: int) -> int:
    if not 0 <= count <= MAX_TOP_LOGPROBS:
        raise Refusal(
            400, f"`top_logprobs`, `logprobs` and `prompt_logprobs` can be from 0 to {MAX_TOP_LOGPROBS}"
        )
    return count


def _constraint(asked: Any, thinking_end: str | None) -> dict[str, Any]:
    if asked is None:
        return {}
    if thinking_end is not None:
        if (answer := structured_outputs_to_format(asked)) is None:
            return {}
        thinking = {"type": "tag", "begin": "", "content": {"type": "any_text"}, "end": thinking_end}
        parts = {"type": "sequence", "elements": [thinking, answer.model_dump()]}
        return {"structural_tag": {"type": "structural_tag", "format": parts}}
    kinds = {kind: getattr(asked, "json" if kind == "json_schema" else kind) for kind in CONSTRAINTS}
    if asked.json_object:
        kinds["json_schema"] = {"type": "object"}
    return {kind: value for kind, value in kinds.items() if value is not None}
