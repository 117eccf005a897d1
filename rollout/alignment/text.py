"""A trajectory's output for a terminal, coloured by version."""

from __future__ import annotations

from typing import Any

from rich.text import Text

from rollout.show.decoder import TokenDecoder
from rollout.show.terminal import version_style
from rollout.types import Trajectory


def version_text(trajectory: Trajectory, tokenizer: Any, *, one_line: bool = False, mark: str = "") -> Text:
    """The output, coloured by version. `mark` goes at each change, for terminals without colour."""
    text, previous = Text(), None
    pieces = TokenDecoder.of(tokenizer).pieces(trajectory.token_ids)
    for piece, version in zip(pieces, trajectory.versions, strict=False):
        if previous not in (None, version):
            text.append(mark, style="bold")
        text.append(
            piece.replace("\n", "↵").replace("\t", " ") if one_line else piece, version_style(version)
        )
        previous = version
    return text
