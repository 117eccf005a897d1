"""Runs in each worker, and tells the ledger what the model was really fed in a step, and under which version."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.outputs import ModelRunnerOutput

from scheduler_ext import patches
from scheduler_ext.ledger.steps import Inputs
from scheduler_ext.protocol import NO_VERSION
from scheduler_ext.worker.details import DetailReader, Details
from scheduler_ext.worker.experts import RouterReader, whole_context_group

_FIELDS = [field.name for field in fields(ModelRunnerOutput)]


class StepRecord(NamedTuple):
    """What the model was fed in one step, on the device. A part that the model does not have is empty."""

    version: Tensor
    token_ids: Tensor
    positions: Tensor
    counts: Tensor
    experts: Tensor
    adapters: Tensor

    def after(self, earlier: StepRecord) -> StepRecord:
        """Where two stages disagree, the result is a value that the ledger never accepts."""
        return StepRecord(
            self.version.where(self.version == earlier.version, NO_VERSION),
            earlier.token_ids,
            self.positions.where(self.positions == earlier.positions, -1),
            self.counts.where(self.counts == earlier.counts, -1),
            self.experts.maximum(earlier.experts),  # each has -1 for the other's layers
            self.adapters.where(self.adapters == earlier.adapters, NO_VERSION),
        )


class Relay:
    """Passes each step's record down a pipeline, since only the last stage answers the scheduler.

    It runs on the first tensor-parallel rank of each stage.

    The first stage knows which ids the model was fed, and each stage knows its own version, positions, accepted
    counts and experts. They travel behind the step's hidden states, in the same group, so no stage waits for its GPU.
    """

    def __init__(self) -> None:
        self._stages, self._speaks = get_pp_group(), get_tp_group().is_first_rank
        self._sending: tuple[Any, Tensor] | None = None

    def pass_on(self, own: StepRecord) -> StepRecord:
        """Returns that of all stages up to this one."""
        stages = self._stages
        if self._speaks and not stages.is_first_rank:
            sizes = [part.numel() for part in own]
            flat = own.version.new_empty(sum(sizes), dtype=torch.int32)
            torch.distributed.recv(flat, stages.prev_rank, stages.device_group)
            parts = zip(flat.split(sizes), own, strict=True)
            own = own.after(StepRecord(*(part.view(like.shape).to(like.dtype) for part, like in parts)))
        if self._speaks and not stages.is_last_rank:
            if self._sending is not None:
                self._sending[0].wait()
            flat = torch.cat([part.flatten().int() for part in own])
            self._sending = torch.distributed.isend(flat, stages.next_rank, stages.device_group), flat
        return own


@dataclass(slots=True)
class RecordedOutput(ModelRunnerOutput):
    """What a step gives the scheduler, if the workers record their inputs and the step ran something."""

    inputs: Inputs | None = None
    details: Details | None = None
    routing: list[Any] | None = None
    """The experts and the KV slot of each token that was fed."""


def with_record(
    output: ModelRunnerOutput,
    inputs: Inputs,
    details: Details | None = None,
    routing: list[Any] | None = None,
) -> RecordedOutput:
    return RecordedOutput(
        **{name: getattr(output, name) for name in _FIELDS}, inputs=inputs, details=details, routing=routing
    )


def _to_host(*buffers: torch.Tensor) -> list[Any]:
    """The copies are queued ahead of the sampled tokens', which vLLM waits for, so nothing here waits for a GPU."""
    return [buffer.to("cpu", non_blocking=True, copy=True).numpy() for buffer in buffers]


def counts_drafts(config: Any) -> bool:
    """Whether the model picks its recurrent state by an accepted count. vLLM's replay modes keep it in other ways."""
    replays = config.cache_config.use_replayssm or config.cache_config.use_kda_recoverssm
    return bool(config.model_config.is_hybrid and config.num_speculative_tokens and not replays)


class _CountReader:
    """Reads the accepted counts of a step's rows on the device, at the two places where vLLM uses them."""

    def __init__(self, state: Any) -> None:
        self._state, self._preprocess, self._before = state, state.preprocess_state, None
        patches.PREPROCESS_STATE.apply(self._watch, state)

    def take(self, batch: Any) -> torch.Tensor:
        after, before, self._before = self._read(batch), self._before, None
        return torch.stack([after if before is None else before, after])

    def _watch(self, batch: Any, *args: Any, **kwargs: Any) -> None:
        self._before = self._read(batch)
        self._preprocess(batch, *args, **kwargs)

    def _read(self, batch: Any) -> Any:
        return self._state.num_accepted_tokens_gpu[batch.idx_mapping]


class InputRecorder:
    """Adds what the model was fed to each of a worker's outputs.

    Whoever loads weights in this worker sets `version`. It is independent of the stamp that the core gives.
    """

    def __init__(self) -> None:
        self.version = 0

    def watch(
        self,
        runner: Any,
        routers: RouterReader | None = None,
        adapters: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """Add the `Inputs` and the `Details` to each output of vLLM's model runner.

        `adapters` gives the version of the adapter that each of some tokens of the step went through.
        """
        # vLLM drops the other ranks' outputs.
        answers = runner.is_last_pp_rank and get_tp_group().is_first_rank
        sample_tokens, reader = runner.sample_tokens, DetailReader(runner) if answers else None
        counts = _CountReader(runner.model_state) if counts_drafts(runner.vllm_config) else None
        group = whole_context_group(runner.kv_cache_config) if routers else None
        relay = Relay() if runner.parallel_config.pipeline_parallel_size > 1 else None
        nothing = torch.empty(0, dtype=torch.int32, device=runner.device)

        def recorded(*args: Any, **kwargs: Any) -> Any:
            if (state := runner.execute_model_state) is None:
                return sample_tokens(*args, **kwargs)
            batch = state.input_batch
            seen = StepRecord(  # these are the buffers that the model read
                nothing.new_full((), self.version) if relay else nothing,
                batch.input_ids[: batch.num_tokens],
                batch.positions[: batch.num_tokens],
                counts.take(batch) if counts else nothing,
                routers.take(batch.num_tokens) if routers and group is not None else nothing,
                adapters(batch.query_start_loc[: batch.num_reqs]) if adapters else nothing,
            )
            seen = relay.pass_on(seen) if relay else seen
            if reader is None:
                return sample_tokens(*args, **kwargs)
            starts = batch.query_start_loc[: batch.num_reqs + 1]
            token_ids, positions, starts = _to_host(seen.token_ids, seen.positions, starts)
            inputs = Inputs(
                _to_host(seen.version)[0] if relay else self.version,
                token_ids,
                positions,
                starts,
                _to_host(seen.counts)[0] if counts else None,
                _to_host(seen.adapters)[0] if adapters else None,
            )
            routing = None
            if group is not None:
                routing = _to_host(seen.experts, runner.block_tables.slot_mappings[group, : batch.num_tokens])
            output = sample_tokens(*args, **kwargs)
            if isinstance(output, ModelRunnerOutput):
                return with_record(output, inputs, reader.take(), routing)
            # On a GPU it is wrapped, until its tokens have been copied.
            output.model_runner_output = with_record(
                output.model_runner_output, inputs, reader.take(), routing
            )
            return output

        patches.SAMPLE_TOKENS.apply(recorded, runner)
