"""A trainer's weights, whatever wraps them, as the full tensors of a checkpoint."""

from trainer_bridge.sources.source import Transform, WeightSource

__all__ = ["Transform", "WeightSource"]
