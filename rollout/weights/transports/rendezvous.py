"""The rendezvous store, which the first sender hosts, and through which all ranks say everything but the weights.

A connection must begin with the store's secret, which ranks get in their invitation. torch's `TCPStore` has no such
check, and whoever reached its port could have joined a group or ended it.
"""

from __future__ import annotations

import contextlib
import errno
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import msgspec
import torch.distributed as dist

from rollout.common.threads import spawn
from rollout.errors import SENDER, SyncError, one_line

_PORT_TRIES = 5
_LINGER_S = 0.5
_GREETING_S = 10.0
"""A connection that has not given the secret by then is closed."""
_LENGTH_BYTES = 8


class Address(NamedTuple):
    """Where a store is, and its secret."""

    host: str
    port: int
    secret: str


class Request(msgspec.Struct, array_like=True):
    """One request to the rendezvous store.

    Its parts are done in this order. The answer has the value of each key in `get`, or None.
    """

    put: Mapping[str, bytes | None] = {}
    """None removes a key."""
    offer: Mapping[str, bytes] = {}
    """These are written only if they have no value yet."""
    get: Sequence[str] = ()
    wait_s: float | None = 0
    """How long to wait for the first key of `get`. None is for ever."""


class KeyValues:
    """The store's keys and values."""

    def __init__(self) -> None:
        self.values: dict[str, bytes] = {}
        self._waiting: dict[str, set[threading.Event]] = {}
        self._lock, self._closed = threading.Lock(), False

    def answer(self, request: Request) -> list[bytes | None]:
        with self._lock:
            fresh = {key: value for key, value in request.offer.items() if key not in self.values}
            for key, value in {**request.put, **fresh}.items():
                self._write(key, value)
        if request.wait_s != 0:
            self._wait(request.get[0], request.wait_s)
        with self._lock:
            return list(map(self.values.get, request.get))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for key in self._waiting:
                self._write(key, b"")

    def _write(self, key: str, value: bytes | None) -> None:
        if value is None:
            self.values.pop(key, None)
            return
        self.values[key] = value
        for written in self._waiting.get(key, ()):
            written.set()

    def _wait(self, key: str, timeout_s: float | None) -> None:
        with self._lock:
            if key in self.values or self._closed:
                return
            self._waiting.setdefault(key, set()).add(written := threading.Event())
        written.wait(timeout_s)
        with self._lock:
            self._waiting[key].remove(written)
            if not self._waiting[key]:
                del self._waiting[key]


class RendezvousServer:
    """The store's server. It listens only on `host`, and has a thread for each connection."""

    def __init__(self, host: str) -> None:
        self.table, listener = KeyValues(), _listen(host)
        self.address = Address(host, listener.getsockname()[1], secrets.token_hex(32))
        self._sockets = {listener}
        threading.Thread(
            target=self._accept, args=(listener,), name="rollout-rendezvous", daemon=True
        ).start()

    def close(self) -> None:
        """Stop the store after a moment, in which the others can read the last news. This never blocks."""

        def stop() -> None:
            time.sleep(_LINGER_S)
            for each in list(self._sockets):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
            self.table.close()

        spawn("store", stop)

    def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    self._sockets.add(peer := listener.accept()[0])
                except OSError as error:
                    if error.errno == errno.EINVAL:  # it was shut down
                        return
                    time.sleep(_LINGER_S)  # such as too many open files
                else:
                    threading.Thread(
                        target=self._serve, args=(peer,), name="rollout-rendezvous", daemon=True
                    ).start()

    def _serve(self, peer: socket.socket) -> None:
        secret = self.address.secret.encode()
        with peer, contextlib.suppress(OSError, msgspec.DecodeError):
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            peer.settimeout(_GREETING_S)
            if hmac.compare_digest(_read(peer, len(secret)), secret):
                peer.settimeout(None)
                _send(peer, [])
                while True:
                    _send(peer, self.table.answer(msgspec.msgpack.decode(_receive(peer), type=Request)))
        self._sockets.discard(peer)


class RendezvousLost(RuntimeError):
    """The store did not answer. It is a `RuntimeError`, as the errors of torch's stores are."""


