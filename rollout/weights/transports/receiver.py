"""A receiver's membership of one group. No method blocks on a sender.

One thread talks to the store. It notices a killed sender at once, and hangs on a frozen one, so a second thread
keeps the deadline. Any failure aborts the group, and the membership cannot be used again.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec
import torch

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line
from rollout.protocol.manifest import FORMAT
from rollout.weights.transports import monitor
from rollout.weights.transports.group import TransferGroup, backstop, plain_cause
from rollout.weights.transports.monitor import (
    CHECK_S,
    CONNECT_SILENT_S,
    GO,
    SILENT_S,
    SYMPTOM,
    VERDICT,
    PeerReport,
    TransferHeader,
)
from rollout.weights.transports.rendezvous import Address, RendezvousStore

OnHeader = Callable[["ReceiverEndpoint", TransferHeader, Callable[[], bytes]], None]
"""Starts to receive, and calls `expect`. Its last argument fetches the order's schedule."""


class ReceiverEndpoint:
    """Joins a group, takes its orders, reports this rank's progress, and fails when a deadline passes.

    The caller must `open` an NCCL group. The others open by themselves. `paced` is for the `ReceiveLoop`, and
    `blocked_s` is the longest that an NCCL transfer may keep the engine from decoding.
    """

    def __init__(
        self,
        invitation: Mapping[str, Any],
        receiver: int,
        name: str,
        device: torch.device,
        on_header: OnHeader,
        paced: bool = False,
        blocked_s: float = math.inf,
    ) -> None:
        if invitation.get("format") != FORMAT:
            raise SyncError("it runs another version of this package than the engines", "join", SENDER)
        self.name, self.paced, self.opens_itself = name, paced, invitation["transport"] != "nccl"
        self.timeout_s: float = invitation["timeout_s"]
        transport, senders, size = (invitation[key] for key in ("transport", "senders", "size"))
        self.group = TransferGroup(transport, senders + receiver, senders, size, device, self.timeout_s)
        self.failure: SyncError | None = None
        self.posted = self.done = 0
        self._sender: str = invitation["sender"]
        self._on_header = on_header
        self._goal = 1  # the warm-up
        self._phase = "join"
        self._meeting: tuple[RendezvousStore, str] | None = None
        self._sums: bytes | None = None
        self._own_fault = False
        self._symptom: tuple[SyncError, float] | None = None
        self._progress_at = self._heard_at = time.monotonic()
        self._beat, self._decode_by = 0, math.inf
        self._blocked_s = blocked_s if transport == "nccl" else math.inf
        self._lock = threading.Lock()
        self._news = threading.Event()
        spawn("store", lambda: self._talk(invitation))
        spawn("deadline", lambda: self._watch(1))

    def gathered(self) -> bool:
        """Whether every rank has reached the store and the senders are ready, so that `open` will be quick."""
        self.check()
        return self._meeting is not None

    def open(self) -> None:
        """Start to make the group. `joined` says when the warm-up is done."""
        assert self._meeting is not None
        meeting = self._meeting
        self.posted = 1

        def make() -> None:
            try:
                self.group.open(*meeting)
            except RuntimeError as error:
                self.broke(error)
            except Exception as error:  # noqa: BLE001 - such as bindings that cannot be imported
                self.fail(one_line(error), "join")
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
        self._phase, self._decode_by = "transfer", math.inf
        self._goal = goal = self.done + exchanges
        spawn("deadline", lambda: self._watch(goal))

    def between_steps(self) -> None:
        """Note that the engine still decodes. If neither it nor the transfer moves for `blocked_s`, the group ends.

        Decoding does not wait for NCCL's kernels, except in a call that waits for the whole device, such as the
        first load of a kernel. Only an abort can end that wait before the senders do.
        """
        self._decode_by = time.monotonic() + self._blocked_s

    def advance(self, sums: bytes | None = None) -> None:
        """Count one exchange. The last of a transfer brings the checksums of what arrived."""
        self._progress_at, self._sums = time.monotonic(), sums
        self._decode_by = max(self._decode_by, self._progress_at + self._blocked_s)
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
            self.group.close()
        self._news.set()

    def _watch(self, goal: int) -> None:
        while self.failure is None and self.done < goal:
            now = time.monotonic()
            answers = now - self._heard_at < min(SILENT_S, self.timeout_s / 2)
            if self._symptom and now - self._symptom[1] > 3 * SILENT_S:  # no verdict has come
                cause = f"the group broke ({self._symptom[0].cause})"
                self._end(SyncError(cause, self._phase, self.name if answers else self._sender), answers)
            elif now - self._progress_at > (patience_s := self._silence_allowed()):
                how = "it sent nothing" if answers else "it stopped answering"
                self._end(SyncError(f"{how}: no progress for {patience_s:g} s", self._phase, self._sender))
            elif now > self._decode_by and self.posted > self.done:
                cause = (
                    f"it sent nothing for {self._blocked_s:g} s, while decoding waited behind the transfer"
                )
                self._end(SyncError(cause, self._phase, self._sender))
            time.sleep(CHECK_S)

    def _silence_allowed(self) -> float:
        holds_decoding = not self.opens_itself and self._phase == "join" and self.posted
        return min(self.timeout_s, CONNECT_SILENT_S) if holds_decoding else self.timeout_s

    def _talk(self, invitation: Mapping[str, Any]) -> None:
        try:
            server = RendezvousStore.connect(
                Address(*invitation["store"]), backstop(self.timeout_s).total_seconds()
            )
            store, orders = server.within(invitation["group"]), 0
            while self._report_until_done(store):
                self._take_order(server, store, monitor.order_key(orders, self.group.rank))
                orders += 1
        except RuntimeError as error:
            self._end(SyncError(f"it is gone ({plain_cause(error)})", self._phase, self._sender))
        finally:
            self._meeting = None

    def _take_order(self, server: RendezvousStore, store: RendezvousStore, key: str) -> None:
        raw, verdict = store.ask(get=[key, VERDICT], wait_s=None)
        store.delete_key(key)
        if verdict or not raw:
            closed = SyncError("it closed the group", "transfer", self._sender)
            self._end(monitor.decode_failure(verdict) if verdict else closed)
        elif self.failure is None:
            try:
                header = msgspec.msgpack.decode(raw, type=TransferHeader)
                self._on_header(self, header, partial(server.get, header.schedule))
            except SyncError as error:
                self.fail(error.cause, error.phase)
            except Exception as error:  # noqa: BLE001 - reported to the senders
                self.fail(one_line(error), "transfer")

    def _report_until_done(self, store: RendezvousStore) -> bool:
        """Returns False after a failure."""
        rank, beat_s, pulse = self.group.rank, monitor.beat_s(self.timeout_s), None
        while True:
            self._news.clear()
            self._beat += 1
            failure, done = self.failure, self.done
            put = {
                monitor.report_key(rank): PeerReport(self._beat, self.posted, done, bool(failure)).encode()
            }
            if done >= self._goal and self._sums is not None:
                put[monitor.sums_key(rank)] = self._sums
            faults = {
                VERDICT: failure if self._own_fault else None,
                SYMPTOM: self._symptom and self._symptom[0],
            }
            offer = {key: monitor.encode_failure(fault) for key, fault in faults.items() if fault}
            early = self._meeting is None and failure is None  # so it waits in the store, for the word to go
            go, verdict, latest = store.ask(put, offer, [GO, VERDICT, monitor.report_key(0)], early * beat_s)
            if failure is not None or done >= self._goal:
                return failure is None
            self._heard_at = time.monotonic()
            if pulse != (pulse := latest):  # it may be waiting for another engine, under its own deadline
                self._progress_at = self._heard_at
            if verdict:
                self._end(monitor.decode_failure(verdict))
            elif go and self._meeting is None:
                self._meeting = store.within("group").clone(), store.connection.local_host
                if self.opens_itself:
                    self.open()
            if not early:
                self._news.wait(beat_s)
