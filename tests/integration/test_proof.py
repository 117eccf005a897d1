"""Real engines give exact evidence of their versions, and each drill against it is caught."""

import pytest
import ray

from rollout import Sampling, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.engine.worker.drills import LOAD_FAULTS
from scheduler_ext import core_calls
from tests.rig import LONG, fresh_model, prompts
from trainer_bridge import TrainerBridge


def test_trajectories_carry_each_syncs_digest_and_a_snapshot_has_it_too(rig, tmp_path):
    first, job, model = rig.sync(), rig.hold(prompts(4)), fresh_model()
    with TrainerBridge(rig.client, model) as bridge:
        second = bridge.sync()
        bridge.snapshot(tmp_path / "snapshot")
    rig.weights[second.version] = model
    rig.client.resume()
    save_trajectories(tmp_path / "run.parquet", job.result())

    samples = load_trajectories(tmp_path / "run.parquet")
    assert [t.digests for t in samples] == [{each.version: each.digest for each in (first, second)}] * 4
    report = audit(samples, rig.weights | {second.version: tmp_path / "snapshot"})
    assert report.ok and set(report.stamps.values()) == {"digests"}
    assert "draws replayed from their seeds" in report.summary()


@pytest.mark.parametrize(
    ("fault", "mode"), list(zip(LOAD_FAULTS, ["staged", "direct", "direct", "staged"], strict=True))
)
def test_an_engine_whose_load_is_spoiled_delivers_none_of_it_and_is_restored(rig, fault, mode):
    old, failures = rig.client.version, rig.total("read_back_failures")
    pids, (victim, handle) = [e.pid for e in rig.client.status().engines], min(rig.handles().items())
    job = rig.hold(prompts(4), Sampling(max_tokens=400, ignore_eos=True))
    ray.get(handle.drill_load.remote(fault))
    rig.client.resume()  # so that the spoiled weights get to sample
    rig.sync(mode=mode)

    samples = job.result()
    assert ray.get(handle.drill_load.remote(None)) and rig.total("read_back_failures") == failures + 1
    assert all(set(t.versions) == {old, old + 1} for t in samples)
    rig.assert_sound(samples)
    rig.assert_serves(old + 1)
    status = rig.client.status()
    assert victim in status.last_failure and "failed read-back" in status.last_failure
    assert [engine.pid for engine in status.engines] == pids


def test_a_stamp_that_moves_early_fails_the_ledger_at_that_token(rig):
    old, job = rig.client.version, rig.hold(prompts(4))
    rig.drill(core_calls.rollout_arm, "early-stamp")
    try:
        rig.step()
        rig.sync()
    finally:
        rig.drill(core_calls.rollout_arm, None)
    rig.client.resume()
    struck = [t for t in job.result() if t.error]
    assert struck and all(f"the worker had version {old}" in t.error for t in struck)
    assert all(t.ledger_index == t.versions.index(old + 1) for t in struck)
    rig.assert_sound([t for t in job.result() if not t.error] + rig.client.generate(prompts(2), LONG))


def test_a_model_that_is_fed_another_token_fails_the_ledger(rig):
    job = rig.hold(prompts(4))
    rig.drill(core_calls.rollout_arm, "accepted-count-race")
    try:
        rig.client.resume()
        samples = job.result()
    finally:
        rig.drill(core_calls.rollout_arm, None)
    struck = [t for t in samples if t.error]
    assert len(struck) == 2 and all("the model was fed id" in t.error for t in struck)  # one on each engine
    report = audit(struck, rig.weights)
    assert report.failed("rescore") == report.failed("ledger") == {0, 1}
    assert all(finding.index == struck[finding.trajectory].ledger_index for finding in report.findings)
    rig.assert_sound([t for t in samples if not t.error])
