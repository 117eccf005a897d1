"""An OpenAI-compatible endpoint in front of a service, whose sessions record the exact tokens."""

from rollout.common.dependencies import require_vllm

require_vllm("the gateway")

from rollout.gateway.gateway import Gateway  # noqa: E402
from rollout.gateway.session import Session  # noqa: E402
from rollout.gateway.trainer.endpoint import TrainerEndpoint  # noqa: E402

__all__ = ["Gateway", "Session", "TrainerEndpoint"]
