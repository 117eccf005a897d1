"""The tests of windows and of whole runs, on bfloat16 samples: what they find, and that they leave sound runs alone."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.alignment import audit
from rollout.alignment.windows import threshold
from rollout.common import seeded_noise
from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.types import Trajectory
from tests import tiny
from tests.plant import plant
from tests.unit.test_alignment_support import distribution, generate, model, prompts

WEIGHTS = {0: model(0)}
ROWS, LENGTH = 50, 40


@functools.cache
def engine():
    return copy.deepcopy(model(0)).bfloat16()


@functools.cache
@torch.no_grad()
def drawn(fault=None, top_p=1.0):
    """2,000 tokens, drawn with the seeded noise of vLLM's sampler."""
    sampling = Sampling(max_tokens=LENGTH, ignore_eos=True, top_p=top_p)
    ids, cache, logprobs = torch.tensor(prompts(ROWS)), None, []
    seeds, luck = np.arange(ROWS) + 2**40, torch.Generator().manual_seed(0)
    for _ in range(LENGTH):
        output = engine()(ids if cache is None else ids[:, -1:], cache=cache, use_cache=True)
        cache, logits = output.cache, output.logits[:, -1].float()
        scores = distribution(logits / (1.1 if fault == "hot" else 1), sampling)
        if fault == "no cut":  # the tokens inside the cut still get the logprobs that it gives them
            scores = torch.where(scores.isinf(), logits.log_softmax(-1), scores)
        every = np.tile(np.arange(logits.shape[1]), (ROWS, 1))
        times = seeded_noise.vllm_race_times(seeds, np.full(ROWS, ids.shape[1] - 1), every)
        tokens = (scores - torch.from_numpy(times).log()).argmax(-1)
        if fault == "leans":
            tokens = torch.where(torch.rand(ROWS, generator=luck) < 0.1, scores.argmax(-1), tokens)
        ids = torch.cat([ids, tokens[:, None]], 1)
        logprobs.append(scores.gather(1, tokens[:, None]))
    shared = {
        "versions": [0] * LENGTH,
        "sampling": sampling,
        "dtype": "bfloat16",
        "sampler": seeded_noise.VLLM,
    }
    return [
        Trajectory(row[:-LENGTH], row[-LENGTH:], own, seed=int(seed), **shared)
        for row, own, seed in zip(ids.tolist(), torch.cat(logprobs, 1).tolist(), seeds, strict=True)
    ]


def unseeded(samples):
    return [replace(sample, sampler=None) for sample in samples]


def flagged(report):
    return {test.name for test in report.tests if test.flagged}


@pytest.mark.parametrize("top_p", [1.0, 0.95])
def test_fair_draws_pass_whether_they_are_replayed_or_only_calibrated(top_p):
    replayed, calibrated = (
        audit(each, WEIGHTS) for each in (drawn(None, top_p), unseeded(drawn(None, top_p)))
    )
    assert replayed.ok and "draws replayed from their seeds" in replayed.summary()
    assert calibrated.ok and "draws tested for calibration: 2,000 tokens" in calibrated.summary()


def test_a_temperature_that_is_a_tenth_off_fails_and_is_measured():
    report = audit(unseeded(drawn("hot")), WEIGHTS)
    (test,) = [test for test in report.tests if test.name == "temperature"]
    assert test.flagged and not report.ok
    assert float(test.detail.split(" times")[0].split()[-1]) == pytest.approx(1 / 1.1, abs=0.01)


def test_a_sampler_that_ignores_top_p_fails():
    assert audit(unseeded(drawn("no cut", 0.95)), WEIGHTS).verdict == "fail"


def test_a_sampler_that_leans_to_the_argmax_fails_though_its_logprobs_are_right():
    samples = drawn("leans")
    assert "replayed draws" in flagged(audit(samples, WEIGHTS))
    assert "likeliest token" in flagged(audit(unseeded(samples), WEIGHTS))
    excused = audit(samples, WEIGHTS, draws=False)
    assert excused.ok and "draws were not tested" in excused.summary()


def test_a_lower_rate_of_false_alarms_asks_for_more_evidence():
    few = unseeded(drawn("leans"))[:10]
    (test,) = [test for test in audit(few, WEIGHTS).tests if test.name == "likeliest token"]
    assert test.flagged and test.p_value > 1e-12
    assert "likeliest token" not in flagged(audit(few, WEIGHTS, false_alarms=test.p_value))
    with pytest.raises(InputError, match="false_alarms must be a chance"):
        audit(few, WEIGHTS, false_alarms=0)


def test_seeds_that_do_not_belong_to_the_tokens_are_set_aside_and_the_report_says_so():
    report = audit([replace(sample, seed=sample.seed + 1000) for sample in drawn()], WEIGHTS)
    assert report.ok and "the seeds do not give these tokens" in report.summary()


def test_copies_of_one_sample_are_not_taken_for_independent_draws():
    likeliest = max(unseeded(drawn()), key=lambda sample: sum(sample.logprobs))
    assert audit([likeliest] * 100, WEIGHTS).ok


@pytest.mark.parametrize("prepare", [list, unseeded])
def test_token_faults_are_found_near_their_place_and_never_misnamed(prepare):
    damaged, planted = plant(
        prepare(drawn()), 15, vocab=tiny.VOCAB, faults=("dropped", "doubled", "swapped"), after=16
    )
    roomy = Sampling(max_tokens=2 * LENGTH, ignore_eos=True)  # so that no length gives a fault away
    report = audit([replace(each, finish_reason="aborted", sampling=roomy) for each in damaged], WEIGHTS)
    assert [finding.trajectory for finding in report.findings] == [fault.trajectory for fault in planted]
    for finding, fault in zip(report.findings, planted, strict=True):
        assert abs(finding.index - fault.index) <= 1
        assert finding.kind in ("diverged", {"dropped": "lost", "doubled": "doubled"}.get(fault.fault))


def test_a_stretch_of_errors_that_are_each_within_the_tolerance_is_found_and_not_called_lost():
    samples = list(drawn())
    shifted = [value - 0.3 * (10 <= at < 26) for at, value in enumerate(samples[7].logprobs)]
    samples[7] = replace(samples[7], logprobs=shifted)
    assert audit(samples, WEIGHTS, tolerance=0.5).ok
    (finding,) = audit(samples, WEIGHTS).findings
    assert (finding.trajectory, finding.index, finding.kind) == (7, 10, "diverged")


def test_four_bit_weights_do_not_pass_for_noise_in_300_tokens():
    coarse = copy.deepcopy(engine())
    for weight in coarse.parameters():
        step = weight.data.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 7
        weight.data = (weight.data / step).round() * step
    assert audit(generate({0: coarse}, [0] * 30, prompts(10)), WEIGHTS).verdict == "fail"


@pytest.mark.parametrize("size", [2, 8, 32])
def test_a_windows_threshold_is_passed_with_the_stated_chance(size):
    sums = np.random.default_rng(0).exponential(size=(100_000, size)).sum(1)
    assert (sums > threshold(size, 0.01)).mean() == pytest.approx(0.01, rel=0.15)
