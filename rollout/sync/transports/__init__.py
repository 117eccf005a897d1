"""Which transport a push can use. The controller decides this, so it needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rollout.errors import SENDER, SyncError

Transport = Literal["nccl", "gloo"]

CONNECT_S = 30
"""The longest that an engine waits for an NCCL communicator to be made."""


def choose_transport(
    requested: str, trainer_uuids: Sequence[str | None], engine_uuids: Sequence[str | None]
) -> Transport:
    """NCCL needs every rank on a GPU of its own. Two ranks on one GPU can hang it."""
    if None in trainer_uuids:
        obstacle = "the trainer's weights are not on a GPU"
    elif None in engine_uuids:
        obstacle = "an engine is not on a GPU"
    elif shared := [uuid for uuid in trainer_uuids if uuid in engine_uuids]:
        obstacle = f"the trainer shares GPU {shared[0]} with an engine"
    elif len(set(trainer_uuids)) < len(trainer_uuids):
        obstacle = "two ranks of the trainer share a GPU"
    elif len(set(engine_uuids)) < len(engine_uuids):
        obstacle = "two engines share a GPU"
    else:
        return "gloo" if requested == "gloo" else "nccl"
    if requested == "nccl":
        raise SyncError(f"transport 'nccl' is impossible: {obstacle}; use 'auto' or 'gloo'", "join", SENDER)
    return "gloo"
