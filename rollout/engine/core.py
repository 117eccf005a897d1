"""vLLM's `AsyncLLM`, as the actor uses it.

Outputs are taken raw from the engine core, a step at a time, with the version that made them. That skips
vLLM's per-request queues and detokeniser, whose merged deltas would blur versions and cost most of the time.
"""

from __future__ import annotations

import asyncio
import contextlib
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine import FinishReason
from vllm.v1.engine.async_llm import AsyncLLM

from rollout.common.token_set import TokenSet
from rollout.engine.args import sampler_of
from rollout.engine.health import exit_cause, logged_cause
from rollout.engine.images import ImageInputs
from rollout.engine.process import Folders
from rollout.engine.setup import configure
from rollout.engine.step_stats import StepStats
from rollout.engine.vllm_internals import EngineInternals, forking_core
from rollout.errors import ConfigError, ServiceError
from rollout.models import checkpoint
from rollout.models.float32 import rounded_hashes
from rollout.models.headers import read_mtp_layout
from rollout.models.tokenizer import settings_of
from rollout.protocol.calls import P, R
from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import KvCache
from rollout.protocol.messages import EngineRequest, Launch, ModelInfo
from rollout.protocol.outputs import Note
from rollout.sampling import is_plain
from scheduler_ext import core_calls
from scheduler_ext.protocol import (
    COMPUTED,
    KEPT,
    RECEIPT,
    RESUMED_TOKENS,
    ROUTED_BY,
    RUN,
    TOKEN_HASHES,
    TOP_LOGPROBS,
    UNTRUNCATED,
    WANTED,
)

Deliver = Callable[[str, TokenColumns, Note | None, Sequence[int]], None]

_FINISH = {FinishReason.STOP: "stop", FinishReason.LENGTH: "length", FinishReason.ABORT: "aborted"}


class VllmCore:
    """One running `AsyncLLM`. It takes requests, gives out tokens, pauses and resumes."""

    def __init__(self, launch: Launch, folders: Folders) -> None:
        folder = folders.policy
        with forking_core() if launch.device == "cpu" else contextlib.nullcontext():
            setup = configure(launch, folder, folders.draft)
            self.llm = AsyncLLM.from_vllm_config(
                setup.config, disable_log_stats=setup.args["disable_log_stats"]
            )
        self._internals, self.folder = EngineInternals(self.llm), folder
        self._fingerprint = checkpoint.fingerprint(folder)
        self._images = ImageInputs(self._internals.process_image)
        self._process = self._internals.core_process
        self._loras: dict[str, LoRARequest] = {}
        self._step_stats = StepStats()
        config = self.llm.vllm_config
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=setup.args.get("trust_remote_code", False)
        )
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ConfigError(f"model {launch.config.model!r} has no fast tokenizer (tokenizer.json)")
        declared = self._internals.declared_eos()
        eos = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        thinking = config.reasoning_config
        markers = (thinking.reasoning_start_token_ids, thinking.reasoning_end_token_ids) if thinking else ()
        self.model = ModelInfo(
            vocab_size=config.model_config.get_vocab_size(),
            max_model_len=config.model_config.max_model_len,
            dtype=setup.args["dtype"],
            eos_token_ids=tuple(dict.fromkeys(token for token in eos if token is not None)),
            max_num_seqs=config.scheduler_config.max_num_seqs,
            block_size=config.cache_config.block_size,
            tokenizer_json=tokenizer.backend_tokenizer.to_str(),
            tokenizer_settings=settings_of(tokenizer),
            files=checkpoint.small_files(folder),
            layout=setup.layout,
            draft_layout=setup.draft_layout,
            mtp_layout=read_mtp_layout(str(folder), setup.args["dtype"]),
            fingerprint=folders.fingerprint,
            sampler=None if config.model_config.use_fp64_gumbel else sampler_of(launch),
            thinking_ids=tuple(tuple(ids or ()) for ids in markers),
            vision=None if isinstance(setup.vision, str) else setup.vision,
            why_no_images=setup.vision if isinstance(setup.vision, str) else "",
            rounded_hashes=rounded_hashes(str(folder)),
            published_in_fp8=setup.layout.fp8 is not None and not folders.quantized_here,
        )

    def connect(self, deliver: Deliver) -> None:
        """Send every output to `deliver`."""
        starts, token_hashes, scores = dict[str, int](), list[int](), list[float]()

        def receive(outputs: list[Any], weight_version: str) -> None:
            """vLLM passes a large step on in several calls, and the hashes and logprobs come with the first."""
            nonlocal starts, token_hashes, scores
            version = int(weight_version)
            if outputs and (table := (outputs[0].kv_transfer_params or {}).pop(TOKEN_HASHES, None)):
                starts = dict(zip(table[0], array("q", table[1]), strict=True))
                token_hashes, scores = array("q", table[2]).tolist(), array("f", b"".join(table[3:])).tolist()
            for output in outputs:
                tokens, note = output.new_token_ids, output.kv_transfer_params
                span = slice(start := starts.get(output.request_id, len(token_hashes)), start + len(tokens))
                if len(logprobs := scores[span]) < len(tokens):
                    # The client turns a NaN into an error that names the position.
                    logprobs = [float("nan")] * len(tokens)
                columns = TokenColumns(tokens, logprobs, [version] * len(tokens), logprobs[:])
                if note and UNTRUNCATED in note:  # or else the request did not ask, since the two are one
                    _take_details(columns, note)
                if output.new_prompt_logprobs_tensors is not None:
                    note = dict(note or {}, scores=_prompt_scores(output.new_prompt_logprobs_tensors))
                if (prefill := output.prefill_stats) is not None and prefill.num_cached_tokens:
                    note = dict(note or {}, cached_tokens=prefill.num_cached_tokens)
                if output.finish_reason is not None:
                    note = dict(note or {}, finish=_FINISH.get(output.finish_reason, "error"))
                    note.setdefault(RECEIPT, None)
                    if note["finish"] == "error" and output.error is not None:
                        note["error"] = str(output.error)
                deliver(output.request_id, columns, note or None, token_hashes[span])

        self._internals.take_outputs(receive, self._step_stats.record)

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
        params, constraint = _sampling_params(request), request.sampling.constraint
        if request.images:
            prompt = await asyncio.to_thread(self._images.prompt, request.prompt_ids, request.images)
        else:
            prompt = {"type": "token", "prompt_token_ids": request.prompt_ids}
        if (adapter := request.sampling.adapter) is not None and adapter not in self._loras:
            # The path is never read.
            self._loras[adapter] = LoRARequest(adapter, len(self._loras) + 1, "memory")
        lora = None if adapter is None else self._loras[adapter]
        return await self._internals.make_request(prompt, params, constraint, -request.priority, lora)

    async def add(self, prepared: Any, request_id: str, seed: int) -> None:
        await self._internals.add_copy(prepared, request_id, seed)

    async def finish(self, request_ids: list[str]) -> None:
        await self.call(core_calls.rollout_finish, request_ids)

    async def release(self, keys: list[str]) -> None:
        await self.call(core_calls.rollout_release, keys)

    async def kv_cache(self) -> KvCache:
        blocks, per_token, per_request, windows, caches_prefixes = await self.call(
            core_calls.rollout_kv_cache
        )
        return KvCache(
            blocks, per_token, per_request, tuple((n, each) for n, each in windows), caches_prefixes
        )

    async def stats(self) -> dict[str, Any]:
        """The scheduler's figures, and under `vllm` the totals of the outputs so far."""
        return await self.call(core_calls.rollout_stats) | {"vllm": self._step_stats.totals()}

    async def call(self, command: Callable[Concatenate[Any, P], R], *args: P.args, **_: P.kwargs) -> R:
        """Run one of the functions in `scheduler_ext.core_calls` in the engine core."""
        return await self._internals.call_core(command.__name__, *args)

    def check_checkpoint(self) -> None:
        if checkpoint.fingerprint(self.folder) != self._fingerprint:
            raise ServiceError(f"{self.folder} was overwritten or removed, and no longer holds version 0")

    async def pause(self, clear_cache: bool) -> None:
        await self._internals.pause(clear_cache)

    async def resume(self) -> None:
        await self.llm.resume_generation()

    async def set_version(self, version: int) -> None:
        await self.llm.update_weight_version(str(version))


