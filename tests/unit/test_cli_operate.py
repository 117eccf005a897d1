"""The operating commands without a cluster: their refusals, what a job ships, and what status shows."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import yaml
from rich.console import Console

from rollout import ServiceConfig, cli, cluster
from rollout.cli.operate import _cluster_for
from rollout.cli.status_view import render
from rollout.cluster import connection, head, jobs, nodes, private, registry
from rollout.errors import InputError, ServiceError
from rollout.types import EngineStatus, ServiceStatus

ROOT = Path(__file__).parents[2]


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Run a command that must be refused in one line, and return that line."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-a-secret")
    for variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        monkeypatch.delenv(variable, raising=False)
    for module in (cluster, connection):
        monkeypatch.setattr(module, "started_by_hand", lambda: None)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    # Ray would cache this process's token, which the session's cluster depends on.
    monkeypatch.setattr(
        "ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled", lambda _: {}, raising=True
    )
    Path("good.txt").write_text("hello\n")
    Path("bad.jsonl").write_text('"fine"\n\n{"prompt": 3}\n')
    Path("good.yaml").write_text("model: m\n")
    Path("typo.yaml").write_text("model: m\nengine: 2\n")

    def refused(*arguments):
        monkeypatch.setattr(sys, "argv", ["rollout", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        error = capsys.readouterr().err
        assert (stop.value.code, error.count("\n")) == (2, 1), error
        return error

    return refused


@pytest.fixture
def port():
    """Ours, and closed until a test listens on it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held


def address_of(port):
    return f"127.0.0.1:{port.getsockname()[1]}"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("up typo.yaml", "did you mean 'engines'"),
        ("up good.yaml --name a/b", "name"),
        ("status", "no service is running here"),
        ("scale 2", "no service is running here"),
        ("push . --step 3 --force", "no service is running here"),
        ("down --name other", "no service named 'other'"),
        ("generate good.txt", "no service is running here"),
        ("generate bad.jsonl", "bad.jsonl, line 3"),
        ("generate missing.txt", "cannot read missing.txt"),
        ("generate good.txt --top-p 2", "top_p"),
        ("generate good.txt --json-schema missing.json", "cannot read missing.json"),
        ("generate good.txt -o good.txt", "would overwrite the input"),
        ("generate bad.jsonl -o .", "it is a folder"),
        ("generate bad.jsonl -o good.txt/out.parquet", "cannot write"),
        ("submit -- true", "--address"),
        ("submit --config typo.yaml -- true", "did you mean 'engines'"),
        ("submit --working-dir good.txt -- true", "must be a folder"),
    ],
)
def test_refusals_come_before_any_work_and_leave_nothing(refused, arguments, cause):
    before = sorted(os.listdir())
    assert cause in refused(*arguments.split())
    assert sorted(os.listdir()) == before


def test_the_default_output_is_never_replaced(refused):
    Path("good.trajectories.parquet").write_text("an earlier run")
    assert "give --output" in refused("generate", "good.txt")


def test_an_unreachable_cluster_is_explained(refused, port):
    address = address_of(port)
    assert f"cannot reach a Ray cluster at {address}" in refused("up", "good.yaml", "--address", address)
    assert "job API's URL" in refused("status", "--address", f"http://{address}")
    assert f"cannot reach a Ray job API at http://{address}" in refused(
        "submit", "--address", address, "true"
    )


def test_a_silent_job_api_does_not_hang(refused, port, monkeypatch):
    port.listen()
    monkeypatch.setattr(jobs, "_ANSWER_S", 0.1)
    assert "did not answer" in refused("submit", "--address", address_of(port), "true")


def test_a_busy_metrics_port_is_refused(refused, port):
    port.listen()
    assert "in use" in refused("up", "good.yaml", "--metrics-port", str(port.getsockname()[1]))


def write_head_record(pid, version=1):
    record = {"pid": pid, "address": "", "jobs": "", "folder": "", "trainer_gpus": 0}
    (cluster.records() / "head").mkdir(parents=True, exist_ok=True)
    (cluster.records() / "head" / "record").write_text(json.dumps({"format": version, "head": record}))


