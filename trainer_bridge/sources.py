"""The public names of `rollout.sources`, which reads a trainer's weights for the bridge and the checker alike."""

from rollout.sources import Transform, WeightSource

__all__ = ["Transform", "WeightSource"]
