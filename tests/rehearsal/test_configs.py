"""A config is refused just where vLLM's CUDA model and transformers' would compute different things from it."""

import functools
import json
import shutil
from unittest import mock

import pytest
import torch

from rollout import ConfigError, ServiceConfig
from rollout.models.pretrained import load_language_model
from tests.families import FAMILIES
from tests.rehearsal import on_cuda

YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=1024)
LONG = dict(
    rope_type="longrope",
    original_max_position_embeddings=1024,
    short_factor=[1.0] * 32,
    long_factor=[1.0 + i for i in range(32)],
)
DYNAMIC = dict(rope_type="dynamic", factor=2.0)
LLAMA3 = YARN | dict(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0)
PAIR = dict(mscale=1.0, mscale_all_dim=0.7)

# The family, what is added to its rope, the context, and what the refusal names.
QUICK = [
    ("Qwen3", LLAMA3, 4096, None),
    ("Qwen3", YARN | PAIR | dict(truncate=False, beta_fast=16), 4096, None),
    ("Qwen3", LONG, 1024, None),
    ("Qwen3", LONG, 1025, "LongRoPE"),
    ("Qwen3", DYNAMIC, 8192, "dynamic rope"),
    ("Qwen3", dict(partial_rotary_factor=0.5), 512, "partial_rotary_factor"),
]
SLOW = [
    *(
        (name, {}, 512, None)
        for name in FAMILIES
        if name not in ("Nemotron-H", "Llama 3", "SmolVLM", "Qwen2.5-VL")
    ),
    ("Qwen3", dict(rope_type="linear", factor=2.0), 8192, None),
    ("Qwen3", dict(rope_type="proportional", partial_rotary_factor=0.5), 512, None),
    ("Qwen3", dict(rope_dim=32), 512, "rope_dim"),
    ("Qwen3", YARN | dict(attention_factor=1.5), 4096, None),
    ("Qwen3", YARN | dict(mscale=0.7), 4096, None),
    ("Qwen3", YARN | dict(factor=2.0), 4096, "YaRN"),
    ("Qwen3", DYNAMIC, 4096, None),
    ("Qwen3", DYNAMIC | dict(alpha=100.0), 512, "alpha"),
    ("Qwen3", DYNAMIC | dict(max_trained_positions=1024), 512, "max_trained_positions"),
    ("Qwen3", LONG | dict(short_factor=LONG["long_factor"]), 4096, None),
    ("Qwen3", LONG | dict(factor=4.0), 512, None),
    ("Qwen3", LONG | dict(factor=32.0), 512, "factor"),
    ("Qwen3", LONG | dict(attention_factor=1.5), 512, "attention_factor"),
    ("Qwen3", LONG | dict(short_mscale=1.5, long_mscale=1.5), 512, "short_mscale"),
    *(
        (name, dict(partial_rotary_factor=0.5), 512, "partial_rotary_factor")
        for name in ("Qwen3 MoE", "Gemma 3 1B")
    ),
    *((name, YARN, 4096, None) for name in ("Qwen3-Next", "Qwen3.5", "Qwen3-VL", "GLM-4 MoE")),
    ("Gemma 3 1B", dict(rope_type="linear", factor=8.0), 4096, None),
    ("Gemma 3 1B", YARN, 4096, None),
    ("Gemma 3 1B", YARN | dict(truncate=False), 4096, "truncate"),
    ("gpt-oss", dict(attention_factor=1.1), 512, "attention_factor"),
    ("gpt-oss", PAIR, 512, "mscale"),
    ("DeepSeek V3", YARN, 4096, None),
    ("DeepSeek V3", YARN | PAIR, 4096, None),
    ("DeepSeek V3", YARN | dict(mscale=0.7), 4096, "only as a pair"),
    ("DeepSeek V3", YARN | dict(mscale_all_dim=0.7), 4096, "only as a pair"),
    ("DeepSeek V3", YARN | dict(truncate=False), 4096, "truncate"),
    ("DeepSeek V3", YARN | dict(attention_factor=1.5), 4096, "attention_factor"),
    ("DeepSeek V3", LLAMA3, 4096, "takes it for 'yarn'"),
]


@pytest.fixture
def configured(published, tmp_path):
    def configure(name, rope=(), **keys):
        shutil.copytree(published(name), tmp_path, dirs_exist_ok=True)
        config = json.loads((file := tmp_path / "config.json").read_text())
        (text := config.get("text_config", config)).update(keys)
        if rope:
            text["rope_parameters"].get("sliding_attention", text["rope_parameters"]).update(rope)
        file.write_text(json.dumps(config))
        return str(tmp_path)

    return configure


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return functools.cache(lambda name: FAMILIES[name].save(tmp_path_factory.mktemp("family"), 0))


