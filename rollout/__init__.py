"""The rollout service. Names load on first use, so `import rollout` costs nothing and needs nothing."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient as RolloutClient
    from rollout.client.job import Job as Job
    from rollout.config import ServiceConfig as ServiceConfig
    from rollout.errors import ConfigError as ConfigError
    from rollout.errors import InputError as InputError
    from rollout.errors import RolloutError as RolloutError
    from rollout.errors import ServiceError as ServiceError
    from rollout.errors import SyncError as SyncError
    from rollout.errors import WaitTimeout as WaitTimeout
    from rollout.errors import WeightsError as WeightsError
    from rollout.sampling import Sampling as Sampling
    from rollout.service import RolloutService as RolloutService
    from rollout.storage import TrajectoryWriter as TrajectoryWriter
    from rollout.storage import iter_trajectories as iter_trajectories
    from rollout.storage import load_trajectories as load_trajectories
    from rollout.storage import save_trajectories as save_trajectories
    from rollout.types import ServiceStatus as ServiceStatus
    from rollout.types import SyncReport as SyncReport
    from rollout.types import Trajectory as Trajectory

_NAMES = {
    "client.client": "RolloutClient",
    "client.job": "Job",
    "config": "ServiceConfig",
    "errors": "ConfigError InputError RolloutError ServiceError SyncError WaitTimeout WeightsError",
    "sampling": "Sampling",
    "service": "RolloutService",
    "storage": "TrajectoryWriter iter_trajectories load_trajectories save_trajectories",
    "types": "ServiceStatus SyncReport Trajectory",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rollout.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
