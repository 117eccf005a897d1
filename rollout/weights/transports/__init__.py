"""Which transport a push can use. The controller decides this, so it needs no torch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rollout.errors import SENDER, SyncError
from rollout.protocol.manifest import Transport


def choose_transport(
    requested: str,
    trainer_uuids: Sequence[str | None],
    engine_uuids: Sequence[str | None],
    together: bool = False,
) -> Transport:
    """`together` says that all ranks can share memory."""
    on_host = None
    if None in trainer_uuids:
        on_host = "the trainer's weights are not on a GPU"
    elif None in engine_uuids:
        on_host = "an engine is not on a GPU"
    apart = (
        None if together else "the trainer and the engines are not all one user's processes on one Ray node"
    )
    obstacles: dict[Any, str | None] = {
        "nccl": on_host or _shared_gpu(trainer_uuids, engine_uuids),
        "ipc": on_host or apart,
        "shm": apart,
        "gloo": None,
    }
    if obstacle := obstacles.get(requested):
        raise SyncError(
            f"transport {requested!r} is impossible: {obstacle}; use 'auto' or 'gloo'", "join", SENDER
        )
    return next(name for name, obstacle in obstacles.items() if not obstacle and requested in ("auto", name))


def _shared_gpu(trainer_uuids: Sequence[str | None], engine_uuids: Sequence[str | None]) -> str | None:
    """NCCL needs every rank on a GPU of its own. Two ranks on one GPU can hang it."""
    if shared := [uuid for uuid in trainer_uuids if uuid in engine_uuids]:
        return f"the trainer shares GPU {shared[0]} with an engine"
    if len(set(trainer_uuids)) < len(trainer_uuids):
        return "two ranks of the trainer share a GPU"
    return "two engines share a GPU" if len(set(engine_uuids)) < len(engine_uuids) else None
