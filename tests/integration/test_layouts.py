"""Services of other shapes. Each starts its own engine, so each test asks a good deal of it."""

import os
import signal

import psutil
import pytest
import ray
from safetensors.torch import load_file

from rollout import ConfigError, RolloutService, Sampling, ServiceConfig, ServiceError, SyncError
from rollout.cluster import family, is_running
from tests import tiny, trainers
from tests.rig import LONG, Rig, fresh_model, prompts
from tests.tiny_drafts import save_draft_model, save_eagle_head
from tests.trainer_process import damage, midway
from tests.trainers import KINDS
from tests.waiting import until
from trainer_bridge import TrainerBridge

pytestmark = pytest.mark.usefixtures("ray_cluster")


def push_each(rig, kinds):
    for seed, kind in enumerate(kinds, 1):
        trainer = KINDS[kind](seed=seed)
        rig.assert_serves(
            rig.sync(trainer.model, trainer.reference, mode=("direct", "staged")[seed % 2]).version
        )


def break_a_direct_push(rig, model):
    with TrainerBridge(rig.client, model) as bridge, pytest.raises(SyncError, match="checksum"):
        midway(bridge, damage)
        bridge.sync(mode="direct")


def test_tensor_parallel_bf16_engines_take_fp32_masters(tmp_path):
    # The save below replaces these shards, and leaves their index behind.
    tiny.make_model(9, **trainers.UNTIED).save_pretrained(tmp_path, max_shard_size="150KB")
    with Rig(
        tiny.save_model(tmp_path, **trainers.UNTIED), name="tp", tensor_parallel=2, dtype="bfloat16"
    ) as rig:
        for seed, mode in enumerate(["direct", "staged"], 1):
            trainer = trainers.plain(seed, dtype="bfloat16", **trainers.UNTIED)
            job = rig.hold(prompts(3), Sampling(max_tokens=32, ignore_eos=True))
            report = rig.sync(trainer.model, trainer.reference, mode=mode)
            assert report.nbytes == sum(2 * p.numel() for p in trainer.model.parameters())
            rig.client.resume()
            assert all(set(t.versions) == {seed - 1, seed} for t in job.result())
            rig.assert_sound(job.result())
        break_a_direct_push(rig, fresh_model(**trainers.UNTIED))
        rig.assert_serves(2)
        push_each(rig, ["lora_embeddings"])
        faint = trainers.with_lora(fresh_model(**trainers.UNTIED).bfloat16(), 1, lora_alpha=1e-3)
        assert report.merge_loss is None and 0.9 < rig.sync(faint).merge_loss <= 1
        processes = family(psutil.Process(rig.client.status().engines[0].pid))
        assert len(processes) >= 4  # the actor, its core and two workers
        rig.client.pause()
        unfinished = rig.client.submit(prompts(1))
    assert not any(map(is_running, processes))
    assert "was stopped" in unfinished.result()[0].error
    with pytest.raises(ServiceError, match="stopped"):
        rig.client.status()


@pytest.mark.slow
def test_engines_load_what_transformers_loads_from_a_folder_that_was_saved_into_twice(tmp_path):
    tiny.make_model(9).save_pretrained(tmp_path, max_shard_size="150KB")
    folder = tiny.save_model(tmp_path)
    with Rig(folder, name="twice") as rig:
        rig.assert_serves(0)
        break_a_direct_push(rig, fresh_model())
        rig.assert_serves(0)  # read from the folder again


@pytest.mark.slow
def test_a_lone_moe_engine_is_healed_and_replaced_until_the_cap(tmp_path):
    with Rig(tiny.save_model(tmp_path, kind="qwen3_moe"), name="moe", recovery={"max_restarts": 1}) as rig:
        break_a_direct_push(rig, fresh_model("qwen3_moe"))
        rig.assert_serves(0)  # whole again, from the checkpoint
        push_each(rig, ["moe", "moe_per_expert", "lora_moe"])

        expected = rig.client.generate(prompts(3), LONG)
        job = rig.hold(prompts(3))
        os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
        rig.client.resume()
        rig.assert_same_draws(job.result(), expected)  # no trainer helped
        rig.assert_sound(job.result())

        job = rig.hold(prompts(3))
        os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
        for sample in job.result():
            assert "cap of 1 restarts" in sample.error and len(sample.token_ids) >= 3


