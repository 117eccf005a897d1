"""A head and a worker node. The worker is killed in mid-generation, after a sync, and a new one joins.

The head offers no CPU, as under KubeRay, so the only engine is surely on the node that dies.
"""

import contextlib
import sys
from pathlib import Path

import pytest

from rollout import Sampling, cluster
from tests.integration.test_operations import User, metric
from tests.nodes import add_node, members, run_under_a_head
from tests.waiting import until

# Each process finds this under its own working folder, as each machine would under its own disk.
KEEP_DIR = "/proc/self/cwd/kept"


@pytest.mark.slow
def test_samples_outlive_their_node(tiny_folder):
    with contextlib.closing(User()) as user:  # this process's own Ray is the session's cluster
        command = sys.executable, "-m", "tests.integration.test_two_nodes", tiny_folder
        out, _ = user.run(*command, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        assert "every check passed" in out
        assert user.noted("outside") == []


def start_in(folder):
    folder.mkdir()
    return add_node(folder, num_cpus=1)[1]


def lose_a_node(model, root):
    from tests.rig import Rig, prompts

    (metrics,) = cluster.endpoints()["metrics"]
    first = start_in(root / "first")
    patient = {"sync": {"keep_dir": KEEP_DIR, "timeout_s": 60}, "recovery": {"client_timeout_s": 60}}
    patient["sync"]["transport"] = "gloo"  # as between separate machines
    with Rig(model, **patient) as rig:
        (engine,) = rig.client.status().engines
        assert engine.pid in {process.pid for process in members(first)}

        job = rig.hold(prompts(4), Sampling(max_tokens=200, ignore_eos=True, seed=3))
        assert rig.sync().version == 1
        assert rig.client.status().kept
        assert [path.relative_to(root).parts[0] for path in root.rglob("*.weights")] == ["head"]
        at_sync = job.num_tokens
        rig.client.resume()
        until(lambda: job.num_tokens > at_sync + 8)
        rig.client.pause()
        assert not job.done()

        cluster.kill(members(first))
        second = start_in(root / "second")
        rig.client.resume()
        samples = job.result(timeout=400)

        for sample in samples:
            (cut,) = [resume.index for resume in sample.resumes if resume.cause == "failover"]
            assert len(sample.token_ids) == 200 and sample.versions[0] == 0
            assert set(sample.versions[cut - 1 :]) == {1}
        rig.assert_sound(samples)
        rig.assert_serves(1)
        status = rig.client.status()
        assert status.restarts == 1
        assert status.engines[0].pid in {process.pid for process in members(second)}

        expected = {"version": 1, "syncs_total": 1, "restarts": 1, "failovers_total": 4}
        until(lambda: {name: metric(metrics, name, Path.home()) for name in expected} == expected, timeout=60)
        until(lambda: metric(metrics, "sync_phase_seconds", Path.home()), timeout=60)
    cluster.kill(members(second))


if __name__ == "__main__":
    run_under_a_head(lose_a_node)
