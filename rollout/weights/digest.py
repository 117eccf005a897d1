"""The checksum that engines would read back from a whole tensor."""

from __future__ import annotations

import torch

from rollout.models.layout import TensorSpec
from rollout.weights.parts import Part
from rollout.weights.sharding import blocks_of, whole
from rollout.weights.table import checksums


def checksum_of(spec: TensorSpec, tensor: torch.Tensor) -> int:
    blocks = blocks_of(tensor.to(getattr(torch, spec.dtype)).contiguous(), whole(spec.shape), spec.shape)
    return int(checksums([Part(block, 0, 0) for block in blocks]).sum()) % 2**64
