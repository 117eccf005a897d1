"""Routed experts without an engine: the log of a sample's rows, the tree of turns, and replay in each family."""

import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers

from rollout import InputError, Sampling, Trajectory
from rollout.alignment import audit
from rollout.client.tree import Node, Tree
from rollout.models.routers import replaying, routers_of
from rollout.protocol.expert_log import RoutingLog, apply
from tests import tiny
from tests.families import FAMILIES
from trainer_bridge import padded_batch, replay_routing, token_logprobs

MIXTURES = [name for name, family in FAMILIES.items() if "experts" in str(family.settings)]


def seen_by(sample, index):
    changes = [change for change in sample.rerouted if change.index <= index]
    return apply(sample.routed_experts, changes)[: len(sample.prompt_ids) + index]


@pytest.mark.parametrize("seed", range(60))
def test_every_token_of_every_branch_keeps_the_routing_that_it_saw(seed, monkeypatch):
    monkeypatch.setattr("rollout.protocol.expert_log._SPLIT_BYTES", [1, 4, 1024][seed % 3])
    rng, tree, truth = np.random.default_rng(seed), Tree(), {}
    nodes = [(Node.root([1, 2, 3]), np.empty((0, 2, 1), np.uint8))]
    for _ in range(8):
        parent, view = nodes[rng.integers(len(nodes))]
        observed, log, tokens = [0] * rng.integers(3), RoutingLog(parent.routing), []
        context = parent.ids() + observed
        for index in range(rng.integers(1, 5)):
            again = index == 0 or rng.random() < 0.3
            kept = rng.integers(len(view) + 1) if again else len(view)
            fresh = rng.integers(2, size=(len(context) + index - kept, 2, 1), dtype=np.uint8)
            view = np.concatenate([view[:kept], fresh])
            start = kept if not again else 0 if index else rng.integers(kept + 1)
            log.write(index, start, view[start:])
            tokens.append(token := 100 + len(truth))
            truth[token] = view
        turn = Trajectory(context, tokens, [-1.0] * len(tokens), [0] * len(tokens))
        turn.routed_experts, turn.rerouted = log.first(), log.rerouted
        nodes.append((tree.add(parent, observed, turn, None, "retry"), view))
        assert all(np.array_equal(seen_by(turn, i), truth[token]) for i, token in enumerate(tokens))
    checked = 0
    for sample in tree.trajectories(Trajectory([], [], [], [])):
        for index in np.flatnonzero(sample.loss_mask):
            right = truth[sample.token_ids[index]]
            assert np.array_equal(seen_by(sample, index), right)
            assert np.array_equal(sample.routed_experts[len(right) - 1], right[-1])
            checked += 1
    assert checked == len(truth)


def test_only_the_changed_rows_are_stored():
    log, rows = RoutingLog(), np.zeros((1000, 48, 8), np.uint8)
    log.write(0, 0, rows)
    (rows := rows.copy())[[3, 4, 900], 7] = 1
    log.write(1, 0, rows)
    assert [(change.start, len(change.experts)) for change in log.rerouted] == [(3, 2), (900, 1)]


def test_a_log_with_a_gap_gives_nothing():
    log, rows = RoutingLog(), np.zeros((3, 2, 1), np.uint8)
    log.write(0, 0, rows)
    log.write(1, 4, rows)
    assert log.first() is None


