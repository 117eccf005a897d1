"""Engines with pipeline stages, and engines whose ranks are on two Ray nodes of this machine."""

import contextlib
import sys

import psutil
import pytest
import ray

from rollout import ServiceError, cluster
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from scheduler_ext import core_calls
from tests import tiny
from tests.integration.test_experts import SAMPLING, across_a_sync, assert_true_routing, experts_rig
from tests.integration.test_operations import User
from tests.integration.test_two_nodes import KEEP_DIR, start_in
from tests.nodes import members, run_under_a_head
from tests.rig import Rig, fresh_model, prompts
from tests.waiting import until

PATIENT = {"sync": {"timeout_s": 120}, "recovery": {"stall_timeout_s": 300, "client_timeout_s": 60}}


def workers(processes):
    """They are the last in a line of forks from an actor. Whether one has vLLM's title or still Ray's varies."""
    titles = ("ray::", "VLLM::")
    forked = [p for p in processes if p.name().startswith(titles) and p.parent().name().startswith(titles)]
    return [p for p in forked if not any(child in forked for child in p.children())]


def test_a_pipeline_of_experts_syncs_and_is_replaced_when_its_first_stage_dies(ray_cluster, tmp_path):
    with experts_rig(tmp_path, pipeline_parallel=2, **PATIENT) as rig:
        cut = SAMPLING.model_copy(update={"top_p": 0.9, "top_logprobs": 2})
        assert_true_routing(rig, across_a_sync(rig, prompts(3, 70), cut))
        assert rig.assert_sound(across_a_sync(rig, prompts(3), clear_cache=False)).max_error < 1e-4
        job = rig.hold(prompts(3), SAMPLING)
        rig.drill(core_calls.rollout_preempt, 2)
        rig.step()
        first, _ = workers(cluster.family(psutil.Process(rig.client.status().engines[0].pid)))
        first.kill()
        rig.client.resume()
        assert all("failover" in [resume.cause for resume in sample.resumes] for sample in job.result())
        assert_true_routing(rig, job.result())


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.xdist_group("two-node engines")  # their ranks spin while they wait, so two at once would crawl
@pytest.mark.parametrize("layout", ["tensor_parallel", "pipeline_parallel"])
def test_an_engine_on_two_nodes(layout):
    with contextlib.closing(User()) as user:  # this process's own Ray is the session's cluster
        command = sys.executable, "-m", "tests.integration.test_large_engines", layout
        out, _ = user.run(*command, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
        assert "every check passed" in out
        assert user.noted("outside") == []


def on_two_nodes(layout, root):
    nodes = [start_in(root / name) for name in ("first", "second")]
    untied = {"tie_word_embeddings": False}
    settings = PATIENT | {layout: 2, "nodes_per_engine": 2, "sync": {"keep_dir": KEEP_DIR, "timeout_s": 120}}

    def further_node(rig):
        pid = rig.client.status().engines[0].pid
        return next(node for node in nodes if pid not in {process.pid for process in members(node)})

    def outlive(rig, kill, cause):
        job, doomed = rig.hold(prompts(3)), workers([p for node in nodes for p in members(node)])
        assert rig.sync(fresh_model(**untied)).sent_bytes
        until(lambda: rig.client.status().kept)
        kill()
        rig.client.resume()
        samples = job.result(timeout=400)
        assert all("failover" in [resume.cause for resume in sample.resumes] for sample in samples)
        assert rig.assert_sound(samples).max_error < 1e-4
        # A rank in a collective can find its connection closed before Ray reports the loss.
        failure = rig.client.status().last_failure
        assert cause in failure or (layout == "tensor_parallel" and "by peer" in failure), failure
        assert not any(map(cluster.is_running, doomed))

    def lose_node():
        nodes.remove(lost := further_node(rig))
        cluster.kill(members(lost))
        nodes.append(start_in(root / "third"))

    for name, seed in (("first", 0), ("second", 1)):
        tiny.save_model(root / name / "model", seed)
    with pytest.raises(ServiceError, match="different copies"):
        Rig("/proc/self/cwd/model", **settings)

    with Rig(tiny.save_model(root / "model", **untied), **settings) as rig:
        found = [workers(members(node)) for node in nodes]
        assert list(map(len, found)) == [1, 1], [
            [(p.cmdline(), p.parent().name()) for p in each] for each in found
        ]
        job = rig.hold(prompts(4))
        report = rig.sync(fresh_model(**untied))
        rig.client.resume()
        assert all(set(sample.versions) == {0, 1} for sample in job.result())
        assert rig.assert_sound(job.result()).max_error < 1e-4
        controller = service_info(rig.client).controller
        (ranks,) = ray.get(controller.on_engines(EngineActor.update, lambda u: u._loader.traffic(), (), {}))
        assert max(rank["received"] for rank in ranks) < 0.55 * report.nbytes

        # Each of these is restored from the kept copy, which only the head can see.
        outlive(rig, lambda: workers(members(further_node(rig)))[0].kill(), "on its node 1: a worker died")
        outlive(rig, lose_node, "on its node 1")

        for path in (root / "head").rglob("*.weights"):
            path.write_bytes(b"")
        rig.client.scale(2)  # this one borrows from its peer
        rig.assert_serves(3)
        left = workers([process for node in nodes for process in members(node)])
    until(lambda: not any(map(cluster.is_running, left)))
    cluster.kill([process for node in nodes for process in members(node)])


if __name__ == "__main__":
    run_under_a_head(on_two_nodes)
