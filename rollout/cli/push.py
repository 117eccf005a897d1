"""`rollout push`: make a checkpoint folder a running service's next version."""

from pathlib import Path
from typing import Annotated

import typer

from rollout.cli.operate import Address, Name, busy, locate
from rollout.errors import InputError, WeightsError


def push(
    folder: Annotated[
        Path, typer.Argument(help="A safetensors checkpoint of the service's model.", metavar="FOLDER")
    ],
    step: Annotated[int | None, typer.Option(help="A label for the version, which `status` shows.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Fence out a live trainer, whose syncs then fail.")
    ] = False,
    name: Name = None,
    address: Address = None,
    adapter: Annotated[
        str | None,
        typer.Option(help="FOLDER is a PEFT adapter, to be served beside the base under this name."),
    ] = None,
) -> None:
    """Make a checkpoint folder the next version. Running requests carry on under it."""
    from rollout.client.client import RolloutClient
    from trainer_bridge.push import push_folder

    controller = locate(name, address)
    try:
        with busy(f"Pushing {folder}"):
            report = push_folder(RolloutClient.connect(controller.name), folder, step, force, adapter)
    except WeightsError as error:
        raise InputError(f"cannot push {folder}: {error.cause}") from None
    label = "" if step is None else f" (step {step})"
    print(f"Service {controller.name!r} is at version {report.version}{label}, with digest {report.digest}.")
    print(
        f"{report.nbytes / 1e6:,.1f} MB took {report.total_s:.2f} s, with a pause of {report.paused_s:.2f} s."
    )
    if report.lost_engines:
        print(f"Being replaced after a failed commit: {', '.join(report.lost_engines)}.")
