"""Sound trajectories pass, every planted fault is found at its index, and a weak check says so."""

import copy
import functools
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.alignment import audit, diagnose, scorer
from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.types import Resume, Trajectory, Turn
from tests import tiny
from tests.plant import corrupt, plant
from tests.unit.test_alignment_support import found, generate, model, nudged, prompts

MODELS = {version: model(version) for version in range(3)}
STAMPS = [0] * 5 + [1] * 5 + [2] * 5
SETTINGS = [
    {},
    {"temperature": 0, "top_k": 3, "top_p": 0.5},
    {"temperature": 0.01},
    {"temperature": 1.7, "top_k": 5},
    {"temperature": 0.7, "top_p": 0.8},
    {"top_k": 20, "top_p": 0.9},
]


@functools.cache
def sound():
    return [
        sample
        for i, settings in enumerate(SETTINGS)
        for sample in generate(MODELS, STAMPS, prompts(20, 1 + 2 * i, seed=i), **settings)
    ]


@functools.cache
def kept():
    return generate(MODELS, STAMPS, prompts(2), keep_kv=True)


def test_sound_samples_pass_under_every_sampling():
    report = audit(sound(), MODELS)
    assert report.ok, report.summary()
    assert report.checked_tokens == len(sound()) * len(STAMPS)
    assert 0 < report.max_error < 1e-3
    assert report.unchecked == {}


def test_every_planted_fault_is_found_at_its_index():
    damaged, planted = plant(sound(), 72, vocab=tiny.VOCAB, seed=1)
    report = audit(damaged, MODELS)
    assert [(f.trajectory, f.index) for f in report.findings] == [(p.trajectory, p.index) for p in planted]
    kinds = {"dropped": "lost", "doubled": "doubled", "wrong_stamp": "wrong_version"}
    for finding, fault in zip(report.findings, planted, strict=True):
        certain = damaged[fault.trajectory].sampling.temperature == 0.01  # logprobs of 0 are little evidence
        if fault.index < len(STAMPS) - 3 and not certain:
            assert finding.kind == kinds.get(fault.fault, "diverged"), (fault, finding)


def test_a_token_lost_at_a_pause_is_named():
    sample = sound()[0]
    (finding,) = audit([corrupt(sample, "dropped", 5)], MODELS).findings
    assert (finding.index, finding.kind, finding.level, finding.resume_distance) == (5, "lost", "rescore", 0)
    assert f"id {sample.token_ids[5]} put back" in finding.detail


def test_a_doubled_frame_of_several_tokens():
    sample = sound()[0]
    columns = ("token_ids", "logprobs", "versions", "loss_mask")
    doubled = replace(sample, **{c: getattr(sample, c)[:9] + getattr(sample, c)[6:12] for c in columns})
    assert found(audit([doubled], MODELS)) == [(0, 9, "doubled")]


def test_a_sync_that_did_nothing():
    samples = generate({0: model(0), 1: model(0)}, STAMPS[:10], prompts(1))
    assert found(audit(samples, MODELS)) == [(0, 5, "wrong_version")]


def test_greedy_tokens_must_be_the_argmax():
    sample = sound()[0]  # its logprobs are those that greedy decoding reports
    report = audit([replace(sample, sampling=Sampling(temperature=0, ignore_eos=True))], MODELS)
    assert report.findings[0].index == 0
    assert "could not have sampled" in report.findings[0].detail
    assert json.loads(report.to_json())["max_error"] is None


def test_a_first_error_just_inside_the_tolerance_still_sets_the_index():
    sample = corrupt(corrupt(sound()[0], "shifted_logprob", 7, shift=5e-4), "shifted_logprob", 8)
    assert found(audit([sample, *sound()[1:5]], MODELS)) == [(0, 7, "diverged")]


def test_findings_beyond_the_diagnosis_budget_keep_their_index(monkeypatch):
    monkeypatch.setattr(diagnose, "_CPU_BUDGET", 0)
    report = audit([corrupt(sample, "shifted_logprob", 3) for sample in sound()[:10]], MODELS)
    assert [finding.index for finding in report.findings] == [3] * 10
    assert sum("not diagnosed" in finding.detail for finding in report.findings) == 2


def test_ledger_and_rescoring_give_separate_verdicts():
    failed = {"finish_reason": "error", "error": "ledger failed", "ledger_index": 5}
    samples = [
        replace(corrupt(sound()[0], "dropped", 5), **failed),
        replace(sound()[1], **failed),
        replace(sound()[2], finish_reason="aborted"),
        Trajectory([], [], [], [], finish_reason="error", error="the prompt is empty"),
    ]
    report = audit(samples, MODELS)
    assert (report.failed("ledger"), report.failed("rescore")) == ({0, 1}, {0})
    assert found(report)[:2] == [(0, 5, "lost")] * 2
    assert report.checked_tokens == 14 + 15 + 15


