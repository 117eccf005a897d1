"""What a long run must outlive, on real engines: dead and interrupted trainers, full disks, and removed folders."""

import concurrent.futures
import contextlib
import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import ray

from rollout import Sampling, ServiceError
from rollout.client.client import service_info
from rollout.common.processes import is_running
from rollout.controller.actor import Controller
from rollout.weights import kept_writer
from tests import tiny, vlms
from tests.integration.test_fp8 import WIDE
from tests.integration.test_images import chats, fresh
from tests.integration.test_large_engines import PATIENT
from tests.rig import LONG, Rig, fresh_model, prompts
from tests.waiting import until
from trainer_bridge import TrainerBridge
from trainer_bridge.sync import SyncSession

SHORT = Sampling(max_tokens=4, ignore_eos=True)


def kill_every_engine(rig):
    before = rig.client.status()
    for engine in before.engines:
        os.kill(engine.core_pid, signal.SIGKILL)
    until(lambda: not {e.id for e in rig.client.status().engines} & {e.id for e in before.engines})


def kept_paths(rig):
    async def paths(coordinator):
        return coordinator._fleet.state.committed.paths

    return service_info(rig.client).controller.call(Controller.coordinate, paths)


def test_a_colocated_step_waits_for_a_pinned_evaluation_and_the_next_one_for_the_wake(small_team):
    rig, client, pinned = small_team, small_team.client, threading.Event()

    def evaluate():
        with client.pin_version() as version:
            pinned.set()
            return version, client.generate(prompts(4), LONG, priority=1)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        first = pool.submit(evaluate)
        assert pinned.wait(60)
        client.sleep()
        second = pool.submit(evaluate)
        new = rig.sync().version
        client.wake()
        for evaluation, expected in ((first, new - 1), (second, new)):
            version, samples = evaluation.result(60)
            assert version == expected and max(v for sample in samples for v in sample.versions) <= version
            rig.assert_sound(samples)


def test_a_trainer_that_dies_asleep_and_in_a_sync_leaves_nobody_waiting(small_team):
    def die(client, model):
        client.pause()
        client.sleep()
        SyncSession.finish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        TrainerBridge(client, model).sync()

    rig, client = small_team, small_team.client
    version = rig.sync().version
    with pytest.raises(ray.exceptions.WorkerCrashedError):
        ray.get(ray.remote(num_cpus=0, max_retries=0)(die).remote(client, fresh_model().state_dict()))
    rig.assert_sound(client.submit(prompts(2), SHORT).result(60))
    status = client.status()
    assert (status.version, status.asleep, status.paused) == (version, False, False)


def test_a_pause_outlasts_the_ray_task_that_asked_for_it(small_team):
    def pause(client):
        client.pause()
        return os.getpid()

    async def round_of_checks(coordinator):
        await coordinator._end_stop_of_the_dead()

    client = small_team.client
    pid = ray.get(ray.remote(num_cpus=0, max_calls=1)(pause).remote(client))
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(pid)
        until(lambda: not is_running(worker))
    service_info(client).controller.call(Controller.coordinate, round_of_checks)
    assert client.status().paused


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_is_told_how_to_reach_the_service_and_harms_nothing(small_team):
    rig, context = small_team, multiprocessing.get_context("fork")
    job, (ours, theirs) = rig.hold(prompts(1)), context.Pipe()

    def child():
        for call in (
            lambda: rig.client.generate(prompts(1)),
            rig.client.status,
            rig.client.pause,
            job.result,
        ):
            try:
                theirs.send(call())
            except ServiceError as error:
                theirs.send(str(error))
        rig.service.close()

    (worker := context.Process(target=child, daemon=True)).start()
    for _ in range(4):
        assert ours.poll(60) and "multiprocessing_context='spawn'" in ours.recv()
    worker.join(60)
    rig.client.resume()
    rig.assert_sound(job.result())


