"""The methods that we put on vLLM's `EngineCore`, which `call_utility_async` reaches by name.

vLLM is imported only when one of them runs, so that any process can name them.
"""

from __future__ import annotations

import time
from collections import defaultdict
from functools import cache
from typing import Any

from scheduler_ext import patches
from scheduler_ext.protocol import ADAPTER_STEPS, DRILLS


def rollout_finish(core: Any, request_ids: list[str]) -> None:
    """Aborts requests. Each that was live gets a final output, behind all its earlier ones."""
    from vllm.v1.engine import FinishReason
    from vllm.v1.request import RequestStatus

    by_client = defaultdict(list)
    for request in core.scheduler.finish_requests(request_ids, RequestStatus.FINISHED_ABORTED):
        by_client[request.client_index].append(request.request_id)
    for client_index, ids in by_client.items():
        _send_final(core, ids, client_index, FinishReason.ABORT)


def rollout_stats(core: Any) -> dict[str, float]:
    return core.scheduler.rollout_stats()


def rollout_kv_cache(core: Any) -> tuple[int, float, int, list[tuple[int, float]], bool]:
    """The cache's blocks, what `runs.describe_cache` says of them, and whether it keeps prefixes."""
    return core.scheduler.kv_cache_shape


def rollout_release(core: Any, keys: list[str]) -> None:
    """Has these runs' KV evicted before that of any other run."""
    core.scheduler.runs.release(keys)


def rollout_switch_adapter(
    core: Any, name: str, key: str, version: int, digest: str, clear_cache: bool
) -> tuple[float, int] | str:
    """Puts a staged adapter into effect from the next step on, in the workers and the scheduler alike.

    Returns the seconds that the switch took and the tokens to recompute, or why some worker lacks the adapter.
    """
    for reply in core.collective_rpc(ADAPTER_STEPS, args=("require_staged", (key,))):
        if "error" in reply:
            return reply["error"]
    began = time.perf_counter()  # the call before this one waited for the steps in flight
    core.collective_rpc(ADAPTER_STEPS, args=("switch", (key, version)))
    recomputed = core.scheduler.adapter_changed(name, version, digest, clear_cache)
    return time.perf_counter() - began, recomputed


def rollout_remove_adapter(core: Any, name: str) -> None:
    """Frees an adapter in the workers. A request of it that is still there is aborted, since no step could run it."""
    rollout_finish(core, core.scheduler.adapter_requests(name))
    core.collective_rpc(ADAPTER_STEPS, args=("remove", (name,)))


def rollout_adapter_recomputing(core: Any, name: str) -> bool:
    return core.scheduler.adapter_recomputing(name)


def rollout_arm(core: Any, fault: str | None, victims: int = 1) -> None:
    """Arms a fault of `protocol.FAULTS` for up to `victims` requests. None disarms."""
    _drilled(core).arm(fault, victims, core)


def rollout_victims(core: Any) -> dict[str, int]:
    """The requests that the last armed fault hit, each with its number of output tokens at the time."""
    return dict(_drilled(core).victims)


def rollout_preempt(core: Any, times: int = 2) -> None:
    """Resets the cache under all running requests after each of the next `times` steps, unpaused."""
    _drilled(core).resets_left = times


def _drilled(core: Any) -> Any:
    if not hasattr(core.scheduler, "arm"):
        raise RuntimeError(f"drills need an engine started with additional_config={{'{DRILLS}': True}}")
    return core.scheduler


def _send_final(core: Any, ids: list[str], client_index: int, reason: Any, error: Any = None) -> None:
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

    outputs = [EngineCoreOutput(request_id, [], finish_reason=reason, error=error) for request_id in ids]
    for output in outputs:
        core.scheduler.attach_receipt(output)
    batch = EngineCoreOutputs(outputs=outputs, finished_requests=set(ids))
    batch.weight_version = core.get_weight_version()
    core.output_queue.put_nowait((client_index, batch))


@cache
def install() -> None:
    """Runs in the engine core's process. An engine there with another scheduler behaves as before."""
    from vllm.v1.engine.core import EngineCore

    drills = rollout_arm, rollout_victims, rollout_preempt
    adapters = rollout_switch_adapter, rollout_remove_adapter, rollout_adapter_recomputing
    for call in (rollout_finish, rollout_stats, rollout_kv_cache, rollout_release, *adapters, *drills):
        setattr(EngineCore, call.__name__, call)
    stock_set_version = patches.SET_VERSION.stock()
    stock_send_final = patches.SEND_FINAL.stock()

    def set_weight_version(core: Any, weight_version: str) -> None:
        if weight_version != core.get_weight_version() and hasattr(core.scheduler, "weights_changed"):
            core.scheduler.weights_changed()
            # A pause that keeps KV would keep the embeddings of images too.
            if core.scheduler.max_num_encoder_input_tokens:
                core.scheduler.reset_encoder_cache()
                core.model_executor.reset_encoder_cache()
        stock_set_version(core, weight_version)

    def send_final(core: Any, *args: Any) -> None:
        """Requests that the core ends by itself, at shutdown or on arrival, get receipts too."""
        (_send_final if hasattr(core.scheduler, "attach_receipt") else stock_send_final)(core, *args)

    patches.SET_VERSION.apply(set_weight_version)
    patches.SEND_FINAL.apply(send_final)
