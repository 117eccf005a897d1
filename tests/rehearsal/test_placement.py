"""The real controller places engines on Ray nodes whose GPUs are pretended. The engines only say where they are.

Each scenario runs in a process of its own, since this one may be connected to the tests' shared cluster.
"""

import contextlib
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group
from tokenizers import Tokenizer
from tokenizers.models import BPE
from typer.testing import CliRunner

from rollout import RolloutService, ServiceConfig, ServiceError, cluster
from rollout.cli import build
from rollout.common.env import environment
from rollout.controller.actor import Controller
from rollout.controller.coordinator import SyncCoordinator
from rollout.controller.liveness import this_process
from rollout.engine.args import engine_env
from rollout.models.layout import Layout
from rollout.protocol.messages import EngineInfo, Health, ModelInfo
from tests.nodes import add_node, members
from tests.waiting import until

CONFIGS = Path(__file__).parents[2] / "configs"


class Placeholder:
    def __init__(self, launch, engine_id):
        self.launch = launch

    async def start(self):
        model = ModelInfo(1, 2, "float32", (), 1, 1, Tokenizer(BPE()).to_str(), {}, {}, Layout(()), None, "")
        return EngineInfo(os.getpid(), None, "127.0.0.1", "host", [], 1234), model

    async def where(self):
        cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
        return (
            cluster.this_node(),
            (os.environ | engine_env(self.launch))["CUDA_VISIBLE_DEVICES"],
            cpus,
            self.launch.kv_cache_bytes,
        )

    async def health(self):
        return Health()

    async def update(self, *_):
        return True

    async def set_pause(self, *_):
        pass

    evict = held_weights = set_pause


class Fleet:
    def __init__(self, file, **changes):
        config = ServiceConfig.load(CONFIGS / f"{file}.yaml").replace(**changes)
        self.service = RolloutService._start(config, engine_class=Placeholder)
        self.call, self.close = self.service._controller.call, self.service.close
        self.coordinator = self.service._controller.coordinator

    def engines(self):
        return ray.get(self.service._controller.on_engines(Placeholder.where))

    def gpus(self):
        return {(node, gpu) for node, ids, *_ in self.engines() for gpu in ids.split(",")}

    def by_node(self):
        return sorted(Counter(node for node, *_ in self.engines()).values())

    def trainer(self):
        return {(each.node_id, gpu) for each in self.call(Controller.trainer_gpus) for gpu in each.ids}

    def scale(self, engines):
        restarts = self.call(Controller.status).restarts
        self.call(Controller.scale, engines)
        until(lambda: self.call(Controller.ready))
        assert self.call(Controller.status).restarts == restarts, self.call(Controller.status).last_failure

    def replace_one(self):
        before = self.call(Controller.status)
        os.kill(before.engines[0].pid, signal.SIGKILL)
        until(lambda: self.call(Controller.status).restarts > before.restarts and self.call(Controller.ready))

    def restart_controller(self):
        os.kill(self.call(Controller.status).controller_pid, signal.SIGKILL)
        until(lambda: self.call(Controller.ready))


@contextlib.contextmanager
def taken(*bundles):
    group = placement_group([{"GPU": count} for count in bundles])
    assert group.wait(60), f"Ray could not place {bundles} GPUs"
    yield group
    remove_placement_group(group)


def all_free():
    until(lambda: ray.available_resources().get("GPU") == ray.cluster_resources()["GPU"])


