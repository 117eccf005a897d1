"""Prepares an actor's process to start vLLM's, and finds the checkpoints on its node."""

from __future__ import annotations

import logging
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import ray

from rollout.common.reaper import reap_on_exit
from rollout.engine import fp8_copy, support
from rollout.engine.args import engine_env
from rollout.engine.environment import trainers_own
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from rollout.protocol.messages import Launch

log = logging.getLogger(__name__)


def make_scratch() -> str:
    """A folder that goes when this process does, as does every process that it starts from now on."""
    scratch = tempfile.mkdtemp(prefix="rollout-engine-")
    reap_on_exit(scratch, descendants=True)
    return scratch


def set_environment(launch: Launch, scratch: str) -> None:
    """Call it before vLLM is imported."""
    booked = ray.get_runtime_context().get_assigned_resources().get("CPU", 0)
    if os.environ.get("OMP_NUM_THREADS") == f"{booked:g}":
        # Ray set this. vLLM would take it for the user's choice, and leave that many threads spinning.
        del os.environ["OMP_NUM_THREADS"]
    if dropped := {name: os.environ.pop(name) for name in trainers_own(os.environ)}:
        log.info("the engine does not inherit %s; `engine_env` can set them", ", ".join(sorted(dropped)))
    os.environ.update(engine_env(launch), VLLM_RPC_BASE_PATH=scratch)
    if launch.config.nodes_per_engine > 1:
        os.environ["VLLM_HOST_IP"] = ray.util.get_node_ip_address()
    # torch's compiled kernels are worth keeping for the next engine, and by default are in the temporary folder.
    os.environ.setdefault(
        "TORCHINDUCTOR_CACHE_DIR", str(Path(tempfile.gettempdir(), f"torchinductor_{os.getuid()}"))
    )
    os.environ["TMPDIR"] = tempfile.tempdir = scratch  # vLLM never removes its temporary files


class Folders(NamedTuple):
    """The checkpoints on this node."""

    given: Path
    """That of the config's `model`."""
    policy: Path
    """The same, or its FP8 copy."""
    draft: Path | None


def locate_models(launch: Launch, scratch: str) -> Folders:
    """A model that no engine takes is refused before its download."""
    config = launch.config
    support.check_config_file(declared := checkpoint.read_config(config))
    given = policy = checkpoint.locate_policy(config)
    if config.quantization == "fp8" and not Fp8.of_config(declared):
        policy = fp8_copy.make(given, Path(scratch, "fp8"), config.tensor_parallel)
    if (spec := config.speculative) is None or spec.method == "ngram":
        return Folders(given, policy, None)
    cache = config.engine_args.get("download_dir")
    return Folders(given, policy, checkpoint.locate(spec.model, cache_dir=cache) if spec.model else policy)
