"""How every training example finds its service: it starts one, or connects to one that is running."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from rollout import ConfigError, RolloutClient, RolloutService, ServiceConfig


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--config",
        default=os.environ.get("ROLLOUT_CONFIG"),
        help="a service config (default: $ROLLOUT_CONFIG)",
    )
    parser.add_argument("--connect", metavar="NAME", help="use this running service, and replace its weights")
    parser.add_argument("--dtype", help="of the engines that it starts, such as bfloat16")
    return parser


@contextmanager
def open_client(args: argparse.Namespace, default_model: str, **needs: Any) -> Iterator[RolloutClient]:
    """`needs` are settings that the example cannot do without. A config that has its own keeps them."""
    if args.connect:
        if args.dtype:
            raise ConfigError("--dtype cannot change a running service: leave it out, or --connect")
        yield RolloutClient.connect(args.connect)
        return
    if args.config:
        config = ServiceConfig.load(args.config)
    else:  # one engine, with half of the cores or of the GPU; the trainer has the rest
        threads = max(torch.get_num_threads() // 2, 1)
        torch.set_num_threads(threads)
        shares = {"gpu_memory_utilization": 0.4} if torch.cuda.is_available() else {"max_num_seqs": 128}
        config = ServiceConfig(
            model=default_model, max_model_len=1024, cpu_threads=threads, engine_args=shares
        )
    config = config.replace(**{key: value for key, value in needs.items() if not getattr(config, key)})
    if args.dtype:
        config = config.replace(dtype=args.dtype)
    print(f"Starting {config.engines} engine(s) on {config.model}", flush=True)
    with RolloutService.start(config) as service:
        yield service.client()
