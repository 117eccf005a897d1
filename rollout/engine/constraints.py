"""Tries each new constraint in a throwaway process, before any engine compiles it.

xgrammar can overflow its stack, fill the memory, or take minutes over a single token. In an engine, any of
these would take other requests down too. `rollout.engine.constraint_trial` is the other end.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

import cloudpickle
import msgspec
from cachetools import LRUCache

from rollout.common.tasks import ignore_result, wait_awake
from rollout.errors import ServiceError
from rollout.protocol.messages import TRIALS_AT_ONCE, Constraint, TrialNews, constraint_key
from scheduler_ext.grammar.budget import BAN_S, longest_call_s, too_slow

_START_S = 300.0
"""For the trial server to import vLLM and read the tokenizer."""


class ConstraintChecker:
    """Gives verdicts on constraints, and remembers them. The server that forks the trials starts on first use."""

    def __init__(self, vllm_config: Any, scratch: Path, compile_s: float, seconds_per_token: float) -> None:
        self._config, self._scratch = vllm_config, scratch
        self._compile_s, self._seconds_per_token = compile_s, seconds_per_token
        self._verdicts: LRUCache[bytes, asyncio.Future[str | None]] = LRUCache(1 << 14)
        self._slots = asyncio.Semaphore(TRIALS_AT_ONCE)
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    async def check(self, constraint: Constraint) -> str | None:
        """Return why the constraint cannot be used, or None. Raises `ServiceError` if it could not be tried."""
        key = constraint_key(constraint)
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._verdicts[key] = asyncio.ensure_future(self._try(constraint))
            ignore_result(verdict)
        try:
            return await asyncio.shield(verdict)
        except (OSError, EOFError) as error:
            self._verdicts.pop(key, None)
            raise ServiceError(
                f"the process that checks constraints failed ({error!r}); see its engine's log"
            ) from None

    async def _try(self, constraint: Constraint) -> str | None:
        kind = constraint[0]
        async with self._slots:
            reader, writer = await asyncio.open_unix_connection(sock=self._fork_trial())

            async def news(timeout_s: float) -> TrialNews:
                if not (line := await wait_awake(reader.readline(), timeout_s)):
                    raise EOFError("it ended")
                return msgspec.json.decode(line, type=TrialNews)

            with contextlib.closing(writer):
                writer.write(cloudpickle.dumps(constraint))
                pid = (await news(_START_S)).pid
                late = f"the {kind} could not be compiled within {self._compile_s:g} s"
                try:
                    if error := (await news(self._compile_s)).error:
                        return f"bad {kind}: {error}"
                    late = too_slow(self._seconds_per_token)
                    error = (
                        await news(self._seconds_per_token + longest_call_s(self._seconds_per_token))
                    ).error
                    return error and f"bad {kind}: {error}"
                except TimeoutError:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                    asyncio.get_running_loop().call_later(
                        BAN_S, self._verdicts.pop, constraint_key(constraint), None
                    )
                    return late
                except (EOFError, ConnectionError):
                    return f"bad {kind}: it crashes xgrammar, as one does that is nested too deeply or is too large"

    def _fork_trial(self) -> socket.socket:
        """Have the server fork a process, and return a socket to it."""
        if self._server is None or self._server[0].poll() is not None:
            self._server = self._start_server()
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._server[1], [b"."], [theirs.fileno()])
        return ours

    def _start_server(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        (config := self._scratch / "vllm-config").write_bytes(cloudpickle.dumps(self._config))
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "rollout.engine.constraint_trial",
                    str(config),
                    str(self._seconds_per_token),
                ],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        return process, ours
