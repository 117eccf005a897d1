"""An engine's further nodes. Each has an actor that runs only vLLM's workers, which the first node's core drives.

The engine lives and dies as a whole. If a follower or one of its workers ends, the first node kills its core. The
controller then sees a failed engine, and removes the actors on all its nodes.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import os
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

import psutil
import ray

from rollout.common import processes
from rollout.common.tasks import wait_awake
from rollout.common.threads import spawn
from rollout.engine import process
from rollout.engine.health import logged_cause
from rollout.errors import ServiceError, one_line
from rollout.protocol.calls import call, cause_of
from rollout.protocol.messages import NAMESPACE, Committed, Launch, Rendezvous
from rollout.weights.kept_copy import PIECE_BYTES


def part_names(launch: Launch, engine_id: str) -> list[str]:
    """The name of an engine's actor and placement group on each of its nodes."""
    first = f"{launch.config.name}/{launch.service_id}/{engine_id}"
    return [first, *(f"{first}/node-{node}" for node in range(1, launch.config.nodes_per_engine))]


class _KeptCopyHost(Protocol):
    """The controller, as an engine calls it."""

    async def read_kept(self, key: str, part: int, offset: int) -> bytes: ...


@contextlib.asynccontextmanager
async def kept_copy(launch: Launch, committed: Committed, scratch: str) -> AsyncIterator[list[str]]:
    """Yield paths to the kept copy: its own if they are visible here, or else of copies in `scratch`."""
    if await asyncio.to_thread(lambda: all(map(os.path.exists, committed.paths))):
        yield committed.paths
        return
    controller, timeout_s = ray.get_actor(launch.config.name, NAMESPACE), launch.config.sync.timeout_s
    copies = [Path(scratch, f"{part}.weights") for part in range(len(committed.paths))]
    try:
        for part, copy in enumerate(copies):
            with await asyncio.to_thread(copy.open, "wb") as file:
                for offset in itertools.count(0, PIECE_BYTES):
                    reply = call(controller, _KeptCopyHost.read_kept, committed.kept_key, part, offset)
                    if await asyncio.to_thread(file.write, await wait_awake(reply, timeout_s)) < PIECE_BYTES:
                        break
        yield list(map(str, copies))
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        for copy in copies:
            copy.unlink(missing_ok=True)


def _write_file(data: Any, scratch: str) -> str:
    with tempfile.NamedTemporaryFile(dir=scratch, delete=False) as file:
        file.write(data)
    return file.name


class FollowerActor:
    """The Ray actor on one of an engine's further nodes.

    Only the actor on its engine's first node calls it.
    """

    def __init__(self, launch: Launch) -> None:
        self._launch, self._scratch = launch, process.make_scratch()
        self._kept, self._kept_lock = contextlib.AsyncExitStack(), asyncio.Lock()

    async def prepare(self) -> process.Folders:
        """Fetch the checkpoint, which may take longer than the ranks would wait to meet."""
        process.set_environment(self._launch, self._scratch)
        self._folders = process.locate_models(self._launch, self._scratch)
        return self._folders

    async def follow(self, rendezvous: Rendezvous) -> str:
        """Run this node's workers. Returns why they ended."""
        from rollout.engine.setup import configure
        from rollout.engine.vllm_internals import forking_core, start_workers

        launch = dataclasses.replace(self._launch, rendezvous=rendezvous)
        try:
            with forking_core() if launch.device == "cpu" else contextlib.nullcontext():
                wait = start_workers(configure(launch, self._folders.policy, self._folders.draft).config)
        except Exception as error:  # noqa: BLE001 - vLLM raises many kinds, and the user needs one line
            return logged_cause() or one_line(error)
        await asyncio.wrap_future(spawn("workers", wait))
        return logged_cause() or "a worker died"

    async def hold_kept(self, committed: Committed | None) -> list[str]:
        """Give up the last kept copy, and return paths on this node to this one."""
        async with self._kept_lock:
            await self._kept.aclose()
            if committed is None:
                return []
            return await self._kept.enter_async_context(kept_copy(self._launch, committed, self._scratch))

    async def write_file(self, data: Any) -> str:
        return await asyncio.to_thread(_write_file, data, self._scratch)

    async def remove_file(self, path: str) -> None:
        os.unlink(path)


class Followers:
    """The first node's view of the others. An engine on one node has none."""

    def __init__(self, launch: Launch, engine_id: str) -> None:
        self._launch = launch
        self._actors = [ray.get_actor(name, NAMESPACE) for name in part_names(launch, engine_id)[1:]]
        self._prepared = [call(actor, FollowerActor.prepare).future() for actor in self._actors]
        self.failure: str | None = None
        self.stand_in = False
        """Some node of the engine started from a stand-in for the checkpoint."""

    def start(self, own: process.Folders) -> Launch:
        """Start their workers, once they have the same checkpoint as this node. Returns the launch for this node."""
        self.stand_in = own.stand_in
        if not self._actors:
            return self._launch
        for node, prepared in enumerate(self._prepared, 1):
            if error := prepared.exception():
                raise ServiceError(f"on its node {node}: {cause_of(error)}")
            self.stand_in |= prepared.result().stand_in
            if prepared.result().fingerprint != own.fingerprint:
                raise ServiceError(
                    f"its nodes 0 and {node} have different copies of {self._launch.config.model!r}"
                )
        with socket.create_server((ray.util.get_node_ip_address(), 0)) as probe:
            first = Rendezvous(probe.getsockname()[0], probe.getsockname()[1], 0)
        for node, actor in enumerate(self._actors, 1):
            ended = call(actor, FollowerActor.follow, first._replace(node=node)).future()
            spawn("follower", functools.partial(self._share_fate, node, ended))
        return dataclasses.replace(self._launch, rendezvous=first)

    @contextlib.asynccontextmanager
    async def kept_copies(self, committed: Committed, scratch: str) -> AsyncIterator[list[list[str]]]:
        """Paths to the kept copy on each node."""
        theirs = [call(actor, FollowerActor.hold_kept, committed) for actor in self._actors]
        try:
            async with kept_copy(self._launch, committed, scratch) as own:
                yield [own, *await asyncio.gather(*theirs)]
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        finally:
            for actor in self._actors:
                call(actor, FollowerActor.hold_kept, None)

    @contextlib.asynccontextmanager
    async def files(self, data: Any, scratch: str) -> AsyncIterator[list[str]]:
        """A file with these bytes on each node, for the workers to map."""
        theirs = [call(actor, FollowerActor.write_file, data) for actor in self._actors]
        paths = await asyncio.gather(asyncio.to_thread(_write_file, data, scratch), *theirs)
        try:
            yield paths
        finally:
            os.unlink(paths[0])
            for actor, path in zip(self._actors, paths[1:], strict=True):
                call(actor, FollowerActor.remove_file, path)

    def _share_fate(self, node: int, ended: Future[Any]) -> None:
        """The core would wait for the lost ranks until a timeout. It may not have been started yet."""
        cause = cause_of(error) if (error := ended.exception()) else ended.result()
        self.failure = self.failure or f"on its node {node}: {cause}"
        while True:
            processes.kill(processes.family(psutil.Process())[1:])
            time.sleep(0.5)
