"""An OpenAI-compatible endpoint in front of a service, whose sessions record the exact tokens."""

from rollout.gateway.gateway import Gateway
from rollout.gateway.session import Session

__all__ = ["Gateway", "Session"]
