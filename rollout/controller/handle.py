"""Calls to the controller, with a liveness check, and with its errors as our own."""

from __future__ import annotations

import concurrent.futures
from collections import Counter
from concurrent.futures import Future
from typing import Any

import ray

from rollout import cluster
from rollout.cluster import installation
from rollout.controller.actor import Controller
from rollout.controller.coordinator import SyncCoordinator
from rollout.engine.actor import EngineActor
from rollout.errors import RolloutError, ServiceError, one_line
from rollout.protocol.calls import ActorReply, Method, P, R, call
from rollout.protocol.messages import NAMESPACE
from scheduler_ext.protocol import GAUGES

SILENCE_S = 60.0
"""A controller that answers nothing for this long, restart included, is taken for gone."""
_PROBE_S = 2.0
_STEP_S = 300.0
"""An engine core answers between steps, and none is this long."""


class ControllerHandle:
    """Blocking calls to a service's controller. For example, `handle.call(Controller.status)`."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name, self.actor = name, actor

    @property
    def coordinator(self) -> CoordinatorHandle:
        return CoordinatorHandle(self)

    @classmethod
    def find(cls, name: str, *, any_version: bool = False) -> ControllerHandle:
        """Refuses a service that has another Python, Ray or code than this process, unless `any_version`."""
        if not any_version and name in cluster.services():
            installation.check(name)
        try:
            return cls(name, ray.get_actor(name, NAMESPACE))
        except ValueError:
            missing = f"no service named {name!r} is running on this Ray cluster"
        cause = (place := cluster.recall(name)) and cluster.why_out_of_reach(place)
        raise ServiceError(f"{missing}, and one was started on another: {cause}" if cause else missing)

    def start(self, method: Method[Controller, P, R], *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        cluster.refuse_if_forked()
        if not ray.is_initialized():  # a call would quietly start a new Ray
            raise ServiceError(f"service {self.name!r} has stopped")
        try:
            return call(self.actor, method, *args, **kwargs).future()
        except Exception as error:  # noqa: BLE001 - Ray raises a bare Exception for a past cluster's actor
            raise ServiceError(f"service {self.name!r} has stopped ({one_line(error)})") from None

    def call(self, method: Method[Controller, P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self.result(self.start(method, *args, **kwargs), method.__name__)

    def result(self, reply: Future[R], what: str) -> R:
        """Wait for a reply, for as long as the controller shows that it lives."""
        probe, silent_s = None, 0.0  # counted in short waits, so that a freeze of this process does not count
        while not concurrent.futures.wait([reply], timeout=_PROBE_S).done:
            if probe is None or probe.done():
                probe, silent_s = self.start(Controller.version), 0.0
            elif (silent_s := silent_s + _PROBE_S) > SILENCE_S:
                raise ServiceError(
                    f"the controller of {self.name!r} did not answer {what!r} within {SILENCE_S:g} s"
                )
        try:
            return reply.result()
        except ray.exceptions.RayError as error:
            raise self.translate(error) from None

    def on_engines(self, method: Method[Any, P, R], *args: P.args, **kwargs: P.kwargs) -> list[ActorReply[R]]:
        """Start a call on every engine's actor."""
        routes = self.call(Controller.watch, None).engines.values()
        return [call(route.handle, method, *args, **kwargs) for route in routes]

    def totals(self) -> Counter[str]:
        """The schedulers' counters, summed. Unlike those of `status`, they cover every step run so far."""
        totals = Counter[str]()
        for stats in ray.get(self.on_engines(EngineActor.refresh), timeout=_STEP_S):
            totals.update({name: value for name, value in stats.items() if name not in GAUGES})
        return totals

    def trainer_gpus_here(self) -> list[str]:
        """The ids of the trainer's GPUs on this process's node."""
        reserved = self.call(Controller.trainer_gpus)
        return [gpu for each in reserved if each.node_id == cluster.this_node() for gpu in each.ids]

    def translate(self, error: Exception) -> RolloutError:
        if isinstance(error, ray.exceptions.RayTaskError):
            cause = error.cause
            return (
                cause
                if isinstance(cause, RolloutError)
                else ServiceError(f"the controller: {one_line(cause)}")
            )
        if isinstance(error, ray.exceptions.UnserializableException | ray.exceptions.RaySystemError):
            # It needs a module that this environment lacks. The last line of Ray's traceback has the cause.
            last = str(error).strip().rpartition("\n")[2]
            return ServiceError(f"this process cannot load an answer of service {self.name!r}: {last}")
        return ServiceError(f"service {self.name!r} has stopped")

    def stop(self) -> None:
        stopped = False
        try:
            self.call(Controller.stop)
            stopped = True
        finally:
            if ray.is_initialized():
                if not stopped and self._is_current():
                    cluster.remove_groups(f"{self.name}/")  # a frozen controller could not
                ray.kill(self.actor)
                cluster.forget(self.name)
                cluster.await_gone(self.name)

    def _is_current(self) -> bool:
        """Whether the name is still this controller's, and not a later service's."""
        return self.name in cluster.services() and ray.get_actor(self.name, NAMESPACE) == self.actor


class CoordinatorHandle:
    """Blocking calls to the controller's `SyncCoordinator`."""

    def __init__(self, controller: ControllerHandle) -> None:
        self._controller, self.result = controller, controller.result

    def start(self, method: Method[SyncCoordinator, P, R], *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return self._controller.start(Controller.coordinate, method, *args, **kwargs)

    def call(self, method: Method[SyncCoordinator, P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return self.result(self.start(method, *args, **kwargs), method.__name__)
