"""How to sample, and the seed that each sample gets."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Literal, Self

import xxhash
from pydantic import Field, field_validator, model_validator

from rollout.common.strict import StrictModel

ConstraintKind = Literal["json_schema", "regex", "grammar", "choice"]
_CONSTRAINTS: tuple[ConstraintKind, ...] = ("json_schema", "regex", "grammar", "choice")
# vLLM raises a smaller positive temperature to this one, which would falsify the logprobs.
_MIN_TEMPERATURE = 0.01


class Sampling(StrictModel):
    """Defaults are neutral: only the EOS ids come from the checkpoint's generation config."""

    n: int = Field(default=1, ge=1, le=65_536)
    """Samples for each prompt."""
    max_tokens: int = Field(default=256, ge=1)
    """The most tokens in a sample. It is cut to the room left in the context."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy, and reports logprobs at temperature 1 without top-k or top-p."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    """0 or -1 keeps every token."""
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

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, str | int) else value

    @field_validator("stop", "stop_token_ids", "choice")
    @classmethod
    def _frozen(cls, value: Sequence[Any] | None) -> Any:
        return None if value is None else tuple(value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [kind for kind in _CONSTRAINTS if getattr(self, kind) is not None]
        if len(given) > 1:
            raise ValueError(f"give one constraint, not {' and '.join(given)}")
        if "" in self.stop:
            raise ValueError("a stop string cannot be empty")
        if 0 < self.temperature < _MIN_TEMPERATURE:
            raise ValueError(f"temperature must be 0 (greedy) or at least {_MIN_TEMPERATURE}")
        return self

    @property
    def constraint(self) -> tuple[ConstraintKind, str] | None:
        """The constraint's kind and its text (JSON for a schema or a choice), if there is one."""
        for kind in _CONSTRAINTS:
            if (value := getattr(self, kind)) is not None:
                return kind, value if isinstance(value, str) else json.dumps(value)
        return None


def sample_seed(seed: int, prompt_index: int, sample_index: int) -> int:
    """A sample's own 63-bit seed. Saved runs replay by it, so the formula is fixed."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{prompt_index}/{sample_index}".encode()) >> 1
