"""The `rollout` command. Each subcommand imports what is heavy only when it runs."""

from __future__ import annotations

import sys
from collections.abc import Callable

import typer

from rollout.errors import RolloutError, one_line


def build() -> typer.Typer:
    from rollout.cli import audit, demo, doctor, generate, jobs, operate, report, verify

    app = typer.Typer(
        help="RLHF rollouts on Ray and vLLM that keep generating through weight syncs and prove every token.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    command: Callable[..., None]
    for command in (demo.demo, verify.verify, audit.audit, doctor.doctor, report.report):
        app.command(rich_help_panel="Check")(command)
    operating = (operate.up, operate.status, operate.scale, operate.trainer_gpus)
    for command in (*operating, generate.generate, operate.down, jobs.submit):
        app.command(rich_help_panel="Operate")(command)
    return app


def printable(text: str) -> str:
    """`text` with its control characters spelled out, so that a terminal does not act on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def main() -> None:
    """Exits with 1 when a check finds something, and with 2 on bad input or a service that cannot run."""
    try:
        build()(prog_name="rollout")
    except RolloutError as error:
        print(f"rollout: {printable(one_line(error))}", file=sys.stderr)
        sys.exit(2)
