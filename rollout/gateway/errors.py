"""Why a request gets no answer, in each API's own form."""

from __future__ import annotations

from typing import Any

from rollout.client.loop import NoRoom
from rollout.errors import RolloutError, ServiceError, one_line

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class HttpError(RolloutError):
    """An HTTP error. `param` is the request's field that caused it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message, param, code)
        self.status, self.param, self.code = status, param, code
        self.message = f"`{param}`: {message}" if param and param not in message else message

    def __str__(self) -> str:
        return self.message

    @property
    def is_fault(self) -> bool:
        """Whether the service is to blame, and not the request."""
        return self.status == 429 or self.status >= 500

    def as_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def as_anthropic(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "api_error"
        kind = (_TYPES | {413: "request_too_large"}).get(self.status, usual)
        return {"type": "error", "error": {"type": kind, "message": self.message}}


def http_error_of(error: Exception) -> HttpError:
    """For an error that was raised on purpose. Clients try again after a 429 or a 503, and not after a 400."""
    if isinstance(error, HttpError):
        return error
    return HttpError(
        429 if isinstance(error, NoRoom) else 503 if isinstance(error, ServiceError) else 400, one_line(error)
    )
