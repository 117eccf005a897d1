"""The sessions of a `rollout gateway` in another process, for a stream. `rollout.protocol.gateway` has the messages."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import requests
from requests.adapters import HTTPAdapter

from rollout.client.agent_run import AgentRun, Run, failed_run
from rollout.client.loop import ServiceInfo
from rollout.client.run_claims import RunClaims
from rollout.common.version import VERSION
from rollout.errors import InputError, RolloutError, ServiceError, one_line
from rollout.prompts.history import History
from rollout.protocol.activity import Activity
from rollout.protocol.gateway import KEY_VARIABLE, Ending, Hello, Lease, NewGroup, News, Result
from rollout.sampling import Sampling
from rollout.storage.rows import as_json, from_message
from rollout.types import Trajectory

log = logging.getLogger(__name__)
_CONNECT_S, _SILENCE_S = 10.0, 60.0
_CONNECTIONS = 16


class _TooLarge(InputError):
    """The body is past the gateway's `max_body_bytes`."""


class _ReportedWaits(RunClaims):
    """The gateway's client holds the run's claims, and says how long it has waited."""

    report = (0.0, False, 0.0)
    """The seconds, whether it still waits, and when that was heard."""

    def waited_s(self, now: float) -> float:
        waited_s, is_waiting, heard_at = self.report
        return waited_s + is_waiting * (now - heard_at)


class RemoteSession(AgentRun):
    """An agent's stand-in for a `Session`. `error`, `forks`, `trajectories` and `reward_turn` ask over HTTP."""

    def __init__(
        self, gateway: RemoteGateway, opening: dict[str, Any], metadata: Mapping[str, Any], model: str
    ) -> None:
        self._waits = _ReportedWaits(opening["priority"], 0)
        indices = opening["prompt_index"], opening["sample_index"]
        super().__init__(gateway.service.codec, *indices, metadata, self._waits)
        self.id, self.model, self.api_key = self.run_id, model, ""
        self.base_url = f"{gateway.url}/sessions/{self.id}/v1"
        self._gateway, self._opening = gateway, opening
        self._lost: str | None = None
        """Why the gateway cannot be asked for its result."""
        self._result: Result | None = None

    @property
    def error(self) -> str | None:
        if self._result:
            return self._result.service_error
        return self._lost or self._describe().get("error", self._lost)

    @property
    def forks(self) -> dict[str, int]:
        return self._result.forks if self._result else self._describe().get("forks", {})

    def trajectories(self) -> list[Trajectory]:
        result = self._result or msgspec.msgpack.decode(self._ask("GET", "/result"), type=Result)
        return self._labelled(result)

    def _labelled(self, result: Result) -> list[Trajectory]:
        """The metadata stays in this process, since JSON would change it."""
        is_sound = result.service_error is None and result.error is None
        return [each._replace(**self._labels(is_sound)) for each in from_message(result.rows)]

    def _describe(self) -> dict[str, Any]:
        with contextlib.suppress(ServiceError):
            return dict(msgspec.json.decode(self._ask("GET", "")))
        return {}

    def _reward_turn(self, reward: float) -> bool:
        self._ask("PATCH", "", {"turn_reward": reward})
        return True

    def _ask(self, method: str, path: str, body: Any = None) -> bytes:
        """An agent may catch what this raises, so the run keeps the cause."""
        try:
            if self._lost:
                raise ServiceError(self._lost)
            return self._gateway.request(method, f"/sessions/{self.id}{path}", body).content
        except ServiceError as error:
            self._lost = self._lost or str(error)
            raise

    def _close(self, timed_out: bool = False) -> None:
        self._gateway.forget(self)

    def _conclude(self, error: str | None, reward: Any, timed_out: bool) -> Run:
        error, is_open = self._take_result(reward) or error, self._gateway.holds(self)
        self._close()
        cause = (self._lost or error or "").encode(errors="backslashreplace").decode() or None
        try:
            if is_open:
                result = self._end(Ending(cause, timed_out, self.rewards))
                result.service_error = self._lost or result.service_error
                self._result, self._has_bad_prompt = result, result.has_bad_prompt
                if result.error is not None:
                    return failed_run(self._labelled(result), result.forks, result.error)
                return Run(self._labelled(result), self.reward, result.forks, None, timed_out, self.rewards)
        except RolloutError as failure:
            self._lost = self._lost or str(failure)
        self._lost = self._lost or "its stream's connection to the gateway has ended"
        self._gateway.abandon(self)
        return failed_run([self._blank()], {}, self._lost)

    def _end(self, ending: Ending) -> Result:
        """Only a record needs the metadata, so a run is not lost for the size of that."""
        post = functools.partial(self._gateway.request, "POST", f"/sessions/{self.id}/end")
        labels = {str(key): as_json(value) for key, value in self.metadata.items() if self._gateway.record}
        try:
            reply = post(msgspec.structs.replace(ending, metadata=json.dumps(labels)))
        except _TooLarge as error:
            log.warning("run %s is recorded without its metadata: %s", self.run_id, error)
            reply = post(ending)
        try:
            return msgspec.msgpack.decode(reply.content, type=Result)
        except msgspec.DecodeError:
            raise ServiceError(f"{self._gateway.url} does not answer as a `rollout gateway` does") from None


@dataclass(frozen=True)
class RemoteRun:
    """A session, with the calls that start and end its agent."""

    session: RemoteSession
    start: Callable[[], None]
    stop: Callable[[str], None]


