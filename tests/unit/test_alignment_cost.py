"""The audit reads little twice and works in blocks, and finds the same for it."""

import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.alignment import audit, batching, encoder_cache, passes, scorer
from rollout.alignment.plan import plan
from rollout.sampling import Sampling
from rollout.types import NUMBER_FIELDS, Resume, Trajectory
from tests import hybrids, tiny, vlms
from tests.counting import counting
from tests.plant import corrupt
from tests.step_sampler import THINKING, drawn, teacher_forced
from tests.unit.test_alignment_support import found, generate, model, prompts
from tests.unit.test_images import codec_of, prepare
from tests.unit.test_routing import experts_given
from trainer_bridge import padded_batch, token_logprobs

SHAPED = {
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.02,
    "presence_penalty": 0.4,
    "logit_bias": {11: 2.0},
    "min_tokens": 9,
    "thinking_budget": 4,
}


def tokens(count, seed=0, among=range(10, 60)):
    return random.Random(seed).choices(among, k=count)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    chosen=st.sets(st.sampled_from([*SHAPED, "allowed_token_ids"]), min_size=1),
    parts=st.lists(
        st.lists(
            st.sampled_from([*THINKING, (5,), (7,), (7, 8), (11,), (12, 13, 12)]), min_size=1, max_size=9
        ),
        min_size=2,
        max_size=6,
    ),
    block=st.integers(1, 12),
)
def test_penalties_and_bans_hold_across_blocks_and_turns(chosen, parts, block):
    prompt, *runs = ([token for marker in part for token in marker] for part in parts)
    options = SHAPED | {"allowed_token_ids": range(3, 20)}
    sampling = Sampling(max_tokens=40, **{name: options[name] for name in chosen})
    sample = teacher_forced(model(0), prompt, [(run, [20, 5]) for run in runs], sampling)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorer, "LOGIT_ELEMENTS", block * tiny.VOCAB)
        report = audit([sample], {0: model(0)}, draws=False)
    assert report.ok and report.max_error < 1e-4, report.summary()
    assert report.checked_tokens == sum(map(len, runs))


def test_a_token_that_a_budget_or_min_tokens_bans_is_found():
    free = teacher_forced(model(0), [*THINKING[0]], [([*tokens(8), tiny.EOS], [])], Sampling(max_tokens=9))
    for setting, index in (({"thinking_budget": 5}, 5), ({"min_tokens": 9}, 8)):
        sample = replace(free, sampling=Sampling(max_tokens=9, **setting))
        errors = audit([sample], {0: model(0)}, draws=False).errors[0]
        assert np.isinf(errors).argmax() == index


def test_a_pass_is_not_cut_to_a_block_of_logits_and_no_token_waits_for_the_host(monkeypatch):
    monkeypatch.setattr(scorer, "LOGIT_ELEMENTS", 500 * tiny.VOCAB)
    sampling = Sampling(max_tokens=2000, top_logprobs=2, return_kept_ids=True, **SHAPED)
    sample = teacher_forced(model(0), [*THINKING[0]], [(tokens(2000), [])], sampling)
    with counting(model(0)) as counts:
        assert audit([sample], {0: model(0)}, draws=False).ok
    assert counts["passes"] == 2  # one of them has a single token, and readies the head
    assert counts["host_reads"] < 60


@pytest.mark.parametrize(("window", "is_whole"), [(None, True), (64, False)])
def test_a_long_sample_is_read_whole_if_that_needs_no_mask(monkeypatch, window, is_whole):
    monkeypatch.setattr(scorer, "STEP_TOKENS", 100)
    monkeypatch.setattr(passes, "_WHOLE_TOKENS", range(200, 1000))
    mistral = tiny.make_model(0, "mistral", sliding_window=window)
    sample = teacher_forced(mistral, tokens(5), [(tokens(400), [])], Sampling(max_tokens=400))
    with counting(mistral) as counts:
        assert audit([sample], {0: mistral}, draws=False).ok
    assert (counts["passes"] == 2) == is_whole


