"""Has the engines write a kept copy again, when it is missing or damaged.

The base's copy is the trainer's to write. It may fail to: its disk is full, it is interrupted or dies, or a sync that
cancelled the write then fails.
"""

from __future__ import annotations

import asyncio
import logging
import time

from rollout.controller.state import EngineRecord
from rollout.controller.supervisor import Supervisor
from rollout.engine.updater import EngineUpdater
from rollout.errors import one_line
from rollout.protocol.messages import Committed, kept_paths

log = logging.getLogger(__name__)

_FIRST_RETRY_S, _LONGEST_RETRY_S = 1.0, 30.0
_POLL_S, _LONGEST_POLL_S = 0.02, 1.0
"""Each call to an engine leaves its GPU idle for a moment."""


class KeptCopyRepair:
    """Watches the kept copies of the base and the adapters. `tend` does what is due."""

    def __init__(self, fleet: Supervisor) -> None:
        self._fleet, self._settings = fleet, fleet.launch.config.sync
        self._left_by_trainer = ""
        """The key of the push whose copy its trainer is known to be done with."""
        self._grew = ("", 0, 0.0)
        """The copy that the trainer is writing, its size, and when that last changed."""
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S
        self._lock = asyncio.Lock()

    def trainer_stopped(self) -> None:
        """The trainer writes no more of the committed version's copy."""
        self._left_by_trainer = self._fleet.state.committed.key

    @property
    def base_is_missing(self) -> bool:
        fleet = self._fleet
        return bool(
            self._settings.keep and fleet.state.committed.version and fleet.restorer.kept_copy_fault()
        )

    def tend(self) -> None:
        if self._settings.keep and not self._lock.locked() and time.monotonic() >= self._retry_at:
            self._fleet.tasks.spawn(self.repair())

    async def repair(self) -> None:
        """Try once to write whatever is missing."""
        fleet = self._fleet
        async with self._lock:
            async with fleet.weights_lock:  # a sync that is running brings its own copy
                committed = fleet.state.committed
            try:
                await fleet.adapters.write_missing()
                if not await asyncio.to_thread(lambda: self.base_is_missing):
                    self._left_by_trainer = committed.key  # so a copy that is damaged later is not waited for
                elif not self._trainer_is_writing(committed) and (holders := fleet.up_to_date()):
                    await self._write_base(holders[-1], committed)
            except Exception as error:  # noqa: BLE001 - it is tried again, whatever the cause
                log.warning("cannot write a kept copy again: %s", one_line(error))
                self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
            else:
                self._retry_s = _FIRST_RETRY_S
            self._retry_at = time.monotonic() + self._retry_s

    def _trainer_is_writing(self, committed: Committed) -> bool:
        """Only its first rank tells of a failure, so a copy that has long stopped growing is given up too."""
        if self._left_by_trainer == committed.key or committed.path is None:
            return False
        seen = committed.key, self._fleet.store.size(committed.kept_key)
        if seen != self._grew[:2]:
            self._grew = *seen, time.monotonic()
        return time.monotonic() - self._grew[2] < self._settings.timeout_s

    async def _write_base(self, member: EngineRecord, committed: Committed) -> None:
        """It goes to new files, one for each rank, since the trainer's may still be written to."""
        fleet, store = self._fleet, self._fleet.store
        key, parts = "{}-again-{}-{}".format(committed.key, *fleet.next_update()), len(member.uuids)

        def wanted() -> bool:
            return fleet.state.committed == committed and self.base_is_missing

        store.unfinished.add(key)
        began = time.monotonic()
        try:
            stem = store.reserve(key, parts)
            paths = kept_paths(stem, parts)
            if not await fleet.update(member, EngineUpdater.begin_keeping, committed.version, paths):
                return
            while (writes := await fleet.update(member, EngineUpdater.kept_writes)) is not None:
                for part, offset, data in writes:
                    await asyncio.to_thread(store.write, key, part, offset, data)
                if not wanted():
                    await fleet.update(member, EngineUpdater.stop_keeping)
                    return
                if not writes:
                    await asyncio.sleep(min(_POLL_S + (time.monotonic() - began) / 8, _LONGEST_POLL_S))
            if wanted() and not store.fault(key):
                fleet.state.move_kept_copy(stem, parts)
                fleet.changed()
                log.info("%s has written the kept copy of version %d", member.id, committed.version)
        finally:
            store.unfinished.discard(key)
            async with fleet.weights_lock:  # a sync may have files that are not yet committed
                await store.keep_only(fleet.state.kept_parts)
