"""The gateway's side of `stream(gateway=URL)`. `rollout.protocol.gateway` has the messages."""

from __future__ import annotations

import asyncio
import functools
import json
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.types import Receive, Scope, Send

from rollout.client.feed import waker
from rollout.client.loop import ClientLoop
from rollout.common.version import VERSION
from rollout.gateway.errors import HttpError
from rollout.gateway.registry import Registry
from rollout.gateway.reply import Reply
from rollout.gateway.session import Session
from rollout.protocol.activity import Activity
from rollout.protocol.gateway import (
    ACTIVITY_EVERY_S,
    NEWS_EVERY_S,
    Ending,
    Hello,
    Lease,
    NewGroup,
    News,
    Result,
)
from rollout.storage.rows import to_message


class StreamLease:
    """One stream's sessions. As an ASGI application, it is the reply that lasts as long as they may."""

    def __init__(
        self, loop: ClientLoop, registry: Registry, hello: Hello, leases: dict[str, StreamLease]
    ) -> None:
        if hello.version != VERSION:
            raise HttpError(
                409, f"it has rollout-service {VERSION}, and this process has {hello.version:.80}"
            )
        if hello.service_id != loop.service.launch.service_id:
            raise HttpError(409, "it serves another service than this client's, or an earlier start of it")
        self._loop, self._registry, self._leases = loop, registry, leases
        self._sessions: dict[str, Session] = {}
        self._told: dict[str, tuple[float, bool]] = {}
        self._started, self._has_news = deque[Session](), asyncio.Event()
        self._wake = waker(self._has_news)
        self._activity = Activity()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = self._registry.record
        lease = Lease(secrets.token_hex(12), self._registry.most, str(record.folder) if record else None)
        reply, gone = Reply(send, "application/jsonl", NEWS_EVERY_S), asyncio.ensure_future(receive())
        gone.add_done_callback(lambda _: self._has_news.set())
        self._leases[lease.id], looked_at = self, time.monotonic()

        def look(activity: Activity) -> bool:
            self._activity = activity
            return lease.id in self._leases

        self._loop.watch_activity(look)
        try:
            await reply.write(_line(lease))
            while not gone.done() and not self._registry.shut:
                await asyncio.wait(
                    [news := asyncio.ensure_future(self._has_news.wait())], timeout=ACTIVITY_EVERY_S
                )
                news.cancel()
                self._has_news.clear()
                started, waited = [self._started.popleft() for _ in range(len(self._started))], {}
                if (now := time.monotonic()) - looked_at >= NEWS_EVERY_S:
                    waited, looked_at = self._waits(now), now
                keys = {each.id: each.api_key for each in started}
                await reply.write(_line(News(keys, waited, self._activity)))
            await reply.write("", is_last=True)
        finally:
            gone.cancel()
            del self._leases[lease.id]
            for session in filter(self._registry.holds, self._sessions.values()):
                session._abandon("its stream was closed, or its process has ended")

    def open_group(self, group: NewGroup, open_session: Callable[[dict[str, Any], str], Session]) -> None:
        """All of its sessions, or none."""
        for session in filter(None, map(self._sessions.get, group.abandoned)):
            session._abandon("its stream could not reach the gateway")
        sessions = list[Session]()
        try:
            for name, body in group.sessions.items():
                sessions.append(open_session(body, name))
        except BaseException:
            for session in sessions:
                session.close()
            raise
        for session in sessions:
            session.run_id = session._claims.run_id = session.id
            session._min_version, session._claims.began_at = group.min_version, None
            self._sessions[session.id] = session
        self._loop.when_room(
            [(each._claims, functools.partial(self._start, each)) for each in sessions], None
        )

    def _start(self, session: Session) -> None:
        """On the client's thread."""
        session._claims.began_at = time.monotonic()
        self._started.append(session)
        self._wake()

    def _waits(self, now: float) -> dict[str, tuple[float, bool]]:
        self._sessions = {name: each for name, each in self._sessions.items() if self._registry.holds(each)}
        told, self._told = (
            self._told,
            {
                name: (each._claims.waited_s(now), each._claims.is_waiting(now))
                for name, each in self._sessions.items()
            },
        )
        return {name: wait for name, wait in self._told.items() if wait != told.get(name, (0.0, False))}


def result_of(session: Session, ending: Ending | None = None) -> bytes:
    """With an `ending` it concludes the session, as a stream in this process would."""
    if ending is None:
        trajectories, error = session.trajectories(), None
    else:
        try:
            session.metadata = dict(json.loads(ending.metadata))
        except (ValueError, TypeError, RecursionError):
            raise HttpError(400, "it must be the text of a JSON object", "metadata") from None
        run = session._conclude(ending.error, ending.rewards or None, ending.timed_out)
        trajectories, error = run.trajectories, run.error
    result = Result(to_message(trajectories), session.forks, session.error, session._has_bad_prompt, error)
    return msgspec.msgpack.encode(result)


def _line(message: msgspec.Struct) -> str:
    return msgspec.json.encode(message).decode() + "\n"
