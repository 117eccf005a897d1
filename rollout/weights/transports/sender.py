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
from rollout.weights.transports.group import Channel, backstop, plain_cause
from rollout.weights.transports.monitor import (
    CONNECT_SILENT_S,
    GO,
    SILENT_S,
    SYMPTOM,
    VERDICT,
    Order,
    PeerMonitor,
    PeerReport,
    beat_s,
)
from rollout.weights.transports.rendezvous import Address, HubLost, Store

Check = Callable[[], Mapping[str, SyncError]]
"""Called often. It may raise, and returns the engines that are known to have failed."""
_LONGEST_NAP_S = 0.002
_HOST_NAP_S = 0.001
"""A CPU sender that looked more often would take time from the receiver that it waits for."""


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


class Sender:
    """Rank `rank` of `senders`. All of them make the same calls, and the first leads in `invite`."""

    def __init__(
        self,
        hub: Address,
        rank: int,
        senders: int,
        device: torch.device,
        timeout_s: float,
        name: str = SENDER,
    ) -> None:
        self.hub, self.rank, self.senders, self.device = hub, rank, senders, device
        self.links: dict[str, Link] = {}
        """By engine."""
        self._timeout_s, self._name = timeout_s, name
        self._refreshed_at = 0.0
        self._shortest_nap_s = _HOST_NAP_S if device.type == "cpu" else 0.0
        try:
            self.store = Store.connect(hub, backstop(timeout_s).total_seconds())
        except RuntimeError as error:
            cause = f"cannot reach the first rank at {hub.host}:{hub.port}: {plain_cause(error)}"
            raise SyncError(cause, "join", self._names()[rank]) from None

    @property
    def failures(self) -> dict[str, SyncError]:
        return {engine: link.failure for engine, link in self.links.items() if link.failure}

    def invite(self, engine: str, receivers: Sequence[str], transport: Transport, key: str) -> dict[str, Any]:
        """Replace the link to an engine, and return what its ranks need to join. `key` must be new."""
        self.drop([engine])
        names, group = [*self._names(), *receivers], f"{key}/{engine}"
        channel = Channel(transport, self.rank, self.senders, len(names), self.device, self._timeout_s)
        self.links[engine] = Link(self.store.within(group), channel, names, self._timeout_s)
        return {
            "format": FORMAT,
            "hub": list(self.hub),
            "group": group,
            "sender": self._name,
            "senders": self.senders,
            "size": len(names),
            "transport": transport,
            "timeout_s": self._timeout_s,
        }

    def connect(self, engines: Iterable[str], check: Check) -> None:
        """Make the groups. NCCL's are made one at a time, so that a hung one holds up one engine at most."""
        links = [self.links[engine] for engine in engines]
        with self._phase("join"):
            if self.rank == 0:
                self._until(Link.gathered, links, check, eager=True)
            alone = any(link.channel.transport == "nccl" for link in links)
            for wave in [[link] for link in links] if alone else [links]:
                self._until(Link.gathered, wave, check, eager=True)
                for link in wave:
                    if link.failure is None:
                        link.open(self.store.connection.local_host)
                self._finish(wave, check)

    def send(
        self,
        engines: Iterable[str],
        orders: Sequence[Order],
        sizes: Sequence[Sequence[int]],
        data_of: Callable[[int], Tensor],
        check: Check,
        overlap: bool = True,
    ) -> None:
        """Send each round to the engines, and wait until they have checksummed all. It ends early if all fail.

        `data_of` may reuse the memory of the round before the last. Without `overlap`, nothing is in flight
        while it runs.
        """
        links = [link for engine in engines if (link := self.links[engine]).failure is None]
        with self._phase("transfer"), self._watchdog(links):
            for link in links:
                link.begin(orders, len(sizes))
            for number, segments in enumerate(sizes):
                self._until(lambda link: link.landed(but=overlap), links, check)
                if not (links := [link for link in links if link.failure is None]):
                    return
                data = data_of(number)
                for link in links:
                    link.post(data, segments)
            self._finish(links, check)

    def drop(self, engines: Iterable[str]) -> None:
        for engine in list(engines):
            if (link := self.links.pop(engine, None)) is not None:
                link.close()

    def _names(self) -> list[str]:
        return [self._name] if self.senders == 1 else [f"trainer rank {rank}" for rank in range(self.senders)]

    def _finish(self, links: Sequence[Link], check: Check) -> None:
        """Wait for the end of a phase. A sender's last heartbeat tells the first that it has not fallen silent."""
        self._until(Link.acknowledged, links, check, eager=self.rank == 0)
        if self.rank:
            self._refresh([], check)

    def _until(
        self, ready: Callable[[Link], bool], links: Sequence[Link], check: Check, eager: bool = False
    ) -> None:
        """Wait until each link is ready or has failed. If `eager`, that depends on news from the hub."""
        began, beat = time.monotonic(), beat_s(self._timeout_s)

        def settled(link: Link) -> bool:
            return link.failure is not None or ready(link)

        while True:
            now = time.monotonic()
            if now - self._refreshed_at >= (min((now - began) / 8, beat) if eager else beat):
                self._refresh(list(itertools.filterfalse(settled, links)), check)
            if not (links := list(itertools.dropwhile(settled, links))):
                return
            time.sleep(min(_LONGEST_NAP_S, max((now - began) / 8, self._shortest_nap_s)))

    def _refresh(self, awaited: Sequence[Link], check: Check) -> None:
        for engine, failure in check().items():
            if engine in self.links:
                self.links[engine].fail(failure)
        links = [link for link in self.links.values() if link.failure is None]
        keys = [key for link in links for key in link.news_keys]
        news = iter(self.store.ask(put=dict(link.heartbeat() for link in links), get=keys))
        for link in links:
            link.hear(list(itertools.islice(news, len(link.news_keys))))
        # On a GPU one group's kernel can wait behind another's, so an engine that lags must be dropped first.
        awaited = [link for link in awaited if link.engine_lags()] or awaited
        for link in links:
            if link.failure is None:
                link.judge(link in awaited)
        self._refreshed_at = time.monotonic()

    @contextlib.contextmanager
    def _watchdog(self, links: Sequence[Link]) -> Iterator[None]:
        """Abort NCCL's kernels for engines that lag, if this thread has been away for half of the deadline.

        A call that waits for the whole device, as torch's allocator can, would wait for a frozen engine for ever.
        After the whole deadline the healthy engines would give up too.
        """
        ended = threading.Event()

        def watch() -> None:
            while not ended.wait(beat_s(self._timeout_s)):
                for link in links:
                    if link.failure is None and time.monotonic() - self._refreshed_at > self._timeout_s / 2:
                        link.end_if_engine_lags()

        if any(link.channel.transport == "nccl" for link in links):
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
            if isinstance(error, HubLost):
                told = SyncError(f"its store did not answer ({error})", phase, self._names()[0])
            for link in self.links.values():
                link.fail(told)
            if isinstance(error, HubLost):
                raise told from None
            raise
