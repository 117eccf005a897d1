"""Checks the settings and arguments that users write, with pydantic, and reads their YAML."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from rollout.common.plain import plain
from rollout.errors import ConfigError, InputError, RolloutError

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_NUMBERS = {
    _INT: r"[-+]?(\d[\d_]*|0o[0-7]+|0x[\da-fA-F]+|0b[01]+)$",
    _FLOAT: r"([-+]?((\.\d+|\d[\d_]*(\.\d*)?)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$",
}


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


def check_arguments(kind: Any, error: type[RolloutError] = InputError, /, **arguments: Any) -> None:
    """Raise `error` for the first argument that is no `kind`. NumPy's and torch's scalars count as Python's."""
    for name, value in arguments.items():
        try:
            _adapter(kind).validate_python(plain(value), strict=True)
        except ValidationError as invalid:
            raise error(f"{name}: {_summarise(invalid)}") from None


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _summarise(error: ValidationError) -> str:
    lines = []
    for item in error.errors():
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] not in ("value_error", "missing"):
            message += f", got {item['input']!r:.80}"
        path = ".".join(str(part) for part in item["loc"])
        lines.append(f"{path}: {message}" if path else message)
    return "; ".join(lines)


class YamlLoader(yaml.SafeLoader):
    """PyYAML's safe loader, made stricter.

    It also refuses a repeated key, of which PyYAML would silently keep the last value.

    Reads numbers as YAML 1.2 does. PyYAML follows 1.1, where `1e6` is text, `010` is 8 and `1:30` is 90.
    It keeps the `yes`, `no`, `on`, `off` and `1_000` of 1.1, which existing configs have.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own class attribute
        first: [each for each in resolvers if each[0] not in _NUMBERS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _integer(_: YamlLoader, node: Any) -> int:
    text = node.value.replace("_", "")
    return int(text, 10 if text.lstrip("+-").isdecimal() else 0)


for _tag, _pattern in _NUMBERS.items():
    YamlLoader.add_implicit_resolver(_tag, re.compile(_pattern), list("-+.0123456789"))
YamlLoader.add_constructor(_INT, _integer)
