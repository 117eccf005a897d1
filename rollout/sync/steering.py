"""The first trainer rank's calls to the controller during one sync."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from rollout.controller.actor import Controller
from rollout.controller.handle import ControllerHandle
from rollout.errors import SENDER, RolloutError, SyncError, one_line
from rollout.protocol.messages import Delivery, SyncOutcome, SyncPlan, SyncRequest


class Steering:
    """While it is used, the controller hears that the trainer lives, and says which engines have failed."""

    def __init__(self, controller: ControllerHandle, bridge: str, key: str) -> None:
        self._controller, self._bridge, self.key = controller, bridge, key
        self._losses: Mapping[str, SyncError] = {}
        self._asking: Future[dict[str, SyncError]] | None = None
        self._announced: Future[list[str]] | None = None

    def begin(self, request: SyncRequest) -> SyncPlan:
        """It waits while the version is pinned. A pin ends with its client, so that is no endless wait."""
        while (plan := self._controller.call(Controller.begin, self._bridge, request)) is None:
            pass
        return plan

    def check(self) -> Mapping[str, SyncError]:
        """The engines that have failed. It does not block, and raises if the sync has been given up."""
        if self._asking is not None and self._asking.done():
            self._losses, self._asking = self._controller.result(self._asking, "losses"), None
        if self._asking is None:
            self._asking = self._controller.start(
                Controller.losses, self._bridge, self.key, list(self._losses)
            )
        return self._losses

    def join(self, invitations: dict[str, dict[str, Any]]) -> None:
        self._controller.call(Controller.join, self._bridge, self.key, invitations)

    def reserve(self) -> list[str]:
        return self._controller.call(Controller.reserve, self._bridge, self.key)

    def transfer(self, direct: bool, planned: list[str]) -> list[str]:
        """The engines to send to. Only a direct push changes them, so any other does not wait for the answer."""
        if direct:
            return self._controller.call(Controller.transfer, self._bridge, self.key, True)
        self._announced = self._controller.start(Controller.transfer, self._bridge, self.key, False)
        return planned

    def finish(self, delivery: Delivery) -> SyncOutcome:
        if self._announced is not None:  # Ray does not keep the order of calls
            self._controller.result(self._announced, "transfer")
        return self._controller.call(Controller.finish, self._bridge, self.key, delivery)

    def abandon(self, error: BaseException) -> None:
        ours = error if isinstance(error, SyncError) else SyncError(one_line(error), "transfer", SENDER)
        with contextlib.suppress(RolloutError):
            self._controller.start(Controller.abandon, self.key, ours.cause, ours.phase, ours.peer)
