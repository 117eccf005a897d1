"""`rollout report`: every check of a cluster, and one file to send."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rollout.cli.audit import check_output
from rollout.common.text import harmless
from rollout.errors import InputError


def report(
    config: Annotated[Path, typer.Argument(help="A service config.", metavar="CONFIG")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "rollout-report.json"
    ),
    address: Annotated[str | None, typer.Option(help="The Ray cluster. One is started if none runs.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Run `verify --quick`, and a short benchmark.")
    ] = False,
    checkout: Annotated[
        Path | None, typer.Option(help="Where the tests and benchmarks are. By default, beside this package.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds that each of the four steps may take.")
    ] = 14_400,
) -> None:
    """Run doctor, the GPU tests, verify and the sync benchmark, and write one report. Exits with 1 unless all pass."""
    from rollout.config import ServiceConfig

    settings = ServiceConfig.load(config)
    if not config.is_file():
        raise InputError(
            f"CONFIG is read once for each step, so it must be a regular file, and {config} is not"
        )
    check_output(output, [config])

    from rollout.checks.report import Report, run_step, steps

    root = (checkout or Path(__file__).parents[2]).resolve()
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)]))
    }
    if address:
        env["RAY_ADDRESS"] = address
    gathered = Report(settings, output)
    for name, step in steps(config.resolve(), root, quick).items():
        print(f"Running {name}", file=sys.stderr, flush=True)
        gathered.record(name, outcome := run_step(step, env, timeout))
        reason = harmless(outcome.get("reason", ""), one_line=True)
        print(f"{name:10} {outcome['verdict']:8} {reason}".rstrip(), flush=True)
    print(f"Wrote {harmless(str(output), one_line=True)}")
    if not gathered.ok:
        raise typer.Exit(1)
