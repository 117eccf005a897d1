"""Reads the images that a caller gives, and gives each its tokens in a prompt."""

from __future__ import annotations

import base64
import functools
import json
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
import xxhash
from cachetools import LRUCache, cachedmethod

from rollout.common import image_files
from rollout.errors import InputError, one_line
from rollout.models.vision import Vision, load_processor
from rollout.prompts.chat import IMAGE_KEYS, Message, images_of
from rollout.protocol.messages import ModelInfo
from rollout.types import Image, misplaced_image

LEAST_TOKENS = 4
"""Of an image. Fewer placeholders among given ids may have been sampled."""


class Encoded(NamedTuple):
    """Token ids, and the images among them."""

    ids: list[int]
    images: Sequence[Image] = ()

    def then(self, more: Encoded) -> Encoded:
        return Encoded(self.ids + more.ids, [*self.images, *more.images_at(len(self.ids))])

    def images_at(self, start: int) -> list[Image]:
        """Its images in a prompt where its ids begin at `start`."""
        return [replace(image, start=image.start + start) for image in self.images]


@dataclass(frozen=True)
class Picture:
    """An image that has been read and checked, and has no place in a prompt yet."""

    digest: str
    data: bytes = field(repr=False)
    ids: tuple[int, ...] = field(repr=False)
    """What the processor makes of its one placeholder."""


class ImageCodec:
    """Gives each image its tokens in a prompt.

    For one service's model. It is safe from any thread, and keeps no image's bytes.
    """

    def __init__(self, model: ModelInfo) -> None:
        self._model, self._lock = model, threading.Lock()
        self._by_digest = LRUCache[str, tuple[int, ...]](4096)
        self._by_size = LRUCache[tuple[int, int], tuple[int, ...]](1024)

    @property
    def vision(self) -> Vision:
        if self._model.vision is None:
            raise InputError(f"this model takes no images: {self._model.why_no_images}")
        return self._model.vision

    def read_chat(self, messages: list[Message]) -> list[Message]:
        """Put a `Picture` in each image part. A file or a PIL image may change afterwards."""

        def read(part: dict[str, Any], number: int) -> dict[str, Any]:
            if part["type"] != "image":
                return part
            return part | {"image": self.read(part["image"], f"the image of chat message {number}")}

        return [
            each | {"content": [read(part, number) for part in each["content"]]} if images_of(each) else each
            for number, each in enumerate(messages)
        ]

    def read(self, source: Any, what: str) -> Picture:
        """`source` may be a call that gives the bytes. It is made only if the model takes images."""
        settings = self.vision.settings
        try:
            data = source() if callable(source) else _bytes_of(source)
            digest = xxhash.xxh3_128_hexdigest(data)
            return Picture(digest, data, self._ids_of(digest, data, settings))
        except InputError as error:
            named = f" ({source!s:.200})" if is_path(source) else ""
            raise InputError(f"{what}{named} cannot be used: {error}") from None

    def place_chat(self, ids: list[int], messages: Sequence[Message]) -> Encoded:
        """`ids` are the template's rendering of `messages`, which come from `read_chat`."""
        if not (pictures := [picture for message in messages for picture in images_of(message)]):
            return Encoded(ids)
        if ids.count(self.vision.token_id) < len(pictures):
            roles = " or ".join(dict.fromkeys(each["role"] for each in messages if images_of(each)))
            raise InputError(f"this model's chat template leaves out an image of a {roles} message")
        return self.place(ids, pictures)

    def place(self, ids: list[int], pictures: Sequence[Picture]) -> Encoded:
        """`ids` have one placeholder for each picture, or else all its tokens, as a processor gives them."""
        token, settings = self.vision.token_id, self.vision.settings
        found, needed = ids.count(token), sum(picture.ids.count(token) for picture in pictures)
        if found not in (len(pictures), needed):
            raise InputError(
                f"the prompt has {len(pictures)} images, and {found} times their placeholder "
                f"{self._processor.image_token}: its text can hold no other"
            )
        out, images, taken = list[int](), list[Image](), 0
        for number, picture in enumerate(pictures):
            own, at = list(picture.ids), ids.index(token, taken)
            first, last = own.index(token), len(own) - own[::-1].index(token)
            start, end = (at - first, at - first + len(own)) if found == needed else (at, at + 1)
            if found == needed and ids[max(start, taken) : end] != own:
                raise InputError(
                    f"the prompt's tokens for image {number} are not those of an image of its size"
                )
            out += ids[taken:start]
            images.append(Image(len(out) + first, last - first, token, picture.data, settings))
            out += own
            taken = end
        return Encoded(out + ids[taken:], images)

    def refuse_placeholders(self, ids: Sequence[int], run: int) -> None:
        """For a prompt without images. `run` placeholders in a row would be embedded as text, with no error."""
        if self._model.vision is None or (token := self._model.vision.token_id) not in ids:
            return
        if any(key == token and len(list(group)) >= run for key, group in groupby(ids)):
            raise InputError(
                f"the prompt has the placeholder {self._processor.image_token} and no image: "
                "give a row with `images`, or a trajectory"
            )

    def adopt(self, image: Image) -> Image:
        """An image that has its place already, perhaps from another service, as this service will prepare it."""
        return (
            image if image.settings == self.vision.settings else replace(image, settings=self.vision.settings)
        )

    def check(self, ids: Sequence[int], images: Sequence[Image]) -> None:
        if len(images) > (most := self.vision.most):
            raise InputError(f"the prompt has {len(images)} images, and limit_mm_per_prompt allows {most}")
        if (stray := misplaced_image(images, ids)) is not None:
            raise InputError(f"the ids have no image at positions {stray.start} to {stray.end}")

    @cachedmethod(lambda self: self._by_digest, lambda _, digest, *__: digest, lambda self: self._lock)
    def _ids_of(self, digest: str, data: bytes, settings: str) -> tuple[int, ...]:
        return self._ids_for_size(image_files.decode(data).size, settings)

    @cachedmethod(lambda self: self._by_size, lambda _, size, __: size, lambda self: self._lock)
    def _ids_for_size(self, size: tuple[int, int], settings: str) -> tuple[int, ...]:
        processor, keywords = self._processor, json.loads(settings)["keywords"]
        try:
            inputs = processor(
                text=[processor.image_token],
                images=[PIL.Image.new("RGB", size)],
                add_special_tokens=False,
                **keywords,
            )
        except Exception as error:  # noqa: BLE001 - each processor has its own limits and errors
            raise InputError(
                f"the model's processor refused {size[0]} by {size[1]} pixels: {one_line(error)}"
            ) from None
        return tuple(map(int, inputs["input_ids"][0]))

    @functools.cached_property
    def _processor(self) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            for name, data in self._model.files.items():
                Path(folder, name).write_bytes(data)
            return load_processor(Path(folder))


