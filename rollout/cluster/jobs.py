"""Running a command on a cluster through Ray's job API."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import tempfile
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import aiohttp
import requests
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus

from rollout.cluster import ray_internals
from rollout.errors import InputError, ServiceError, one_line

CONFIG_VARIABLE = "ROLLOUT_CONFIG"
_SHIPPED_CONFIG = ".rollout-config.yaml"
_ANSWER_S, _UPLOAD_S, _OUTAGE_S, _STOP_S = 30.0, 600.0, 120.0, 60.0
_PROBE_S = 5.0


class RayJob:
    """One job on a Ray cluster, which can be submitted, followed and stopped.

    It has its id before it is submitted, so that an interrupted submission can be stopped too.
    """

    def __init__(self, address: str) -> None:
        self.url = (address if "://" in address else f"http://{address}").rstrip("/")
        self.id = f"rollout-{uuid.uuid4().hex[:12]}"
        if not self.url.startswith(("http://", "https://")):
            raise InputError(f"jobs go to the job API's URL, such as http://HEAD:8265, not to {address}")
        ray_internals.silence_job_client()
        # Ray would let RAY_ADDRESS win over the address that it is given.
        with self._explained(), mock.patch.dict(os.environ, RAY_API_SERVER_ADDRESS=self.url):
            self._client = ray_internals.job_client(
                self.url, get_timeout_s=_ANSWER_S, other_timeout_s=_UPLOAD_S
            )

    def submit(self, command: Sequence[str], folder: Path, config: bytes | None, gpus: float = 0) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, "job.zip")
            pack(folder, config, archive)
            variables = {} if config is None else {CONFIG_VARIABLE: _SHIPPED_CONFIG}
            with self._explained():
                self._client.submit_job(
                    entrypoint=entrypoint(command, config is not None),
                    submission_id=self.id,
                    runtime_env={"working_dir": str(archive), "env_vars": variables},
                    entrypoint_num_gpus=gpus or None,
                )

    def follow(self, write: Callable[[str], None]) -> int:
        """Pass on the job's output until it ends, and return its exit code, as a shell would give it."""
        info = asyncio.run(self._follow(write))
        if info.status == JobStatus.SUCCEEDED:
            return 0
        if code := info.driver_exit_code:
            return code if code > 0 else 128 - code
        if info.status == JobStatus.STOPPED:
            raise ServiceError(f"job {self.id} was stopped")
        raise ServiceError(f"job {self.id} failed: {' '.join(str(info.message).split())[-1000:]}")

    def stop(self) -> None:
        """Stop the job, if it got as far as the cluster, and wait until it has ended."""
        deadline = time.monotonic() + _STOP_S
        with self._explained():
            if all(job.submission_id != self.id for job in self._client.list_jobs()):
                return
            while not self._client.get_job_status(self.id).is_terminal():
                if time.monotonic() > deadline:
                    raise ServiceError(f"job {self.id} at {self.url} did not stop within {_STOP_S:g} s")
                self._client.stop_job(self.id)  # repeated, since a job that is still pending can miss it
                time.sleep(0.5)

    async def _follow(self, write: Callable[[str], None]) -> Any:
        shown = 0

        async def tail() -> bool:
            """Write the part of the log that is new, and return whether the stream ended without an error.

            Each stream starts at the log's beginning.
            """
            nonlocal shown
            seen = 0
            chunks = self._client.tail_job_logs(self.id)
            while True:
                try:
                    chunk = await anext(chunks, None)
                except (aiohttp.ClientError, OSError, RuntimeError):
                    return False
                if chunk is None:
                    return True
                seen += len(chunk)
                if seen > shown:
                    write(chunk[shown - seen :])
                    shown = seen

        while True:
            ended = (await self._info()).status.is_terminal()
            stream = asyncio.create_task(tail())
            while not (await asyncio.wait([stream], timeout=_PROBE_S))[0]:
                await self._info()
            complete, info = stream.result(), await self._info()
            if ended or (complete and info.status.is_terminal()):
                if not complete:
                    write(f"\n[the log broke off; see `ray job logs --address {self.url} {self.id}`]\n")
                return info
            await asyncio.sleep(_PROBE_S)

    async def _info(self) -> Any:
        """Fetch the job's state. Retry through a short outage of the network, since a run lasts for days."""
        deadline = time.monotonic() + _OUTAGE_S
        while True:
            try:
                with self._explained():
                    return await asyncio.to_thread(self._client.get_job_info, self.id)
            except ServiceError as error:
                if time.monotonic() > deadline:
                    raise ServiceError(f"lost job {self.id}, which may still be running: {error}") from None
            await asyncio.sleep(1)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the job client's errors into a `ServiceError` that says what to do."""
        try:
            yield
        except AuthenticationError as error:
            cause = "is wrong" if "invalid" in str(error).lower() else "is missing, or the cluster uses none"
            raise ServiceError(
                f"the authentication token for {self.url} {cause}: run `ray get-auth-token` on the head, "
                "and put its output in ~/.ray/auth_token or RAY_AUTH_TOKEN here "
                "(for a cluster without authentication, set RAY_AUTH_MODE=disabled)"
            ) from None
        except requests.Timeout:
            raise ServiceError(f"the Ray job API at {self.url} did not answer in time") from None
        except (ConnectionError, requests.ConnectionError):
            raise ServiceError(
                f"cannot reach a Ray job API at {self.url}: check that the cluster is running, and that this "
                "is its dashboard's port (8265 by default), forwarded if the cluster is remote"
            ) from None
        except (requests.RequestException, RuntimeError, KeyError, ValueError) as error:
            raise ServiceError(f"the Ray job API at {self.url} failed: {one_line(error):.500}") from None


def entrypoint(command: Sequence[str], has_config: bool) -> str:
    """Return the shell line that runs `command`.

    It makes the config's path absolute, for a command that changes folder.
    """
    export = f'export {CONFIG_VARIABLE}="$PWD/{_SHIPPED_CONFIG}"; ' if has_config else ""
    return f"{export}exec {shlex.join(command)}"


def pack(folder: Path, config: bytes | None, archive: Path) -> None:
    """Zip what Ray would ship of `folder`, less any Python environment, and add the config.

    The archive becomes the job's `working_dir`. Ray could zip the folder itself, but it cannot add a file
    from elsewhere, `excludes` cannot tell an environment by its contents, and it reads and uploads a folder
    of any size before the cluster refuses it.
    """
    limit = ray_internals.upload_limit_bytes()
    files: list[Path] = []
    sizes: Counter[str] = Counter()

    def skip(path: Path) -> bool:
        if path in (archive.parent, folder / _SHIPPED_CONFIG):
            return True
        return path != folder and any(os.path.exists(path / mark) for mark in ("pyvenv.cfg", "conda-meta"))

    def add(path: Path) -> None:
        if path.is_file():
            files.append(path)
            sizes[path.relative_to(folder).parts[0]] += path.stat().st_size
            if sizes.total() > limit:
                largest = ", ".join(name for name, _ in sizes.most_common(3))
                raise InputError(
                    f"{folder} is over the {limit >> 20} MiB that a job can ship; list what is large "
                    f"in .rayignore or .gitignore (so far the largest: {largest})"
                )

    try:
        ray_internals.walk_working_dir(folder, skip, add)
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as out:
            for file in files:
                out.write(file, file.relative_to(folder))
            if config is not None:
                out.writestr(_SHIPPED_CONFIG, config)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot ship {folder}: {one_line(error)}") from None
