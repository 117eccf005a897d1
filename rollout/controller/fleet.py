"""What the controller's parts need of its supervisor, which owns them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from rollout.common.tasks import BackgroundTasks
from rollout.controller.kept_store import WeightStore
from rollout.controller.state import EngineRecord, FleetState
from rollout.engine.actor import EngineActor
from rollout.engine.updater import EngineUpdater
from rollout.protocol.calls import Method, P, R
from rollout.protocol.messages import Launch, UpdateId


class Fleet(Protocol):
    """The state, and calls to the engines."""

    launch: Launch
    state: FleetState
    store: WeightStore
    tasks: BackgroundTasks
    weights_lock: asyncio.Lock
    linked: dict[str, str]

    @property
    def ping_s(self) -> float: ...

    @property
    def waits_for_wake(self) -> bool: ...

    def started(self) -> list[EngineRecord]: ...

    def next_update(self) -> UpdateId: ...

    def changed(self) -> None: ...

    def announce(self) -> None: ...

    def decide(self, change: Callable[[FleetState], None]) -> None: ...

    def lose(self, member: EngineRecord, cause: str) -> None: ...

    async def next_change(self, timeout: float) -> None: ...

    async def until_reached(self, attempt: Callable[[], Awaitable[R]]) -> R: ...

    async def call(
        self, member: EngineRecord, method: Method[EngineActor, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    async def update(
        self, member: EngineRecord, step: Method[EngineUpdater, P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R: ...
