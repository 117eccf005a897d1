"""A trainer and a service that each have their own Python environment."""

import contextlib
import json
import os
import pickle
import platform
import re
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import ray
import yaml
from packaging.requirements import Requirement

from rollout import RolloutClient, ServiceError, cluster
from rollout.cluster import installation
from rollout.common.version import VERSION
from rollout.models.headers import read_layout
from tests import light_install, tiny
from tests.families import FAMILIES
from tests.integration.test_operations import User
from tests.light_install import ROOT


def python(code, cwd=ROOT):
    env = os.environ | {"PYTHONPATH": str(cwd)}
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True)


def refusal(prelude, cwd=ROOT):
    """The error of a new process that connects to the shared service."""
    connect = f"from rollout import RolloutClient; RolloutClient.connect('shared', {cluster.address()!r})"
    errors = python(f"{prelude}\n{connect}", cwd).stderr
    assert "rollout.errors.ServiceError: " in errors, errors
    return errors.rpartition("ServiceError: ")[2]


def test_a_trainer_needs_only_what_the_light_install_brings(small_team):
    wanted = [*light_install.requirements("light").values(), Requirement("peft")]
    hidden = light_install.modules_outside(wanted)
    assert {"vllm", "uvicorn", "torchvision", "trl"} <= set(hidden)
    done = python(
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
        "from tests.light_trainer import lack_vllm, train\n"
        "lack_vllm('configs/cpu.yaml')\n"
        "import rollout.cluster.head, rollout.cluster.jobs, rollout.prompts.files, trainer_bridge.push\n"
        f"train('lora', {cluster.address()!r}, 'llama')"
    )
    small_team.sync()  # for later tests, which need to know the weights
    assert done.returncode == 0, done.stderr


def test_another_checkout_of_the_same_version_is_refused_by_file(rig, tmp_path):
    changed = light_install.copy_checkout(tmp_path) / "rollout/protocol/messages.py"
    changed.write_text(changed.read_text() + "NEWER = True\n")
    message = refusal("", tmp_path)
    assert "different code in rollout/protocol/messages.py." in message
    assert f"The service has rollout-service {VERSION} from {ROOT}," in message
    assert f"This process has rollout-service {VERSION} from {tmp_path}," in message


@pytest.mark.parametrize(
    ("field", "name", "ours"),
    [
        ("python", "Python", platform.python_version()),
        ("ray", "Ray", ray.__version__),
        ("version", "rollout-service", VERSION),
    ],
)
def test_a_process_on_the_cluster_is_told_both_versions(rig, monkeypatch, field, name, ours):
    """Ray lets a worker of another Python or Ray in, where it would refuse a driver."""
    other = msgspec.structs.replace(installation.this_installation(), **{field: "9.9.9"})
    monkeypatch.setattr(installation, "this_installation", lambda: other)
    both = f"different versions of {name}. The service has .*{name} {ours}.*This process has .*{name} 9.9.9"
    with pytest.raises(ServiceError, match=both):
        RolloutClient.connect("shared")


def test_a_process_that_ray_turns_away_is_told_both_versions(rig):
    message = refusal("import ray._private.utils as u; u.compute_version_info = lambda: ('9.9.9', '8.8.8')")
    theirs = f"Ray: {ray.__version__} Python: {platform.python_version()}"
    assert re.search(f"{theirs} This process .* Ray: 9.9.9 Python: 8.8.8. Install the cluster's", message)


def test_a_process_on_another_cluster_is_told_where_to_start_the_service(rig):
    port = cluster.address().rpartition(":")[2]
    assert RolloutClient.connect("shared", f"localhost:{port}").version == rig.client.version
    message = refusal(
        "import atexit; from rollout import cluster\n"
        "cluster.start_private(num_cpus=0); atexit.register(cluster.stop_private)"
    )
    own = re.search(r"this process is on the Ray cluster at (\S+),", message)[1]
    assert own != cluster.address() and f"such as that at {cluster.address()}." in message
    assert f"`rollout up CONFIG --address {own}`" in message


