"""After any mix of updates, two bfloat16 engines of two ranks hold the very bits of a cold load."""

import os
import random
import signal
from pathlib import Path

import pytest
import ray
import torch
from safetensors.torch import load_file

from rollout import Sampling, SyncError
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from rollout.engine.worker.drills import LOAD_FAULTS
from rollout.weights import kept_copy
from tests import tiny, trainer_process, trainers
from tests.gpu.rig import same_bits
from tests.rig import Rig, prompts
from tests.trainer_process import damage, midway
from tests.waiting import until
from trainer_bridge import TrainerBridge

pytestmark = pytest.mark.xdist_group("exact")
SHAPE = {"kind": "qwen3_moe", "num_experts": 5, "vocab_size": 333}  # two ranks split neither evenly


def original():
    return tiny.make_model(0, **SHAPE).bfloat16()


def nudge(model, seed, share=0.01):
    """Doing it again with the same seed undoes it."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data.view(torch.int16).bitwise_xor_(torch.rand(weight.shape, generator=generator) < share)
    return model


def is_delta(report):
    return report.sent_bytes < report.nbytes / 10


class Exact(Rig):
    def __init__(self, folder):
        self.folder = folder
        settings = {"tensor_parallel": 2, "engines": 2, "dtype": "bfloat16"}
        patient = {"sync": {"keep_dir": str(folder), "timeout_s": 60, "hold_timeout_s": 5}}
        super().__init__(tiny.save_model(folder / "model", **SHAPE), name="exact", **settings, **patient)
        self.cold = self.parameters()[0]
        self.digest = self.sync(original()).digest

    def parameters(self):
        """Each engine's, as vLLM itself saves them."""

        async def save(updater, folder):
            os.makedirs(path := f"{folder}/{updater._id}", exist_ok=True)
            await updater._loader._llm.collective_rpc("save_sharded_state", args=(path,))
            return path

        self.wait_until_serving()
        calls = service_info(self.client).controller.on_engines(EngineActor.update, save, (self.folder,), {})
        return [
            {
                (file.name, name): t.clone()
                for file in Path(path).iterdir()
                for name, t in load_file(file).items()
            }
            for path in ray.get(calls)
        ]

    def is_cold(self):
        engines = self.parameters()
        assert len(engines) == 2 and len(self.cold) > 30
        return all(same_bits(held[key], self.cold[key]) for held in engines for key in self.cold)

    def damage_kept_copy(self):
        until(lambda: self.client.status().kept)
        for path in self.folder.rglob("*.weights"):
            with path.open("r+b") as file:
                file.seek(kept_copy.DATA_START)
                file.write(b"damaged!")

    def kill(self, count):
        victims = self.client.status().engines[:count]
        for engine in victims:
            os.kill(engine.pid, signal.SIGKILL)
        until(lambda: not {e.id for e in victims} & {e.id for e in self.client.status().engines})


@pytest.fixture(scope="module")
def exact(ray_cluster, tmp_path_factory):
    with Exact(tmp_path_factory.mktemp("exact")) as rig:
        yield rig


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_pushes_ends_in_the_bits_and_the_digest_of_a_cold_load(exact, seed):
    rng, model = random.Random(seed), original()
    steps = [(rng.getrandbits(32), share) for share in (0.001, 0.01, 0.01, 0.5)]
    with TrainerBridge(exact.client, model) as bridge:
        assert not is_delta(bridge.sync())  # a new bridge has no base
        for step in steps:
            nudge(model, *step)
            assert is_delta(bridge.sync(mode=rng.choice(["direct", "staged"]))) == (step[1] < 0.5)
        assert not exact.is_cold()
        for step in rng.sample(steps, len(steps)):
            nudge(model, *step)
            report = bridge.sync(rolling=rng.random() < 0.5, clear_cache=rng.random() < 0.5)
    assert report.digest == exact.digest and exact.is_cold()


def test_requests_carry_on_under_a_delta_and_an_unchanged_model_sends_nothing(exact):
    model = nudge(original(), 1)
    with TrainerBridge(exact.client, model) as bridge:
        exact.weights[old := bridge.sync().version] = nudge(original(), 1).float()
        job = exact.hold(prompts(4))
        nudge(model, 1)
        assert is_delta(bridge.sync())
        exact.weights[old + 1] = original().float()
        exact.client.resume()
        assert all(set(t.versions) == {old, old + 1} for t in job.result())
        assert bridge.sync().sent_bytes == 0 and not is_delta(bridge.sync(delta=False))
    assert exact.is_cold()