@pytest.fixture
def start_head(refused, tmp_path, monkeypatch):
    """Start a process that has a head's command line and record, and seems to have no service."""
    monkeypatch.setattr(connection, "address", lambda: "")
    monkeypatch.setattr(nodes, "services", list)
    monkeypatch.setattr(private, "stop_private", lambda: None)

    def start_head():
        module, source = "rollout.cluster.head", tmp_path / "rollout/cluster/head.py"
        source.parent.mkdir(parents=True)
        (tmp_path / "rollout/__init__.py").touch()
        source.write_text("import sys; print(flush=True); sys.stdin.read()")
        process = stack.enter_context(running("-m", module, cluster.records(), "0", "0"))
        write_head_record(process.pid)
        return process

    with contextlib.ExitStack() as stack:
        yield start_head


@contextlib.contextmanager
def running(*arguments):
    """Run Python, and enter the block once it has printed an empty line."""
    with subprocess.Popen(
        [sys.executable, *arguments], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline() == b"\n"
            yield process
        finally:
            process.kill()


def test_a_stale_record_never_names_another_process(refused):
    write_head_record(os.getpid())
    assert head.find() is None


def test_a_head_is_found_and_ended(start_head):
    process = start_head()
    assert head.find().pid == process.pid
    assert head.end_if_idle()
    assert process.wait(10) == -signal.SIGTERM
    assert head.find() is None


HOLD_LEASE = """
import sys
from rollout.cluster import connection, head

connection.acquire = lambda *_, **__: None
with head.lease(0, None):
    print(flush=True)
    sys.stdin.read()
"""


def test_the_head_stays_until_every_holder_of_a_lease_has_died(start_head, monkeypatch):
    start_head()
    monkeypatch.chdir(ROOT)
    with running("-c", HOLD_LEASE):
        with running("-c", HOLD_LEASE):
            assert not head.end_if_idle()
        assert not head.end_if_idle()
    assert head.end_if_idle()


def test_the_locks_are_the_flocks_that_the_previous_release_takes(start_head, monkeypatch):
    start_head()
    monkeypatch.setattr(connection, "acquire", lambda *_, **__: None)
    folder = cluster.records() / "head"
    with (folder / "turn").open("a") as turn, (folder / "leases").open("a") as leases:
        with head.lease(0, None):
            with pytest.raises(BlockingIOError):
                fcntl.flock(leases, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(leases, fcntl.LOCK_SH)
        assert head.find() is not None
        with head._turn(), pytest.raises(BlockingIOError):
            fcntl.flock(turn, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_cache_folder_that_cannot_be_written_is_explained(refused, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("good.txt"))
    with pytest.raises(ServiceError, match="set XDG_CACHE_HOME"):
        head.end_if_idle()


@pytest.mark.parametrize(("value", "cache"), [("/c", "/c"), ("", "/h/.cache"), ("relative", "/h/.cache")])
def test_records_are_in_the_cache_folder(monkeypatch, value, cache):
    monkeypatch.setenv("HOME", "/h")
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    assert cluster.records() == Path(cache, "rollout", socket.gethostname())


def test_a_service_record_has_format_1_and_a_damaged_one_is_ignored(refused, port, monkeypatch):
    port.listen()
    monkeypatch.setattr(registry, "address", lambda: address_of(port))
    cluster.remember("s")
    assert json.loads((cluster.records() / "s.json").read_text()) == {
        "format": 1,
        "address": address_of(port),
    }
    for index, damaged in enumerate([b"", b"[]", b'{"format": 1}', b'{"format": 1, "address": "\xff"}']):
        (cluster.records() / f"{index}.json").write_bytes(damaged)
    assert cluster.known() == {"s": address_of(port)}


def test_a_head_record_of_another_format_is_ignored(start_head):
    write_head_record(start_head().pid, version=2)
    assert head.find() is None


def test_arguments_reach_the_job_as_text(tmp_path):
    words = ["two words", "$HOME", "a;b", "it's", "*", "", "`pwd`", "line\nbreak"]
    code = "import json, os, sys; print(json.dumps([os.environ['ROLLOUT_CONFIG'], *sys.argv[1:]]))"
    line = jobs.entrypoint([sys.executable, "-c", code, *words], has_config=True)
    output = subprocess.check_output(line, shell=True, cwd=tmp_path)
    assert json.loads(output) == [str(tmp_path / ".rollout-config.yaml"), *words]


def test_a_job_ships_sources_and_config_but_no_environment(tmp_path):
    folder = tmp_path / "work"
    for name in ("a.py", "pkg/b.py", ".venv/x", "py311/pyvenv.cfg", "py311/x", ".git/x", "runs/x", "c.yaml"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / ".gitignore").write_text("runs/\n*.yaml\n")
    (folder / "dangling").symlink_to("nowhere")
    (tmp_path / "out").mkdir()
    jobs.pack(folder, b"model: m\n", tmp_path / "out/job.zip")
    with zipfile.ZipFile(tmp_path / "out/job.zip") as archive:
        assert set(archive.namelist()) == {"a.py", "pkg/b.py", ".gitignore", ".rollout-config.yaml"}
        assert archive.read(".rollout-config.yaml") == b"model: m\n"
    with (folder / "pkg/weights.bin").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match=r"\.rayignore.*largest: pkg"):
        jobs.pack(folder, None, tmp_path / "out/job.zip")


def test_status_shows_text_as_text():
    engine = EngineStatus("e0", "serving", 3, 77, 5, kv_usage=0.25, counters={"tokens": 1200})
    status = ServiceStatus("s", "[red]m[/x]", 3, [engine], target_engines=2, last_failure="e1: \x1b[2J")
    console = Console(width=120, color_system=None)
    with console.capture() as capture:
        console.print(render(status, ["Logs l"]))
    lines = capture.get().splitlines()
    assert lines[:3] == [
        "s: [red]m[/x], version 3",
        "1 of 2 engine(s) serving, 0 restart(s)",
        r"Last failure: e1: \x1b[2J",
    ]
    assert lines[7].split() == ["e0", "serving", "-", "3", "5", "0", "25%", "0%", "0", "1,200", "77", "-"]


def test_job_files_name_configs_that_load():
    named = {
        path.name: yaml.safe_load(path.read_text())["env_vars"]["ROLLOUT_CONFIG"]
        for path in (ROOT / "configs/ray").glob("*.yaml")
        if not path.name.startswith("kuberay")
    }
    assert "cpu.yaml" in named
    for name, path in named.items():
        assert path == f"configs/{name}"
        ServiceConfig.load(ROOT / path)


def test_the_kuberay_cluster_fits_its_config():
    job, gateway = yaml.safe_load_all((ROOT / "configs/ray/kuberay-h100.yaml").read_text())
    spec, (port,) = job["spec"], gateway["spec"]["ports"]
    assert f"rollout gateway --host 0.0.0.0 --port {port['port']} " in spec["entrypoint"]
    assert (
        gateway["spec"]["selector"]
        == spec["rayClusterSpec"]["headGroupSpec"]["template"]["metadata"]["labels"]
    )
    path = yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"]["ROLLOUT_CONFIG"]
    config = ServiceConfig.load(ROOT / path.removeprefix("/app/"))
    (workers,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    assert {"name": "RAY_worker_niceness", "value": "0"} in container["env"]
    assert any(resource.startswith("rdma/") for resource in container["resources"]["limits"])
    each = container["resources"]["limits"]["nvidia.com/gpu"]
    assert workers["replicas"] * each == config.engines * config.tensor_parallel + config.trainer_gpus


def test_the_kuberay_entrypoint_starts_the_gateway_and_the_trainer_in_the_cluster(tmp_path):
    """KubeRay pastes it into a shell after `ray job submit --`. Ray joins the words again, for a shell on the head."""
    job = next(yaml.safe_load_all((ROOT / "configs/ray/kuberay-h100.yaml").read_text()))
    programs = {
        "ray": 'shift 3; printf "%s\\n" "$@"',
        "rollout": 'echo "gateway $*"',
        "python": 'echo "trainer $*"',
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)

    def shell(line):
        path = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
        return subprocess.run(
            ["bash", "-ce", line], env=path, capture_output=True, text=True
        ).stdout.splitlines()

    submitted = shell(f"ray job submit -- {job['spec']['entrypoint']} ; true")
    assert not [line for line in submitted if line.startswith("trainer")]
    assert sorted(shell(subprocess.list2cmdline(submitted))) == [
        "gateway gateway --host 0.0.0.0 --port 8000 --wait 3600",
        "trainer /app/train.py",
    ]


def test_up_gives_a_trainer_on_gpus_no_cpu_engines(refused, monkeypatch):
    lease = SimpleNamespace(trainer_gpus=1, folder="kept")
    monkeypatch.setattr(head, "lease", lambda *_: contextlib.nullcontext(lease))
    with _cluster_for(ServiceConfig(model="m", trainer_gpus=1), None, None) as config:
        assert (config.device, config.trainer_gpus) == ("cuda", 0)
