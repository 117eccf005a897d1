"""What the ledger and the guards add to vLLM's `AsyncScheduler`, at 1,024 running requests.

Both schedulers are real, and get the same requests and the same synthetic model outputs, with two
steps in flight. Requests stop at random and are replaced, so admissions and receipts are in the figure.
Only `schedule` and `update_from_output` are timed, in CPU time, in short turns that alternate.
"""

from __future__ import annotations

import dataclasses
import gc
import os
import statistics
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

from rollout.engine.cpu import engine_args, engine_env
from scheduler_ext.ledger.steps import Inputs

RUNNING = 1024
PROMPT_TOKENS = 64
MEAN_OUTPUT_TOKENS = 256
MAX_MODEL_LEN = 2048
VOCAB, EOS = 256, 0
STEPS_A_TURN = 2
ROUNDS = 1000
TARGET = 0.05


class _Load:
    """One scheduler, with the same work as any other `_Load`."""

    def __init__(self, scheduler_class: type, core: Any) -> None:
        config, block_size = core.vllm_config, core.scheduler.block_size
        kv_cache = dataclasses.replace(
            core.scheduler.kv_cache_config, num_blocks=RUNNING * MAX_MODEL_LEN // block_size // 2
        )
        self.scheduler = scheduler_class(config, kv_cache, core.structured_output_manager, block_size)
        self.tokens = 0
        self._hasher = core.request_block_hasher
        self._rng = np.random.default_rng(0)
        self._in_flight: deque[Any] = deque()
        self._contexts: dict[str, tuple[list[int], int]] = {}
        self._added = 0

    def turn(self, steps: int) -> float:
        return sum(self._step() for _ in range(steps))

    def _step(self) -> float:
        self._fill()
        started = time.thread_time()
        scheduled = self.scheduler.schedule()
        seconds = time.thread_time() - started
        self._in_flight.append((scheduled, self._run_worker(scheduled)))
        if len(self._in_flight) == 2:
            started = time.thread_time()
            batches = self.scheduler.update_from_output(*self._in_flight[0])
            seconds += time.thread_time() - started
            self._in_flight.popleft()
            self.tokens += sum(len(batch.outputs) for batch in batches.values())
        return seconds

    def _fill(self) -> None:
        from vllm.sampling_params import SamplingParams
        from vllm.v1.request import Request

        while len(self.scheduler.requests) < RUNNING:
            self._added += 1
            prompt = self._rng.integers(1, VOCAB, PROMPT_TOKENS).tolist()
            params = SamplingParams(max_tokens=MAX_MODEL_LEN, logprobs=0, stop_token_ids=[EOS])
            request = Request(f"request-{self._added}", prompt, params, None, block_hasher=self._hasher)
            self.scheduler.add_request(request)

    def _run_worker(self, scheduled: Any) -> Any:
        from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput

        from scheduler_ext.worker.inputs import with_record

        ids = list(scheduled.num_scheduled_tokens)
        tokens = self._rng.integers(1, VOCAB, (len(ids), 1))
        tokens[self._rng.random(len(ids)) < 1 / MEAN_OUTPUT_TOKENS] = EOS
        requests = self.scheduler.requests
        rows: list[list[int]] = [
            [] if requests[i].is_prefill_chunk else row for i, row in zip(ids, tokens.tolist(), strict=True)
        ]
        logprobs = LogprobsLists(tokens, np.zeros(tokens.shape, np.float32), np.ones(len(ids), np.int32))
        return with_record(ModelRunnerOutput(ids, rows, logprobs), self._inputs(scheduled, rows))

    def _inputs(self, scheduled: Any, rows: list[list[int]]) -> Inputs:
        """What a healthy worker's `InputRecorder` would report."""
        for request_id in scheduled.finished_req_ids:
            self._contexts.pop(request_id, None)
        for new in scheduled.scheduled_new_reqs:
            self._contexts[new.req_id] = list(new.prefill_token_ids), new.num_computed_tokens
        fed, positions, starts = list[int](), list[int](), [0]
        for (request_id, count), row in zip(scheduled.num_scheduled_tokens.items(), rows, strict=True):
            context, done = self._contexts[request_id]
            fed += context[done : done + count]
            positions += range(done, done + count)
            starts.append(len(fed))
            context += row
            self._contexts[request_id] = context, done + count
        return Inputs(0, np.array(fed, np.int32), np.array(positions), np.array(starts, np.int32))


def _engine(folder: str) -> Any:
    """An engine on a toy model, only to give the schedulers its resolved configuration."""
    from transformers import LlamaConfig
    from vllm import EngineArgs, LLMEngine

    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaConfig(vocab_size=VOCAB, architectures=["LlamaForCausalLM"], **shape).save_pretrained(folder)
    args = engine_args("torch") | {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "dtype": "float32",
        "async_scheduling": True,
        "kv_cache_memory_bytes": 1 << 22,
        "max_model_len": MAX_MODEL_LEN,
        "max_num_seqs": RUNNING,
        "max_num_batched_tokens": 8192,
    }
    return LLMEngine.from_engine_args(EngineArgs(folder, **args))


def _measure(rounds: int) -> dict[str, Any]:
    os.environ.update(engine_env("torch"), VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(VLLM_LOGGING_LEVEL="ERROR")
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler

    from scheduler_ext.scheduler import RolloutAsyncScheduler

    with tempfile.TemporaryDirectory() as folder:
        engine = _engine(folder)
    core = engine.engine_core.engine_core
    loads = stock, ours = [_Load(kind, core) for kind in (AsyncScheduler, RolloutAsyncScheduler)]
    gc.freeze()  # as the engine core does once it has its scheduler
    seconds: dict[_Load, list[float]] = {load: [] for load in loads}
    for load in seconds:
        load.turn(20)
    for index in range(rounds):
        for load in loads[index % 2 :] + loads[: index % 2]:
            seconds[load].append(load.turn(STEPS_A_TURN))
    stats = ours.scheduler.rollout_stats()
    if (
        len({load.tokens for load in loads}) > 1
        or stats["ledger_findings"]
        or stats["running"] < 0.98 * RUNNING
    ):
        raise RuntimeError(f"the runs are not comparable: {stock.tokens} and {ours.tokens} tokens, {stats}")

    added = [b / a - 1 for a, b in zip(seconds[stock], seconds[ours], strict=True)]
    low, median, high = statistics.quantiles(added, n=4)
    return {
        "running_requests": RUNNING,
        "model_outputs": "synthetic",
        "rounds": rounds,
        "stock_ms_per_step": 1000 * statistics.median(seconds[stock]) / STEPS_A_TURN,
        "ours_ms_per_step": 1000 * statistics.median(seconds[ours]) / STEPS_A_TURN,
        "overhead": {"median": median, "quartiles": [low, high], "at_most": TARGET, "met": median <= TARGET},
        "overhead_of_totals": sum(seconds[ours]) / sum(seconds[stock]) - 1,
    }


def run() -> dict[str, Any]:
    """Measures in a fresh process, since vLLM picks its platform at import."""
    with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as pool:
        return pool.submit(_measure, ROUNDS).result()