@pytest.mark.slow
@pytest.mark.parametrize("fault", LOAD_FAULTS)
def test_a_spoiled_load_on_one_rank_or_all_is_found_and_mended_to_the_bit(exact, fault):
    model, failures = nudge(original(), 9), exact.total("read_back_failures")
    with TrainerBridge(exact.client, model) as bridge:
        bridge.sync()
        handle = min(exact.handles().items())[1]
        ray.get(handle.drill_load.remote(fault))
        nudge(model, 9)
        report = bridge.sync()
    assert is_delta(report) and ray.get(handle.drill_load.remote(None))
    until(lambda: exact.total("read_back_failures") == failures + 1)
    until(lambda: f"version {report.version} failed read-back" in (exact.client.status().last_failure or ""))
    assert exact.is_cold()
    samples = exact.client.generate(prompts(4), Sampling(max_tokens=4))
    assert [t.digests for t in samples] == [{report.version: exact.digest}] * 4


def test_a_delta_against_the_wrong_base_falls_back_to_a_full_push(exact):
    model = nudge(original(), 2)
    with TrainerBridge(exact.client, model) as bridge:
        bridge.sync()
        bridge._target.sync_client._weight_sender.base.sums[0] += 1
        nudge(model, 2)
        report = bridge.sync()
    assert not is_delta(report) and report.digest == exact.digest and exact.is_cold()


def test_a_damaged_delta_falls_back_and_a_failed_push_leaves_no_base(exact):
    model, damaging = nudge(original(), 3), [True]
    with TrainerBridge(exact.client, model) as bridge:
        midway(bridge, lambda data: damage(data) if damaging and damaging.pop() else None)
        with pytest.raises(SyncError, match="checksum"):
            bridge.sync()
        exact.wait_until_serving()
        assert not is_delta(bridge.sync())
        nudge(model, 3)
        damaging.append(True)
        report = bridge.sync()
    assert not damaging and not is_delta(report) and report.digest == exact.digest and exact.is_cold()


@pytest.mark.slow
def test_two_sharded_ranks_gather_nothing_and_give_the_same_digest(exact, tmp_path):
    exact.sync(nudge(original(), 4, 0.5))
    arguments = tmp_path / "rendezvous", push_shards
    ranks = [trainer_process.start(trainer_process.as_rank, "exact", rank, *arguments) for rank in (0, 1)]
    try:
        (full, delta), other = (pipe.recv() for _, pipe in ranks)
    finally:
        for process, _ in ranks:
            process.join(60)
            process.kill()
    assert (full, delta) == other and (is_delta(full), is_delta(delta)) == (False, True)
    assert full.sent_bytes < 1.1 * full.nbytes and delta.digest == exact.digest and exact.is_cold()


def push_shards(client, group):
    model = trainers.fsdp2(original())
    torch.distributed.tensor.DTensor.full_tensor = torch.distributed.tensor.DTensor.redistribute = None
    with TrainerBridge(client, model, group=group) as bridge:

        def push():
            for weight in model.parameters():
                weight.data.to_local().view(torch.int16).view(-1)[::100] ^= 1
            return bridge.sync()

        return push(), push()


@pytest.mark.slow
def test_a_new_engine_gets_its_shards_from_a_peer_when_the_kept_copy_is_damaged(exact):
    model = original()
    with TrainerBridge(exact.client, model) as bridge:
        bridge.sync()
        exact.damage_kept_copy()
        exact.kill(1)
        assert exact.is_cold()
        nudge(model, 5)
        assert is_delta(bridge.sync())  # what it was lent is a base too
        nudge(model, 5)
        assert bridge.sync().digest == exact.digest and exact.is_cold()


@pytest.mark.slow
def test_a_direct_push_that_fails_on_every_engine_is_undone_from_the_kept_copy_of_a_delta(exact):
    model = nudge(original(), 6)
    with TrainerBridge(exact.client, model) as bridge:
        bridge.sync()
        nudge(model, 6)
        assert is_delta(bridge.sync())
    with (
        TrainerBridge(exact.client, nudge(model, 7, 0.5)) as bridge,
        pytest.raises(SyncError, match="checksum"),
    ):
        midway(bridge, damage)
        bridge.sync(mode="direct")
    assert exact.is_cold()


@pytest.mark.slow
def test_with_no_copy_left_the_status_and_the_errors_say_so_and_a_sync_mends_it(exact):
    exact.sync(original())
    exact.damage_kept_copy()
    with (
        TrainerBridge(exact.client, nudge(original(), 8)) as bridge,
        pytest.raises(SyncError, match="checksum"),
    ):
        midway(bridge, damage)
        bridge.sync(mode="direct")
    for sample in exact.client.generate(prompts(2)):
        assert "no engine holds version" in sample.error and "it is damaged" in sample.error
    status = exact.client.status()
    assert not status.kept and "does not match its checksum" in status.last_failure
    exact.sync(original())
    assert exact.is_cold() and exact.client.status().kept
