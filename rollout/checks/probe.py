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
from rollout.weights.receiver import Intake
from rollout.weights.sender import Shipper, Solo, Supply, whole_holdings
from rollout.weights.sharding import Shares, whole
from rollout.weights.transports.group import device_uuid
from rollout.weights.transports.rendezvous import Hub
from rollout.weights.transports.sender import Sender

_COLUMNS = 1024


class Probe:
    """It acts as the trainer or as a one-rank engine, with random data, and takes the path of a staged sync."""

    def __init__(self, device: str, bucket_bytes: int, buckets: int, where: str, loopback: bool) -> None:
        """`where` is the config's `sync.staging`."""
        if loopback:
            os.environ.update(LOOPBACK_SOCKETS)
        self._device = torch.device("cuda", 0) if device == "cuda" else torch.device("cpu")
        self._bucket_bytes, self._where = bucket_bytes, where
        shape = max(bucket_bytes // 2 // _COLUMNS, 1), _COLUMNS
        specs = [TensorSpec(f"bucket.{i}", shape, "bfloat16") for i in range(buckets)]
        self._shares = Shares.divide(specs, [{spec.name: [whole(shape)] for spec in specs}])
        self._sender: Sender | None = None
        self._intake: Intake | None = None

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
        return torch.randn(self._shares.specs[0].shape, dtype=torch.bfloat16, device=self._device)

    # The trainer's end.

    def invite(
        self, peers: Sequence[str], transport: Transport, key: str, timeout_s: float
    ) -> list[dict[str, Any]]:
        if self._sender is None:
            self._hub, specs, data = (
                Hub(ray.util.get_node_ip_address()),
                self._shares.specs,
                self._random(),
            )
            self._sender = Sender(self._hub.address, 0, 1, self._device, timeout_s)
            self._supply = Supply(
                Solo(),
                specs,
                [whole_holdings(self._shares, specs)],
                [device_uuid(self._device)],
                self._device,
                lambda: contextlib.nullcontext(itertools.repeat(data, len(specs))),
                views=True,
            )
            self._shipper = Shipper(
                self._shares, self._supply, self._sender, self._bucket_bytes, shadowed=True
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
        with self._supply.open_pass() as blocks:
            self._shipper.begin(self._supply, blocks)
            failures = self._shipper.send(key, list(self._sender.links), False, dict).failures
        return time.perf_counter() - began, self._shipper.nbytes, failures

    # An engine's end. The group member has its own deadlines, and raises at them.

    def join(self, invitation: dict[str, Any], name: str) -> buffers.Staging:
        """Returns where it stages. A large model's share goes to the host, so `auto` tries that harder path."""
        shares, device = self._shares, self._device
        where: buffers.Staging = "device" if self._where == "device" else "host"
        placement = Placement(shares, 0, device, {spec.name: [self._random()] for spec in shares.specs})
        space = buffers.Space.reserve(where, buffers.image_bytes(shares, 0), self._bucket_bytes, device)
        self._intake = intake = Intake(placement, space, name)
        intake.join(invitation, 0, paced=invitation["transport"] == "nccl")
        if not intake.joined_member().opens_itself:
            _until(intake.joined_member().gathered)
            intake.open_now()
        _until(intake.joined_member().joined)
        return where

    def receive(self, key: str) -> None:
        """Stage a push, load it, and read it back."""
        intake, room = self._intake, 0
        assert intake is not None
        while (sums := intake.arrived(key)) is None:
            room = intake.pace(key, room) or 0
            time.sleep(0.005)
        intake.load(key)
        if (intake.placement.measure(intake.placement.pushed) != sums).any():
            raise RuntimeError("the loaded weights differ from those that arrived")


def _until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.001)