@pytest.mark.parametrize(("kind", "scaling"), [("granite", {"logits_scaling": 3.0}), ("cohere", {})])
def test_what_a_model_does_to_its_logits_is_done_to_each_block(monkeypatch, kind, scaling):
    monkeypatch.setattr(scorer, "LOGIT_ELEMENTS", 3 * tiny.VOCAB)
    models = {0: tiny.make_model(0, kind, **scaling)}
    assert audit(generate(models, [0] * 8, prompts(2)), models).ok


@pytest.mark.parametrize("cut", [{"top_p": 0.9}, {"top_p": 0.999}, {"top_p": 0.9, "min_p": 0.002}])
def test_a_cut_far_down_a_large_vocabulary(cut):
    wide = tiny.make_model(0, vocab_size=9000)
    sampling = Sampling(max_tokens=12, ignore_eos=True, return_kept_ids=True, **cut)
    samples = drawn(wide, prompts(2), sampling)
    assert len(samples[0].kept_ids[0]) > 512
    report = audit([samples[0], corrupt(samples[1], "shifted_logprob", 7, shift=0.01)], {0: wide})
    assert found(report) == [(1, 7, "diverged")]


def test_the_first_wrong_detail_is_found_in_any_block(monkeypatch):
    monkeypatch.setattr(scorer, "LOGIT_ELEMENTS", 5 * tiny.VOCAB)
    sampling = Sampling(max_tokens=16, ignore_eos=True, top_p=0.8, top_logprobs=3, return_kept_ids=True)
    (sample,) = drawn(model(0), prompts(1), sampling)
    assert audit([sample], {0: model(0)}).ok
    best, second, third = sample.top_logprobs[7].items()
    for name, value in [
        ("untruncated_logprobs", sample.untruncated_logprobs[7] - 0.01),
        ("kept_ids", sample.kept_ids[3]),
        ("top_logprobs", dict([best, third])),
        ("top_logprobs", dict([best, (second[0], second[1] - 0.01)])),
        ("top_logprobs", {tiny.VOCAB: -1.0}),
    ]:
        column = list(getattr(sample, name))
        column[7] = column[9] = column[13] = value
        assert found(audit([replace(sample, **{name: column})], {0: model(0)})) == [(0, 7, "bad_logprob")]
    fewer = [
        dict([best]) if at == 7 else {} if at == 8 else top for at, top in enumerate(sample.top_logprobs)
    ]
    assert audit([replace(sample, top_logprobs=fewer)], {0: model(0)}).ok


@pytest.mark.parametrize(
    "make",
    [tiny.make_model, lambda: tiny.make_model(0, "mistral", sliding_window=8), hybrids.make_hybrid],
    ids=["llama", "window", "hybrid"],
)
def test_a_groups_prompt_is_read_once(make):
    models, (one, other) = {0: make()}, prompts(2, 300)
    samples = generate(models, [0] * 8, [one, other] * 4)
    with counting(models[0]) as counts:
        report = audit(samples, models)
    assert report.ok and report.max_error < 1e-4
    assert counts["tokens"] < 2 * 299 + 8 * 8 + 20  # the rest try the model out
    samples[2] = corrupt(samples[2], "doubled", 3)
    samples[5] = replace(samples[5], prompt_ids=[*other[:-3], 4, *other[-2:]])
    assert found(audit(samples, models)) == [(2, 3, "doubled"), (5, 0, "diverged")]


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("mamba", {}),
        (
            "jamba",
            {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
        ),
        (
            "bamba",
            {"mamba_n_heads": 4, "mamba_d_state": 16, "attn_layer_indices": [1], "mamba_chunk_size": 32},
        ),
    ],
)
def test_a_model_that_cannot_go_on_from_its_cache_reads_each_sample_whole(monkeypatch, kind, layers):
    monkeypatch.setattr(scorer, "STEP_TOKENS", 64)
    recurrent, samples = tiny.make_model(0, kind, **layers), []
    if kind == "mamba":
        del recurrent.config.num_attention_heads  # a published one has none
    for seed in range(3):
        ids = torch.tensor([*tokens(260), *tokens(6, seed)])
        with torch.no_grad():
            scores = recurrent(ids[None], use_cache=False).logits[0, 259:-1].log_softmax(-1)
        samples.append(
            Trajectory(tokens(260), tokens(6, seed), scores[range(6), ids[260:]].tolist(), [0] * 6)
        )
    assert audit(samples, {0: recurrent}).ok


