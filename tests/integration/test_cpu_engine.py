"""The CPU plugin on real vLLM, against transformers.

vLLM picks its platform once, and its CPU worker patches torch, so each runner gets a process of its
own. All of a runner's engines take turns in that process, and share its imports.
"""

import json
import math
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from rollout.common import seeded_noise
from rollout.engine.cpu import RUNNER_VARIABLE, engine_args, engine_env
from rollout.errors import RolloutError
from tests import tiny

DIGITS = tiny.make_tokenizer().convert_tokens_to_ids(list("0123456789"))
SAMPLINGS = [
    dict(temperature=0),
    dict(),
    dict(temperature=0.7, top_k=12),
    dict(temperature=1.3, top_p=0.8),
    dict(top_k=30, top_p=0.9),
    dict(regex="[0-9]{99}"),
]


def prompt(length, seed=0):
    return torch.randint(4, 270, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def mixed_requests(max_tokens=20):
    """Prompts that end before, on and after a block's edge, and one that is prefilled in chunks."""
    pairs = enumerate(zip([1, 31, 32, 33, 150, 7], SAMPLINGS, strict=True))
    return [
        (prompt(length, i), dict(sampling, seed=i, max_tokens=max_tokens)) for i, (length, sampling) in pairs
    ]


@dataclass
class Sample:
    tokens: list
    logprobs: list


# What runs in the runner's process.

_engine = None


def _start(model, **overrides):
    from vllm import EngineArgs, LLMEngine

    global _engine
    _stop()
    args = engine_args(os.environ[RUNNER_VARIABLE]) | dict(
        model=model,
        dtype="float32",
        max_model_len=256,
        max_num_seqs=8,
        max_num_batched_tokens=64,
        async_scheduling=True,
        distributed_executor_backend="uni",
        logprobs_mode="processed_logprobs",
    )
    _engine = LLMEngine.from_engine_args(EngineArgs(**args | overrides))
    return _engine.vllm_config.scheduler_config.async_scheduling


def _stop():
    global _engine
    if _engine is not None:
        with mock.patch("gc.unfreeze"):  # or each shutdown sweeps all that the imports made
            _engine.engine_core.shutdown()
    _engine = None


def _generate(requests):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    for i, (ids, sampling) in enumerate(requests):
        grammar = StructuredOutputsParams(regex=regex) if (regex := sampling.pop("regex", None)) else None
        params = SamplingParams(logprobs=0, ignore_eos=not grammar, structured_outputs=grammar, **sampling)
        _engine.add_request(str(i), {"prompt_token_ids": ids}, params)
    done = {}
    while _engine.has_unfinished_requests():
        done |= {int(out.request_id): out.outputs[0] for out in _engine.step() if out.finished}
    return [
        Sample(list(o.token_ids), [row[t].logprob for t, row in zip(o.token_ids, o.logprobs, strict=True)])
        for _, o in sorted(done.items())
    ]


def _reload(folder):
    from safetensors.torch import load_file
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    def load(worker):
        with set_current_vllm_config(worker.vllm_config):
            start_reload(worker.get_model())
            worker.get_model().load_weights(load_file(f"{folder}/model.safetensors").items())
            finish_reload(worker.get_model(), worker.model_config, worker.device)

    _engine.collective_rpc(load)
    assert _engine.reset_prefix_cache()


def _counter(name):
    return sum(metric.value for metric in _engine.get_metrics() if metric.name == f"vllm:{name}")


@contextmanager
def _runner_process(runner):
    env = engine_env(runner) | {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, env):
            pool.submit(int).result()
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
        pool.submit(_stop).result()


@pytest.fixture(scope="module")
def in_torch():
    with _runner_process("torch") as call:
        yield call


@pytest.fixture(scope="module")
def in_triton():
    with _runner_process("triton") as call:
        yield call


# The reference.


def expected_logprobs(model, ids, sampling, tokens):
    with torch.no_grad():
        logits = model(torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1].double()
    if "regex" in sampling:
        logits[:, [t for t in range(tiny.VOCAB) if t not in DIGITS]] = -math.inf
    logits /= sampling.get("temperature") or 1
    if k := sampling.get("top_k"):
        logits[logits < logits.topk(k).values[:, -1:]] = -math.inf
    if p := sampling.get("top_p"):
        probs, order = logits.softmax(-1).sort(descending=True)
        logits[(probs.cumsum(-1) - probs >= p).gather(1, order.argsort())] = -math.inf
    return logits.log_softmax(-1)


def assert_matches(model, requests, samples, tolerance=2e-4):
    for (ids, sampling), sample in zip(requests, samples, strict=True):
        assert len(sample.tokens) == sampling["max_tokens"]
        expected = expected_logprobs(model, ids, sampling, sample.tokens)
        chosen = expected[range(len(sample.tokens)), sample.tokens].tolist()
        assert sample.logprobs == pytest.approx(chosen, abs=tolerance), sampling
        if sampling.get("temperature") == 0:
            assert chosen == pytest.approx(expected.amax(-1).tolist(), abs=tolerance)


def save(folder, seed=0, kind="llama", **overrides):
    return tiny.save_model(folder, seed, kind, **overrides), tiny.make_model(seed, kind, **overrides)


# The torch runner.

GROUPED = dict(num_attention_heads=4, num_key_value_heads=2)
WINDOWED = dict(sliding_window=20, layer_types=["sliding_attention", "full_attention"])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        pytest.param("llama", GROUPED, id="llama"),
        pytest.param("qwen2", {}, id="qwen2"),
        pytest.param("qwen3", GROUPED, id="qwen3"),
        pytest.param("ministral", GROUPED | WINDOWED, id="one-sliding-layer"),
        pytest.param("gpt2", {}, id="gpt2"),
        pytest.param("qwen3_moe", {}, id="qwen3_moe"),
        pytest.param("mixtral", {}, id="mixtral"),
    ],
)
def test_logprobs_match_transformers_before_and_after_a_reload(in_torch, tmp_path, kind, shape):
    (first, old), (second, new) = (save(tmp_path / str(seed), seed, kind, **shape) for seed in (0, 1))
    assert in_torch(_start, first), "async scheduling was turned off"
    requests = mixed_requests()
    assert_matches(old, requests, in_torch(_generate, requests))
    in_torch(_reload, second)
    assert_matches(new, requests, in_torch(_generate, requests))


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_a_wide_model_in_a_batch_takes_the_swapped_products(in_torch, tmp_path, kind):
    folder, model = save(tmp_path, 0, kind, intermediate_size=2048, initializer_range=0.05)
    in_torch(_start, folder)
    requests = [(prompt(5, seed), dict(seed=seed, max_tokens=8)) for seed in range(16)]
    assert_matches(model, requests, in_torch(_generate, requests))


