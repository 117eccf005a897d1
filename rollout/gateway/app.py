"""The gateway's HTTP routes. There are no others than those in `App.__init__`."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from http import HTTPMethod
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rollout.client.client import RolloutClient
from rollout.gateway import admin
from rollout.gateway.apis import Apis
from rollout.gateway.base_app import BaseApp, decode_body, json_response
from rollout.gateway.errors import HttpError
from rollout.gateway.leases import StreamLease, result_of
from rollout.gateway.metrics import GatewayMetrics
from rollout.gateway.registry import Registry
from rollout.gateway.reply import JSON
from rollout.gateway.session import Session
from rollout.protocol.gateway import Ending, Hello, NewGroup

_SESSION = "/sessions/{session}"
_VERSIONS = ("/v1", "/v1/v1", "")
"""Anthropic's client adds a `/v1` of its own to the base URL."""


class App(BaseApp):
    """The gateway's ASGI application."""

    def __init__(
        self,
        client: RolloutClient,
        apis: Apis,
        registry: Registry,
        open_session: Callable[..., Session],
        stats: Callable[[], dict[str, Any]],
        max_body_bytes: int,
        metrics: GatewayMetrics,
    ) -> None:
        self._registry, self._stats = registry, stats
        self._open_session = functools.partial(admin.open_session, open_session)
        self._leases: dict[str, StreamLease] = {}
        anywhere, in_session, outside = (_SESSION, ""), (_SESSION,), ("",)
        table: list[tuple[tuple[str, ...], str, str, Callable[[Request], Awaitable[Any]]]] = [
            *((anywhere, "POST", f"/{api}", functools.partial(self._sample, api)) for api in apis.routes),
            (anywhere, "GET", "/models", self._models),
            (anywhere, "GET", "/health", self._health),
            (outside, "POST", "/sessions", self._open),
            (outside, "GET", "/sessions", self._list),
            (in_session, "GET", "", self._describe),
            (in_session, "PATCH", "", self._label),
            (in_session, "DELETE", "", self._close),
            (in_session, "GET", "/trajectories", self._export_json),
            (in_session, "GET", "/trajectories.parquet", self._export_parquet),
            (outside, "POST", "/streams", self._lease),
            (outside, "POST", "/streams/{lease}/groups", self._open_group),
            (in_session, "GET", "/result", self._result),
            (in_session, "POST", "/end", self._end),
        ]
        routes = [
            Route(prefix + version + path, endpoint, methods=[method])
            for prefixes, method, path, endpoint in table
            for prefix in prefixes
            for version in _VERSIONS
        ]
        routes.append(Route("/{path:path}", self._unknown, methods=list(HTTPMethod)))
        super().__init__(client, apis, routes, max_body_bytes, metrics)

    # Sampling.

    async def _sample(self, api: str, request: Request) -> ASGIApp:
        self._samples(api, request)
        return await self._begin(api, request, self._session_of(request))

    async def _models(self, request: Request) -> Response:
        self._session_of(request)
        return Response(await self._apis.models(), media_type=JSON)

    async def _unknown(self, request: Request) -> Response:
        self._owner(request)
        raise HttpError(404, f"the gateway has no route {request.method} {request.scope['path']!r:.200}")

    # Sessions, for the holder of the gateway's key.

    async def _open(self, request: Request) -> Response:
        self._require_gateway_key(request)
        session = self._open_session(decode_body(await self._read(request)))
        url = f"{str(request.base_url).rstrip('/')}/sessions/{session.id}/v1"
        return json_response(admin.describe(session) | {"base_url": url, "api_key": session.api_key}, 201)

    async def _list(self, request: Request) -> Response:
        self._require_gateway_key(request)
        return json_response(self._stats() | {"ids": [each.id for each in self._registry.sessions()]})

    async def _describe(self, request: Request) -> Response:
        return json_response(admin.describe(self._managed(request)))

    async def _label(self, request: Request) -> Response:
        session = self._managed(request)
        return json_response(admin.label(session, decode_body(await self._read(request))))

    async def _close(self, request: Request) -> Response:
        session = self._managed(request)
        session.close()
        return json_response(admin.describe(session))

    async def _export_json(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(admin.export_json, self._managed(request)), media_type=JSON)

    async def _export_parquet(self, request: Request) -> Response:
        data = await asyncio.to_thread(admin.export_parquet, self._managed(request))
        return Response(data, media_type="application/vnd.apache.parquet")

    # A stream in another process.

    async def _lease(self, request: Request) -> ASGIApp:
        self._require_gateway_key(request)
        hello = admin.convert(decode_body(await self._read(request)), Hello)
        return StreamLease(self._client._loop, self._registry, hello, self._leases)

    async def _open_group(self, request: Request) -> Response:
        self._require_gateway_key(request)
        group = admin.convert(decode_body(await self._read(request)), NewGroup)
        if (lease := self._leases.get(request.path_params["lease"])) is None:
            raise HttpError(404, "the stream's connection has ended")
        lease.open_group(group, self._open_session)
        return json_response({}, 201)

    async def _result(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(result_of, self._managed(request)))

    async def _end(self, request: Request) -> Response:
        session = self._managed(request)
        ending = admin.convert(decode_body(await self._read(request)), Ending)
        return Response(await asyncio.to_thread(result_of, session, ending))

    # Keys and bodies.

    def _owner(self, request: Request) -> str | None:
        """The session whose key the request has, or None for the gateway's. It raises for any other key.

        Anthropic's client may send both headers, one of them from its environment.
        """
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if (own := request.headers.get("x-api-key")) and bearer:
            with contextlib.suppress(HttpError):
                return self._registry.owner(own)
        return self._registry.owner(bearer.strip() if scheme.lower() == "bearer" else own or "")

    def _require_gateway_key(self, request: Request) -> None:
        """A policy may read its agent's key. If that did more than sample, it could set its reward."""
        if self._owner(request) is not None:
            raise _only_samples()

    def _session_of(self, request: Request) -> Session | None:
        owner, name = self._owner(request), request.path_params.get("session")
        if owner is not None and name not in (None, owner):
            raise _only_samples()
        if name := name or owner:
            return self._use(name, to_sample=True)
        if not (name := request.headers.get("x-session-id")):
            return None
        if self._registry.is_new(name):
            self._open_session({"metadata": {"session_id": name}}, name)
        return self._use(name, to_sample=True)

    def _managed(self, request: Request) -> Session:
        self._require_gateway_key(request)
        return self._use(request.path_params["session"])

    def _use(self, name: str, *, to_sample: bool = False) -> Session:
        session = self._registry.get(name, to_sample=to_sample)
        session._used_at = time.monotonic()
        return session


def _only_samples() -> HttpError:
    return HttpError(403, "this key is a session's, and only samples in that session")
