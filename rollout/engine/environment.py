"""Which of the variables that an engine inherits it must not keep.

Ray's workers have the environment of whatever started their node, which is often the trainer or its shell. NCCL's
other settings are kept, since both ends of a sync need the same, and so are vLLM's own.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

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


def trainers_own(names: Iterable[str]) -> list[str]:
    """Those of these variables that are meant for a trainer."""
    return [name for name in names if any(fnmatch.fnmatchcase(name, each) for each in _TRAINERS_OWN)]
