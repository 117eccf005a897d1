"""A listening socket, and the thread that serves an application on it."""

from __future__ import annotations

import ipaddress
import resource
import socket
import threading
from collections.abc import Callable
from typing import Any

import ray
import uvicorn

from rollout.errors import ConfigError, ServiceError

_BACKLOG = 4096
_KEEP_ALIVE_S = 620
"""Longer than clients and proxies keep a connection, so that no request is sent on one that is being closed."""
_GRACE_S = 2


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = ray.util.get_node_ip_address()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_files() -> None:
    """Each agent holds a connection, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"the gateway cannot listen on {host}:{port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """Serves `app` from its construction until `close`. `each_second` runs on its thread."""

    def __init__(
        self, app: Any, listener: socket.socket, each_second: Callable[[], None] | None = None
    ) -> None:
        _allow_many_files()
        config = uvicorn.Config(
            app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=_GRACE_S,
        )
        super().__init__(config)
        self._each_second, self._tried = each_second, threading.Event()
        self.thread = threading.Thread(target=self._run, args=[listener], name="rollout-gateway", daemon=True)
        self.thread.start()
        self._tried.wait()
        if not self.started:
            raise ServiceError("the gateway's server did not start; its log has the cause")

    def close(self) -> None:
        self.should_exit = True
        self.thread.join(_GRACE_S + 10)

    async def on_tick(self, counter: int) -> bool:
        self._tried.set()
        if self._each_second and not counter % 10:
            self._each_second()
        return await super().on_tick(counter)

    def _run(self, listener: socket.socket) -> None:
        try:
            self.run([listener])
        finally:
            self._tried.set()
