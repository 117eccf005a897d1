"""An adapter's push as the controller runs it, and how an engine that lacks an adapter gets it.

As in a sync of the base, storing the version is the point of no return. Pushes of different adapters are staged side
by side, and commit in turn. An engine that lacks an adapter's committed version gets none of its new requests, and
goes on serving the others.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import ray

from rollout.controller.fleet import Fleet
from rollout.controller.state import EngineRecord
from rollout.engine.actor import EngineActor
from rollout.errors import RolloutError, SyncError, one_line
from rollout.protocol.messages import AdapterOutcome, AdapterRequest, AdapterVersion, SyncOutcome
from rollout.weights.adapter_format import join_digests, require_digest
from rollout.weights.sharding import Corrupt

log = logging.getLogger(__name__)


class AdapterCoordinator:
    """Knows which adapters each engine holds. Their kept copies are files beside the base's."""

    def __init__(self, fleet: Fleet, held: Mapping[str, dict[str, int]]) -> None:
        """`held` is what the engines of an earlier controller hold."""
        self.pushing = 0
        self.lost: dict[str, str] = {}
        """Why no engine can be given an adapter, until its next push."""
        self._fleet = fleet
        self._held = dict(held)
        self._bringing: dict[str, asyncio.Task[None]] = {}
        """Both are by engine."""
        self._writing: dict[str, asyncio.Task[None]] = {}
        """The write of each adapter's latest kept copy."""
        self._base_digest = (0, "")

    def served_by(self, member: EngineRecord) -> frozenset[str]:
        """The adapters whose committed version an engine holds."""
        held, committed = self._held.get(member.id, {}), self._fleet.state.adapters
        return frozenset(name for name, push in committed.items() if held.get(name) == push.version)

    def kept(self) -> bool:
        """Whether every adapter has its kept copy."""
        adapters = self._fleet.state.adapters.values()
        return all(self._path(push.key).exists() for push in adapters)

    async def written(self, name: str) -> None:
        if name in self._writing:
            await asyncio.shield(self._writing[name])

    # A push.

    async def push(
        self, request: AdapterRequest, content: np.ndarray, fence: Callable[[], None]
    ) -> AdapterOutcome:
        """`fence` raises if another bridge has taken the adapter over. It is safe to repeat."""
        self.pushing += 1
        try:
            push = await self._run(request, content, fence, outcome := SyncOutcome())
        finally:
            self.pushing -= 1
        version, digest = self._base_digest
        return AdapterOutcome(
            push.version, join_digests(digest if version == push.base else "", push.digest), outcome
        )

    async def _run(
        self, request: AdapterRequest, content: np.ndarray, fence: Callable[[], None], outcome: SyncOutcome
    ) -> AdapterVersion:
        fleet, began, failed = self._fleet, time.perf_counter(), dict[str, SyncError]()
        stored = await asyncio.to_thread(ray.put, content)  # the trainer's own object would die with it

        async def stage(member: EngineRecord, catch_up: bool) -> None:
            try:
                await self._stage(member, request, stored, catch_up)
            except Exception as error:  # noqa: BLE001 - it is this engine's alone, whatever it is
                failed[member.id] = (
                    error
                    if isinstance(error, SyncError)
                    else SyncError(one_line(error), "transfer", member.id)
                )

        members = self._whole()
        await asyncio.gather(*(stage(m, request.clear_cache) for m in members))
        async with fleet.weights_lock:
            late = [
                member for member in self._whole() if member not in members
            ]  # they were in a sync of the base
            await asyncio.gather(*(stage(member, False) for member in late))
            if not (healthy := [member for member in members + late if member.id not in failed]):
                for engine in failed.keys() & fleet.state.members.keys():
                    raise failed[engine]
                if fault := await asyncio.to_thread(self._write, request, content):
                    raise SyncError(f"no engine is up, and {fault}", "transfer", "the fleet")
            outcome.phases["transfer"] = time.perf_counter() - began
            push, replaced = self._decide(request, fence)
            await asyncio.gather(*(self._commit(m, push, request.clear_cache, outcome) for m in healthy))
            fleet.announce()
        outcome.lost_engines += failed
        outcome.phases["commit"] = time.perf_counter() - began - outcome.phases["transfer"]
        self._writing[push.name] = fleet.tasks.spawn(
            self._keep(request, content, replaced, self._writing.get(push.name))
        )
        return push

    def _decide(
        self, request: AdapterRequest, fence: Callable[[], None]
    ) -> tuple[AdapterVersion, AdapterVersion | None]:
        """The point of no return. Also returns the version that it replaces."""
        fence()
        state, last = self._fleet.state, self._fleet.state.adapters.get(request.name)
        if last is not None and last.key == request.key:  # an earlier controller got this far
            push, last = last, None
        else:
            versions = state.version + 1, request.key, request.digest, state.committed.version
            push = AdapterVersion(request.name, *versions, request.step)
            self._fleet.decide(lambda state: state.commit_adapter(push))
        self.lost.pop(push.name, None)
        return push, last

    async def _stage(
        self, member: EngineRecord, push: AdapterRequest | AdapterVersion, stored: Any, catch_up: bool
    ) -> None:
        await self._fleet.call(
            member, EngineActor.stage_adapter, push.name, push.key, push.digest, stored, catch_up
        )

    async def _keep(
        self,
        request: AdapterRequest,
        content: Any,
        replaced: AdapterVersion | None,
        before: asyncio.Task[None] | None,
    ) -> None:
        """After the push has returned, write its kept copy and remove the one before."""
        if before is not None:
            await before
        if (
            fault := await asyncio.to_thread(self._write, request, content)
        ) and self._fleet.launch.config.sync.keep:
            log.warning("only the engines hold adapter %r: %s", request.name, fault)
        with contextlib.suppress(OSError):
            if replaced is not None:
                await asyncio.to_thread(self._path(replaced.key).unlink)

    def _write(self, request: AdapterRequest, content: Any) -> str | None:
        """Returns why there is no kept copy, if there is none."""
        if not self._fleet.launch.config.sync.keep:
            return "sync.keep is off"
        path = self._path(request.key)
        try:
            if not path.exists():
                require_digest(content, request.digest)
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                (draft := path.with_suffix(".new")).write_bytes(content)
                draft.replace(path)
        except (OSError, Corrupt) as error:
            path.with_suffix(".new").unlink(missing_ok=True)
            return f"the kept copy cannot be written: {one_line(error)}"
        return None

    async def _commit(
        self, member: EngineRecord, push: AdapterVersion, clear_cache: bool, outcome: SyncOutcome
    ) -> None:
        try:
            result, self._base_digest = await self._fleet.call(
                member, EngineActor.commit_adapter, push, clear_cache
            )
        except Exception as error:  # noqa: BLE001 - whatever the cause, the next ping has the adapter brought to it
            log.warning(
                "%s misses version %d, of adapter %r: %s", member.id, push.version, push.name, one_line(error)
            )
            outcome.lost_engines.append(member.id)
        else:
            self._held.setdefault(member.id, {})[push.name] = push.version
            outcome.paused_s = max(outcome.paused_s, result.paused_s)
            outcome.recomputed_tokens += result.recomputed_tokens

    # An engine that lacks some.

    def seen(self, member: EngineRecord, held: Mapping[str, int]) -> None:
        """Take what an engine says that it holds, with no push in progress."""
        if held != self._held.get(member.id, {}):
            self._held[member.id] = dict(held)
            self.lost = {name: why for name, why in self.lost.items() if name not in self.served_by(member)}
            self._fleet.announce()
        if self._fleet.state.is_up_to_date(member) and self._lacking(member):
            self._start(member)

    def forget(self, member: EngineRecord) -> None:
        self._held.pop(member.id, None)
        self._bringing.pop(member.id, None)

    async def bring(self, member: EngineRecord) -> None:
        """Give an engine that has the committed base every adapter that it lacks, and that is still to be had."""
        if self._lacking(member):
            await asyncio.shield(self._start(member))

    def _start(self, member: EngineRecord) -> asyncio.Task[None]:
        if member.id not in self._bringing or self._bringing[member.id].done():
            self._bringing[member.id] = self._fleet.tasks.spawn(self._bring(member))
        return self._bringing[member.id]

    async def _bring(self, member: EngineRecord) -> None:
        fleet = self._fleet
        for push in self._lacking(member):
            if (stored := await self._fetch(push)) is None or push not in self._lacking(member):
                continue
            try:
                await self._stage(member, push, stored, False)
            except SyncError as error:
                if self._holders(push):  # the bytes were sound, so the fault is in this engine
                    return fleet.lose(member, f"it cannot load adapter {push.name!r}: {error.cause}")
                self._give_up(push, f"{member.id} cannot load it ({error.cause})")
                continue
            except RolloutError:
                return None
            await self._commit(member, push, True, SyncOutcome())
            fleet.announce()
        return None

    async def _fetch(self, push: AdapterVersion) -> Any:
        """From the kept copy, which holds no engine up, or else from a peer."""
        fleet = self._fleet

        def checked(content: bytes) -> Any:
            require_digest(content, push.digest)
            return ray.put(np.frombuffer(content, np.uint8))

        await self.written(push.name)
        try:
            return await asyncio.to_thread(lambda: checked(self._path(push.key).read_bytes()))
        except (OSError, Corrupt) as error:
            kept = getattr(error, "strerror", None) or str(error)
        for peer in self._holders(push):
            with contextlib.suppress(RolloutError):
                return await asyncio.to_thread(
                    checked, await fleet.call(peer, EngineActor.export_adapter, push.name)
                )
        if not self._holders(push):
            keep = fleet.launch.config.sync.keep
            self._give_up(push, f"its kept copy cannot be read ({kept})" if keep else "sync.keep is off")
        return None

    def _give_up(self, push: AdapterVersion, why: str) -> None:
        state = self._fleet.state
        if state.adapters[push.name] == push:
            cause = (
                f"no engine holds version {push.version}, of adapter {push.name!r}, and {why}: push it again"
            )
            state.last_failure = self.lost[push.name] = cause
            log.error("%s", cause)
            self._fleet.changed()

    def _holders(self, push: AdapterVersion) -> list[EngineRecord]:
        return [member for member in self._fleet.started() if push.name in self.served_by(member)]

    def _lacking(self, member: EngineRecord) -> list[AdapterVersion]:
        served = self.served_by(member)
        return [
            push for name, push in self._fleet.state.adapters.items() if name not in {*served, *self.lost}
        ]

    def _whole(self) -> list[EngineRecord]:
        return list(filter(self._fleet.state.is_up_to_date, self._fleet.started()))

    def _path(self, key: str) -> Path:
        return self._fleet.store.folder / f"{key}.adapter"
