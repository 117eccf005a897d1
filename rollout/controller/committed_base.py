"""Tells an adapter's bridge which base the engines serve."""

from __future__ import annotations

import contextlib

from rollout.controller.coordinator import SyncCoordinator
from rollout.engine.updater import EngineUpdater
from rollout.errors import RolloutError
from rollout.protocol.manifest import WeightManifest


async def committed_base(
    coordinator: SyncCoordinator, known: int | None
) -> tuple[int, WeightManifest | None]:
    """The base's version, and its manifest unless that version is `known`.

    No sync brought version 0, so its manifest is what an engine read back. There is none while no engine is up.
    """
    fleet = coordinator._fleet
    committed = fleet.state.committed
    if committed.version == known:
        return committed.version, None
    if committed.manifest is not None:
        return committed.version, committed.manifest
    for member in fleet.up_to_date():
        with contextlib.suppress(RolloutError):
            if manifest := await fleet.update(member, _checkpoint_manifest):
                return committed.version, manifest
    return committed.version, None


async def _checkpoint_manifest(updater: EngineUpdater) -> WeightManifest | None:
    await updater.read_back.wait()
    return updater._loader.checkpoint_manifest
