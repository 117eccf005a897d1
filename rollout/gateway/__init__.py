"""An OpenAI-compatible endpoint in front of a service, whose sessions record the exact tokens."""

from rollout.gateway.gateway import Gateway
from rollout.gateway.session import Session
from rollout.gateway.trainer.endpoint import TrainerEndpoint

__all__ = ["Gateway", "Session", "TrainerEndpoint"]
