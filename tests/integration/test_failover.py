"""Engines that die, freeze, come and go under running requests."""

import os
import re
import signal

import psutil
import pytest

from rollout import Sampling, ServiceError
from rollout.cluster import is_running
from tests.rig import LONG, fresh_model, prompts
from tests.trainer_process import midway
from tests.waiting import until
from trainer_bridge import TrainerBridge

DIGITS = {"regex": "a[0-9]{150}z", "seed": 4}


def failovers(sample):
    return [resume.index for resume in sample.resumes if resume.cause == "failover"]


@pytest.mark.parametrize(
    ("part", "fate"),
    [
        ("pid", signal.SIGKILL),
        pytest.param("core_pid", signal.SIGKILL, marks=pytest.mark.slow),  # the chaos test kills one too
        ("core_pid", signal.SIGSTOP),
        pytest.param("pid", signal.SIGSTOP, marks=pytest.mark.slow),
    ],
    ids=["actor killed", "core killed", "core frozen", "actor frozen"],
)
def test_requests_carry_on_from_their_last_token(rig, part, fate):
    version = rig.sync().version
    (free,) = rig.client.generate(prompts(1), Sampling(**DIGITS))
    # The stop string begins at the first token and ends long after, so it spans the cut.
    samplings = [Sampling(stop=free.text[:120], **DIGITS), Sampling(n=2, **DIGITS), LONG, LONG]
    expected = rig.client.generate(prompts(4), samplings)
    job = rig.hold(prompts(4), samplings)
    connections = rig.client._loop._dispatcher.connections.values()
    home = next(
        connection.engine
        for connection in connections
        if any(s.slot == 0 for s in connection.samples.values())
    )
    victim = next(engine for engine in rig.client.status().engines if engine.id == home)
    processes = [psutil.Process(victim.pid), psutil.Process(victim.core_pid)]
    os.kill(getattr(victim, part), fate)
    rig.client.resume()

    samples = job.result()
    rig.assert_same_draws(samples, expected)
    assert (samples[0].finish_reason, len(samples[0].token_ids)) == ("stop", 120)
    assert all(re.fullmatch(DIGITS["regex"], t.text) for t in samples[1:3])
    assert 0 < failovers(samples[0])[0] < 120
    rig.assert_sound(samples)
    until(lambda: not any(map(is_running, processes)))
    assert victim.id in rig.client.status().last_failure
    rig.assert_serves(version)  # the replacement has the pushed weights, with no trainer's help


@pytest.mark.parametrize("mode", ["direct", "staged"])
def test_an_engine_is_killed_in_mid_push(rig, mode):
    version, (victim, survivor) = rig.client.version, rig.client.status().engines
    job, model = rig.hold(prompts(4)), fresh_model()
    with TrainerBridge(rig.client, model) as bridge:

        def kill(_):
            core = psutil.Process(victim.core_pid)
            os.kill(victim.pid, signal.SIGKILL)
            until(lambda: not is_running(core))

        midway(bridge, kill)
        assert bridge.sync(mode=mode).lost_engines == (victim.id,)
    rig.weights[version + 1] = model
    rig.client.resume()
    assert all(set(t.versions) == {version, version + 1} for t in job.result())
    rig.assert_sound(job.result())
    rig.assert_serves(rig.sync(mode=mode).version)  # while the replacement is still starting
    assert survivor.pid in [engine.pid for engine in rig.client.status().engines]


def test_a_killed_controller_comes_back_with_its_state(rig):
    report = rig.sync()
    job = rig.hold(prompts(4))
    before = rig.client.status()
    os.kill(before.controller_pid, signal.SIGKILL)
    after = until(lambda: (status := rig.client.status()).controller_pid != before.controller_pid and status)
    assert (after.version, after.digest, after.paused) == (report.version, report.digest, True)
    assert [engine.pid for engine in after.engines] == [engine.pid for engine in before.engines]
    assert rig.sync().version == report.version + 1
    rig.client.resume()
    samples = job.result()
    assert not any(map(failovers, samples))
    rig.assert_sound(samples)


def test_scaling_down_moves_running_requests_and_scaling_up_gets_the_weights(rig):
    version, restarts = rig.sync().version, rig.client.status().restarts
    expected = rig.client.generate(prompts(6), LONG)
    job = rig.hold(prompts(6))
    try:
        rig.client.scale(1)
        assert len(rig.client.status().engines) == 1
        rig.client.resume()
        samples = job.result()
        rig.assert_same_draws(samples, expected)
        assert any(map(failovers, samples))
        with pytest.raises(ServiceError, match=r"25 CPUs needed .* 6 available"):
            rig.client.scale(100)
    finally:
        rig.client.scale(2)
    rig.assert_serves(version)
    assert rig.client.status().restarts == restarts
