"""A batch of samples in progress, and waiting for one. A job's methods are safe from any thread."""

from __future__ import annotations

import asyncio
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

from rollout.client.feed import TokenFeed, waker
from rollout.cluster import refuse_if_forked
from rollout.errors import WaitTimeout
from rollout.protocol.columns import TokenColumns
from rollout.types import Trajectory


class Growing(Protocol):
    """What a job needs of an unfinished sample."""

    slot: int
    columns: TokenColumns

    @property
    def indices(self) -> tuple[int, int]: ...


class Job:
    """Returned by `RolloutClient.submit`. For example:

    job = client.submit(prompts, Sampling(n=8))
    for trajectory in job.as_completed():
        ...
    """

    def __init__(
        self,
        size: int,
        cancel: Callable[[Job], None],
        soon: Callable[[Callable[[], None]], None] = operator.call,
    ) -> None:
        """`soon` runs a call on the thread that the tokens arrive on."""
        self.num_tokens = 0
        """Tokens received so far."""
        self._results: list[Trajectory | None] = [None] * size
        self._finished: list[Trajectory] = []
        self._condition = threading.Condition()
        self._callbacks: list[Callable[[], None]] = []
        self._cancel, self._cancelled, self._soon = cancel, False, soon
        self._growing: dict[int, Growing] = {}
        self._feeds: tuple[TokenFeed, ...] = ()

    def __len__(self) -> int:
        return len(self._results)

    def __bool__(self) -> bool:
        return True

    def done(self) -> bool:
        return len(self._finished) == len(self._results)

    def result(self, timeout: float | None = None) -> list[Trajectory]:
        """Every sample, `n` for each prompt, in prompt order. After a `WaitTimeout` the job goes on."""
        complete = threading.Event()
        self._when_done(complete.set)
        if not complete.wait(timeout):
            with self._condition:
                if not self.done():
                    self._callbacks.remove(complete.set)
                    raise WaitTimeout(
                        f"{len(self._finished)} of {len(self)} samples were done after {timeout:g} s"
                    )
        return cast(list[Trajectory], list(self._results))

    def as_completed(self) -> Iterator[Trajectory]:
        """Each sample once, as it finishes."""
        self._refuse_endless_wait()
        for position in range(len(self)):
            with self._condition:
                while len(self._finished) <= position:
                    self._condition.wait()
            yield self._finished[position]

    def tokens(self) -> TokenFeed:
        """Each sample's tokens as they arrive, from its first, each once. For `for` or `async for`."""
        self._refuse_endless_wait()
        feed = TokenFeed(len(self))
        with self._condition:
            self._feeds += (feed,)
            for slot, trajectory in enumerate(self._results):
                if trajectory is not None:
                    _end(feed, slot, trajectory)
        if self.num_tokens and not self.done():
            self._soon(lambda: self._grew(*self._growing.values()))
        return feed

    def cancel(self) -> None:
        """End the unfinished samples. They come back as `aborted`, with the tokens that they had."""
        if not self.done():
            self._cancel(self)

    async def _wait(self) -> list[Trajectory]:
        """`result` for asyncio. If its caller is cancelled, the job goes on."""
        done = asyncio.Event()
        self._when_done(waker(done))
        await done.wait()
        return self.result()

    def _refuse_endless_wait(self) -> None:
        if not self.done():
            refuse_if_forked()

    def _grew(self, *samples: Growing) -> None:
        for feed in self._feeds:
            for sample in samples:
                feed._push(sample.slot, sample.indices, sample.columns)

    def _put(self, slot: int, trajectory: Trajectory) -> None:
        with self._condition:
            assert self._results[slot] is None, "a sample finished twice"
            self._results[slot] = trajectory
            self._finished.append(trajectory)
            self._growing.pop(slot, None)
            for feed in self._feeds:
                _end(feed, slot, trajectory)
            self._condition.notify_all()
            callbacks = self._callbacks if self.done() else []
        while callbacks:
            callbacks.pop()()

    def _when_done(self, callback: Callable[[], None]) -> None:
        """`callback` may run on the client loop's thread, so it must be quick and must not raise."""
        self._refuse_endless_wait()
        with self._condition:
            if not self.done():
                self._callbacks.append(callback)
                return
        callback()


def _end(feed: TokenFeed, slot: int, trajectory: Trajectory) -> None:
    indices = trajectory.prompt_index, trajectory.sample_index
    feed._push(slot, indices, TokenColumns.of(trajectory), trajectory)


def wait(job: Job) -> list[Trajectory]:
    """The job's result. An interrupted caller will never read it, so the job is cancelled then."""
    try:
        return job.result()
    finally:
        job.cancel()


async def finished(job: Job) -> list[Trajectory]:
    """`wait` for asyncio."""
    try:
        return await job._wait()
    finally:
        job.cancel()


async def await_job(submit: Any, *args: Any) -> list[Trajectory]:
    """Call `submit` off the event loop, since it tokenises and may wait for room, then await its job."""
    submitting = asyncio.get_running_loop().run_in_executor(None, submit, *args)
    try:
        return await finished(await asyncio.shield(submitting))
    except asyncio.CancelledError:
        if submitting.done() and not submitting.exception():
            submitting.result().cancel()
        else:
            submitting.add_done_callback(lambda future: future.exception() or future.result().cancel())
        raise
