"""The loop of grpo.py, on a policy that FSDP2 shards over several ranks. It takes the same options.

torchrun --nproc-per-node 2 examples/grpo_fsdp.py
torchrun --nproc-per-node 4 examples/grpo_fsdp.py --config configs/h100-8.yaml

The first rank runs the loop, and alone talks to the service. The others repeat each call that it makes on
its learner, so updates, syncs and checkpoints are collective.
"""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from contextlib import closing, nullcontext
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from grpo import DEVICE, parse, train
from learner import Learner, load_policy
from serving import open_client
from tasks import POLICY
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rollout import InputError, RolloutError


@functools.cache
def host_group() -> Any:
    """A rank that waited in NCCL would keep its GPU busy, which a colocated engine needs."""
    return dist.new_group(backend="gloo", timeout=timedelta(hours=1))


def share(value: Any = None) -> Any:
    """The first rank's value, on every rank."""
    box = [value]
    dist.broadcast_object_list(box, group=host_group())
    return box[0]


class Leader:
    """Stands in for the first rank's learner, and tells the other ranks of each call."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            share((method, arguments))
            return getattr(self._learner, method)(*arguments)

        return call


def shard(model: Any) -> Any:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for block in [module for module in model.modules() if type(module).__name__ in model._no_split_modules]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def run(args: argparse.Namespace, loop: Callable[..., object], **settings: Any) -> None:
    """`loop(args, client, learner)` runs on the first rank. `settings` change the service's config."""
    if "LOCAL_RANK" not in os.environ:
        raise InputError("start this script with torchrun")
    if args.groups * args.group_size < int(os.environ["WORLD_SIZE"]):
        raise InputError("a step needs a sample for each rank: raise --groups or --group-size")
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    # The other ranks wait in a collective while the engines start, which can take long.
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=timedelta(hours=1))

    with open_client(args, POLICY, **settings) if dist.get_rank() == 0 else nullcontext() as client:
        model = shard(load_policy(share(client and client.status().model)))
        with closing(Learner(client, model, args.lr, dist.group.WORLD)) as learner:
            if client:
                loop(args, client, cast(Learner, Leader(learner)))
                share(None)
            else:
                while call := share():
                    getattr(learner, call[0])(*call[1])
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        run(parse(None, __doc__), train)
    except RolloutError as error:
        sys.exit(f"error: {error}")
