"""What `rollout doctor` makes of each node's survey."""

import dataclasses

import pytest

from rollout import RolloutError, ServiceConfig
from rollout.checks import nodes
from rollout.models.headers import count_parameters
from tests import tiny

FLASHINFER = {"flashinfer-python": "0.7", "flashinfer-cubin": "0.7", "flashinfer-jit-cache": "0.7"}
SOUND = nodes.Survey({"vllm": "0.35"}, FLASHINFER, "580.1", 13, 13, {"NCCL_ALGO": "Ring"}, 0, 1, "/kept", 200)
JUDGES = {
    "versions": lambda found: nodes.versions(found, SOUND),
    "driver": nodes.driver,
    "kernels": nodes.kernels,
    "kept copy": lambda found: nodes.kept_copy(found["b"], 100),
    "nccl": nodes.nccl_settings,
    "priority": lambda found: nodes.priority(found, SOUND),
}


@pytest.mark.parametrize(
    ("change", "judge", "kind", "cause"),
    [
        ({"versions": {"vllm": "0.34"}}, "versions", RolloutError, "vllm is 0.34 on b"),
        (
            {"driver": "535.1", "driver_cuda": 12},
            "driver",
            RolloutError,
            "535.1 on b runs CUDA 12, .* CUDA 13",
        ),
        (
            {"driver": "not loaded", "driver_cuda": None},
            "driver",
            RolloutError,
            "on b does not answer: not loaded",
        ),
        ({"torch_cuda": None}, "driver", RolloutError, "on b was built without CUDA"),
        (
            {"flashinfer": FLASHINFER | {"flashinfer-cubin": "0.6"}},
            "kernels",
            RolloutError,
            "cubin is 0.6 on b",
        ),
        (
            {"flashinfer": FLASHINFER | {"flashinfer-cubin": "missing"}},
            "kernels",
            nodes.Caution,
            "download-kernels",
        ),
        ({"keep_free": 199}, "kept copy", RolloutError, "/kept on the head node has only"),
        ({"keep_free": None}, "kept copy", RolloutError, "cannot be written"),
        ({"nccl": {}}, "nccl", RolloutError, "NCCL_ALGO is 'Ring' on a, and unset on b"),
        ({"niceness": 15}, "priority", nodes.Caution, "nice 15 on b"),
        (
            {"nccl": SOUND.nccl | {"NCCL_DEBUG": "INFO", "NCCL_IB_HCA": "mlx5_1"}, "driver_cuda": 14},
            None,
            None,
            "",
        ),
    ],
)
def test_each_fault_is_named_by_its_own_check_alone(change, judge, kind, cause):
    found = {"a": SOUND, "b": dataclasses.replace(SOUND, **change)}
    for name, check in JUDGES.items():
        if name != judge:
            assert check(found)
            continue
        with pytest.raises(RolloutError, match=cause) as caught:
            check(found)
        assert type(caught.value) is kind


@pytest.mark.parametrize("judge", [nodes.driver, nodes.kernels])
def test_without_gpu_nodes_nothing_passes(judge):
    with pytest.raises(nodes.Unchecked):
        judge({})


def test_a_survey_reads_this_process_and_the_disk_that_the_kept_copy_would_be_on(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_PROTO", "Simple")
    found = nodes.survey(str(tmp_path / "not" / "yet"))
    assert found.nccl["NCCL_PROTO"] == "Simple" and found.keep_free > 0
    (tmp_path / "file").touch()
    assert nodes.survey(str(tmp_path / "file" / "kept")).keep_free is None


def test_the_models_size_comes_from_its_headers(tiny_folder):
    assert count_parameters(ServiceConfig(model=tiny_folder)) == tiny.make_model().num_parameters()
