"""The trainer's side of the service: weight syncs, training batches and mismatch checks. It never loads vLLM."""

from rollout.models.float32 import restore_float32
from trainer_bridge.batch import Batch
from trainer_bridge.batches import packed_batch, padded_batch, tree_batch
from trainer_bridge.bridge import TrainerBridge
from trainer_bridge.logprobs import replay_routing, token_logprobs
from trainer_bridge.mismatch import MismatchProbe, check_batch
from trainer_bridge.splitting import micro_batches

__all__ = [
    "Batch",
    "MismatchProbe",
    "TrainerBridge",
    "check_batch",
    "micro_batches",
    "packed_batch",
    "padded_batch",
    "replay_routing",
    "restore_float32",
    "token_logprobs",
    "tree_batch",
]
