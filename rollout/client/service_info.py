"""What a client knows of its service, for the parts of this project that are built on a client."""

from __future__ import annotations

from dataclasses import dataclass

from rollout.controller.handle import ControllerHandle
from rollout.prompts.codec import Codec
from rollout.protocol.messages import Launch, ModelInfo


@dataclass(frozen=True)
class ServiceInfo:
    """The facts about a running service that never change. `rollout.client.client.service_info` returns it."""

    controller: ControllerHandle
    launch: Launch
    model: ModelInfo
    codec: Codec
