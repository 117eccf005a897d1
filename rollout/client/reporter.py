"""What a client tells the controller, for `status` and the metrics. It runs on the client loop's thread alone."""

from __future__ import annotations

import itertools
import os
import socket
import uuid
from collections.abc import Callable

from rollout.client.tree import failed
from rollout.protocol.activity import Activity
from rollout.protocol.metrics import ClientReport, Measurements
from rollout.types import ClientStatus, GatewayStatus, Trajectory

GatewayReader = Callable[[], tuple[GatewayStatus, Measurements]]
"""Gives a gateway's state, and what it has measured since the last call."""


class Reporter:
    """Gathers a client's measurements between two reports."""

    def __init__(self) -> None:
        self.gateways: list[GatewayReader] = []
        self._measured = Measurements()
        self._id, self._host = uuid.uuid4().hex, socket.gethostname()
        self._was_busy = False

    def count(self, name: str, amount: int) -> None:
        self._measured.counts[name,] += amount

    def first_token(self, seconds: float) -> None:
        self._measured.histogram("time_to_first_token_seconds").observe(seconds)

    def turn_ended(self, turn: Trajectory) -> None:
        """One that failed or was cancelled is only counted."""
        self._measured.counts["turns", turn.finish_reason] += 1
        if failed(turn):
            return
        histogram, (timing,) = self._measured.histogram, turn.timings
        histogram("turn_queue_seconds").observe(timing.queued_s)
        histogram("turn_prefill_seconds").observe(timing.prefill_s)
        histogram("turn_decode_seconds").observe(timing.decode_s)
        histogram("turn_prompt_tokens").observe(len(turn._stored("prompt_ids")))
        histogram("turn_output_tokens").observe(len(turn._stored("token_ids")))
        if timing.outside_s:
            histogram("turn_tool_seconds").observe(timing.outside_s)

    def remove_gateway(self, read: GatewayReader) -> None:
        self.gateways.remove(read)
        self._measured.add(read()[1])

    def has_news(self, activity: Activity) -> bool:
        """Whether the controller needs another report. The last one says that there is no more work."""
        return bool(self._was_busy or activity.runs or self.gateways or self._measured)

    def report(self, activity: Activity, backlog: int) -> ClientReport:
        measured, self._measured, gateways = self._measured, Measurements(), []
        for read in self.gateways:
            status, news = read()
            gateways.append(status)
            measured.add(news)
        self._was_busy = bool(activity.runs or gateways)
        runs = activity.running, activity.queued, activity.kv_room, activity.tools, activity.paused
        running, queued, kv_room, tools, paused = _whole(runs)
        client = ClientStatus(
            self._host, os.getpid(), running, queued, kv_room, tools, paused, backlog, activity.waiting
        )
        return ClientReport(self._id, client, gateways, measured)


def _whole(shares: tuple[float, ...]) -> list[int]:
    """Rounds them, and keeps their sum."""
    edges = [round(sum(shares[:end])) for end in range(len(shares) + 1)]
    return [after - before for before, after in itertools.pairwise(edges)]
