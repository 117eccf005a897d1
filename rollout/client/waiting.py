"""Waiting for a job that nobody else holds, from a thread or from asyncio."""

from __future__ import annotations

import asyncio
from typing import Any

from rollout.client.feed import waker
from rollout.client.job import Job
from rollout.types import Trajectory


def wait(job: Job) -> list[Trajectory]:
    """The job's result. An interrupted caller will never read it, so the job is cancelled then."""
    try:
        return job.result()
    finally:
        job.cancel()


async def finished(job: Job) -> list[Trajectory]:
    """`wait` for asyncio."""
    done = asyncio.Event()
    job._when_done(waker(done))
    try:
        await done.wait()
        return job.result()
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
