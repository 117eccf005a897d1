"""A sending rank's groups. It has one with each engine, and goes on with the others when one fails."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line
from rollout.protocol.manifest import FORMAT, Transport
from rollout.weights.transports import monitor
from rollout.weights.transports.group import TransferGroup, backstop, plain_cause
from rollout.weights.transports.monitor import (
    CONNECT_SILENT_S,
    GO,
    SILENT_S,
    SYMPTOM,
    VERDICT,
    PeerMonitor,
    PeerReport,
    TransferHeader,
    beat_s,
)
from rollout.weights.transports.rendezvous import Address, RendezvousLost, RendezvousStore

Check = Callable[[], Mapping[str, SyncError]]
"""Called often. It may raise, and returns the engines that are known to have failed."""
_LONGEST_NAP_S = 0.002
_HOST_NAP_S = 0.001
"""A CPU sender that looked more often would take time from the receiver that it waits for."""


class SenderEndpoint:
    """One sender's end of the group that joins all senders to one engine.

    No method waits for another rank. A failure is recorded in `failure`, and ends the group for all its ranks.

    `names` has a name for each rank of the group. The first sender watches them all, and gives the verdict. The
    other senders watch only the first, so that the store's work grows with the ranks, and not with their square.
    """

    def __init__(
        self, store: RendezvousStore, group: TransferGroup, names: Sequence[str], timeout_s: float
    ) -> None:
        self.group = group
        self.failure: SyncError | None = None
        self._store, self._timeout_s = store, timeout_s
        self._leads, self._go = group.rank == 0, False
        self._monitor = PeerMonitor(names if self._leads else names[:1])
        self._watched = PeerMonitor(names)
        """For `end_if_engine_lags`, which has a thread of its own."""
        self._name, self._receivers = names[group.rank], range(group.senders, group.size)
        news = [GO, VERDICT, SYMPTOM, *map(monitor.report_key, range(len(self._monitor.peers)))]
        self.news_keys = [store.prefix + key for key in news]
        """What `hear` needs of the store."""
        self._phase, self._goal = "join", 1
        """Each rank has finished this many exchanges once the phase is over."""
        self._beat = self._posted = self._done = self._orders = 0
        self._opening: Future[None] | None = None
        self._flying: deque[dist.Work] = deque()
        self._symptom: SyncError | None = None
        self._silent_since: float | None = None
        """The first news after the symptom. A rank that died before it can have no later heartbeat."""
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
        self._posted, self._opening = 1, spawn("open", lambda: self.group.open(own, address))

    # Sending.

    def begin(self, orders: Sequence[TransferHeader], rounds: int) -> None:
        self._phase, self._goal = "transfer", self._goal + rounds
        if self._leads:
            self._give([msgspec.msgpack.encode(header) for header in orders])

    def post(self, data: Tensor, sizes: Sequence[int]) -> None:
        try:
            if self._symptom is None:
                self._flying.append(self.group.exchange(data, sizes))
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
        receivers = self._monitor.reports[self.group.senders :]
        return self._done >= self._goal and all(report.done >= self._goal for report in receivers)

    def sums(self) -> list[bytes]:
        """Take each receiver's checksums of the last transfer from the store."""
        keys = list(map(monitor.sums_key, self._receivers))
        found = self._store.ask(get=keys)
        self._store.ask(put=dict.fromkeys(keys))
        return [each or b"" for each in found]

    # Watching.

    def heartbeat(self) -> tuple[str, bytes]:
        """This rank's next report, and its key in the store."""
        self._beat += 1
        report = PeerReport(self._beat, self._posted, self._done)
        return self._store.prefix + monitor.report_key(self.group.rank), report.encode()

    def hear(self, news: Sequence[bytes | None]) -> None:
        """Take in the values of `news_keys`."""
        go, verdict, self._first_symptom, *reports = news
        self._go, now = go is not None, time.monotonic()
        self._monitor.update(list(map(PeerReport.decode, reports)), now)
        if self._first_symptom and self._symptom is None:
            self._symptom = monitor.decode_failure(self._first_symptom)
        if self._symptom is not None and self._silent_since is None:
            self._silent_since = now
        if verdict:
            self.fail(monitor.decode_failure(verdict))

    def engine_lags(self) -> bool:
        return self._laggard(self._monitor) is not None

    def end_if_engine_lags(self) -> None:
        """For a watchdog, while the thread that sends is blocked. It asks the store, and never the device."""
        ranks = range(self.group.size)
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
            if now - (self._silent_since or now) > (SILENT_S if self._leads else 3 * SILENT_S):
                first = monitor.decode_failure(self._first_symptom) if self._first_symptom else self._symptom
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
        self.group.close()

    def _give(self, orders: Sequence[bytes]) -> None:
        keys = [monitor.order_key(self._orders, rank) for rank in self._receivers]
        self._orders += 1
        self._store.ask(put=dict(zip(keys, orders, strict=True)))

    def _laggard(self, seen: PeerMonitor) -> str | None:
        """A receiver that has left, has fallen silent, or has not posted the exchange that this rank waits for."""
        now = time.monotonic()
        for rank, report in list(enumerate(seen.reports))[self.group.senders :]:
            if report.done < self._goal and (
                report.left or report.posted <= self._done or seen.silent(rank, now)
            ):
                return seen.peers[rank]
        return None

    def _holds_decoding(self) -> bool:
        return self._go and self._phase == "join" and self.group.transport == "nccl"

    def _blame(self, detail: str, first_to_fail: str | None = None) -> None:
        peer, how = self._monitor.blame(self._goal, time.monotonic(), first_to_fail)
        self.fail(SyncError(how + detail, self._phase, peer))

    def _broke(self, error: Exception) -> None:
        if self._symptom is None:
            symptom = SyncError(plain_cause(error), self._phase, self._name)
            self._symptom = symptom
            self._store.ask(offer={SYMPTOM: monitor.encode_failure(symptom)})


