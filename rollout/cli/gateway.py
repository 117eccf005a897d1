"""`rollout gateway`: OpenAI's and Anthropic's APIs in front of a running service."""

import contextlib
import gc
import os
import signal
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rollout.cli.operate import Address, Name, busy, locate
from rollout.common.dependencies import require_vllm
from rollout.errors import InputError, ServiceError, one_line
from rollout.protocol.gateway import KEY_VARIABLE

if TYPE_CHECKING:
    from rollout.client.client import RolloutClient

SECRET_VARIABLE = "ROLLOUT_TRAINER_SECRET"
_RETRY_S = 2.0
_Parser = Annotated[str, typer.Option(metavar="NAME", help="vLLM's name for it, auto or none.")]


def gateway(
    host: Annotated[str, typer.Option(help="0.0.0.0 listens on every interface.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any free one.")] = 8000,
    alias: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name for the model.")
    ] = None,
    tool_parser: _Parser = "auto",
    reasoning_parser: _Parser = "auto",
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file, in place of the model's.")] = None,
    history: Annotated[
        str | None,
        typer.Option(
            metavar="sampled|template", help="What counts where the template rewrites earlier replies."
        ),
    ] = None,
    max_sessions: Annotated[int | None, typer.Option(min=1, help="Open at once (4,096).")] = None,
    max_session_tokens: Annotated[int | None, typer.Option(min=1, help="In one session (4,194,304).")] = None,
    max_body_bytes: Annotated[int | None, typer.Option(min=1, help="In one request (16 MiB).")] = None,
    idle_timeout_s: Annotated[
        float | None, typer.Option(help="Until an unused session is closed (3,600).")
    ] = None,
    image_host: Annotated[
        list[str] | None, typer.Option(metavar="HOST[:PORT]", help="Images may be fetched from it.")
    ] = None,
    image_folder: Annotated[
        Path | None, typer.Option(help="Images may be read from it, as file:// URLs.")
    ] = None,
    trainer_port: Annotated[
        int | None,
        typer.Option(
            min=0, max=65535, help="Also serve a trainer here, as one vLLM server. 0 is any free one."
        ),
    ] = None,
    trainer_host: Annotated[str | None, typer.Option(help="Where that port listens (127.0.0.1).")] = None,
    trainer_vllm: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The trainer's vLLM, if it is on another machine.")
    ] = None,
    relay_device: Annotated[
        str | None, typer.Option(metavar="cuda:N", help="The GPU that receives the trainer's broadcast.")
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Write the sessions' and the trainer's trajectories here."),
    ] = None,
    wait: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="For the service to appear.")] = 0,
    name: Name = None,
    address: Address = None,
) -> None:
    """Serve agents until Ctrl-C. The key is $ROLLOUT_GATEWAY_KEY, or else a new one, which is printed.

    The secret in a trainer's URL is $ROLLOUT_TRAINER_SECRET, or else a new one.
    """
    from rollout.prompts.history import check_history

    check_history(history)
    for_trainer = _given(host=trainer_host, trainer_vllm=trainer_vllm, device=relay_device)
    if for_trainer and trainer_port is None:
        raise InputError("--trainer-host, --trainer-vllm and --relay-device need --trainer-port")
    for_trainer |= _given(secret=(secret := os.environ.get(SECRET_VARIABLE)) and secret.strip())
    for_agents = _given(
        history=history,
        max_sessions=max_sessions,
        max_session_tokens=max_session_tokens,
        idle_timeout_s=idle_timeout_s,
        image_hosts=image_host,
        image_folder=image_folder,
        record=record,
        api_key=(key := os.environ.get(KEY_VARIABLE)) and key.strip(),
    )
    for_both = _given(
        aliases=alias,
        max_body_bytes=max_body_bytes,
        chat_template_kwargs=chat_template and {"chat_template": _read_template(chat_template)},
    )
    for_both |= {"tool_parser": _parser(tool_parser), "reasoning_parser": _parser(reasoning_parser)}
    require_vllm("`rollout gateway`")
    client = _connect(name, address, wait)
    with contextlib.ExitStack() as stack:
        with busy("Starting the gateway"):
            from rollout.gateway import Gateway, TrainerEndpoint

            running = stack.enter_context(Gateway(client, host=host, port=port, **for_agents, **for_both))
            if trainer_port is not None:
                for_trainer |= _given(record=record)
                endpoint = TrainerEndpoint(client, port=trainer_port, **for_trainer, **for_both)
                stack.enter_context(endpoint)
        # Each full collection would walk the million objects of vLLM's modules, and stall every agent for 0.5 s.
        gc.collect()
        gc.freeze()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        print(f"Serving {running.model} at {running.url}/v1")
        print(
            f"Parsers: {running.tool_parser or 'none'} for tools, {running.reasoning_parser or 'none'} for reasoning"
        )
        if trainer_port is not None:
            shown = f"{endpoint.url.rpartition('/')[0]}/${SECRET_VARIABLE}" if secret else endpoint.url
            print(f"Trainer: {shown} (its weights come through {endpoint.device})")
        print(f"Key: {f'${KEY_VARIABLE}' if key else running.api_key}", flush=True)
        while True:
            signal.pause()
    if lost := len(running.sessions()):
        print(
            f"{lost:,} sessions were never exported, and are lost. --record would have written them.",
            file=sys.stderr,
        )


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _parser(name: str) -> str | None:
    return None if name == "none" else name


def _read_template(path: Path) -> str:
    try:
        template = path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the chat template {path} as UTF-8: {one_line(error)}") from None
    if not template.strip():
        raise InputError(f"the chat template {path} is empty")
    return template


def _connect(name: str | None, address: str | None, wait_s: float) -> "RolloutClient":
    from rollout.client.client import RolloutClient

    deadline = time.monotonic() + wait_s
    while True:
        try:
            return RolloutClient.connect(locate(name, address).name)
        except ServiceError:
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_S)