def four_nodes():
    cluster.start_private(num_cpus=0, num_gpus=0, _system_config={"health_check_period_ms": 500})
    nodes = dict(add_node(num_cpus=13, num_gpus=8) for _ in range(4))
    with contextlib.closing(Fleet("h100-multinode")) as fleet:
        trainer, first = fleet.trainer(), fleet.gpus()
        assert fleet.by_node() == [2, 2] and [cpus for _, _, cpus, _ in fleet.engines()] == [6] * 4
        assert sorted(Counter(node for node, _ in trainer).values()) == [8, 8] and not trainer & first
        with taken(8, 8):
            fleet.replace_one()
        fleet.restart_controller()
        fleet.replace_one()  # the trainer's nodes are idle now, and Ray alone would choose one of them
        assert (fleet.gpus(), fleet.trainer()) == (first, trainer)
        assert fleet.engines()[-1][3] == 1234  # what a replacement is told of the first engine's KV cache

        fleet.scale(2)
        assert fleet.by_node() == [2]
        fleet.scale(3)
        assert fleet.by_node() == [1, 2] and not trainer & fleet.gpus()

        # The lone engine's node dies. Its replacement waits for a new node, and leaves the trainer's alone.
        lone = Counter(node for node, *_ in fleet.engines()).most_common()[-1][0]
        cluster.kill(members(nodes.pop(lone)))
        until(lambda: any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()))
        fresh, nodes[fresh] = add_node(num_cpus=13, num_gpus=8)
        until(lambda: fleet.call(Controller.ready) and fresh in {node for node, _ in fleet.gpus()})
        assert fleet.by_node() == [1, 2] and not trainer & fleet.gpus()
    all_free()
    cluster.kill([process for node in nodes.values() for process in members(node)])


def engines_of_two_nodes():
    cluster.start_private(num_cpus=0, num_gpus=0)
    nodes = dict(add_node(num_cpus=13, num_gpus=8) for _ in range(5))

    def held():
        groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
        return {
            group["name"].split("/", 2)[2]: group["bundles_to_node_id"][0]
            for group in groups
            if "/engine-" in group["name"]
        }

    with contextlib.closing(Fleet("h100-235b", trainer_gpus=8, recovery={"wait_for_nodes_s": 0})) as fleet:
        (trainers,), before = {node for node, _ in fleet.trainer()}, held()
        assert len(before) == 4 and set(before.values()) == nodes.keys() - {trainers}
        fleet.restart_controller()
        fleet.replace_one()
        assert len(held().keys() - before.keys()) == 2 and set(held().values()) == set(before.values())
        with pytest.raises(ServiceError, match=r"too small: \d+ GPUs needed"):
            fleet.scale(3)
    all_free()
    with contextlib.closing(Fleet("h100-235b", trainer_gpus=0, tensor_parallel=4, engines=5)):
        assert len({(name.split("/")[0], node) for name, node in held().items()}) == 10
    cluster.kill([process for node in nodes.values() for process in members(node)])


def one_joined_node():
    cluster.start_private(num_cpus=9, num_gpus=8)

    def ids(gpus):
        return "".join(sorted(gpu for _, gpu in gpus))

    with contextlib.closing(Fleet("h100-8")) as fleet:
        assert (ids(fleet.trainer()), ids(fleet.gpus())) == ("0123", "4567")
        assert [cpus for _, _, cpus, _ in fleet.engines()] == [
            2,
            2,
        ]  # its GPUs' share, on a node short of CPUs
        client = fleet.service.client()
        assert client.trainer_gpus() == [0, 1, 2, 3]
        assert CliRunner().invoke(build(), ["trainer-gpus"]).stdout == "0,1,2,3\n"
        with environment({"CUDA_VISIBLE_DEVICES": "7,2,3"}):
            assert client.trainer_gpus() == [1, 2]
        fleet.replace_one()
        assert ids(fleet.gpus()) == "4567"
        with taken(4):
            fleet.replace_one()
        assert ids(fleet.gpus()) == "4567"
        with pytest.raises(ServiceError, match="10 GPUs needed"):
            fleet.scale(3)
    all_free()

    # The starting process sees three GPUs. They are the trainer's, and one more is found for it.
    with (
        environment({"CUDA_VISIBLE_DEVICES": "3,4,6"}),
        contextlib.closing(Fleet("h100-8", engines=1)) as fleet,
    ):
        assert (ids(fleet.trainer()), ids(fleet.gpus())) == ("0346", "12")
        with contextlib.closing(Fleet("h100-8", name="second", engines=1, trainer_gpus=0)) as second:
            assert ids(second.gpus()) == "57"
    all_free()

    # The trainer asked Ray before the service started, which shows only when the engines need the rest.
    with taken(4), contextlib.closing(Fleet("h100-8", engines=1)) as fleet:
        assert [each.ids for each in fleet.call(Controller.status).trainer_gpus] == [("4", "5")]
        fleet.scale(2)
        assert (ids(fleet.trainer()), ids(fleet.gpus())) == ("", "4567")


