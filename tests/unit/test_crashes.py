"""Which error in an engine's log is the one that killed it."""

import itertools

import pytest

from rollout.engine.health import exit_cause, fatal_error

OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def logged(process, level, site, message, *errors):
    lines = [message]
    for error in errors:
        lines += [
            "Traceback (most recent call last):",
            '  File "x.py", line 1, in f',
            "    raise Error: no",
            error,
        ]
        lines += ["", "The above exception was the direct cause of the following exception:", ""]
    return [
        f"({process} pid=7) {level} 01-01 00:00:00 [{site}] {line}"
        for line in lines[: -3 if errors else None]
    ]


def core(*errors, message="EngineCore encountered a fatal error."):
    return logged("EngineCore", "ERROR", "core.py:9", message, *errors)


def worker(rank, *errors, message="WorkerProc hit an exception."):
    return logged(f"Worker_TP{rank}", "ERROR", "multiproc_executor.py:5", message, *errors)


NOISE = [
    *logged(
        "EngineCore", "WARNING", "import_utils.py:3", "No kernel", "ImportError: libnvrtc.so.12: not found"
    ),
    *logged(
        "Worker_TP0", "ERROR", "kernels.py:3", "No kernel", "ModuleNotFoundError: No module named 'deep_ep'"
    ),
    *logged("EngineCore", "ERROR", "core.py:4", "Invocation of x method failed", "KeyError: 'x'"),
]
ECHO = core(
    "RuntimeError: Worker failed with error 'x', please check the stack trace above for the root cause"
)
INTERLEAVED = list(itertools.chain(*zip(worker(1, OOM), worker(0, "RuntimeError: NCCL error"), strict=True)))
EXIT = "Worker proc VllmWorker-1 died unexpectedly (exit code: -9)"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], None),
        (core(OOM), OOM),
        (core(OOM, message="EngineCore failed to start."), OOM),
        (core("KeyError: 'cached'", OOM), OOM),
        (core("AssertionError"), "AssertionError"),
        (worker(0, "ValueError: survived") + core(OOM), OOM),
        (worker(1, OOM) + ECHO, OOM),
        (worker(1, OOM, message="WorkerProc failed to start.") + ECHO, OOM),
        (INTERLEAVED + ECHO, OOM),
        (
            logged("EngineCore", "ERROR", "m.py:4", f"{EXIT}, shutting down.")
            + core("RuntimeError: cancelled"),
            EXIT,
        ),
        ([f"\x1b[0;36m{line}".replace(")", ")\x1b[0;0m", 1) for line in core(OOM)], OOM),
    ],
)
def test_earlier_tracebacks_never_hide_the_fatal_one(lines, cause):
    assert fatal_error("\n".join(NOISE + lines)) == cause


def test_a_core_that_logged_nothing_is_explained_by_its_exit():
    assert "out of memory" in exit_cause(-9) and "Segmentation fault" in exit_cause(-11)
    assert (exit_cause(3), exit_cause(0), exit_cause(None)) == ("it exited with code 3", None, None)
