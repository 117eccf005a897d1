"""The plug-in that makes the service verl's rollout side, under the name `rollout_service`.

verl loads this through its entry point group `verl.plugins`, in each of its processes. It only registers names.
Nothing of verl's changes until a config chooses them.
"""

from pkgutil import resolve_name

from verl.checkpoint_engine.base import CheckpointEngineRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from trainer_bridge.verl.options import NAME
from trainer_bridge.verl.weights import ServiceCheckpointEngine, ServiceRollout

RolloutReplicaRegistry.register(NAME, lambda: resolve_name("trainer_bridge.verl.trainer:take_over")())
CheckpointEngineRegistry.register(NAME)(ServiceCheckpointEngine)
_ROLLOUT_REGISTRY[NAME, "async"] = f"{ServiceRollout.__module__}.{ServiceRollout.__name__}"
