"""How to sample, and the seed that each sample gets."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import xxhash
from pydantic import Field, NonNegativeInt, field_validator, model_validator

from rollout.common.plain import plain
from rollout.common.strict import StrictModel

ConstraintKind = Literal["json_schema", "regex", "grammar", "choice", "structural_tag"]
CONSTRAINTS: tuple[ConstraintKind, ...] = ("json_schema", "regex", "grammar", "choice", "structural_tag")
# vLLM raises a smaller positive temperature to this one, which would falsify the logprobs.
_MIN_TEMPERATURE = 0.01
MAX_TOP_LOGPROBS = 256
_MOST_HELD_BACK = 112
"""vLLM holds back at most 128 stop tokens for `min_tokens`, and the model's EOS ids are among them."""


class Sampling(StrictModel):
    """Defaults are neutral: only the EOS ids come from the checkpoint's generation config.

    Example:
        Sampling(n=8, max_tokens=512, top_p=0.95, min_tokens=4)
    """

    unsupported: ClassVar[Mapping[str, str]] = {
        "logprobs": "each token's is always returned, and `top_logprobs` gives more",
        "thinking_token_budget": "use `thinking_budget`",
        "lora_request": "use `adapter`",
        "include_stop_str_in_output": "`token_ids` always has the stop",
        **dict.fromkeys(["structured_outputs", "guided_decoding"], "use `json_schema`, `regex` and the like"),
        **dict.fromkeys(["prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start"], "use `client.score`"),
        **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens", "detokenize"], "decode `token_ids`"),
        **dict.fromkeys(["bad_words", "best_of", "extra_args", "flat_logprobs", "logits_processors"], ""),
        **dict.fromkeys(["logprob_token_ids", "output_kind", "output_text_buffer_length", "skip_clone"], ""),
        **dict.fromkeys(["repetition_detection", "routed_experts_prompt_start", "skip_reading_prefix_cache"], ""),
        **dict.fromkeys(["stream_interval", "trace_decode_token_ids", "truncate_prompt_tokens", "watermarking"], ""),
    }  # fmt: skip

    n: int = Field(default=1, ge=1, le=65_536)
    """Samples for each prompt."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in a sample. It is cut to the room left in the context."""
    min_tokens: int = Field(default=0, ge=0)
    """Until the sample has this many tokens, no stop token is drawn and no stop string counts."""
    temperature: float = Field(default=1.0, ge=0, le=2)
    """0 is greedy, and reports logprobs at temperature 1 without min-p, top-k or top-p."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    """0 or -1 keeps every token."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Keeps the tokens that have at least this share of the likeliest one's probability."""
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    """Divides the positive logits, and multiplies the negative ones, of tokens in the prompt or the sample."""
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from the logit of each token that the sample has."""
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    """Taken from a token's logit for each time that the sample has it."""
    logit_bias: dict[NonNegativeInt, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=1024
    )
    allowed_token_ids: Sequence[NonNegativeInt] | None = Field(default=None, min_length=1, max_length=1024)
    thinking_budget: int | None = Field(default=None, ge=0, lt=2**31)
    """After this many tokens of thinking, the config's closing `thinking_markers` is forced."""
    seed: int | None = None
    """Hashed with the prompt's and the sample's index into each sample's own seed. Random if unset."""
    stop: Sequence[str] = Field(default=(), max_length=256)
    """The token that completes a stop string is the last in `token_ids`; `text` ends before the string."""
    stop_token_ids: Sequence[int] = Field(default=(), max_length=256)
    ignore_eos: bool = False
    json_schema: dict[str, Any] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    """EBNF, in xgrammar's dialect."""
    choice: Sequence[str] | None = None
    structural_tag: dict[str, Any] | str | None = None
    """In xgrammar's format: free text, with constrained parts between tags."""
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    """How many of the likeliest tokens to return for each sampled one."""
    return_kept_ids: bool = False
    """Return the tokens that each draw was among, so that a trainer can replay the truncation."""
    adapter: str | None = Field(default=None, min_length=1, max_length=256)
    """The name that a bridge has pushed a LoRA adapter under. None is the base model."""

    @model_validator(mode="before")
    @classmethod
    def _as_plain(cls, values: Any) -> Any:
        return plain(values) if isinstance(values, Mapping) else values

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str | int) else value

    @field_validator("stop", "stop_token_ids", "choice", "allowed_token_ids")
    @classmethod
    def _frozen(cls, value: Sequence[Any] | None) -> Any:
        return None if value is None else tuple(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [kind for kind in CONSTRAINTS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise ValueError(f"give one constraint, not {' and '.join(given)}")
        for name in ("thinking_budget", "allowed_token_ids"):
            if given and getattr(self, name) is not None:
                raise ValueError(f"{name} cannot go with {given[0]}, since together they may allow no token")
        if "" in self.stop:
            raise ValueError("a stop string cannot be empty")
        if 0 < self.temperature < _MIN_TEMPERATURE:
            raise ValueError(f"temperature must be 0 (greedy) or at least {_MIN_TEMPERATURE}")
        if self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens is {self.min_tokens}, which is above max_tokens {self.max_tokens}")
        if self.min_tokens and len(self.stop_token_ids) > _MOST_HELD_BACK:
            raise ValueError(f"with min_tokens there can be at most {_MOST_HELD_BACK} stop_token_ids")
        return self

    @property
    def constraint(self) -> tuple[ConstraintKind, str] | None:
        """The constraint's kind and its text (JSON for a schema, a tag or a choice), if there is one."""
        for kind in CONSTRAINTS:
            if (value := getattr(self, kind)) is not None:
                return kind, value if isinstance(value, str) else json.dumps(value)
        return None


NEUTRAL = Sampling()


def counts_tokens(sampling: Sampling) -> bool:
    """Whether it has a penalty that tells sampled tokens from the prompt's."""
    return bool(sampling.presence_penalty or sampling.frequency_penalty)


def shifts_logits(sampling: Sampling) -> bool:
    return bool(sampling.logit_bias) or sampling.repetition_penalty != 1 or counts_tokens(sampling)


def bans_tokens(sampling: Sampling) -> bool:
    """By some rule other than a constraint or a cut."""
    return bool(sampling.min_tokens or sampling.allowed_token_ids) or sampling.thinking_budget is not None


def cuts_tail(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and (sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0)


def is_plain(sampling: Sampling) -> bool:
    """Whether tokens are drawn from the model's softmax at the temperature, so that both logprobs are one."""
    return not (
        cuts_tail(sampling) or shifts_logits(sampling) or bans_tokens(sampling) or sampling.constraint
    )


def sample_seed(seed: int, prompt_index: int, sample_index: int) -> int:
    """A sample's own 63-bit seed. Saved runs replay by it, so the formula is fixed."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{prompt_index}/{sample_index}".encode()) >> 1
