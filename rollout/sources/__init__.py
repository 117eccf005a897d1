"""A trainer's weights, whatever wraps them, as the full tensors of a checkpoint."""

from rollout.sources.source import Transform, WeightSource

__all__ = ["Transform", "WeightSource"]
