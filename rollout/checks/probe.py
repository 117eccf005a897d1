"""One end of the weight wire in a Ray actor, with no engine behind it. `rollout doctor` drives a few."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch

from rollout._env import LOOPBACK_SOCKETS
from rollout.weights import staging
from rollout.weights.channel import device_uuid
from rollout.weights.inflow import Inflow
from rollout.weights.link import Link
from rollout.weights.manifest import TensorSpec
from rollout.weights.plan import Shipment
from rollout.weights.sender import Sender
from rollout.weights.shipment import seal


class Probe:
    def __init__(self, device: str, bucket_bytes: int, buckets: int, loopback: bool) -> None:
        if loopback:
            os.environ.update(LOOPBACK_SOCKETS)
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._bucket_bytes = bucket_bytes
        self._specs = [TensorSpec(f"bucket.{i}", (bucket_bytes // 4,), "float32") for i in range(buckets)]
        self._sender: Sender | None = None
        self._link: Link | None = None
        self._space: staging.Space | None = None

    def describe(self) -> dict[str, Any]:
        """Also proves that the device computes."""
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
    ) -> tuple[dict[str, Any], Shipment]:
        if self._sender is not None:
            self._sender.close()
        self._sender = Sender(ray.util.get_node_ip_address(), peers, transport, self._device, timeout_s)
        self._data = torch.randn(self._specs[0].shape, device=self._device)
        return self._sender.invitation, seal(self._specs, self._tensors(), self._bucket_bytes)

    def connect(self) -> None:
        assert self._sender is not None
        self._sender.connect(lambda: None)

    def send(self, shipment: Shipment) -> float:
        assert self._sender is not None
        began = time.perf_counter()
        self._sender.send(shipment, self._tensors(), lambda: None)
        return time.perf_counter() - began

    def _tensors(self) -> list[tuple[str, torch.Tensor]]:
        return [(spec.name, self._data) for spec in self._specs]

    # An engine's end. The link has its own deadlines, and raises at them.

    def join(self, invitation: dict[str, Any], rank: int, name: str) -> None:
        if self._link is not None:
            self._link.close()
            self._link.channel.quiet.wait(self._link.timeout_s)
        self._space = self._space or staging.Space.reserve(self._bucket_bytes, self._device)
        self._link = link = Link(invitation, rank, name, self._device)
        _until(link.gathered)
        link.open()
        _until(link.joined)

    def receive(self, shipment: Shipment) -> None:
        assert self._link is not None and self._space is not None
        inflow = Inflow(self._link, shipment, self._space, staged=False, paced=False)
        for _ in shipment.buckets:
            _until(lambda: inflow.take(0.1) is not None)
            inflow.release()


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.001)
