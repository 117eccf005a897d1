"""`rollout submit`: run a command as a Ray job."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rollout.errors import InputError


def submit(
    command: Annotated[
        list[str], typer.Argument(help="The program and its arguments.", metavar="-- COMMAND")
    ],
    address: Annotated[
        str | None,
        typer.Option(
            envvar="RAY_API_SERVER_ADDRESS",
            metavar="URL",
            help="The job API, such as http://HEAD:8265. By default that of `rollout up`.",
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A service config. The job finds it at $ROLLOUT_CONFIG.")
    ] = None,
    working_dir: Annotated[Path, typer.Option(help="The folder to ship, in which the job runs.")] = Path(),
    gpus: Annotated[float, typer.Option(min=0, help="GPUs to reserve for the command itself.")] = 0,
) -> None:
    """Run a command on a Ray cluster, show its output and exit with its code. Ctrl-C stops it."""
    from rollout.config import ServiceConfig

    if config is not None:
        ServiceConfig.load(config)
        if not config.is_file():
            raise InputError(f"--config must be a regular file, and {config} is not")
    if not working_dir.is_dir():
        raise InputError(f"--working-dir must be a folder, and {working_dir} is not")

    from rollout.cluster import head
    from rollout.cluster.jobs import RayJob

    if not address:
        if (local := head.find()) is None:
            raise InputError("give the cluster's job API with --address, such as http://HEAD:8265")
        address = local.jobs
    job = RayJob(address)
    try:
        job.submit(command, working_dir.resolve(), config.read_bytes() if config else None, gpus)
        print(f"Submitted job {job.id} to {job.url}", file=sys.stderr)
        code = job.follow(lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        print(f"Stopping job {job.id}", file=sys.stderr)
        job.stop()
        raise typer.Exit(130) from None
    if code:
        print(f"Job {job.id} exited with {code}", file=sys.stderr)
    raise typer.Exit(code)
