"""A gateway's open sessions, and the keys that open them."""

from __future__ import annotations

import hmac
import secrets
import threading
from collections import Counter
from weakref import WeakValueDictionary

from rollout.client.loop import ClientLoop
from rollout.gateway.errors import HttpError
from rollout.gateway.session import Session, SessionSpec


class Registry:
    """A session's key is its id with a signature, so a closed session is told from a wrong key with no memory of it."""

    def __init__(
        self, loop: ClientLoop, url: str, model: str, api_key: str, most: int, idle_s: float
    ) -> None:
        self.most, self.idle_s = most, idle_s
        self._loop, self._url, self._model, self._api_key = loop, url, model, api_key
        self._secret = secrets.token_bytes(32)
        self._open: dict[str, Session] = {}
        self._expired = WeakValueDictionary[str, Session]()
        self._lock = threading.RLock()  # the collector may close a stream's sessions on any thread
        self._past = Counter[str]()
        self._past_forks = Counter[str]()
        self._shut: HttpError | None = None

    def open(self, spec: SessionSpec) -> Session:
        name = secrets.token_hex(12)
        model = spec.sampling.adapter or self._model
        session = Session(
            self._loop.service.codec, spec, name, self._url, self._key_of(name), model, self._forget
        )
        with self._lock:
            if self._shut:
                raise HttpError(*self._shut.args)
            if len(self._open) >= self.most:
                raise HttpError(429, f"{self.most:,} sessions are open, which is max_sessions: close some")
            self._open[name] = session
        return session

    def owner(self, key: str) -> str | None:
        """The id of the session whose key it is, or None for the gateway's own."""
        name = key.removeprefix("rs-").partition("-")[0]
        if hmac.compare_digest(key.encode(), self._api_key.encode()):
            return None
        if hmac.compare_digest(key.encode(), self._key_of(name).encode()):
            return name
        cause = "the API key is wrong" if key else "an API key is needed, as `Authorization: Bearer KEY`"
        raise HttpError(401, cause, code="invalid_api_key")

    def get(self, name: str) -> Session:
        if (session := self._open.get(name)) is None or self._expire(session):
            raise HttpError(
                404,
                f"no session {name!r:.80} is open: it was closed, or was idle for more than {self.idle_s:g} s",
                code="session_not_found",
            )
        return session

    def fail_if_expired(self, name: str, cause: str) -> None:
        """Its agent has come back, so the idle timeout cut its run short."""
        if (session := self._expired.get(name)) and session.error is None:
            session._fail(cause)

    def sweep(self) -> None:
        for session in self.sessions():
            self._expire(session)

    def shut(self) -> None:
        self._shut = HttpError(503, "the gateway is closed")
        for session in self.sessions():
            session._end(self._shut)

    def sessions(self) -> list[Session]:
        with self._lock:
            return list(self._open.values())

    def counts(self) -> dict[str, object]:
        with self._lock:
            sessions, counts, forks = list(self._open.values()), self._past.copy(), self._past_forks.copy()
        for session in sessions:
            counts["turns"] += session._tree.turns
            forks.update(session.forks)
        past = {name: counts[name] for name in ("closed", "expired", "turns")}
        return {"open": len(sessions), **past, "forks": dict(forks)}

    def _expire(self, session: Session) -> bool:
        if expired := session._idle_s() > self.idle_s:
            self._past["expired"] += 1
            self._expired[session.id] = session
            session.close()
        return expired

    def _forget(self, session: Session) -> None:
        self._loop.end_run(session._claims)
        forks = session.forks
        with self._lock:
            del self._open[session.id]
            self._past.update(closed=1, turns=session._tree.turns)
            self._past_forks.update(forks)

    def _key_of(self, name: str) -> str:
        return f"rs-{name}-{hmac.digest(self._secret, name.encode(), 'sha256').hex()[:32]}"
