"""Escapes untrusted text, such as model output, before a terminal or a page shows it."""

from __future__ import annotations

import re

# Control characters except newline and tab, direction overrides, line separators and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str, *, one_line: bool = False) -> str:
    """Spell out the characters that could control a terminal or reorder a page, as in `\\x1b`.

    If `one_line` is true, also spell out newlines, tabs and every other character that is not printable.
    """
    if one_line:
        return "".join(char if char.isprintable() else _spell(char) for char in text)
    return _UNSAFE.sub(lambda match: _spell(match[0]), text)


def _spell(char: str) -> str:
    return char.encode("unicode_escape").decode()
