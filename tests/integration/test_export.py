"""Syncs from an export, and from trainers that flatten their parameters, in one process and on two real ranks."""

import copy
import itertools
import sys
import time
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist

from rollout import RolloutError, WeightsError
from rollout.sources.flat import FlatShard
from rollout.weights.transports.sender import SenderEndpoint
from tests import tiny, trainer_process, trainers
from tests.rig import fresh_model, prompts
from tests.trainer_process import damage, midway
from tests.trainers import export_of
from tests.unit.test_tree_batch import sample_of
from trainer_bridge import TrainerBridge, export_pass, token_logprobs, tree_batch

UP = "model.layers.1.mlp.up_proj.weight"
both_modes = pytest.mark.parametrize("mode", ["direct", "staged"])


def nudge(model):
    for weight in model.parameters():
        (weight.data.to_local() if hasattr(weight, "to_local") else weight.data).view(-1)[::97] += 0.01


def is_delta(report):
    return report.sent_bytes < report.nbytes / 5


def counted(export, calls):
    def call():
        calls.append(None)
        return export()

    return call


@both_modes
@pytest.mark.parametrize("order", ["own", "shuffled", "shuffled anew"])
def test_an_export_syncs_as_its_module_does(rig, tmp_path, order, mode):
    seed = {"own": None, "shuffled": 1, "shuffled anew": itertools.count().__next__}[order]
    model, calls, job = fresh_model(), [], rig.hold(prompts(4))
    with TrainerBridge(rig.client, counted(export_of(model, seed), calls)) as bridge:
        assert not calls
        for change, delta in ((lambda _: None, False), (nudge, True), (lambda _: None, True)):
            change(model)
            report = bridge.sync(mode=mode, clear_cache=True)
            assert is_delta(report) == delta
        model.load_state_dict(fresh_model().state_dict())
        report = bridge.sync(mode=mode)
        assert not is_delta(report) and len(calls) == 4
        bridge.snapshot(tmp_path / "snapshot")
    rig.weights[report.version] = tmp_path / "snapshot"
    rig.client.resume()
    rig.assert_sound(job.result())
    rig.assert_serves(report.version)
    assert rig.sync(model).digest == report.digest


def test_it_sends_as_it_reads_and_holds_a_tensor_or_two(rig, monkeypatch):
    model, alive, most, posted_before_the_last = fresh_model(), weakref.WeakSet(), [], []
    posts, post = [], SenderEndpoint.post
    monkeypatch.setattr(SenderEndpoint, "post", lambda *args: posts.append(None) or post(*args))

    def export():
        posts.clear()
        for name, weight in model.named_parameters():
            alive.add((tensor := weight.detach().clone()).untyped_storage())
            most.append(len(alive))
            posted = len(posts)
            yield name, tensor
        posted_before_the_last.append(posted / 2)  # to each of two engines

    with TrainerBridge(rig.client, export) as bridge:
        bridge.sync()
        report = bridge.sync(mode="staged", delta=False)
    assert 1 <= max(most) <= 3
    assert posted_before_the_last[1] >= len(posts) / 2 - 2 > 5
    rig.weights[report.version] = model
    rig.assert_serves(report.version)


def spoiled(pairs, fault):
    for name, tensor in pairs:
        if name != UP or fault is None:
            yield name, tensor
        elif fault == "repeats":
            yield from [(name, tensor)] * 2
        elif fault == "has a NaN":
            yield name, tensor.index_fill(0, torch.tensor(len(tensor) - 1), torch.nan)
        elif fault == "raises":
            raise MemoryError("no room")
        elif fault == "stops":
            return
    if fault == "raises at its end":
        raise MemoryError("no room")


FAULTS = {
    "skips": f"missing tensors: {UP}",
    "stops": "missing tensors: model",
    "repeats": f"repeated tensors: {UP}",
    "has a NaN": f"{UP} holds NaN",
    "raises": "the export failed: MemoryError: no room",
    "raises at its end": "the export failed: MemoryError: no room",
}


