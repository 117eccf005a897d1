"""The gateway's HTTP routes, as an ASGI application. There are no others than those in this file."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rollout.common.tasks import ignore_result
from rollout.errors import RolloutError
from rollout.gateway import admin
from rollout.gateway.apis import Apis
from rollout.gateway.call import Call, current
from rollout.gateway.errors import HttpError, http_error_of
from rollout.gateway.registry import Registry
from rollout.gateway.session import Session

# Anthropic's client adds a `/v1` of its own to the base URL.
_PATH = re.compile(r"(?:/sessions/(?P<session>[^/]+))?(?:/v1){0,2}(?:/(?P<route>.*?))?/?", re.DOTALL)
_ADMIN = ("", "sessions", "trajectories", "trajectories.parquet")
_BODY_TIMEOUT_S = 60.0
_LARGE_BYTES = 1 << 17
_JSON = "application/json"
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class App:
    """Checks a request's key and size, and passes it on. `health` raises if the service does not answer."""

    def __init__(
        self,
        apis: Apis,
        registry: Registry,
        open_session: Callable[..., Session],
        health: Callable[[], Awaitable[None]],
        max_body_bytes: int,
    ) -> None:
        self._apis, self._registry, self._open_session = apis, registry, open_session
        self._health, self._max_body_bytes = health, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), _PATH.fullmatch(scope["path"])
        name, route = (path["session"], path["route"] or "") if path else (None, "?")
        try:
            response = await self._route(request, name, route, send)
        except ClientDisconnect:
            return
        except RolloutError as error:
            refusal = http_error_of(error)
            anthropic = route.startswith("messages") or "anthropic-version" in request.headers
            response = _json(refusal.as_anthropic() if anthropic else refusal.as_openai(), refusal.status)
        if response is not None:
            await response(scope, receive, send)

    async def _route(self, request: Request, name: str | None, route: str, send: Send) -> Response | None:
        method, headers = request.method, request.headers
        if (method, route) == ("GET", "health"):
            await self._health()
            return _json({"status": "ok"})
        owner = self._owner(request)
        if name is None and owner is None:
            name = headers.get("x-session-id")
        # A policy may read its agent's key. With more than this it could set its reward, or read the answer.
        if owner is not None and (name not in (None, owner) or route in _ADMIN):
            raise HttpError(403, "this key is a session's, and only samples in that session")
        session = self._registry.get(name) if (name := name or owner) else None
        if session:
            session._used_at = time.monotonic()
        if method == "POST" and route in self._apis.routes:
            return await self._sample(request, route, session, send)
        match method, route, session:
            case "GET", "models", _:
                return Response(await self._apis.models(), media_type=_JSON)
            case "POST", "sessions", None:
                body, url = (await self._body(request))[0], str(request.base_url).rstrip("/")
                return _json(admin.open_session(body, self._open_session, url), 201)
            case "GET", "sessions", None:
                return _json(
                    self._registry.counts() | {"ids": [each.id for each in self._registry.sessions()]}
                )
            case "GET", "", Session():
                return _json(admin.describe(session))
            case "PATCH", "", Session():
                return _json(admin.label(session, (await self._body(request))[0]))
            case "DELETE", "", Session():
                session.close()
                return _json(admin.describe(session))
            case "GET", "trajectories", Session():
                return Response(await asyncio.to_thread(admin.export_json, session), media_type=_JSON)
            case "GET", "trajectories.parquet", Session():
                data = await asyncio.to_thread(admin.export_parquet, session)
                return Response(data, media_type="application/vnd.apache.parquet")
        raise HttpError(404, f"the gateway has no route {method} {request.scope['path']!r:.200}")

    def _owner(self, request: Request) -> str | None:
        """Anthropic's client may send both headers, one of them from its environment."""
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if (own := request.headers.get("x-api-key")) and bearer:
            with contextlib.suppress(HttpError):
                return self._registry.owner(own)
        return self._registry.owner(bearer.strip() if scheme.lower() == "bearer" else own or "")

    async def _body(self, request: Request) -> tuple[dict[str, Any], int]:
        """A JSON object, and its size."""
        data = bytearray()
        self._check_size(int(request.headers.get("content-length") or 0))
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_S):
                async for part in request.stream():
                    data += part
                    self._check_size(len(data))
        except TimeoutError:
            raise HttpError(408, f"the body did not arrive within {_BODY_TIMEOUT_S:g} s") from None
        try:
            return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}", type=dict[str, Any]), len(
                data
            )
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise HttpError(400, f"the body must be a JSON object in UTF-8: {error}") from None

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise HttpError(
                413, f"the body is too large: the gateway's max_body_bytes is {self._max_body_bytes:,}"
            )

    async def _sample(
        self, request: Request, route: str, session: Session | None, send: Send
    ) -> Response | None:
        """A client that hangs up cancels its samples."""
        body, size = await self._body(request)
        token = current.set(call := Call(session, body, size > _LARGE_BYTES))
        work, gone = (
            asyncio.create_task(self._answer(route, call, send)),
            asyncio.ensure_future(request.receive()),
        )
        current.reset(token)  # or the connection would keep the call
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() else None
        finally:
            ignore_result(work)
            work.cancel()
            gone.cancel()
            call.close()

    async def _answer(self, route: str, call: Call, send: Send) -> Response | None:
        reply = await self._apis.answer(route, call)
        if isinstance(reply, str):
            return Response(reply, media_type=_JSON)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for events in reply:
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b""})
        return None


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=_JSON)
