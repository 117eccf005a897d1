"""A tree batch gives a padded batch's logprobs and gradients, and computes each shared prefix once."""

import contextlib
import copy
import functools
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollout import InputError, Sampling, Trajectory
from rollout.models import tree_attention
from tests import tiny
from trainer_bridge import (
    check_batch,
    micro_batches,
    packed_batch,
    padded_batch,
    replay_routing,
    token_logprobs,
    tree_batch,
)

WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GROUPED = {"num_attention_heads": 4, "head_dim": 16}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {},
    "mistral": {"sliding_window": 4},
    "qwen3": GROUPED | WINDOWED | {"use_sliding_window": True},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": WINDOWED,
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {},
    "deepseek_v3": LATENT | {"first_k_dense_replace": 2},
}


def sample_of(ids, prompt, **fields):
    count = len(ids) - prompt
    return Trajectory(
        ids[:prompt], ids[prompt:], [-1.0] * count, fields.pop("versions", [0] * count), **fields
    )


def random_tree(rng, most=9, longest=14):
    """Samples that branch anywhere, repeat each other, end inside each other, observe tokens and fail."""
    samples, paths = [], [[]]
    for _ in range(rng.randint(1, most)):
        stem = rng.choice(paths)
        ids = stem[: rng.choice([len(stem), rng.randint(0, len(stem))])]
        ids += [rng.randint(4, 7) for _ in range(rng.choice([0, 1, rng.randint(1, longest)]))]
        paths.append(ids := ids + [4] * (2 - len(ids)))
        prompt = rng.randint(1, len(ids) - 1)
        fields = {
            "versions": [rng.choice([0, 0, -1]) for _ in ids[prompt:]],
            "sampling": Sampling(temperature=rng.choice([0.7, 1])),
            "finish_reason": rng.choice(["stop"] * 7 + ["error"]),
        }
        samples.append(sample_of(ids, prompt, **fields))
    return samples


def prefixes_in(samples):
    paths = [[0] if each.finish_reason == "error" else each.prompt_ids + each.token_ids for each in samples]
    return len({tuple(ids[:end]) for ids in paths for end in range(1, len(ids) + 1)})


def outcome(model, batch, within=contextlib.nullcontext):
    """The logprobs of its sampled tokens, and the gradients of a weighted sum of them."""
    model.zero_grad()
    with within(model, batch) if within is replay_routing else within():
        logprobs = token_logprobs(model, batch)[batch.loss_mask]
        (logprobs * torch.linspace(-1, 2, len(logprobs))).sum().backward()
    return logprobs.detach(), {
        name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None
    }


def assert_like_padded(model, samples, **options):
    tree, padded = (outcome(model, make(samples), **options) for make in (tree_batch, padded_batch))
    torch.testing.assert_close(tree[0], padded[0], atol=5e-5, rtol=0)
    largest = max(float(each.abs().max()) for each in padded[1].values())
    torch.testing.assert_close(tree[1], padded[1], atol=1e-4 * largest + 1e-7, rtol=0)


@pytest.mark.parametrize("seed", range(200))
def test_the_computed_tokens_are_the_distinct_prefixes(seed):
    batch = tree_batch(samples := random_tree(random.Random(seed), most=20))
    tree, packed = batch.tree, packed_batch(samples)
    assert tree.tokens == len(tree.computed) == sum(tree.pieces) == prefixes_in(samples)
    for name, column in vars(packed).items():
        if isinstance(column, torch.Tensor):
            assert torch.equal(getattr(batch, name), column), name
    for column in (batch.input_ids[0], batch.position_ids[0]):
        assert torch.equal(column[tree.computed][tree.places], column)
    pieces = np.split(np.arange(tree.tokens), np.cumsum(tree.pieces))
    assert (
        np.concatenate([pieces[each] for path in tree.paths for each in path]).tolist()
        == tree.places.tolist()
    )


