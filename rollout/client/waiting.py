"""Waiting for a job that nobody else holds, from a thread or from asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from rollout.client.job import Job
from rollout.types import Trajectory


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
