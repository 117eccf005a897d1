"""The client: what a training loop calls."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
from collections.abc import Iterable, Sequence
from typing import Any

import ray

from rollout.client import pump
from rollout.client.job import Job
from rollout.client.prompts import as_batch
from rollout.errors import InputError, ServiceError
from rollout.fleet import cluster
from rollout.fleet.handle import ControllerHandle
from rollout.messages import Launch, ModelInfo
from rollout.sampling import Sampling
from rollout.types import Prompt, ServiceStatus, Trajectory

Samplings = Sampling | Sequence[Sampling] | None


class RolloutClient:
    """Safe from threads and from asyncio. It can be pickled, and so handed to Ray tasks."""

    def __init__(self, controller: ControllerHandle) -> None:
        self._controller = controller
        while (description := controller.call("describe")) is None:
            pass
        self._launch: Launch = description[0]
        self._model: ModelInfo = description[1]
        self._address: str = ray.get_runtime_context().gcs_address
        self._pump = pump.get(controller, self._launch, self._model)

    @classmethod
    def connect(cls, name: str = "rollout", address: str | None = None) -> RolloutClient:
        """Find a running service by its name, on the current Ray cluster or the one at `address`."""
        if not ray.is_initialized():
            address = address or os.environ.get("RAY_ADDRESS") or cluster.recall(name)
        try:
            cluster.acquire(address, start=False, hold=False)
        except ServiceError as error:
            raise ServiceError(f"no service named {name!r} was found: {error}") from None
        return cls(ControllerHandle.find(name))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._controller.name, self._address, self._launch.service_id)

    def submit(self, prompts: Iterable[Prompt], sampling: Samplings = None) -> Job:
        """Start sampling, and return at once unless `limits.max_pending` samples are unfinished.

        `sampling` is one `Sampling`, or one for each prompt. A bad prompt does not raise: its samples come
        back with `finish_reason == "error"`.
        """
        batch = as_batch(prompts)
        samplings = _one_each(sampling, len(batch))
        self._pump.check_size(sum(each.n for each in samplings))
        fallback = random.SystemRandom().getrandbits(63)
        asks = [
            self._pump.codec.ask(index, prompt, each, fallback if each.seed is None else each.seed)
            for index, (prompt, each) in enumerate(zip(batch, samplings, strict=True))
        ]
        return self._pump.submit(asks)

    def generate(self, prompts: Iterable[Prompt], sampling: Samplings = None) -> list[Trajectory]:
        """`n` trajectories for each prompt, in prompt order."""
        return wait(self.submit(prompts, sampling))

    async def agenerate(self, prompts: Iterable[Prompt], sampling: Samplings = None) -> list[Trajectory]:
        """`generate` for asyncio. Cancelling the task cancels the samples."""
        return await await_job(self.submit, prompts, sampling)

    def pause(self) -> None:
        """Stop generating, for every client, and keep the requests. A sync leaves the pause in place."""
        self._controller.call("set_paused", True)

    def resume(self) -> None:
        self._controller.call("set_paused", False)

    def status(self) -> ServiceStatus:
        return self._controller.call("status")

    @property
    def version(self) -> int:
        """The committed weight version."""
        return self._controller.call("version")

    def scale(self, engines: int, *, wait: bool = True) -> None:
        """Grow or shrink the fleet. Requests on an engine that goes carry on elsewhere."""
        if not isinstance(engines, int) or engines < 1:
            raise InputError(f"a service needs at least 1 engine, not {engines!r}")
        before = self.status().last_failure
        self._controller.call("scale", engines)
        while wait and not self._controller.call("ready"):
            if (failure := self.status().last_failure) != before:
                raise ServiceError(f"while scaling to {engines}, the service lost {failure}")


def wait(job: Job) -> list[Trajectory]:
    """The job's result. An interrupted caller will never read it, so the job is cancelled then."""
    try:
        return job.result()
    finally:
        job.cancel()


async def await_job(submit: Any, *args: Any) -> list[Trajectory]:
    """Call `submit` off the event loop, since it tokenises and may wait for room, then await its job."""
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the caller's loop has closed
            loop.call_soon_threadsafe(done.set)

    submitting = loop.run_in_executor(None, submit, *args)
    try:
        job = await asyncio.shield(submitting)
        job._when_done(wake)
        await done.wait()
        return job.result()
    except asyncio.CancelledError:
        if submitting.done() and not submitting.exception():
            submitting.result().cancel()
        else:
            submitting.add_done_callback(lambda future: future.exception() or future.result().cancel())
        raise


def _one_each(sampling: Samplings, count: int) -> list[Sampling]:
    if sampling is None or isinstance(sampling, Sampling):
        return [sampling or Sampling()] * count
    if not isinstance(sampling, Sequence) or not all(isinstance(each, Sampling) for each in sampling):
        raise InputError("sampling must be a Sampling, or a list with one for each prompt")
    if len(sampling) != count:
        raise InputError(f"there are {count} prompts but {len(sampling)} Sampling objects")
    return list(sampling)


def _unpickle(name: str, address: str, service_id: str) -> RolloutClient:
    client = RolloutClient.connect(name, address)
    if client._launch.service_id != service_id:
        raise ServiceError(f"the service {name!r} that this client belonged to has stopped")
    return client
