"""One sender's end of the group that joins all senders to one engine."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import torch.distributed as dist
from torch import Tensor

from rollout.common.threads import spawn
from rollout.errors import SyncError
from rollout.sync.transports import monitor
from rollout.sync.transports.channel import Channel, plain_cause
from rollout.sync.transports.hub import get_large
from rollout.sync.transports.monitor import GO, SILENT_S, SYMPTOM, VERDICT, Order, PeerMonitor, PeerReport


class Link:
    """No method waits for another rank. A failure is recorded in `failure`, and ends the group for all its ranks.

    `names` has a name for each rank of the group.
    """

    def __init__(self, store: Any, channel: Channel, names: Sequence[str], timeout_s: float) -> None:
        self.channel = channel
        self.failure: SyncError | None = None
        self._store, self._timeout_s = store, timeout_s
        self._monitor = PeerMonitor(names)
        self._receivers = range(channel.senders, channel.size)
        self._reports = [monitor.report_key(rank) for rank in range(channel.size)]
        self._phase, self._goal = "join", 1
        """Each rank has finished this many exchanges once the phase is over."""
        self._beat = self._posted = self._done = self._orders = 0
        self._opening: Future[None] | None = None
        self._flying: deque[dist.Work] = deque()
        self._symptom: tuple[SyncError, float] | None = None
        self._progress: object = None
        self._deadline = 0.0
        if channel.rank == 0:
            empty = dict.fromkeys(self._reports, PeerReport().encode()) | {GO: "", VERDICT: "", SYMPTOM: ""}
            store.multi_set(list(empty), list(empty.values()))

    # Joining.

    def gathered(self) -> bool:
        return all(report.beat for report in self._monitor.reports)

    def open(self, address: str) -> None:
        self._store.set(GO, "1")
        own = self._store.clone()  # a store's client serves one call at a time
        self._posted, self._opening = 1, spawn("open", lambda: self.channel.open(own, address))

    # Sending.

    def begin(self, orders: Sequence[Order], rounds: int) -> None:
        self._phase, self._goal = "transfer", self._goal + rounds
        if self.channel.rank == 0:
            self._give([msgspec.msgpack.encode(order) for order in orders])

    def post(self, data: Tensor, sizes: Sequence[int]) -> None:
        try:
            if self._symptom is None:
                self._flying.append(self.channel.exchange(data, sizes))
                self._posted += 1
        except RuntimeError as error:
            self._broke(error)

    def landed(self, but: int = 0) -> bool:
        """Whether all but the last few exchanges have ended, or never will."""
        try:
            if self._opening is not None and self._opening.done():
                opening, self._opening = self._opening, None
                opening.result()
                self._done += 1
            while self._flying and self._flying[0].is_completed():
                self._flying.popleft().wait()  # a failed exchange counts as completed too
                self._done += 1
        except RuntimeError as error:
            self._broke(error)
        return self._symptom is not None or self._posted - self._done <= but

    def acknowledged(self) -> bool:
        """Whether this rank and every receiver have finished the phase."""
        self.landed()
        reports = self._monitor.reports
        return self._done >= self._goal and all(reports[rank].done >= self._goal for rank in self._receivers)

    def sums(self) -> list[bytes]:
        """Each receiver's checksums of the last transfer."""
        return [get_large(self._store, monitor.sums_key(rank)) for rank in self._receivers]

    # Watching.

    def refresh(self, awaited: bool) -> None:
        """Send a heartbeat, read the others', and judge them. The deadline runs only while it is `awaited`."""
        self._beat += 1
        self._store.set(
            self._reports[self.channel.rank], PeerReport(self._beat, self._posted, self._done).encode()
        )
        verdict, symptom, *raw = self._store.multi_get([VERDICT, SYMPTOM, *self._reports])
        now, reports = time.monotonic(), [PeerReport.decode(each) for each in raw]
        self._monitor.update(reports, now)
        progress = self._goal, self._posted, [(report.beat > 0, report.done) for report in reports]
        if progress != self._progress or not awaited:
            self._progress, self._deadline = progress, now + self._timeout_s
        if symptom and self._symptom is None:
            self._symptom = monitor.decode_failure(symptom), now
        if verdict:
            self.fail(monitor.decode_failure(verdict))
        elif self._symptom is not None:
            # A broken connection names no peer. A moment of heartbeats shows who is gone.
            if now - self._symptom[1] > SILENT_S:
                first = monitor.decode_failure(symptom) if symptom else self._symptom[0]
                peer, how = self._monitor.blame(self._goal, now, first.peer)
                self.fail(SyncError(f"{how} ({first.cause})", self._phase, peer))
        elif left := [i for i, report in enumerate(reports) if report.left and report.done < self._goal]:
            self.fail(SyncError("it left the group", self._phase, self._monitor.peers[left[0]]))
        elif now > self._deadline:
            peer, how = self._monitor.blame(self._goal, now)
            self.fail(SyncError(f"{how}: no progress for {self._timeout_s:g} s", self._phase, peer))

    def fail(self, failure: SyncError) -> None:
        """End the group. If another rank has already said why, that stands."""
        if self.failure is None:
            with contextlib.suppress(RuntimeError):
                verdict = self._store.compare_set(VERDICT, "", monitor.encode_failure(failure))
                failure = monitor.decode_failure(verdict)
            self.failure = failure
            self.close()

    def close(self) -> None:
        """This never blocks."""
        if self.channel.rank == 0:
            with contextlib.suppress(RuntimeError):
                self._give([b""] * len(self._receivers))
        self.channel.close()

    def _give(self, orders: Sequence[bytes]) -> None:
        keys = [monitor.order_key(self._orders, rank) for rank in self._receivers]
        self._orders += 1
        self._store.multi_set(keys, orders)

    def _broke(self, error: Exception) -> None:
        if self._symptom is None:
            symptom = SyncError(plain_cause(error), self._phase, self._monitor.peers[self.channel.rank])
            self._symptom = symptom, time.monotonic()
            self._store.compare_set(SYMPTOM, "", monitor.encode_failure(symptom))