@both_modes
def test_a_faulty_export_commits_nothing_at_its_first_sync_or_a_later_one(rig, mode):
    model, fault = fresh_model(), None
    pids = [engine.pid for engine in rig.client.status().engines]
    with TrainerBridge(rig.client, lambda: spoiled(model.state_dict().items(), fault)) as bridge:
        for number, (name, message) in enumerate(FAULTS.items()):
            fault = None
            version = bridge.sync(mode=mode).version
            rig.weights[version], fault = copy.deepcopy(model), name
            nudge(model) if number % 2 else model.load_state_dict(fresh_model().state_dict())
            for _ in range(2):
                with pytest.raises(WeightsError, match=message):
                    bridge.sync(mode=mode)
            rig.assert_serves(version)
    assert [engine.pid for engine in rig.client.status().engines] == pids


def test_a_refused_delta_is_sent_in_full_without_a_second_call(rig):
    model, calls, damaging = fresh_model(), [], []
    with TrainerBridge(rig.client, counted(export_of(model, 0), calls)) as bridge:
        midway(bridge, lambda data: damage(data) if damaging and damaging.pop() else None)
        bridge.sync()
        nudge(model)
        damaging.append(True)
        report = bridge.sync()
    assert not damaging and not is_delta(report) and len(calls) == 2
    rig.weights[report.version] = model
    rig.assert_serves(report.version)


def test_an_iterator_in_the_place_of_its_function_is_refused(rig):
    with pytest.raises(WeightsError, match="a function that returns a new iterator"):
        rig.sync(fresh_model().named_parameters())


def outcome(call):
    try:
        return call()
    except RolloutError as error:
        return str(error)


def export_on_two_ranks(folder, client, group):
    export_pass._VOTE_WAIT_S = 0.5
    model, fault, culprit, seen = trainers.fsdp2(trainers.make_model(300)), None, 0, {}

    def export():
        gathered = ((name, weight.full_tensor()) for name, weight in reversed(model.state_dict().items()))
        return spoiled(gathered, fault if dist.get_rank() == culprit else None)

    with TrainerBridge(client, export, group=group) as bridge:
        seen["full"] = bridge.sync()
        nudge(model)
        seen["delta"] = bridge.sync(mode="direct")
        bridge.snapshot(folder)
        for culprit, name in itertools.product((0, 1), FAULTS):
            fault = None
            bridge.sync()
            fault = name
            seen[culprit, name] = [outcome(bridge.sync), outcome(bridge.sync)]
        fault = None
        seen["last"] = bridge.sync()
    with TrainerBridge(client, model.state_dict, group=group) as bridge:
        seen["shards"] = bridge.sync()

    def deserted():
        for name, weight in model.state_dict().items():
            if name == UP and dist.get_rank() == 1:
                raise MemoryError("no room")
            yield name, weight.full_tensor()

    export_pass._GRACE_S, began = 1, time.monotonic()
    with TrainerBridge(client, deserted, group=group) as bridge:
        seen["deserted"] = outcome(bridge.sync), time.monotonic() - began < 60
    dist.barrier = lambda: None  # the trainer's group is gone
    return seen


def test_two_ranks_each_send_a_share_and_fail_alike(rig, tmp_path):
    work = partial(export_on_two_ranks, tmp_path / "snapshot")
    seen, other = trainer_process.on_two_ranks("shared", tmp_path / "rendezvous", work)
    assert seen == other
    assert (is_delta(seen["full"]), is_delta(seen["delta"])) == (False, True)
    for culprit, (name, message) in itertools.product((0, 1), FAULTS.items()):
        for error in seen[culprit, name]:
            assert message in error or (name == "has a NaN" and f"has another {UP}" in error), error
            assert "aborted" not in error
    error, is_prompt = seen["deserted"]
    assert "trainer rank 1: the export failed: MemoryError" in error and "aborted" in error and is_prompt
    assert rig.client.version == seen["shards"].version == seen["last"].version + 1
    rig.weights[rig.client.version] = tmp_path / "snapshot"
    rig.assert_serves(rig.client.version)
    assert seen["delta"].digest == seen["last"].digest == seen["shards"].digest
    assert seen["full"].digest == rig.sync(trainers.make_model(300)).digest


