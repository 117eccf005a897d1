"""What a stream, a gateway and the trainer's endpoint need of the service to keep a record."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import os
from typing import Any

from rollout.client.loop import ServiceInfo
from rollout.controller.coordinator import SyncCoordinator
from rollout.errors import RolloutError
from rollout.storage.parts import RecordWriter
from rollout.storage.record import RecordedSync

MOST_UNWRITTEN_BYTES = 2 << 30
"""What a full disk may cost a trainer in memory."""
_ANSWER_S = 0.5


class SyncFeed:
    """The service's syncs since this was made, each once. A controller that is slow or gone holds nobody up."""

    def __init__(self, service: ServiceInfo) -> None:
        self._coordinator = service.controller.coordinator
        self._since: float | None = None
        self._reply: concurrent.futures.Future[Any] | None = None
        self.take()

    def take(self) -> list[RecordedSync]:
        """An answer that came too late for the last call does not have the newest."""
        late = self._ask() if self._reply else []
        return late + (self._ask() if self._reply is None else [])

    def _ask(self) -> list[RecordedSync]:
        with contextlib.suppress(RolloutError):
            reply = self._reply = self._reply or self._coordinator.start(SyncCoordinator.reports, self._since)
            if concurrent.futures.wait([reply], _ANSWER_S).done and self._reply is reply:
                self._reply = None
                self._since, reports = self._coordinator.result(reply, "reports")
                return [
                    RecordedSync(
                        each.version,
                        ended_at - each.total_s,
                        each.total_s,
                        each.paused_s,
                        each.step,
                        each.digest,
                        each.adapter,
                    )
                    for ended_at, each in reports
                ]
        return []


def open_record(
    service: ServiceInfo, folder: str | os.PathLike[str], most_bytes: float = math.inf
) -> RecordWriter:
    """It gets the service's syncs by itself."""
    model, tokenizer = service.launch.config.model, service.model.tokenizer_json
    return RecordWriter(folder, model, tokenizer, most_bytes, SyncFeed(service).take)