def test_bfloat16(in_torch, tmp_path):
    folder, model = save(tmp_path, **GROUPED)
    in_torch(_start, folder, dtype="bfloat16")
    requests = [request for request in mixed_requests() if not {"top_k", "top_p"} & request[1].keys()]
    assert_matches(model, requests, in_torch(_generate, requests), tolerance=0.15)


def test_tensor_parallel(in_torch, tmp_path):
    folder, model = save(tmp_path, **GROUPED)
    assert in_torch(_start, folder, tensor_parallel_size=2, distributed_executor_backend="mp")
    requests = mixed_requests()
    assert_matches(model, requests, in_torch(_generate, requests))


def test_a_seeded_sample_is_the_same_alone_preempted_and_resubmitted(in_torch, tmp_path):
    in_torch(_start, tiny.save_model(tmp_path), num_gpu_blocks_override=10)
    requests = [(prompt(10), dict(seed=seed, max_tokens=80, top_p=0.95)) for seed in range(6)]
    together = in_torch(_generate, requests)
    assert in_torch(_counter, "num_preemptions") > 0
    assert len({tuple(sample.tokens) for sample in together}) == len(requests)
    for (ids, sampling), whole in list(zip(requests, together, strict=True))[-2:]:
        assert in_torch(_generate, [(ids, sampling)])[0].tokens == whole.tokens
        (rest,) = in_torch(_generate, [(ids + whole.tokens[:37], dict(sampling, max_tokens=43))])
        assert rest.tokens == whole.tokens[37:]


def test_logit_bias_and_the_end_of_the_context(in_torch, tmp_path):
    folder, model = save(tmp_path)
    in_torch(_start, folder, max_model_len=64)
    requests = [
        (prompt(5), dict(max_tokens=4, temperature=0, logit_bias={77: 100})),
        (prompt(5), dict(max_tokens=30, seed=0, allowed_token_ids=[8, 9])),
        (prompt(60), dict(max_tokens=4, seed=0)),
    ]
    biased, limited, last = in_torch(_generate, requests)
    assert biased.tokens == [77] * 4
    assert set(limited.tokens) == {8, 9}
    assert_matches(model, requests[2:], [last])


