"""A receiver's membership of one group. No method blocks on a sender.

One thread talks to the hub. It notices a killed sender at once, and hangs on a frozen one, so a second thread
keeps the deadline. Any failure aborts the group, and the membership cannot be used again.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line
from rollout.sync.manifest import FORMAT
from rollout.sync.transports import monitor
from rollout.sync.transports.channel import Channel, plain_cause
from rollout.sync.transports.hub import Address, call_hub, get_large, put_large
from rollout.sync.transports.monitor import BEAT_S, GO, SILENT_S, SYMPTOM, VERDICT, Order, PeerReport

OnOrder = Callable[["GroupMember", Order, Callable[[], bytes]], None]
"""Starts to receive, and calls `expect`. Its last argument fetches the order's schedule."""

_IDLE = timedelta(days=20)
"""torch counts a wait in milliseconds, in 31 bits."""


class GroupMember:
    """Joins a group, takes its orders, reports this rank's progress, and fails when a deadline passes.

    If `paced`, the caller must `open` it. Otherwise it opens by itself.
    """

    def __init__(
        self,
        invitation: Mapping[str, Any],
        receiver: int,
        name: str,
        device: torch.device,
        on_order: OnOrder,
        paced: bool = False,
    ) -> None:
        if invitation.get("format") != FORMAT:
            raise SyncError("it runs another version of this package than the engines", "join", SENDER)
        self.name, self.paced = name, paced
        self.timeout_s: float = invitation["timeout_s"]
        transport, senders, size = (invitation[key] for key in ("transport", "senders", "size"))
        self.channel = Channel(transport, senders + receiver, senders, size, device, self.timeout_s)
        self.failure: SyncError | None = None
        self.posted = self.done = 0
        self._sender: str = invitation["sender"]
        self._on_order = on_order
        self._goal = 1  # the warm-up
        self._phase = "join"
        self._meeting: tuple[dist.Store, str] | None = None
        self._sums: bytes | None = None
        self._own_fault = False
        self._symptom: tuple[SyncError, float] | None = None
        self._progress_at = self._heard_at = time.monotonic()
        self._beat = 0
        self._lock = threading.Lock()
        self._news = threading.Event()
        spawn("store", lambda: self._talk(invitation))
        spawn("deadline", lambda: self._watch(1))

    def gathered(self) -> bool:
        """Whether every rank has reached the hub and the senders are ready, so that `open` will be quick."""
        self.check()
        return self._meeting is not None

    def open(self) -> None:
        """Start to make the group. `joined` says when the warm-up is done."""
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

    def expect(self, exchanges: int) -> None:
        """Begin a transfer. Heartbeats and the deadline run until `advance` is called `exchanges` times."""
        self._progress_at = self._heard_at = time.monotonic()
        self._phase = "transfer"
        self._goal = goal = self.done + exchanges
        spawn("deadline", lambda: self._watch(goal))

    def advance(self, sums: bytes | None = None) -> None:
        """Count one exchange. The last of a transfer brings the checksums of what arrived."""
        self._progress_at, self._sums = time.monotonic(), sums
        self.done += 1
        if self.done == self._goal:
            self._news.set()

    def broke(self, error: Exception) -> None:
        """Record that the group failed. Any rank may be the cause, so the senders get time to name it."""
        self._symptom = self._symptom or (
            SyncError(plain_cause(error), self._phase, self.name),
            time.monotonic(),
        )
        self._news.set()

    def fail(self, cause: str, phase: str) -> None:
        """Record that this rank failed, and tell the other ranks."""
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
            answers = now - self._heard_at < min(SILENT_S, self.timeout_s / 2)
            if self._symptom and now - self._symptom[1] > 3 * SILENT_S:  # no verdict has come
                cause = f"the group broke ({self._symptom[0].cause})"
                self._end(SyncError(cause, self._phase, self.name if answers else self._sender), answers)
            elif now - self._progress_at > self.timeout_s:
                how = "it sent nothing" if answers else "it stopped answering"
                self._end(
                    SyncError(f"{how}: no progress for {self.timeout_s:g} s", self._phase, self._sender)
                )
            time.sleep(BEAT_S)

    def _talk(self, invitation: Mapping[str, Any]) -> None:
        try:
            hub, address = call_hub(Address(*invitation["hub"]), self.timeout_s)
            store, orders = dist.PrefixStore(invitation["group"], hub), 0
            while self._report_until_done(store, address):
                self._take_order(hub, store, monitor.order_key(orders, self.channel.rank))
                orders += 1
        except (OSError, RuntimeError) as error:
            self._end(SyncError(f"it is gone ({plain_cause(error)})", self._phase, self._sender))
        finally:
            self._meeting = None

    def _take_order(self, hub: dist.Store, store: dist.Store, key: str) -> None:
        store.wait([key], _IDLE)
        raw, verdict = store.multi_get([key, VERDICT])
        store.delete_key(key)
        if verdict or not raw:
            closed = SyncError("it closed the group", "transfer", self._sender)
            self._end(monitor.decode_failure(verdict) if verdict else closed)
        elif self.failure is None:
            try:
                order = msgspec.msgpack.decode(raw, type=Order)
                self._on_order(self, order, partial(get_large, hub, order.schedule))
            except SyncError as error:
                self.fail(error.cause, error.phase)
            except Exception as error:  # noqa: BLE001 - reported to the senders
                self.fail(one_line(error), "transfer")

    def _report_until_done(self, store: dist.Store, address: str) -> bool:
        """Returns False after a failure."""
        rank, pulse = self.channel.rank, b""
        while True:
            self._news.clear()
            self._beat += 1
            failure, done = self.failure, self.done
            if failure is not None and self._own_fault:
                store.compare_set(VERDICT, "", monitor.encode_failure(failure))
            if self._symptom is not None:
                store.compare_set(SYMPTOM, "", monitor.encode_failure(self._symptom[0]))
            if done >= self._goal and self._sums is not None:
                put_large(store, monitor.sums_key(rank), self._sums)
            report = PeerReport(self._beat, self.posted, done, failure is not None)
            store.set(monitor.report_key(rank), report.encode())
            if failure is not None or done >= self._goal:
                return failure is None
            go, verdict, latest = store.multi_get([GO, VERDICT, monitor.report_key(0)])
            self._heard_at = time.monotonic()
            if pulse != (pulse := latest):  # it may be waiting for another engine, under its own deadline
                self._progress_at = self._heard_at
            if verdict:
                self._end(monitor.decode_failure(verdict))
            elif go and self._meeting is None:
                self._meeting = store.clone(), address
                if not self.paced:
                    self.open()
            self._news.wait(BEAT_S)
