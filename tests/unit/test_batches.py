from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.errors import InputError
from rollout.sampling import Sampling
from rollout.types import Trajectory, Turn
from tests import tiny, trainers
from tests.trainers import scored
from trainer_bridge import packed_batch, padded_batch, token_logprobs, tree_batch

BUILDERS = [padded_batch, packed_batch, tree_batch]
GOOD = Trajectory([7, 8], [5, 6], [-1.5, -0.5], [3, 4])
FAILED = [
    Trajectory([], [], [], [], finish_reason="error", error="empty prompt"),
    Trajectory([10**30, -4], [], [], [], finish_reason="error", error="outside the vocabulary"),
    Trajectory([7] * 5000, [9], [-1.0], [0], finish_reason="error", error="ledger"),
    replace(GOOD, finish_reason="aborted"),
]


def samples(model):
    return [scored(model, 9, 3, 0.7), scored(model, 1, 12, 0.0, seed=1), scored(model, 4, 1, 1.3, seed=2)]


def test_the_padded_layout():
    batch = padded_batch([GOOD, Trajectory([9], [4], [-2.0], [0])], pad_id=2, multiple_of=5)
    assert batch.input_ids.tolist() == [[7, 8, 5, 6, 2], [9, 4, 2, 2, 2]]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 1, 0], [1, 1, 0, 0, 0]]
    assert batch.loss_mask.tolist() == [[0, 0, 1, 1, 0], [0, 1, 0, 0, 0]]
    assert batch.logprobs.tolist() == [[0, 0, -1.5, -0.5, 0], [0, -2, 0, 0, 0]]
    assert batch.versions.tolist() == [[-1, -1, 3, 4, -1], [-1, 0, -1, -1, -1]]
    assert batch.trajectory_index.tolist() == [[0] * 5, [1] * 5]


def test_the_packed_layout():
    batch = packed_batch([GOOD, FAILED[1], GOOD])
    assert batch.input_ids.tolist() == [[7, 8, 5, 6, 0, 7, 8, 5, 6]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 0, 0, 1, 2, 3]]
    assert batch.cu_seqlens.tolist() == [0, 4, 5, 9] and batch.cu_seqlens.dtype == torch.int32
    assert batch.trajectory_index.tolist() == [[0, 0, 0, 0, 1, 2, 2, 2, 2]]
    moved = batch.to("meta")
    assert [name for name, t in vars(moved).items() if t is None or not t.is_meta] == [
        "attention_mask",
        "kept",
        "routed_experts",
        "image_inputs",
        "image_mask",
        "smallest_image",
        "rewards",
        "tree",
        "image_order",
    ]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(1, 4),
            st.lists(st.integers(-1, 3), max_size=6),
            st.sampled_from(["stop", "length", "aborted", "error"]),
        ),
        min_size=1,
        max_size=5,
    ),
    st.booleans(),
)
def test_exactly_the_sampled_tokens_of_good_samples_are_unmasked(shapes, keep_aborted):
    trajectories, want = [], []
    for index, (prompt, versions, reason) in enumerate(shapes):
        ids = list(range(10, 10 + len(versions)))
        trajectories.append(Trajectory([1] * prompt, ids, [-i / 4 for i in ids], versions, "", reason))
        if reason in ("stop", "length") or (reason == "aborted" and keep_aborted):
            want += [(index, i, -i / 4, v) for i, v in zip(ids, versions, strict=True) if v >= 0]
    for build in BUILDERS:
        batch = build(trajectories, keep_aborted=keep_aborted)
        columns = batch.trajectory_index, batch.input_ids, batch.logprobs, batch.versions
        assert list(zip(*(column[batch.loss_mask].tolist() for column in columns), strict=True)) == want
        assert not batch.logprobs[~batch.loss_mask].any()
        assert (batch.versions[~batch.loss_mask] == -1).all()


