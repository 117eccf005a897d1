"""Finds the images that a dataset's row has beside its prompt, and puts them in its chat."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

import PIL.Image
import xxhash

from rollout.common.plain import is_missing, unwrap
from rollout.errors import InputError
from rollout.prompts.chat import IMAGE_KEYS, Message, images_of, text_of
from rollout.types import Image

_COLUMNS = ("images", "image", "Images", "Image", "IMAGES", "IMAGE")
_MARKER = "<image>"
_FILE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|svg)(\?\S*)?\s*$", re.IGNORECASE)


def image_column(row: Mapping[str, Any], expected: bool = False) -> tuple[str, list[Any]] | None:
    """The column's name and its images. Unless some are `expected`, it may be a label, such as a container's image."""
    if row:
        for name in _COLUMNS:
            value = unwrap(row.get(name))
            if isinstance(value, str) and value.lstrip().startswith("["):  # a list in a CSV cell
                with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                    value = ast.literal_eval(value.strip())
            listed = [
                each
                for each in (value if isinstance(value, list | tuple) else [value])
                if not is_missing(each)
            ]
            if any(map(_is_image, listed)) or (expected and any(listed)):
                return name, listed
    return None


def has_places(messages: list[Message]) -> bool:
    """Whether it has an image part that is empty, or an `<image>` marker."""
    return _empty_parts(messages) > 0 or any(_MARKER in text_of(message) for message in messages)


def with_images(messages: list[Message], images: list[Any]) -> list[Message]:
    """They fill the chat's empty image parts, or else its `<image>` markers, or else open its first user message."""
    own = sum(len(images_of(message)) for message in messages)
    if not has_places(messages) and own == len(images):
        return messages  # the column repeats them
    if not _empty_parts(messages):
        messages = list(map(_with_marked_parts, messages))
    if not any(map(images_of, messages)):
        at = next((i for i, each in enumerate(messages) if each["role"] == "user"), 0)
        content = [{"type": "image", "image": None}] * len(images) + _parts(messages[at])
        messages[at] = messages[at] | {"content": content}
    places = _empty_parts(messages)
    if places != len(images):
        raise InputError(f"the row has {len(images)} images, and its chat has places for {places}")
    rest = iter(images)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        return part | {"image": next(rest)} if part["type"] == "image" and part["image"] is None else part

    return [
        each | {"content": list(map(filled, each["content"]))} if images_of(each) else each
        for each in messages
    ]


def fingerprint(prompt: Any, row: Mapping[str, Any]) -> str:
    """How a stream's state of format 1 tells apart rows that differ only in images. It is empty if there are none."""
    contents = (
        [each.get("content") for each in prompt if isinstance(each, dict)] if isinstance(prompt, list) else []
    )
    parts = [part for content in contents if isinstance(content, list) for part in content]
    images = [
        part["image"]
        for part in parts
        if isinstance(part, dict) and isinstance(part.get("image"), PIL.Image.Image)
    ]
    images += (image_column(row) or ("", []))[1]
    return "".join(
        xxhash.xxh3_64_hexdigest(
            image.tobytes() if isinstance(image, PIL.Image.Image) else ascii(image).encode()
        )
        for image in images
    )


def _empty_parts(messages: list[Message]) -> int:
    return sum(image is None for message in messages for image in images_of(message))


def _is_image(value: Any) -> bool:
    if isinstance(value, Mapping):
        return (
            "bytes" in value or "image_url" in value or any(_is_image(value.get(key)) for key in IMAGE_KEYS)
        )
    if isinstance(value, str):
        return value.startswith("data:") or bool(_FILE_NAME.search(value))
    # The rows of an array count too, so that it is refused and not left out.
    return isinstance(value, bytes | bytearray | memoryview | os.PathLike | PIL.Image.Image | Image | list)


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _with_marked_parts(message: Message) -> Message:
    if _MARKER not in text_of(message):
        return message
    parts = []
    for part in _parts(message):
        pieces = filter(None, re.split(f"({_MARKER})", part.get("text", "")))
        marked = [{"type": "image", "image": None} if p == _MARKER else part | {"text": p} for p in pieces]
        parts += marked or [part]
    return message | {"content": parts}
