"""Tokens/s through the gateway's sessions, beside the Python client and `vllm serve`."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import requests

from benchmarks.common import judged, ratio, spread, until
from benchmarks.http_load import Load
from benchmarks.slices import Rival, race
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, ServiceError
from rollout.client.client import service_info
from rollout.engine.args import engine_env, vllm_args
from rollout.models import checkpoint
from rollout.protocol.messages import Launch

_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def _chats(count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": secrets.token_hex(8)}] for _ in range(count)]


@contextlib.contextmanager
def _vllm_serve(launch: Launch, key: str) -> Iterator[tuple[str, int]]:
    """With the service's engine settings, and vLLM's own scheduler. Gives its URL and its process."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [
        str(Path(sys.executable).with_name("vllm")),
        "serve",
        str(checkpoint.locate_policy(launch.config)),
    ]
    command += ["--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"]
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
        """Each request has a session of its own, which is opened and exported here."""
        sessions = [self._gateway.session() for _ in range(batch)]
        agents = [
            (each.base_url, each.api_key, chat) for each, chat in zip(sessions, _chats(batch), strict=True)
        ]
        ray.get(load.play.remote(agents, request))
        for session in sessions:
            session.close()
        return sum(sum(sample.loss_mask) for session in sessions for sample in session.trajectories())


def _rates(config: ServiceConfig, rounds: int, batch: int, length: int) -> dict[str, dict[str, list[float]]]:
    """One engine each, newly started. For each match, the tokens/s of both sides, round by round."""
    request, key = {"max_completion_tokens": length, "ignore_eos": True}, secrets.token_hex(8)
    with (
        RolloutService.start(config) as service,
        _vllm_serve(service_info(client := service.client()).launch, key) as (url, server),
    ):
        actors = front, *loads = [
            ray.remote(kind).options(num_cpus=0).remote() for kind in (Ours, Load, Load)
        ]
        pids = ray.get([front.start.remote(client), *(load.pid.remote() for load in loads)])
        our_pids, their_pids = [client.status().engines[0].pid, *pids[:2]], [server, pids[2]]

        def gateway(extra: dict[str, Any]) -> Rival:
            return Rival(lambda: ray.get(front.served.remote(loads[0], batch, request | extra)), our_pids)

        def serve(extra: dict[str, Any]) -> Rival:
            def work() -> int:
                agents = [(url, key, chat) for chat in _chats(batch)]
                return ray.get(loads[1].play.remote(agents, request | extra))[0]

            return Rival(work, their_pids)

        matches = {
            "client": (Rival(lambda: ray.get(front.direct.remote(batch, length)), our_pids), serve({})),
            "gateway": (gateway({}), serve({})),
            "streamed": (gateway(_STREAM), serve(_STREAM)),
            "with_logprobs": (gateway({}), serve({"logprobs": True, "return_token_ids": True})),
        }
        rates = {
            name: race({"ours": ours, "theirs": theirs}, rounds, service_info(client).launch.device)
            for name, (ours, theirs) in matches.items()
        }
        for actor in actors:
            ray.kill(actor)
    return rates


def run(
    config: ServiceConfig, rounds: int, starts: int = 1, batch: int = 256, length: int = 96
) -> dict[str, Any]:
    """The client and the gateway share an engine, so they are compared by how each does against `vllm serve`."""
    config = config.replace(engines=1, trainer_gpus=0)
    if "gpu_memory_utilization" in config.engine_args or config.device == "cuda":
        config = config.replace(engine_args={"gpu_memory_utilization": 0.4})  # they may share one GPU
    runs = [_rates(config, -(-rounds // starts), batch, length) for _ in range(starts)]

    def rates(match: str, side: str) -> list[float]:
        return [rate for each in runs for rate in each[match][side]]

    def over(match: str) -> list[float]:
        return list(map(operator.truediv, rates(match, "ours"), rates(match, "theirs")))

    return {
        "batch": batch,
        "tokens_each": length,
        "starts": starts,
        "tokens_per_s": {
            name: {side: spread(rates(name, side)) for side in sides} for name, sides in runs[0].items()
        },
        "gateway_over_client": ratio(over("gateway"), over("client"), at_least=0.9),
        "client_over_vllm_serve": spread(over("client")),
        "gateway_over_vllm_serve": judged(spread(over("gateway")), at_least=1),
        "streamed_over_vllm_serve": judged(spread(over("streamed")), at_least=1),
        "gateway_over_vllm_serve_with_logprobs": spread(over("with_logprobs")),
    }
