"""The settings that engines would start with, as vLLM's CUDA platform builds them for an H100."""

import json
import math
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3ForCausalLM, Qwen3MoeForCausalLM

from rollout import ConfigError, ServiceConfig
from rollout.checks.matrix import Case, tight_config
from rollout.engine import fp8_copy
from rollout.models.fp8 import Fp8
from rollout.protocol.messages import Rendezvous
from rollout.weights.transports.nccl import MOST_CTAS
from tests import hybrids, tiny, vlms
from tests.families import FAMILIES
from tests.rehearsal import on_cuda
from tests.rehearsal.pretend import MEMORY, MULTIPROCESSORS

CONFIGS = Path(__file__).parents[2] / "configs"
GIB = 1 << 30
SHAPES = {  # hidden and intermediate size, layers, heads, and whether the head is tied
    "Qwen/Qwen3-0.6B": (1024, 3072, 28, 16, True),
    "Qwen/Qwen3-8B": (4096, 12288, 36, 32, False),
    "Qwen/Qwen3-32B": (5120, 25600, 64, 64, False),
    "Qwen/Qwen3-235B-A22B": (4096, 12288, 94, 64, False),
}
EXPECTED = {
    "h100-1": {
        "executor": "uni",
        "utilization": pytest.approx(0.336, abs=0.001),
        "extensible": False,
        "kv_bytes": 24 * GIB,
    },
    "h100-8": {"executor": "mp", "utilization": 0.94, "extensible": True, "kv_bytes": None},
    "h100-8-colocated": {"executor": "mp", "utilization": 0.6, "kv_bytes": None, "sleeps": True},
    "h100-multinode": {"executor": "mp", "utilization": 0.94, "extensible": True, "kv_bytes": None},
    "h100-235b": {"executor": "mp", "utilization": 0.94, "extensible": True, "kv_bytes": None},
}


