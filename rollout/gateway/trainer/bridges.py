"""The bridges through which a trainer's weights reach the engines, whether they come as a stream or as a folder."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollout.client.client import RolloutClient
from rollout.errors import InputError, SyncError, WeightsError
from rollout.sources.weight import Named
from rollout.types import SyncReport
from trainer_bridge import TrainerBridge


class RelayBridges:
    """Runs one sync at a time. The base's bridge lasts from one to the next, so that they can be deltas."""

    def __init__(self, client: RolloutClient) -> None:
        self.reports: list[SyncReport] = []
        self._client, self._lock, self._closed = client, threading.Lock(), False
        self._bridge: TrainerBridge | None = None
        self._model: Any = None
        """What the bridge reads: `_export` or `_link`."""
        self._stream: Named = iter(())
        self._scratch = tempfile.TemporaryDirectory(prefix="rollout-relay-")
        self._link = Path(self._scratch.name, "weights")
        self._last_folder: tuple[Any, SyncReport] | None = None

    def sync_stream(self, tensors: Named, clear_cache: bool | None) -> SyncReport:
        with self._turn():
            self._stream = tensors
            try:
                return self._sync_base(self._export, clear_cache)
            finally:
                self._stream = iter(())

    def sync_folder(self, path: str, adapter: str | None, clear_cache: bool | None) -> SyncReport:
        """A call that repeats the last, as a client's retry does, makes no second version of the same files."""
        with self._turn():
            folder, files = _list(path)
            asked, last = (folder, files, adapter), self._last_folder
            if last and last[0] == asked and self._is_served(last[1]):
                return last[1]
            if adapter is None:
                self._link.unlink(missing_ok=True)
                self._link.symlink_to(folder)
                report = self._sync_base(self._link, clear_cache)
            else:
                with TrainerBridge(self._client, folder, adapter=adapter) as bridge:
                    self.reports.append(report := bridge.sync(clear_cache=clear_cache))
            self._last_folder = asked, report
            return report

    def take_over(self) -> None:
        """Have the next sync fence out any bridge that has attached since the last."""
        with self._turn():
            self._drop_bridge()

    def close(self) -> None:
        """Wait for the sync that is under way, and for its kept copy."""
        with self._lock:
            self._closed = True
            self._drop_bridge()
            self._scratch.cleanup()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise InputError("the endpoint is closed")
            yield

    def _export(self) -> Named:
        return self._stream

    def _sync_base(self, model: Any, clear_cache: bool | None) -> SyncReport:
        if self._bridge is None or self._model != model:
            self._drop_bridge()
            self._bridge, self._model = TrainerBridge(self._client, model), model
        try:
            self.reports.append(report := self._bridge.sync(clear_cache=clear_cache))
        except SyncError as error:
            if is_fenced_out(error):  # or no later trainer could ever sync through this endpoint
                self._drop_bridge()
            raise
        return report

    def _is_served(self, report: SyncReport) -> bool:
        status = self._client.status()
        return status.version == report.version and report.adapter in (None, *status.adapters)

    def _drop_bridge(self) -> None:
        bridge, self._bridge = self._bridge, None
        if bridge is not None:
            bridge.close()


def is_fenced_out(error: SyncError) -> bool:
    return error.peer == "the other bridge"


def _list(path: str) -> tuple[Path, list[tuple[str, int, int, int]]]:
    """The folder that a path leads to, and what tells one save in it from another."""
    try:
        folder = Path(path).expanduser().resolve()
        with os.scandir(folder) as entries:
            found = {entry.name: entry.stat() for entry in entries if entry.is_file()}
    except (OSError, ValueError, RuntimeError) as error:
        raise WeightsError(f"the endpoint cannot read the folder {path!r:.200}: {error}") from None
    return folder, sorted((name, each.st_ino, each.st_size, each.st_ctime_ns) for name, each in found.items())
