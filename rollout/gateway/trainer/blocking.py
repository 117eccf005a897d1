"""Calls that wait for a trainer or a sync, from the server's loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from rollout.common.tasks import ignore_result
from rollout.common.threads import spawn

T = TypeVar("T")


async def on_thread(call: Callable[..., T], *args: Any) -> T:
    """Unlike `asyncio.to_thread`, it takes no thread from those that sampling uses, and holds up no exit."""
    ignore_result(outcome := asyncio.wrap_future(spawn("endpoint", lambda: call(*args))))
    return await asyncio.shield(outcome)
