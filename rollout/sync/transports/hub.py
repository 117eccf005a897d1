"""The hub: a store that the first sender hosts, and through which all ranks say everything but the weights."""

from __future__ import annotations

import errno
import secrets
import socket
import time
from typing import NamedTuple

import torch.distributed as dist

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line
from rollout.sync.transports.channel import backstop

VALUE_BYTES = 4 << 20
"""torch's store refuses a value of more than twice this."""
_PORT_TRIES = 5
_LINGER_S = 0.5


class Address(NamedTuple):
    """Where a hub is. `key` tells it from a later store on its port."""

    host: str
    port: int
    key: str


class Hub:
    """The store's server. It listens on a socket of ours, because torch's own listens on every interface."""

    def __init__(self, host: str, timeout_s: float) -> None:
        listener = _listen(host)
        self.address = Address(host, listener.getsockname()[1], f"store/{secrets.token_hex(8)}")
        server = dist.TCPStore(
            host,
            self.address.port,
            is_master=True,
            timeout=backstop(timeout_s),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        server.set(self.address.key, "")
        self._held = [server]

    def close(self) -> None:
        """Stop the store after a moment, in which the others can read the last news. This never blocks."""

        def stop() -> None:
            time.sleep(_LINGER_S)
            self._held.clear()

        spawn("store", stop)


def _listen(host: str) -> socket.socket:
    for _ in range(_PORT_TRIES):
        try:
            return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            failure = one_line(error)
            if error.errno != errno.EADDRINUSE:
                break
    raise SyncError(f"cannot open a port on {host}: {failure}", "join", SENDER)


def call_hub(address: Address, timeout_s: float) -> tuple[dist.Store, str]:
    """Connect to a hub. Return its store, and the local address that reaches it."""
    host, port, key = address
    # torch retries a refused connection until its timeout, but the hub was up before anyone knew of it.
    with socket.create_connection((host, port), timeout_s) as probe:
        local = probe.getsockname()[0]
    store = dist.TCPStore(host, port, timeout=backstop(timeout_s))
    if not store.check([key]):
        raise ConnectionError(f"another store has taken port {port}")
    return store, local


def put_large(store: dist.Store, key: str, data: bytes) -> None:
    starts = range(0, len(data), VALUE_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", data[start : start + VALUE_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def get_large(store: dist.Store, key: str) -> bytes:
    return b"".join(store.get(f"{key}/{number}") for number in range(int(store.get(key))))
