"""`rollout up`, `status`, `scale`, `push`, `down` and `submit`: a service that outlives the command."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollout.common.dependencies import require_vllm
from rollout.common.text import harmless
from rollout.errors import InputError, ServiceError, WeightsError

if TYPE_CHECKING:
    from rollout.config import ServiceConfig
    from rollout.controller.handle import ControllerHandle


Name = Annotated[str | None, typer.Option(help="The service. It may be left out where there is only one.")]
Address = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="The Ray cluster. By default RAY_ADDRESS, or this machine's."),
]
_WATCH_S = 1.0
_PIPE_WIDTH = 1000


def up(
    config: Annotated[
        Path, typer.Argument(help="A service config.", envvar="ROLLOUT_CONFIG", metavar="CONFIG")
    ],
    name: Annotated[str | None, typer.Option(help="By default the config's.")] = None,
    address: Address = None,
    metrics_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="For Prometheus, if this starts the cluster.")
    ] = None,
) -> None:
    """Start a service that runs until `rollout down`. Without a Ray cluster, start one on loopback."""
    from rollout.config import ServiceConfig

    settings = ServiceConfig.load(config)
    if name is not None:
        settings = settings.replace(name=name)
    require_vllm("`rollout up`")

    from rollout import cluster
    from rollout.service import RolloutService

    with _cluster_for(settings, address, metrics_port) as settings:
        with busy(f"Starting {settings.engines} engine(s) of {settings.model}"):
            RolloutService.start(settings, detached=True)
        print(f"Service {settings.name!r} is up with {settings.engines} engine(s).")
        print("\n".join(_places(cluster.endpoints())))


def status(
    name: Name = None,
    address: Address = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh each second, until Ctrl-C.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: with --watch, a line each time.")
    ] = False,
) -> None:
    """Show the service's version, engines, load and clients, and why any engine is idle."""
    from rich.console import Console
    from rich.live import Live

    from rollout import cluster
    from rollout.cli.status_view import render
    from rollout.controller.actor import Controller

    controller, console = locate(name, address), Console(highlight=False)
    if not console.is_terminal:  # or a pipe would get cells that are cut to fit 80 columns
        console.width = _PIPE_WIDTH
    in_place = watch and not as_json and console.is_terminal
    screen = Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext()
    with contextlib.suppress(*([KeyboardInterrupt] if watch else [])), screen as live:
        while True:
            now, places = controller.call(Controller.status, True), cluster.endpoints()
            if as_json:
                record = dataclasses.asdict(now) | {"cluster": places}
                print(json.dumps(record, indent=None if watch else 2), flush=True)
            elif live:
                live.update(render(now, _places(places)), refresh=True)
            else:
                console.print(render(now, _places(places)))
            if not watch:
                return
            time.sleep(_WATCH_S)


def scale(
    engines: Annotated[int, typer.Argument(min=1, help="How many engines to have.", metavar="N")],
    name: Name = None,
    address: Address = None,
    wait: Annotated[bool, typer.Option(help="Return only when the fleet has that size.")] = True,
) -> None:
    """Grow or shrink the fleet. Requests on an engine that goes carry on elsewhere."""
    from rollout.client.client import RolloutClient

    controller = locate(name, address)
    with busy(f"Scaling to {engines} engine(s)"):
        RolloutClient.connect(controller.name).scale(engines, wait=wait)
    print(f"Service {controller.name!r} {'has' if wait else 'is scaling to'} {engines} engine(s).")


def trainer_gpus(name: Name = None, address: Address = None) -> None:
    """Print this node's GPUs that are the trainer's, as CUDA_VISIBLE_DEVICES takes them."""
    from rollout.controller.actor import Controller

    controller = locate(name, address)
    if not (ids := controller.trainer_gpus_here()):
        nodes = ", ".join(each.node for each in controller.call(Controller.status).trainer_gpus)
        hint = f"they are on {nodes}" if nodes else "set trainer_gpus in its config"
        raise ServiceError(f"service {controller.name!r} leaves the trainer no GPU on this node: {hint}")
    print(",".join(ids))


