"""A run's folder: `log.json`, `curves.png`, and the latest checkpoint."""

import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rollout import InputError

FORMAT = 1
Log = dict[str, Any]


def open_run(folder: Path, resume: bool) -> tuple[Log, Path | None]:
    """The log so far, and the checkpoint to go on from. A checkpoint is complete once it has its log."""
    latest = max(folder.glob("checkpoint-*/log.json"), default=None)
    if latest is None:
        if resume:
            raise InputError(f"{folder} has no checkpoint to resume from")
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / "log.json").exists():  # of a run that ended before its first checkpoint
            names = (folder / f"log-{number}.json" for number in itertools.count(1))
            (folder / "log.json").rename(next(name for name in names if not name.exists()))
        audit = {"tokens": 0, "findings": 0, "inconclusive": 0, "max_error": 0.0}
        return {"format": FORMAT, "steps": [], "audit": audit}, None
    if not resume:
        raise InputError(f"{folder} holds an earlier run: pass --resume, or another --out")
    log = json.loads(latest.read_text())
    if log.get("format") != FORMAT:
        raise InputError(f"{latest} has format {log.get('format')}; this script reads {FORMAT}")
    return log, latest.parent


def write_log(folder: Path, log: Log) -> None:
    draft = folder / "log.partial"
    draft.write_text(json.dumps(log, indent=1))
    _sync(draft)
    draft.replace(folder / "log.json")


def write_checkpoint(folder: Path, log: Log, save_weights: Callable[[Path], None]) -> None:
    checkpoint = folder / f"checkpoint-{len(log['steps']):08d}"
    save_weights(checkpoint)
    for path in checkpoint.rglob("*"):
        _sync(path)
    write_log(checkpoint, log)
    _sync(checkpoint)  # the earlier checkpoint goes only once this one would outlast a crash of the machine
    for earlier in folder.glob("checkpoint-*/log.json"):
        if earlier.parent != checkpoint:
            shutil.rmtree(earlier.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def plot(folder: Path, log: Log) -> None:
    def column(name: str) -> list[float]:
        return [float("nan") if row[name] is None else row[name] for row in log["steps"]]

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    reward, staleness, paused = figure.subplots(1, 3, sharex=True)
    steps, ends = column("step"), (log["before"], log["after"])
    reward.plot(steps, column("reward"), label="training batch")
    means, errors = [end["reward"] for end in ends], [end["standard_error"] for end in ends]
    reward.errorbar([0, len(steps)], means, errors, fmt="o", capsize=3, label="unseen prompts")
    if greedy := log.get("greedy"):
        steps_of = {row["version"]: row["step"] - 1 for row in reversed(log["steps"])}
        at = [steps_of.get(each["version"], float("nan")) for each in greedy]
        reward.plot(at, [each["reward"] for each in greedy], "s:", label="unseen prompts, greedy")
    reward.set(title="Mean reward", ylim=(0, 1.02))
    staleness.plot(steps, column("mean_staleness"), label="mean")
    staleness.plot(steps, column("max_staleness"), "--", label="oldest token")
    staleness.set(title="Staleness (versions)")
    paused.plot(steps, column("paused_s"), ".-")
    paused.set(title="Paused time of each sync (s)")
    for axes in (reward, staleness, paused):
        axes.set(xlabel="step", ylim=(0, axes.get_ylim()[1]))
        axes.xaxis.get_major_locator().set_params(integer=True)
    reward.legend()
    staleness.legend()
    figure.savefig(folder / "curves.png", dpi=120)
