"""Keeps what one version's vision tower made of each image, for the next sample that has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cachetools import LRUCache
from torch import Tensor, device, nn
from torch.utils._pytree import tree_leaves

from rollout.models.image_inputs import pixel_inputs
from rollout.models.overrides import memoized
from rollout.types import Image

CACHE_BYTES = 1 << 30
_ENCODE = "get_image_features"
_Encoding = tuple[dict[str, Tensor], dict[nn.Module, Any]]
"""The pixels, and each tower's output."""


class EncoderCache:
    """Past its size, it drops the images that were used longest ago."""

    def __init__(self, model: nn.Module, place: device) -> None:
        self._owners = [module for module in model.modules() if hasattr(type(module), _ENCODE)]
        self._device = place
        # An image that is larger than the cache takes all of it, since the next pass is likely to have it too.
        room = max(CACHE_BYTES, 1)
        self._entries = LRUCache[tuple[bytes, str], _Encoding](room, lambda entry: min(_size(entry), room))

    @contextmanager
    def showing(self, image: Image) -> Iterator[dict[str, Tensor]]:
        """Around a pass that has this image and no other. It yields the model's keywords for it."""
        key = image.data, image.settings
        pixels, features = self._entries.pop(key) if key in self._entries else (pixel_inputs([image]), {})
        with memoized(self._owners, _ENCODE, features):
            yield {name: tensor.to(self._device) for name, tensor in pixels.items()}
        self._entries[key] = pixels, features


def _size(entry: _Encoding) -> int:
    pixels, features = entry
    return sum(each.nbytes for each in tree_leaves([pixels, *features.values()]) if isinstance(each, Tensor))
