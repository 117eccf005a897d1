"""A real vLLM engine core, stepped by hand, in a process of its own.

Stepping by hand puts each pause and preemption at an exact token. Async scheduling is still real: the
core's own `step_with_batch_queue` keeps frames in flight between calls.
"""

import gc
import os
import queue
import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing import get_context

from rollout.engine.cpu import engine_args, engine_env
from scheduler_ext.protocol import (
    DRILLS,
    FLAT_LOGPROBS,
    LOGPROBS,
    RECEIPT,
    RESUME,
    STALE_KV,
    scheduler_class,
    unpack_tokens,
)


@dataclass
class Sample:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    versions: list = field(default_factory=list)
    resumes: list = field(default_factory=list)
    stale_from: list = field(default_factory=list)
    finish: str | None = None
    receipt: dict | None = None

    @property
    def whole(self):
        return self.receipt["error"] is None and unpack_tokens(self.receipt["tokens"]) == self.tokens

    def take(self, batch, row):
        output, version = batch.outputs[row], batch.weight_version
        assert self.finish is None, "an output came after the final one"
        notes = output.kv_transfer_params or {}
        if RESUME in notes:
            self.resumes.append((len(self.tokens), *notes[RESUME]))
        if notes.get(STALE_KV):
            self.stale_from.append(len(self.tokens))
        self.tokens += output.new_token_ids
        self.versions += [int(version)] * len(output.new_token_ids)
        self.logprobs += notes.get(LOGPROBS, [])
        if batch.packed_logprobs is not None:
            self.logprobs += batch.packed_logprobs.slice_request(row).logprobs[:, 0].tolist()
        assert len(self.logprobs) == len(self.tokens)
        assert (RECEIPT in notes) == (output.finish_reason is not None)
        if output.finish_reason is not None:
            self.finish, self.receipt = str(output.finish_reason), notes[RECEIPT]


def vllm_args(runner, model, async_scheduling=True, drills=True, flat=True, **overrides):
    return engine_args(runner) | {
        "model": model,
        "dtype": "float32",
        "max_model_len": 256,
        "kv_cache_memory_bytes": 1 << 24,
        "async_scheduling": async_scheduling,
        "scheduler_cls": scheduler_class(async_scheduling),
        "additional_config": {DRILLS: drills, FLAT_LOGPROBS: flat},
        "logprobs_mode": "processed_logprobs",
        "structured_outputs_config": {"backend": "xgrammar"},
        "disable_log_stats": True,
        **overrides,
    }


def sampling_params(regex=None, **options):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    grammar = regex and StructuredOutputsParams(regex=regex)
    return SamplingParams(**{"logprobs": 0, "ignore_eos": not regex, "structured_outputs": grammar} | options)


class Rig:
    def __init__(self, runner):
        self.runner, self.core, self.count = runner, None, 0

    def start(self, model, **overrides):
        from vllm import EngineArgs, LLMEngine

        self.stop()
        self.engine = LLMEngine.from_engine_args(EngineArgs(**vllm_args(self.runner, model, **overrides)))
        self.core = self.engine.engine_core.engine_core
        self.core.output_queue = queue.Queue()
        self.core.set_weight_version("0")
        self.samples = {}

    def stop(self):
        if self.core is not None:
            self.core.shutdown()
            self.core = self.engine = None
            gc.collect()  # a late finalizer would tear down the next engine's process groups

    def add(self, prompts, seed=0, **options):
        ids = []
        for offset, prompt in enumerate(prompts):
            self.count += 1
            ids.append(f"r{self.count}")
            request = self.engine.input_processor.process_inputs(
                ids[-1],
                {"type": "token", "prompt_token_ids": prompt},
                sampling_params(seed=seed + offset, **options),
                ("generate",),
            )
            request, _ = self.core.preprocess_add_request(request)
            while request.use_structured_output and not request.structured_output_request.is_grammar_ready:
                os.sched_yield()  # so that the step in which it starts does not depend on the clock
            self.core.add_request(request)
            self.samples[ids[-1]] = Sample(prompt)
        return ids

    def step(self):
        batches, executed = self.core.step_fn()
        self.core.post_step(executed)
        for batch in (batches or {}).values():
            self._deliver(batch)

    def run(self, ids, until=None):
        """Steps until each of `ids` is finished, or has `until` tokens."""
        samples = [self.samples[request_id] for request_id in ids]
        for _ in range(2000):
            if all(s.finish or (until is not None and len(s.tokens) >= until) for s in samples):
                return samples
            self.step()
        raise AssertionError(f"the requests are stuck: {samples}")

    def generate(self, prompts, **options):
        return self.run(self.add(prompts, **options))

    def pause(self, clear_cache):
        """What the core's own process does for a keep-mode pause: stop scheduling, drain, then clear."""
        self.core.pause_scheduler("keep", clear_cache=False)
        while self.core.scheduler.has_requests() or self.core.batch_queue:
            self.step()
        self.core.pause_scheduler("keep", clear_cache=clear_cache)
        return {request_id: len(sample.tokens) for request_id, sample in self.samples.items()}

    def swap(self, clear_cache=True, folder=None, version=None):
        """Pauses, loads any weights and resumes. Returns how many tokens each request had by then."""
        lengths = self.pause(clear_cache)
        if folder is not None:
            from safetensors.torch import load_file

            weights = load_file(f"{folder}/model.safetensors")
            self.core.collective_rpc(lambda worker: worker.get_model().load_weights(weights.items()))
        if version is not None:
            self.core.set_weight_version(str(version))
        self.core.resume_scheduler()
        return lengths

    def call(self, name, *args):
        result = getattr(self.core, name)(*args)
        while not self.core.output_queue.empty():
            self._deliver(self.core.output_queue.get()[1])
        return result

    def apply(self, function, *args):
        """Runs a module-level function on this rig, in its process."""
        return function(self, *args)

    def _deliver(self, batch):
        for row, output in enumerate(batch.outputs):
            self.samples[output.request_id].take(batch, row)