class Connection:
    """A client's line to a store. It serves one request at a time."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.address, self.timeout_s, self._lock = address, timeout_s, threading.Lock()
        self.broken = False
        """Whether the store has failed to answer. Later requests then fail at once."""
        self._socket: socket.socket | None = None
        with self._failing():
            self.local_host: str = self._connect().getsockname()[0]
            """The address of this machine that reaches the store."""

    def ask(self, request: Request) -> list[bytes | None]:
        with self._lock, self._failing():
            if self.broken:
                raise ConnectionError("the connection to the store is closed")
            line = self._socket or self._connect()
            line.settimeout(None if request.wait_s is None else request.wait_s + self.timeout_s)
            _send(line, request)
            return msgspec.msgpack.decode(_receive(line))

    def _connect(self) -> socket.socket:
        self._socket = line = socket.create_connection(self.address[:2], self.timeout_s)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            line.sendall(self.address.secret.encode())
            _receive(line)
        except ConnectionError:
            raise ConnectionError(f"the store on port {self.address.port} refused the secret") from None
        return line

    def _hang_up(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None

    __del__ = _hang_up

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        """After an interruption, the answer to this request would be taken for that to the next."""
        try:
            yield
        except BaseException as error:
            self._hang_up()
            if isinstance(error, OSError):
                self.broken = True
                raise RendezvousLost(error.strerror or str(error)) from None
            raise


class RendezvousStore(dist.Store):
    """The keys of a store that begin with `prefix`. Gloo takes it as it takes torch's stores."""

    def __init__(self, connection: Connection, prefix: str = "") -> None:
        super().__init__()
        self.connection, self.prefix = connection, prefix

    @classmethod
    def connect(cls, address: Address, timeout_s: float) -> RendezvousStore:
        return cls(Connection(address, timeout_s))

    def within(self, name: str) -> RendezvousStore:
        return RendezvousStore(self.connection, f"{self.prefix}{name}/")

    def clone(self) -> RendezvousStore:
        """The same keys on a connection of its own, for another thread to wait on."""
        return RendezvousStore(Connection(self.connection.address, self.connection.timeout_s), self.prefix)

    def ask(
        self,
        put: Mapping[str, bytes | None] = {},
        offer: Mapping[str, bytes] = {},
        get: Sequence[str] = (),
        wait_s: float | None = 0,
    ) -> list[bytes | None]:
        """One `Request`."""
        prefix = self.prefix
        return self.connection.ask(
            Request(
                {prefix + key: value for key, value in put.items()},
                {prefix + key: value for key, value in offer.items()},
                [prefix + key for key in get],
                wait_s,
            )
        )

    def set(self, key: str, value: str | bytes) -> None:
        self.ask(put={key: value.encode() if isinstance(value, str) else value})

    def get(self, key: str) -> bytes:
        """It waits until the key has a value."""
        (value,) = self.ask(get=[key], wait_s=self.connection.timeout_s)
        if value is None:
            raise RuntimeError(f"no rank wrote {key} within {self.connection.timeout_s:g} s")
        return value

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def check(self, keys: list[str]) -> bool:
        return None not in self.ask(get=keys)

    def delete_key(self, key: str) -> bool:
        self.ask(put={key: None})
        return True


def _listen(host: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for _ in range(_PORT_TRIES):
        try:
            return socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            failure = one_line(error)
            if error.errno != errno.EADDRINUSE:
                break
    raise SyncError(f"cannot open a port on {host}: {failure}", "join", SENDER)


def _send(line: socket.socket, message: object) -> None:
    data = msgspec.msgpack.encode(message)
    line.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)


def _receive(line: socket.socket) -> bytearray:
    return _read(line, int.from_bytes(_read(line, _LENGTH_BYTES)))


def _read(line: socket.socket, nbytes: int) -> bytearray:
    rest = memoryview(data := bytearray(nbytes))
    while rest:
        if not (count := line.recv_into(rest)):
            raise ConnectionError("the connection to the store was closed")
        rest = rest[count:]
    return data
