"""A run's folder: `log.json`, the stream's `record`, `curves.png`, and the latest checkpoint."""

import itertools
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rollout import InputError

FORMAT = 2
Log = dict[str, Any]


def find_checkpoint(folder: Path, resume: bool) -> Path | None:
    """The one to go on from. A checkpoint is complete once it has its log."""
    latest = max(folder.glob("checkpoint-*/log.json"), default=None)
    if resume and not latest:
        raise InputError(f"{folder} has no checkpoint to resume from")
    if latest and not resume:
        raise InputError(f"{folder} holds an earlier run: pass --resume, or another --out")
    return latest and latest.parent


def open_run(folder: Path, resume: bool = False) -> tuple[Log, Path | None]:
    """The log so far, and the checkpoint. A resumed run goes on in the same record, and a new one sets it aside."""
    if checkpoint := find_checkpoint(folder, resume):
        log = json.loads((checkpoint / "log.json").read_text())
        if log.get("format") not in (1, FORMAT):
            raise InputError(f"{checkpoint} has format {log.get('format')}; this script reads up to {FORMAT}")
        if log["format"] == 1:
            for row in log["steps"]:
                row |= {"reward/mean": row["reward"], "sync/paused_s": row["paused_s"]}
        return log | {"format": FORMAT}, checkpoint
    folder.mkdir(parents=True, exist_ok=True)
    number = next(
        n
        for n in itertools.count(1)
        if not any((folder / name).exists() for name in (f"log-{n}.json", f"record-{n}"))
    )
    for earlier in filter(Path.exists, (folder / "log.json", folder / "record")):
        earlier.rename(earlier.with_stem(f"{earlier.stem}-{number}"))
    audit = {"tokens": 0, "findings": 0, "inconclusive": 0, "max_error": 0.0}
    return {"format": FORMAT, "steps": [], "audit": audit}, None


def add_step(folder: Path, log: Log, steps: int, row: dict[str, Any], more: str = "") -> None:
    """Log and print a step's figures, which include `stream.metrics()`. Here they could go to W&B or TensorBoard."""
    log["steps"].append(row := row | {"step": len(log["steps"]) + 1})
    write_log(folder, log)
    reward = f"reward {row['reward/mean']:.3f}  " if "reward/mean" in row else ""
    times = f"{row['time/total_s']:.1f} s, {row['trainer/wait_s']:.1f} of them waiting"
    print(f"step {row['step']:3}/{steps}  {reward}{more.format(**row)}{times}", flush=True)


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
        return [float("nan") if row.get(name) is None else row[name] for row in log["steps"]]

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    reward, staleness, paused = figure.subplots(1, 3, sharex=True)
    steps, ends = column("step"), (log["before"], log["after"])
    reward.plot(steps, column("reward/mean"), label="training batch")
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
    paused.plot(steps, column("sync/paused_s"), ".-")
    paused.set(title="Paused time of each sync (s)")
    for axes in (reward, staleness, paused):
        axes.set(xlabel="step", ylim=(0, axes.get_ylim()[1]))
        axes.xaxis.get_major_locator().set_params(integer=True)
    reward.legend()
    staleness.legend()
    figure.savefig(folder / "curves.png", dpi=120)