def down(name: Name = None, address: Address = None) -> None:
    """Stop the service. The cluster that `rollout up` started ends with its last service."""
    from rollout import service
    from rollout.cluster import head

    try:
        controller = locate(name, address, any_version=True)  # after an upgrade too
    except ServiceError:
        # The last service on the head may have been a job's, which ended by itself.
        if name or address or not (head.find() and head.end_if_idle()):
            raise
    else:
        service.stop(controller)
        print(f"Service {controller.name!r} is down.")
        if not (head.find() and head.end_if_idle()):
            return
    print("The Ray cluster that `rollout up` started has ended.")


def locate(name: str | None, address: str | None, *, any_version: bool = False) -> ControllerHandle:
    """Connect to the service that the options mean."""
    from rollout import cluster
    from rollout.cluster import head
    from rollout.controller.handle import ControllerHandle

    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        known = {each: place for each, place in cluster.known().items() if name in (None, each)}
        local = head.find()
        if len(places := set(known.values())) > 1:
            raise _ambiguous(sorted(known))
        address = places.pop() if places else local.address if local else cluster.started_by_hand()
    missing = f"no service{f' named {name!r}' if name else ''} is running"
    if not address:
        raise ServiceError(f"{missing} here; start one with `rollout up CONFIG`, or give --address")
    cluster.acquire(address, start=False, hold=False)
    running = cluster.services()
    if name is None and len(running) > 1:
        raise _ambiguous(running)
    if not running or name not in (None, *running):
        others = f", which has {', '.join(running)}" if running else ""
        raise ServiceError(f"{missing} on the Ray cluster at {address}{others}")
    return ControllerHandle.find(name or running[0], any_version=any_version)


def _ambiguous(names: list[str]) -> InputError:
    return InputError(f"several services are running ({', '.join(names)}); choose one with --name")


@contextlib.contextmanager
def _cluster_for(config: ServiceConfig, address: str | None, port: int | None) -> Iterator[ServiceConfig]:
    """Connect to a cluster that outlives this command, and fit the config to it."""
    from rollout import cluster
    from rollout.cluster import head
    from rollout.controller.placement import demand

    local = head.find()
    address = (
        address or os.environ.get("RAY_ADDRESS") or (local.address if local else cluster.started_by_hand())
    )
    if address == "local":
        address = local.address if local else None
    if port and address:
        raise InputError(
            f"--metrics-port is for a new cluster, and this service would join the one at {address}"
        )
    if address and not (local and address == local.address):
        cluster.acquire(address, start=False, hold=False)
        yield config
        return
    if port and cluster.reachable(f"127.0.0.1:{port}"):
        raise InputError(f"--metrics-port {port} is in use")
    if not local:
        print("Starting a Ray cluster on this machine", file=sys.stderr)
    with head.lease(config.trainer_gpus, port) as local:
        if config.trainer_gpus > local.trainer_gpus:
            raise ServiceError(
                f"the running cluster leaves {local.trainer_gpus} GPU(s) to trainers, and trainer_gpus is "
                f"{config.trainer_gpus}; stop its services first"
            )
        # The trainer's GPUs are already hidden from this cluster, and no node will ever join it.
        yield config.replace(
            device=demand.resolve_device(config, []) if config.trainer_gpus else config.device,
            trainer_gpus=0,
            recovery={"wait_for_nodes_s": 0},
            sync={"keep_dir": config.sync.keep_dir or local.folder},
        )


def _places(places: dict[str, Any]) -> list[str]:
    rows = [("Ray address", places["address"]), ("Job API", places["jobs"])]
    rows += [("Metrics", url) for url in places["metrics"]] + [("Logs", places["logs"])]
    return [f"{title:<12} {value}" for title, value in rows if value]


def busy(text: str) -> contextlib.AbstractContextManager[Any]:
    from rich.console import Console
    from rich.text import Text

    text = harmless(text, one_line=True)
    if (console := Console(stderr=True)).is_terminal:
        return console.status(Text(text))
    print(text, file=sys.stderr)
    return contextlib.nullcontext()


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
