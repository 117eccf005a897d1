"""One sending rank. It has a link to each engine, and goes on with the others when one fails."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line
from rollout.sync.manifest import FORMAT, Transport
from rollout.sync.transports.channel import Channel, backstop, plain_cause
from rollout.sync.transports.hub import Address, HubLost, Store
from rollout.sync.transports.link import Link
from rollout.sync.transports.monitor import Order, beat_s

Check = Callable[[], Mapping[str, SyncError]]
"""Called often. It may raise, and returns the engines that are known to have failed."""

_LONGEST_NAP_S = 0.002
_HOST_NAP_S = 0.001
"""A CPU sender that looked more often would take time from the receiver that it waits for."""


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
