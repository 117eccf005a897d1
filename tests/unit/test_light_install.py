"""The two distributions' requirements, and the decisions that let a trainer and a service have an environment each."""

import pickle
import shlex
import sys
import tomllib
from fractions import Fraction
from importlib import metadata
from pathlib import Path

import msgspec
import pytest
import ray
from packaging.requirements import Requirement

from rollout import ServiceConfig, ServiceError
from rollout.cluster.installation import difference, this_installation
from rollout.cluster.runtime_env import NodePython, choose_runtime_env
from rollout.common.dependencies import require_vllm
from rollout.controller.handle import ControllerHandle
from rollout.models.image_inputs import _image_processor
from rollout.models.tokenizer import rebuild_tokenizer, settings_of
from rollout.protocol.messages import Launch
from tests import tiny

ROOT = Path(__file__).parents[2]
SERVICE_ONLY = {"vllm", "starlette", "urllib3", "uvicorn", "torchvision"}
"""Each torchvision pins a torch, so asking for it could replace the trainer's."""


def project(folder):
    return tomllib.loads((ROOT / folder / "pyproject.toml").read_text())


def requirements(folder):
    return {each.name: each for each in map(Requirement, project(folder)["project"]["dependencies"])}


def test_the_light_install_has_each_requirement_but_the_services_own():
    full, light = requirements("."), requirements("light")
    assert full.keys() - light.keys() == SERVICE_ONLY
    assert [name for name in light if light[name] != full.get(name)] == ["transformers"]
    assert "5.9.0" in light["transformers"].specifier  # which the extras of verl 0.9.1 pin


def test_both_distributions_have_the_same_files_version_and_command():
    full, light = project("."), project("light")
    assert light["tool"]["setuptools"]["packages"]["find"].pop("where") == [".."]
    assert light["tool"]["setuptools"] == full["tool"]["setuptools"]
    for key in ("dynamic", "requires-python", "scripts"):
        assert light["project"][key] == full["project"][key]


def test_a_trainers_own_vllm_does_not_make_a_service(monkeypatch):
    require_vllm("this")
    monkeypatch.setattr(metadata, "distributions", lambda name: [name] * (name == "rollout-service-light"))
    with pytest.raises(ServiceError, match=r"this needs vLLM.* has only the light install"):
        require_vllm("this")


def test_images_are_not_prepared_without_torchvision(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ServiceError, match="images need torchvision"):
        _image_processor("{}")


def test_a_patch_release_and_a_leftover_file_are_no_difference():
    ours = this_installation()
    python, files = f"{ours.python.rpartition('.')[0]}.99", ours.files | {"rollout/removed.py": "0"}
    assert difference(msgspec.structs.replace(ours, python=python, files=files), ours) is None
    assert ours.folder == str(ROOT) and "rollout/protocol/messages.py" in ours.files


OURS = NodePython(sys.prefix, has_vllm=True, sees_ours=True)
TRAINERS = NodePython("/opt/trainer", has_vllm=False, sees_ours=True)
ELSEWHERE = NodePython("/opt/service", has_vllm=True, sees_ours=False)


@pytest.mark.parametrize(
    ("other", "uses_ours"),
    [(OURS, False), (ELSEWHERE, False), (TRAINERS, True), (TRAINERS._replace(has_vllm=True), True)],
)
def test_the_service_runs_in_the_environment_that_starts_it_if_every_node_has_that(other, uses_ours):
    chosen = choose_runtime_env({"head": OURS, "other": other})
    assert chosen.get("py_executable") == (shlex.quote(sys.executable) if uses_ours else None)


def test_a_node_that_cannot_run_the_service_is_named():
    with pytest.raises(
        ServiceError, match=f"on other run in /opt/trainer, which has no vLLM.* at {sys.prefix}"
    ):
        choose_runtime_env({"head": OURS, "other": TRAINERS._replace(sees_ours=False)})


def test_a_client_gets_no_object_from_the_engine_args():
    args = {"max_num_seqs": 4, "hf_overrides": {"a": (1, 2)}, "compilation_config": {"mode": Fraction(1)}}
    launch = Launch(ServiceConfig(model="m", engine_args=args), "id", "cpu", 1, True, engine_class=Fraction)
    data = pickle.dumps(launch.for_clients())
    assert b"fractions" not in data and b"fractions" in pickle.dumps(launch)
    assert pickle.loads(data).config.engine_args == args | {"compilation_config": {"mode": "Fraction(1, 1)"}}


def test_an_error_that_cannot_be_unpickled_is_not_taken_for_a_stopped_service():
    error = ray.exceptions.UnserializableException("Traceback:\n  ...\nvllm.EngineDeadError: it died\n")
    assert str(ControllerHandle("s", None).translate(error)).endswith("'s': vllm.EngineDeadError: it died")


def test_a_tokenizer_travels_as_json_with_its_templates_and_named_tokens():
    from transformers import PreTrainedTokenizerFast

    templates = {"default": "{{ bos_token }}{{ image_token }}{{ messages[0].content }}", "tool_use": "tools"}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=tiny.make_tokenizer().backend_tokenizer,
        bos_token="<s>",
        image_token="<turn>",
        chat_template=templates,
    )
    settings = msgspec.json.decode(msgspec.json.encode(settings_of(tokenizer)))
    rebuilt = rebuild_tokenizer(tokenizer.backend_tokenizer.to_str(), settings)
    assert rebuilt.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False) == "<s><turn>hi"
    assert rebuilt.get_chat_template(tools=[]) == "tools"
    assert rebuilt.backend_tokenizer.to_str() == tokenizer.backend_tokenizer.to_str()
