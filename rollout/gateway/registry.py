"""A gateway's open sessions, and the keys that open them."""

from __future__ import annotations

import hmac
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from weakref import WeakValueDictionary

from cachetools import LRUCache

from rollout.client.loop import ClientLoop
from rollout.gateway.errors import HttpError
from rollout.gateway.session import Session, SessionSpec
from rollout.storage.parts import RecordedGroup, RecordWriter
from rollout.storage.record import Entry
from rollout.types import Trajectory

_NAME = re.compile(r"(?!\.+$)[!-.0-~]{1,200}")
_MOST_REMEMBERED = 1 << 16


class Registry:
    """Holds each session until it is closed or, once it is idle, until its trajectories are safe.

    A session's key is its id with a signature, so a closed session is told from a wrong key with no memory of it.
    """

    def __init__(
        self,
        loop: ClientLoop,
        url: str,
        model: str,
        api_key: str,
        most: int,
        idle_s: float,
        record: RecordWriter | None,
    ) -> None:
        self.most, self.idle_s, self.record = most, idle_s, record
        self._loop, self._url, self._model, self._api_key = loop, url, model, api_key
        self._secret = secrets.token_bytes(32)
        self._held: dict[str, Session] = {}
        self._expired = WeakValueDictionary[str, Session]()
        self._retired = LRUCache[str, None](_MOST_REMEMBERED)
        """The ids whose agent may come back after the idle timeout, and must not then open a new session."""
        self._lock = threading.RLock()  # the collector may close a stream's sessions on any thread
        self._past = Counter[str]()
        self._past_forks = Counter[str]()
        self.shut: HttpError | None = None

    def open(self, spec: SessionSpec, name: str | None = None) -> Session:
        if name is not None and not _NAME.fullmatch(name):
            cause = "a session's id is up to 200 printable ASCII characters, with no space or slash"
            raise HttpError(400, f"{cause}, and not {name!r:.80}")
        own = name or self._marked(secrets.token_hex(9))
        model = spec.sampling.adapter or self._model
        session = Session(self._loop.service.codec, spec, own, self._url, self._key_of(own), model, self)
        with self._lock:
            if self.shut:
                raise HttpError(*self.shut.args)
            if len(self._held) + (self.record.unwritten if self.record else 0) >= self.most:
                raise HttpError(429, self._why_full())
            self._held[own] = session
        return session

    def holds(self, session: Session) -> bool:
        return self._held.get(session.id) is session

    def is_new(self, name: str) -> bool:
        with self._lock:
            return name not in self._held and name not in self._retired and name != self._marked(name[:18])

    def owner(self, key: str) -> str | None:
        """The id of the session whose key it is, or None for the gateway's own."""
        name = key.removeprefix("rs-").rpartition("-")[0]
        if hmac.compare_digest(key.encode(), self._api_key.encode()):
            return None
        if hmac.compare_digest(key.encode(), self._key_of(name).encode()):
            return name
        cause = "the API key is wrong" if key else "an API key is needed, as `Authorization: Bearer KEY`"
        raise HttpError(401, cause, code="invalid_api_key")

    def get(self, name: str, *, to_sample: bool = False) -> Session:
        """One that the idle timeout has closed can still be labelled and exported."""
        if session := self._held.get(name):
            self._expire(session)
        if (session := self._held.get(name)) is not None and not (to_sample and session._closed):
            return session
        cause = f"no session {name!r:.80} is open: it was closed, or was idle for more than {self.idle_s:g} s"
        if to_sample and (session := self._expired.get(name)) and session.error is None:
            session._fail(cause)  # its agent has come back, so the idle timeout cut its run short
        raise HttpError(404, cause, code="session_not_found")

    def sweep(self) -> None:
        for session in self.sessions():
            self._expire(session)

    def close(self) -> None:
        """End every session. Those that are not written stay, for `sessions`."""
        self.shut = HttpError(503, "the gateway is closed")
        for session in self.sessions():
            session._end(self.shut)
            if self.record or not session._has_unexported:
                session.close()

    def sessions(self) -> list[Session]:
        with self._lock:
            return list(self._held.values())

    def counts(self) -> dict[str, object]:
        with self._lock:
            held, counts, forks = self.sessions(), self._past.copy(), self._past_forks.copy()
            sessions = [each for each in held if not each._closed]
        for session in sessions:
            counts["turns"] += session._tree.turns
            if own := session.forks:
                forks.update(own)
        past = {name: counts[name] for name in ("closed", "expired", "turns")}
        return {"open": len(sessions), "unexported": len(held) - len(sessions), **past, "forks": dict(forks)}

    def ended(self, session: Session) -> None:
        self._loop.end_run(session._claims)
        forks = session.forks
        with self._lock:
            self._past.update(closed=1, turns=session._tree.turns)
            self._past_forks.update(forks)

    def release(self, session: Session, result: Callable[[], list[Trajectory]]) -> None:
        with self._lock:
            if self.holds(session):
                del self._held[session.id]
                if self.record and session._tree.turns:
                    entry = Entry(session.run_id, "taken", time.time())
                    self.record.add(RecordedGroup(entry, result, session._tree.tokens))

    def _expire(self, session: Session) -> None:
        if session._idle_s() <= self.idle_s:
            return
        if not session._closed:
            with self._lock:
                self._past["expired"] += 1
                self._expired[session.id], self._retired[session.id] = session, None
            session._end(HttpError(410, f"this session was idle for more than {self.idle_s:g} s"))
        if self.record or not session._has_unexported:
            session.close()

    def _why_full(self) -> str:
        cause = f"the gateway holds {self.most:,} sessions, which is max_sessions"
        if self.record and self.record.error:
            return f"{cause}: {self.record.error}"
        if unexported := sum(bool(each._closed) for each in self._held.values()):
            return (
                f"{cause}, and {unexported:,} of them are idle and were never exported: "
                "export or close them, or give the gateway a folder to `record` them in"
            )
        return f"{cause}: close some"

    def _marked(self, start: str) -> str:
        """An id of our own making, which is known as one after its session has gone."""
        return start + hmac.digest(self._secret, f"id {start}".encode(), "sha256").hex()[:6]

    def _key_of(self, name: str) -> str:
        return f"rs-{name}-{hmac.digest(self._secret, name.encode(), 'sha256').hex()[:32]}"
