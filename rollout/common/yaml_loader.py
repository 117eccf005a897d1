"""Reads numbers as YAML 1.2 does. PyYAML follows 1.1, where `1e6` is text, `010` is 8 and `1:30` is 90.

It keeps the `yes`, `no`, `on`, `off` and `1_000` of 1.1, which existing configs have.
"""

from __future__ import annotations

import re
from typing import Any

import yaml

_INT, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_NUMBERS = {
    _INT: r"[-+]?(\d[\d_]*|0o[0-7]+|0x[\da-fA-F]+|0b[01]+)$",
    _FLOAT: r"([-+]?((\.\d+|\d[\d_]*(\.\d*)?)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$",
}


class YamlLoader(yaml.SafeLoader):
    """It also refuses a repeated key, of which PyYAML would silently keep the last value."""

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
