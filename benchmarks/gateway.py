"""Tokens/s through the gateway's sessions, beside the Python client and `vllm serve`."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import requests

from benchmarks.common import ratio, spread, until
from benchmarks.http_load import Load
from benchmarks.slices import Rival, can_slice, race
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, ServiceError
from rollout.client.client import service_info
from rollout.engine.args import engine_env, vllm_args
from rollout.models import checkpoint
from rollout.protocol.messages import Launch

_GROUP = 32
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_FOR_TRAINING = {"logprobs": True, "return_token_ids": True}
_TARGETS = {
    "gateway_over_client": {"at_least": 0.9},
    "gateway_over_vllm_serve": {"at_least": 1.0},
    "streamed_over_vllm_serve": {"at_least": 1.0},
}


def _chats(count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": secrets.token_hex(8)}] for _ in range(count)]


def _groups(count: int) -> Iterator[list[list[dict[str, str]]]]:
    return (_chats(min(_GROUP, count - start)) for start in range(0, count, _GROUP))


@contextlib.contextmanager
def vllm_serve(launch: Launch, key: str, *flags: str) -> Iterator[tuple[str, int]]:
    """With the service's engine settings, and vLLM's own scheduler. Gives its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        str(Path(sys.executable).with_name("vllm")),
        "serve",
        str(checkpoint.locate_policy(launch.config)),
    ]
    command += ["--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log", *flags]
    for name, value in vllm_args(launch).items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            command.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None and name not in ("model", "scheduler_cls"):
            command.append(f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    env = os.environ | engine_env(launch) | {"VLLM_API_KEY": key, "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "600"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True) as server,
    ):

        def answers() -> bool:
            if server.poll() is not None:
                log.seek(0)
                raise ServiceError(f"vllm serve did not start: {log.read()[-2000:]}")
            with contextlib.suppress(requests.ConnectionError):
                return requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok
            return False

        try:
            until(answers)
            yield f"http://127.0.0.1:{port}/v1", server.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


class Ours:
    """A Ray actor that holds the client and the gateway, as a trainer's process does."""

    def start(self, client: RolloutClient) -> int:
        from rollout.gateway import Gateway

        self._client, self._gateway = client, Gateway(client)
        return os.getpid()

    def direct(self, batch: int, length: int) -> int:
        samples = self._client.generate(_chats(batch), Sampling(max_tokens=length, ignore_eos=True))
        return sum(len(sample.token_ids) for sample in samples if sample.text is not None)  # text, too

    def served(self, load: Any, batch: int, request: dict[str, Any]) -> int:
        """As in a training loop, a group's sessions are opened as it starts, and exported as soon as it ends."""
        playing, tokens = {}, 0
        for chats in _groups(batch):
            sessions = [self._gateway.session() for _ in chats]
            agents = [(each.base_url, each.api_key, chat) for each, chat in zip(sessions, chats, strict=True)]
            playing[load.play.remote(agents, request)] = sessions
        while playing:
            ray.get(ended := ray.wait(list(playing))[0][0])
            for session in playing.pop(ended):
                session.close()
                tokens += sum(sum(sample.loss_mask) for sample in session.trajectories())
        return tokens


class _Service:
    """Its rivals: the Python client, and agents that go through the gateway."""

    def __init__(self, stack: contextlib.ExitStack, config: ServiceConfig, batch: int, length: int) -> None:
        self.client = stack.enter_context(RolloutService.start(config)).client()
        self._front, self._load = start_actor(stack, Ours), start_actor(stack, Load)
        self._batch, self._length = batch, length
        starts = [self._front.start.remote(self.client), self._load.pid.remote()]
        self._pids = [self.client.status().engines[0].pid, *ray.get(starts)]

    def direct(self) -> Rival:
        return Rival(lambda: ray.get(self._front.direct.remote(self._batch, self._length)), self._pids)

    def gateway(self, request: dict[str, Any]) -> Rival:
        return Rival(lambda: ray.get(self._front.served.remote(self._load, self._batch, request)), self._pids)


def start_actor(stack: contextlib.ExitStack, kind: type) -> Any:
    stack.callback(ray.kill, actor := ray.remote(kind).options(num_cpus=0).remote())
    return actor


def _rates(
    config: ServiceConfig, rounds: int, batch: int, length: int
) -> Iterator[tuple[str, dict[str, list[float]]]]:
    """On newly started engines, each match's tokens/s for `ours` and `theirs`, round by round."""
    request, key = {"max_completion_tokens": length, "ignore_eos": True}, secrets.token_hex(8)
    with contextlib.ExitStack() as stack:
        one = other = _Service(stack, config, batch, length)
        launch, load = service_info(one.client).launch, start_actor(stack, Load)
        if can_slice(launch.device):  # both sides then have a batch under way, so each needs an engine
            other = _Service(stack, config.replace(name=f"{config.name}-twin"), batch, length)
        url, server = stack.enter_context(vllm_serve(launch, key))

        def serve(extra: dict[str, Any]) -> Rival:
            def work() -> int:
                groups = ([(url, key, chat) for chat in chats] for chats in _groups(batch))
                return sum(
                    n for n, _ in ray.get([load.play.remote(each, request | extra) for each in groups])
                )

            return Rival(work, [server, ray.get(load.pid.remote())])

        for name, ours, theirs in (
            ("gateway_over_client", one.gateway(request), other.direct()),
            ("gateway_over_client", other.gateway(request), one.direct()),
            ("gateway_over_vllm_serve", one.gateway(request), serve({})),
            ("gateway_over_vllm_serve", other.gateway(request), serve({})),
            ("streamed_over_vllm_serve", one.gateway(request | _STREAM), serve(_STREAM)),
            ("gateway_over_vllm_serve_with_logprobs", other.gateway(request), serve(_FOR_TRAINING)),
        ):
            yield name, race({"ours": ours, "theirs": theirs}, rounds, launch.device)


def run(
    config: ServiceConfig, rounds: int, starts: int = 1, batch: int = 256, length: int = 96
) -> dict[str, Any]:
    config = config.replace(engines=1, trainer_gpus=0)
    if "gpu_memory_utilization" in config.engine_args or config.device == "cuda":
        config = config.replace(engine_args={"gpu_memory_utilization": 0.4})  # they may share one GPU
    ours, theirs = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    for _ in range(starts):
        for name, rates in _rates(config, -(-rounds // starts), batch, length):
            ours[name] += rates["ours"]
            theirs[name] += rates["theirs"]
    result = {"batch": batch, "tokens_each": length, "starts": starts}
    rivals = {"rivals_tokens_per_s": {name: spread(rates) for name, rates in theirs.items()}}
    return (
        result | rivals | {name: ratio(ours[name], theirs[name], **_TARGETS.get(name, {})) for name in ours}
    )
