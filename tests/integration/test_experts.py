"""A mixture of experts through the service: its routing on trajectories, in files, in batches and in the audit."""

import dataclasses
import os
import signal

import numpy as np
import pytest
import torch

from rollout import Sampling, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.client.sample import Sample
from rollout.protocol.expert_log import apply
from scheduler_ext import core_calls
from tests import tiny
from tests.rig import Rig, fresh_model, prompts
from trainer_bridge import check_batch, packed_batch, padded_batch, replay_routing, tree_batch

# The first layer is dense, as in DeepSeek and GLM.
SHAPE = dict(num_experts=8, num_hidden_layers=3, mlp_only_layers=[0], norm_topk_prob=True)
SAMPLING = Sampling(n=2, max_tokens=48, ignore_eos=True, seed=3)


def experts_rig(folder, **settings):
    rig = Rig(tiny.save_model(folder, 0, "qwen3_moe", **SHAPE), name=folder.name[-40:], **settings)
    rig.weights[0] = tiny.make_model(0, "qwen3_moe", **SHAPE)
    return rig


@pytest.fixture(scope="module")
def shared(ray_cluster, tmp_path_factory):
    with experts_rig(tmp_path_factory.mktemp("experts")) as rig:
        yield rig


@pytest.fixture
def moe(shared):
    yield from shared.for_one_test()


def new_weights():
    return fresh_model("qwen3_moe", **SHAPE)


def picks(model, ids):
    with torch.no_grad():
        logits = model(torch.tensor([ids]), output_router_logits=True).router_logits
    return torch.stack([layer.topk(2).indices.sort().values for layer in logits], 1).numpy()


def assert_true_routing(rig, samples):
    """Each sampled token saw, at every position, what its version's routers pick in transformers."""
    for sample in samples:
        ids, start = sample.prompt_ids + sample.token_ids, len(sample.prompt_ids)
        right = {version: picks(rig.weights[version], ids) for version in set(sample.versions) - {-1}}
        sampled = np.flatnonzero(sample.loss_mask)
        assert sample.routed_experts.shape == (start + sampled[-1], 2, 2)
        for index in sampled:
            seen = apply(sample.routed_experts, [c for c in sample.rerouted if c.index <= index])
            own = right[sample.versions[index]][: start + index]
            assert (seen[: start + index] == own).all()
            assert (sample.routed_experts[start + index - 1] == own[-1]).all()
    assert rig.assert_sound(samples).max_error < 1e-4


def across_a_sync(rig, batch, sampling=SAMPLING, **options):
    job = rig.hold(batch, sampling)
    rig.sync(new_weights(), **options)
    rig.client.resume()
    return job.result()


def test_routing_is_that_of_each_tokens_own_pass_across_a_sync_and_is_stored(moe, tmp_path):
    samples = across_a_sync(moe, prompts(3, 70))
    assert all([c.index for c in t.rerouted] == [t.versions.index(t.versions[-1])] for t in samples)
    save_trajectories(tmp_path / "run.parquet", samples)
    assert_true_routing(moe, load_trajectories(tmp_path / "run.parquet"))


def test_a_cached_prefix_has_the_routing_of_the_request_that_computed_it(moe):
    (prompt,), short = prompts(1, 150), Sampling(max_tokens=3, ignore_eos=True)
    moe.client.generate([prompt], short)
    computed = moe.total("prefill_tokens")
    assert_true_routing(moe, moe.client.generate([[*prompt[:140], 9, 8, 7]], short))
    assert moe.total("prefill_tokens") - computed < 32


def test_kept_kv_keeps_its_routing_and_preemption_changes_none(moe):
    samples = across_a_sync(moe, prompts(2, 40), clear_cache=False)
    for sample in samples:
        assert sample.stale_kv and not sample.rerouted
        assert (sample.routed_experts[:40] == picks(moe.weights[sample.versions[0]], sample.prompt_ids)).all()
    assert moe.assert_sound(samples).max_error < 1e-4
    job = moe.hold(prompts(2), SAMPLING)
    moe.drill(core_calls.rollout_preempt, 2)
    moe.client.resume()
    assert all(t.resumes and not t.rerouted for t in job.result())
    assert_true_routing(moe, job.result())


def test_a_stop_string_cuts_the_routing_with_the_tokens(moe):
    samples = moe.client.generate(prompts(8), Sampling(max_tokens=200, stop=list("aeiou"), seed=1))
    assert any(sample.stop_string for sample in samples)
    assert_true_routing(moe, samples)