class SenderGroups:
    """Rank `rank` of `senders`. All of them make the same calls, and the first leads in `invite`."""

    def __init__(
        self,
        server: Address,
        rank: int,
        senders: int,
        device: torch.device,
        timeout_s: float,
        name: str = SENDER,
    ) -> None:
        self.server, self.rank, self.senders, self.device = server, rank, senders, device
        self.endpoints: dict[str, SenderEndpoint] = {}
        """By engine."""
        self._timeout_s, self._name = timeout_s, name
        self._refreshed_at = 0.0
        self._shortest_nap_s = _HOST_NAP_S if device.type == "cpu" else 0.0
        try:
            self.store = RendezvousStore.connect(server, backstop(timeout_s).total_seconds())
        except RuntimeError as error:
            cause = f"cannot reach the first rank at {server.host}:{server.port}: {plain_cause(error)}"
            raise SyncError(cause, "join", self._names()[rank]) from None

    @property
    def failures(self) -> dict[str, SyncError]:
        return {engine: endpoint.failure for engine, endpoint in self.endpoints.items() if endpoint.failure}

    def invite(self, engine: str, receivers: Sequence[str], transport: Transport, key: str) -> dict[str, Any]:
        """Replace the endpoint for an engine, and return what its ranks need to join. `key` must be new."""
        self.drop([engine])
        names, prefix = [*self._names(), *receivers], f"{key}/{engine}"
        group = TransferGroup(transport, self.rank, self.senders, len(names), self.device, self._timeout_s)
        self.endpoints[engine] = SenderEndpoint(self.store.within(prefix), group, names, self._timeout_s)
        return {
            "format": FORMAT,
            "store": list(self.server),
            "group": prefix,
            "sender": self._name,
            "senders": self.senders,
            "size": len(names),
            "transport": transport,
            "timeout_s": self._timeout_s,
        }

    def connect(self, engines: Iterable[str], check: Check) -> None:
        """Make the groups. NCCL's are made one at a time, so that a hung one holds up one engine at most."""
        endpoints = [self.endpoints[engine] for engine in engines]
        with self._phase("join"):
            if self.rank == 0:
                self._until(SenderEndpoint.gathered, endpoints, check, eager=True)
            alone = any(endpoint.group.transport == "nccl" for endpoint in endpoints)
            for wave in [[endpoint] for endpoint in endpoints] if alone else [endpoints]:
                self._until(SenderEndpoint.gathered, wave, check, eager=True)
                for endpoint in wave:
                    if endpoint.failure is None:
                        endpoint.open(self.store.connection.local_host)
                self._finish(wave, check)

    def send(
        self,
        engines: Iterable[str],
        orders: Sequence[TransferHeader],
        sizes: Sequence[Sequence[int]],
        data_of: Callable[[int], Tensor],
        check: Check,
    ) -> None:
        """Send each round to the engines, and wait until they have checksummed all. It ends early if all fail.

        `data_of` may reuse the memory of the round before the last.
        """
        endpoints = [endpoint for engine in engines if (endpoint := self.endpoints[engine]).failure is None]
        with self._phase("transfer"), self._watchdog(endpoints):
            for endpoint in endpoints:
                endpoint.begin(orders, len(sizes))
            for number, segments in enumerate(sizes):
                self._until(lambda endpoint: endpoint.landed(but=1), endpoints, check)
                if not (endpoints := [endpoint for endpoint in endpoints if endpoint.failure is None]):
                    return
                data = data_of(number)
                for endpoint in endpoints:
                    endpoint.post(data, segments)
            self._finish(endpoints, check)

    def drop(self, engines: Iterable[str]) -> None:
        for engine in list(engines):
            if (endpoint := self.endpoints.pop(engine, None)) is not None:
                endpoint.close()

    def _names(self) -> list[str]:
        return [self._name] if self.senders == 1 else [f"trainer rank {rank}" for rank in range(self.senders)]

    def _finish(self, endpoints: Sequence[SenderEndpoint], check: Check) -> None:
        """Wait for the end of a phase. A sender's last heartbeat tells the first that it has not fallen silent."""
        self._until(SenderEndpoint.acknowledged, endpoints, check, eager=self.rank == 0)
        if self.rank:
            self._refresh([], check)

    def _until(
        self,
        ready: Callable[[SenderEndpoint], bool],
        endpoints: Sequence[SenderEndpoint],
        check: Check,
        eager: bool = False,
    ) -> None:
        """Wait until each endpoint is ready or has failed. If `eager`, that depends on news from the store."""
        began, beat = time.monotonic(), beat_s(self._timeout_s)

        def settled(endpoint: SenderEndpoint) -> bool:
            return endpoint.failure is not None or ready(endpoint)

        while True:
            now = time.monotonic()
            if now - self._refreshed_at >= (min((now - began) / 8, beat) if eager else beat):
                self._refresh(list(itertools.filterfalse(settled, endpoints)), check)
            if not (endpoints := list(itertools.dropwhile(settled, endpoints))):
                return
            time.sleep(min(_LONGEST_NAP_S, max((now - began) / 8, self._shortest_nap_s)))

    def _refresh(self, awaited: Sequence[SenderEndpoint], check: Check) -> None:
        for engine, failure in check().items():
            if engine in self.endpoints:
                self.endpoints[engine].fail(failure)
        endpoints = [endpoint for endpoint in self.endpoints.values() if endpoint.failure is None]
        keys = [key for endpoint in endpoints for key in endpoint.news_keys]
        news = iter(self.store.ask(put=dict(endpoint.heartbeat() for endpoint in endpoints), get=keys))
        for endpoint in endpoints:
            endpoint.hear(list(itertools.islice(news, len(endpoint.news_keys))))
        # On a GPU one group's kernel can wait behind another's, so an engine that lags must be dropped first.
        awaited = [endpoint for endpoint in awaited if endpoint.engine_lags()] or awaited
        for endpoint in endpoints:
            if endpoint.failure is None:
                endpoint.judge(endpoint in awaited)
        self._refreshed_at = time.monotonic()

    @contextlib.contextmanager
    def _watchdog(self, endpoints: Sequence[SenderEndpoint]) -> Iterator[None]:
        """Abort NCCL's kernels for engines that lag, if this thread has been away for half of the deadline.

        A call that waits for the whole device, as torch's allocator can, would wait for a frozen engine for ever.
        After the whole deadline the healthy engines would give up too.
        """
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(beat_s(self._timeout_s)):
                for endpoint in endpoints:
                    if (
                        endpoint.failure is None
                        and time.monotonic() - self._refreshed_at > self._timeout_s / 2
                    ):
                        endpoint.end_if_engine_lags()

        if any(endpoint.group.transport == "nccl" for endpoint in endpoints):
            spawn("watchdog", watch)
        try:
            yield
        finally:
            ended.set()

    @contextlib.contextmanager
    def _phase(self, phase: str) -> Iterator[None]:
        """If the block raises, tell every rank why, and abort the groups."""
        try:
            yield
        except BaseException as error:
            told = error if isinstance(error, SyncError) else SyncError(one_line(error), phase, self._name)
            if isinstance(error, RendezvousLost):
                told = SyncError(f"its store did not answer ({error})", phase, self._names()[0])
            for endpoint in self.endpoints.values():
                endpoint.fail(told)
            if isinstance(error, RendezvousLost):
                raise told from None
            raise
