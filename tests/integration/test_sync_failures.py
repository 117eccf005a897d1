"""Syncs that break midway, with real processes. In each, no held request is lost and no engine restarts."""

import contextlib
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from rollout import SyncError, WeightsError
from rollout.client.client import service_info
from rollout.controller.state import BASE
from rollout.weights.transports import rendezvous
from tests import trainer_process, trainers
from tests.rig import LONG, fresh_model, prompts
from tests.trainer_process import damage, midway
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
    rig.assert_same_draws(samples, expected)
    assert {v for t in samples for v in t.versions} == {version} == {rig.client.version}
    rig.assert_sound(samples)
    rig.assert_serves(rig.sync().version)
    assert [engine.pid for engine in rig.client.status().engines] == pids


@contextlib.contextmanager
def missing_one(rig):
    """Around a sync that one engine misses: it gets the version from the other, and its requests carry on."""
    version, pids = rig.client.version, [engine.pid for engine in rig.client.status().engines]
    job = rig.hold(prompts(4))
    yield
    rig.client.resume()
    assert all(set(t.versions) == {version, version + 1} for t in job.result())
    rig.assert_sound(job.result())
    rig.assert_serves(version + 1)
    assert [engine.pid for engine in rig.client.status().engines] == pids


def sync_with(rig, mode, action):
    with TrainerBridge(rig.client, fresh_model()) as bridge, pytest.raises(SyncError) as caught:
        midway(bridge, action)
        bridge.sync(mode=mode)
    return caught.value


@both_modes
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_trainer_stops_in_mid_push(rig, mode, fate):
    def has_failed(actor):
        return actor._coordinator._syncs[BASE].outcome.done()

    process, controller = None, service_info(rig.client).controller
    try:
        with surviving(rig):
            process, pipe = trainer_process.start(
                trainer_process.push_and_signal_self, "shared", 9, mode, fate
            )
            assert pipe.recv() == "midway"
            pipe.send("go")
            if mode == "direct":  # half-written engines must stay put, even when a user says to resume
                rig.client.resume()
            until(lambda: ray.get(controller.actor.__ray_call__.remote(has_failed)))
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
        error = sync_with(rig, mode, damage)
        assert error.phase == "verify" and error.peer.startswith("engine-") and "checksum" in error.cause


def sabotage(actor):
    everyone = actor.updater._loader._all

    async def failing(phase, step, *args, **kwargs):
        if step.__name__ == "call_senders":  # the worker gets a call that makes it raise
            actor.updater._loader._all = everyone
            kwargs["nonsense"] = True
        return await everyone(phase, step, *args, **kwargs)

    actor.updater._loader._all = failing


@both_modes
def test_one_receiver_that_raises(rig, mode):
    with missing_one(rig):
        engine, handle = next(iter(rig.handles().items()))
        ray.get(handle.__ray_call__.remote(sabotage))
        assert rig.sync(mode=mode).lost_engines == (engine,)


def test_every_receiver_raises_and_is_blamed_for_it(rig):
    with surviving(rig):
        ray.get([handle.__ray_call__.remote(sabotage) for handle in rig.handles().values()])
        with pytest.raises(SyncError, match="nonsense") as caught:
            rig.sync()
        assert caught.value.peer in [f"{engine} rank 0" for engine in rig.handles()]


@both_modes
def test_a_peer_that_never_joins(rig, mode):
    def wake():
        until(lambda: rig.client.version > version)
        os.kill(absent.core_pid, signal.SIGCONT)

    with missing_one(rig), ThreadPoolExecutor() as pool:
        absent, version = rig.client.status().engines[1], rig.client.version
        os.kill(absent.core_pid, signal.SIGSTOP)
        pool.submit(wake)
        try:
            assert rig.sync(mode=mode).lost_engines == (absent.id,)
        finally:
            os.kill(absent.core_pid, signal.SIGCONT)


@both_modes
def test_a_busy_port(rig, mode, monkeypatch):
    with surviving(rig), socket.create_server(("127.0.0.1", 0)) as taken, monkeypatch.context() as patch:
        create = socket.create_server
        patch.setattr(socket, "create_server", lambda _, **options: create(taken.getsockname(), **options))
        with pytest.raises(SyncError, match=r"phase 'join' at the trainer.*in use"):
            rig.sync(mode=mode)


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_bridge_works_again_after_a_request_to_its_store_was_cut_short(rig, error, monkeypatch):
    receive, errors = rendezvous._receive, []

    def cut_short(line):
        if errors and threading.current_thread() is threading.main_thread():
            raise errors.pop()
        return receive(line)

    monkeypatch.setattr(rendezvous, "_receive", cut_short)
    with TrainerBridge(rig.client, model := fresh_model()) as bridge:
        version = bridge.sync().version
        errors.append(error)
        with pytest.raises(KeyboardInterrupt if error is KeyboardInterrupt else SyncError):
            bridge.sync()
        assert bridge.sync().version == version + 1
    rig.weights[version + 1] = rig.base = model
    rig.assert_serves(version + 1)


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
            (first, *_), (second, has_ray, children) = (pipe.recv() for _, pipe in ranks)
            assert first == second and first.transport == "shm"
            assert (has_ray, children) == (False, 0)  # a rank with no client starts no Ray of its own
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
