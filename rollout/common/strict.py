"""The pydantic base class of the settings that users write."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from rollout.errors import ConfigError


def unknown_key(key: object, known: Iterable[str]) -> str:
    """The error message for `key`. It suggests a known key if one is similar."""
    nearest = difflib.get_close_matches(str(key), list(known), n=1, cutoff=0.5)
    return f"unknown key {key!r}" + (f" (did you mean {nearest[0]!r}?)" if nearest else "")


class StrictModel(BaseModel):
    """A frozen model that refuses unknown keys, and reports bad values in a one-line `ConfigError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Keys that users know from elsewhere, each with what to do instead, if anything."""

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise ConfigError(f"{type(self).__name__}: {_summarise(error)}") from None

    # Tells pydantic to build nested sections without this __init__, so that an error keeps its whole path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            strangers = [cls._stranger(key) for key in values if key not in cls.model_fields]
            if strangers:
                raise ValueError("; ".join(strangers))
        return values

    @classmethod
    def _stranger(cls, key: Any) -> str:
        if (advice := cls.unsupported.get(key)) is None:
            return unknown_key(key, cls.model_fields)
        return f"{key!r} is unsupported" + (f": {advice}" if advice else "")


def _summarise(error: ValidationError) -> str:
    lines = []
    for item in error.errors():
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] not in ("value_error", "missing"):
            message += f", got {item['input']!r:.80}"
        path = ".".join(str(part) for part in item["loc"])
        lines.append(f"{path}: {message}" if path else message)
    return "; ".join(lines)
