"""Finds the images that a dataset's row has beside its prompt, and puts them in its chat."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import PIL.Image

from rollout.common.plain import is_missing, unwrap
from rollout.errors import InputError
from rollout.prompts.chat import Message, images_of, text_of
from rollout.types import Image

_COLUMNS = ("images", "image")
_MARKER = "<image>"
_FILE_NAME = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?|avif|heic|svg)(\?\S*)?\s*$", re.IGNORECASE)


def image_column(row: Mapping[str, Any]) -> tuple[str, list[Any]] | None:
    """The column's name and its images. Other values are labels of the user's, such as a container's image."""
    for name in _COLUMNS if row else ():
        value = unwrap(row.get(name))
        if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV cell
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                value = ast.literal_eval(value.strip())
        listed = [
            each for each in (value if isinstance(value, list | tuple) else [value]) if not is_missing(each)
        ]
        if any(map(_is_image, listed)):
            return name, listed
    return None


def with_images(messages: list[Message], images: list[Any]) -> list[Message]:
    """They fill the chat's empty image parts, or else its `<image>` markers, or else open its first user message."""
    parts = [image for message in messages for image in images_of(message)]
    if parts and not any(image is None for image in parts):
        return messages  # the chat has its own
    if not parts:
        messages = list(map(_with_marked_parts, messages))
    if not any(map(images_of, messages)):
        at = next((i for i, each in enumerate(messages) if each["role"] == "user"), 0)
        content = [{"type": "image", "image": None}] * len(images) + _parts(messages[at])
        messages[at] = messages[at] | {"content": content}
    places = sum(image is None for message in messages for image in images_of(message))
    if places != len(images):
        raise InputError(f"the row has {len(images)} images, and its chat has places for {places}")
    rest = iter(images)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"image": next(rest)} if part["type"] == "image" and part["image"] is None else part

    return [
        each | {"content": list(map(filled, each["content"]))} if images_of(each) else each
        for each in messages
    ]


def _is_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(_is_image(value.get(key)) for key in ("bytes", "image", "path", "url"))
    if isinstance(value, str):
        return value.startswith("data:") or bool(_FILE_NAME.search(value))
    # The rows of an array count too, so that it is refused and not left out.
    return isinstance(value, bytes | os.PathLike | PIL.Image.Image | Image | list)


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_marked_parts(message: Message) -> Message:
    if _MARKER not in (text := text_of(message)):
        return message
    pieces = filter(None, re.split(f"({_MARKER})", text))
    parts = [
        {"type": "image", "image": None} if p == _MARKER else {"type": "text", "text": p} for p in pieces
    ]
    return message | {"content": parts}