def is_path(source: Any) -> bool:
    return isinstance(source, os.PathLike) or (isinstance(source, str) and not source.startswith("data:"))


def from_data_url(url: str) -> bytes:
    head, _, text = url.partition(",")
    if not head.endswith(";base64"):
        raise InputError("a data URL must be in base64")
    try:
        return base64.b64decode(text + "==")
    except ValueError as error:
        raise InputError(f"its base64 is damaged ({one_line(error)})") from None


def read_file(path: Path) -> bytes:
    """It reads just enough of a file past the limit for `decode` to refuse it."""
    try:
        if not path.is_file():
            raise InputError("there is no such file")
        with path.open("rb") as file:
            return file.read(image_files.MOST_BYTES + 1)
    except OSError as error:
        raise InputError(error.strerror or one_line(error)) from None


def _bytes_of(source: Any) -> bytes:
    while isinstance(source, Mapping):  # as `datasets` stores one, or as a message's part
        source = next(filter(None, map(source.get, IMAGE_KEYS)), None)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Image):
        return source.data
    if isinstance(source, PIL.Image.Image):
        return image_files.encode(source)
    if source is None:
        raise InputError("the part has no image, and its row has none left in `images`")
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"an image is a PIL image, a file's bytes, a path or a data URL, not {type(source).__name__}"
        )
    if not is_path(source):
        return from_data_url(str(source))
    if (name := os.fspath(source).strip()).startswith(("http://", "https://")):
        raise InputError("the client fetches no URL: download it, and give its bytes")
    return read_file(Path(name.removeprefix("file://")).expanduser())
