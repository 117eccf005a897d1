"""`/inference/v1/generate`, which takes token ids and gives token ids.

The request is vLLM's. The reply has vLLM's shape, and is written here since vLLM's cannot name a token in both of the
ways that trainers read: as `token_id`, and as the `token` of its older releases.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import msgspec
from vllm.entrypoints.generate.base.serving import format_token_id_placeholder
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput
from vllm.renderers import TokenizeParams
from vllm.sampling_params import RequestOutputKind

from rollout.gateway.call import current
from rollout.gateway.fields import STOPS
from rollout.gateway.handlers import Handlers
from rollout.gateway.trainer.engine import WANTS_MASK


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
    hints = {"priority": request.priority, "lora_request": lora, WANTS_MASK: True}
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
    logprobs = None
    if output.logprobs is not None:
        logprobs = {"content": list(map(_position, _own_token_first(output.token_ids, output.logprobs)))}
    return {
        "index": output.index,
        "token_ids": output.token_ids,
        "logprobs": logprobs,
        "finish_reason": output.finish_reason,
        "stop_reason": output.stop_reason,
        "sampling_mask": output.sampling_mask and output.sampling_mask.token_ids,
        "weight_versions": output.weight_versions,
        "routed_experts": None,
    }


def _own_token_first(ids: list[int], rows: list[Any]) -> list[Any]:
    """As in vLLM's rows. Some trainers read only the first entry."""
    return [row and {token: row[token]} | row for token, row in zip(ids, rows, strict=True)]


def _position(row: Mapping[int, Logprob]) -> dict[str, Any]:
    top = [
        {
            "token_id": token,
            "token": format_token_id_placeholder(token),
            "logprob": each.logprob,
            "rank": each.rank,
        }
        for token, each in row.items()
    ]
    return top[0] | {"top_logprobs": top}
