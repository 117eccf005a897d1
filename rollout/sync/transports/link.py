"""One sender's end of the group that joins all senders to one engine."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future

import msgspec
import torch.distributed as dist
from torch import Tensor

from rollout.common.threads import spawn
from rollout.errors import SyncError
from rollout.sync.transports import monitor
from rollout.sync.transports.channel import Channel, plain_cause
from rollout.sync.transports.hub import Store
from rollout.sync.transports.monitor import (
    CONNECT_SILENT_S,
    GO,
    SILENT_S,
    SYMPTOM,
    VERDICT,
    Order,
    PeerMonitor,
    PeerReport,
)


class Link:
    """No method waits for another rank. A failure is recorded in `failure`, and ends the group for all its ranks.

    `names` has a name for each rank of the group. The first sender watches them all, and gives the verdict. The
    other senders watch only the first, so that the hub's work grows with the ranks, and not with their square.
    """

    def __init__(self, store: Store, channel: Channel, names: Sequence[str], timeout_s: float) -> None:
        self.channel = channel
        self.failure: SyncError | None = None
        self._store, self._timeout_s = store, timeout_s
        self._leads, self._go = channel.rank == 0, False
        self._monitor = PeerMonitor(names if self._leads else names[:1])
        self._watched = PeerMonitor(names)
        """For `end_if_engine_lags`, which has a thread of its own."""
        self._name, self._receivers = names[channel.rank], range(channel.senders, channel.size)
        news = [GO, VERDICT, SYMPTOM, *map(monitor.report_key, range(len(self._monitor.peers)))]
        self.news_keys = [store.prefix + key for key in news]
        """What `hear` needs of the hub."""
        self._phase, self._goal = "join", 1
        """Each rank has finished this many exchanges once the phase is over."""
        self._beat = self._posted = self._done = self._orders = 0
        self._opening: Future[None] | None = None
        self._flying: deque[dist.Work] = deque()
        self._symptom: tuple[SyncError, float] | None = None
        self._first_symptom: bytes | None = None
        self._progress: object = None
        self._deadline = 0.0

    # Joining.

    def gathered(self) -> bool:
        """Whether it can be opened. The others open it when the first sender has."""
        return all(report.beat for report in self._monitor.reports) if self._leads else self._go

    def open(self, address: str) -> None:
        if self._leads:
            self._store.set(GO, "1")
        own = self._store.within("group").clone()
        self._posted, self._opening = 1, spawn("open", lambda: self.channel.open(own, address))

    # Sending.

    def begin(self, orders: Sequence[Order], rounds: int) -> None:
        self._phase, self._goal = "transfer", self._goal + rounds
        if self._leads:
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
        """Whether this rank has finished the phase, and for the first sender, every receiver too."""
        self.landed()
        receivers = self._monitor.reports[self.channel.senders :]
        return self._done >= self._goal and all(report.done >= self._goal for report in receivers)

    def sums(self) -> list[bytes]:
        """Take each receiver's checksums of the last transfer from the hub."""
        keys = list(map(monitor.sums_key, self._receivers))
        found = self._store.ask(get=keys)
        self._store.ask(put=dict.fromkeys(keys))
        return [each or b"" for each in found]

    # Watching.

    def heartbeat(self) -> tuple[str, bytes]:
        """This rank's next report, and its key in the hub."""
        self._beat += 1
        report = PeerReport(self._beat, self._posted, self._done)
        return self._store.prefix + monitor.report_key(self.channel.rank), report.encode()

    def hear(self, news: Sequence[bytes | None]) -> None:
        """Take in the values of `news_keys`."""
        go, verdict, self._first_symptom, *reports = news
        self._go, now = go is not None, time.monotonic()
        self._monitor.update(list(map(PeerReport.decode, reports)), now)
        if self._first_symptom and self._symptom is None:
            self._symptom = monitor.decode_failure(self._first_symptom), now
        if verdict:
            self.fail(monitor.decode_failure(verdict))

    def engine_lags(self) -> bool:
        return self._laggard(self._monitor) is not None

    def end_if_engine_lags(self) -> None:
        """For a watchdog, while the thread that sends is blocked. It asks the hub, and never the device."""
        ranks = range(self.channel.size)
        try:
            verdict, *reports = self._store.ask(get=[VERDICT, *map(monitor.report_key, ranks)])
        except RuntimeError as error:
            self.fail(SyncError(plain_cause(error), self._phase, self._watched.peers[0]))
            return
        self._watched.update(list(map(PeerReport.decode, reports)), time.monotonic())
        if verdict:
            self.fail(monitor.decode_failure(verdict))
        elif self._flying and (peer := self._laggard(self._watched)):
            self.fail(SyncError("it fell behind, while the trainer's GPU waited for it", self._phase, peer))

    def judge(self, awaited: bool) -> None:
        """End the group if what was heard calls for that. The deadline runs only while it is `awaited`."""
        now, reports = time.monotonic(), self._monitor.reports
        theirs = [(each.beat > 0, each.done) for each in reports] if self._leads else reports[0].beat
        if (progress := (self._goal, self._posted, theirs)) != self._progress or not awaited:
            self._progress, self._deadline = progress, now + self._timeout_s
        behind = [rank for rank, report in enumerate(reports) if report.done < self._goal]
        if self._symptom is not None:
            # A broken connection names no peer. A moment of heartbeats shows the first sender who is gone.
            if now - self._symptom[1] > (SILENT_S if self._leads else 3 * SILENT_S):
                first = (
                    monitor.decode_failure(self._first_symptom) if self._first_symptom else self._symptom[0]
                )
                self._blame(f" ({first.cause})", first.peer)
        elif left := [rank for rank in behind if reports[rank].left]:
            self.fail(SyncError("it left the group", self._phase, self._monitor.peers[left[0]]))
        elif now > self._deadline:
            self._blame(f": no progress for {self._timeout_s:g} s")
        elif self._holds_decoding() and any(self._monitor.silent(r, now, CONNECT_SILENT_S) for r in behind):
            self._blame(f": no heartbeat for {CONNECT_SILENT_S:g} s")

    def fail(self, failure: SyncError) -> None:
        """End the group. If another rank has already said why, that stands."""
        if self.failure is None:
            with contextlib.suppress(RuntimeError):
                (verdict,) = self._store.ask(offer={VERDICT: monitor.encode_failure(failure)}, get=[VERDICT])
                failure = monitor.decode_failure(verdict) if verdict else failure
            self.failure = failure
            self.close()

    def close(self) -> None:
        """This never blocks."""
        if self._leads:
            with contextlib.suppress(RuntimeError):
                self._give([b""] * len(self._receivers))
        self.channel.close()

    def _give(self, orders: Sequence[bytes]) -> None:
        keys = [monitor.order_key(self._orders, rank) for rank in self._receivers]
        self._orders += 1
        self._store.ask(put=dict(zip(keys, orders, strict=True)))

    def _laggard(self, seen: PeerMonitor) -> str | None:
        """A receiver that has left, has fallen silent, or has not posted the exchange that this rank waits for."""
        now = time.monotonic()
        for rank, report in list(enumerate(seen.reports))[self.channel.senders :]:
            if report.done < self._goal and (
                report.left or report.posted <= self._done or seen.silent(rank, now)
            ):
                return seen.peers[rank]
        return None

    def _holds_decoding(self) -> bool:
        return self._go and self._phase == "join" and self.channel.transport == "nccl"

    def _blame(self, detail: str, first_to_fail: str | None = None) -> None:
        peer, how = self._monitor.blame(self._goal, time.monotonic(), first_to_fail)
        self.fail(SyncError(how + detail, self._phase, peer))

    def _broke(self, error: Exception) -> None:
        if self._symptom is None:
            symptom = SyncError(plain_cause(error), self._phase, self._name)
            self._symptom = symptom, time.monotonic()
            self._store.ask(offer={SYMPTOM: monitor.encode_failure(symptom)})
