"""A receiver's membership of one group. No method blocks on the sender.

One thread talks to the sender's store. It notices a killed sender at once, and hangs on a frozen one, so
a second thread keeps the deadline. Any failure aborts the group, and the membership cannot be used again.
"""

from __future__ import annotations

import json
import socket
import threading
import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError
from rollout.sync.manifest import FORMAT
from rollout.sync.transports.channel import Channel, backstop, device_uuid, plain_cause
from rollout.sync.transports.monitor import BEAT_S, GO, SILENT_S, VERDICT, PeerReport, report_key


class GroupMember:
    """Joins the sender's group, reports this rank's progress, and fails when a deadline passes."""

    def __init__(self, invitation: Mapping[str, Any], rank: int, name: str, device: torch.device) -> None:
        if invitation.get("format") != FORMAT:
            raise SyncError("it runs another version of this package than the engines", "join", SENDER)
        self.name = name
        self.timeout_s: float = invitation["timeout_s"]
        self.channel = Channel(invitation["transport"], rank, invitation["size"], device, self.timeout_s)
        self.failure: SyncError | None = None
        self.posted = self.done = 0
        self._goal = 1  # the warm-up
        self._phase = "join"
        self._uuid = device_uuid(device)
        self._meeting: tuple[dist.Store, str] | None = None
        self._own_fault = False
        self._symptom: tuple[str, float] | None = None
        self._progress_at = self._heard_at = time.monotonic()
        self._lock = threading.Lock()
        self._news = threading.Event()
        spawn("store", lambda: self._talk(invitation))
        spawn("deadline", lambda: self._watch(1))

    def gathered(self) -> bool:
        """Whether every rank has reached the sender's store, so that `open` will be quick."""
        self.check()
        return self._meeting is not None

    def open(self) -> None:
        """Start to make the group. `joined` says when the warm-up broadcast is done."""
        assert self._meeting is not None
        meeting = self._meeting
        self.posted = 1

        def make() -> None:
            try:
                self.channel.open(*meeting)
            except RuntimeError as error:
                self.broke(error)
            else:
                self.advance()

        spawn("open", make)

    def joined(self) -> bool:
        self.check()
        return self.done > 0

    def check(self) -> None:
        if (failure := self.failure) is not None:
            raise SyncError(failure.cause, failure.phase, failure.peer)

    def expect(self, broadcasts: int) -> None:
        """Begin a transfer. Heartbeats and the deadline run until `advance` is called `broadcasts` times."""
        self.check()
        if self.done < self._goal:
            raise SyncError("its group is still busy", "transfer", self.name)
        self._progress_at = self._heard_at = time.monotonic()
        self._phase = "transfer"
        self._goal = goal = self.done + broadcasts
        self._news.set()
        spawn("deadline", lambda: self._watch(goal))

    def advance(self) -> None:
        self._progress_at = time.monotonic()
        self.done += 1
        if self.done == self._goal:
            self._news.set()

    def broke(self, error: Exception) -> None:
        """Record that the group failed. Any rank may be the cause, so the sender gets time to name it."""
        self._symptom = self._symptom or (plain_cause(error), time.monotonic())

    def fail(self, cause: str, phase: str) -> None:
        """Record that this rank failed, and tell the sender and the other ranks."""
        self._end(SyncError(cause, phase, self.name), own_fault=True)

    def close(self) -> None:
        self._end(SyncError("it left the group", self._phase, self.name))

    def _end(self, failure: SyncError, own_fault: bool = False) -> None:
        with self._lock:
            if self.failure is None:
                self._own_fault, self.failure = own_fault, failure
        self.channel.close()
        self._news.set()

    def _watch(self, goal: int) -> None:
        while self.failure is None and self.done < goal:
            now = time.monotonic()
            # A sender that still answers knows better who is late, so its deadline goes first.
            grace = 2 * SILENT_S if now - self._heard_at < min(SILENT_S, self.timeout_s / 2) else 0
            if self._symptom and now - self._symptom[1] > 2 * SILENT_S:
                self._end(SyncError(f"the group broke ({self._symptom[0]})", self._phase, SENDER))
            elif now - self._progress_at > self.timeout_s + grace:
                how = "it sent nothing" if grace else "it stopped answering"
                self._end(SyncError(f"{how}: no progress for {self.timeout_s:g} s", self._phase, SENDER))
            time.sleep(BEAT_S)

    def _talk(self, invitation: Mapping[str, Any]) -> None:
        try:
            self._converse(*self._call(invitation))
        except (OSError, RuntimeError) as error:
            self._end(SyncError(f"it is gone ({plain_cause(error)})", self._phase, SENDER))
        finally:
            self._meeting = None

    def _call(self, invitation: Mapping[str, Any]) -> tuple[dist.Store, str]:
        """Connect to the sender's store. Return it, and the local address that reaches it."""
        host, port = invitation["host"], invitation["port"]
        # torch retries a refused connection until its timeout, but the store was up before we were invited.
        with socket.create_connection((host, port), self.timeout_s) as probe:
            address = probe.getsockname()[0]
        store = dist.TCPStore(host, port, timeout=backstop(self.timeout_s))
        if not store.check([invitation["key"]]):
            raise ConnectionError(f"another store has taken port {port}")
        return store, address

    def _converse(self, store: dist.Store, address: str) -> None:
        beat = 0
        while True:
            self._news.clear()
            beat += 1
            failure, done = self.failure, self.done
            if failure is not None and self._own_fault:
                store.compare_set(VERDICT, "", json.dumps([failure.cause, failure.phase, failure.peer]))
            report = PeerReport(beat, self.posted, done, failure is not None, self._uuid)
            store.set(report_key(self.channel.rank), report.encode())
            if failure is not None:
                return
            if done >= self._goal:
                self._news.wait()
                continue
            go, verdict = store.multi_get([GO, VERDICT])
            self._heard_at = time.monotonic()
            if verdict:
                self._end(SyncError(*json.loads(verdict)))
            elif go and self._meeting is None:
                self._progress_at = self._heard_at
                self._meeting = store.clone(), address
            self._news.wait(BEAT_S)
