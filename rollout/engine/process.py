"""Prepares an actor's process and environment to start vLLM's, and finds the checkpoints on its node.

Ray's workers have the environment of whatever started their node, which is often the trainer or its shell. NCCL's
other settings are kept, since both ends of a sync need the same, and so are vLLM's own.
"""

from __future__ import annotations

import fnmatch
import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import ray

from rollout.common.processes import reap_on_exit, reap_shared_memory
from rollout.engine import fp8_copy, stand_in, support
from rollout.engine.args import engine_env
from rollout.errors import RolloutError
from rollout.models import checkpoint
from rollout.models.fp8 import Fp8
from rollout.protocol.calls import call
from rollout.protocol.messages import NAMESPACE, Launch, ModelInfo

log = logging.getLogger(__name__)
_TRAINERS_OWN = (
    # Other allocators give no legacy IPC handles, which vLLM's all-reduce needs at graph capture.
    *("PYTORCH_*ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    # Each would make decoding wait for a sync's kernels. Megatron asks for one connection.
    *("CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "NCCL_LAUNCH_ORDER_IMPLICIT"),
    # These override a communicator's own settings: that it can be aborted, and its address.
    *("NCCL_COMM_BLOCKING", "NCCL_COMM_ID"),
    # The trainer's place in its own job, and how its process groups wait and are watched.
    *(
        "RANK",
        "LOCAL_RANK",
        "GROUP_RANK",
        "NODE_RANK",
        "ROLE_RANK",
        "ROLE_NAME",
        "MASTER_ADDR",
        "MASTER_PORT",
    ),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"),
    *("TORCHELASTIC_*", "TORCH_NCCL_*", "TORCH_DISTRIBUTED_DEBUG"),
    # With these transformers takes the process for a rank of the trainer, and may load no weights.
    *("ACCELERATE_*", "FSDP_*"),
    # Without a word, they would turn vLLM's compilation or its kernels off, or make its matrix products slower.
    *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "TRITON_INTERPRET", "CUBLAS_WORKSPACE_CONFIG"),
    # They would round float32 products to 10 bits, and so change the logprobs.
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
)


def make_scratch() -> str:
    """A folder that goes when this process does, as does every process that it starts from now on."""
    scratch = tempfile.mkdtemp(prefix="rollout-engine-")
    reap_on_exit(scratch, descendants=True)
    reap_shared_memory()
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

    policy: Path
    """That of the config's `model`, its FP8 copy, or a stand-in."""
    draft: Path | None
    fingerprint: str
    """Of the config's `model`."""
    stand_in: bool = False
    quantized_here: bool = False
    """The config's `model` is not in FP8, and the engines are."""


class _ModelHost(Protocol):
    """The controller, as an engine that is starting calls it."""

    async def describe(self) -> tuple[Launch, ModelInfo]: ...

    async def read_unsynced(self) -> bytes: ...


def locate_models(launch: Launch, scratch: str) -> Folders:
    """A model that no engine takes is refused before its download."""
    config, fingerprint = launch.config, launch.fingerprint
    quantized_here = False
    if fingerprint is not None and (replaced := not _still_holds(Path(config.model), fingerprint)):
        log.warning(
            "%s no longer holds the service's checkpoint, so the engine starts without it", config.model
        )
        policy = _write_stand_in(launch, Path(scratch, "stand-in"))
    else:
        support.check_config_file(declared := checkpoint.read_config(config))
        policy, replaced = checkpoint.locate_policy(config), False
        fingerprint = checkpoint.fingerprint(policy)
        if quantized_here := config.quantization == "fp8" and not Fp8.of_config(declared):
            policy = fp8_copy.make(policy, Path(scratch, "fp8"), config.tensor_parallel)
    draft = None
    if (spec := config.speculative) is not None and spec.has_weights:
        cache = config.engine_args.get("download_dir")
        draft = checkpoint.locate(spec.model, cache_dir=cache) if spec.model else policy
    return Folders(policy, draft, fingerprint, replaced, quantized_here)


def _still_holds(folder: Path, fingerprint: str) -> bool:
    try:
        return (folder / "config.json").is_file() and checkpoint.fingerprint(folder) == fingerprint
    except (OSError, RolloutError):  # it is half removed
        return False


def _write_stand_in(launch: Launch, folder: Path) -> Path:
    controller, timeout_s = (
        ray.get_actor(launch.config.name, NAMESPACE),
        launch.config.recovery.start_timeout_s,
    )
    _, model = call(controller, _ModelHost.describe).future().result(timeout_s)
    unsynced = (
        call(controller, _ModelHost.read_unsynced).future().result(timeout_s) if model.unsynced else b""
    )
    return stand_in.write(folder, model, unsynced)


def trainers_own(names: Iterable[str]) -> list[str]:
    """Those of these variables that are meant for a trainer."""
    return [name for name in names if any(fnmatch.fnmatchcase(name, each) for each in _TRAINERS_OWN)]
