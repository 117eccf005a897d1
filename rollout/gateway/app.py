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
from rollout.gateway.base_app import JSON, BaseApp, decode_body, json_response
from rollout.gateway.errors import HttpError
from rollout.gateway.registry import Registry
from rollout.gateway.session import Session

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
        max_body_bytes: int,
    ) -> None:
        self._registry, self._open_session = registry, open_session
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
        ]
        routes = [
            Route(prefix + version + path, endpoint, methods=[method])
            for prefixes, method, path, endpoint in table
            for prefix in prefixes
            for version in _VERSIONS
        ]
        routes.append(Route("/{path:path}", self._unknown, methods=list(HTTPMethod)))
        super().__init__(client, apis, routes, max_body_bytes)

    # Sampling.

    async def _sample(self, api: str, request: Request) -> ASGIApp:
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
        body, url = decode_body(await self._read(request)), str(request.base_url).rstrip("/")
        return json_response(admin.open_session(body, self._open_session, url), 201)

    async def _list(self, request: Request) -> Response:
        self._require_gateway_key(request)
        return json_response(
            self._registry.counts() | {"ids": [each.id for each in self._registry.sessions()]}
        )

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
        name = name or owner or request.headers.get("x-session-id")
        if not name:
            return None
        try:
            return self._use(name)
        except HttpError as refusal:
            self._registry.fail_if_expired(name, refusal.message)
            raise

    def _managed(self, request: Request) -> Session:
        self._require_gateway_key(request)
        return self._use(request.path_params["session"])

    def _use(self, name: str) -> Session:
        session = self._registry.get(name)
        session._used_at = time.monotonic()
        return session


def _only_samples() -> HttpError:
    return HttpError(403, "this key is a session's, and only samples in that session")
