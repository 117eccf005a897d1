"""Reads what a trainer says of its broadcasts, and joins its NCCL group, by vLLM's own types and rendezvous."""

from __future__ import annotations

import dataclasses
import io
import pickle
import threading
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
from vllm.distributed.weight_transfer import nccl_common
from vllm.distributed.weight_transfer.nccl_common import NCCLWeightTransferInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo
from vllm.distributed.weight_transfer.packed_tensor import ALIGN, DEFAULT_PACKED_BUFFER_SIZE_BYTES

from rollout.errors import InputError
from rollout.gateway.trainer.packing import Spec
from scheduler_ext.patches import Patch

T = TypeVar("T")

_STORE_PICKLE = Patch(
    "vllm.distributed.utils:pickle", None, "to unpickle nothing but NCCL's id from a trainer"
)
_ID_PARTS = {
    ("_ctypes", "_unpickle"),
    ("vllm.distributed.device_communicators.pynccl_wrapper", "ncclUniqueId"),
}
_joining = threading.local()


def read_init_info(given: Any) -> NCCLWeightTransferInitInfo:
    info = _convert(given, NCCLWeightTransferInitInfo, "init_info")
    if not 0 < info.rank_offset < info.world_size:
        raise InputError(f"init_info: rank_offset {info.rank_offset} is not in [1, {info.world_size})")
    if info.packed_buffer_size_bytes < ALIGN:
        raise InputError(f"init_info: packed_buffer_size_bytes must be at least {ALIGN}")
    return info


class Announcement(NamedTuple):
    """What one `/update_weights` says will come from the rank `src`."""

    src: int
    names: list[str]
    specs: list[Spec]
    older_buffer_size: int | None
    """Before vLLM 0.28 the update said whether it was packed, and not the handshake."""


@dataclasses.dataclass
class _OlderFields:
    """Those of an `update_info` before vLLM 0.28."""

    packed: bool = False
    packed_buffer_size_bytes: int = DEFAULT_PACKED_BUFFER_SIZE_BYTES
    packed_num_buffers: int = 2


def read_update_info(given: Any) -> Announcement:
    older = _OlderFields()
    if isinstance(given, dict):
        older = _convert({key: given[key] for key in given.keys() & vars(older)}, _OlderFields, "update_info")
        given = {key: value for key, value in given.items() if key not in vars(older)}
    info = _convert(given, NCCLWeightTransferUpdateInfo, "update_info")
    specs: list[Spec] = []
    for name, shape, dtype_name in zip(info.names, info.shapes, info.dtype_names, strict=True):
        if not isinstance(dtype := vars(torch).get(dtype_name), torch.dtype):
            raise InputError(f"update_info: {name:.200} has the dtype {dtype_name!r:.80}, which torch lacks")
        if min(shape, default=0) < 0:
            raise InputError(f"update_info: {name:.200} has the shape {shape!r:.80}")
        specs.append((shape, dtype))
    return Announcement(info.src, info.names, specs, older.packed_buffer_size_bytes if older.packed else None)


def _convert(given: Any, kind: type[T], what: str) -> T:
    only_nccl = "the endpoint takes only the dense NCCL broadcast, and nothing pickled"
    if not isinstance(given, dict):
        raise InputError(f"`{what}` must be a JSON object")
    if unknown := given.keys() - {each.name for each in dataclasses.fields(kind)}:  # type: ignore[arg-type]
        raise InputError(f"{what} has `{min(unknown):.80}`: {only_nccl}")
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{what}: {error}; {only_nccl}") from None


def connect(info: NCCLWeightTransferInitInfo, device: torch.device) -> Any:
    """vLLM's communicator, as the one worker's rank. It blocks until every rank has joined, so give it a thread."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    place = info.rank_offset, info.world_size, device
    if info.nccl_unique_id_bytes is not None:
        return nccl_common.uid_init_process_group(info.nccl_unique_id_bytes, *place)
    _STORE_PICKLE.apply(SimpleNamespace(**vars(pickle) | {"loads": _loads}))
    _joining.is_relay = True
    return nccl_common.stateless_init_process_group(info.master_address, info.master_port, *place)


def _loads(data: bytes) -> Any:
    """The trainer's store gives NCCL's id as a pickle. Any other use of vLLM in this process is left as it is."""
    is_relay = getattr(_joining, "is_relay", False)
    return _IdUnpickler(io.BytesIO(data)).load() if is_relay else pickle.loads(data)


class _IdUnpickler(pickle.Unpickler):
    """Reads an `ncclUniqueId`, and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ID_PARTS:
            raise InputError(f"the trainer's store has a pickled {module:.80}.{name:.80}, and not NCCL's id")
        return super().find_class(module, name)
