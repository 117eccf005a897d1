"""Spoils a load in the model's own parameters, so that read-back can be seen to catch it, or fails a wake.

Each load's fault is made just after vLLM has finished an update, so it strikes every kind of push and restore alike.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rollout.engine import vllm_patches

if TYPE_CHECKING:  # the command line lists the faults, and starts without torch
    from torch import Tensor

LOAD_FAULTS = ("load-does-nothing", "load-skips-tensor", "load-skips-rank", "bit-flip")
NO_MEMORY = "no-memory"


class LoadDrill:
    """Strikes the next update of one worker's policy that changes it. `load-does-nothing` strikes every rank."""

    def __init__(self, worker: Any, fault: str) -> None:
        if fault not in LOAD_FAULTS:
            raise ValueError(f"unknown fault {fault!r}: choose from {', '.join(LOAD_FAULTS)}")
        self.fired = False
        self._worker, self._fault, self._finish = worker, fault, worker.finish_weight_update
        if fault == "load-does-nothing" or worker.rank == worker.vllm_config.parallel_config.world_size - 1:
            self._before = {name: weight.to("cpu", copy=True) for name, weight in self._parameters().items()}
            vllm_patches.FINISH_UPDATE.apply(self._finish_and_strike, worker)

    def disarm(self) -> None:
        vllm_patches.FINISH_UPDATE.apply(self._finish, self._worker)
        self._before = {}

    def _parameters(self) -> dict[str, Tensor]:
        return {name: weight.data for name, weight in self._worker.get_model().named_parameters()}

    def _finish_and_strike(self) -> None:
        import torch

        self._finish()
        now = self._parameters()
        if not (changed := [name for name, old in self._before.items() if not old.equal(now[name].cpu())]):
            return
        victim = changed[len(changed) // 2]
        if self._fault == "bit-flip":
            element = now[victim][tuple(size // 2 for size in now[victim].shape)]
            element.reshape(1).view(torch.uint8)[0] ^= 1  # the lowest bit, which no logprob would show
        else:
            for name in [victim] if self._fault == "load-skips-tensor" else changed:
                now[name].copy_(self._before[name])
        self.fired = True
        self.disarm()


class WakeDrill:
    """Until it is disarmed, the last rank gets its weights' memory back, and then runs out as a GPU would."""

    def __init__(self, worker: Any) -> None:
        self.fired = False
        self._worker, self._wake_up = worker, worker.wake_up
        if worker.rank == worker.vllm_config.parallel_config.world_size - 1:
            vllm_patches.WAKE_UP.apply(self._run_out, worker)

    def disarm(self) -> None:
        vllm_patches.WAKE_UP.apply(self._wake_up, self._worker)

    def _run_out(self, tags: list[str]) -> None:
        self._wake_up(tags)
        self.fired = True
        raise RuntimeError("CUDA Error: out of memory")
