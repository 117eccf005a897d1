"""The body of an HTTP reply, which may have to wait for longer than its client would."""

from __future__ import annotations

import contextlib
import time

from starlette.datastructures import Headers
from starlette.types import Send

JSON, EVENTS = "application/json", "text/event-stream"
_EVENT_GAP_S, _SHORTEST_GAP_S = 5.0, 0.05
_SPACE_GAP_S = 45.0
"""Proxies commonly allow 60 s. It is no sooner, since an error has no status once the reply has begun."""


class Reply:
    """Writes a body in parts, and says when a keep-alive is due. Its first part sends the status 200."""

    def __init__(self, send: Send, media_type: str, gap_s: float) -> None:
        self.media_type, self.has_begun = media_type, False
        self._send, self._gap_s, self._since = send, gap_s, time.monotonic()

    @classmethod
    def for_request(cls, send: Send, headers: Headers, is_stream: bool) -> Reply:
        """The `openai` and `anthropic` clients say how long they wait for a stream's next byte."""
        if not is_stream:
            return cls(send, JSON, _SPACE_GAP_S)
        gap_s = _EVENT_GAP_S
        for name in ("x-stainless-read-timeout", "x-stainless-timeout"):
            with contextlib.suppress(KeyError, ValueError):
                gap_s = min(gap_s, float(headers[name]) / 3)
        return cls(send, EVENTS, max(gap_s, _SHORTEST_GAP_S))

    @property
    def due_in_s(self) -> float:
        return self._since + self._gap_s - time.monotonic()

    async def write(self, text: str, *, is_last: bool = False) -> None:
        """An empty text only puts off the next keep-alive."""
        self._since = time.monotonic()
        if not text and not is_last:
            return
        if not self.has_begun:
            self.has_begun = True
            kind = self.media_type + "; charset=utf-8" * (self.media_type == EVENTS)
            headers = [(b"content-type", kind.encode()), (b"cache-control", b"no-cache")]
            headers.append((b"x-accel-buffering", b"no"))  # or nginx would hold the keep-alives back
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