def vllm_rotations(config):
    """The cosines and sines of each position in the text model's first rope, even if the service refuses the config."""
    from vllm.model_executor.layers import rotary_embedding

    rotary_embedding._ROPE_DICT.clear()
    unchecked = mock.patch("rollout.engine.support.agreed_context", return_value=None)
    with unchecked, on_cuda.loaded(config) as (_, model):
        rope = next(m for name, m in model.named_modules() if name.endswith("attn.rotary_emb"))
    if hasattr(rope, "long_short_cos_sin_cache"):
        return rope.long_short_cos_sin_cache[
            rope.original_max_position_embeddings * rope.use_long_rope :
        ].float()
    return rope.cos_sin_cache.float()


def agrees(table, folder, length):
    model = load_language_model(folder, dtype=torch.float32)
    rope = model.get_decoder().rotary_emb
    positions = torch.arange(length)[None]
    if hasattr(rope, "mrope_section"):
        positions = positions.expand(3, 1, -1)
    kind = [model.config.get_text_config().layer_types[0]] if isinstance(rope.rope_type, dict) else []
    cos, sin = (each[0] for each in rope(torch.zeros(1), positions, *kind))
    width = cos.shape[-1] if model.config.model_type == "gpt_oss" else cos.shape[-1] // 2
    expected = torch.cat([cos[:, :width], sin[:, :width]], -1)
    return table[:length].shape == expected.shape and torch.allclose(table[:length], expected, atol=0.01)


@pytest.mark.parametrize(
    ("name", "rope", "context", "cause"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_a_rope_is_refused_just_if_the_libraries_rotate_differently(
    cuda, configured, name, rope, context, cause
):
    config = ServiceConfig(model=configured(name, rope), max_model_len=context)
    table = cuda(vllm_rotations, config)
    assert all(agrees(table, config.model, length) for length in (64, context)) == (cause is None)
    if cause is None:
        cuda(on_cuda.settings, config)
    else:
        with pytest.raises(ConfigError, match=cause):
            cuda(on_cuda.settings, config)


def head_is_loaded(config):
    unchecked = mock.patch("rollout.engine.support.agreed_context", return_value=None)
    with unchecked, on_cuda.loaded(config) as (_, model):
        embedding = next(weight for name, weight in model.named_parameters() if "embed" in name)
        return model.lm_head.weight.equal(embedding)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if not family.has_vision])
def test_a_tied_head_is_refused_just_if_vllm_would_leave_it_unloaded(cuda, tmp_path, name):
    config = ServiceConfig(
        model=FAMILIES[name].save(tmp_path, 0, tie_word_embeddings=True), max_model_len=512
    )
    if cuda(head_is_loaded, config):
        cuda(on_cuda.settings, config)
    else:
        with pytest.raises(ConfigError, match="tie_word_embeddings"):
            cuda(on_cuda.settings, config)


def context_of(config):
    return on_cuda.configure(config).config.model_config.max_model_len


@pytest.mark.parametrize(
    ("rope", "keys", "context"), [(LONG, {}, 1024), (DYNAMIC, {}, 4096), ({}, {"sliding_window": 100}, 100)]
)
def test_the_default_context_is_the_longest_in_which_they_agree(cuda, configured, rope, keys, context):
    assert cuda(context_of, ServiceConfig(model=configured("Llama 3", rope, **keys))) == context


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("Llama 3", "attn_logit_softcapping", 5.0),
        ("Llama 3", "sliding_window", 100),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("Qwen3 MoE", "hidden_act", "gelu"),
                ("gpt-oss", "swiglu_limit", 5.0),
                ("gpt-oss", "layer_types", ["full_attention", "sliding_attention"]),
                ("DeepSeek V3", "scoring_func", "softmax"),
                ("DeepSeek V3", "rope_interleave", False),
                ("Nemotron-H", "time_step_limit", [0.0, 0.1]),
                ("Gemma 3 1B", "use_bidirectional_attention", True),
            ]
        ),
    ],
)
def test_a_key_that_only_one_library_reads_is_refused(cuda, configured, name, key, value):
    with pytest.raises(ConfigError, match=key):
        cuda(on_cuda.settings, ServiceConfig(model=configured(name, **{key: value}), max_model_len=512))


def test_overrides_are_held_to_the_same_rules_and_must_keep_the_ropes_base(cuda, published):
    def start(rope):
        overrides = {"hf_overrides": {"rope_parameters": rope}}
        return cuda(
            context_of, ServiceConfig(model=published("Llama 3"), max_model_len=2048, engine_args=overrides)
        )

    assert start(YARN | {"rope_theta": 1e4}) == 2048
    for rope, cause in [(YARN, "no rope_theta"), (LONG | {"rope_theta": 1e4}, "LongRoPE")]:
        with pytest.raises(ConfigError, match=cause):
            start(rope)
