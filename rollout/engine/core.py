"""vLLM's `AsyncLLM`, as the actor uses it.

Outputs are taken raw from the engine core, a step at a time, with the version that made them. That skips
vLLM's per-request queues and detokeniser, whose merged deltas would blur versions and cost most of the time.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate
from unittest import mock

import msgspec
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.output_processor import OutputProcessorOutput

from rollout.engine.crashes import exit_cause, logged_cause
from rollout.engine.setup import configure
from rollout.errors import ConfigError, InputError, ServiceError
from rollout.models import checkpoint
from rollout.protocol.calls import P, R
from rollout.protocol.columns import TokenColumns
from rollout.protocol.messages import EngineRequest, Launch, ModelInfo
from rollout.protocol.outputs import Note
from rollout.sampling import Sampling
from scheduler_ext import core_calls
from scheduler_ext.protocol import LOGPROBS, RECEIPT, RESUMED_TOKENS

Deliver = Callable[[str, TokenColumns, Note | None], None]

_FINISH = {FinishReason.STOP: "stop", FinishReason.LENGTH: "length", FinishReason.ABORT: "aborted"}


class VllmCore:
    """One running `AsyncLLM`. Every use of its internals in the actor's process is in this class."""

    def __init__(self, launch: Launch, folder: Path, draft_folder: Path | None) -> None:
        setup = configure(launch, folder, draft_folder)
        with _forking() if launch.device == "cpu" else contextlib.nullcontext():
            self.llm = AsyncLLM.from_vllm_config(
                setup.config, disable_log_stats=setup.args["disable_log_stats"]
            )
        self._client, self._folder = self.llm.engine_core, folder
        self._process = self._client.resources.engine_manager.processes[0]
        self._grammar_s = 0.75 * launch.config.recovery.stall_timeout_s  # or the engine would take the blame
        config = self.llm.vllm_config
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=setup.args.get("trust_remote_code", False)
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(f"model {launch.config.model!r} has no fast tokenizer (tokenizer.json)")
        declared = self.llm.input_processor.generation_config_fields.get("eos_token_id")
        eos = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        self.model = ModelInfo(
            vocab_size=config.model_config.get_vocab_size(),
            max_model_len=config.model_config.max_model_len,
            dtype=setup.args["dtype"],
            eos_token_ids=tuple(dict.fromkeys(token for token in eos if token is not None)),
            max_num_seqs=config.scheduler_config.max_num_seqs,
            block_size=config.cache_config.block_size,
            tokenizer_json=tokenizer.backend_tokenizer.to_str(),
            tokenizer_pickle=pickle.dumps(tokenizer),
            files=checkpoint.small_files(folder),
            layout=setup.layout,
            draft_layout=setup.draft_layout,
            fingerprint=checkpoint.fingerprint(folder),
        )

    def connect(self, deliver: Deliver) -> None:
        """Send every output to `deliver`, in place of vLLM's output processor."""
        nothing = OutputProcessorOutput([], [])

        def process_outputs(outputs: list[Any], *_: Any, weight_version: str) -> Any:
            version = int(weight_version)
            for output in outputs:
                tokens, note = output.new_token_ids, output.kv_transfer_params
                if not note or (logprobs := note.pop(LOGPROBS, None)) is None:
                    # The client turns a NaN into an error that names the position.
                    logprobs = [float("nan")] * len(tokens)
                if output.finish_reason is not None:
                    note = dict(note or {}, finish=_FINISH.get(output.finish_reason, "error"))
                    note.setdefault(RECEIPT, None)
                    if note["finish"] == "error" and output.error is not None:
                        note["error"] = str(output.error)
                columns = TokenColumns(token_ids=tokens, logprobs=logprobs, versions=[version] * len(tokens))
                deliver(output.request_id, columns, note or None)
            return nothing

        self.llm.output_processor.process_outputs = process_outputs

    @property
    def pid(self) -> int | None:
        return self._process.pid

    @property
    def dead(self) -> bool:
        return self.llm.errored

    def death(self) -> str:
        """That the engine core died, and why, as far as its log or its exit status tell."""
        cause = logged_cause() or exit_cause(self._process.exitcode)
        return f"its engine core died: {cause}" if cause else "its engine core died"

    async def prepare(self, request: EngineRequest) -> Any:
        """Make vLLM's checked form of a request. It is made once, and copied for each sample."""
        tasks = await self.llm.get_supported_tasks()

        def process() -> Any:
            prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
            return self.llm.input_processor.process_inputs("", prompt, _sampling_params(request), tasks)

        if (constraint := request.sampling.constraint) is None:
            return process()
        try:
            return await asyncio.wait_for(asyncio.to_thread(process), self._grammar_s)
        except TimeoutError:
            raise InputError(
                f"the {constraint[0]} could not be checked within {self._grammar_s:g} s"
            ) from None
        except Exception as error:  # noqa: BLE001 - xgrammar raises several kinds
            raise InputError(f"bad {constraint[0]}: {error}") from None

    async def add(self, prepared: Any, request_id: str, seed: int) -> None:
        params = copy.copy(prepared.sampling_params)
        params.seed = seed
        names = {"request_id": request_id, "external_req_id": request_id}
        await self._client.add_request_async(
            msgspec.structs.replace(prepared, sampling_params=params, **names)
        )

    async def finish(self, request_ids: list[str]) -> None:
        await self.call(core_calls.rollout_finish, request_ids)

    async def stats(self) -> dict[str, Any]:
        return await self.call(core_calls.rollout_stats)

    async def call(self, command: Callable[Concatenate[Any, P], R], *args: P.args, **_: P.kwargs) -> R:
        """Run one of the functions in `scheduler_ext.core_calls` in the engine core."""
        return await self._client.call_utility_async(command.__name__, *args)

    def check_checkpoint(self) -> None:
        if checkpoint.fingerprint(self._folder) != self.model.fingerprint:
            raise ServiceError(f"{self._folder} was overwritten, and no longer holds version 0")

    async def pause(self, clear_cache: bool) -> None:
        # This is `AsyncLLM.pause_generation` less the 20 ms that it then sleeps for the sake of its queues.
        await self._client.pause_generation_async(mode="keep", clear_cache=clear_cache)

    async def resume(self) -> None:
        await self.llm.resume_generation()

    async def set_version(self, version: int) -> None:
        await self.llm.update_weight_version(str(version))


def _forking() -> contextlib.AbstractContextManager[Any]:
    """Fork the engine core, as vLLM does outside Ray. In an actor it would spawn, for the sake of Ray workers
    that we never use, and import everything a second time, which is half of a CPU engine's start."""
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    return mock.patch("vllm.utils.system_utils.is_in_ray_actor", lambda: False)


def _sampling_params(request: EngineRequest) -> SamplingParams:
    sampling = request.sampling
    return SamplingParams(
        max_tokens=request.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),
        seed=0,
        stop_token_ids=list(sampling.stop_token_ids),
        # A grammar ends with EOS, and nothing can follow that.
        ignore_eos=sampling.ignore_eos and sampling.constraint is None,
        structured_outputs=_structured_outputs(sampling),
        extra_args={RESUMED_TOKENS: request.resumed} if request.resumed else None,
        logprobs=0,
        detokenize=False,
        skip_clone=True,
    )


def _structured_outputs(sampling: Sampling) -> StructuredOutputsParams | None:
    if sampling.constraint is None:
        return None
    kind, text = sampling.constraint
    if kind == "choice":
        return StructuredOutputsParams(choice=json.loads(text))
    return StructuredOutputsParams(**{"json" if kind == "json_schema" else kind: text})
