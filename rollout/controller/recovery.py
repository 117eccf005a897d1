"""How a new controller learns where its predecessor stopped.

It reads the stored state, and then asks the engines, which know their version whatever else has been lost.
Where they know more than the state does, they are believed. So the version never falls.
"""

from __future__ import annotations

import asyncio
import logging

import ray

from rollout.common.tasks import wait_awake
from rollout.controller.launcher import EngineLauncher
from rollout.controller.state import EngineRecord, FleetState
from rollout.engine.actor import EngineActor
from rollout.protocol.calls import call
from rollout.protocol.messages import HeldWeights

log = logging.getLogger(__name__)

CONFIRM_S = 2.0
"""How long the engines get to answer if the stored state was found, and they only confirm it."""


async def recover(state: FleetState, launcher: EngineLauncher, timeout_s: float) -> dict[str, dict[str, int]]:
    """Add to `state` the engines that it does not know of, and any later version or pause that they hold.

    Returns the version of each adapter that each engine holds.
    """
    placed = launcher.placed()
    if unknown := {number: alive for number, alive in placed.items() if number >= state.launched}:
        log.warning("the stored state is lost or out of date; recovering it from the engines")
        found = [EngineRecord.numbered(number) for number, alive in sorted(unknown.items()) if alive]
        for member in found:
            state.members[member.id] = member
            if launcher.find(member.id) is None:  # it may have served and died, so its id is not used again
                member.state = "draining"
        state.launched, state.target = max(unknown) + 1, sum(placed.values()) or state.target

    async def ask(member: EngineRecord) -> HeldWeights | None:
        try:
            if (handle := launcher.find(member.id)) is not None:
                return await wait_awake(call(handle, EngineActor.held_weights), timeout_s)
        except (TimeoutError, ray.exceptions.RayError):
            pass  # the supervisor will find it dead or frozen
        return None

    answers = zip(list(state.members), await asyncio.gather(*map(ask, state.members.values())), strict=True)
    held_weights = {engine: answer for engine, answer in answers if answer is not None}
    stored_version = state.version  # an adapter up to this, which the state lacks, has been removed
    for committed, pause, update_id, adapters, removed in held_weights.values():
        if committed.version > state.committed.version:
            log.warning("an engine holds version %d, which the stored state lacked", committed.version)
            state.commit(committed)
        for push in adapters:
            if push.version > max(stored_version, state.versions.adapters.get(push.name, 0)):
                state.commit_adapter(push)
        state.removed = max(state.removed, removed)
        state.was_ready |= bool(unknown or state.version)  # so an engine that dies now is replaced
        state.pause = max(state.pause, pause)
        state.incarnation = max(state.incarnation, update_id.incarnation + 1)
    return {
        engine: {push.name: push.version for push in each.adapters} for engine, each in held_weights.items()
    }
