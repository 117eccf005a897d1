"""Configs, and the placement and vLLM arguments that follow from them."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from rollout import ConfigError, Sampling, ServiceConfig, cluster
from rollout.controller.actor import Controller
from rollout.controller.placement import demand
from rollout.engine import support
from rollout.engine.args import engine_env, staging_request, vllm_args
from rollout.errors import ServiceError
from rollout.models import checkpoint
from rollout.protocol.messages import Launch
from rollout.sampling import sample_seed

CONFIGS = Path(__file__).parents[2] / "configs"
HEAD, H100S = {"CPU": 8}, {"CPU": 96, "GPU": 8}
LAYOUTS = {
    "cpu": ([{"CPU": 2}], "cpu", {"CPU": 0.25}, "uni"),
    "h100-1": ([{"CPU": 16, "GPU": 1}], "cuda", {"GPU": 1, "CPU": 2}, "uni"),
    "h100-8": ([H100S], "cuda", {"GPU": 2, "CPU": 4}, "mp"),
    "h100-8-colocated": ([H100S], "cuda", {"GPU": 2, "CPU": 4}, "mp"),
    "h100-multinode": ([HEAD, *[H100S] * 4], "cuda", {"GPU": 4, "CPU": 6}, "mp"),
    "h100-235b": ([HEAD, *[H100S] * 20], "cuda", {"GPU": 8, "CPU": 10}, "mp"),
}


def launch(config, device, **switches):
    return Launch(config, "id", device, 1, False, **switches)


def test_every_shipped_config_is_tested():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == set(LAYOUTS)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_shipped_config_fits_its_cluster_and_keeps_the_promises(name):
    nodes, device, bundle, executor = LAYOUTS[name]
    config = ServiceConfig.load(CONFIGS / f"{name}.yaml")
    assert demand.resolve_device(config, nodes) == device
    assert demand.bundle(config, device, nodes) == bundle
    assert demand.shortfall(config, device, nodes, config.trainer_gpus) is None
    if device == "cuda":
        assert config.engines * config.nodes_per_engine * bundle["GPU"] + config.trainer_gpus == sum(
            n.get("GPU", 0) for n in nodes
        )

    args, env = vllm_args(launch(config, device)), engine_env(launch(config, device))
    assert args.items() >= config.engine_args.items()
    assert (args["async_scheduling"], args["logprobs_mode"]) == (True, "processed_logprobs")
    assert (args["tensor_parallel_size"], args["distributed_executor_backend"]) == (
        config.tensor_parallel,
        executor,
    )
    assert args["scheduler_cls"].endswith("RolloutAsyncScheduler")
    assert args["additional_config"] == {
        "rollout_flat_logprobs": True,
        "rollout_routing": True,
        "rollout_constraint_seconds_per_token": 0.1,
    }
    assert env["VLLM_NO_USAGE_STATS"] == "1"
    assert (env.get("TRITON_F32_DEFAULT") == "ieee") == (device == "cuda")
    assert (env["ROLLOUT_CPU_RUNNER"], "enforce_eager" in args) == (
        ("torch", True) if device == "cpu" else ("", False)
    )


def test_auto_looks_at_the_whole_cluster():
    config = ServiceConfig(model="m")
    assert [demand.resolve_device(config, nodes) for nodes in ([HEAD, H100S], [HEAD])] == ["cuda", "cpu"]
    assert vllm_args(launch(config, "cpu"))["dtype"] == "float32"
    assert staging_request(launch(config.replace(sync={"mode": "direct"}), "cuda")) == "none"


def test_a_small_cluster_is_explained_as_needed_against_available():
    config = ServiceConfig(model="m", engines=3, tensor_parallel=4)
    assert "14 GPUs needed" in demand.shortfall(config, "cuda", [H100S], 2)
    assert demand.shortfall(config, "cuda", [H100S], 2).endswith("8 available")
    split = [{"CPU": 8, "GPU": 6}] * 2
    assert "3 such places needed, 2 available" in demand.shortfall(config, "cuda", split, 0)
    spread = ServiceConfig(model="m", tensor_parallel=4, pipeline_parallel=2, nodes_per_engine=2)
    assert "on each of 2 nodes; 2 such places needed, 1" in demand.shortfall(spread, "cuda", [H100S], 0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"engnes": 2}, "unknown key 'engnes' (did you mean 'engines'?)"),
        ({"sync": {"clear_cach": True}}, "sync: unknown key 'clear_cach' (did you mean 'clear_cache'?)"),
        ({"engines": 0}, "engines: Input should be greater than or equal to 1, got 0"),
        ({"sync": {"mode": "direct", "rolling": True}}, "rolling"),
        ({"sync": {"timeout_s": float("nan")}}, "sync.timeout_s"),
        ({"speculative": {"method": "eagle"}}, "needs a draft `model`"),
        ({"engine_args": {"async_scheduling": False}}, "async_scheduling=False is refused"),
        ({"engine_args": {"--logprobs-mode": "raw_logprobs"}}, "logprobs_mode"),
        ({"engine_args": {"enforce_eager": "false"}}, "enforce_eager is the text 'false'"),
        ({"engine_args": {"scheduling_policy": "fcfs"}}, "scheduling_policy='fcfs' is refused"),
        ({"engine_args": {"max_logprobs": 5}}, "max_logprobs=5 is refused"),
        ({"engine_args": {"enable_batch_sharded_sampling": True}}, "all the logits on one rank"),
        ({"engine_args": {"scheduler_cls": "x"}}, "'scheduler_cls' is refused"),
        ({"engine_args": {"load_format": "dummy"}}, "version 0"),
        ({"engine_args": {"tensor_parallel_size": 2}}, "set 'tensor_parallel' at the top level"),
        ({"engine_args": {"pipeline_parallel_size": 2}}, "set 'pipeline_parallel' at the top level"),
        ({"engine_env": {"NCCL_DEBUG": True}}, "the value of NCCL_DEBUG was read as True: put it in quotes"),
        ({"engine_env": {"A=B": "1"}}, "'A=B' cannot be set"),
        ({"engine_env": {"CUDA_VISIBLE_DEVICES": 0}}, "the service chooses"),
        ({"engine_env": ["A=1"]}, "engine_env"),
        ({"tensor_parallel": 4, "nodes_per_engine": 3}, "cannot be spread evenly"),
        ({"engine_args": {"additional_config": {"rollout_drills": True}}}, "rollout*"),
    ],
)
def test_a_bad_config_gives_its_cause_in_one_line(settings, cause):
    with pytest.raises(ConfigError) as caught:
        ServiceConfig(model="m", **settings)
    assert cause in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected keys"),
        ("- a", "expected keys"),
        ("engines: 2", "model: Field required"),
        ("model: a\nengines: 1\nengines: 2", "line 3: not valid YAML: 'engines' is given twice"),
        ("model: a\n\tengines: 2", "line 2"),
    ],
)
def test_a_bad_file_names_itself(tmp_path, text, cause):
    (path := tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ConfigError, match=f"bad.yaml.*{cause}"):
        ServiceConfig.load(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_loads_as_editors_save_it(tmp_path, encoding):
    (path := tmp_path / "c.yaml").write_bytes(
        "model: modèle\r\n\r\nsync:\r\n#  mode: direct\r\n".encode(encoding)
    )
    assert ServiceConfig.load(path) == ServiceConfig(model="modèle")


@pytest.mark.parametrize(
    "settings",
    [{"n": 0}, {"top_p": 0}, {"temperature": 0.001}, {"stop": [""]}, {"regex": "a", "choice": ["a"]}],
)
def test_bad_sampling_is_refused(settings):
    with pytest.raises(ConfigError):
        Sampling(**settings)


def test_neighbouring_samples_get_unrelated_seeds():
    seeds = {
        sample_seed(seed, prompt, sample)
        for seed in range(12)
        for prompt in range(12)
        for sample in range(12)
    }
    assert len(seeds) == 12**3 and max(seeds) < 2**63


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        (
            "from rollout import RolloutService, Sampling; import rollout.cli; rollout.cli.build()",
            "torch vllm",
        ),
        ("import trainer_bridge, rollout.alignment", "vllm"),
    ],
)
def test_imports_stay_light(statement, absent):
    check = f"{statement}; import sys; print([m for m in {absent.split()} if m in sys.modules])"
    assert (
        subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


def test_scaling_leaves_the_trainers_gpus_free(monkeypatch):
    config = ServiceConfig.load(CONFIGS / "h100-8.yaml")
    fleet = SimpleNamespace(state=SimpleNamespace(target=config.engines), waits_for_wake=False)
    monkeypatch.setattr(cluster, "resources", lambda: [H100S])
    with pytest.raises(ServiceError, match=r"10 GPUs needed .* and 4 trainer GPU"):
        asyncio.run(
            Controller.scale(
                SimpleNamespace(_fleet=mock.AsyncMock(return_value=fleet), _launch=launch(config, "cuda")), 3
            )
        )


@pytest.mark.parametrize(
    ("given", "sequences", "tokens"),
    [
        ({}, 256, 2048),
        ({"max_num_batched_tokens": 128}, 128, 128),
        ({"max_num_seqs": 4096}, 4096, 4096),
        ({"max_num_active_seqs": 512}, 512, 2048),
        ({"max_num_seqs": None}, 256, 2048),
        ({"enable_chunked_prefill": False}, 256, None),
    ],
)
def test_the_cpu_defaults_yield_to_the_users_settings(given, sequences, tokens):
    args = vllm_args(launch(ServiceConfig(model="m", engine_args=given), "cpu"))
    assert (args["max_num_seqs"], args.get("max_num_batched_tokens")) == (sequences, tokens)


def test_engine_env_cannot_change_a_variable_of_the_services_own():
    config = ServiceConfig(model="m", engine_env={"TRITON_F32_DEFAULT": "tf32"})
    with pytest.raises(ConfigError, match=r"engine_env\.TRITON_F32_DEFAULT is refused.*'ieee'"):
        engine_env(Launch(config, "id", "cuda", 1, True))


def test_the_float32_head_joins_the_users_own_overrides():
    config = ServiceConfig(model="m", head_dtype="float32", engine_args={"hf_overrides": {"a": 1}})
    assert vllm_args(launch(config, "cuda"))["hf_overrides"] == {"a": 1, "head_dtype": "float32"}
    with pytest.raises(ConfigError, match="without that key"):
        config.replace(engine_args={"hf_overrides": {"head_dtype": "model"}})


@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_a_quantised_checkpoint_is_refused_by_its_config_alone(tmp_path, scheme, nested):
    values = {"quantization_config": {"quant_method": scheme}}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": values} if nested else values))
    with pytest.raises(ConfigError, match=rf"quantised \({scheme}\)"):
        support.check_config_file(checkpoint.read_config(ServiceConfig(model=tmp_path)))


def test_a_head_is_refused_in_a_pipeline():
    with pytest.raises(ConfigError, match="cannot be synced with pipeline_parallel"):
        ServiceConfig(model="m", pipeline_parallel=2, speculative={"method": "mtp"})


def test_suffix_needs_no_model_and_gets_only_its_own_keys():
    speculative = {"method": "suffix", "suffix_decoding_corpus_tokens": 0}
    config = ServiceConfig(model="m", pipeline_parallel=2, speculative=speculative)
    assert vllm_args(launch(config, "cuda"))["speculative_config"] == speculative | {
        "num_speculative_tokens": 3,
        "suffix_decoding_max_tree_depth": 24,
    }
    other = vllm_args(launch(config.replace(speculative={"method": "ngram"}), "cuda"))["speculative_config"]
    assert other.keys() == {"method", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "m"}, "takes no draft `model`"),
        ({"suffix_decoding_max_tree_depth": 1}, "suffix_decoding_max_tree_depth"),
        ({"suffix_decoding_corpus_tokens": 1 << 31}, "suffix_decoding_corpus_tokens"),
        ({"suffix_decoding_max_cached_requests": 0}, "unsupported: set suffix_decoding_corpus_tokens"),
        ({"suffix_decoding_min_token_prob": 0.1}, "unsupported: vLLM ignores it"),
    ],
)
def test_bad_suffix_settings_are_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        ServiceConfig(model="m", speculative={"method": "suffix"} | keys)


def test_draft_counts_may_be_unordered_and_have_gaps_as_in_vllm(tmp_path):
    key = "num_speculative_tokens_per_batch_size"
    (tmp_path / "c.yaml").write_text(
        f"model: m\nspeculative:\n  method: mtp\n  {key}: [[65, 99, 0], [1, 8, 3]]"
    )
    config = ServiceConfig.load(tmp_path / "c.yaml").replace(engines=2)
    assert vllm_args(launch(config, "cuda"))["speculative_config"][key] == [(1, 8, 3), (65, 99, 0)]


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([], "must start at a batch size of 1"),
        ([[0, 8, 3]], "must start at a batch size of 1"),
        ([[2, 8, 3]], "must start at a batch size of 1"),
        ([[1, 8, 3], [16, 9, 1]], "ends before it starts"),
        ([[1, 8, 3], [8, 16, 1]], "overlap"),
        ([[1, 8, -1]], "negative count"),
        ([[1, 8, 4]], "count of 4, above num_speculative_tokens=3"),
        ([[1, 8]], "required"),
        ([[1, 8, 1.5]], "valid integer"),
        ([1, 8, 3], "valid tuple"),
    ],
)
def test_bad_draft_counts_are_refused(ranges, message):
    with pytest.raises(ConfigError, match=f"num_speculative_tokens_per_batch_size.*{message}"):
        ServiceConfig(
            model="m", speculative={"method": "ngram", "num_speculative_tokens_per_batch_size": ranges}
        )
