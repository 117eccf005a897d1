"""Checks a cluster before a long run, with the real weight wire and no model."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout.checks.probe import Probe, survey
from rollout.config import ServiceConfig
from rollout.errors import RolloutError, SyncError, one_line
from rollout.fleet import cluster, placement
from rollout.weights.transport import choose_transport

_BUCKETS = 8
_START_S = 180.0
_MOST_CPU_RECEIVERS = 4


class Check(NamedTuple):
    name: str
    result: Literal["pass", "fail", "not checked"]
    detail: str


def examine(config: ServiceConfig | None, address: str | None, timeout_s: float) -> Iterator[Check]:
    """The checks, as they finish. One that fails ends those that depend on it."""
    cluster.acquire(address)
    exam = _Exam(config, timeout_s)
    try:
        steps = [exam.layout, exam.versions, exam.devices, exam.transport, exam.bandwidth, exam.recovery]
        broken = None
        for step in steps:
            name = step.__name__
            if broken or (step == exam.layout and config is None):
                yield Check(
                    name, "not checked", f"it needs {broken} to pass" if broken else "no config was given"
                )
                continue
            try:
                yield Check(name, "pass", step())
            except (RolloutError, ray.exceptions.RayError) as error:
                yield Check(name, "fail", one_line(error))
                broken = name if steps.index(step) >= 2 else None
        if exam.kind == "gloo":
            yield Check(
                "NCCL", "not checked", "weights travel over gloo here; NCCL needs a GPU for each rank"
            )
    finally:
        for probe in exam.probes:
            ray.kill(probe)
        cluster.release()


class _Exam:
    def __init__(self, config: ServiceConfig | None, timeout_s: float) -> None:
        self.probes: list[Any] = []
        """The first is the trainer."""
        self.kind: str | None = None
        self._config, self._timeout_s = config or ServiceConfig(model="none"), timeout_s
        self._nodes = cluster.live_nodes()
        self._resources = [node["Resources"] for node in self._nodes]
        self._device = placement.resolve_device(self._config, self._resources)
        self._gpus = int(ray.available_resources().get("GPU", 0)) if self._device == "cuda" else 0

    def layout(self) -> str:
        config = self._config
        if cause := placement.shortfall(config, self._device, self._resources, config.trainer_gpus):
            raise RolloutError(cause)
        each = placement.describe(placement.bundle(config, self._device))
        return f"{config.engines} engine(s) of {each} fit on {len(self._nodes)} node(s)"

    def versions(self) -> str:
        task = ray.remote(num_cpus=0)(survey)
        where = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in self._nodes]
        found = ray.get([task.options(scheduling_strategy=node).remote() for node in where], timeout=_START_S)
        ours = survey()["versions"]
        for node, theirs in zip(self._nodes, found, strict=True):
            for package, version in theirs["versions"].items():
                if version != ours[package] or version == "missing":
                    at = node["NodeManagerAddress"]
                    raise RolloutError(f"{package} is {version} on node {at}, and {ours[package]} here")
        shared = f"{min(node['shm_free'] for node in found) / 2**30:.1f} GiB"
        listed = ", ".join(f"{package} {version}" for package, version in ours.items())
        return f"{listed} on every node; at least {shared} of shared memory free"

    def devices(self) -> str:
        if self._device == "cuda" and not self._gpus:
            raise RolloutError("1 free GPU needed, 0 available")
        receivers = max(self._gpus - 1, 1) if self._gpus else min(len(self._nodes), _MOST_CPU_RECEIVERS)
        self.probes = [self._start() for _ in range(1 + receivers)]
        self._found = ray.get([probe.describe.remote() for probe in self.probes], timeout=_START_S)
        names = Counter(f"{probe['name']} on {probe['node']}" for probe in self._found)
        return "; ".join(f"{count} rank(s): {name}" for name, count in names.items())

    def transport(self) -> str:
        trainer, *engines = (probe["uuid"] for probe in self._found)
        self.kind = choose_transport(self._config.sync.transport, trainer, engines)
        began = time.perf_counter()
        self._connect()
        return f"{self.kind}: {len(self.probes)} ranks joined in {time.perf_counter() - began:.1f} s"

    def bandwidth(self) -> str:
        seconds = min(self._push() for _ in range(3))
        size = self._shipment.nbytes
        return f"{size / seconds / 1e9:.2f} GB/s to every rank, checksums included ({size / 1e6:.0f} MB, best of 3)"

    def recovery(self) -> str:
        victim, began = self._names()[-1], time.perf_counter()
        ray.kill(self.probes.pop())
        deadline = time.monotonic() + self._timeout_s
        while True:  # a kill takes a moment to land
            try:
                self._push()
            except ray.exceptions.RayTaskError as error:
                if not isinstance(error.cause, SyncError) or error.cause.peer != victim:
                    raise RolloutError(f"{victim} was killed, but the error was: {one_line(error)}") from None
                break
            if time.monotonic() > deadline:
                raise RolloutError(f"pushes still succeed after {victim} was killed")
        noticed = time.perf_counter() - began
        self.probes.append(self._start())
        ray.get(self.probes[-1].describe.remote(), timeout=_START_S)
        self._connect()
        self._push()
        return f"a killed rank was named in {noticed:.1f} s; the others joined a new group and took a push"

    def _start(self) -> Any:
        gpus = 0.5 if self._gpus == 1 else min(self._gpus, 1)
        actor = ray.remote(Probe).options(num_cpus=0, num_gpus=gpus, scheduling_strategy="SPREAD")
        bucket_bytes = max(self._config.sync.bucket_bytes // 4096, 1) * 4096
        return actor.remote(self._device, bucket_bytes, _BUCKETS, cluster.is_loopback())

    def _names(self) -> list[str]:
        return [f"rank {rank} on {probe['node']}" for rank, probe in enumerate(self._found)][1:]

    def _connect(self) -> None:
        trainer, *engines = self.probes
        names = self._names()
        invitation, self._shipment = self._get(trainer.invite.remote(names, self.kind, self._timeout_s))
        joins = [probe.join.remote(invitation, i + 1, names[i]) for i, probe in enumerate(engines)]
        self._get(trainer.connect.remote())
        self._get(joins)

    def _push(self) -> float:
        trainer, *engines = self.probes
        receipts = [probe.receive.remote(self._shipment) for probe in engines]
        seconds = self._get(trainer.send.remote(self._shipment))
        self._get(receipts)
        return seconds

    def _get(self, refs: Any) -> Any:
        return ray.get(refs, timeout=3 * self._timeout_s + 30)
