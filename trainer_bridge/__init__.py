"""The trainer's side of the service: weight syncs, training batches and mismatch checks. It never loads vLLM."""

from rollout.models.float32 import restore_float32
from trainer_bridge.batches import Batch, packed_batch, padded_batch, replay_routing, token_logprobs
from trainer_bridge.bridge import TrainerBridge
from trainer_bridge.mismatch import check_batch

__all__ = [
    "Batch",
    "TrainerBridge",
    "check_batch",
    "packed_batch",
    "padded_batch",
    "replay_routing",
    "restore_float32",
    "token_logprobs",
]
