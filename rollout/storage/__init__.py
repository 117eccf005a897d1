"""Trajectories in a versioned Parquet file, one row each. Needs no torch."""

from rollout.storage.reader import iter_trajectories, load_trajectories
from rollout.storage.rows import as_json
from rollout.storage.writer import TrajectoryWriter, save_trajectories

__all__ = [
    "TrajectoryWriter",
    "as_json",
    "iter_trajectories",
    "load_trajectories",
    "save_trajectories",
]
