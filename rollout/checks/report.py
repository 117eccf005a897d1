"""Runs every check of a cluster in turn, each in its own process, and gathers their results in one file."""

from __future__ import annotations

import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import psutil

from rollout import cluster
from rollout.config import ServiceConfig

FORMAT_VERSION = 1
STEPS = ("doctor", "tests", "verify", "benchmark")
_LOG_CHARACTERS = 20_000
_SECRET_KEY = re.compile(r"(^|_)(token|key|secret|password)$")
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}")


class ReportStep(NamedTuple):
    """One check. `{result}` in its command stands for the file that it writes; without one, it prints its result."""

    command: list[str]
    read: Callable[[str], Any] = json.loads
    needs: Path | None = None
    """A folder of the checkout, which an installed package lacks."""
    local: bool = False
    """If true, the step starts its own Ray, because its files exist only on this machine."""


def steps(config: Path, checkout: Path, quick: bool) -> dict[str, ReportStep]:
    size = ["--rounds", "1", "--syncs", "2"] if quick else ["--rounds", "3", "--syncs", "12"]
    tests, benchmarks = checkout / "tests" / "gpu", checkout / "benchmarks"
    return {
        "doctor": ReportStep(["rollout", "doctor", str(config), "--json"]),
        "tests": ReportStep(
            ["pytest", "-q", "-m", "gpu", "--junitxml={result}", str(tests)], read_tests, tests, local=True
        ),
        "verify": ReportStep(["rollout", "verify", str(config), "--json", *(["--quick"] if quick else [])]),
        "benchmark": ReportStep(
            ["benchmarks", "--config", str(config), "--only", "sync", *size, "--output={result}"],
            needs=benchmarks,
        ),
    }


def read_tests(junit: str) -> dict[str, Any]:
    found: dict[str, Any] = {"passed": 0, "skipped": {}, "failed": {}}
    for case in ElementTree.fromstring(junit).iter("testcase"):
        if (problem := next((each for each in case if each.tag in ("failure", "error")), None)) is not None:
            found["failed"][f"{case.get('classname')}::{case.get('name')}"] = (problem.text or "")[-4000:]
        elif (skip := case.find("skipped")) is not None:
            found["skipped"][skip.get("message")] = found["skipped"].get(skip.get("message"), 0) + 1
        else:
            found["passed"] += 1
    return found


def run_step(step: ReportStep, env: Mapping[str, str], timeout_s: float) -> dict[str, Any]:
    """Run one step, and return its outcome with a `verdict` of `pass`, `fail` or `not run`.

    A step that fails or hangs raises nothing, so that the later steps still run.
    """
    if step.needs is not None and not step.needs.is_dir():
        return {
            "verdict": "not run",
            "reason": f"there is no {step.needs}: give the checkout with --checkout",
        }
    env = {**env, "RAY_ADDRESS": "local"} if step.local else env
    began, outcome = time.monotonic(), dict[str, Any]()
    with tempfile.TemporaryDirectory() as scratch:
        out, err, result = (Path(scratch, name) for name in ("out", "err", "result"))
        command = [word.replace("{result}", str(result)) for word in step.command]
        with out.open("wb") as stdout, err.open("wb") as stderr:
            process = subprocess.Popen(
                [sys.executable, "-m", *command], stdout=stdout, stderr=stderr, env=env
            )
        try:
            if code := process.wait(timeout_s):
                outcome["reason"] = f"it exited with {code}"
        except subprocess.TimeoutExpired:
            outcome["reason"] = f"it did not finish within {timeout_s:g} s"
        finally:
            if process.poll() is None:
                cluster.kill(cluster.family(psutil.Process(process.pid)))
                process.wait()
        printed = command == step.command
        log = "".join(path.read_text(errors="replace") for path in ([err] if printed else [out, err]))
        try:
            outcome["result"] = step.read((out if printed else result).read_text())
        except (OSError, ValueError, ElementTree.ParseError):
            outcome.setdefault("reason", "it gave no result")
    verdict = "fail" if "reason" in outcome else "pass"
    if verdict == "pass" and outcome["result"].get("passed") == 0:
        verdict, outcome["reason"] = (
            "not run",
            f"every test was skipped: {'; '.join(outcome['result']['skipped'])}",
        )
    return {
        "verdict": verdict,
        "seconds": round(time.monotonic() - began),
        **outcome,
        "log": log[-_LOG_CHARACTERS:],
    }


class Report:
    """The report file. It is rewritten after each step, so that an interrupted run keeps its results."""

    def __init__(self, config: ServiceConfig, path: Path) -> None:
        self._path = path
        self.steps: dict[str, dict[str, Any]] = {
            name: {"verdict": "not run", "reason": "the run ended before it"} for name in STEPS
        }
        self._header = {
            "format_version": FORMAT_VERSION,
            "began": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": {"platform": platform.platform(), "cores": psutil.cpu_count()},
            "config": _without_secrets(config.model_dump()),
        }
        self._write()

    def record(self, name: str, outcome: dict[str, Any]) -> None:
        self.steps[name] = outcome
        self._write()

    @property
    def ok(self) -> bool:
        """Whether every step ran and passed."""
        return all(step["verdict"] == "pass" for step in self.steps.values())

    def _write(self) -> None:
        text = json.dumps(self._header | {"ok": self.ok, "steps": self.steps}, indent=2, default=str)
        self._path.write_text(_SECRET_TEXT.sub("(removed)", text) + "\n")


def _without_secrets(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: "(removed)" if _SECRET_KEY.search(str(key)) else _without_secrets(v) for key, v in value.items()
    }
