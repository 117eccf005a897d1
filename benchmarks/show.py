"""The time and memory of `rollout show --html` on a record of a million trajectories, in a process of its own."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.common import judged, spread
from rollout.storage import record
from rollout.storage.writer import write_parquet
from tests import transcripts

_GROUPS_A_PART, _RUNS_A_GROUP, _STEP_S = 25, 8, 60.0
_MEASURED = """
import atexit, psutil
from pathlib import Path
from rollout.cli import main

@atexit.register
def report():
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    print(sum(psutil.Process().cpu_times()[:2]), peak)

main()
"""
"""A child's `ru_maxrss` would count its parent's memory too."""


def run(rounds: int = 3, samples: int = 1_000_000) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder, page = Path(name, "record"), Path(name, "page.html")
        write_record(folder, samples)
        results = [measure(folder, page) for _ in range(rounds)]
        return {
            "samples": samples,
            "parts": len(list(folder.glob("*.parquet"))),
            "seconds": judged(spread([each["seconds"] for each in results]), at_most=30),
            "cpu_seconds": spread([each["cpu_seconds"] for each in results]),
            "peak_gb": judged(spread([each["peak_gb"] for each in results]), at_most=2),
            "page_mb": round(page.stat().st_size / 1e6, 1),
            "left_out": results[-1]["left_out"],
        }


def measure(path: Path, page: Path) -> dict[str, Any]:
    began = time.monotonic()
    command = [sys.executable, "-c", _MEASURED, "show", str(path), "--html", str(page)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    seconds, (cpu_seconds, peak_kb) = time.monotonic() - began, map(float, done.stdout.split()[-2:])
    left_out = done.stderr.splitlines()[1:]
    assert left_out and left_out[0] in page.read_text()
    return {
        "seconds": seconds,
        "cpu_seconds": cpu_seconds,
        "peak_gb": peak_kb * 1024 / 1e9,
        "left_out": left_out,
    }


def write_record(folder: Path, samples: int) -> None:
    """A part for each step. The parts have the same tokens, with ids, rewards and times of their own."""
    tokenizer, rng = transcripts.tokenizer().backend_tokenizer.to_str(), np.random.default_rng(0)
    (file := folder / record.tokenizer_name(tokenizer)).parent.mkdir(parents=True)
    file.write_text(tokenizer)
    rows = record.to_batch(map(_group, range(_GROUPS_A_PART)), "writer")
    ids, turns = {name: rows[name].to_pylist() for name in ("group_id", "run_id")}, rows["timings"].flatten()
    for step in range(-(-samples // len(rows))):
        began, same = transcripts.T0 + step * _STEP_S, np.ones(len(rows), int)
        fields = {field.name: turns.field(field.name) for field in turns.type}
        fields["began_at"] = pa.array(fields["began_at"].to_numpy() + step * _STEP_S)
        timings = pa.StructArray.from_arrays(list(fields.values()), list(fields))
        own = {name: [f"{step:016x}{each}" for each in values] for name, values in ids.items()} | {
            "step": same * step,
            "version": same * step,
            "recorded_at": same * (began + _STEP_S),
            "reward": rng.random(len(rows)),
            "timings": pa.ListArray.from_arrays(rows["timings"].offsets, timings),
        }
        part = pa.record_batch(
            [own.get(name, rows[name]) for name in rows.schema.names], schema=record.SCHEMA
        )
        causes = {"decode": 40.0, "tools": 15.0, "sync": 5.0}
        header = record.PartHeader(
            writer_id="writer",
            tokenizer=record.tokenizer_name(tokenizer),
            syncs=[record.RecordedSync(step + 1, began + 55, 5, 1, step + 1)],
            intervals=[record.Interval(began, began + _STEP_S, step, step, causes, causes)],
        )
        write_parquet(folder / f"{step:06}.parquet", [part], record.schema_with(header))


def _group(number: int) -> tuple[record.Entry, list[Any]]:
    """Agents of four turns. A quarter of them fork."""
    leaves = []
    for index in range(_RUNS_A_GROUP):
        leaves += transcripts.agent_run(
            f"How many bolts are in bin {number}?",
            calls=3,
            answers=["It is 9.", "There are 7."][index % 4 > 0 :],
            prompt_index=number,
            sample_index=index,
            run_id=f"{number:08x}{index:08x}",
            rewards={"right": 1.0, "format": 0.5},
        )
    return record.Entry(f"{number:016x}", "taken" if number % 5 else "filtered", 0, staleness=1), leaves
