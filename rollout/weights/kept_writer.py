"""Writes one sender's file of the kept copy, on a thread, while the trainer goes on.

A sender that can see the file writes to it. Otherwise the first sender writes through the controller, and the
others, which are not connected to Ray, pass their bytes to the first through the store.
"""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from rollout.errors import ServiceError, SyncError, one_line
from rollout.weights.kept_copy import write_at
from rollout.weights.transports.group import POLL_S

log = logging.getLogger(__name__)

Writes = Iterator[tuple[int, bytes | memoryview]]
Upload = Callable[[int, int, bytes], None]
"""Writes to a sender's file at an offset, through the controller."""


class _Cancelled(Exception):
    """A later sync needs `last_sent`."""


class KeptWriter:
    """Writes one sender's file of the kept copy, on a thread.

    The thread is no daemon, so a trainer that exits after its last sync still leaves the copy.
    """

    def __init__(
        self,
        paths: Sequence[str],
        sender: int,
        writes: Writes,
        mailboxes: dist.Store,
        upload: Upload,
        on_failure: Callable[[], None],
        timeout_s: float,
    ) -> None:
        self.failure: SyncError | None = None
        self._paths, self._sender, self._mailboxes = paths, sender, mailboxes
        self._upload, self._on_failure, self._timeout_s = upload, on_failure, timeout_s
        self._cancelled = False
        self._thread = threading.Thread(
            target=self._run, args=(writes,), name="rollout-kept-copy", daemon=False
        )
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def wait(self, check: Callable[[], object] = dict) -> None:
        while self.running:
            check()
            self._thread.join(0.02)

    def cancel(self) -> None:
        """After this `last_sent` may change, since the file will not be marked complete."""
        self._cancelled = True

    def _run(self, writes: Writes) -> None:
        try:
            with self._opened(self._sender) as write:
                for offset, data in writes:
                    self._stop_if_cancelled()
                    write(offset, data)
            if self._sender == 0:
                for sender in range(1, len(self._paths)):
                    self._relay(sender)
        except _Cancelled:
            pass
        except Exception as error:  # noqa: BLE001 - the sync has returned, and must not fail for this
            cause = error.cause if isinstance(error, SyncError) else one_line(error)
            self.failure = SyncError(f"cannot write the kept copy: {cause}", "seal", "sync.keep_dir")
            if not self._cancelled and not isinstance(error, ServiceError):
                log.warning(
                    "%s. Only the engines hold this version, until one can write it", self.failure.cause
                )
                self._on_failure()

    @contextlib.contextmanager
    def _opened(self, sender: int) -> Iterator[Callable[[int, bytes | memoryview], None]]:
        if os.access(self._paths[sender], os.W_OK):
            self._post(b"")  # there is nothing to relay
            with open(self._paths[sender], "r+b", buffering=0) as file:
                yield lambda offset, data: write_at(file.fileno(), offset, data)
        elif self._sender == 0:
            yield lambda offset, data: self._upload(sender, offset, bytes(data))
        else:
            yield lambda offset, data: self._post(offset.to_bytes(8) + data)
            self._post(b"")

    def _post(self, message: bytes) -> None:
        if self._sender:
            self._until(lambda: not self._mailboxes.check([str(self._sender)]))
            self._mailboxes.set(str(self._sender), message)  # type: ignore[arg-type]

    def _relay(self, sender: int) -> None:
        with self._opened(sender) as write:
            while True:
                self._until(lambda: self._mailboxes.check([str(sender)]))
                message = self._mailboxes.get(str(sender))
                self._mailboxes.delete_key(str(sender))
                if not message:
                    return
                write(int.from_bytes(message[:8]), message[8:])

    def _until(self, ready: Callable[[], bool]) -> None:
        """The first sender serves the others in turn, so one of them may wait for all before it."""
        began = time.monotonic()
        while not ready():
            if self._cancelled:
                self._mailboxes.delete_key(str(self._sender))
                raise _Cancelled
            if (waited := time.monotonic() - began) > self._timeout_s * (self._sender + 1):
                raise TimeoutError("another rank of the trainer did not answer")
            time.sleep(min(POLL_S + waited / 8, 0.1))

    def _stop_if_cancelled(self) -> None:
        if self._cancelled:
            raise _Cancelled
