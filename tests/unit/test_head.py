"""`token_logprobs` gives what whole logits would, for any head, and never holds them."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout import Sampling
from rollout.common.token_set import TokenSet
from rollout.models import logprobs as blocks
from tests import tiny
from tests.unit.test_tree_batch import LargestTensor, outcome, random_tree, sample_of
from trainer_bridge import head, padded_batch, token_logprobs

UNTIED = {"tie_word_embeddings": False}


def hooked(change):
    model = tiny.make_model(1)
    model.lm_head.register_forward_hook(lambda _, __, logits: change(logits))
    return model


def with_own_forward():
    """As TRL's `cast_lm_head_to_fp32` and accelerate's offloading do, it replaces the head's `forward`."""
    model = tiny.make_model(1, **UNTIED)
    model.lm_head.forward = lambda hidden: (hidden.double() @ model.lm_head.weight.double().T).float()
    return model


def with_bias():
    model = tiny.make_model(1, "phi", **UNTIED)
    torch.nn.init.normal_(model.lm_head.bias)
    return model


MODELS = {
    "plain": lambda: tiny.make_model(1),
    "bias": with_bias,
    "softcap": lambda: tiny.make_model(1, "gemma2", final_logit_softcapping=2.0),
    "wide softcap": lambda: tiny.make_model(1, "gemma3_text", final_logit_softcapping=30.0),
    "scale": lambda: tiny.make_model(1, "cohere", logit_scale=0.3),
    "divisor": lambda: tiny.make_model(1, "granite", logits_scaling=3.0),
    "hook that scales": lambda: hooked(lambda logits: 1.7 * torch.tanh(logits / 5)),
    "frozen head": lambda: tiny.with_lora(tiny.make_model(1)),
    "lora on the head": lambda: tiny.with_lora(tiny.make_model(1, **UNTIED), target_modules=["lm_head"]),
    "saved head": lambda: tiny.with_lora(tiny.make_model(1, **UNTIED), modules_to_save=["lm_head"]),
    "replaced forward": with_own_forward,
    "hook that bans": lambda: hooked(lambda logits: logits.index_fill(-1, torch.tensor([300]), -1e4)),
    "hook that cuts": lambda: hooked(lambda logits: logits[..., :300]),
}


def set_of(ids):
    bits = np.zeros(tiny.VOCAB, np.uint8)
    bits[list(ids)] = 1
    words = np.packbits(bits, bitorder="little").view("<u4")
    return TokenSet(np.stack([np.flatnonzero(words), words[words > 0]], 1).astype("<u4").tobytes())


def from_whole_logits(model, batch, truncated=False):
    logits = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits.roll(1, 1)
    scores = logits / batch.temperatures[..., None]
    if truncated:
        kept = [[ids is None or i in set(ids) for i in range(scores.shape[-1])] for ids in batch.kept.flat]
        scores = scores.masked_fill(~torch.tensor(kept).view(scores.shape), -torch.inf)
    return scores.log_softmax(-1).gather(-1, batch.input_ids[..., None])[..., 0]


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_logprobs_and_gradients_are_those_of_whole_logits(kind, truncated, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 5)
    monkeypatch.setattr(blocks, "BLOCK_COLUMNS", 96)
    monkeypatch.setattr(head, "_MOST_LOGITS", 4 * tiny.VOCAB)
    model, rng = MODELS[kind](), random.Random(kind)
    samples = [*random_tree(rng, 3), sample_of(rng.sample(range(4, 300), 12), 2)]
    kept = [
        set_of([token, *rng.sample(range(300), rng.choice([0, 3, 90]))]) for token in samples[-1].token_ids
    ]
    samples[-1] = replace(samples[-1], kept_ids=kept, sampling=Sampling(top_p=0.9, return_kept_ids=True))
    results = []
    for score in (token_logprobs, from_whole_logits):
        monkeypatch.setattr(
            "tests.unit.test_tree_batch.token_logprobs", functools.partial(score, truncated=truncated)
        )
        results.append(outcome(model, padded_batch(samples)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    is_explained = head._TRANSFORMS.get(model.get_output_embeddings(), True) is not None
    assert is_explained == (kind not in ("hook that bans", "hook that cuts"))
    assert ("forward" in vars(model.get_output_embeddings())) == (kind == "replaced forward")


def test_a_scale_that_changes_is_followed():
    model, batch = MODELS["divisor"](), padded_batch([sample_of([4, 5, 6, 7], 1)])
    for model.config.logits_scaling in (3.0, 0.5, 1.0):
        with torch.inference_mode():
            found = token_logprobs(model, batch)
        torch.testing.assert_close(found[:, 1:], from_whole_logits(model, batch)[:, 1:])


@pytest.mark.parametrize("cast", ["weights", "autocast"])
def test_bfloat16_is_as_near_to_float32_as_whole_logits_are(cast):
    model, batch = tiny.make_model(1), padded_batch([sample_of(list(range(4, 200)), 1)])
    exact = outcome(model, batch)
    model = model.bfloat16() if cast == "weights" else model
    with torch.autocast("cpu", enabled=cast == "autocast"):
        rounded, whole = outcome(model, batch), from_whole_logits(model, batch)[batch.loss_mask]
    assert 0 < (rounded[0] - exact[0]).abs().mean() < 1.2 * (whole - exact[0]).abs().mean()
    ours, theirs = (each[1]["model.embed_tokens.weight"].float() for each in (rounded, exact))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_no_tensor_has_whole_logits(kind, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 64)
    model = tiny.make_model(1, kind, vocab_size=20_000, num_hidden_layers=1)
    with LargestTensor() as largest:
        token_logprobs(model, padded_batch([sample_of([4] * 300, 1)])).sum().backward()
    assert largest.elements == model.lm_head.weight.numel()