def test_an_engine_sends_a_turn_only_the_rows_that_its_client_lacks(moe, monkeypatch):
    take, sent = Sample._take_routing, []

    def counting(sample, note, count):
        sent[-1] += sum(map(len, note["routed"][1:])) // 4
        take(sample, note, count)

    monkeypatch.setattr(Sample, "_take_routing", counting)
    block = moe.client._loop.service.model.block_size
    episode, turns = moe.client.episode(prompts(3, 150)[2]), []
    for number in range(8):
        sent.append(0)
        turns.append(episode.generate(Sampling(max_tokens=20, stop=list("aeiou"), min_tokens=8)))
        episode.observe([20 + number] * 20)
        if number == 3:
            moe.sync(new_weights())
    assert sent[4] > 250 and max(sent[1:4] + sent[5:]) <= 41 + block
    assert_true_routing(moe, [episode.trajectory()])
    assert_true_routing(moe, turns)


def test_rows_that_another_request_has_computed_anew_are_sent_again(moe):
    prompt, turn = prompts(5, 300)[4], Sampling(max_tokens=4, ignore_eos=True)
    (episode := moe.client.episode(prompt)).generate(turn)
    episode.observe([20] * 9)
    moe.sync(new_weights())
    moe.client.generate([prompt], turn)
    episode.generate(turn)
    assert episode.trajectory().rerouted[0].start < 8
    assert_true_routing(moe, [episode.trajectory()])


def test_an_episode_has_each_turns_routing(moe):
    episode, turn = moe.client.episode(prompts(1, 40)[0]), Sampling(max_tokens=12, ignore_eos=True)
    for number in range(4):
        episode.generate(turn)
        episode.observe([20 + number] * 9)
        if number == 1:
            moe.sync(new_weights())
    whole = episode.trajectory()
    assert [change.index for change in whole.rerouted] == [whole.turns[2].start]
    assert_true_routing(moe, [whole])


@pytest.mark.parametrize("make", [padded_batch, packed_batch, tree_batch])
def test_a_batch_replays_its_routing(moe, make):
    samples = moe.client.generate([*prompts(2, 5), *prompts(1, 20), []], SAMPLING)
    model, version, batch = moe.weights[moe.client.version], moe.client.version, make(samples)
    with replay_routing(model, batch):
        assert check_batch(model, batch, version).max_abs_error < 1e-4
    others = dataclasses.replace(batch, routed_experts=(batch.routed_experts + 1) % 8)
    with replay_routing(model, others):
        assert check_batch(model, others, version).mean_abs_error > 0.05


def test_routing_survives_a_failover_to_newer_weights(moe):
    job = moe.hold(prompts(2, 40), SAMPLING)
    moe.sync(new_weights())
    os.kill(moe.client.status().engines[0].pid, signal.SIGKILL)
    moe.client.resume()
    assert all(t.rerouted and "failover" in [r.cause for r in t.resumes] for t in job.result())
    assert_true_routing(moe, job.result())


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"tensor_parallel": 2, "expert_parallel": True},
        {"speculative": {"method": "ngram", "prompt_lookup_min": 1}, "engine_args": {"max_num_seqs": 4}},
        {"engine_args": {"enable_prefix_caching": False, "max_num_batched_tokens": 32}},
    ],
    ids=["expert-parallel", "speculation", "small-chunks"],
)
def test_other_layouts_sync_fail_over_and_route_alike(ray_cluster, tmp_path, settings):
    patient = {"sync": {"timeout_s": 120}, "recovery": {"stall_timeout_s": 180, "client_timeout_s": 60}}
    repetitive = Sampling(max_tokens=32, ignore_eos=True, temperature=0, logit_bias={40: 30, 41: 30, 42: 30})
    with experts_rig(tmp_path, **patient | settings) as rig:
        assert_true_routing(rig, across_a_sync(rig, prompts(2, 70), repetitive))
        if "speculative" in settings:
            assert 0 < rig.total("drafts_accepted") < rig.total("drafts_proposed")
        job = rig.hold(prompts(2, 70), repetitive)
        os.kill(rig.client.status().engines[0].core_pid, signal.SIGKILL)
        rig.client.resume()
        assert_true_routing(rig, job.result())


@pytest.mark.slow
def test_in_bfloat16_replay_gives_a_dense_models_tolerance(ray_cluster, tmp_path):
    with experts_rig(tmp_path, dtype="bfloat16") as rig:
        samples = across_a_sync(rig, prompts(16, 40), SAMPLING.model_copy(update={"max_tokens": 128}))
    replayed = rig.assert_sound(samples)
    free = rig.assert_sound([dataclasses.replace(t, routed_experts=None) for t in samples])
    print(f"largest error: {replayed.max_error:.2f} with replay, {free.max_error:.2f} without")
    assert replayed.max_error < 0.5 < free.max_error

    off = dataclasses.replace(samples[0], logprobs=list(samples[0].logprobs), untruncated_logprobs=[])
    off.logprobs[60] -= 2
    assert [finding.index for finding in audit([off, *samples[1:]], rig.weights).findings] == [60]