class AllLogits(torch.nn.Module):
    """A trainer's own model, which knows nothing of `logits_to_keep`."""

    def __init__(self, model):
        super().__init__()
        self.body, self.head = model.model, model.lm_head

    def forward(self, **inputs):
        return self.head(self.body(**inputs).last_hidden_state)


class SharedColumns(AllLogits):
    def forward(self, logits_to_keep=slice(None), **inputs):
        return self.head(self.body(**inputs).last_hidden_state[:, logits_to_keep])


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("kind", ["module", "gpt2", "moe", "lora", "checkpointed", AllLogits, SharedColumns])
def test_logprobs_equal_those_of_each_sample_alone(build, kind):
    trainer = trainers.KINDS[kind]() if kind in trainers.KINDS else trainers.plain(wrap=kind)
    good = samples(trainer.reference)
    batch = build([good[0], *FAILED, *good[1:]])
    assert batch.loss_mask.sum() == 16
    torch.testing.assert_close(token_logprobs(trainer.model, batch), batch.logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("build", BUILDERS)
def test_gradients_equal_those_of_the_models_own_loss_and_the_head_gives_no_logits(build):
    model = tiny.make_model(1)
    good = [scored(model, 9, 3), scored(model, 2, 6, seed=1)]
    padded = padded_batch(good)
    labels = padded.input_ids.where(padded.loss_mask, -100)
    loss = model(padded.input_ids, padded.attention_mask, labels=labels).loss
    want = torch.autograd.grad(loss, list(model.parameters()))
    rows = []
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: rows.append(logits[..., 0].numel()))
    got = torch.autograd.grad(-token_logprobs(model, build(good)).sum() / 9, list(model.parameters()))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert rows[-1] == 1


@pytest.mark.parametrize("build", BUILDERS)
def test_a_batch_of_failures_gives_every_parameter_a_zero_gradient(build):
    model = tiny.make_model(1)
    token_logprobs(model, build(FAILED)).sum().backward()
    assert all(p.grad is not None and not p.grad.any() for p in model.parameters())


def test_each_turn_of_an_episode_has_its_own_temperature():
    turns = [Turn(0, 1, Sampling(temperature=0.5)), Turn(2, 3, Sampling(temperature=2, top_k=3))]
    batch = padded_batch([Trajectory([1], [4, 5, 6], [-1, 0, -1], [0, -1, 1], turns=turns)])
    assert batch.temperatures.tolist() == [[1, 0.5, 1, 2]]
    assert batch.inexact.bool().tolist() == [[False, False, False, True]]


@pytest.mark.parametrize("spread", [0.02, 0.15])
@pytest.mark.parametrize("kind", ["bloom", "mamba"])
def test_a_model_that_cannot_keep_packed_samples_apart_is_refused(kind, spread):
    model = tiny.make_model(0, kind, initializer_range=spread, init_std=spread)
    with pytest.raises(InputError, match="use padded_batch"):
        token_logprobs(model, packed_batch([GOOD, GOOD]))


def test_neither_dropout_nor_bf16_passes_for_a_leak():
    model = tiny.make_model(0, "gpt2", resid_pdrop=0.5).bfloat16().train()
    assert token_logprobs(model, packed_batch([GOOD, GOOD])).count_nonzero() == 4 and model.training


@pytest.mark.parametrize(
    ("trajectories", "options", "message"),
    [
        ([], {}, "at least one"),
        ([[GOOD]], {}, "item 0 is a list"),
        ([GOOD, replace(GOOD, logprobs=[-1.0])], {}, "trajectory 1.*length"),
        ([replace(GOOD, prompt_ids=[])], {}, "no prompt"),
        ([GOOD], {"pad_id": None}, "pad_id"),
        ([GOOD], {"multiple_of": 0}, "multiple_of"),
    ],
)
def test_bad_input_is_named(trajectories, options, message):
    with pytest.raises(InputError, match=message):
        padded_batch(trajectories, **options)
