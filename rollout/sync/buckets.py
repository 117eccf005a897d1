"""Builds a manifest from tensors, views a bucket's bytes as tensors, and verifies their checksums."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from rollout.errors import RolloutError, WeightsError
from rollout.models.layout import TensorSpec
from rollout.sync.checksum import algorithm_for, checksums
from rollout.sync.manifest import Bucket, Slot, WeightManifest, place

NamedTensors = Iterable[tuple[str, torch.Tensor]]


class CorruptBucket(RolloutError):
    """A bucket's bytes do not match the manifest."""


@torch.no_grad()
def seal(
    specs: Sequence[TensorSpec],
    tensors: NamedTensors,
    bucket_bytes: int,
    keep: Callable[[int, memoryview], None] | None = None,
) -> WeightManifest:
    """Cast, check and checksum each tensor, and return the manifest.

    If `keep` is given, `keep(offset, data)` receives the bytes for the kept copy.
    """
    if not specs:
        raise WeightsError("there are no tensors to send")
    algorithm, sums = "", []
    bounce: torch.Tensor | None = None
    for slot, tensor in zip(place(specs), in_order(specs, tensors, "check"), strict=True):
        cast = tensor.to(getattr(torch, slot.spec.dtype)).contiguous()
        if not finite(cast):
            overflow = f" once cast to {slot.spec.dtype}" if finite(tensor) else ""
            raise WeightsError(f"{slot.spec.name} holds NaN or infinity{overflow}")
        data = as_bytes(cast)
        algorithm = algorithm or algorithm_for(data.device)
        sums += checksums(algorithm, [data])
        for start in range(0, slot.nbytes if keep else 0, bucket_bytes):
            part = data[start : start + bucket_bytes]
            if not part.is_cpu:
                if bounce is None:
                    bounce = torch.empty(bucket_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                part = bounce[: len(part)].copy_(part)
            assert keep is not None
            keep(slot.start + start, part.numpy().data)
    plain = tuple(TensorSpec(name, tuple(shape), dtype) for name, shape, dtype in specs)
    return WeightManifest(plain, tuple(sums), algorithm, bucket_bytes)


def in_order(specs: Sequence[TensorSpec], tensors: NamedTensors, phase: str) -> Iterator[torch.Tensor]:
    """Yield the tensors one at a time, and refuse any whose name or shape differs from its spec."""
    source = iter(tensors)
    for spec in specs:
        name, tensor = next(source, ("nothing", None))
        if tensor is None or name != spec.name:
            raise WeightsError(f"expected {spec.name} next, and got {name}", phase)
        if tuple(tensor.shape) != tuple(spec.shape):
            raise WeightsError(f"{name} has shape {list(tensor.shape)}, not {list(spec.shape)}", phase)
        if tensor.is_meta:
            raise WeightsError(f"{name} is on the meta device, and holds no data", phase)
        yield tensor.detach()
    if extra := next(source, None):
        raise WeightsError(f"got {extra[0]} after the last tensor", phase)


def finite(tensor: torch.Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return True
    if tensor.element_size() == 1:  # float8 has no reductions
        tensor = tensor.bfloat16()
    # A sum is the quickest test and allocates nothing, but finite values can overflow it.
    return bool(tensor.sum().isfinite()) or bool(torch.stack(tensor.aminmax()).isfinite().all())


def as_bytes(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def _part(bucket: Bucket, slot: Slot, data: torch.Tensor) -> torch.Tensor:
    start = slot.start - bucket.start if slot.nbytes else 0
    return data[start : start + slot.nbytes]


def unpack(bucket: Bucket, data: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The bucket's tensors, as views of its bytes."""
    return [
        (
            slot.spec.name,
            _part(bucket, slot, data).view(getattr(torch, slot.spec.dtype)).view(slot.spec.shape),
        )
        for slot in bucket.slots
    ]


def verify(manifest: WeightManifest, bucket: Bucket, data: torch.Tensor) -> None:
    found = checksums(manifest.algorithm, [_part(bucket, slot, data) for slot in bucket.slots])
    for index, checksum in enumerate(found, bucket.first):
        if checksum != manifest.checksums[index]:
            raise CorruptBucket(f"{manifest.specs[index].name} does not match its checksum")
