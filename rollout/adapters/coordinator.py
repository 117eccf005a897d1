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

from rollout.adapters.packed import join_digests, require_digest
from rollout.controller.fleet import Fleet
from rollout.controller.state import Member
from rollout.engine.actor import EngineActor
from rollout.errors import RolloutError, SyncError, one_line
from rollout.protocol.messages import AdapterOutcome, AdapterRequest, AdapterVersion, SyncOutcome
from rollout.sync.shares import Corrupt

log = logging.getLogger(__name__)


class AdapterCoordinator:
    """Knows which adapters each engine holds. Their kept copies are files beside the base's."""

    def __init__(self, fleet: Fleet) -> None:
        self.pushing = 0
        self.lost: dict[str, str] = {}
        """Why no engine can be given an adapter, until its next push."""
        self._fleet = fleet
        self._held: dict[str, dict[str, int]] = {}
        self._bringing: dict[str, asyncio.Task[None]] = {}
        """Both are by engine."""
        self._base_digest = (0, "")

    def served_by(self, member: Member) -> frozenset[str]:
        """The adapters whose committed version an engine holds."""
        held, committed = self._held.get(member.id, {}), self._fleet.state.adapters
        return frozenset(name for name, push in committed.items() if held.get(name) == push.version)

    # A push.

    async def push(
        self, request: AdapterRequest, data: ray.ObjectRef, fence: Callable[[], None]
    ) -> AdapterOutcome:
        """`fence` raises if another bridge has taken the adapter over. It is safe to repeat."""
        fleet, outcome = self._fleet, SyncOutcome()
        self.pushing += 1
        try:
            if (push := fleet.state.adapters.get(request.name)) is None or push.key != request.key:
                push = await self._run(request, data, fence, outcome)
            elif members := self._whole():  # an earlier controller died after the point of no return
                await asyncio.gather(*map(self.bring, members))
        finally:
            self.pushing -= 1
            kept = fleet.state.adapters.get(request.name)
            if kept is None or kept.key != request.key:
                self._remove(request.key)
        version, digest = self._base_digest
        return AdapterOutcome(
            push.version, join_digests(digest if version == push.base else "", push.digest), outcome
        )

    async def _run(
        self, request: AdapterRequest, data: ray.ObjectRef, fence: Callable[[], None], outcome: SyncOutcome
    ) -> AdapterVersion:
        fleet, began, members = self._fleet, time.perf_counter(), self._whole()
        stage = request.name, request.key, request.digest, [data], request.clear_cache
        kept, *failures = await asyncio.gather(
            self._keep(request, data),
            *(fleet.call(member, EngineActor.stage_adapter, *stage) for member in members),
            return_exceptions=True,
        )
        failed = {
            m.id: error
            for m, error in zip(members, failures, strict=True)
            if isinstance(error, BaseException)
        }
        if len(failed) == len(members):
            _refuse_unverified(kept, [(e, error) for e, error in failed.items() if e in fleet.state.members])
        elif isinstance(kept, Exception):
            log.warning("adapter %r has no kept copy: %s", request.name, one_line(kept))
        outcome.phases["transfer"] = time.perf_counter() - began
        async with fleet.weights_lock:
            fence()
            state, replaced = fleet.state, fleet.state.adapters.get(request.name)
            push = AdapterVersion(
                request.name,
                state.version + 1,
                request.key,
                request.digest,
                state.committed.version,
                request.step,
            )
            fleet.decide(lambda state: state.commit_adapter(push))  # the point of no return
            self.lost.pop(push.name, None)
            sound = [member for member in members if member.id not in failed]
            await asyncio.gather(
                *(self._commit(member, push, request.clear_cache, outcome) for member in sound)
            )
            fleet.announce()
        outcome.lost_engines += failed
        outcome.phases["commit"] = time.perf_counter() - began - outcome.phases["transfer"]
        if replaced is not None:
            self._remove(replaced.key)
        return push

    async def _keep(self, request: AdapterRequest, data: ray.ObjectRef) -> bool:
        def write(content: Any) -> None:
            require_digest(content, request.digest)
            path = self._path(request.key)
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(content)

        if keep := self._fleet.launch.config.sync.keep:
            await asyncio.to_thread(write, await data)
        return keep

    async def _commit(
        self, member: Member, push: AdapterVersion, clear_cache: bool, outcome: SyncOutcome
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

    def seen(self, member: Member, held: Mapping[str, int]) -> None:
        """Take what an engine says that it holds, with no push in progress."""
        if held != self._held.get(member.id, {}):
            self._held[member.id] = dict(held)
            self.lost = {name: why for name, why in self.lost.items() if name not in self.served_by(member)}
            self._fleet.announce()
        if self._fleet.state.is_whole(member) and self._lacking(member):
            self._start(member)

    def forget(self, member: Member) -> None:
        self._held.pop(member.id, None)
        self._bringing.pop(member.id, None)

    async def bring(self, member: Member) -> None:
        """Give an engine that has the committed base every adapter that it lacks, and that is still to be had."""
        if self._lacking(member):
            await asyncio.shield(self._start(member))

    def _start(self, member: Member) -> asyncio.Task[None]:
        if member.id not in self._bringing or self._bringing[member.id].done():
            self._bringing[member.id] = self._fleet.tasks.spawn(self._bring(member))
        return self._bringing[member.id]

    async def _bring(self, member: Member) -> None:
        fleet = self._fleet
        for push in self._lacking(member):
            if (data := await self._fetch(push)) is None:
                continue
            try:
                await fleet.call(
                    member, EngineActor.stage_adapter, push.name, push.key, push.digest, [data], False
                )
            except SyncError as error:  # the bytes were sound, so the fault is in this engine
                return fleet.lose(member, f"it cannot load adapter {push.name!r}: {error.cause}")
            except RolloutError:
                return None
            await self._commit(member, push, True, SyncOutcome())
            fleet.announce()
        return None

    async def _fetch(self, push: AdapterVersion) -> ray.ObjectRef | None:
        """From the kept copy, which holds no engine up, or else from a peer."""
        fleet = self._fleet

        def put(content: bytes) -> ray.ObjectRef:
            require_digest(content, push.digest)
            return ray.put(np.frombuffer(content, np.uint8))

        try:
            return await asyncio.to_thread(lambda: put(self._path(push.key).read_bytes()))
        except (OSError, Corrupt) as error:
            kept = getattr(error, "strerror", None) or str(error)
        holders = [peer for peer in fleet.started() if push.name in self.served_by(peer)]
        for peer in holders:
            with contextlib.suppress(RolloutError):
                return await asyncio.to_thread(
                    put, await fleet.call(peer, EngineActor.export_adapter, push.name)
                )
        if not holders and fleet.state.adapters[push.name] == push:
            fleet.state.last_failure = self.lost[push.name] = (
                f"no engine holds version {push.version}, of adapter {push.name!r}, and "
                + (
                    f"its kept copy cannot be read ({kept})"
                    if fleet.launch.config.sync.keep
                    else "sync.keep is off"
                )
                + ": push it again"
            )
            log.error("%s", self.lost[push.name])
            fleet.changed()
        return None

    def _lacking(self, member: Member) -> list[AdapterVersion]:
        served = self.served_by(member)
        return [
            push for name, push in self._fleet.state.adapters.items() if name not in {*served, *self.lost}
        ]

    def _whole(self) -> list[Member]:
        return list(filter(self._fleet.state.is_whole, self._fleet.started()))

    def _path(self, key: str) -> Path:
        return self._fleet.store.folder / f"{key}.adapter"

    def _remove(self, key: str) -> None:
        """Freeing a large file takes long, so a thread does it."""
        self._fleet.tasks.spawn(asyncio.to_thread(self._path(key).unlink, missing_ok=True))


def _refuse_unverified(kept: object, refusals: list[tuple[str, BaseException]]) -> None:
    """No engine has verified the push. It stands only if none that lives has refused it, and it is kept."""
    for engine, error in refusals:
        raise error if isinstance(error, SyncError) else SyncError(one_line(error), "transfer", engine)
    if kept is not True:
        why = (
            f"the kept copy cannot be written: {one_line(kept)}"
            if isinstance(kept, Exception)
            else "sync.keep is off"
        )
        raise SyncError(f"no engine is up, and {why}", "transfer", "the fleet")
