"""The process in which a constraint may crash. `rollout.engine.constraints` starts it, and keeps the deadlines.

The server imports vLLM and reads the tokenizer once. For each socket that arrives on its standard input it
forks a trial, which reads a constraint and writes three lines of `TrialNews`: started, compiled, and walked.
"""

from __future__ import annotations

import os
import pickle
import random
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

from rollout.engine.vllm_internals import GrammarBackend
from rollout.protocol.messages import TrialNews

_MOST_BYTES = 8 << 30
_WALK_TOKENS = 64
_LONGEST_ERROR = 1000


def serve(vllm_config: Any, walk_s: float) -> None:
    """Return when the engine's actor closes its end of the socket."""
    backend, requests = GrammarBackend(vllm_config), socket.socket(fileno=sys.stdin.fileno())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a trial, and none may stay as a zombie
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _limit_resources()
                    thread = threading.Thread(target=_trial, args=(backend, connection, walk_s))
                    thread.start()
                    thread.join()
                finally:
                    os._exit(0)


def _halve_stacks() -> None:
    """Give threads half of an engine thread's stack, so that what passes here has room to spare there.

    Call it before any thread starts, since the C library hands an ended thread's stack to the next.
    """
    stack, _ = resource.getrlimit(resource.RLIMIT_STACK)
    threading.stack_size((2 << 20 if stack == resource.RLIM_INFINITY else stack) // 2)


def _limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most, (now, hard) = (
        psutil.Process().memory_info().vms + _MOST_BYTES,
        resource.getrlimit(resource.RLIMIT_DATA),
    )
    if now == resource.RLIM_INFINITY or most < now:
        resource.setrlimit(resource.RLIMIT_DATA, (most, hard))


def _trial(backend: GrammarBackend, connection: socket.socket, walk_s: float) -> None:
    def tell(error: str | None = None) -> None:
        connection.sendall(msgspec.json.encode(TrialNews(os.getpid(), error)) + b"\n")

    constraint = pickle.load(connection.makefile("rb"))
    tell()
    try:
        grammar = backend.compile(constraint)
        tell()
        _walk(backend, grammar, walk_s)
        tell()
    except Exception as error:  # noqa: BLE001 - xgrammar and vLLM raise several kinds
        text = " ".join(str(error).split())[:_LONGEST_ERROR] or type(error).__name__
        tell(text.encode(errors="backslashreplace").decode())


def _walk(backend: GrammarBackend, grammar: Any, seconds: float) -> None:
    """Follow random allowed tokens for a moment, to meet a mask that would hold up an engine."""
    rng, end = random.Random(0), time.monotonic() + seconds
    for _ in range(_WALK_TOKENS):
        if grammar.is_terminated() or time.monotonic() > end:
            return
        allowed = np.flatnonzero(backend.next_mask(grammar))
        if not len(allowed) or not grammar.accept_tokens(
            "trial", [int(allowed[rng.randrange(len(allowed))])]
        ):
            return


if __name__ == "__main__":
    _halve_stacks()
    serve(pickle.loads(Path(sys.argv[1]).read_bytes()), float(sys.argv[2]))