@pytest.fixture(scope="module")
def verl_env(tmp_path_factory):
    """It is built from uv's cache if there is no network. `make verl-packages` fills that."""
    return light_install.build(tmp_path_factory.mktemp("verl"))


class Trainer(User):
    """A user with two environments. The trainer's has the tests' own modules, and no other part of the checkout."""

    def __init__(self, env):
        super().__init__()
        (self.witness / "tests").symlink_to(ROOT / "tests")
        self.bin, self.config = env / "bin", self.root / "service.yaml"
        self.service = [
            "env",
            f"PYTHONPATH={self.env['PYTHONPATH']}",
            Path(sys.executable).with_name("rollout"),
        ]
        self.env |= {"PYTHONPATH": str(self.witness), "PATH": f"{self.bin}:{os.defpath}"}

    def write_config(self, kind):
        settings = {"model": tiny.save_model(self.root / kind, kind=kind), "name": "light", "cpu_threads": 1}
        settings |= {"max_model_len": 512, "lora": {"max_rank": 8}}
        settings["engine_args"] = {"max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 26}
        self.config.write_text(yaml.safe_dump(settings))

    def call(self, function, *arguments):
        given = json.dumps(arguments, default=str)
        code = f"import json, tests.light_trainer as t; t.{function}(*json.loads({given!r}))"
        return self.run(self.bin / "python", "-c", code)[0]


@pytest.fixture
def trainer(verl_env):
    with contextlib.closing(Trainer(verl_env)) as user:
        yield user


@pytest.mark.slow
def test_the_light_install_resolves_with_verl_and_a_git_url_gives_the_same(verl_env, tmp_path):
    light_install.uv("pip", "check", "--python", verl_env)
    (packages,) = verl_env.glob("lib/*/site-packages")
    assert list(packages.glob("transformers-5.10.*")) and not list(packages.glob("vllm*"))

    checkout, target = light_install.copy_checkout(tmp_path / "checkout"), tmp_path / "target"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        subprocess.run([*git, *command], cwd=checkout, check=True, capture_output=True)
    url = f"git+{checkout.as_uri()}#subdirectory=light"
    light_install.uv("pip", "install", "--python", verl_env, "--no-deps", "--target", target, url)

    def files(root):
        paths = (path for name in light_install.PACKAGES for path in (root / name).rglob("*"))
        return {str(p.relative_to(root)): p.read_bytes() for p in paths if p.is_file() and p.suffix != ".pyc"}

    assert files(target) == files(packages) == files(checkout)


@pytest.mark.slow
def test_a_mixture_of_experts_is_trained_beside_the_services_own_cluster(trainer):
    trainer.write_config("qwen3_moe")
    trainer.call("lack_vllm", trainer.config)
    trainer.run(*trainer.service, "up", trainer.config)
    trainer.call("train", "light", None, "qwen3_moe")
    assert json.loads(trainer.run("rollout", "status", "--json")[0])["version"] == 3
    trainer.run("rollout", "down")
    trainer.assert_nothing_left()


@pytest.mark.slow
def test_the_service_joins_the_trainers_cluster_and_keeps_its_own_environment(trainer):
    trainer.write_config("llama")
    out = trainer.call("train_in_a_worker", trainer.service, trainer.config, "light")
    assert re.search(r"^versions +pass .*vllm 0", out, re.MULTILINE) and "Service 'light' is down" in out
    assert trainer.noted("outside") == []


@pytest.mark.slow
def test_verls_transformers_sends_each_family_as_it_is_stored(trainer):
    folders = [family.save(trainer.root / name, 0) for name, family in FAMILIES.items()]
    for folder in folders:
        (folder / "layout").write_bytes(pickle.dumps(read_layout(str(folder), "bfloat16")))
    assert trainer.call("convert", folders).splitlines() == list(FAMILIES)
