"""Keeps what one version's vision tower made of each image, for the next sample that has it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, device, nn
from torch.utils._pytree import tree_leaves

from rollout.models.image_inputs import pixel_inputs
from rollout.models.overrides import memoized
from rollout.types import Image

CACHE_BYTES = 1 << 30
_ENCODE = "get_image_features"


class EncoderCache:
    """Past its size, it drops the images that were used longest ago."""

    def __init__(self, model: nn.Module, place: device) -> None:
        self._owners = [module for module in model.modules() if hasattr(type(module), _ENCODE)]
        self._device, self._held = place, 0
        self._entries: dict[tuple[bytes, str], tuple[dict[str, Tensor], dict[nn.Module, Any], int]] = {}

    @contextmanager
    def showing(self, image: Image) -> Iterator[dict[str, Tensor]]:
        """Around a pass that has this image and no other. It yields the model's keywords for it."""
        key = image.data, image.settings
        pixels, features, size = (
            self._entries.pop(key) if key in self._entries else (pixel_inputs([image]), {}, 0)
        )
        self._held -= size
        with memoized(self._owners, _ENCODE, features):
            yield {name: tensor.to(self._device) for name, tensor in pixels.items()}
        size = sum(
            each.nbytes for each in tree_leaves([pixels, *features.values()]) if isinstance(each, Tensor)
        )
        while self._entries and self._held + size > CACHE_BYTES:
            self._held -= self._entries.pop(next(iter(self._entries)))[2]
        self._entries[key] = pixels, features, size
        self._held += size
