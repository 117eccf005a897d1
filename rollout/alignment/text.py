"""A trajectory's text, token by token, in a form that is safe to show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rich.text import Text

from rollout.common.text import harmless
from rollout.types import ENVIRONMENT_VERSION, Trajectory

VERSION_STYLES = ("cyan", "yellow", "green", "magenta", "bright_blue", "bright_red")
_CONTEXT = 4  # earlier tokens that settle a token's leading space
_LONGEST_CHARACTER = 4


def pieces(token_ids: Sequence[int], tokenizer: Any) -> list[str]:
    """Each token's text, or its id without a tokenizer. A split character goes to its last token."""
    if tokenizer is None:
        return [f"{token} " for token in token_ids]

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(list(token_ids[start:end]), clean_up_tokenization_spaces=False)

    known = len(tokenizer)
    found, done, edges = [], 0, [0]
    for index, token in enumerate(token_ids):
        if not isinstance(token, int) or not 0 <= token < known:
            found.append(f"[{token}]")
            done, edges = index + 1, [index + 1]
            continue
        start = edges[-_CONTEXT:][0]
        piece = decode(start, index + 1)[len(decode(start, done)) :]
        if piece.endswith("\ufffd") and index + 1 < min(len(token_ids), done + _LONGEST_CHARACTER):
            piece = ""
        else:
            done = index + 1
            edges.append(done)
        found.append(piece)
    return found


def version_style(version: int) -> str:
    """The rich style of a version's tokens, for a legend."""
    return "dim" if version == ENVIRONMENT_VERSION else VERSION_STYLES[version % len(VERSION_STYLES)]


def version_text(trajectory: Trajectory, tokenizer: Any, *, one_line: bool = False, mark: str = "") -> Text:
    """The output, coloured by version. `mark` goes at each change, for terminals without colour."""
    text, previous = Text(), None
    for piece, version in zip(pieces(trajectory.token_ids, tokenizer), trajectory.versions, strict=False):
        if previous not in (None, version):
            text.append(mark, style="bold")
        safe = harmless(piece)
        text.append(safe.replace("\n", "↵").replace("\t", " ") if one_line else safe, version_style(version))
        previous = version
    return text
