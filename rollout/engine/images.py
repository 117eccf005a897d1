"""Turns a request's images into vLLM's inputs, around token ids that are already final.

vLLM would expand a prompt's placeholders itself. Here the prompt may hold sampled tokens, which nothing may touch. So
each image is processed alone, and its tokens are compared with those that the prompt has in its place.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import PIL.Image
import torch
import xxhash
from cachetools import LRUCache
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

from rollout.errors import InputError
from rollout.types import Image

_CACHE_BYTES = 1 << 30
"""An episode sends its images again with each turn."""


class _Processed(NamedTuple):
    """One image as the model takes it, with its ids from its first placeholder to its last."""

    item: Any
    ids: list[int]

    @property
    def nbytes(self) -> int:
        tensors = (each.data for each in self.item.values() if isinstance(each.data, torch.Tensor))
        return min(sum(tensor.nbytes for tensor in tensors), _CACHE_BYTES)


class ImageInputs:
    """Builds vLLM's inputs for prompts with images.

    `process` gives vLLM's input for a prompt of one image. Use this from one thread at a time.
    """

    def __init__(self, process: Callable[[PIL.Image.Image], Any]) -> None:
        self._process = process
        self._cache = LRUCache[str, _Processed](_CACHE_BYTES, lambda each: each.nbytes)

    def prompt(self, ids: list[int], images: Sequence[Image]) -> Any:
        items, hashes, places = [], [], []
        for image in images:
            key = xxhash.xxh3_128_hexdigest(image.data)
            self._cache[key] = processed = self._cache.get(key) or self._processed(image)
            if ids[image.start : image.end] != processed.ids:
                raise InputError(
                    f"the image at position {image.start} has {image.length} tokens in the prompt, and this "
                    f"engine's processor gives it {len(processed.ids)} others"
                )
            embedded = torch.tensor(processed.ids) == image.token_id
            places.append(PlaceholderRange(image.start, image.length, None if embedded.all() else embedded))
            items.append(processed.item)
            hashes.append(key)
        return mm_input(ids, MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": places})

    def _processed(self, image: Image) -> _Processed:
        alone = self._process(image.open())
        ids = list(alone["prompt_token_ids"])
        places = [at for at, token in enumerate(ids) if token == image.token_id]
        return _Processed(alone["mm_kwargs"]["image"][0], ids[places[0] : places[-1] + 1] if places else [])