def _take_details(columns: TokenColumns, note: dict[str, Any]) -> None:
    """Move what a request asked for beside its logprobs from the scheduler's note to the columns."""
    columns.untruncated_logprobs = note.pop(UNTRUNCATED)
    ids, logprobs = note.pop(TOP_LOGPROBS, ((), ()))
    columns.top_logprobs = [dict(zip(*row, strict=True)) for row in zip(ids, logprobs, strict=True)]
    columns.kept_ids = list(map(TokenSet, note.pop(KEPT, ())))


def _prompt_scores(tensors: Any) -> tuple[list[float], list[dict[int, float]]]:
    ids, logprobs = tensors.logprob_token_ids[:, 1:].tolist(), tensors.logprobs.tolist()
    top = [dict(zip(best, row[1:], strict=True)) for best, row in zip(ids, logprobs, strict=True) if best]
    return [row[0] for row in logprobs], top


def _sampling_params(request: EngineRequest) -> SamplingParams:
    sampling, scored = request.sampling, request.scored
    extra: dict[str, Any] = {RESUMED_TOKENS: request.resumed} if request.resumed else {}
    if request.run:
        extra[RUN] = list(request.run)
    if request.computed[0]:
        extra[COMPUTED] = list(request.computed)
    if request.routed_by:
        extra[ROUTED_BY] = list(request.routed_by)
    if sampling.top_logprobs or sampling.return_kept_ids or not is_plain(sampling):
        extra[WANTED] = [sampling.top_logprobs, sampling.return_kept_ids]
    return SamplingParams(
        max_tokens=request.max_tokens,
        min_tokens=min(max(sampling.min_tokens - request.resumed, 0), request.max_tokens),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=max(sampling.top_k, 0),
        min_p=sampling.min_p,
        repetition_penalty=sampling.repetition_penalty,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=sampling.logit_bias or None,
        allowed_token_ids=list(sampling.allowed_token_ids or ()) or None,
        thinking_token_budget=sampling.thinking_budget,
        seed=0,
        stop_token_ids=list(sampling.stop_token_ids),
        # A grammar ends with EOS, and nothing can follow that.
        ignore_eos=sampling.ignore_eos and sampling.constraint is None,
        extra_args=extra or None,
        logprobs=0,
        prompt_logprobs=sampling.top_logprobs if scored else None,
        prompt_logprob_start=len(request.prompt_ids) - 1 - scored if scored else None,
        detokenize=False,
        skip_clone=True,
    )
