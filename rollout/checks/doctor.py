"""Checks a cluster before a long run, with the real weight transport and no model."""

from __future__ import annotations

import functools
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollout import cluster
from rollout.checks import nodes
from rollout.checks.probe import Probe
from rollout.config import ServiceConfig
from rollout.controller.placement import demand
from rollout.errors import RolloutError, SyncError, one_line
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from rollout.models.headers import count_parameters
from rollout.weights.transports import choose_transport

_BUCKETS, _MOST_CPU_BUCKET_BYTES = 8, 64 << 20
_START_S = 180.0
_MOST_CPU_RECEIVERS = 4


class Check(NamedTuple):
    """One line of `rollout doctor`'s output."""

    name: str
    result: Literal["pass", "warning", "fail", "not checked"]
    detail: str


def examine(config: ServiceConfig | None, address: str | None, timeout_s: float) -> Iterator[Check]:
    """Yield each check as it finishes. If one fails, those that depend on it are not run."""
    cluster.acquire(address)
    exam = _Exam(config, timeout_s)
    try:
        for name, step in exam.of_nodes().items():
            yield _check(name, step)
        broken = None
        for step in (exam.devices, exam.transport, exam.bandwidth, exam.recovery):
            if broken:
                yield Check(step.__name__, "not checked", f"it needs {broken} to pass")
            else:
                yield (check := _check(step.__name__, step))
                broken = check.name if check.result == "fail" else None
        if exam.kind not in (None, "nccl"):
            yield Check(
                "NCCL", "not checked", f"weights travel over {exam.kind} here; NCCL needs a GPU for each rank"
            )
    finally:
        for probe in exam.probes:
            ray.kill(probe)
        cluster.release()


def _check(name: str, step: Callable[[], str]) -> Check:
    try:
        return Check(name, "pass", step())
    except nodes.Caution as caution:
        return Check(name, "warning", str(caution))
    except nodes.Unchecked as reason:
        return Check(name, "not checked", str(reason))
    except (RolloutError, ray.exceptions.RayError) as error:
        return Check(name, "fail", one_line(error))


