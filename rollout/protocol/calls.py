"""Calls to Ray actors that mypy checks and an editor can follow."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import ray

from rollout.errors import one_line

P = ParamSpec("P")
R = TypeVar("R")
Owner = TypeVar("Owner")

Method = Callable[Concatenate[Owner, P], Awaitable[R]]
"""An async method, named through its class, such as `EngineActor.poll`."""


class ActorReply(Protocol[R]):
    """Ray's `ObjectRef`, with the type of its value."""

    def __await__(self) -> Generator[Any, None, R]: ...

    def future(self) -> concurrent.futures.Future[R]: ...


def call(actor: Any, method: Method[Any, P, R], *args: P.args, **kwargs: P.kwargs) -> ActorReply[R]:
    """Start a call on a Ray actor. For example, `await call(handle, EngineActor.health)`."""
    return getattr(actor, method.__name__).remote(*args, **kwargs)


def cause_of(error: BaseException) -> str:
    """Why a call to an engine failed, in one line."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray killed its actor, because its node ran out of memory"
    return "its actor died" if isinstance(error, ray.exceptions.RayActorError) else one_line(error)
