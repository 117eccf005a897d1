"""`rollout doctor`, `verify` and `report`: the checks to run before a long run."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rollout.cli.audit import check_output, write_page
from rollout.common.dependencies import require_vllm
from rollout.common.text import harmless
from rollout.engine.worker.drills import LOAD_FAULTS
from rollout.errors import InputError
from scheduler_ext.protocol import FAULTS

_COLOURS = {"pass": "green", "warning": "yellow", "fail": "bold red", "not checked": "yellow"}
_VERDICT_COLOURS = {"pass": "green", "fail": "bold red", "inconclusive": "yellow"}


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
    require_vllm("`rollout doctor`")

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
    require_vllm("`rollout report`")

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


def verify(
    config: Annotated[Path, typer.Argument(help="A service config.", metavar="CONFIG")],
    inject: Annotated[
        str | None,
        typer.Option(metavar="FAULT", help=f"Re-create a fault: {', '.join([*FAULTS, *LOAD_FAULTS])}."),
    ] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Start engines once, as the config has them.")
    ] = False,
    samples: Annotated[int | None, typer.Option(min=2, help="For each engine: 64, or 4 on a CPU.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=32, help="320, or 48 on a CPU.")] = None,
    address: Annotated[str | None, typer.Option(help="The Ray cluster. One is started if none runs.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    html: Annotated[Path | None, typer.Option(help="Also write the report as one HTML page.")] = None,
) -> None:
    """Check that no token goes wrong on this model, vLLM and hardware. Exits with 1 on a finding."""
    from rollout.config import ServiceConfig

    settings = ServiceConfig.load(config)
    if html is not None:
        check_output(html, [config])
    require_vllm("`rollout verify`")

    from transformers.utils.logging import disable_progress_bar

    from rollout.alignment import render_html
    from rollout.checks.verify import verify as run
    from trainer_bridge import TrainerBridge

    def push(client: Any, model: Any, **options: Any) -> Any:
        with TrainerBridge(client, model) as bridge:
            return bridge.sync(**options)

    disable_progress_bar()
    log = Console(stderr=True, highlight=False, markup=False)
    sizes = {"samples": samples, "max_tokens": max_tokens}
    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its notices to stdout
        matrix = run(settings, push, address=address, quick=quick, fault=inject, progress=log.print, **sizes)
    problems = [f"{row.case.name}: {problem}" for row in matrix.rows for problem in row.problems]
    if as_json:
        print(json.dumps(matrix.to_dict(), indent=2))
    else:
        console, (header, *rows) = Console(highlight=False, markup=False), matrix.table()
        columns = [Column(name, justify="right", no_wrap=True) for name in header[2:]]
        table = Table(header[0], Column(header[1], no_wrap=True), *columns, box=box.SIMPLE_HEAD, padding=0)
        for name, verdict, *figures in rows:
            table.add_row(name, Text(verdict, _VERDICT_COLOURS[verdict]), *figures)
        console.print(table)
        for title, lines in (("Findings", problems), ("Not checked", matrix.not_checked())):
            if lines:
                console.print(
                    "\n".join([f"{title}:", *(f"  {harmless(line)}" for line in lines)]), soft_wrap=True
                )
        console.print(
            "PASS" if matrix.ok else "FAIL", style=_VERDICT_COLOURS["pass" if matrix.ok else "fail"]
        )
    if html is not None:
        reports = {row.case.name: row.report for row in matrix.rows}
        summary = [
            [*cells, "; ".join(row.problems[:1])]
            for cells, row in zip(matrix.table()[1:], matrix.rows, strict=True)
        ]
        page = render_html(
            reports,
            tokenizer=matrix.tokenizer,
            title=f"Verification of {settings.model}",
            table=[[*matrix.table()[0], "First finding"], *summary],
            not_checked=matrix.not_checked(),
        )
        write_page(html, page)
    if not matrix.ok:
        raise typer.Exit(1)
