"""A trainer and a service that each have their own Python environment."""

import contextlib
import json
import os
import pickle
import platform
import re
import subprocess
import sys

import msgspec
import pytest
import ray

from rollout import RolloutClient, ServiceError, cluster
from rollout.cluster import installation
from rollout.common.version import VERSION
from rollout.models.headers import read_layout
from tests import light_install
from tests.families import FAMILIES
from tests.light_install import ROOT, Trainer


def python(code, cwd=ROOT):
    env = os.environ | {"PYTHONPATH": str(cwd)}
    return subprocess.run([sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True)


def refusal(prelude, cwd=ROOT):
    """The error of a new process that connects to the shared service."""
    connect = f"from rollout import RolloutClient; RolloutClient.connect('shared', {cluster.address()!r})"
    errors = python(f"{prelude}\n{connect}", cwd).stderr
    assert "rollout.errors.ServiceError: " in errors, errors
    return errors.rpartition("ServiceError: ")[2]


def test_a_trainer_with_no_vllm_and_an_older_transformers_uses_every_part(small_team):
    train = light_install.command(
        light_install.environment("light"), "train", "lora", cluster.address(), "llama"
    )
    done = subprocess.run(train, cwd=ROOT, capture_output=True, text=True)
    small_team.sync()  # for later tests, which need to know the weights
    assert done.returncode == 0, done.stderr


def test_what_needs_vllm_says_where_to_run_it():
    with contextlib.closing(Trainer("light")) as trainer:
        assert "transformers 5.10." in trainer.call("lack_vllm", ROOT / "configs/cpu.yaml")
        assert "`rollout gateway` needs vLLM" in trainer.run("rollout", "gateway", code=2)[1]
        trainer.assert_nothing_left()


def test_the_folder_and_a_git_url_install_every_file(tmp_path):
    env, checkout = light_install.environment("light"), light_install.copy_checkout(tmp_path / "checkout")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        subprocess.run([*git, *command], cwd=checkout, check=True, capture_output=True)

    def files(root):
        paths = (path for name in light_install.PACKAGES for path in (root / name).rglob("*"))
        return {str(path.relative_to(root)): path.read_bytes() for path in paths if path.is_file()}

    for name, source in {"folder": "./light", "git": f"git+{checkout.as_uri()}#subdirectory=light"}.items():
        install = ["pip", "install", "--python", env, "--no-deps", "--target", tmp_path / name, source]
        subprocess.run([sys.executable, "-m", "uv", *install], cwd=checkout, check=True)
        assert files(tmp_path / name) == files(checkout)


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


def test_the_service_joins_a_trainers_cluster_and_keeps_its_own_environment():
    with contextlib.closing(Trainer("light")) as trainer:
        trainer.write_config("llama")
        out = trainer.call("train_in_an_actor", trainer.service, trainer.config, "light")
        assert "versions [1, 2]" in out and "Service 'light' is down" in out
        assert trainer.noted("outside") == []


@pytest.fixture
def trainer():
    with contextlib.closing(Trainer("verl")) as user:
        yield user


@pytest.mark.slow
def test_a_mixture_of_experts_is_trained_beside_the_services_own_cluster(trainer):
    trainer.write_config("qwen3_moe")
    trainer.run(trainer.service, "up", trainer.config)
    trainer.call("train", "light", None, "qwen3_moe")
    assert json.loads(trainer.run("rollout", "status", "--json")[0])["version"] == 5
    trainer.run("rollout", "down")
    trainer.assert_nothing_left()


@pytest.mark.slow
def test_a_service_on_verls_cluster_recovers_in_its_own_environment(trainer):
    trainer.write_config("llama")
    out = trainer.call("recover_beside_verl", trainer.service, trainer.config, "light")
    assert "version 2" in out and re.search(r"^versions +pass .*vllm 0", out, re.MULTILINE)


@pytest.mark.slow
def test_verls_transformers_sends_each_family_as_it_is_stored(trainer):
    folders = [family.save(trainer.root / name, 0) for name, family in FAMILIES.items()]
    trainer.call("save_configs", trainer.root)
    for folder in folders:
        (folder / "layout").write_bytes(pickle.dumps(read_layout(str(folder), "bfloat16")))
    assert trainer.call("convert", folders).splitlines() == list(FAMILIES)