def edit(name, index, value):
    def apply(sample):
        column = list(getattr(sample, name))
        column[index] = value
        return replace(sample, **{name: column})

    return apply


def shorten(sample, **changes):
    columns = ("token_ids", "logprobs", "versions", "loss_mask")
    return replace(sample, **{name: getattr(sample, name)[:-1] for name in columns}, **changes)


@pytest.mark.parametrize(
    ("damage", "index", "kind"),
    [
        (edit("logprobs", 3, math.nan), 3, "bad_logprob"),
        (edit("logprobs", 3, None), 3, "bad_logprob"),
        (edit("token_ids", 7, tiny.VOCAB), 7, "bad_token"),
        (edit("token_ids", 0, -1), 0, "bad_token"),
        (edit("prompt_ids", 0, 10**6), 0, "bad_token"),
        (edit("versions", 2, None), 2, "bad_version"),
        (lambda s: replace(s, prompt_ids=[]), 0, "bad_token"),
        (lambda s: replace(s, logprobs=s.logprobs[:-2]), 13, "length_mismatch"),
        (lambda s: replace(s, turns=[Turn(0, 9, s.sampling)]), 9, "bad_turns"),
        (lambda s: replace(s, sampling=Sampling(max_tokens=12, ignore_eos=True)), 12, "overrun"),
        (lambda s: replace(s, sampling=Sampling(stop_token_ids=s.token_ids[0])), 1, "overrun"),
        (shorten, 14, "lost"),
        (lambda s: shorten(s, finish_reason="stop"), 14, "lost"),
        (lambda s: generate(MODELS, [1, 1, 0], prompts(1))[0], 2, "falling_version"),
    ],
)
def test_structural_faults_fail_alone(damage, index, kind):
    assert found(audit([sound()[0], damage(sound()[1])], MODELS)) == [(1, index, kind)]


def test_a_short_length_is_fine_when_the_context_cut_it():
    cut = shorten(sound()[0])
    assert audit([cut], MODELS).ok
    assert audit([cut], MODELS, max_model_len=15).ok
    assert found(audit([cut], MODELS, max_model_len=16)) == [(0, 14, "lost")]


def test_an_episode_has_a_sampling_for_each_turn():
    (first,) = generate(MODELS, [0] * 4, prompts(1), temperature=0.5)
    context = [*first.prompt_ids, *first.token_ids, 7, 8, 9]
    (second,) = generate(MODELS, [1] * 3 + [2] * 3, [context], top_k=4)
    episode = Trajectory(
        first.prompt_ids,
        [*first.token_ids, 7, 8, 9, *second.token_ids],
        [*first.logprobs, 0.0, 0.0, 0.0, *second.logprobs],
        [*first.versions, -1, -1, -1, *second.versions],
        turns=[Turn(0, 4, first.sampling), Turn(7, 13, second.sampling)],
    )
    report = audit([episode], MODELS)
    assert (report.ok, report.checked_tokens, report.unchecked) == (True, 10, {})
    assert np.isnan(report.errors[0][4:7]).all()
    assert audit([edit("token_ids", 5, 99)(episode)], MODELS).findings[0].index == 7


class TestStaleKV:
    def test_older_kv_is_replayed_exactly(self):
        preempted = generate(MODELS, STAMPS, prompts(1), keep_kv=True, rebuild_at=(7,))
        report = audit(kept() + preempted, MODELS)
        assert (report.ok, report.checked_tokens) == (True, 45)
        assert report.max_error < 1e-4

    def test_faults_under_older_kv_are_found(self):
        damaged = [corrupt(kept()[0], "dropped", 6), corrupt(kept()[1], "wrong_stamp", 4, version=1)]
        assert found(audit(damaged, MODELS)) == [(0, 6, "lost"), (1, 4, "wrong_version")]

    def test_kept_kv_must_be_declared(self):
        assert found(audit([replace(kept()[0], stale_kv=False)], MODELS)) == [(0, 5, "stale_kv")]

    def test_a_new_request_must_not_reuse_older_prefix_blocks(self):
        (prompt,) = prompts(1, 19)
        with torch.no_grad():
            cache = model(0)(torch.tensor([prompt[:16]]), use_cache=True).cache
            logits = model(1)(torch.tensor([[*prompt[16:], 5, 6]]), cache=cache).logits[0, 2:]
        logprobs = logits.log_softmax(-1)[[0, 1, 2], [5, 6, 7]].tolist()
        assert found(audit([Trajectory(prompt, [5, 6, 7], logprobs, [1] * 3)], MODELS)) == [
            (0, 0, "stale_kv")
        ]

    def test_an_unrecorded_history_is_unchecked_and_no_alarm(self):
        (preempted,) = generate(MODELS, STAMPS[:10], prompts(1), keep_kv=True, rebuild_at=(7,))
        mid_prefill = replace(kept()[0], resumes=[Resume(5, "pause", True), Resume(10, "pause", False)])
        for sample, unchecked in [
            (replace(preempted, resumes=[]), 3),
            (replace(preempted, resumes=preempted.resumes[:1]), 3),
            (mid_prefill, 10),
        ]:
            report = audit([sample, sound()[0]], MODELS)
            assert (report.ok, sum(report.unchecked.values())) == (True, unchecked)

    def test_it_needs_the_older_weights(self):
        report = audit([kept()[0], sound()[0]], {1: model(1), 2: model(2)}, partial=True)
        assert (report.ok, report.checked_tokens, sum(report.unchecked.values())) == (True, 10, 20)

    def test_carried_kv_is_bounded(self, monkeypatch):
        monkeypatch.setattr(scorer, "CARRIED_KV_BYTES", 1)
        loads = []
        loaders = {v: lambda v=v: loads.append(v) or model(v) for v in MODELS}
        assert audit(kept(), loaders).checked_tokens == 30
        assert loads == [0, 1, 2, 0, 1, 2]


