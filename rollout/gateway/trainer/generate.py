"""`/inference/v1/generate`, which takes token ids and gives token ids.

The request is vLLM's. The reply has vLLM's shape, and is written here since vLLM's cannot name a token in both of the
ways that trainers read: as `token_id`, and as the `token` of its older releases.
"""

from __future__ import annotations

import time
from typing import Any

import msgspec
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.outputs import CompletionOutput
from vllm.renderers import TokenizeParams
from vllm.sampling_params import RequestOutputKind

from rollout.client.feed import TokenChunk
from rollout.gateway.call import current
from rollout.gateway.fields import STOPS
from rollout.gateway.handlers import Handlers
from rollout.gateway.trainer.engine import WANTS_MASK, WRITER, ProcessedWriter
from rollout.types import Trajectory


class _Candidate(msgspec.Struct, gc=False):
    """One of a position's top logprobs."""

    token_id: int
    token: str
    logprob: float
    rank: int | None


class _SampledToken(_Candidate, gc=False):
    """A position's entry. As in vLLM, its own token is the first of `top_logprobs`."""

    top_logprobs: list[_Candidate]


class _EntryWriter(ProcessedWriter):
    """Makes the reply's entries at once. Going through vLLM's `Logprob` would take several times as long."""

    def _rows(self, new: TokenChunk | Trajectory) -> list[_SampledToken]:
        return list(map(_entry, new.token_ids, new.logprobs, self._top_logprobs(new)))


async def generate(handlers: Handlers, request: GenerateRequest) -> str:
    call, engine, params = current.get(), handlers.engine, request.sampling_params
    call.body = {name: value for name, value in call.body["sampling_params"].items() if name not in STOPS}
    if call.body.get("max_tokens") is None:
        params.max_tokens = engine.model_config.max_model_len
    params.output_kind, params.detokenize = RequestOutputKind.FINAL_ONLY, False
    (prompt,) = await engine.renderer.render_cmpl_async(
        [{"prompt_token_ids": request.token_ids}], TokenizeParams(max_total_tokens=None)
    )
    lora = handlers.models.lora_requests.get(request.model)
    hints = {"priority": request.priority, "lora_request": lora, WANTS_MASK: True, WRITER: _EntryWriter}
    (result,) = [each async for each in engine.generate(prompt, params, request.request_id, **hints)]
    given, sampled = len(request.token_ids), sum(len(output.token_ids) for output in result.outputs)
    reply = {
        "request_id": request.request_id,
        "model": handlers.models.model_name(lora),
        "created": int(time.time()),
        "output_mode": "tokens",
        "choices": list(map(_choice, result.outputs)),
        "prompt_logprobs": result.prompt_logprobs
        and _own_token_first(request.token_ids, result.prompt_logprobs),
        "prompt_token_ids": request.token_ids if request.return_token_ids else None,
        "usage": {"prompt_tokens": given, "completion_tokens": sampled, "total_tokens": given + sampled},
    }
    return msgspec.json.encode(reply).decode()


def _choice(output: CompletionOutput) -> dict[str, Any]:
    return {
        "index": output.index,
        "token_ids": output.token_ids,
        "logprobs": None if output.logprobs is None else {"content": output.logprobs},
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "sampling_mask": output.sampling_mask and output.sampling_mask.token_ids,
        "weight_versions": output.weight_versions,
        "routed_experts": None,
    }


def _own_token_first(ids: list[int], rows: list[Any]) -> list[Any]:
    """As in vLLM's rows. Some trainers read only the first entry."""
    return [row and {token: row[token]} | row for token, row in zip(ids, rows, strict=True)]


def _entry(sampled: int, logprob: float, top: dict[int, float]) -> _SampledToken:
    candidates = [own := _Candidate(sampled, f"token_id:{sampled}", logprob, None)]
    for rank, (token, value) in enumerate(top.items(), 1):
        if token == sampled:
            own.rank = rank
        else:
            candidates.append(_Candidate(token, f"token_id:{token}", value, rank))
    return _SampledToken(sampled, own.token, logprob, own.rank, candidates)
