"""Syncs that break midway, with real processes. In each, no held request is lost and no engine restarts."""

import contextlib
import os
import signal
import socket

import pytest
import ray

from rollout import SyncError, WeightsError
from rollout.client.client import service_info
from rollout.controller.actor import Controller
from tests import trainer_process, trainers
from tests.rig import LONG, fresh_model, prompts
from tests.trainer_process import midway
from tests.waiting import until
from trainer_bridge import TrainerBridge

both_modes = pytest.mark.parametrize("mode", ["direct", "staged"])


@contextlib.contextmanager
def surviving(rig):
    """Around a failed sync: running requests end as if it had never been tried, and the next sync works."""
    version, pids = rig.client.version, [engine.pid for engine in rig.client.status().engines]
    expected = rig.client.generate(prompts(4), LONG)
    job = rig.hold(prompts(4))
    yield
    rig.client.resume()
    samples = job.result()
    assert [t.token_ids for t in samples] == [t.token_ids for t in expected]
    assert {v for t in samples for v in t.versions} == {version} == {rig.client.version}
    rig.assert_sound(samples)
    rig.assert_serves(rig.sync().version)
    assert [engine.pid for engine in rig.client.status().engines] == pids


def sync_with(rig, mode, action):
    with TrainerBridge(rig.client, fresh_model()) as bridge, pytest.raises(SyncError) as caught:
        midway(bridge, action)
        bridge.sync(mode=mode)
    return caught.value


@both_modes
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_trainer_stops_in_mid_push(rig, mode, fate):
    process = None
    try:
        with surviving(rig):
            process, pipe = trainer_process.start(
                trainer_process.push_and_signal_self, "shared", 9, mode, fate
            )
            assert pipe.recv() == "midway"
            revision = service_info(rig.client).controller.call(Controller.watch, None).revision
            pipe.send("go")
            if mode == "direct":  # half-written engines must stay put, even when a user says to resume
                rig.client.resume()
            until(
                lambda: (
                    service_info(rig.client).controller.call(Controller.watch, None).revision[1]
                    >= revision[1] + 3
                )
            )
        if fate == signal.SIGSTOP:
            version = rig.client.version
            os.kill(process.pid, signal.SIGCONT)
            assert isinstance(pipe.recv(), SyncError)
            rig.assert_serves(version)
    finally:
        if process:
            process.kill()
            process.join()


@both_modes
def test_a_corrupted_bucket(rig, mode):
    with surviving(rig):
        error = sync_with(rig, mode, lambda rest: ((name, tensor * 1.0001) for name, tensor in rest))
        assert error.phase == "verify" and error.peer.startswith("engine-") and "checksum" in error.cause


@both_modes
def test_a_receiver_that_raises(rig, mode):
    def sabotage(actor):
        everyone = actor.updater._loader._all

        async def failing(phase, step, *args, **kwargs):
            if step.__name__ in ("load", "stage"):  # the worker gets a call that makes it raise
                actor.updater._loader._all = everyone
                kwargs["nonsense"] = True
            return await everyone(phase, step, *args, **kwargs)

        actor.updater._loader._all = failing

    with surviving(rig):
        engine, handle = next(iter(rig.handles().items()))
        ray.get(handle.__ray_call__.remote(sabotage))
        with pytest.raises(SyncError, match="nonsense") as caught:
            rig.sync(mode=mode)
        assert caught.value.peer == f"{engine} rank 0"


@both_modes
def test_a_peer_that_never_joins(rig, mode):
    with surviving(rig):
        absent = rig.client.status().engines[1]
        os.kill(absent.core_pid, signal.SIGSTOP)
        try:
            with pytest.raises(SyncError) as caught:
                rig.sync(mode=mode)
        finally:
            os.kill(absent.core_pid, signal.SIGCONT)
        assert (caught.value.phase, caught.value.peer) == ("join", f"{absent.id} rank 0")


@both_modes
def test_a_busy_port(rig, mode, monkeypatch):
    with surviving(rig), socket.create_server(("127.0.0.1", 0)) as taken, monkeypatch.context() as patch:
        create = socket.create_server
        patch.setattr(socket, "create_server", lambda _, **options: create(taken.getsockname(), **options))
        with pytest.raises(SyncError, match=r"phase 'join' at the trainer.*in use"):
            rig.sync(mode=mode)


@both_modes
def test_a_second_bridge_in_mid_push(rig, mode):
    with surviving(rig):
        error = sync_with(rig, mode, lambda _: TrainerBridge(rig.client, fresh_model()).close())
        assert "newer bridge" in error.cause and error.peer == "the other bridge"


@both_modes
def test_the_controller_is_killed_in_mid_push(rig, mode):
    with surviving(rig):
        pid = rig.client.status().controller_pid

        def kill(_):
            os.kill(pid, signal.SIGKILL)
            until(lambda: rig.client.status().controller_pid != pid)

        assert sync_with(rig, mode, kill).peer == "the controller"
        assert rig.client.status().paused


def test_two_real_ranks_push_and_fail_alike(rig, tmp_path):
    kinds = ["ddp", "fsdp2", "fsdp2_nested", "fsdp2_lora"]
    arguments = tmp_path / "rendezvous", kinds, tmp_path / "snapshot"
    ranks = [
        trainer_process.start(trainer_process.push_as_rank, "shared", rank, *arguments) for rank in (0, 1)
    ]
    try:
        for seed, kind in enumerate(kinds, 200):
            first, second = (pipe.recv() for _, pipe in ranks)
            assert first == second
            unsharded = trainers.lora(seed, r=3) if "lora" in kind else trainers.plain(seed)
            for reference in (tmp_path / "snapshot", unsharded.reference):
                rig.weights[first.version] = reference
                rig.assert_serves(first.version)
            for _, pipe in ranks:
                pipe.send("next")
        errors = [pipe.recv() for _, pipe in ranks]
        assert all(
            isinstance(error, WeightsError) and "up_proj.weight holds NaN" in str(error) for error in errors
        )
        rig.assert_serves(first.version)
    finally:
        for process, _ in ranks:
            process.kill()
            process.join()
