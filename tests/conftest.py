"""Shared fixtures. Engines take long to start, so most tests share one service."""

import os

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")  # with engines on the same cores, torch's threads only spin

SERVICES = ("shared_rig", "agent_rig", "lora_rig")
_started = []


@pytest.fixture(scope="session")
def ray_cluster():
    """A private Ray cluster for the whole run, started the way the service starts one."""
    from rollout import cluster

    cluster.start_private(num_cpus=6)
    yield
    cluster.stop_private()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    from tests.tiny import save_model

    return save_model(tmp_path_factory.mktemp("tiny"), seed=0)


@pytest.fixture(scope="session")
def shared_rig(ray_cluster, tiny_folder):
    from tests.rig import Rig

    with Rig(tiny_folder, name="shared", engines=2) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    """Two serving engines on the tiny Llama. Earlier tests have pushed weights, so the version is unknown."""
    yield from shared_rig.for_one_test()


@pytest.fixture(scope="session")
def agent_rig(ray_cluster, tmp_path_factory):
    """Two engines on a tiny Llama that has Qwen3's chat template, with its tools and thinking."""
    from tests.agents import make_agent_tokenizer, save_agent_model
    from tests.rig import Rig

    folder = save_agent_model(tmp_path_factory.mktemp("agent"))
    with Rig(folder, name="agents", engines=2, max_model_len=2048) as rig:
        rig.tokenizer = make_agent_tokenizer()
        yield rig


@pytest.fixture(scope="session")
def lora_rig(ray_cluster, tiny_folder):
    from tests.rig import Rig

    with Rig(
        tiny_folder, name="lora", engines=2, colocate=True, lora={"max_rank": 6, "max_adapters": 2}
    ) as rig:
        yield rig


@pytest.fixture
def small_team(lora_rig):
    """Two colocated engines with two slots for adapters. Earlier tests have pushed both adapters and the base."""
    yield from lora_rig.for_one_test()
    lora_rig.client.wake()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, tests that share a service or the pretend H100 go to one worker, and the rest by module."""
    for item in items:
        shared = [name for name in (*SERVICES, "cuda") if name in item.fixturenames]
        item.add_marker(pytest.mark.xdist_group(shared[0] if shared else item.path.stem))


def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname in SERVICES:
        _started.append((fixturedef, request))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """A shared service ends with its group of tests, since idle ones would hold gigabytes to the end of the run."""
    if nextitem and item.config.getoption("loadgroup", False):
        group, next_group = (
            {m.args[0] for m in each.iter_markers("xdist_group")} for each in (item, nextitem)
        )
        while _started and group != next_group:
            fixturedef, request = _started.pop()
            fixturedef.finish(request)
