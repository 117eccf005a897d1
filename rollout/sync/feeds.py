"""Feeds supply a weight load with batches of tensors. Each batch is valid until the next is pulled.

A feed yields None when nothing has arrived after a short wait, so that the worker can answer other calls.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from rollout.errors import InputError
from rollout.sync.buckets import CorruptBucket, NamedTensors, unpack, verify
from rollout.sync.manifest import Bucket, WeightManifest
from rollout.sync.transports.receiver import BucketReceiver

Feed = Iterator[NamedTensors | None]

_WAIT_S = 0.02
_BATCH_BYTES = 1 << 30


def sections(manifest: WeightManifest, feed: Callable[[Sequence[Bucket]], Feed]) -> dict[bool, Feed]:
    """A feed for the policy's buckets (False) and one for the draft model's (True), in their order."""
    runs = [(draft, list(run)) for draft, run in itertools.groupby(manifest.buckets, lambda b: b.draft)]
    if len(runs) > 2:
        raise InputError("the draft model's tensors must come all before or all after the policy's")
    return {draft: feed(run) for draft, run in runs}


def from_wire(incoming: BucketReceiver, buckets: Sequence[Bucket]) -> Feed:
    for bucket in buckets:
        while (data := incoming.take(_WAIT_S)) is None:
            yield None
        yield unpack(bucket, data)
        incoming.release()


def from_image(image: torch.Tensor, buckets: Sequence[Bucket]) -> Feed:
    return in_batches(pair for bucket in buckets for pair in unpack(bucket, image[bucket.start :]))


def from_file(path: str, manifest: WeightManifest, buffer: torch.Tensor, buckets: Sequence[Bucket]) -> Feed:
    host = buffer if buffer.is_cpu else torch.empty_like(buffer, device="cpu")
    with open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) < manifest.file_bytes:
            raise CorruptBucket(f"{path} holds {size} bytes, not {manifest.file_bytes}")
        for bucket in buckets:
            file.seek(bucket.start)
            file.readinto(host[: bucket.nbytes].numpy().data)
            if host is not buffer:
                buffer[: bucket.nbytes].copy_(host[: bucket.nbytes])
            try:
                verify(manifest, bucket, buffer)
            except CorruptBucket as error:
                raise CorruptBucket(f"{path} is damaged: {error}") from None
            yield unpack(bucket, buffer)


def in_batches(tensors: NamedTensors, batch_bytes: int = _BATCH_BYTES) -> Feed:
    """Split the tensors into batches. Each batch is lazy, since a checkpoint's reader may reuse its memory."""
    source = iter(tensors)
    return map(partial(_batch, source, batch_bytes), source)


def _batch(source: NamedTensors, room: int, first: tuple[str, torch.Tensor]) -> NamedTensors:
    for name, tensor in itertools.chain([first], source):
        yield name, tensor
        if (room := room - tensor.nbytes) <= 0:
            return