@pytest.mark.parametrize(
    ("kind", "architecture", "args", "named"),
    [
        ("gemma2", "Gemma2ForCausalLM", {}, "attention soft capping"),
        ("bloom", "BloomForCausalLM", {}, "ALiBi"),
        ("mamba2", "Mamba2ForCausalLM", {}, "hybrid or Mamba layers"),
        ("deepseek_v3", "DeepseekV3ForCausalLM", {}, "(MLA)"),
        ("gpt_oss", "GptOssForCausalLM", {}, "attention sinks"),
        ("llama", "LlamaForCausalLM", dict(quantization="fp8_per_tensor"), "quantisation (fp8"),
        ("llama", "LlamaForCausalLM", dict(kv_cache_dtype="fp8"), "a quantised KV cache"),
        ("qwen3", "Qwen3ForCausalLM", dict(hf_overrides=WINDOWED), "a sliding window on only some"),
    ],
)
def test_what_it_cannot_compute_is_refused_by_name(in_torch, tmp_path, kind, architecture, args, named):
    AutoConfig.for_model(kind, architectures=[architecture], num_hidden_layers=2).save_pretrained(tmp_path)
    with pytest.raises(RolloutError, match=re.escape(named)) as caught:
        in_torch(_start, str(tmp_path), skip_tokenizer_init=True, **args)
    assert "\n" not in str(caught.value)


# The triton runner. Drafters imitate a one-layer target, so some drafts are accepted and some are not.


def _rewrite(folder, weights, **config):
    save_file({name: w.contiguous().clone() for name, w in weights.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def speculation(method, folder):
    """A target's folder, its reference model and a `speculative_config`."""
    target, model = save(folder / "target", kind="qwen2" if method == "mtp" else "llama", num_hidden_layers=1)
    config = dict(method=method, num_speculative_tokens=2)
    layer, eye, spread = model.model.layers[0].state_dict(), torch.eye(64), model.config.initializer_range
    if method == "ngram":
        config |= dict(prompt_lookup_min=1, prompt_lookup_max=2)
    elif method == "draft_model":
        config["model"] = target
    elif method == "eagle":  # it has no input norm, so the projections take that scale
        config["model"] = tiny.save_model(folder / "draft", num_hidden_layers=1)
        del layer["input_layernorm.weight"]
        weights = {f"layers.0.{k}": w / spread if re.search("[qkv]_proj", k) else w for k, w in layer.items()}
        _rewrite(folder / "draft", weights | {"fc.weight": torch.cat((eye, 0 * eye), 1)})
    else:
        head = layer | {f"{name}_layernorm.weight": torch.ones(64) for name in ("token", "hidden", "final")}
        head["input_proj.weight"] = torch.cat((0 * eye, spread * eye), 1)
        weights = model.state_dict() | {f"model.mtp_layers.0.{name}": w for name, w in head.items()}
        _rewrite(folder / "target", weights, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)
    return target, model, config


def test_vllms_gpu_sampler_draws_the_tokens_that_the_checker_replays(in_triton, tmp_path):
    folder, model = save(tmp_path, num_hidden_layers=1)
    in_triton(_start, folder)
    settings = [dict(seed=3), dict(seed=2**62 + 5, temperature=0.7, top_p=0.9), dict(seed=2**31, top_k=20)]
    requests = [(prompt(5 + i, i), dict(each, max_tokens=8)) for i, each in enumerate(settings)]
    for (ids, sampling), sample in zip(requests, in_triton(_generate, requests), strict=True):
        seeds, positions = np.full(8, sampling["seed"]), np.arange(8) + len(ids) - 1
        times = seeded_noise.vllm_race_times(seeds, positions, np.arange(tiny.VOCAB)[None])
        scores = expected_logprobs(model, ids, sampling, sample.tokens).numpy()
        assert (scores - np.log(times)).argmax(-1).tolist() == sample.tokens


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle", "mtp"])
def test_speculation_with_a_grammar_matches_transformers(in_triton, tmp_path, method):
    target, model, config = speculation(method, tmp_path)
    assert in_triton(_start, target, speculative_config=config), "async scheduling was turned off"
    requests = [
        (prompt(28), dict(temperature=0, max_tokens=10)),
        (prompt(9), dict(temperature=0, max_tokens=10, regex="[0-9]{99}")),
        (prompt(5), dict(temperature=0.8, top_k=3, top_p=0.9, seed=1, max_tokens=10)),
    ]
    assert_matches(model, requests, in_triton(_generate, requests))
    accepted, drafted = (in_triton(_counter, f"spec_decode_num_{k}_tokens") for k in ("accepted", "draft"))
    assert 0 < accepted < drafted
