"""The service's folder is removed, as by a cleaner of the temporary folder, and then processes die."""

import os
import shutil
import signal
from pathlib import Path

import ray

from rollout.client.client import service_info
from rollout.cluster import ray_internals
from tests.rig import prompts
from tests.waiting import until


def folder_of(rig):
    launch = service_info(rig.client).launch
    return Path(launch.config.sync.keep_dir, f"rollout-{launch.service_id}")


def restart_controller(rig):
    pid = rig.client.status().controller_pid
    os.kill(pid, signal.SIGKILL)
    return until(lambda: (status := rig.client.status()).controller_pid != pid and status)


def test_the_kept_copy_outlives_its_folder_and_the_next_sync_works(rig):
    version = rig.sync().version
    shutil.rmtree(folder_of(rig))
    victim = rig.client.status().engines[0]
    scratch = Path(ray.get(rig.handles()[victim.id].__ray_call__.remote(lambda actor: actor._scratch)))
    assert list(scratch.glob("vllm_dist_*")), (
        "vLLM's file is in the shared temporary folder, where it would stay"
    )
    os.kill(victim.pid, signal.SIGKILL)
    until(lambda: victim.id not in rig.handles() and not scratch.exists())
    rig.assert_serves(version)
    rig.assert_serves(rig.sync().version)


def test_the_version_survives_the_loss_of_the_folder_the_controller_and_its_records(rig):
    for lose_records in (False, True):
        report = rig.sync(step=70 + lose_records)
        job, before = rig.hold(prompts(4)), rig.client.status()
        shutil.rmtree(folder := folder_of(rig))
        if lose_records:  # now only the engines know
            ray_internals.delete_records(folder.name)
        after = restart_controller(rig)
        assert (after.version, after.digest, after.step) == (report.version, report.digest, report.step)
        assert after.paused and after.target_engines == 2
        rig.client.resume()
        rig.assert_sound(job.result())
        rig.assert_serves(report.version)
        assert [(e.id, e.pid) for e in rig.client.status().engines] == [(e.id, e.pid) for e in before.engines]
    assert rig.sync().version == report.version + 1