@pytest.mark.parametrize("kind", FAMILIES)
def test_logprobs_and_gradients_equal_the_padded_batchs(kind, monkeypatch):
    model, given = tiny.make_model(1, kind, **FAMILIES[kind]), []
    model.get_input_embeddings().register_forward_hook(lambda _, args, __: given.append(args[0].numel()))
    own = model.config._attn_implementation
    for seed in range(8):
        if seed == 4:  # what long samples and many forks would bring about
            for name, value in {"_BLOCK_QUERIES": 3, "_MOST_KEPT_MASK": 20, "_MOST_KEPT_COPIES": 2}.items():
                monkeypatch.setattr(tree_attention, name, value)
        assert_like_padded(model, samples := random_tree(random.Random(f"{kind} {seed}")))
        token_logprobs(model, tree_batch(samples))
        assert given[-1] == prefixes_in(samples) and model.config._attn_implementation == own


@pytest.mark.parametrize("setting", ["reentrant", "checkpointed", "lora", "eager", "copied", "compiled"])
def test_it_works_with_checkpointing_peft_and_any_attention(setting, monkeypatch):
    monkeypatch.setattr(tree_attention, "_MOST_KEPT_COPIES", 2)
    model = tiny.make_model(2, "qwen3", **FAMILIES["qwen3"]).train()
    model.gradient_checkpointing_enable({"use_reentrant": setting == "reentrant"})
    if setting == "lora":
        model = tiny.with_lora(model).train()
    elif setting == "eager":
        model.set_attn_implementation("eager")
    elif setting == "copied":
        token_logprobs(model, tree_batch(random_tree(random.Random(0))))
        model = copy.deepcopy(model)
    elif setting == "compiled":
        model.model.layers[0].compile(backend="eager")
    for seed in range(2 if setting == "compiled" else 4):
        assert_like_padded(model, random_tree(random.Random(f"{setting} {seed}")))


def test_the_path_without_a_mask_that_cuda_takes_gives_the_same(monkeypatch):
    monkeypatch.setattr(tree_attention, "_has_lower_right", lambda _: True)
    model = tiny.make_model(3, **GROUPED)
    for seed in range(4):
        assert_like_padded(model, samples := random_tree(random.Random(seed)))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = token_logprobs(model, batch := tree_batch(samples))
    assert 0 < (rounded - token_logprobs(model, batch)).abs().max() < 0.3


def test_samples_share_only_what_went_to_the_same_experts():
    model = tiny.make_model(4, "qwen3_moe").train()
    model.gradient_checkpointing_enable()
    rng = np.random.default_rng(0)
    rows = np.sort(rng.random((19, 2, 4)).argsort()[..., :2]).astype(np.uint8)
    other = np.concatenate([rows[:6], 3 - rows[6:, :, ::-1]])
    assert (other[6] != rows[6]).any()
    samples = [
        sample_of([*range(10, 22), *[own] * 8], 12, routed_experts=experts)
        for own, experts in ((4, rows), (5, other), (6, rows), (7, other))
    ]
    assert tree_batch(samples).tree.tokens == 6 + 2 * 6 + 4 * 8
    assert_like_padded(model, samples, within=replay_routing)
    unrouted = [replace(samples[0], versions=[-1] * 8, loss_mask=[]), *samples]
    assert_like_padded(model, unrouted, within=replay_routing)