class _Exam:
    """The checks of one run of `rollout doctor`, and the probe actors that they share."""

    def __init__(self, config: ServiceConfig | None, timeout_s: float) -> None:
        self.probes: list[Any] = []
        """The first probe acts as the trainer."""
        self.kind: str | None = None
        self._config, self._timeout_s = config or ServiceConfig(model="none"), timeout_s
        self._has_config = config is not None
        self._nodes = cluster.live_nodes()
        self._resources = [node["Resources"] for node in self._nodes]
        self._device = demand.resolve_device(self._config, self._resources)
        self._gpus = int(ray.available_resources().get("GPU", 0)) if self._device == "cuda" else 0

    def of_nodes(self) -> dict[str, Callable[[], str]]:
        """The checks that need no process group. None depends on another."""
        return {
            "layout": self.layout,
            "versions": lambda: nodes.versions(self._surveys, self._here),
            "driver": lambda: nodes.driver(self._gpu_surveys),
            "kernels": lambda: nodes.kernels(self._gpu_surveys),
            "kept copy": self.kept_copy,
            "NCCL_*": self.nccl_settings,
            "priority": lambda: nodes.priority(self._gpu_surveys or self._surveys, self._here),
        }

    def layout(self) -> str:
        config = self._given()
        spare = max(config.trainer_gpus - cluster.hidden_count(), 0)
        if cause := demand.shortfall(config, self._device, self._resources, spare):
            raise RolloutError(cause)
        each = demand.bundle(config, self._device, self._resources)
        spread = f" on each of {config.nodes_per_engine} nodes" if config.nodes_per_engine > 1 else ""
        fit = (
            f"{config.engines} engine(s) of {demand.describe(each)}{spread} fit on {len(self._nodes)} node(s)"
        )
        if self._device == "cuda" and each["CPU"] < (busy := demand.engine_cpus(config)):
            raise nodes.Caution(
                f"{fit}, but each keeps {busy} CPUs busy, and a node has too few for its GPUs"
            )
        return fit

    def kept_copy(self) -> str:
        config = self._given()
        if not config.sync.keep:
            raise nodes.Unchecked("sync.keep is off")
        try:
            parameters = count_parameters(config)
            in_fp8 = config.quantization == "fp8" or Fp8.of_config(checkpoint.read_config(config))
        except RolloutError as error:
            raise nodes.Unchecked(f"the model's size is unknown: {error}") from None
        wide = config.dtype == "float32" or (config.dtype == "auto" and self._device == "cpu")
        head = next(cluster.node_name(node) for node in self._nodes if cluster.HEAD in node["Resources"])
        return nodes.kept_copy(self._surveys[head], parameters * (1 if in_fp8 else 4 if wide else 2))

    def nccl_settings(self) -> str:
        if self._config.sync.transport not in ("auto", "nccl"):
            raise nodes.Unchecked(f"sync.transport is {self._config.sync.transport}")
        ends = self._gpu_surveys or self._surveys
        # A process on a node without GPUs, such as KubeRay's head, takes no part in a sync.
        trains_here = any(
            cluster.node_name(node) in ends for node in self._nodes if node["NodeID"] == cluster.this_node()
        )
        return nodes.nccl_settings(ends | ({"this process": self._here} if trains_here else {}))

    def _given(self) -> ServiceConfig:
        if not self._has_config:
            raise nodes.Unchecked("no config was given")
        return self._config

    @functools.cached_property
    def _runtime_env(self) -> dict[str, Any]:
        return cluster.service_runtime_env(self._device)

    @functools.cached_property
    def _here(self) -> nodes.Survey:
        return nodes.survey(self._config.sync.keep_dir)

    @functools.cached_property
    def _surveys(self) -> dict[str, nodes.Survey]:
        """Survey each node from a Ray worker, which sees what an engine would see."""
        task, replies = ray.remote(num_cpus=0, runtime_env=self._runtime_env)(nodes.survey), []
        for node in self._nodes:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            replies.append(task.options(scheduling_strategy=there).remote(self._config.sync.keep_dir))
        return dict(zip(map(cluster.node_name, self._nodes), ray.get(replies, timeout=_START_S), strict=True))

    @property
    def _gpu_surveys(self) -> dict[str, nodes.Survey]:
        places = [cluster.node_name(node) for node in self._nodes if node["Resources"].get("GPU")]
        return {place: self._surveys[place] for place in places} if self._device == "cuda" else {}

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
        together = len({probe["machine"] for probe in self._found}) == 1
        shared = [trainer] if self._config.colocate else []  # so NCCL is not what a sync will use
        self.kind = choose_transport(self._config.sync.transport, [trainer], [*engines, *shared], together)
        began = time.perf_counter()
        self._connect(range(1, len(self.probes)))
        return f"{self.kind}: {len(self.probes)} ranks joined in {time.perf_counter() - began:.1f} s"

    def bandwidth(self) -> str:
        seconds, size = min(self._push() for _ in range(3))
        return (
            f"{size / seconds / 1e9:.2f} GB/s to every rank, staged in {self._staging} memory, "
            f"checksums included ({size / 1e6:.0f} MB, best of 3)"
        )

    def recovery(self) -> str:
        last = len(self.probes) - 1
        victim, began = self._name(last), time.perf_counter()
        ray.kill(self.probes.pop())
        deadline = time.monotonic() + self._timeout_s
        while True:  # a kill takes a moment to have an effect
            try:
                self._push()
            except SyncError as error:
                if error.peer != victim:
                    raise RolloutError(f"{victim} was killed, but the error was: {one_line(error)}") from None
                break
            if time.monotonic() > deadline:
                raise RolloutError(f"pushes still succeed after {victim} was killed")
        noticed = time.perf_counter() - began
        self.probes.append(self._start())
        ray.get(self.probes[-1].describe.remote(), timeout=_START_S)
        self._connect([last])
        self._push()
        return (
            f"a killed rank was named in {noticed:.1f} s; the others went on, and its successor took a push"
        )

    def _start(self) -> Any:
        gpus = 0.5 if self._gpus == 1 else min(self._gpus, 1)
        actor = ray.remote(Probe).options(
            num_cpus=0, num_gpus=gpus, scheduling_strategy="SPREAD", runtime_env=self._runtime_env
        )
        sync = self._config.sync
        bucket_bytes = sync.bucket_bytes if gpus else min(sync.bucket_bytes, _MOST_CPU_BUCKET_BYTES)
        return actor.remote(self._device, bucket_bytes, _BUCKETS, sync.staging, cluster.is_loopback())

    def _name(self, rank: int) -> str:
        return f"rank {rank} on {self._found[rank]['node']}"

    def _connect(self, ranks: Sequence[int]) -> None:
        trainer, names = self.probes[0], list(map(self._name, ranks))
        invitations = self._get(trainer.invite.remote(names, self.kind, uuid.uuid4().hex, self._timeout_s))
        joins = [
            self.probes[rank].join.remote(*each)
            for rank, *each in zip(ranks, invitations, names, strict=True)
        ]
        self._get(trainer.connect.remote(names))
        self._staging = self._get(joins)[0]

    def _push(self) -> tuple[float, int]:
        """The seconds that it took, and the bytes for each rank. It raises once the healthy ranks have them."""
        trainer, *engines = self.probes
        key = uuid.uuid4().hex
        receipts = [probe.receive.remote(key) for probe in engines]
        seconds, size, failures = self._get(trainer.send.remote(key))
        self._get(receipts)
        for failure in failures.values():
            raise failure
        return seconds, size

    def _get(self, refs: Any) -> Any:
        return ray.get(refs, timeout=3 * self._timeout_s + 30)
