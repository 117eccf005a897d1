"""Sleep and wake on real engines. What a sleeping CPU engine has freed is NaN, so a wrong order fails the audit."""

import os
import signal

import pytest
import ray

from rollout import ServiceError, SyncError
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from rollout.engine.worker.drills import NO_MEMORY
from tests.rig import LONG, fresh_model, prompts
from tests.waiting import until
from trainer_bridge import TrainerBridge


def on_updaters(rig, step):
    return ray.get(service_info(rig.client).controller.on_engines(EngineActor.update, step, (), {}))


def arm(rig, fault):
    return ray.get(service_info(rig.client).controller.on_engines(EngineActor.drill_load, fault))


def staged_bytes(rig):
    async def traffic(updater):
        return await updater._loader.traffic()

    return sum(rank["staged"] for ranks in on_updaters(rig, traffic) for rank in ranks)


def sleep_inside(rig, samplings=LONG, count=4):
    """A job that is asleep, and under no pause, with some of its tokens."""
    job = rig.hold(prompts(count, 40), samplings)
    rig.client.sleep()
    rig.client.resume()
    return job


def test_sleep_keeps_the_requests_and_frees_the_staging_copy(small_team):
    rig, client = small_team, small_team.client
    job = sleep_inside(rig)
    tokens, later = job.num_tokens, client.submit(prompts(2), LONG)
    until(lambda: rig.active() == 6)
    status = client.status()
    assert status.asleep and not status.paused and [e.kv_usage for e in status.engines] == [0, 0]
    assert staged_bytes(rig) == 0 and (job.num_tokens, later.num_tokens) == (tokens, 0)
    client.sleep()
    client.wake()
    client.wake()
    assert staged_bytes(rig) > 0 and not client.status().asleep
    assert all(sample.resumes[-1].recomputed and len(sample.token_ids) == 96 for sample in job.result())
    rig.assert_sound(job.result() + later.result())


def test_full_delta_and_adapter_syncs_work_while_asleep(small_team):
    rig, client = small_team, small_team.client
    rig.push("a")
    job = sleep_inside(rig, [LONG, LONG.model_copy(update={"adapter": "a"})] * 2)
    model, tokens = fresh_model(), job.num_tokens
    with TrainerBridge(client, model) as bridge:
        full = bridge.sync(mode="staged")
        client.sleep()  # frees the weights again
        model.model.norm.weight.data += 0.5
        delta = bridge.sync()
    rig.weights[delta.version] = rig.base = model
    assert (full.mode, full.transport) == ("direct", "shm") and delta.sent_bytes < full.sent_bytes / 20
    client.sleep()
    last = rig.push("a").version
    assert client.status().asleep and job.num_tokens == tokens
    client.wake()
    assert [sample.versions[-1] for sample in job.result()] == [delta.version, last] * 2
    assert not any(sample.stale_kv for sample in job.result())
    rig.assert_sound(job.result())
    assert rig.sync().mode == "staged"
    rig.assert_serves(last + 1)


def test_a_wake_or_a_sync_that_finds_no_memory_says_so_and_loses_nothing(small_team):
    rig, client = small_team, small_team.client
    job, before = sleep_inside(rig), client.status()
    ray.get(next(iter(rig.handles().values())).drill_load.remote(NO_MEMORY))
    with pytest.raises(ServiceError, match=r"engine-\d+ rank 0 found no memory .* no request is lost"):
        client.wake()
    assert client.status().asleep and staged_bytes(rig) == 0  # the engine that did wake sleeps again
    with pytest.raises(SyncError, match="found no memory for its weights"):
        rig.sync()
    assert arm(rig, None).count(True) == 1
    client.wake()
    rig.assert_sound(job.result())
    assert (client.version, client.status().restarts) == (before.version, before.restarts)


def test_kv_that_is_kept_through_a_sleep_fails_the_audit(small_team):
    async def sleep_without_clearing(updater):
        await updater._loader.free_memory()
        await updater._loader.take_memory(True)

    rig = small_team
    job = rig.hold(prompts(4, 40))
    on_updaters(rig, sleep_without_clearing)
    rig.client.resume()
    assert len({finding.trajectory for finding in audit(job.result(), rig.weights).findings}) == 4
    rig.client.sleep()


def test_an_engine_that_runs_while_asleep_gives_no_token(small_team):
    async def run_asleep(updater):
        await updater._core.resume()

    rig = small_team
    job = sleep_inside(rig)
    tokens = job.num_tokens
    on_updaters(rig, run_asleep)
    assert all("NaN or infinite" in sample.error for sample in job.result()) and job.num_tokens == tokens
    rig.client.sleep()
    rig.client.wake()
    rig.sync()
    rig.assert_serves(rig.client.version)


@pytest.mark.slow
def test_a_sleeping_engine_is_not_stalled_and_is_replaced_if_it_dies(small_team):
    rig, client = small_team, small_team.client
    rig.sync()
    rig.push("a")
    job, before = sleep_inside(rig, [LONG, LONG.model_copy(update={"adapter": "a"})] * 2), client.status()
    survivor = rig.handles()[before.engines[1].id]
    os.kill(before.engines[0].core_pid, signal.SIGKILL)
    until(lambda: client.status().restarts > before.restarts)
    rig.wait_until_serving()
    assert staged_bytes(rig) == 0 and not job.done()  # the replacement sleeps too
    health = ray.get(survivor.health.remote())
    assert health.active and health.stalled_s < 5
    client.wake()
    rig.assert_sound(job.result())
    assert any(resume.cause == "failover" for sample in job.result() for resume in sample.resumes)
    assert client.status().restarts == before.restarts + 1
