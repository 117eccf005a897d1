"""A Ray actor that sends or receives weights with no engine behind it, for `rollout doctor`."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch

from rollout import cluster
from rollout.common.env import LOOPBACK_SOCKETS
from rollout.errors import SyncError
from rollout.models.layout import TensorSpec
from rollout.protocol.manifest import Transport
from rollout.weights import buffers
from rollout.weights.placement import Placement
from rollout.weights.receiver import WeightReceiver
from rollout.weights.sender import SingleRank, TrainerWeights, WeightSender, whole_slices
from rollout.weights.sharding import EngineSharding, whole
from rollout.weights.transports.group import device_uuid
from rollout.weights.transports.rendezvous import RendezvousServer
from rollout.weights.transports.sender import SenderGroups

_COLUMNS = 1024


class Probe:
    """A Ray actor that tests the transport for `rollout doctor`.

    It acts as the trainer or as a one-rank engine, with random data, and takes the path of a staged sync.
    """

    def __init__(self, device: str, bucket_bytes: int, buckets: int, where: str, loopback: bool) -> None:
        """`where` is the config's `sync.staging`."""
        if loopback:
            os.environ.update(LOOPBACK_SOCKETS)
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._bucket_bytes, self._where = bucket_bytes, where
        shape = max(bucket_bytes // 2 // _COLUMNS, 1), _COLUMNS
        specs = [TensorSpec(f"bucket.{i}", shape, "bfloat16") for i in range(buckets)]
        self._sharding = EngineSharding.divide(specs, [{spec.name: [whole(shape)] for spec in specs}])
        self._sender: SenderGroups | None = None
        self._receiver: WeightReceiver | None = None

    def describe(self) -> dict[str, Any]:
        """Check that the device computes, and return its name, UUID and node."""
        if torch.ones(8, device=self._device).sum().item() != 8:
            raise RuntimeError("the device adds wrongly")
        name = "CPU"
        if self._device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self._device)
            name = f"{torch.cuda.get_device_name(self._device)} ({free >> 30} of {total >> 30} GiB free)"
        place = {"node": ray.util.get_node_ip_address(), "machine": cluster.memory_domain()}
        return {"name": name, "uuid": device_uuid(self._device)} | place

    def _random(self) -> torch.Tensor:
        return torch.randn(self._sharding.specs[0].shape, dtype=torch.bfloat16, device=self._device)

    # The trainer's end.

    def invite(
        self, peers: Sequence[str], transport: Transport, key: str, timeout_s: float
    ) -> list[dict[str, Any]]:
        if self._sender is None:
            self._rendezvous, specs, data = (
                RendezvousServer(ray.util.get_node_ip_address()),
                self._sharding.specs,
                self._random(),
            )
            self._sender = SenderGroups(self._rendezvous.address, 0, 1, self._device, timeout_s)
            self._weights = TrainerWeights(
                SingleRank(),
                specs,
                [whole_slices(self._sharding, specs)],
                [device_uuid(self._device)],
                self._device,
                lambda: contextlib.nullcontext(itertools.repeat(data, len(specs))),
                views=True,
            )
            self._weight_sender = WeightSender(
                self._sharding, self._weights, self._sender, self._bucket_bytes, keeps_last_sent=True
            )
        return [self._sender.invite(peer, [peer], transport, key) for peer in peers]

    def connect(self, peers: Sequence[str]) -> None:
        assert self._sender is not None
        self._sender.connect(peers, dict)
        for failure in self._sender.failures.values():
            raise failure

    def send(self, key: str) -> tuple[float, int, dict[str, SyncError]]:
        """Returns the seconds, the bytes for each peer, and the peers that failed."""
        assert self._sender is not None
        began = time.perf_counter()
        with self._weights.open_pass() as blocks:
            self._weight_sender.begin(self._weights, blocks)
            failures = self._weight_sender.send(key, list(self._sender.endpoints), False, dict).failures
        return time.perf_counter() - began, self._weight_sender.nbytes, failures

    # An engine's end. The group member has its own deadlines, and raises at them.

    def join(self, invitation: dict[str, Any], name: str) -> buffers.Staging:
        """Returns where it stages. A large model's share goes to the host, so `auto` tries that harder path."""
        sharding, device = self._sharding, self._device
        where: buffers.Staging = "device" if self._where == "device" else "host"
        placement = Placement(sharding, 0, device, {spec.name: [self._random()] for spec in sharding.specs})
        space = buffers.Space.reserve(where, buffers.staging_bytes(sharding, 0), self._bucket_bytes, device)
        self._receiver = receiver = WeightReceiver(placement, space, name)
        receiver.join(invitation, 0, paced=invitation["transport"] == "nccl")
        if not receiver.joined_endpoint().opens_itself:
            _until(receiver.joined_endpoint().gathered)
            receiver.open_now()
        _until(receiver.joined_endpoint().joined)
        return where

    def receive(self, key: str) -> None:
        """Stage a push, load it, and read it back."""
        receiver, room = self._receiver, 0
        assert receiver is not None
        while (sums := receiver.arrived(key)) is None:
            room = receiver.pace(key, room) or 0
            time.sleep(0.005)
        receiver.load(key)
        if (receiver.placement.measure(receiver.placement.pushed) != sums).any():
            raise RuntimeError("the loaded weights differ from those that arrived")


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.001)
