"""Takes every rank of an FSDP2 trainer through the vision tower, if any rank's batch has an image.

A rank that skipped the tower would skip its collectives, and the others would wait for it or mix up its tensors.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rollout.models.image_inputs import pixel_inputs, tower_owner
from rollout.sources.unwrap import is_fsdp2
from rollout.types import Image
from trainer_bridge.batch import Batch

_GROUPS: WeakKeyDictionary[nn.Module, list[dist.ProcessGroup]] = WeakKeyDictionary()


def with_shared_image(model: nn.Module, batch: Batch, at: Tensor) -> tuple[Batch, Tensor]:
    """The model's inputs, with another rank's image after them if they need one. `at` selects the same tokens.

    Under FSDP2 with a vision model, it is a collective.
    """
    found = batch.smallest_image
    for group in _groups_of(model):
        found = _from_first_rank(found, group)
    if found is None or batch.image_inputs is not None:
        return batch, at
    image, count = found
    device, is_added = at.device, torch.zeros(len(at), count, dtype=torch.bool, device=at.device)
    is_added[0] = True
    positions = torch.arange(count, device=device) * is_added
    mask = batch.attention_mask
    longer = replace(
        batch,
        input_ids=torch.cat([batch.input_ids, is_added * image.token_id], 1),
        position_ids=torch.cat([batch.position_ids, positions], 1),
        attention_mask=None if mask is None else torch.cat([mask, mask.new_ones(is_added.shape)], 1),
        image_mask=torch.cat([torch.zeros_like(at), is_added], 1),
        image_inputs={name: value.to(device) for name, value in pixel_inputs([image]).items()},
        tree=batch.tree and batch.tree.with_sample(count),
    )
    return longer, torch.cat([at, torch.zeros_like(is_added)], 1)


def _groups_of(model: nn.Module) -> list[dist.ProcessGroup]:
    """Found at the first call, since a parameter that FSDP2 has gathered has no mesh."""
    if model not in _GROUPS:
        if not dist.is_initialized() or not any(map(is_fsdp2, model.modules())):
            return []
        owner = tower_owner(model)
        meshes = (each.device_mesh for each in model.parameters() if hasattr(each, "device_mesh"))
        mesh = None if owner is None else next(meshes, None)
        _GROUPS[model] = [] if mesh is None else mesh.get_all_groups()
    return _GROUPS[model]


def _from_first_rank(own: tuple[Image, int] | None, group: dist.ProcessGroup) -> tuple[Image, int] | None:
    """No image is sent unless some ranks have one and others have none."""
    has_image: list[Any] = [None] * group.size()
    dist.all_gather_object(has_image, own is not None, group)
    if all(has_image) or not any(has_image):
        return own
    box = [own]
    dist.broadcast_object_list(box, group=group, group_src=has_image.index(True))
    return box[0]
