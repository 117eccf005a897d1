"""Tokenises many prompts on all cores, in parts, so that the first can start while the rest are still being read."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from rollout.prompts.codec import Codec, PromptRequest, Text
from rollout.prompts.images import Encoded
from rollout.prompts.rows import Options

_FIRST_CHARS, _MOST_CHARS = 1 << 15, max(1 << 19, (os.cpu_count() or 1) << 16)
"""Parts double in size between these. The tokenizer needs about 30 bytes for each character of one."""
_MOST_READ_S = 0.05
"""A part also ends after this long, since images and slow sources take time that characters do not count."""

_Part = list[tuple[PromptRequest, Text | Encoded | None]]


def prepare_in_parts(
    codec: Codec, rows: Iterable[tuple[PromptRequest, Any]], options: Options
) -> Iterator[list[PromptRequest]]:
    """`rows` come from `Codec.begin`. Their requests come back in order, each as `Codec.prepare` would make it.

    Parts are tokenised on other threads while the next is read. Two overlap, so no core waits for a part's last text.
    """

    def finished(part: _Part, ids: list[list[int] | None]) -> list[PromptRequest]:
        for (request, prompt), own in zip(part, ids, strict=True):
            codec.finish(request, prompt, own)
        return [request for request, _ in part]

    earlier: tuple[_Part, Future[list[list[int] | None]]] | None = None
    with ThreadPoolExecutor(2, "rollout-tokenise") as threads:
        for part, chars in _read(codec, rows, options):
            # A small part is not worth a thread, and must not wait for a next one that may be slow to come.
            future = None
            if chars >= 2 * _FIRST_CHARS:
                with contextlib.suppress(
                    RuntimeError
                ):  # no thread can be started, as once the main one has ended
                    future = threads.submit(_tokenise, codec, part)
            if earlier:
                yield finished(earlier[0], earlier[1].result())
            if future is None:
                yield finished(part, _tokenise(codec, part))
            earlier = (part, future) if future else None
        if earlier:
            yield finished(earlier[0], earlier[1].result())


def _read(
    codec: Codec, rows: Iterable[tuple[PromptRequest, Any]], options: Options
) -> Iterator[tuple[_Part, int]]:
    """Parts, with the number of characters in each."""
    part: _Part = []
    chars, most, began = 0, _FIRST_CHARS, time.monotonic()
    for request, given in rows:
        part.append((request, prompt := codec.read(request, given, options)))
        chars += len(prompt.text) if isinstance(prompt, Text) else 0
        if chars >= most or time.monotonic() - began > _MOST_READ_S:
            yield part, chars
            part, chars, most, began = [], 0, min(2 * most, _MOST_CHARS), time.monotonic()
    if part:
        yield part, chars


def _tokenise(codec: Codec, part: _Part) -> list[list[int] | None]:
    """None where `Codec.finish` is to do it alone."""
    ids: list[list[int] | None] = [None] * len(part)
    for special_tokens in (False, True):
        texts = {
            place: prompt.text
            for place, (_, prompt) in enumerate(part)
            if isinstance(prompt, Text) and prompt.special_tokens == special_tokens
        }
        if len(texts) > 1:
            try:
                batch = codec.backend.encode_batch_fast(
                    list(texts.values()), add_special_tokens=special_tokens
                )
            except (TypeError, UnicodeError):  # one of them is not valid Unicode, and must fail alone
                continue
            for place, encoding in zip(texts, batch, strict=True):
                ids[place] = encoding.ids
    return ids
