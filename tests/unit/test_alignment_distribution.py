"""The bounds hold for any noise within the tolerance, on top-k and top-p boundaries too."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.alignment.distribution import SamplingRule, judge
from rollout.alignment.tolerance import FLOAT32, Noise
from rollout.sampling import Sampling
from tests.unit.test_alignment_support import distribution


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    seed=st.integers(0, 1000),
    vocab=st.sampled_from([2, 40, 900]),
    temperature=st.sampled_from([0, 0.05, 1, 2]),
    top_k=st.sampled_from([0, 1, 7, 600]),
    top_p=st.sampled_from([0.01, 0.6, 0.999, 1]),
    size=st.sampled_from([1e-3, 0.3]),
)
def test_noise_within_the_tolerance_is_never_bad(seed, vocab, temperature, top_k, top_p, size):
    generator = torch.Generator().manual_seed(seed)
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p)
    logits = (8 * torch.randn(32, vocab, generator=generator)).round() / 4  # many exact ties
    allowed = torch.rand(32, vocab, generator=generator) < 0.8
    allowed[:, 0] = True
    noisy = logits + 0.49 * size * torch.randint(-1, 2, logits.shape, generator=generator)
    scores = distribution(noisy.masked_fill(~allowed, -torch.inf), sampling)
    edge = scores.nan_to_num(neginf=1).argmin(-1)  # the least likely token that the engine kept
    rule = SamplingRule.of(sampling, Noise(size, 0, 1e-4))
    for tokens in [scores.argmax(-1), edge][: 2 if temperature else 1]:
        reported = scores.gather(1, tokens[:, None])[:, 0]
        assert not judge(logits, tokens, reported, rule, allowed)[1].any()
        assert judge(logits, tokens, reported + 1e3, rule, allowed)[1].all()


def verdict(logits, token, chance, **sampling):
    rule = SamplingRule.of(Sampling(**sampling), FLOAT32)
    return not judge(torch.tensor([logits]), torch.tensor([token]), torch.tensor([chance]).log(), rule)[1]


@pytest.mark.parametrize(("chance", "fine"), [(1 / 2, True), (1 / 3, True), (0.4, False), (0.3, False)])
def test_a_tie_on_the_boundary_allows_either_normaliser_and_nothing_between(chance, fine):
    assert verdict([1.0, 1.0, 1.0, 0.0], 0, chance, top_k=2) == fine


def test_a_token_outside_the_cut_is_bad_whatever_its_logprob():
    logits = torch.tensor([0.5, 0.3, 0.2]).log().tolist()
    assert verdict(logits, 1, 0.3 / 0.8, top_p=0.7)
    for chance in (0.2, 0.2 / 0.7, 0.2 / 0.8):
        assert not verdict(logits, 2, chance, top_p=0.7)
        assert not verdict(logits, 2, chance, top_k=2)
