"""Checkpoint folders on two real engines: through a bridge, and through `rollout push`."""

import os
import signal
import sys

import pytest
import ray
import torch

from rollout import SyncError, cli
from rollout.client.client import service_info
from tests import trainer_process
from tests.integration.test_lost_state import restart_controller
from tests.rig import fresh_model, prompts
from tests.trainers import KINDS
from tests.waiting import until
from trainer_bridge import TrainerBridge


@pytest.fixture
def folder(tmp_path):
    fresh_model().save_pretrained(tmp_path / "checkpoint", max_shard_size="100KB")
    return tmp_path / "checkpoint"


@pytest.fixture
def push(rig, monkeypatch, capsys):
    """Run the command, and return its exit code and output. No earlier test's bridge is in its way."""
    TrainerBridge(rig.client, {}).close()

    def push(folder, *options):
        place = "--name", rig.config.name, "--address", ray.get_runtime_context().gcs_address
        monkeypatch.setattr(sys, "argv", ["rollout", "push", *map(str, (folder, *options, *place))])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        if stop.value.code == 0:
            rig.weights[rig.client.version] = folder
        return stop.value.code, "".join(capsys.readouterr())

    return push


def test_a_bridge_pushes_what_the_folder_holds_at_each_sync(rig, tmp_path):
    with TrainerBridge(rig.client, tmp_path) as bridge:
        for dtype, mode in [(torch.float32, "staged"), (torch.bfloat16, "direct")]:
            model = fresh_model().to(dtype)
            model.save_pretrained(tmp_path, max_shard_size="100KB")
            report = bridge.sync(mode=mode)
            rig.weights[report.version] = fresh_model()
            rig.weights[report.version].load_state_dict(model.state_dict())
            rig.assert_serves(report.version)
    assert report.merge_loss is None and report.digest == rig.sync(rig.weights[report.version]).digest


def test_a_snapshot_of_lora_with_trainable_tokens_is_pushed_with_the_same_digest(rig, tmp_path):
    trainer = KINDS["lora_tokens"](seed=56)
    with TrainerBridge(rig.client, trainer.model) as bridge:
        report = bridge.sync()
        bridge.snapshot(tmp_path)
    rig.weights[report.version] = trainer.reference
    rig.assert_serves(report.version)
    assert report.merge_loss == 0  # these engines run in float32
    assert rig.sync(str(tmp_path), trainer.reference).digest == report.digest


def test_the_command_pushes_under_running_requests_and_does_not_block_the_next(rig, push, folder):
    old, job = rig.client.version, rig.hold(prompts(4))
    code, output = push(folder, "--step", 41)
    status = rig.client.status()
    assert (code, status.version, status.step) == (0, old + 1, 41)
    assert f"version {old + 1} (step 41), with digest {status.digest}" in output
    rig.client.resume()
    assert all(set(sample.versions) == {old, old + 1} for sample in job.result())
    rig.assert_sound(job.result())
    assert push(folder)[0] == 0


def test_only_a_forced_push_of_a_sound_folder_fences_out_a_live_trainer(rig, push, folder, tmp_path):
    broken = fresh_model()
    broken.model.norm.weight.data[-1] = float("nan")
    broken.save_pretrained(tmp_path / "nan")
    fresh_model(intermediate_size=32).save_pretrained(tmp_path / "other")
    model, version = fresh_model(), rig.client.version
    with TrainerBridge(rig.client, model) as bridge:
        for arguments, cause in [
            ([folder], f"a live trainer (pid {os.getpid()} on "),
            ([tmp_path / "absent", "--force"], "no such folder"),
            ([tmp_path / "other", "--force"], "has shape"),
            ([tmp_path / "nan", "--force"], "model.norm.weight holds a NaN"),
        ]:
            code, output = push(*arguments)
            assert code == 2 and cause in output
        assert bridge.sync().version == version + 1
        rig.weights[version + 1] = model
        assert push(folder, "--force")[0] == 0
        with pytest.raises(SyncError, match="fenced"):
            bridge.sync()
    rig.assert_serves(version + 2)


def test_a_service_that_takes_only_nccl_is_refused_before_any_fencing(rig, push, folder, monkeypatch):
    launch = service_info(rig.client).launch
    with TrainerBridge(rig.client, folder) as bridge:
        with monkeypatch.context() as patch:
            patch.setitem(vars(launch.config.sync), "transport", "nccl")
            code, output = push(folder, "--force")
        assert code == 2 and "sync.transport 'nccl'" in output
        rig.weights[bridge.sync().version] = folder


def test_closing_a_bridge_frees_the_service_only_if_it_was_the_latest(rig, push, folder):
    earlier, latest = TrainerBridge(rig.client, folder), TrainerBridge(rig.client, folder)
    earlier.close()
    assert push(folder)[0] == 2
    latest.close()
    assert push(folder)[0] == 0


def test_an_idle_or_frozen_trainer_blocks_across_a_controller_restart_until_it_is_killed(rig, push, folder):
    process, pipe = trainer_process.start(trainer_process.hold_a_bridge, rig.config.name, folder)
    try:
        assert pipe.recv() == "attached"
        os.kill(process.pid, signal.SIGSTOP)
        restart_controller(rig)
        code, output = push(folder)
        assert code == 2 and f"pid {process.pid} on " in output and "--force" in output
        os.kill(process.pid, signal.SIGCONT)
        pipe.send("sync")
        rig.weights[version := pipe.recv().version] = folder
    finally:
        process.kill()
        process.join()
    until(lambda: push(folder)[0] == 0, timeout=30)
    rig.assert_serves(version + 1)


def test_a_trainer_in_an_actor_blocks_until_it_is_killed_though_its_job_goes_on(rig, push, folder):
    @ray.remote(num_cpus=0)
    class Trainer:
        def attach(self, client, folder):
            self.bridge = TrainerBridge(client, folder)

    trainer = Trainer.remote()
    ray.get(trainer.attach.remote(rig.client, folder))
    assert push(folder)[0] == 2
    ray.kill(trainer)
    until(lambda: push(folder)[0] == 0, timeout=30)