def test_a_shared_prompt_keeps_each_samples_own_routing():
    moe = tiny.make_model(0, "qwen3_moe", num_experts=8, norm_topk_prob=True)
    samples = generate({0: moe}, [0] * 6, prompts(1, 300) * 4)
    for sample in samples:
        ids = torch.tensor([[*sample.prompt_ids, *sample.token_ids[:-1]]])
        sample.routed_experts = experts_given(moe, ids)[1].sort().values.numpy().astype(np.uint8)
    with counting(moe) as counts:
        assert audit(samples, {0: moe}).ok
    assert counts["tokens"] < 400
    samples[1].routed_experts[290:299] = (samples[1].routed_experts[290:299] + 1) % 8
    assert audit(samples, {0: moe}).failed() == {1}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=12), st.integers(0, 900))
def test_rows_share_only_positions_that_are_equal_and_unscored(paths, most):
    def row(path):
        prompt = [*(token for part in path for token in tokens(150, part)), 4]
        (chain,) = plan(Trajectory(prompt, [5], [0.0], [0]), 1)
        return batching.BatchRow([(chain, chain.legs[0])])

    rows = [row(path) for path in paths]
    groups = list(batching.by_prefix(rows, most, lambda _: False))
    assert sorted(id(each) for _, group in groups for each in group) == sorted(map(id, rows))
    for shared, group in groups:
        assert len({tuple(each.sample.prompt_ids[:shared]) for each in group}) <= 1
        assert all(shared <= min(each.context, most) for each in group)


def test_an_agent_that_kept_its_kv_is_not_read_again_for_each_turn():
    turns = [(tokens(6, seed), tokens(4, seed + 50)) for seed in range(30)]
    agent = teacher_forced(model(0), tokens(20), turns, Sampling(max_tokens=6))
    agent = replace(agent, stale_kv=True, resumes=[Resume(0, "pause", False)])
    with counting(model(0)) as counts:
        report = audit([agent], {0: model(0)}, draws=False)
    assert (report.ok, report.checked_tokens) == (True, 180)
    assert counts["tokens"] < 20 + 300 + 20
    assert audit([corrupt(agent, "swapped", 202)], {0: model(0)}, draws=False).findings[0].index == 202


def test_trajectories_stay_as_arrays():
    models = {0: model(0), 1: model(1)}
    samples = generate(models, [0] * 6 + [1] * 6, prompts(3))
    samples[1] = corrupt(samples[1], "dropped", 3)
    samples = pickle.loads(pickle.dumps(samples))
    report = audit(samples, models, control=samples)
    assert found(report) == [(1, 3, "lost")] and report.trajectories[0] is samples[0]
    assert not any(vars(sample).get(name) for sample in samples for name in NUMBER_FIELDS)


@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_an_image_is_encoded_once_for_each_version(tmp_path, monkeypatch, kind):
    codec, vlm = codec_of(vlms.save_vlm(tmp_path, 0, kind)), vlms.make_vlm(0, kind)
    a, b, c = map(vlms.picture, range(3))
    question = "A question of some length. " * 12
    chats = [(a, question)] * 4 + [(b, question), ("First ", a, b), (c, a, question), ("Then ", c)]
    samples = []
    for number, parts in enumerate(chats):
        request = prepare(codec, vlms.chat(*parts))
        sample = Trajectory(
            request.prompt_ids, tokens(4, number), [0.0] * 4, [0] * 4, images=list(request.images)
        )
        with torch.no_grad():
            scores = token_logprobs(vlm, batch := padded_batch([sample]))
        samples.append(replace(sample, logprobs=scores[batch.loss_mask.bool()].tolist()))
    encoded = []
    tower = vlm.model.vision_model if kind == "idefics3" else vlm.model.visual
    tower.register_forward_hook(lambda *_: encoded.append(1))
    report = audit(samples, {0: vlm})
    assert report.ok and report.max_error < 1e-4, report.summary()
    assert len(encoded) == 3
    assert audit([*samples[:3], replace(samples[3], images=samples[4].images)], {0: vlm}).failed() == {3}
    monkeypatch.setattr(encoder_cache, "CACHE_BYTES", 0)
    encoded.clear()
    assert audit(samples, {0: vlm}).ok and len(encoded) > 3
