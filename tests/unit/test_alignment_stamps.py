"""In bfloat16, one small step is beyond rescoring. Digests settle the stamps, and the report says when none did."""

import copy
import functools
import random
from dataclasses import replace

import pytest
import torch

from rollout.alignment import audit, served
from rollout.alignment.digests import _digest
from rollout.models.headers import read_layout
from rollout.sources import WeightSource
from tests import trainers
from tests.plant import restamp
from tests.unit.test_alignment_support import generate, model, nudged, prompts

STEP = 1e-6


@functools.cache
def master(version):
    return nudged(master(version - 1), STEP, version) if version else model(0)


MASTERS = {version: master(version) for version in range(3)}


@pytest.fixture(scope="module")
def sample(tiny_folder):
    """Samples from bfloat16 copies of `weights`, with the digests that a sync of those would have."""
    layout = read_layout(tiny_folder, "bfloat16")

    def make(stamps, count=4, weights=MASTERS):
        engines = {version: copy.deepcopy(weights[version]).bfloat16() for version in set(stamps)}
        digests = {
            v: _digest(layout.tensors, WeightSource(each, layout).tensors()) for v, each in engines.items()
        }
        return [replace(each, digests=digests) for each in generate(engines, stamps, prompts(count))]

    return make


def by_digest(report):
    return [(f.trajectory, f.index, f.kind) for f in report.findings if f.level == "digest"]


@pytest.mark.parametrize("form", ["masters", "bfloat16 modules", "folders", "loaders"])
def test_a_sound_run_across_small_steps_passes_with_any_form_of_its_weights(sample, tmp_path, form):
    def given(version):
        if form == "folders":
            master(version).save_pretrained(tmp_path / str(version))
            return tmp_path / str(version)
        if form == "loaders":
            return lambda: master(version)
        return master(version) if form == "masters" else copy.deepcopy(master(version)).bfloat16()

    report = audit(sample([0] * 4 + [1] * 4 + [2] * 4), {version: given(version) for version in MASTERS})
    assert report.ok and report.stamps == dict.fromkeys(MASTERS, "digests"), report.summary()
    assert "stamps checked against digests: version 0 to 2" in report.summary()


def test_the_weights_of_a_neighbouring_step_fail_and_the_right_ones_are_named(sample):
    report = audit(sample([0] * 4 + [1] * 4), {0: master(0), 1: master(2)})
    assert by_digest(report) == [(i, 4, "wrong_version") for i in range(4)]
    swapped = audit(sample([0] * 4 + [1] * 4), {0: master(1), 1: master(0)})
    assert "that of the weights given for version 1" in swapped.findings[0].detail


def test_one_flipped_bit_in_the_given_weights_fails(sample):
    flipped = copy.deepcopy(master(0)).bfloat16()
    flipped.model.norm.weight.data.view(torch.int16)[3] ^= 1
    assert by_digest(audit(sample([0] * 4, 1), {0: flipped})) == [(0, 0, "wrong_version")]


def test_every_kind_of_wrong_stamp_is_found_at_its_token(sample):
    rng, runs = random.Random(0), ([0] * 12, [2] * 12, [0] * 5 + [1] * 7, [0] * 4 + [1] * 4 + [2] * 4)
    wrong = [restamp(each, rng, 2) for stamps in runs for each in sample(stamps, 12)]
    assert len({how for _, how, _ in wrong}) == 6
    report = audit([each for each, _, _ in wrong], MASTERS)
    assert by_digest(report) == [(i, index, "wrong_version") for i, (_, _, index) in enumerate(wrong)]


def test_without_digests_the_report_says_that_versions_were_not_verified(sample):
    restamped = [replace(each, digests={}, versions=[1] * 8) for each in sample([0] * 8)]
    report = audit(restamped, {0: master(0), 1: master(1)})
    assert report.stamps == {1: "nothing"} and "versions not verified: version 1" in report.summary()
    assert report.to_dict()["stamps"] == {"1": "nothing"}


def test_without_digests_rescoring_backs_versions_that_it_can_tell_apart(sample):
    distinct = {0: model(0), 1: model(1)}
    samples = [replace(each, digests={}) for each in sample([0] * 4 + [1] * 4, weights=distinct)]
    report = audit(samples, distinct)
    assert report.ok and report.stamps == {0: "rescoring", 1: "rescoring"}


def test_a_digest_of_another_layout_is_no_pass(sample):
    samples = [replace(each, digests={0: "0" * len(each.digests[0])}) for each in sample([0] * 4)]
    report = audit(samples, {0: master(0)})
    assert report.verdict == "inconclusive" and "could not be computed" in report.inconclusive[0]


@pytest.mark.parametrize("copy_bytes", [served.COPY_BYTES, 0], ids=["at once", "layer by layer"])
def test_a_live_model_is_scored_as_it_was_served_and_left_as_it_was(sample, monkeypatch, copy_bytes):
    monkeypatch.setattr(served, "COPY_BYTES", copy_bytes)
    live = trainers.with_lora(copy.deepcopy(master(0)), 1)
    rounded = copy.deepcopy(live).merge_and_unload()
    for weight in rounded.parameters():  # an engine keeps the rotary frequencies in float32
        weight.data = weight.data.bfloat16().float()
    before = {name: (weight.data_ptr(), weight.clone()) for name, weight in live.named_parameters()}
    samples = sample([0] * 8, weights={0: rounded})

    report = audit(samples, {0: live})
    assert report.ok and report.stamps == {0: "digests"}, report.summary()
    assert report.mean_error == pytest.approx(audit(samples, {0: rounded}).mean_error, rel=1e-5)
    for name, weight in live.named_parameters():
        assert weight.data_ptr() == before[name][0] and weight.equal(before[name][1])
    assert not any("forward" in vars(layer) or layer._forward_hooks for layer in live.modules())
