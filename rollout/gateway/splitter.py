"""Splits a reply into its reasoning, its text, and all from where a call begins. Pure.

The parts do not depend on the pieces that the reply arrives in, and each character is looked at a few times at most.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class ReplyMarkers:
    """What divides one reply."""

    is_thinking: bool = False
    """It begins inside its thinking."""
    thinking_starts: tuple[str, ...] = ()
    """They count only at the beginning."""
    thinking_end: str | None = None
    implicit_ends: tuple[str, ...] = ()
    """These end the thinking too, and belong to what follows."""
    call_starts: tuple[str, ...] = ()
    bare_call_starts: tuple[str, ...] = ()
    """They count only at the beginning of the text. With an empty one, all the text may be a call."""
    dropped: frozenset[str] = frozenset()
    """Special tokens that are left out of reasoning and text."""


class Splitter:
    """Gives out reasoning and text as soon as they cannot be a part of a marker, and keeps the calls.

    Example:
        for piece in pieces:
            reasoning, text = splitter.feed(piece, finished=piece is last)
        calls = splitter.calls()
    """

    def __init__(self, markers: ReplyMarkers) -> None:
        self._markers, self._pending, self._finished = markers, "", False
        self._state: Callable[[str], str | None] = self._before_thinking
        """Takes some text. It returns what is left for the next state, or None."""
        self._reasoning, self._text, self._blank, self._calls = (list[str]() for _ in range(4))
        ends = filter(None, (markers.thinking_end, *markers.implicit_ends))
        self._thinking_ends = _scanner(tuple(ends), markers.dropped)
        self._text_ends = _scanner(markers.call_starts, markers.dropped)

    def feed(self, new: str, finished: bool) -> tuple[str, str]:
        """The reasoning and the text that are now certain."""
        left: str | None = self._pending + new
        self._pending, self._finished = "", finished
        while left is not None:
            left = self._state(left)
        return _take(self._reasoning), _take(self._text)

    def calls(self) -> tuple[str, str]:
        """The white space before the first call, if the text has nothing else, and all from that call on."""
        return "".join(self._blank), "".join(self._calls)

    def _before_thinking(self, text: str) -> str | None:
        text, starts = self._skip_blank(text), self._markers.thinking_starts
        if self._waits(text, starts):
            return None
        if start := max(filter(text.startswith, starts), key=len, default=""):
            self._blank.clear()
        self._state = self._in_thinking if start or self._markers.is_thinking else self._before_text
        return _take(self._blank) + text[len(start) :]

    def _in_thinking(self, text: str) -> str | None:
        if (left := self._scan(self._thinking_ends, text, self._reasoning)) is None:
            return None
        self._state = self._before_text
        return left.removeprefix(self._markers.thinking_end or "")

    def _before_text(self, text: str) -> str | None:
        text, starts = self._skip_blank(text), self._markers.call_starts + self._markers.bare_call_starts
        if self._waits(text, starts):
            return None
        if text and text.startswith(starts):
            self._state = self._in_calls
            return text
        self._state = self._in_text
        return _take(self._blank) + text

    def _in_text(self, text: str) -> str | None:
        if (left := self._scan(self._text_ends, text, self._text)) is not None:
            self._state = self._in_calls
        return left

    def _in_calls(self, text: str) -> None:
        self._calls.append(text)

    def _skip_blank(self, text: str) -> str:
        rest = text.lstrip()
        self._blank.append(text[: len(text) - len(rest)])
        return rest

    def _waits(self, text: str, starts: Collection[str]) -> bool:
        """Keep the text back if it may yet grow into one of `starts`."""
        if self._finished or (text and not any(each.startswith(text) and each != text for each in starts)):
            return False
        self._pending = text
        return True

    def _scan(self, scanner: _Scanner, text: str, out: list[str]) -> str | None:
        """Put the text before the first end in `out`. Returns all from that end on, if there is one."""
        certain, at = len(text) if self._finished else scanner.certain(text), 0
        for match in scanner.pattern.finditer(text):
            if match.start() >= certain:
                break
            out.append(text[at : match.start()])
            if match[0] in scanner.ends:
                return text[match.start() :]
            at = match.end()
        out.append(text[at:certain])
        self._pending = text[max(at, certain) :]
        return None


class _Scanner:
    """Finds the markers that end a part, and those that are dropped from it."""

    def __init__(self, ends: tuple[str, ...], dropped: frozenset[str]) -> None:
        markers = sorted({*ends, *dropped}, key=len, reverse=True)
        self.ends, self.pattern = ends, re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self._beginnings = {each[:size] for each in markers for size in range(1, len(each))}
        self._first = re.compile("|".join({re.escape(each[0]) for each in markers}) or "(?!)")
        self._longest = len(markers[0]) if markers else 0

    def certain(self, text: str) -> int:
        """How much of the text cannot be the beginning of a marker that is still to be completed."""
        for match in self._first.finditer(text, max(len(text) - self._longest, 0)):
            if text[match.start() :] in self._beginnings:
                return match.start()
        return len(text)


_scanner = functools.lru_cache(64)(_Scanner)


def _take(parts: list[str]) -> str:
    text = "".join(parts)
    parts.clear()
    return text