def train_and_sync(wrap, client, group):
    """After each step, the report, and the weights as the library itself gathers them."""
    model, step, whole = wrap(trainers.make_model(301).train())
    gathers, gather, seen = [], FlatShard.full_tensor, []
    FlatShard.full_tensor = lambda self: gathers.append(None) or gather(self)
    with TrainerBridge(client, model, group=group) as bridge:
        for number in range(2):
            step(torch.randint(4, 200, (2, 16), generator=torch.Generator().manual_seed(number)))
            seen.append((bridge.sync(), {name: each.float().numpy() for name, each in whole().items()}))
    assert not gathers
    with TrainerBridge(client, model, group=group, transform=iter) as bridge:
        seen.append((bridge.sync(), seen[-1][1]))
    assert gathers
    return seen


def assert_synced(rig, ranks):
    assert [report for report, _ in ranks[0]] == [report for report, _ in ranks[1]]
    models = [tiny.make_model() for _ in ranks[0]]
    for model, (_, weights) in zip(models, ranks[0], strict=True):
        model.load_state_dict({name: torch.from_numpy(each) for name, each in weights.items()})
    rig.weights[rig.client.version] = models[-1]
    rig.assert_serves(rig.client.version)
    digests = [report.digest for report, _ in ranks[0]]
    assert digests == [rig.sync(model).digest for model in models] and digests[0] != digests[1]


def under_fsdp1(own_parameters, model):
    model = trainers.fsdp1(model, use_orig_params=own_parameters)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(ids):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def whole():
        with model.summon_full_params(model, writeback=False):
            return {
                name: each.detach().clone() for name, each in model.named_parameters(remove_duplicate=False)
            }

    return model, step, whole


@pytest.mark.parametrize("own_parameters", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_fsdp1_sends_its_shards_as_they_are(rig, tmp_path, own_parameters):
    work = partial(train_and_sync, partial(under_fsdp1, own_parameters))
    assert_synced(rig, trainer_process.on_two_ranks("shared", tmp_path / "rendezvous", work))


def under_zero3(bfloat16, model):
    twin, engine = copy.deepcopy(model), trainers.zero3(model, bfloat16)

    def step(ids):
        batch = tree_batch([sample_of([4, 5, 6, *row], 3) for row in ids.tolist()])
        twin.load_state_dict(whole())
        wanted = torch.autograd.grad(token_logprobs(twin, batch).sum(), list(twin.parameters()))
        engine.backward(token_logprobs(engine, batch).sum())
        found = map(sys.modules["deepspeed"].utils.safe_get_full_grad, model.parameters())
        for ours, theirs in zip(found, wanted, strict=True):
            assert (ours - theirs).norm() < (0.2 if bfloat16 else 1e-3) * theirs.norm()
        engine.step()

    def whole():
        with sys.modules["deepspeed"].zero.GatheredParameters(list(model.parameters())):
            return {
                name: each.detach().clone() for name, each in model.named_parameters(remove_duplicate=False)
            }

    return engine, step, whole


@pytest.mark.slow
@pytest.mark.skipif(not trainers.DEEPSPEED.exists(), reason="`make test-all` installs DeepSpeed")
@pytest.mark.parametrize("bfloat16", [False, True])
def test_zero3_sends_its_shards_as_they_are(rig, tmp_path, bfloat16):
    work = partial(train_and_sync, partial(under_zero3, bfloat16))
    assert_synced(rig, trainer_process.on_two_ranks("shared", tmp_path / "rendezvous", work))
