"""The trainer's endpoint: what a script or `rollout gateway --trainer-port` starts."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from pydantic import PositiveFloat

from rollout.client.client import RolloutClient
from rollout.client.recording import MOST_UNWRITTEN_BYTES, open_record
from rollout.common.strict import check_arguments
from rollout.errors import ConfigError
from rollout.gateway.handlers import Handlers, model_names
from rollout.gateway.images import ImageAccess
from rollout.gateway.metrics import GatewayMetrics
from rollout.gateway.server import Server, listen, url_of
from rollout.gateway.trainer.app import TrainerApp
from rollout.gateway.trainer.engine import TrainerEngine
from rollout.gateway.trainer.packing import release_of
from rollout.gateway.trainer.relay import WeightRelay, choose_device
from rollout.prompts.rows import Options
from rollout.types import SyncReport


class TrainerEndpoint:
    """Serves the whole fleet as one vLLM server, from a thread of this process, until it is closed.

    Example:
        with TrainerEndpoint(client, record="run") as endpoint:
            subprocess.run(["python", "train.py", "--vllm_server_base_url", endpoint.url])
    """

    def __init__(
        self,
        client: RolloutClient,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        secret: str | None = None,
        device: str | torch.device | None = None,
        trainer_vllm: str | None = None,
        record: str | os.PathLike[str] | None = None,
        aliases: Sequence[str] = (),
        tool_parser: str | None = "auto",
        reasoning_parser: str | None = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_body_bytes: int = 256 << 20,
    ) -> None:
        """Port 0 is any free one. Without `secret` it makes one up. `device` receives the trainer's broadcast.

        `trainer_vllm` is the version of the trainer's vLLM, which is looked up if the trainer is on this machine.
        `record` is a folder, which gets every sample. The other keywords are as for a `Gateway`.
        """
        check_arguments(PositiveFloat, ConfigError, max_body_bytes=max_body_bytes)
        if secret is not None and not re.fullmatch(r"[\w-]{16,}", secret, re.ASCII):
            raise ConfigError("the secret must be 16 or more letters, digits, dashes and underscores")
        release = None if trainer_vllm is None else release_of(str(trainer_vllm))
        if trainer_vllm is not None and (release is None or not isinstance(trainer_vllm, str)):
            raise ConfigError(f"trainer_vllm must be a version, such as '0.33.0', not {trainer_vllm!r:.80}")
        secret, loop = secret or secrets.token_hex(24), client._loop
        names, options = model_names(loop, aliases), Options.of(None, chat_template_kwargs, 0).template
        self.model = names[0]
        """The name to ask for."""
        self.device = choose_device(client, device)
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(listen(host, port))
            self.url = f"{url_of(listener)}/{secret}"
            """In place of a vLLM server's. Whoever has it can replace the weights."""
            handlers = Handlers(
                loop, names, options, tool_parser, reasoning_parser, ImageAccess((), None), TrainerEngine
            )
            stack.callback(handlers.close)
            writer = None
            if record is not None:
                writer = open_record(loop.service, record, MOST_UNWRITTEN_BYTES)
                stack.enter_context(contextlib.closing(writer))
            self._relay = WeightRelay(client, self.device, release)
            stack.callback(self._relay.close)
            self._metrics = GatewayMetrics(url_of(listener))
            app = TrainerApp(client, secret, handlers, self._relay, writer, max_body_bytes, self._metrics)
            stack.enter_context(loop.reporting(self._metrics.report))
            stack.callback(Server(app, listener).close)
            stack.callback(self._relay.leave, "the endpoint was closed")  # so that its requests are answered
            self._stack = stack.pop_all()

    @property
    def reports(self) -> list[SyncReport]:
        """One for each update that has been committed, in order."""
        return list(self._relay.bridges.reports)

    def metrics(self, prefix: str = "endpoint/") -> dict[str, float]:
        """As `Gateway.metrics`, for its requests."""
        return self._metrics.flat(prefix)

    def close(self) -> None:
        """Stop listening, give up an update that has not been finished, and finish the record."""
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
