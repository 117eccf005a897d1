"""A Ray actor that sends or receives weights with no engine behind it, for `rollout doctor`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch

from rollout.common.env import LOOPBACK_SOCKETS
from rollout.models.layout import TensorSpec
from rollout.sync import staging
from rollout.sync.buckets import seal
from rollout.sync.manifest import WeightManifest
from rollout.sync.transports.channel import device_uuid
from rollout.sync.transports.member import GroupMember
from rollout.sync.transports.receiver import BucketReceiver
from rollout.sync.transports.sender import Sender


class Probe:
    """One rank of a weight-transfer group. It acts as the trainer or as an engine, with random data."""

    def __init__(self, device: str, bucket_bytes: int, buckets: int, loopback: bool) -> None:
        if loopback:
            os.environ.update(LOOPBACK_SOCKETS)
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._bucket_bytes = bucket_bytes
        self._specs = [TensorSpec(f"bucket.{i}", (bucket_bytes // 4,), "float32") for i in range(buckets)]
        self._sender: Sender | None = None
        self._member: GroupMember | None = None
        self._space: staging.Space | None = None

    def describe(self) -> dict[str, Any]:
        """Check that the device computes, and return its name, UUID and node."""
        if torch.ones(8, device=self._device).sum().item() != 8:
            raise RuntimeError("the device adds wrongly")
        name = "CPU"
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            name = f"{torch.cuda.get_device_name(self._device)} ({free >> 30} of {total >> 30} GiB free)"
        return {"name": name, "uuid": device_uuid(self._device), "node": ray.util.get_node_ip_address()}

    # The trainer's end.

    def invite(
        self, peers: Sequence[str], transport: Any, timeout_s: float
    ) -> tuple[dict[str, Any], WeightManifest]:
        if self._sender is not None:
            self._sender.close()
        self._sender = Sender(ray.util.get_node_ip_address(), peers, transport, self._device, timeout_s)
        self._data = torch.randn(self._specs[0].shape, device=self._device)
        return self._sender.invitation, seal(self._specs, self._tensors(), self._bucket_bytes)

    def connect(self) -> None:
        assert self._sender is not None
        self._sender.connect(lambda: None)

    def send(self, manifest: WeightManifest) -> float:
        assert self._sender is not None
        began = time.perf_counter()
        self._sender.send(manifest, self._tensors(), lambda: None)
        return time.perf_counter() - began

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [(spec.name, self._data) for spec in self._specs]

    # An engine's end. The group member has its own deadlines, and raises at them.

    def join(self, invitation: dict[str, Any], rank: int, name: str) -> None:
        if self._member is not None:
            self._member.close()
            self._member.channel.quiet.wait(self._member.timeout_s)
        self._space = self._space or staging.Space.reserve(self._bucket_bytes, self._device)
        self._member = member = GroupMember(invitation, rank, name, self._device)
        _until(member.gathered)
        member.open()
        _until(member.joined)

    def receive(self, manifest: WeightManifest) -> None:
        assert self._member is not None and self._space is not None
        incoming = BucketReceiver(self._member, manifest, self._space, staged=False, paced=False)
        for _ in manifest.buckets:
            _until(lambda: incoming.take(0.1) is not None)
            incoming.release()


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.001)