@cache
def _rig(runner):
    os.environ.update(engine_env(runner), VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.update(OMP_NUM_THREADS="1", VLLM_LOGGING_LEVEL="WARNING")
    return Rig(runner)


def _invoke(runner, name, *args, **kwargs):
    return getattr(_rig(runner), name)(*args, **kwargs)


class RemoteRig:
    """Has the methods of `Rig`. The runner is chosen before vLLM is imported, hence the process."""

    def __init__(self, runner):
        self._runner = runner
        self._pool = ProcessPoolExecutor(1, mp_context=get_context("spawn"))

    def __getattr__(self, name):
        submit = partial(self._pool.submit, _invoke, self._runner, name)
        return lambda *args, **kwargs: submit(*args, **kwargs).result()

    @contextmanager
    def counting(self):
        """Yields a dict that holds, after the block, how much each statistic grew in it."""
        before, growth = self.call("rollout_stats"), {}
        yield growth
        growth.update({name: value - before[name] for name, value in self.call("rollout_stats").items()})

    def close(self):
        for process in self._pool._processes.values():
            process.kill()  # a test that timed out leaves it busy
        self._pool.shutdown()


def prompts(count, length=12, seed=0):
    rng = random.Random(seed)
    return [[1] + [rng.randrange(4, 270) for _ in range(length - 1)] for _ in range(count)]


def regex_matcher(regex):
    """Like vLLM's, it treats special tokens as no text at all."""
    import xgrammar

    from tests.tiny import EOS, SPECIAL, VOCAB, make_tokenizer

    tokenizer = make_tokenizer()
    pieces = ["" if i < len(SPECIAL) else tokenizer.convert_ids_to_tokens(i) for i in range(len(tokenizer))]
    info = xgrammar.TokenizerInfo(pieces, xgrammar.VocabType.BYTE_LEVEL, vocab_size=VOCAB, stop_token_ids=EOS)
    return xgrammar.GrammarMatcher(xgrammar.GrammarCompiler(info).compile_regex(regex))


def logprob_errors(sample, seed=0, temperature=1.0, top_k=None, regex=None):
    """Each token's distance from a teacher-forced pass of the tiny model of that seed."""
    import torch

    from tests.tiny import make_model

    with torch.no_grad():
        logits = make_model(seed)(torch.tensor([sample.prompt + sample.tokens])).logits[0]
    logits = logits[len(sample.prompt) - 1 : -1] / temperature
    if regex:
        matcher, mask = regex_matcher(regex), torch.zeros(1, logits.shape[1] // 32, dtype=torch.int32)
        for row, token in zip(logits, sample.tokens, strict=True):
            matcher.fill_next_token_bitmask(mask)
            row[(mask.T >> torch.arange(32) & 1).flatten() == 0] = -torch.inf
            assert matcher.accept_token(token)
    if top_k:
        logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
    expected = logits.log_softmax(-1)[range(len(sample.tokens)), sample.tokens]
    return (expected - torch.tensor(sample.logprobs)).abs().tolist()


def first_misaligned(sample, **options):
    return next((i for i, error in enumerate(logprob_errors(sample, **options)) if error > 1e-3), None)
