"""Which transport a push can use. The controller decides this, so it needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from rollout.errors import SENDER, SyncError

Transport = Literal["nccl", "gloo"]


def choose_transport(
    requested: str, trainer_uuid: str | None, engine_uuids: Sequence[str | None]
) -> Transport:
    """NCCL needs every rank on a GPU of its own. Two ranks on one GPU can hang it."""
    uuids = [trainer_uuid, *engine_uuids]
    if trainer_uuid is None:
        obstacle = "the trainer's weights are not on a GPU"
    elif None in engine_uuids:
        obstacle = "an engine is not on a GPU"
    elif trainer_uuid in engine_uuids:
        obstacle = f"the trainer shares GPU {trainer_uuid} with an engine"
    elif len(set(uuids)) < len(uuids):
        obstacle = "two engines share a GPU"
    else:
        return "gloo" if requested == "gloo" else "nccl"
    if requested == "nccl":
        raise SyncError(f"transport 'nccl' is impossible: {obstacle}; use 'auto' or 'gloo'", "join", SENDER)
    return "gloo"
