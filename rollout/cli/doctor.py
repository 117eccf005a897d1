"""`rollout doctor`: check a cluster before a long run."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

_COLOURS = {"pass": "green", "warning": "yellow", "fail": "bold red", "not checked": "yellow"}


def doctor(
    config: Annotated[
        Path | None,
        typer.Argument(help="A service config, whose layout and transport to check.", metavar="CONFIG"),
    ] = None,
    address: Annotated[str | None, typer.Option(help="The Ray cluster. One is started if none runs.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that a step may go without progress.")] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Print the checks as JSON.")] = False,
) -> None:
    """Check each node's set-up, then transport, bandwidth and recovery from a dead peer. Uses every free GPU."""
    from rollout.config import ServiceConfig

    settings = ServiceConfig.load(config) if config else None

    from rollout.checks.doctor import examine

    console, checks = Console(file=sys.stderr if as_json else sys.stdout, highlight=False), []
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices to stdout
        for check in examine(settings, address, timeout):
            checks.append(check)
            result = f"{check.result:12}", _COLOURS[check.result]
            console.print(Text.assemble(f"{check.name:10} ", result, check.detail), soft_wrap=True)
    ok = all(check.result != "fail" for check in checks)
    if as_json:
        print(json.dumps({"format_version": 1, "ok": ok, "checks": [c._asdict() for c in checks]}, indent=2))
    if not ok:
        raise typer.Exit(1)