def hollow_checkpoint(folder, model):
    """The model at its real size. The weights are a hole in a sparse file, and take no disk."""
    hidden, intermediate, layers, heads, tied = SHAPES[model]
    experts = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536, head_dim=128)
    kind, own = (Qwen3MoeForCausalLM, experts) if "A22B" in model else (Qwen3ForCausalLM, {})
    config = kind.config_class(
        architectures=[kind.__name__],
        **own,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4 if own else 8,
        max_position_embeddings=40960,
        tie_word_embeddings=tied,
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = dict(kind(config).named_parameters())
    header, end = {}, 0
    for name, tensor in tensors.items():
        span = [end, end := end + 2 * math.prod(tensor.shape)]
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    return folder


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    configs = {path.stem: ServiceConfig.load(path) for path in CONFIGS.glob("h100*.yaml")}
    assert configs.keys() == EXPECTED.keys()
    folders = {name: hollow_checkpoint(tmp_path_factory.mktemp(name), c.model) for name, c in configs.items()}
    yield {name: config.replace(model=folders[name]) for name, config in configs.items()}
    for folder in folders.values():
        shutil.rmtree(folder)


@pytest.fixture
def plain(shipped):
    """No setting but the model."""
    return ServiceConfig(model=shipped["h100-1"].model)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_shipped_config_gets_the_whole_h100(cuda, shipped, name):
    found = cuda(on_cuda.settings, shipped[name])
    expected = EXPECTED[name] | {"platform": "cuda", "async": True, "dtype": torch.bfloat16}
    expected |= {"tokens": 16384, "sequences": 1024, "graphs": "FULL_AND_PIECEWISE", "graph_requests": 1024}
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", [*EXPECTED, "gpt-oss", "Qwen3-Next"])
def test_no_default_of_vllm_serve_is_faster(cuda, shipped, tmp_path, name):
    config = shipped.get(name) or ServiceConfig(model=FAMILIES[name].save(tmp_path, 0))
    ours, theirs = cuda(on_cuda.settings, config), cuda(on_cuda.settings_of_vllm_serve, config)
    for key in ("tokens", "sequences", "graph_requests", "graph_tokens"):
        assert ours[key] >= theirs[key], key
    same = ("async", "chunked_prefill", "prefix_caching", "compile", "graphs", "prefill_graphs", "passes")
    assert {key: ours[key] for key in same} == {key: theirs[key] for key in same}


def test_unset_memory_leaves_room_for_the_communicator(cuda, plain):
    found = cuda(on_cuda.settings, plain)
    assert found["extensible"] and 3 * GIB < MEMORY * (1 - found["utilization"]) < 5 * GIB


@pytest.mark.parametrize(("sequences", "drafts"), [(None, 3), (512, 3), (200, 7)])
def test_graphs_cover_the_whole_batch_under_speculation(cuda, plain, sequences, drafts):
    speculative = {"method": "ngram", "num_speculative_tokens": drafts}
    found = cuda(
        on_cuda.settings, plain.replace(speculative=speculative, engine_args={"max_num_seqs": sequences})
    )
    assert found["graph_requests"] == found["sequences"] == (sequences or 1024)
    assert found["graph_tokens"] == found["sequences"] * (1 + drafts)


@pytest.mark.parametrize(
    ("sequences", "ranges", "graph_requests"),
    [
        (None, None, {7: 1024}),
        (None, [[1, 100, 7], [101, 600, 2], [601, 700, 0]], {7: 100, 2: 600, 0: 1024}),
        (None, [[1, 8, 7], [300, 400, 1]], {7: 299, 1: 1024}),
        # vLLM's own graphs reach a full batch here, but only because it has no drafts.
        (256, [[1, 200, 7], [201, 256, 0]], {7: 200, 0: 256}),
    ],
)
def test_suffix_has_graphs_for_every_count_and_batch_size(cuda, plain, sequences, ranges, graph_requests):
    speculative = {
        "method": "suffix",
        "suffix_decoding_corpus_tokens": 4096,
        "num_speculative_tokens": 7,
        "num_speculative_tokens_per_batch_size": ranges,
    }
    config = plain.replace(speculative=speculative, engine_args={"max_num_seqs": sequences})
    assert cuda(on_cuda.speculation, config) == {
        "method": "suffix",
        "corpus_tokens": 4096,
        "async": True,
        "graphs": "FULL_AND_PIECEWISE",
        "graph_requests": graph_requests,
    }


def test_a_count_by_batch_size_that_vllm_turns_off_is_refused(cuda, tmp_path):
    config = ServiceConfig(
        model=FAMILIES["Qwen3-Next"].save(tmp_path, 0),
        speculative={"method": "suffix", "num_speculative_tokens_per_batch_size": [[1, 8, 3], [9, 16, 0]]},
        engine_env={"VLLM_DP_SIZE": 2},
    )
    with pytest.raises(ConfigError, match=r"turned speculative\.num_speculative_tokens_per_batch_size off"):
        cuda(on_cuda.speculation, config)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_num_batched_tokens": 128}, {"tokens": 128, "sequences": 128}),
        ({"max_num_seqs": 64}, {"tokens": 16384, "sequences": 64, "graph_requests": 64}),
        ({"gpu_memory_utilization": 1.0}, {"utilization": 1.0}),
        ({"enforce_eager": True}, {"graphs": "NONE"}),
        ({"enable_prefix_caching": False}, {"prefix_caching": False}),
        ({"max_cudagraph_capture_size": 64}, {"graph_tokens": 64}),
        ({"compilation_config": {"max_decode_cudagraph_capture_requests": 32}}, {"graph_requests": 32}),
        ({"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}, {"graph_requests": 1024}),
        (
            {"compilation_config": {"max_prefill_cudagraph_capture_tokens": 8}},
            {"prefill_graphs": [1, 2, 4, 8]},
        ),
    ],
)
def test_defaults_yield_to_the_users_settings(cuda, plain, given, expected):
    found = cuda(on_cuda.settings, plain.replace(engine_args=given))
    assert {key: found[key] for key in expected} == expected


def test_a_replacement_on_a_shared_gpu_is_not_profiled(cuda, plain):
    shared, measured = plain.replace(engine_args={"gpu_memory_utilization": 0.4}), 20 * GIB
    assert cuda(on_cuda.settings, shared)["kv_bytes"] is None
    replacement = cuda(on_cuda.settings, shared, kv_cache_bytes=measured)
    # It asks that no more be free than its cache, weights and buffers, which the dead engine gave back.
    assert replacement["kv_bytes"] == measured < replacement["utilization"] * MEMORY < measured + 2 * GIB
    assert cuda(on_cuda.settings, plain, kv_cache_bytes=measured)["extensible"]


@pytest.mark.parametrize("name", ["Qwen3-Next", "Qwen3.5", "Nemotron-H"])
def test_a_hybrid_model_gets_no_more_sequences_than_its_cache_has_states_for(cuda, tmp_path, name):
    # Each has one recurrent layer, with a float32 or bfloat16 state of 65,536 numbers: 128 to 256 KiB.
    config = ServiceConfig(
        model=FAMILIES[name].save(tmp_path, 0), engine_args={"kv_cache_memory_bytes": 1 << 25}
    )
    found = cuda(on_cuda.settings, config)
    assert 64 < found["sequences"] == found["graph_requests"] < 256
    assert cuda(on_cuda.settings, config.replace(engine_args={"max_num_seqs": 512}))["sequences"] == 512


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_next"])
def test_mtp_keeps_async_scheduling_and_graphs_and_gets_the_guard_on_counts(cuda, tmp_path, kind):
    config = ServiceConfig(model=hybrids.save_hybrid(tmp_path, 0, kind), dtype="bfloat16")
    assert not cuda(on_cuda.settings, config)["counts_drafts"]
    found = cuda(on_cuda.settings, config := config.replace(speculative={"method": "mtp"}))
    assert found["counts_drafts"] and found["async"] and found["prefix_caching"]
    assert found["graph_tokens"] == 4 * found["sequences"]

    # The head borrows these two from the policy.
    unloaded, names = cuda(on_cuda.head_parameters, config)
    assert len(names) > 10 and set(unloaded) <= {"model.embed_tokens.weight", "lm_head.weight"}


def test_fp8_experts_in_parallel_get_a_kernel_that_keeps_their_scales(cuda, tmp_path):
    fp8_copy.write(
        FAMILIES["Qwen3 MoE"].save(tmp_path / "plain", 0, moe_intermediate_size=256), tmp_path / "fp8", Fp8()
    )
    config = ServiceConfig(model=tmp_path / "fp8", tensor_parallel=2)
    assert cuda(on_cuda.settings, config)["moe_backend"] == "auto"
    assert cuda(on_cuda.settings, config.replace(expert_parallel=True))["moe_backend"] == "triton"


def test_images_are_on_unless_the_tower_is_left_out(cuda, tmp_path):
    config = ServiceConfig(model=vlms.save_vlm(tmp_path, 0, "qwen3_vl"))
    found = cuda(on_cuda.settings, config)
    assert (found["media"], found["async"], found["graphs"]) == (
        {"image": 999, "video": 0},
        True,
        "FULL_AND_PIECEWISE",
    )
    without = config.replace(engine_args={"language_model_only": True})
    assert cuda(on_cuda.settings, without)["media"] == {"image": 0, "video": 0}


def test_the_235b_config_spans_two_nodes_and_splits_its_experts(cuda, shipped):
    for node in (0, 1):
        found = cuda(on_cuda.settings, shipped["h100-235b"], rendezvous=Rendezvous("127.0.0.1", 1234, node))
        assert found["layout"] == {
            "ranks": 16,
            "on_this_node": 8,
            "node": node,
            "port": 1234,
            "experts": True,
        }


def test_the_head_can_be_float32(cuda, plain):
    assert cuda(on_cuda.settings, plain)["head_dtype"] == torch.bfloat16
    found = cuda(on_cuda.settings, plain.replace(head_dtype="float32"))
    assert (found["dtype"], found["head_dtype"]) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("name", EXPECTED)
def test_verify_keeps_the_kv_cache_mode_of_a_real_run(cuda, shipped, name):
    tight, _ = tight_config(shipped[name], "cuda", Case(preemption=True), 64, 320)
    found = cuda(on_cuda.settings, tight, kv_requests=64)
    assert {key: found[key] for key in EXPECTED[name]} == EXPECTED[name]


def test_a_model_that_vllm_would_compute_wrongly_is_refused(cuda, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}
    with pytest.raises(ConfigError, match="sliding window on only some"):
        cuda(on_cuda.settings, ServiceConfig(model=tiny.save_model(tmp_path, kind="qwen3", **window)))


@pytest.mark.parametrize("declared", [True, False])
def test_an_fp8_checkpoint_without_scales_for_blocks_is_refused(cuda, tmp_path, declared):
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    file = FAMILIES["Qwen3"].save(tmp_path, 0) / "model.safetensors"
    save_file({n: t.to(torch.float8_e4m3fn) if "proj" in n else t for n, t in load_file(file).items()}, file)
    overrides = {"hf_overrides": {"quantization_config": scheme}} if declared else {}
    with pytest.raises(ConfigError, match=r"quantised \(fp8\)" if declared else "is float8_e4m3fn"):
        cuda(on_cuda.settings, ServiceConfig(model=tmp_path, engine_args=overrides))


def test_adapters_get_slots_of_a_rank_that_vllm_has_and_need_a_16_bit_dtype(cuda, plain):
    found = cuda(on_cuda.settings, plain.replace(lora={"max_rank": 20, "max_adapters": 3}, colocate=True))
    assert (found["slots"], found["utilization"], found["graph_requests"]) == ((3, 32), 0.6, 1024)
    with pytest.raises(ConfigError, match="only bfloat16 and float16"):
        cuda(on_cuda.settings, plain.replace(lora={}, dtype="float32"))


def test_top_k_and_top_p_fit_on_the_gpu_beside_a_receive_that_waits(cuda):
    assert cuda(on_cuda.truncation_grid, 3 * MULTIPROCESSORS) == 3 * (MULTIPROCESSORS - MOST_CTAS)


@pytest.mark.parametrize("shared", [{}, {"export": True}])
def test_an_engine_never_serves_its_weights_to_the_network(cuda, tmp_path, shared):
    config = ServiceConfig(model=tiny.save_model(tmp_path), engine_args={"model_share_config": shared})
    with pytest.raises(ConfigError, match="model_share_config is refused"):
        cuda(on_cuda.settings, config)