def test_check_batch_takes_it():
    model, samples = tiny.make_model(5), random_tree(random.Random(3))
    tree, padded = (check_batch(model, make(samples), 0) for make in (tree_batch, padded_batch))
    assert tree.tokens == padded.tokens > 0 and tree.kl == pytest.approx(padded.kl, rel=1e-4)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        sizes = [each.numel() for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def test_no_tensor_has_tokens_by_tokens():
    model = tiny.make_model(6, num_hidden_layers=1, max_position_embeddings=8192)
    batch = tree_batch([sample_of([4] * 1000 + [own] * 3000, 3990) for own in (5, 6)])
    with LargestTensor() as largest:
        token_logprobs(model, batch).sum().backward()
    assert largest.elements <= 512 * 4000


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        (
            "qwen3_next",
            {"layer_types": ["linear_attention", "full_attention"], "num_experts": 0},
            "linear_attention",
        ),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("mamba", {}, "Mamba"),
        ("bloom", {}, "Bloom"),
        (
            "llama4_text",
            {"attention_chunk_size": 4, "intermediate_size_mlp": 64, "moe_layers": []},
            "chunked",
        ),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused_by_name(kind, settings, cause):
    model = tiny.make_model(0, kind, **settings)
    with pytest.raises(InputError, match=f"{cause}.*use padded_batch") as refusal:
        token_logprobs(model, tree_batch([sample_of([4, 5, 6], 1)]))
    assert type(model).__name__ in str(refusal.value)


def test_a_model_that_mixes_tokens_outside_attention_is_refused():
    model = tiny.make_model(0)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + out.roll(1, 1))
    with pytest.raises(InputError, match="outside attention"):
        token_logprobs(model, tree_batch([sample_of([4, 5, 6], 1)]))


def computed_in(batch):
    return batch.tree.tokens if batch.tree else batch.input_ids.numel()


@pytest.mark.parametrize("make", [packed_batch, tree_batch, functools.partial(padded_batch, multiple_of=4)])
def test_micro_batches_have_each_sample_once_within_the_limit(make):
    for rng in map(random.Random, range(60)):
        samples = [replace(each, rewards={"a": i}) for i, each in enumerate(random_tree(rng, 40))]
        limit = max(len(each.prompt_ids + each.token_ids) for each in samples) + rng.randint(3, 60)
        whole, batches = packed_batch(samples), micro_batches(samples, limit, make)
        assert sorted(index for indices in batches.indices for index in indices) == list(range(len(samples)))
        for batch, indices in zip(batches, batches.indices, strict=True):
            assert computed_in(batch) <= limit and batch.trajectory_index.unique().tolist() == indices
            own = whole.loss_mask & torch.isin(whole.trajectory_index, torch.tensor(indices))
            assert torch.equal(batch.input_ids[batch.loss_mask], whole.input_ids[own])
            assert torch.equal(batch.rewards["a"][batch.trajectory_index], batch.trajectory_index.float())


def groups_of(rng, count, size, prompt, own):
    stems = [[9] * 5 + [10 + group] * prompt for group in range(count)]
    samples = [
        sample_of(stem + [100 + i] * rng.randint(own // 2, own), len(stem))
        for stem in stems
        for i in range(size)
    ]
    return rng.sample(samples, len(samples))


def test_micro_batches_are_balanced_and_keep_a_group_together_or_split_it_evenly():
    samples = groups_of(random.Random(0), 48, 8, 100, 20)
    for make in (packed_batch, tree_batch):
        sizes = list(map(computed_in, micro_batches(samples, 2000, make)))
        assert min(sizes) > 0.85 * max(sizes) and len(sizes) <= sum(sizes) // 2000 + 2
    assert sum(sizes) == prefixes_in(samples) + 5 * (len(sizes) - 1)
    large = groups_of(random.Random(1), 1, 16, 500, 100)
    sizes = list(map(computed_in, micro_batches(large, 1000, tree_batch)))
    assert len(sizes) == 3 and sum(sizes) == prefixes_in(large) + 2 * 505


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([sample_of([4] * 3, 1), sample_of([4] * 9, 1)], 8), "trajectory 1 takes 9 tokens"),
        (([], 8), "at least one"),
        (([[sample_of([4] * 3, 1)]], 8), "item 0 is a list"),
        (([sample_of([4] * 3, 1)], 0), "max_tokens"),
        (([sample_of([4] * 3, 1)], 8, "tree"), "make must be"),
    ],
)
def test_bad_input_to_micro_batches_is_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        micro_batches(*arguments)