class TestInconclusive:
    def test_nothing_to_compare(self):
        report = audit([], MODELS)
        assert (report.ok, report.verdict, report.findings) == (False, "inconclusive", [])

    def test_missing_weights_unless_partial(self):
        report = audit(sound()[:2], {1: model(1)})
        assert report.inconclusive == ["no weights were given for version 0, 2"]
        report = audit(sound()[:2], {1: model(1)}, partial=True)
        assert (report.ok, report.checked_tokens, list(report.unchecked.values())) == (True, 10, [20])
        assert not audit(sound()[:2], {7: model(1)}, partial=True).ok

    def test_equal_versions(self):
        twins = {0: model(0), 1: model(0)}
        report = audit(generate(twins, STAMPS[:10], prompts(8)), twins)
        assert (report.ok, report.findings) == (False, [])
        assert "versions 0 and 1 score closer than the noise" in report.inconclusive[0]

    def test_a_step_too_small_for_any_one_token_shows_in_all_together(self):
        close = {0: model(0), 1: nudged(model(0), 1e-6)}
        samples = generate(close, STAMPS[:10], prompts(8))
        assert audit(samples, close).ok
        report = audit(generate({0: model(0), 1: model(0)}, STAMPS[:10], prompts(8)), close)
        assert report.findings == []
        assert "fit version 0 better" in report.inconclusive[0]


def test_bfloat16_has_its_own_tolerance():
    engines = {version: copy.deepcopy(m).bfloat16() for version, m in MODELS.items()}
    samples = [s for i in (0, 1, 4, 5) for s in generate(engines, STAMPS, prompts(8, seed=i), **SETTINGS[i])]
    for weights in (MODELS, engines):
        report = audit(samples, weights)
        assert report.ok, report.summary()
    assert audit([replace(samples[0], dtype="float32")], MODELS).findings
    assert audit([corrupt(samples[0], "shifted_logprob", 6, shift=1.0)], MODELS).findings[0].index == 6


def test_another_expert_in_low_precision_is_no_alarm():
    master = tiny.make_model(0, "qwen3_moe")
    report = audit(generate({0: copy.deepcopy(master).bfloat16()}, [0] * 24, prompts(64)), {0: master})
    assert report.ok
    assert report.max_error > 0.75  # beyond what a dense model is allowed


def test_a_given_tolerance_is_in_nats():
    sample = corrupt(sound()[0], "shifted_logprob", 3, shift=0.05)
    assert audit([sample], MODELS, tolerance=0.06).ok
    assert found(audit([sample], MODELS, tolerance=0.02)) == [(0, 3, "diverged")]


@pytest.mark.parametrize(
    ("trajectories", "weights", "options", "message"),
    [
        (["text"], MODELS, {}, "not a Trajectory"),
        (None, MODELS, {}, "list of trajectories"),
        ([], model(0), {}, "must map version"),
        ([], {"0": model(0)}, {}, "must map version"),
        ([], MODELS, {"tolerance": math.nan}, "positive"),
        ([Trajectory([1], [1], [0.0], [0], dtype="int4")], MODELS, {}, "int4"),
        ([Trajectory([1], [1], [0.0], [0])], {0: model(0).state_dict()}, {}, "language model"),
        ([Trajectory([1], [1], [0.0], [0])], {0: model(0).model}, {}, "language model"),
        ([Trajectory([1], [1], [0.0], [0])], {0: "./no/such/folder"}, {}, "no checkpoint folder"),
    ],
)
def test_bad_arguments(trajectories, weights, options, message):
    with pytest.raises(InputError, match=message):
        audit(trajectories, weights, **options)