def test_without_a_kept_copy_requests_wait_for_the_next_push_up_to_a_deadline(tmp_path):
    sync = {"keep": False, "hold_timeout_s": 6, "staging": "none"}
    with Rig(tiny.save_model(tmp_path, kind="gpt2"), name="gpt2", sync=sync) as rig:
        for seed, kind in enumerate(["gpt2", "lora_gpt2"], 1):
            trainer = KINDS[kind](seed=seed)
            assert rig.sync(trainer.model, trainer.reference).mode == "direct"
            rig.assert_serves(seed)
        with pytest.raises(ConfigError, match="needs staging space"):
            rig.sync(fresh_model("gpt2"), mode="staged")

        job = rig.hold(prompts(3))
        held = job.num_tokens
        break_a_direct_push(rig, fresh_model("gpt2"))
        rig.client.resume()
        assert (rig.client.status().engines[0].state, job.num_tokens) == ("restoring", held)
        rig.sync(fresh_model("gpt2"))
        assert all(set(t.versions) == {2, 3} for t in job.result())
        rig.assert_sound(job.result())

        job = rig.hold(prompts(3))
        held = job.num_tokens
        break_a_direct_push(rig, fresh_model("gpt2"))
        rig.client.resume()
        assert all("no sync came" in t.error for t in job.result()) and job.num_tokens == held
        rig.assert_serves(rig.sync(fresh_model("gpt2")).version)


@pytest.mark.parametrize("method", ["draft_model", pytest.param("eagle", marks=pytest.mark.slow)])
def test_a_draft_model_is_left_intact_or_updated(tmp_path, tiny_folder, method):
    save = save_draft_model if method == "draft_model" else save_eagle_head
    speculative = {"method": method, "model": save(tmp_path / "0"), "num_speculative_tokens": 2}
    settings = {"max_model_len": 64, "engine_args": {"max_num_seqs": 4}, "sync": {"timeout_s": 60}}
    with Rig(
        tiny_folder, name="spec", speculative=speculative, recovery={"stall_timeout_s": 90}, **settings
    ) as rig:

        def accepted():
            before = rig.total("drafts_accepted")
            samples = rig.client.generate(prompts(2), Sampling(max_tokens=8, temperature=0))
            rig.assert_sound(samples)
            return rig.total("drafts_accepted") - before

        at_first = accepted()
        job = rig.hold(prompts(2), Sampling(max_tokens=16, temperature=0.8, regex="[ -~]{40}"), tokens=1)
        rig.sync(tiny.make_model(1), mode="direct")
        rig.client.resume()
        assert all(set(t.versions) == {0, 1} for t in job.result())
        rig.assert_sound(job.result())
        mismatched = accepted()
        draft = load_file(f"{save(tmp_path / '1', seed=1)}/model.safetensors")
        rig.sync(tiny.make_model(1), draft=draft)
        assert accepted() > mismatched
        rig.sync(tiny.make_model(0), draft=tmp_path / "0")
        rig.sync(tiny.make_model(0))
        assert accepted() == at_first > mismatched


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": "/no/such/folder"}, "'/no/such/folder' not found"),
        ({"device": "cuda", "engines": 999}, r"999 GPUs needed .* \d+ available"),
        ({"name": "shared"}, "already running"),
        ({"engine_args": {"max_num_seq": 4}}, "did you mean 'max_num_seqs'"),
    ],
)
def test_a_service_that_cannot_start_says_why_and_leaves_nothing(rig, tiny_folder, settings, cause):
    def held():
        groups = ray.util.placement_group_table().values()
        return len(ray.util.list_named_actors(all_namespaces=True)), sum(
            g["state"] != "REMOVED" for g in groups
        )

    before = held()
    with pytest.raises(ServiceError, match=cause) as caught:
        RolloutService.start(ServiceConfig(**{"model": tiny_folder, "name": "doomed"} | settings))
    assert "\n" not in str(caught.value)
    until(lambda: held() == before)
