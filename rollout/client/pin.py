"""The client's side of a pin: it holds the controller's lease for as long as a `with` block runs."""

from __future__ import annotations

import contextlib
import threading
import uuid
from collections.abc import Iterator

from rollout.client.loop import ClientLoop
from rollout.controller.actor import Controller
from rollout.errors import RolloutError, ServiceError


@contextlib.contextmanager
def pinned(loop: ClientLoop) -> Iterator[int]:
    controller, pin, ended = loop.service.controller, uuid.uuid4().hex, threading.Event()
    lease_s = loop.service.launch.config.recovery.client_timeout_s

    def renew() -> None:
        while not ended.wait(lease_s / 4):
            with contextlib.suppress(RolloutError):  # the end of the block finds out whether it held
                controller.call(Controller.renew_pin, pin)

    while (version := controller.call(Controller.pin, pin)) is None:
        pass
    loop.pins[pin] = threading.get_ident()
    loop.min_version = max(loop.min_version, version)  # an engine that missed the last sync gets no request
    threading.Thread(target=renew, name="rollout-pin", daemon=True).start()
    try:
        yield version
    finally:
        ended.set()
        del loop.pins[pin]
        now = version
        with contextlib.suppress(ServiceError):  # a service that has stopped moves no version
            now = controller.call(Controller.unpin, pin)
    if now != version:
        raise ServiceError(
            f"version {version} was pinned, and the service is at {now}: the controller did not hear from this "
            f"process for recovery.client_timeout_s ({lease_s:g} s), and let a sync through"
        )
