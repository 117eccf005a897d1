"""The gateway's HTTP routes. There are no others than those in `App.__init__`."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable
from http import HTTPMethod
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rollout.common.tasks import ignore_result
from rollout.errors import RolloutError
from rollout.gateway import admin
from rollout.gateway.apis import Apis
from rollout.gateway.call import Call, current
from rollout.gateway.errors import HttpError, http_error_of
from rollout.gateway.registry import Registry
from rollout.gateway.session import Session

_SESSION = "/sessions/{session}"
_VERSIONS = ("/v1", "/v1/v1", "")
"""Anthropic's client adds a `/v1` of its own to the base URL."""
_BODY_TIMEOUT_S = 60.0
_LARGE_BYTES = 1 << 17
_JSON = "application/json"


class App:
    """The gateway's ASGI application. `health` raises if the service does not answer."""

    def __init__(
        self,
        apis: Apis,
        registry: Registry,
        open_session: Callable[..., Session],
        health: Callable[[], Awaitable[None]],
        max_body_bytes: int,
    ) -> None:
        self._apis, self._registry, self._open_session = apis, registry, open_session
        self._check_health, self._max_body_bytes = health, max_body_bytes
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
        handlers: dict[Any, Any] = {RolloutError: _refuse, ClientDisconnect: _refuse}
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A last slash is ignored, since not every client follows the redirect that Starlette would send."""
        scope["path"] = scope["path"].removesuffix("/") or "/"
        await self._app(scope, receive, send)

    # Sampling.

    async def _sample(self, api: str, request: Request) -> ASGIApp:
        session, data = self._session_of(request), await self._read(request)
        call = Call(session, _decode(data), len(data) > _LARGE_BYTES)
        call.begin(api, data)
        return functools.partial(self._answer, api, call)

    async def _answer(self, api: str, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """A client that hangs up cancels its samples, also before the first byte of the reply."""

        async def reply() -> Response | None:
            answer = await self._apis.answer(api, call)
            if isinstance(answer, str):
                return Response(answer, media_type=_JSON)
            stream = StreamingResponse(
                answer, headers={"cache-control": "no-cache"}, media_type="text/event-stream"
            )
            await stream.stream_response(send)
            return None

        token = current.set(call)
        work, gone = asyncio.create_task(reply()), asyncio.ensure_future(receive())
        current.reset(token)  # or the connection would keep the call
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            response = work.result() if work.done() else None
        finally:
            ignore_result(work)
            work.cancel()
            gone.cancel()
            call.close()
        if response is not None:
            await response(scope, receive, send)

    async def _models(self, request: Request) -> Response:
        self._session_of(request)
        return Response(await self._apis.models(), media_type=_JSON)

    async def _health(self, _: Request) -> Response:
        await self._check_health()
        return _json({"status": "ok"})

    async def _unknown(self, request: Request) -> Response:
        self._owner(request)
        raise HttpError(404, f"the gateway has no route {request.method} {request.scope['path']!r:.200}")

    # Sessions, for the holder of the gateway's key.

    async def _open(self, request: Request) -> Response:
        self._require_gateway_key(request)
        body, url = _decode(await self._read(request)), str(request.base_url).rstrip("/")
        return _json(admin.open_session(body, self._open_session, url), 201)

    async def _list(self, request: Request) -> Response:
        self._require_gateway_key(request)
        return _json(self._registry.counts() | {"ids": [each.id for each in self._registry.sessions()]})

    async def _describe(self, request: Request) -> Response:
        return _json(admin.describe(self._managed(request)))

    async def _label(self, request: Request) -> Response:
        session = self._managed(request)
        return _json(admin.label(session, _decode(await self._read(request))))

    async def _close(self, request: Request) -> Response:
        session = self._managed(request)
        session.close()
        return _json(admin.describe(session))

    async def _export_json(self, request: Request) -> Response:
        return Response(await asyncio.to_thread(admin.export_json, self._managed(request)), media_type=_JSON)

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

    async def _read(self, request: Request) -> bytearray:
        data = bytearray()
        self._check_size(int(request.headers.get("content-length") or 0))
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for part in request.stream():
                    data += part
                    self._check_size(len(data))
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {_BODY_TIMEOUT_S:g} s") from None
        return data

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HttpError(
                413, f"the body is too large: the gateway's max_body_bytes is {self._max_body_bytes:,}"
            )


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = http_error_of(error)
    anthropic = "/messages" in request.scope["path"] or "anthropic-version" in request.headers
    return _json(refusal.as_anthropic() if anthropic else refusal.as_openai(), refusal.status)


def _only_samples() -> HttpError:
    return HttpError(403, "this key is a session's, and only samples in that session")


def _decode(data: bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f"the body must be a JSON object in UTF-8: {error}") from None


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=_JSON)
