"""The gateway: what a training loop or `rollout gateway` starts."""

from __future__ import annotations

import contextlib
import os
import random
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat

from rollout.client.client import RolloutClient
from rollout.client.recording import open_record
from rollout.common.plain import unwrap
from rollout.common.strict import check_arguments
from rollout.errors import ConfigError, InputError
from rollout.gateway.apis import Apis
from rollout.gateway.app import App
from rollout.gateway.handlers import Handlers, model_names
from rollout.gateway.images import ImageAccess
from rollout.gateway.metrics import GatewayMetrics
from rollout.gateway.registry import Registry
from rollout.gateway.server import Server, listen, url_of
from rollout.gateway.session import Session, SessionSpec
from rollout.prompts.history import History, check_history
from rollout.prompts.rows import Options
from rollout.sampling import NEUTRAL, Sampling

_Index = Annotated[int, Field(ge=0, lt=2**63)]


class Gateway:
    """Serves OpenAI's and Anthropic's APIs from a thread of this process, until it is closed.

    Example:
        with Gateway(client) as gateway, gateway.session() as session:
            openai = OpenAI(base_url=session.base_url, api_key=session.api_key)
            openai.chat.completions.create(model=gateway.model, messages=chat)
        trajectories = session.trajectories()
    """

    def __init__(
        self,
        client: RolloutClient,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        api_key: str | None = None,
        aliases: Sequence[str] = (),
        tool_parser: str | None = "auto",
        reasoning_parser: str | None = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        history: History | None = None,
        max_sessions: int = 4096,
        max_session_tokens: int = 1 << 22,
        max_body_bytes: int = 16 << 20,
        idle_timeout_s: float = 3600.0,
        image_hosts: Sequence[str] = (),
        image_folder: str | os.PathLike[str] | None = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        """Port 0 is any free one. Without `api_key` it makes one up. `aliases` are more names for the model.

        An image must be in its request, unless its URL leads to one of `image_hosts` or into `image_folder`.
        `record` is a folder, which gets each session's trajectories when it is closed.
        """
        check_arguments(
            PositiveFloat,
            ConfigError,
            max_sessions=max_sessions,
            max_session_tokens=max_session_tokens,
            max_body_bytes=max_body_bytes,
            idle_timeout_s=idle_timeout_s,
        )
        if api_key is not None and not (
            api_key.isascii() and api_key.isprintable() and api_key.split() == [api_key]
        ):
            raise ConfigError("api_key must be ASCII with no white space, and not empty")
        check_history(history)
        access = ImageAccess(image_hosts, image_folder)
        options, loop = Options.of(None, chat_template_kwargs, 0).template, client._loop
        self.model = loop.service.launch.config.model
        """The name to ask for."""
        self.api_key = api_key or f"rg-{secrets.token_hex(24)}"
        """Opens sessions, and samples outside any. Give an agent its session's key instead."""
        self.max_sessions = max_sessions
        self._history, self._max_session_tokens = history, max_session_tokens
        names = model_names(loop, aliases)
        with contextlib.ExitStack() as stack:
            writer = None
            if record is not None:
                writer = stack.enter_context(contextlib.closing(open_record(loop.service, record)))
            self.record = writer.folder if writer else None
            listener = stack.enter_context(listen(host, port))
            self.url = url_of(listener)
            self._handlers = handlers = Handlers(loop, names, options, tool_parser, reasoning_parser, access)
            stack.callback(handlers.close)
            self.tool_parser, self.reasoning_parser = handlers.tool_parser, handlers.reasoning_parser
            self._registry = Registry(
                loop, self.url, self.model, self.api_key, max_sessions, idle_timeout_s, writer
            )
            self._metrics = GatewayMetrics(self.url, self.stats)
            app = App(
                client, Apis(handlers), self._registry, self._open, self.stats, max_body_bytes, self._metrics
            )
            stack.enter_context(loop.reporting(self._metrics.report))
            stack.callback(Server(app, listener, self._registry.sweep).close)
            stack.callback(self._registry.close)
            self._stack = stack.pop_all()

    def session(
        self,
        *,
        prompt_index: int = 0,
        sample_index: int = 0,
        metadata: Mapping[str, Any] | None = None,
        sampling: Sampling | None = None,
        history: History | None = None,
        priority: int = 0,
    ) -> Session:
        """Open a session for one run of an agent. The indices and `metadata` label its trajectories.

        The fields that are set in `sampling` fill those that a request leaves out.
        """
        return self._open(None, prompt_index, sample_index, metadata, sampling, history, priority)

    def sessions(self) -> list[Session]:
        """Those that are open, and those that the idle timeout or `close` has ended before they were exported."""
        return self._registry.sessions()

    def _open(
        self,
        name: str | None,
        prompt_index: int,
        sample_index: int,
        metadata: Mapping[str, Any] | None,
        sampling: Sampling | None,
        history: History | None,
        priority: int,
    ) -> Session:
        check_history(history)
        check_arguments(_Index, prompt_index=prompt_index, sample_index=sample_index)
        if not isinstance(labels := unwrap({} if metadata is None else metadata), Mapping):
            raise InputError(f"metadata must be a mapping, not {type(metadata).__name__}")
        if not isinstance(sampling := sampling or NEUTRAL, Sampling):
            raise InputError(f"sampling must be a Sampling, not {type(sampling).__name__}")
        seed = random.SystemRandom().getrandbits(63) if sampling.seed is None else sampling.seed
        priority, history = Options.of(None, None, priority).priority, history or self._history
        indices = int(prompt_index), int(sample_index)
        return self._registry.open(
            SessionSpec(*indices, labels, sampling, history, priority, seed, self._max_session_tokens), name
        )

    def stats(self) -> dict[str, Any]:
        """How many sessions are `open`, `closed` and (of those) `expired`, with the `turns` and `forks` of all."""
        counts = {"ignored": dict(self._handlers.ignored), "bad_calls": dict(self._handlers.bad_calls)}
        return self._registry.counts() | counts

    def metrics(self, prefix: str = "gateway/") -> dict[str, float]:
        """Flat numbers for a logger. Counts are since it started, and latencies are of the latest requests."""
        return self._metrics.flat(prefix)

    def close(self) -> None:
        """Stop listening, and close every session. If the record cannot be written it raises, and may be retried."""
        self._stack.close()
        if self._registry.record:  # a disk that was full the last time may have room now
            self._registry.record.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
