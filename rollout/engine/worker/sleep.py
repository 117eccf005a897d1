"""Frees a worker's memory for a sleep, and takes it back. Addresses stay, so plans and CUDA graphs stay valid.

The worker is called directly. vLLM's own sleep would abort requests, resume by itself at a wake, and leave the other
ranks' replies unread if one rank found no memory.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from rollout.errors import SyncError
from rollout.weights import buffers
from rollout.weights.receiver import WeightReceiver
from rollout.weights.transports.group import plain_cause

_KEEP_WEIGHTS_ON_THE_HOST = 1
"""vLLM's level of sleep. The copy lets a wake follow with no sync, and is the base of a delta."""


class Memory:
    """One worker's device memory, through sleep and wake.

    `reserve` makes the space for syncs. Nothing may run on the device, or be about to, during a call.
    """

    def __init__(self, worker: Any, receiver: WeightReceiver, reserve: Callable[..., buffers.Space]) -> None:
        self._worker, self._receiver, self._reserve = worker, receiver, reserve
        self._device, self._asleep = receiver.placement.device, False

    def free(self) -> None:
        """A staging copy in a GPU's host memory stays, since it is in no trainer's way and is slow to pin."""
        staging_buffer = self._receiver.space.staging_buffer
        if staging_buffer is not None and staging_buffer.device == self._device:
            staging_buffer = None
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        self._receiver.space = buffers.Space((nothing, nothing), staging_buffer)
        if not self._asleep:
            self._asleep = True
            self._drain_pipeline()
            try:
                self._worker.sleep(_KEEP_WEIGHTS_ON_THE_HOST)
            except AssertionError as error:
                # A trainer that allocates meanwhile can fail its last check.
                if "Memory usage increased" not in str(error):
                    raise

    def take(self, everything: bool) -> None:
        """The weights and buffers, or with `everything` the staging copy and KV cache too. `free` after an error."""
        cache = getattr(self._worker.model_runner, "extensible_kv_cache", None)
        blocks, self._asleep = cache and cache.num_committed_blocks, False
        try:
            self._worker.wake_up(["weights"])
            space = self._receiver.space
            if not len(space.buffers[0]) or (everything and space.staging_buffer is None):
                self._receiver.space = self._reserve(everything, space.staging_buffer)
            if everything:
                self._worker.wake_up(["kv_cache"])
        except (RuntimeError, MemoryError, OSError) as error:
            if cache is not None:  # it forgets its size before it tries to map it
                cache.num_committed_blocks = blocks
            raise SyncError(self._explain(error, everything), "wake", self._receiver.name) from None

    @torch.inference_mode()
    def _drain_pipeline(self) -> None:
        """Take in the last stage's tokens. The empty step after a cancel would write them to freed memory."""
        take_in = self._worker.model_runner.update_pp_decode_requests
        # With no forward pass to follow, the GPU runner must post each next receive in this call.
        options = {"has_forward": False} if "has_forward" in inspect.signature(take_in).parameters else {}
        for _ in range(self._worker.parallel_config.pipeline_parallel_size):
            take_in(**options)

    def _explain(self, error: Exception, everything: bool) -> str:
        room = ""
        with contextlib.suppress(RuntimeError):
            if self._device.type == "cuda":
                free, total = torch.cuda.mem_get_info(self._device)
                room = f", with {free / 2**30:.1f} of {total / 2**30:.1f} GiB left"
        return (
            f"found no memory for its weights{' and KV cache' if everything else ''} ({plain_cause(error)}{room}). "
            "The engines sleep on, and no request is lost: free the trainer's memory, for example with "
            "torch.cuda.empty_cache(), and try again"
        )
