"""Gives a trajectory's images to a transformers model, for trainers and for the checker."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rollout.common.dependencies import require_torchvision
from rollout.errors import InputError
from rollout.types import Image


def pixel_inputs(images: Sequence[Image]) -> dict[str, Tensor]:
    """The model's keywords for these images, such as `pixel_values`, prepared as the engine prepared them."""
    if len(settings := {image.settings for image in images}) > 1:
        raise InputError("these images were prepared by different processors, so they cannot share a batch")
    processor, keywords = _image_processor(settings.pop())
    inputs = processor(images=[image.open() for image in images], return_tensors="pt", **keywords)
    return {name: inputs[name] for name in processor.model_input_names if name in inputs}


def image_mask(ids: Tensor, images: Sequence[Image], first: int = 0) -> Tensor:
    """Which of one row's `ids` are replaced by embeddings of these images. The row begins at position `first`."""
    mask = torch.zeros_like(ids, dtype=torch.bool)
    for image in images:
        span = slice(image.start - first, image.end - first)
        mask[span] = ids[span] == image.token_id
    return mask


def tower_owner(model: nn.Module) -> Any:
    """The module that can encode images, or None."""
    return next((module for module in model.modules() if hasattr(type(module), "get_image_features")), None)


def rotary_owner(model: nn.Module) -> Any:
    """The module that gives tokens positions in three dimensions, as Qwen's vision models do, or None."""
    return next((module for module in model.modules() if hasattr(type(module), "get_rope_index")), None)


def rotary_positions(owner: Any, ids: Tensor, mask: Tensor, pixels: Mapping[str, Tensor]) -> Tensor:
    """[3, rows, positions], from 0. Left to itself, the model would keep an offset from one call to the next."""
    return owner.get_rope_index(ids, mm_token_type_ids=mask.int(), image_grid_thw=pixels["image_grid_thw"])[0]


@contextmanager
def sparing_text(owner: Any, ids: Tensor, mask: Tensor) -> Iterator[Tensor]:
    """Yields the `input_ids` to pass within the block.

    A model can sample its own image placeholder, which the engine then embeds like any token. transformers would look
    for an image there. So it is given another id, and only its embedding layer gets the true one.
    """
    if not (strays := (ids == owner.config.image_token_id) & ~mask).any():
        yield ids
        return
    with owner.get_input_embeddings().register_forward_pre_hook(lambda _, args: (ids.to(args[0].device),)):
        yield ids.masked_fill(strays, 0)


@functools.lru_cache(8)
def _image_processor(settings: str) -> tuple[Any, dict[str, Any]]:
    import transformers

    require_torchvision()
    stated = json.loads(settings)
    kind: Any = getattr(transformers, stated["class"], None)
    if transformers.ImageProcessingMixin not in getattr(kind, "__mro__", ()):
        raise InputError(
            f"the images were prepared by {stated['class']!r:.80}, which this transformers lacks"
        )
    return kind.from_dict(stated["config"]), stated["keywords"]
