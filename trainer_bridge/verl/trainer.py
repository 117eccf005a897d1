"""The part in verl's trainer: it launches no server, aborts no request for a sync, and stops on a fault."""

from __future__ import annotations

import functools
from typing import Any

import ray
from ray.util.queue import Queue
from verl.workers.rollout.replica import RolloutReplica

from rollout import RolloutClient
from rollout.client.client import service_info
from rollout.errors import ConfigError, ServiceError
from scheduler_ext.patches import Patch
from trainer_bridge.verl.client import ServiceClient
from trainer_bridge.verl.options import NAME, VerlOptions, check_config

_MANAGER = "verl.workers.rollout.llm_server:LLMServerManager"
_LAUNCH = Patch(
    f"{_MANAGER}._initialize_llm_servers", "start_rank", "to check the whole config, and launch nothing"
)
_CLIENT = Patch(f"{_MANAGER}.get_client", "client_cls, kwargs", "to see which turns are of one run")
_UPDATE = Patch(
    "verl.checkpoint_engine.base:CheckpointEngineManager.update_weights",
    "global_steps",
    "to keep requests through a sync, with no worker of verl's beside each engine",
)
_POLL = Patch(
    "verl.trainer.ppo.v1.replay_buffer:ReplayBuffer._sync_metadata_from_transfer_queue",
    "",
    "to stop on a fault, where verl would fail one prompt after another",
)


class ServiceReplica(RolloutReplica):
    """The whole fleet. It has no servers of verl's, so the inherited calls that abort and resume them do nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_reward_model or self.is_teacher_model:
            raise ConfigError(
                f"{NAME} serves the policy alone: give a reward or teacher model verl's own rollout"
            )
        self.service = VerlOptions.of(self.config).name
        self.client = RolloutClient.connect(self.service)
        self._server_address = f"{NAME}-{self.replica_rank}"
        self._is_colocated = service_info(self.client).launch.config.colocate

    async def launch_servers(self) -> None:
        """The service is running already."""

    async def sleep(self) -> None:
        """Engines that have GPUs of their own go on generating."""
        if self._is_colocated:
            self.client.sleep()

    def update_weights(self, workers: Any, mode: str, step: int | None) -> None:
        if mode == NAME:
            count = workers.world_size
            ray.get(workers.execute_checkpoint_engine(["init_process_group"] * count, [self.service] * count))
        ray.get(workers.update_weights(global_steps=step, mode=mode))
        if self._is_colocated:
            self.client.wake()


@functools.cache
def take_over() -> type[ServiceReplica]:
    """verl calls this once a config names the plug-in. Its other rollouts, such as a reward model's, stay its own."""
    launch, get_client, update, poll = (patch.stock() for patch in (_LAUNCH, _CLIENT, _UPDATE, _POLL))
    faults = Queue(actor_options={"num_cpus": 0})

    def ours(replicas: list[RolloutReplica]) -> ServiceReplica | None:
        return next((replica for replica in replicas if isinstance(replica, ServiceReplica)), None)

    async def launch_nothing(manager: Any, start_rank: int | None = None) -> None:
        if manager.rollout_replica_class is not ServiceReplica:
            return await launch(manager, start_rank)
        replica = ServiceReplica(manager.start_rank, manager.rollout_config, manager.model_config, 1)
        check_config(manager.config, service_info(replica.client))
        manager.rollout_replicas, manager.server_addresses = [replica], [replica.server_address]
        manager.server_handles = [None]

    def get_service_client(manager: Any, *args: Any, **kwargs: Any) -> Any:
        if replica := ours(manager.rollout_replicas):
            return ServiceClient(manager.config, replica.client, faults)
        return get_client(manager, *args, **kwargs)

    def update_weights(manager: Any, global_steps: int | None = None) -> Any:
        if replica := ours(manager.replicas):
            return replica.update_weights(manager.actor_wg, manager.backend, global_steps)
        return update(manager, global_steps)

    def poll_and_check(buffer: Any) -> None:
        """A fault is put before its group is marked as failed, so this order lets no such group into a batch."""
        poll(buffer)
        if not faults.empty():
            raise ServiceError(faults.get())

    _LAUNCH.apply(launch_nothing)
    _CLIENT.apply(get_service_client)
    _UPDATE.apply(update_weights)
    _POLL.apply(poll_and_check)
    return ServiceReplica