def experts_given(model, ids):
    """What each layer's experts module is called with."""
    found, blocks = [], [m for m in model.modules() if "experts" in m._modules]
    hooks = [b.experts.register_forward_pre_hook(lambda _, args: found.append(args[1])) for b in blocks]
    logits = model(input_ids=ids, use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(found, 1)


@pytest.mark.parametrize("name", MIXTURES)
def test_each_family_follows_the_given_experts_and_weights_them_by_its_own_rule(tmp_path, name):
    family, ids = FAMILIES[name], torch.arange(4, 16).view(2, 6)
    kind = getattr(transformers, family.architecture)
    model = kind.from_pretrained(family.save(tmp_path, 0), dtype=torch.float32)
    logits, own = experts_given(model, ids)
    with replaying(model, own.sort().values, strays := torch.zeros(12, dtype=torch.long)):
        torch.testing.assert_close(experts_given(model, ids)[0], logits)
    assert not strays.any()
    others = (own + 1) % 4
    others[:, :, 1], others[0] = (others[:, :, 0] + 1) % 4, -1
    with replaying(model, others, strays):
        changed, used = experts_given(model, ids)
    assert used[1:].equal(others[1:]) and used[0].equal(own[0]) and strays[1:].any()
    changed.sum().backward()
    assert all(router.weight.grad.abs().sum() > 0 for router in routers_of(model))
    assert experts_given(model, ids)[0].equal(logits)


def computed(model, views, length=24):
    """A sample whose tokens from each index in `views` were computed through that routing."""
    ids, logprobs, log = random.Random(0).choices(range(4, 300), k=8 + length), [], RoutingLog()
    for index in range(length):
        view = views[max(at for at in views if at <= index)][: 8 + index]
        with replaying(model, torch.from_numpy(view).long()), torch.no_grad():
            logits = model(torch.tensor([ids[: 8 + index]])).logits[0, -1]
        logprobs.append(logits.log_softmax(-1)[ids[8 + index]].item())
        log.write(index, 0, view)
    routing = {"routed_experts": log.first()(), "rerouted": log.rerouted}
    return Trajectory(
        ids[:8], ids[8:], logprobs, [0] * length, sampling=Sampling(max_tokens=length), **routing
    )


@pytest.fixture(scope="module")
def model():
    return tiny.make_model(0, "qwen3_moe", num_experts=8, norm_topk_prob=True)


@pytest.fixture(scope="module")
def own(model):
    ids = random.Random(0).choices(range(4, 300), k=32)
    return experts_given(model, torch.tensor([ids]))[1].sort().values.numpy().astype(np.uint8)


def test_the_audit_follows_each_change_of_routing_within_a_version(model, own):
    views = {0: own, 6: own.copy(), 12: own.copy(), 18: own.copy()}
    for index, position in ((6, 12), (12, 3), (18, 22)):
        views[index][position, 0] = np.sort((own[position, 0] + 3) % 8)
    sample = computed(model, views)
    assert [change.index for change in sample.rerouted] == [6, 12, 18]
    report = audit([sample], {0: model}, draws=False)
    assert report.ok and report.max_error < 1e-4 and report.checked_tokens == 24
    assert audit([dataclasses.replace(sample, rerouted=[])], {0: model}, draws=False).findings[0].index == 6


def test_replay_does_not_excuse_an_engine_that_picks_the_wrong_experts(model, own):
    (finding,) = audit([computed(model, {0: np.sort((own + 1) % 8)})], {0: model}, draws=False).findings
    assert "routed experts are not those that version 0 picks" in finding.detail


def test_a_lost_token_is_still_named_under_replay(model, own):
    sample = computed(model, {0: own})
    for column in (sample.token_ids, sample.logprobs, sample.versions, sample.loss_mask):
        del column[10]
    sample.finish_reason = "aborted"
    (finding,) = audit([sample], {0: model}, draws=False).findings
    assert (finding.index, finding.kind) == (10, "lost")


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_replays_the_same_routing(own, reentrant):
    gradients = []
    for checkpointing in (False, True):
        model = tiny.make_model(0, "qwen3_moe", num_experts=8, norm_topk_prob=True).train()
        batch = padded_batch([computed(model, {0: np.sort((own + 1) % 8)}, length=4)])
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with replay_routing(model, batch):
            (logprobs := token_logprobs(model, batch)).sum().backward()
        torch.testing.assert_close(logprobs, batch.logprobs, atol=1e-4, rtol=0)
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_routing_that_does_not_fit_is_refused_by_its_cause(model, own):
    sample = computed(model, {0: own}, length=4)
    batch = padded_batch([sample])
    with (
        pytest.raises(InputError, match="is for 12 tokens, and the model was given 24"),
        replay_routing(model, batch),
    ):
        token_logprobs(model, padded_batch([sample, sample]))
    with pytest.raises(InputError, match="2 layers of experts, and the model has 0"):
        replay_routing(tiny.make_model(), batch).__enter__()
    with pytest.raises(InputError, match="has no routed_experts"):
        replay_routing(model, padded_batch([dataclasses.replace(sample, routed_experts=None)])).__enter__()
    torch.testing.assert_close(token_logprobs(model, batch), batch.logprobs, atol=1e-4, rtol=0)
