"""What every application of the gateway does: read a body, sample for it, and answer or refuse."""

from __future__ import annotations

import asyncio
import codecs
import functools
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rollout.client.client import RolloutClient
from rollout.common.tasks import ignore_result
from rollout.errors import RolloutError, ServiceError
from rollout.gateway.apis import Apis
from rollout.gateway.call import Call, current
from rollout.gateway.errors import HttpError, http_error_of
from rollout.gateway.session import Session

JSON = "application/json"
_BODY_TIMEOUT_S = 60.0
_LARGE_BYTES = 1 << 17
_HEALTH_S = 1.0


class BaseApp:
    """An ASGI application with the `routes` of its subclass. A `RolloutError` in one becomes an HTTP error."""

    def __init__(
        self, client: RolloutClient, apis: Apis, routes: Sequence[Route], max_body_bytes: int
    ) -> None:
        self._client, self._apis, self._max_body_bytes = client, apis, max_body_bytes
        self._checked_at = 0.0
        self._check: asyncio.Future[int] | None = None
        handlers: dict[Any, Any] = {RolloutError: _refuse, ClientDisconnect: _refuse}
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A last slash is ignored, since not every client follows the redirect that Starlette would send."""
        scope["path"] = scope["path"].removesuffix("/") or "/"
        await self._app(scope, receive, send)

    async def _begin(self, api: str, request: Request, session: Session | None = None) -> ASGIApp:
        """Read a request of one of `apis.routes`. What it returns sends the reply."""
        data = await self._read(request)
        call = Call(session, decode_body(data), len(data) > _LARGE_BYTES)
        call.begin(api, data)
        return functools.partial(self._answer, api, call)

    async def _answer(self, api: str, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """A client that hangs up cancels its samples, also before the first byte of the reply."""

        async def reply() -> Response | None:
            answer = await self._apis.answer(api, call)
            if isinstance(answer, str):
                return Response(answer, media_type=JSON)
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

    async def _health(self, _: Request) -> Response:
        """It needs no key, so callers share one question to the controller."""
        if self._check is None or (self._check.done() and time.monotonic() - self._checked_at > _HEALTH_S):
            self._check = asyncio.ensure_future(asyncio.to_thread(lambda: self._client.version))
            self._checked_at = time.monotonic()
            ignore_result(self._check)
        try:
            await asyncio.shield(self._check)
        except ServiceError:
            raise ServiceError("the service does not answer") from None
        return json_response({"status": "ok"})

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
    return json_response(refusal.as_anthropic() if anthropic else refusal.as_openai(), refusal.status)


def decode_body(data: bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f"the body must be a JSON object in UTF-8: {error}") from None


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=JSON)
