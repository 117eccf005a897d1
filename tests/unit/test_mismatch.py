import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from rollout.client.job import Job
from rollout.sampling import Sampling
from tests import tiny
from tests.trainers import scored
from trainer_bridge import mismatch
from trainer_bridge.batches import packed_batch, padded_batch
from trainer_bridge.mismatch import MismatchProbe, check_batch


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(1)


@pytest.mark.parametrize("build", [padded_batch, packed_batch])
def test_only_the_trainers_version_is_compared(model, build):
    batch = build([scored(tiny.make_model(0), 3, 5, version=0), scored(model, 4, 7, 0.6, version=1)])
    right, wrong = check_batch(model, batch, 1), check_batch(model, batch, 0)
    assert (right.tokens, right.skipped["other_version"]) == (7, 5) and right.max_abs_error < 1e-4
    assert wrong.tokens == 5 and wrong.mean_abs_error > 0.1


def test_the_figures(model):
    sample = scored(model, 3, 2)
    sample.logprobs = [sample.logprobs[0] - math.log(2), sample.logprobs[1] + math.log(4)]
    found = check_batch(model, padded_batch([sample]), 0)
    want = {"tokens": 2, "mean_abs_error": math.log(8) / 2, "max_abs_error": math.log(4)}
    want |= {"kl": (0.25 + math.log(2)) / 2, "min_ratio": 0.25, "max_ratio": 2}
    assert {name: found.metrics("")[name] for name in want} == pytest.approx(want, abs=1e-4)
    assert "2 tokens" in str(found) and "0.250 to 2.000" in str(found)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sampling": Sampling(top_k=5)}, "top_k_or_top_p"),
        ({"sampling": Sampling(top_p=0.9)}, "top_k_or_top_p"),
        ({"sampling": Sampling(temperature=0, regex="a+")}, "grammar"),
        ({"stale_kv": True}, "stale_kv"),
        ({"versions": [1] * 4}, "other_version"),
    ],
)
def test_what_a_softmax_cannot_reproduce_is_skipped_and_never_a_pass(model, change, cause):
    found = check_batch(model, padded_batch([replace(scored(model, 3, 4), **change)]), 0)
    assert found.tokens == 0 and found.max_abs_error is None and "mismatch/kl" not in found.metrics()
    assert str(found) == f"version 0: nothing to compare (skipped: 4 {cause})"


def test_greedy_samples_are_compared_whatever_their_top_k(model):
    sample = replace(scored(model, 3, 4), sampling=Sampling(temperature=0, top_k=1))
    found = check_batch(model, padded_batch([sample]), 0)
    assert found.tokens == 4 and found.max_abs_error < 1e-4


def test_dropout_is_off_and_modes_and_gradients_stay_as_found():
    model = tiny.make_model(1, "gpt2", resid_pdrop=0.5)
    batch = padded_batch([scored(model, 3, 8)])
    model.train().transformer.h[0].eval()
    modes = [module.training for module in model.modules()]
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    assert check_batch(model, batch, 0).max_abs_error < 1e-4
    assert [module.training for module in model.modules()] == modes
    assert [bool((p.grad == 1).all()) for p in model.parameters() if p.grad is not None] == [True]


def test_rows_of_different_lengths_need_no_dense_mask(model, monkeypatch):
    batch = padded_batch([scored(model, 5, 4), scored(model, 40, 6)])
    masks, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(*args, **options):
        masks.append(options.get("attn_mask"))
        return attend(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    found = check_batch(model, batch, 0)
    assert found.tokens == 10 and found.max_abs_error < 1e-4
    assert masks and all(mask is None for mask in masks)


def test_padding_on_the_left_is_still_masked(model):
    batch = padded_batch([scored(model, 5, 4)], multiple_of=16)
    moved = {name: each.roll(7, 1) for name, each in vars(batch).items() if isinstance(each, torch.Tensor)}
    found = check_batch(model, replace(batch, **moved), 0)
    assert found.tokens == 4 and found.max_abs_error < 1e-4


def test_an_engine_that_ignores_the_cancel_does_not_hold_the_check(model, monkeypatch, caplog):
    monkeypatch.setattr(mismatch, "_CANCEL_S", 0.01)
    job = Job(2, (cancelled := []).append)
    probe = MismatchProbe(SimpleNamespace(submit=lambda *_, **__: job), [scored(model, 5, 4)])
    assert probe.check(model, timeout=0).tokens == 0
    assert cancelled == [job] and "does not answer" in caplog.text