def one_private_node():
    with environment({"CUDA_VISIBLE_DEVICES": "7,6,5,4,3,2,1,0"}):
        cluster.start_private(num_cpus=8, num_gpus=4, trainer_gpus=4)
        with contextlib.closing(Fleet("h100-8")) as fleet:
            assert {gpu for _, gpu in fleet.trainer()} == set("7654")
            assert {gpu for _, gpu in fleet.gpus()} == set("3210")
            assert fleet.service.client().trainer_gpus() == [0, 1, 2, 3]


def colocated():
    with environment({"CUDA_VISIBLE_DEVICES": "8,9,10,11,12,13,14,15"}):
        cluster.start_private(num_cpus=40, num_gpus=8)
    with (
        taken(4),
        contextlib.closing(Fleet("h100-8-colocated", engines=2)) as fleet,
    ):  # the trainer came first
        first = fleet.gpus()
        assert sorted(int(gpu) for _, gpu in first) == [8, 9, 10, 11] and fleet.trainer() == first
        with contextlib.closing(Fleet("h100-8", name="other", engines=1, trainer_gpus=0)) as other:
            assert not other.gpus() & first
            fleet.restart_controller()
            fleet.replace_one()
            assert fleet.gpus() == first
            fleet.scale(3)
            assert len(fleet.gpus()) == 6 and not other.gpus() & fleet.gpus()

        # A replacement would take memory that the trainer is using, so it waits for the wake.
        before, held = fleet.call(Controller.status), fleet.gpus()
        fleet.coordinator.call(SyncCoordinator.set_asleep, True, this_process())
        os.kill(before.engines[0].pid, signal.SIGKILL)
        until(lambda: len(fleet.call(Controller.status).engines) == 2)
        with pytest.raises(ServiceError, match="wake the service first"):
            fleet.scale(3)
        assert fleet.call(Controller.status).restarts == before.restarts
        fleet.coordinator.call(SyncCoordinator.set_asleep, False, this_process())
        fleet.coordinator.call(
            SyncCoordinator.set_asleep, True, this_process()
        )  # waits for the engine that is starting
        assert fleet.gpus() == held
    all_free()


@pytest.mark.parametrize(
    "scenario",
    [
        four_nodes,
        pytest.param(engines_of_two_nodes, marks=pytest.mark.slow),
        pytest.param(one_joined_node, marks=pytest.mark.slow),
        one_private_node,
        pytest.param(colocated, marks=pytest.mark.slow),
    ],
)
def test_engines_are_packed_and_keep_off_the_trainers_gpus(scenario):
    from tests.integration.test_operations import User

    with contextlib.closing(User()) as user:
        user.env.pop("CUDA_VISIBLE_DEVICES", None)
        # Ray would start a worker for each pretended CPU.
        settings = dict.fromkeys(
            [
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER",
                "RAY_enable_worker_prestart",
                "RAY_prestart_worker_first_driver",
            ],
            "0",
        )
        command = sys.executable, "-m", "tests.rehearsal.test_placement", scenario.__name__
        assert "every check passed" in user.run(*command, **settings)[0]


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]]()
    finally:
        cluster.stop_private()
    print("every check passed")
