"""What a stream and a `rollout gateway` in another process send each other, as JSON.

The stream holds one request open, whose reply is a line of `Lease` and then lines of `News`. When that connection
ends, so do the stream's sessions.
"""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from rollout.protocol.activity import Activity

KEY_VARIABLE = "ROLLOUT_GATEWAY_KEY"
NEWS_EVERY_S = 1.0
ACTIVITY_EVERY_S = 0.1


class Hello(Struct):
    """The body of `POST /streams`."""

    version: str
    service_id: str


class Lease(Struct):
    """The gateway's first line."""

    id: str
    max_sessions: int
    record: str | None
    """The folder that it records in."""


class News(Struct):
    """The mappings are by the session's id."""

    keys: dict[str, str]
    """Of the sessions that an engine now has room for."""
    waited: dict[str, tuple[float, bool]]
    """Where it has changed: the seconds for which the service has kept one waiting, and whether it still does."""
    activity: Activity
    """Of all the gateway's runs."""


class NewGroup(Struct):
    """The body of `POST /streams/ID/groups`."""

    min_version: int
    sessions: dict[str, dict[str, Any]]
    """For each id, the body of a `POST /sessions`."""
    abandoned: list[str]
    """Earlier sessions whose result the stream could not get, and no longer wants."""


class Ending(Struct):
    """The body of `POST /sessions/ID/end`."""

    error: str | None
    timed_out: bool
    rewards: dict[str, float]
    metadata: str = "{}"
    """As JSON text, which unlike this message can have a NaN or a lone surrogate."""


class Result(Struct):
    """The reply to that, and to `GET /sessions/ID/result`, as MessagePack."""

    rows: list[bytes]
    forks: dict[str, int]
    service_error: str | None
    has_bad_prompt: bool
    error: str | None = None
    """The run's, whoever is to blame."""
