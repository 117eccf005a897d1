"""Which nodes engines and the trainer get."""

import pynvml
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import ServiceConfig
from rollout.cluster import gpu_numbers
from rollout.controller.placement import demand
from rollout.controller.placement.demand import NodeResources
from rollout.controller.state import EngineRecord, FleetState

quick = settings(max_examples=200, derandomize=True, deadline=None)
FREE, SIZE = st.lists(st.integers(0, 8), min_size=1, max_size=6), st.sampled_from([1, 2, 3, 4, 8])


def cluster(free):
    return [NodeResources(f"n{i}", {"GPU": 8, "CPU": 96}, count) for i, count in enumerate(free)]


@quick
@given(FREE, SIZE, st.integers(1, 12))
def test_engines_take_as_few_nodes_as_they_need(free, size, engines):
    places = sorted((count // size for count in free), reverse=True)
    engines = min(engines, sum(places))
    nodes = {node.id: node for node in cluster(free)}
    for unplaced in range(engines, 0, -1):
        best = demand.packing_order(list(nodes.values()), size, unplaced)[0]
        nodes[best.id] = best._replace(free=best.free - size, engines=best.engines + 1)
    fewest = next(count for count in range(len(places) + 1) if sum(places[:count]) >= engines)
    assert sum(node.engines > 0 for node in nodes.values()) == fewest


@quick
@given(FREE, SIZE, st.integers(1, 12), st.integers(0, 24))
def test_the_trainer_gets_all_that_the_engines_can_spare(free, size, engines, wanted):
    engines, nodes = min(engines, sum(count // size for count in free)), cluster(free)
    shares = demand.trainer_shares(nodes, wanted, size, engines, "n0")
    left = [node.free - shares.get(node.id, 0) for node in nodes]
    assert min(left) >= 0 and sum(count // size for count in left) >= engines
    assert sum(shares.values()) == min(wanted, sum(free) - engines * size)


def test_the_trainer_gets_its_own_node_and_then_whole_ones():
    assert demand.trainer_shares(cluster([8, 4, 8, 8]), 12, 4, 2, "n1") == {"n1": 4, "n0": 8}


def test_engines_that_must_wait_for_nodes_leave_the_trainer_its_own():
    assert demand.trainer_shares(cluster([8, 8]), 16, 4, 8, "n1") == {"n1": 8}


def test_an_engine_books_its_processes_unless_that_would_strand_gpus():
    config = ServiceConfig(model="m", tensor_parallel=4)
    booked = [demand.bundle(config, "cuda", [{"GPU": 8, "CPU": cpus}])["CPU"] for cpus in (96, 8, 1)]
    assert booked == [6, 3, 1]


def test_scaling_down_frees_whole_nodes():
    nodes = dict(zip("abcde", "xyzyx", strict=True))
    for target, leaving in [(4, "c"), (2, "bdc")]:
        state = FleetState(5, 0, members={name: EngineRecord(name, "serving") for name in nodes})
        assert "".join(member.id for member in state.scale(target, nodes)) == leaving


def test_gpus_named_by_uuid_are_compared_by_number(monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", ["GPU-ab-12", "GPU-cd-34"].__getitem__)
    assert gpu_numbers(["GPU-cd", "GPU-ab-12", "5"]) == ("1", "0", "5")
