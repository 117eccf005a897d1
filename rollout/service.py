"""Starting and stopping the service."""

from __future__ import annotations

import atexit
import contextlib
import os
import uuid
from pathlib import Path
from typing import Any, Self

import psutil
import ray
from ray.util.placement_group import placement_group, remove_placement_group

from rollout import cluster
from rollout.client.client import RolloutClient
from rollout.client.loop import close_loop
from rollout.cluster import installation, ray_internals
from rollout.common.dependencies import require_vllm
from rollout.config import ServiceConfig
from rollout.controller.actor import Controller
from rollout.controller.handle import ControllerHandle
from rollout.controller.placement import demand
from rollout.errors import ConfigError, ServiceError
from rollout.protocol.messages import NAMESPACE, Launch
from rollout.types import TrainerGpus

_EXIT_S = 15.0


class RolloutService:
    """A running fleet. Leaving the `with` block stops it, and so does its owner's death unless it is detached."""

    def __init__(self, config: ServiceConfig, controller: ControllerHandle, service_id: str) -> None:
        self.config = config
        self._controller, self._id, self._closed = controller, service_id, False
        self._owner = os.getpid()

    @classmethod
    def start(cls, config: ServiceConfig, *, address: str | None = None, detached: bool = False) -> Self:
        """Join the current Ray cluster or start one, and return when every engine serves.

        A `detached` service outlives this process, so it needs a cluster that does.
        """
        return cls._start(config, address, detached)

    @classmethod
    def _start(
        cls, config: ServiceConfig, address: str | None = None, detached: bool = False, **switches: Any
    ) -> Self:
        if not isinstance(config, ServiceConfig):
            raise ConfigError(
                f"expected a ServiceConfig, got {type(config).__name__}; see ServiceConfig.load"
            )
        require_vllm("starting a service")
        cluster.acquire(address, start=not detached, trainer_gpus=config.trainer_gpus)
        try:
            launch = _plan(config, switches)
            service = cls(config, _create_controller(launch, detached), launch.service_id)
        except BaseException:
            cluster.release()
            raise
        try:
            while not service._controller.call(Controller.ready):
                pass
            installation.check(config.name)  # the head node may have other code than this one
        except BaseException:
            service.close()
            raise
        cluster.remember(config.name)
        if not detached:
            atexit.register(service.close)
        return service

    def client(self) -> RolloutClient:
        if self._closed:
            raise ServiceError(f"service {self.config.name!r} has stopped")
        return RolloutClient.connect(self.config.name)

    def close(self) -> None:
        """Stop every engine. Unfinished samples come back as errors, with the tokens that they had."""
        if self._closed or os.getpid() != self._owner:  # a forked child that exits runs this too
            return
        self._closed = True
        atexit.unregister(self.close)
        try:
            close_loop(self._id, f"service {self.config.name!r} was stopped")
            stop(self._controller)
        finally:
            cluster.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stop(controller: ControllerHandle) -> None:
    """Stop a service, and wait until its name is free and its processes on this machine have gone."""
    processes: list[psutil.Process] = []
    with contextlib.suppress(ServiceError):
        try:
            here = ray.util.get_node_ip_address() if ray.is_initialized() else None
            for engine in controller.call(Controller.status).engines:
                if engine.pid and engine.node == here:
                    with contextlib.suppress(psutil.Error):
                        processes += cluster.family(psutil.Process(engine.pid))
        finally:
            controller.stop()
    cluster.await_exit(processes, _EXIT_S)


def _plan(config: ServiceConfig, switches: dict[str, Any]) -> Launch:
    nodes = cluster.resources()
    device = demand.resolve_device(config, nodes)
    private = cluster.private_folder()
    hidden = min(cluster.hidden_count(), config.trainer_gpus)  # from Ray, by a private cluster
    cause = demand.shortfall(config, device, nodes, config.trainer_gpus - hidden)
    if cause and hidden:
        raise ServiceError(f"{cause}, beside the {hidden} of trainer_gpus")
    if cause and (private or not config.recovery.wait_for_nodes_s):
        raise ServiceError(cause)
    changes: dict[str, Any] = {"model": _absolute(config.model), "trainer_gpus": config.trainer_gpus - hidden}
    if config.speculative and config.speculative.model:
        changes["speculative"] = {"model": _absolute(config.speculative.model)}
    if private and config.sync.keep_dir is None:
        changes["sync"] = {"keep_dir": str(private)}
    threads = demand.cpu_threads(config, nodes)
    service_id = uuid.uuid4().hex[:12]
    return Launch(
        config.replace(**changes),
        service_id,
        device,
        threads,
        cluster.is_loopback(),
        trainer_hint=_own_gpus(),
        **switches,
    )


def _own_gpus() -> TrainerGpus | None:
    """This process is usually the trainer. GPUs that Ray or the user gave to it in particular are its own."""
    visible, here = cluster.visible_gpus() or [], cluster.this_node()
    for node in cluster.live_nodes():
        if node["NodeID"] == here:
            # Seeing them all says nothing, unless Ray gave them: to this actor or task, or to this job.
            job_took_all = ray_internals.in_job_driver() and not cluster.available().get(here, {}).get("GPU")
            own = len(visible) < node["Resources"].get("GPU", 0) or job_took_all or ray.get_gpu_ids()
            return TrainerGpus(node["NodeManagerAddress"], here, cluster.gpu_numbers(visible) if own else ())
    return None


def _absolute(model: str) -> str:
    """Engines have their own working folder, except in a Ray job, where each node has a copy of the job's."""
    path = Path(model).expanduser()
    shipped = ray.get_runtime_context().runtime_env.get("working_dir") and not os.path.isabs(path)
    return str(path.absolute()) if path.exists() and not shipped else model


def _create_controller(launch: Launch, detached: bool) -> ControllerHandle:
    name, runtime_env = launch.config.name, cluster.service_runtime_env(launch.device)
    if name not in cluster.services():
        installation.publish(name)  # for clients that come before the controller has published its own
    anchor = None if detached else placement_group([{cluster.HEAD: 0.001}])
    options = {
        "name": name,
        "namespace": NAMESPACE,
        "lifetime": "detached",  # it must outlive a dead owner for long enough to end the engines
        "num_cpus": 0,
        "resources": {cluster.HEAD: 0.001},  # its state and the kept weights are on that node's disk
        "max_restarts": -1,
        "max_task_retries": -1,
        "max_concurrency": 10_000,
        "enable_task_events": False,  # or Ray's GCS would keep a record of every call
        "runtime_env": runtime_env,
    }
    try:
        return ControllerHandle(name, ray.remote(Controller).options(**options).remote(launch, anchor))
    except ValueError as error:
        if anchor:
            remove_placement_group(anchor)
        if "already taken" not in str(error):
            raise
        raise ServiceError(
            f"a service named {name!r} is already running: connect to it, stop it, or choose another name"
        ) from None