class RemoteGateway:
    """One stream's connection to a gateway. If that breaks, its runs fail, and the next group connects again."""

    def __init__(self, service: ServiceInfo, url: str, key: str | None) -> None:
        if not re.fullmatch(r"https?://[^\s/?#]+(/[^\s?#]*)?", url.strip()):
            raise InputError(f"gateway must be a Gateway, or a URL such as http://host:8000, not {url!r:.80}")
        key = os.environ.get(KEY_VARIABLE) if key is None else key
        if not isinstance(key, str) or not key.strip() or not key.isascii():
            raise InputError(f"a gateway's URL needs its key, as gateway_key or ${KEY_VARIABLE}")
        self.service, self.url = service, url.strip().rstrip("/").removesuffix("/v1")
        self._http = requests.Session()
        self._http.trust_env, self._http.headers["authorization"] = False, f"Bearer {key.strip()}"
        self._http.mount(self.url, HTTPAdapter(pool_maxsize=_CONNECTIONS))
        self._connections = threading.Semaphore(_CONNECTIONS)
        self._runs: dict[str, RemoteRun] = {}
        self._abandoned: list[str] = []
        """Sessions that ended here and may still be open there. The next group names them."""
        self._lock = threading.Lock()
        """So that no run is added to a lease that has just ended."""
        self._lease: str | None = None
        self._failure = (0.0, "")
        """Until when the gateway is taken to be out of reach, and why."""
        self._closed, self.activity = False, Activity()
        lease = self._connect()
        self.max_sessions, self.record = lease.max_sessions, Path(lease.record) if lease.record else None

    def session(
        self, *, metadata: Mapping[str, Any], sampling: Sampling, history: History | None, **labels: int
    ) -> RemoteSession:
        """The gateway hears of it in `when_room`."""
        opening = {"sampling": sampling.model_dump(mode="json", exclude_unset=True), "history": history}
        model = sampling.adapter or self.service.launch.config.model
        return RemoteSession(self, opening | labels, metadata, model)

    def when_room(self, runs: Sequence[RemoteRun], min_version: int) -> None:
        """Open a group's sessions. Each agent starts once an engine has room for it."""
        abandoned = self._abandoned[:]
        group = NewGroup(min_version, {run.session.id: run.session._opening for run in runs}, abandoned)
        try:
            if time.monotonic() < self._failure[0]:  # or each group would wait for a gateway that hangs
                raise ServiceError(self._failure[1])
            with self._lock:
                lease = self._lease or self._connect().id
                self._runs.update((run.session.id, run) for run in runs)
            self.request("POST", f"/streams/{lease}/groups", group)
            del self._abandoned[: len(abandoned)]
        except RolloutError as error:
            self._lose(runs, str(error))

    def holds(self, session: RemoteSession) -> bool:
        return session.id in self._runs

    def forget(self, session: RemoteSession) -> None:
        self._runs.pop(session.id, None)

    def abandon(self, session: RemoteSession) -> None:
        if self._lease:
            self._abandoned.append(session.id)

    def close(self) -> None:
        """The connection ends with its next line, and the gateway then closes the sessions."""
        self._closed, self._runs = True, {}

    def request(self, method: str, path: str, body: Any = None, *, stream: bool = False) -> requests.Response:
        data, earlier = None if body is None else msgspec.json.encode(body), self._failure
        with self._connections:
            # Or those in line for a gateway that hangs would each wait for it, one after another.
            if self._failure is not earlier and time.monotonic() < self._failure[0]:
                raise ServiceError(self._failure[1])
            began = time.monotonic()
            try:
                reply = self._http.request(
                    method, self.url + path, data=data, stream=stream, timeout=(_CONNECT_S, _SILENCE_S)
                )
                if reply.ok:
                    return reply
                cause = f"it answered {reply.status_code}, and is no `rollout gateway`"
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    cause = reply.json()["error"]["message"]
            except requests.RequestException as error:
                cause = f"the gateway at {self.url} does not answer: {one_line(error):.300}"
                self._failure = 2 * time.monotonic() - began, cause
                raise ServiceError(cause) from None
        kind = InputError if reply.status_code in (400, 401, 403, 409) else ServiceError
        raise (_TooLarge if reply.status_code == 413 else kind)(f"the gateway at {self.url}: {cause}")

    def _connect(self) -> Lease:
        reply = self.request("POST", "/streams", Hello(VERSION, self.service.launch.service_id), stream=True)
        lines = reply.iter_lines(1 << 16)
        try:
            lease = msgspec.json.decode(next(lines), type=Lease)
        except (StopIteration, msgspec.DecodeError, requests.RequestException):
            reply.close()
            raise ServiceError(f"{self.url} does not answer as a `rollout gateway` does") from None
        self._lease = lease.id
        threading.Thread(target=self._listen, args=(reply, lines), name="rollout-lease", daemon=True).start()
        return lease

    def _listen(self, reply: requests.Response, lines: Iterator[bytes]) -> None:
        cause, connection = "was closed", socket.socket(fileno=os.dup(reply.raw.fileno()))
        try:
            for line in filter(None, lines):
                if self._closed:
                    return
                self._hear(msgspec.json.decode(line, type=News))
        except (msgspec.DecodeError, requests.RequestException) as error:
            cause = f"has gone: {one_line(error):.300}"
        finally:
            # A forked child, such as a DataLoader's worker, has the socket too, so closing it would not end it.
            with connection, contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            reply.close()
        with self._lock:
            runs, self._lease = list(self._runs.values()), None
        self._lose(runs, f"the gateway at {self.url} {cause}")

    def _hear(self, news: News) -> None:
        self.activity = news.activity
        for name, wait in news.waited.items():
            if run := self._runs.get(name):
                run.session._waits.report = (*wait, time.monotonic())
        for name, key in news.keys.items():
            if run := self._runs.get(name):
                run.session.api_key = key
                run.start()

    def _lose(self, runs: Sequence[RemoteRun], cause: str) -> None:
        for run in runs:
            run.session._lost = run.session._lost or cause
            self.forget(run.session)
            run.stop(cause)
