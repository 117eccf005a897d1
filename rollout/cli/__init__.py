"""The `rollout` command. Each subcommand imports what is heavy only when it runs."""

from __future__ import annotations

import sys
from collections.abc import Callable

import typer

from rollout.cli import audit, checks, demo, gateway, generate, operate, show
from rollout.common.text import harmless
from rollout.errors import RolloutError, one_line


def build() -> typer.Typer:
    app = typer.Typer(
        help="RLHF rollouts on Ray and vLLM that keep generating through weight syncs and prove every token.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    command: Callable[..., None]
    for command in (demo.demo, checks.verify, audit.audit, show.show, checks.doctor, checks.report):
        app.command(rich_help_panel="Check")(command)
    operating = (operate.up, operate.status, operate.scale, operate.trainer_gpus)
    for command in (
        *operating,
        generate.generate,
        gateway.gateway,
        operate.push,
        operate.down,
        operate.submit,
    ):
        app.command(rich_help_panel="Operate")(command)
    return app


def main() -> None:
    """Exits with 1 when a check finds something, and with 2 on bad input or a service that cannot run."""
    try:
        build()(prog_name="rollout")
    except RolloutError as error:
        for line in (one_line(error), *getattr(error, "__notes__", ())):
            print(f"rollout: {harmless(line, one_line=True)}", file=sys.stderr)
        sys.exit(2)
