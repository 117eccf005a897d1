"""The internals of vLLM's front end that the service uses. Those of its scheduler are in `scheduler_ext`.

Importing this imports vLLM, so an engine's environment must be set first.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

import msgspec
import numpy as np
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from rollout.engine import vllm_patches
from rollout.protocol.messages import Constraint


def forking_core() -> contextlib.AbstractContextManager[Any]:
    """Make vLLM fork the engine core, as it does outside Ray. Enter it before the config is made.

    In an actor it would spawn, for the sake of Ray workers that we never use, and import everything a second
    time, which is half of a CPU engine's start.
    """
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    return vllm_patches.IN_RAY_ACTOR.applied(lambda: False)


def start_workers(config: Any) -> Callable[[], None]:
    """Start a further node's workers, as `vllm serve --headless` does. The result waits for one to end."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    executor = MultiprocExecutor(config, monitor_workers=False)
    return lambda: executor.start_worker_monitor(inline=True)


class EngineInternals:
    """What `AsyncLLM` has no public method for."""

    def __init__(self, llm: Any) -> None:
        self._llm, self._client = llm, llm.engine_core
        self.core_process: BaseProcess = self._client.resources.engine_manager.processes[0]

    def declared_eos(self) -> int | list[int] | None:
        """The EOS ids in the checkpoint's generation config."""
        return self._llm.input_processor.generation_config_fields.get("eos_token_id")

    def take_outputs(
        self, receive: Callable[[list[Any], str], None], record: Callable[[list[Any], float], None]
    ) -> None:
        """Give each step's `EngineCoreOutput`s and weight version to `receive`, and not to the output processor.

        `record` gets them too, with the core's timestamp.
        """
        from vllm.v1.engine.output_processor import OutputProcessorOutput

        nothing = OutputProcessorOutput([], [])

        def process_outputs(
            outputs: list[Any], timestamp: float, *_: Any, weight_version: str, **__: Any
        ) -> Any:
            record(outputs, timestamp)
            receive(outputs, weight_version)
            return nothing

        vllm_patches.PROCESS_OUTPUTS.apply(process_outputs, self._llm.output_processor)

    def process_image(self, image: Any) -> Any:
        """vLLM's input for a prompt that has this image and nothing else."""
        renderer = self._llm.renderer
        text = renderer.get_mm_processor().dummy_inputs.get_dummy_text({"image": 1})
        ids = renderer.get_tokenizer().encode(text, add_special_tokens=False)
        return renderer.process_for_engine(
            {"prompt_token_ids": ids, "multi_modal_data": {"image": [image]}}, 0.0
        )

    async def make_request(
        self,
        prompt: Any,
        params: SamplingParams,
        constraint: Constraint | None,
        priority: int,
        lora: Any = None,
    ) -> Any:
        """Return vLLM's checked `EngineCoreRequest`.

        The constraint is added after the check, which would run xgrammar in this process. It has had a trial.
        """
        request = self._llm.input_processor.process_inputs(
            "", prompt, params, await self._llm.get_supported_tasks(), priority=priority, lora_request=lora
        )
        if constraint is not None:
            request.sampling_params.structured_outputs = structured = _structured_outputs(constraint)
            structured._backend = "xgrammar"
        return request

    async def add_copy(self, request: Any, request_id: str, seed: int) -> None:
        """Send the core a copy of `request`, under an id and a seed of its own."""
        params = copy.copy(request.sampling_params)
        params.seed = seed
        names = {"request_id": request_id, "external_req_id": request_id}
        await self._client.add_request_async(
            msgspec.structs.replace(request, sampling_params=params, **names)
        )

    async def call_core(self, name: str, *args: Any) -> Any:
        return await self._client.call_utility_async(name, *args)

    async def pause(self, clear_cache: bool) -> None:
        """This is `AsyncLLM.pause_generation`, less the 20 ms that it then sleeps for the sake of its queues."""
        await self._client.pause_generation_async(mode="keep", clear_cache=clear_cache)


class GrammarBackend:
    """Checks and compiles a constraint with the very code that vLLM's front end and engine core use."""

    def __init__(self, vllm_config: Any) -> None:
        import xgrammar
        from vllm.tokenizers import cached_tokenizer_from_config
        from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

        from scheduler_ext.grammar import schemas

        schemas.install()
        self._config, self._vocab_size = vllm_config, vllm_config.model_config.get_vocab_size()
        self._tokenizer = cached_tokenizer_from_config(model_config=vllm_config.model_config)
        self._backend = XgrammarBackend(vllm_config, tokenizer=self._tokenizer, vocab_size=self._vocab_size)
        self._bitmask = xgrammar.allocate_token_bitmask(1, self._vocab_size)
        self._check(("regex", "a"))  # it imports the other backends, which each fork would otherwise do again

    def compile(self, constraint: Constraint) -> Any:
        from vllm.v1.structured_output.request import get_structured_output_key

        self._check(constraint)
        return self._backend.compile_grammar(*get_structured_output_key(_structured_outputs(constraint)))

    def next_mask(self, grammar: Any) -> np.ndarray:
        """For each token, whether the grammar allows it next."""
        grammar.fill_bitmask(self._bitmask, 0)
        return np.unpackbits(self._bitmask.numpy().view(np.uint8), count=self._vocab_size, bitorder="little")

    def _check(self, constraint: Constraint) -> None:
        config, params = self._config, SamplingParams(structured_outputs=_structured_outputs(constraint))
        try:
            params.verify(config.model_config, None, config.structured_outputs_config, self._tokenizer)
        except Exception:
            if constraint[0] == "json_schema" and (fault := _unsupported_keyword(constraint[1])):
                raise ValueError(fault) from None
            raise


def _unsupported_keyword(text: str) -> str | None:
    """vLLM says only that a schema has an unsupported feature. This asks it about smaller and smaller parts."""
    from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features as refused

    try:
        schema, path = json.loads(text), ["#"]
        if not refused(schema):
            return None
    except (ValueError, TypeError, RecursionError):
        return None
    while True:
        parts = [([key], value) for key, value in schema.items()]
        parts += [
            ([*at, str(i)], each)
            for at, items in parts
            if type(items) is list
            for i, each in enumerate(items)
        ]
        if (inner := next((part for part in parts if refused(part[1])), None)) is None:
            break
        path, schema = path + inner[0], inner[1]
    for key in list(schema):
        if refused(rest := {name: value for name, value in schema.items() if name != key}):
            schema = rest
    keywords = " with ".join(
        f"`{key}`: {json.dumps(value):.60}" for key, value in schema.items() if key != "type"
    )
    return f"xgrammar cannot enforce {keywords}, at {'/'.join(path)}: leave it out, and check the result yourself"


def _structured_outputs(constraint: Constraint) -> StructuredOutputsParams:
    kind, text = constraint
    if kind == "choice":
        return StructuredOutputsParams(choice=json.loads(text))
    return StructuredOutputsParams(**{"json" if kind == "json_schema" else kind: text})