def test_an_engine_writes_the_kept_copy_that_a_trainer_did_not_or_that_was_lost(small_team, monkeypatch):
    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def interrupted(session, delivery, finish=SyncSession.finish):
        finish(session, delivery)
        raise KeyboardInterrupt

    rig, client = small_team, small_team.client
    with monkeypatch.context() as patch, TrainerBridge(client, fresh_model()) as bridge:
        patch.setattr(kept_writer, "write_at", full_disk)
        bridge.sync()
        until(lambda: client.status().kept)
    monkeypatch.setattr(SyncSession, "finish", interrupted)
    with pytest.raises(KeyboardInterrupt):
        rig.sync(model := fresh_model())
    assert client.status().kept  # closing the bridge has waited for it
    rig.weights[client.version] = rig.base = model
    os.truncate((lost := kept_paths(rig))[0], 0)
    until(lambda: kept_paths(rig) != lost and client.status().kept)
    until(lambda: not os.path.exists(lost[0]))
    rig.assert_serves(client.version)


@pytest.mark.parametrize(
    "settings",
    [{"tensor_parallel": 2}, pytest.param({"quantization": "fp8", **PATIENT}, marks=pytest.mark.slow)],
    ids=["two ranks", "fp8"],
)
def test_an_engines_kept_copy_restores_a_fleet_whose_checkpoint_was_removed(ray_cluster, tmp_path, settings):
    def segments(pid):
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        return {
            area.path
            for each in family
            for area in each.memory_maps()
            if area.path.startswith("/dev/shm/psm")
        }

    size = WIDE if "quantization" in settings else {}
    folder = tiny.save_model(tmp_path / "step-100", **size)
    with Rig(folder, name="rotated", **settings) as rig:
        version = rig.sync(fresh_model(**size)).version
        os.truncate((lost := kept_paths(rig))[0], 0)
        until(lambda: kept_paths(rig) != lost and rig.client.status().kept)
        shutil.rmtree(folder)
        del rig.weights[0]
        used = segments(rig.client.status().engines[0].pid)
        kill_every_engine(rig)
        rig.assert_serves(version)
        rig.assert_serves(rig.sync(fresh_model(**size)).version)
        used |= segments(rig.client.status().engines[0].pid)
    assert used or "tensor_parallel" not in settings
    until(lambda: not any(map(os.path.exists, used)))


@pytest.mark.slow
def test_a_tower_that_no_sync_brings_outlives_the_checkpoint(ray_cluster, tmp_path):
    folder = vlms.save_vlm(tmp_path / "step-100")
    text = {name: t for name, t in fresh().state_dict().items() if "text_model" in name or "lm_head" in name}
    with Rig(folder, name="rotated-tower", **PATIENT) as rig, TrainerBridge(rig.client, text) as bridge:
        bridge.snapshot(tmp_path / "trained")
        shutil.rmtree(folder)
        rig.weights = {bridge.sync(mode="direct").version: tmp_path / "trained"}
        rig.assert_sound(rig.client.generate(chats(), SHORT))
        until(lambda: rig.client.status().kept)
        kill_every_engine(rig)
        rig.assert_sound(rig.client.generate(chats(), SHORT))


@pytest.mark.slow
def test_a_killed_owner_leaves_no_kept_copy(tmp_path):
    script = (
        "import sys; from tests.rig import Rig\n"
        "rig = Rig(sys.argv[1], sync={'keep_dir': sys.argv[2]}); rig.sync(); print('ready', flush=True); input()"
    )
    (kept := tmp_path / "kept").mkdir()
    command = [sys.executable, "-c", script, tiny.save_model(tmp_path / "model"), kept]
    environment = os.environ | {"RAY_ADDRESS": "local"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as owner:
        assert b"ready\n" in iter(owner.stdout.readline, b"") and list(kept.glob("*/*.weights"))
        owner.kill()
    until(lambda: not list(Path(kept).iterdir()))
