"""What every application of the gateway does: read a body, sample for it, and answer or refuse."""

from __future__ import annotations

import asyncio
import codecs
import functools
import logging
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.client.client import RolloutClient
from rollout.common.tasks import ignore_result
from rollout.errors import RolloutError, ServiceError
from rollout.gateway.apis import Apis
from rollout.gateway.call import Call, current
from rollout.gateway.errors import HttpError, http_error_of
from rollout.gateway.metrics import GatewayMetrics, HttpExchange
from rollout.gateway.reply import EVENTS, JSON, Reply
from rollout.gateway.session import Session

log = logging.getLogger(__name__)
_BODY_TIMEOUT_S = 60.0
_LARGE_BYTES = 1 << 17
_HEALTH_S = 1.0
_UNCOUNTED = ("/health", "/metrics")
_RETRY_AFTER_S = 2
_EXCHANGE = "rollout.exchange"


class BaseApp:
    """An ASGI application with the `routes` of its subclass. A `RolloutError` in one becomes an HTTP error."""

    def __init__(
        self,
        client: RolloutClient,
        apis: Apis,
        routes: Sequence[Route],
        max_body_bytes: int,
        metrics: GatewayMetrics,
    ) -> None:
        self._client, self._apis, self._max_body_bytes = client, apis, max_body_bytes
        self._metrics = metrics
        metrics.add_routes(apis.routes)
        self._checked_at = 0.0
        self._check: asyncio.Future[int] | None = None
        handlers: dict[Any, Any] = {RolloutError: _refuse, ClientDisconnect: _refuse}
        self._app = Starlette(routes=routes, exception_handlers=handlers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A last slash is ignored, since not every client follows the redirect that Starlette would send."""
        scope["path"] = scope["path"].removesuffix("/") or "/"
        scope[_EXCHANGE] = exchange = HttpExchange()

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, send_and_note)
        except Exception:
            exchange.status = 500
            raise
        finally:
            if not scope["path"].endswith(_UNCOUNTED):
                self._metrics.ended(exchange)

    def _samples(self, api: str, request: Request) -> None:
        """Count the request under that route, whatever becomes of it."""
        self._metrics.samples(request.scope[_EXCHANGE], api)

    async def _begin(self, api: str, request: Request, session: Session | None = None) -> ASGIApp:
        """Read a request of one of `apis.routes`. What it returns sends the reply."""
        self._samples(api, request)
        data = await self._read(request)
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
        call = Call(session, decode_body(data), len(data) > _LARGE_BYTES, is_retry)
        call.begin(api, data)
        return functools.partial(self._answer, api, call)

    async def _answer(self, api: str, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        """It notices a client that hangs up, also before the first byte of the reply."""
        reply = Reply.for_request(send, Headers(scope=scope), bool(call.body.get("stream")))
        exchange: HttpExchange = scope[_EXCHANGE]
        token = current.set(call)
        work, gone = (
            asyncio.create_task(self._write(api, call, reply, exchange)),
            asyncio.ensure_future(receive()),
        )
        current.reset(token)  # or the connection would keep the call
        try:
            while not work.done() and not gone.done():
                if reply.due_in_s <= 0:
                    await reply.write(_keep_alive(call, reply))
                await asyncio.wait([work, gone], timeout=reply.due_in_s, return_when=asyncio.FIRST_COMPLETED)
            last = work.result() if (is_done := work.done()) else None
        finally:
            ignore_result(work)
            work.cancel()
            gone.cancel()
            call.close()
        if last is not None and reply.has_begun:
            await reply.write(last, is_last=True)
        elif last is not None:
            await Response(last, media_type=JSON)(scope, receive, send)
        if not is_done:
            exchange.status = None
        elif call.failure:  # the status that was sent may be 200
            exchange.status = call.failure.status

    async def _write(self, api: str, call: Call, reply: Reply, exchange: HttpExchange) -> str | None:
        """Returns the last of the body, or None to break the connection off."""
        try:
            answer = await self._apis.answer(api, call)
        except HttpError as refusal:
            if not reply.has_begun:
                raise
            if reply.media_type == EVENTS:
                return self._apis.error_event(api, refusal)
            # With the status gone, this is the one error that a client neither takes for a reply nor gives up on.
            log.warning(
                "a request failed after its keep-alives, so its connection is broken off: %s", refusal
            )
            return None
        if isinstance(answer, str):
            return answer
        exchange.first_event_at = time.monotonic()
        async for event in answer:
            await reply.write(event)
        return ""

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


def _keep_alive(call: Call, reply: Reply) -> str:
    """JSON may begin with white space. Outside a session, nothing would tell why such a reply then failed."""
    if not call.is_sampling:
        return ""
    if reply.media_type == EVENTS:
        return call.take_events() or call.keep_alive
    return " " if call.session else ""


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = http_error_of(error)
    anthropic = "/messages" in request.scope["path"] or "anthropic-version" in request.headers
    response = json_response(refusal.as_anthropic() if anthropic else refusal.as_openai(), refusal.status)
    if refusal.status == 429:
        response.headers["retry-after"] = str(_RETRY_AFTER_S)
    return response


def decode_body(data: bytearray) -> dict[str, Any]:
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8) or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HttpError(400, f"the body must be a JSON object in UTF-8: {error}") from None


def json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type=JSON)
