"""A trainer's side of the endpoint, step by step: vLLM's rendezvous and packing, over the stand-in for NCCL."""

import contextlib
import functools
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import ray
import torch
from vllm.distributed.weight_transfer import nccl_common
from vllm.distributed.weight_transfer.packed_tensor import dtype_name, packed_nccl_broadcast_producer
from vllm.utils.network_utils import get_open_port

from rollout.common.threads import spawn

WAIT_S = 60
ROOT = Path(__file__).parents[1]
ON_STAND_INS = [sys.executable, "-m", "tests.foreign.stand_ins"]


def gateway_command(*options):
    """For the shared service."""
    where = ["--name", "shared", "--address", ray.get_runtime_context().gcs_address]
    return [
        *ON_STAND_INS,
        Path(sys.executable).with_name("rollout"),
        "gateway",
        "--port",
        "0",
        *where,
        *options,
    ]


@contextlib.contextmanager
def running_gateway(*options, env=None):
    """Gives the trainer's URL, as the command prints it."""
    command = gateway_command("--trainer-port", "0", *options)
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(found[1] for line in process.stdout if (found := re.match(r"Trainer: (\S+)", line)))
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def call(endpoint, path, method="POST", /, params=None, **body):
    url = endpoint.url + path
    return httpx.request(method, url, params=params, json=body or None, timeout=WAIT_S, trust_env=False)


def ok(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()


def refusal(reply, status):
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def named(model):
    return [(name, weight.data) for name, weight in model.named_parameters()]


def announce(tensors):
    return {
        "names": [name for name, _ in tensors],
        "dtype_names": [dtype_name(tensor.dtype) for _, tensor in tensors],
        "shapes": [list(tensor.shape) for _, tensor in tensors],
    }


class Sender:
    """`layout` is how it really packs: as the installed vLLM does, as 0.33 did, or not at all."""

    def __init__(self, endpoint, layout="split", size=20_000, **handshake):
        self.post, self._layout, self._size = functools.partial(call, endpoint), layout, size
        info = {
            "master_address": "127.0.0.1",
            "master_port": get_open_port(),
            "rank_offset": 1,
            "world_size": 2,
        }
        info |= {"packed": layout is not None, "packed_buffer_size_bytes": size} | handshake
        joining = spawn("post", lambda: self.post("/init_weight_transfer_engine", init_info=info))
        self.group = nccl_common.trainer_init(info)
        self.joined = joining.result(WAIT_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.group.destroy()
        self.group.group.store = None

    def send(self, tensors, info=None):
        """As vLLM's sender does, it reads the reply only once its broadcast has ended."""
        info = announce(tensors) if info is None else info
        reply = spawn("post", lambda: self.post("/update_weights", update_info=info))
        spawn("broadcast", lambda: self.broadcast(tensors)).result(WAIT_S)
        return reply.result(WAIT_S)

    def update(self, tensors, info=None, **finish):
        ok(self.post("/start_weight_update"))
        ok(self.send(tensors, info))
        return ok(self.post("/finish_weight_update", **finish))["version"]

    def broadcast(self, tensors):
        if self._layout == "split":
            packed_nccl_broadcast_producer(iter(tensors), self.group, 0, lambda pair: pair[1], self._size)
            return
        held = []
        for _, tensor in tensors:
            held.append(tensor.flatten().view(torch.uint8))
            if self._layout is None or sum(map(len, held)) > self._size:
                self.group.broadcast(torch.cat(held), 0)
                held = []
        if held:
            self.group.broadcast(torch.cat(held), 0)
