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
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ray
import requests

from benchmarks.common import interleave, ratio, spread, until
from benchmarks.http_load import Load
from rollout import RolloutService, Sampling, ServiceConfig, ServiceError
from rollout.client.client import service_info
from rollout.engine.args import engine_env, vllm_args
from rollout.models import checkpoint
from rollout.protocol.messages import Launch

_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


def _chats(count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": secrets.token_hex(8)}] for _ in range(count)]


@contextlib.contextmanager
def _vllm_serve(launch: Launch, key: str) -> Iterator[str]:
    """With the service's engine settings, and vLLM's own scheduler."""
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
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def run(config: ServiceConfig, rounds: int, batch: int = 256, length: int = 96) -> dict[str, Any]:
    """One engine each, taking turns. Each request has a session of its own, whose opening and export are timed too."""
    from rollout.gateway import Gateway

    config = config.replace(engines=1, trainer_gpus=0)
    if "gpu_memory_utilization" in config.engine_args or config.device == "cuda":
        config = config.replace(engine_args={"gpu_memory_utilization": 0.4})  # they may share one GPU
    request, key = {"max_completion_tokens": length, "ignore_eos": True}, secrets.token_hex(8)
    with (
        RolloutService.start(config) as service,
        Gateway(client := service.client()) as gateway,
        _vllm_serve(service_info(client).launch, key) as url,
    ):
        load = ray.remote(Load).options(num_cpus=0).remote()

        def direct() -> float:
            chats, began = _chats(batch), time.perf_counter()
            samples = client.generate(chats, Sampling(max_tokens=length, ignore_eos=True))
            tokens = sum(len(sample.token_ids) for sample in samples if sample.text is not None)  # text, too
            return tokens / (time.perf_counter() - began)

        def ours(extra: dict[str, Any]) -> float:
            chats, began = _chats(batch), time.perf_counter()
            sessions = [gateway.session() for _ in chats]
            agents = [(each.base_url, each.api_key, chat) for each, chat in zip(sessions, chats, strict=True)]
            ray.get(load.play.remote(agents, request | extra))
            tokens = 0
            for session in sessions:
                session.close()
                tokens += sum(sum(sample.loss_mask) for sample in session.trajectories())
            return tokens / (time.perf_counter() - began)

        def theirs(extra: dict[str, Any]) -> float:
            agents = [(url, key, chat) for chat in _chats(batch)]
            tokens, seconds = ray.get(load.play.remote(agents, request | extra))
            return tokens / seconds

        rivals = {"client": direct, "gateway": partial(ours, {}), "gateway_streamed": partial(ours, _STREAM)}
        rivals |= {"vllm_serve": partial(theirs, {}), "vllm_serve_streamed": partial(theirs, _STREAM)}
        rivals["vllm_serve_with_logprobs"] = partial(theirs, {"logprobs": True, "return_token_ids": True})
        rates = interleave(rivals, rounds)
        ray.kill(load)
    return {
        "batch": batch,
        "tokens_each": length,
        "tokens_per_s": {name: spread(values) for name, values in rates.items()},
        "gateway_over_client": ratio(rates["gateway"], rates["client"], at_least=0.9),
        "streamed_over_client": ratio(rates["gateway_streamed"], rates["client"]),
        "gateway_over_vllm_serve": ratio(rates["gateway"], rates["vllm_serve"], at_least=1),
        "streamed_over_vllm_serve": ratio(
            rates["gateway_streamed"], rates["vllm_serve_streamed"], at_least=1
        ),
        "gateway_over_vllm_serve_with_logprobs": ratio(rates["gateway"], rates["vllm_serve_with_logprobs"]),
    }
