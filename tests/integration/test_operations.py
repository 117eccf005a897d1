"""The commands as a user runs them, on a cluster that `rollout up` starts."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
import yaml

from rollout import load_trajectories
from rollout.cluster import family, is_running, kill
from tests.scrape import read_page
from tests.waiting import until

ROOT = Path(__file__).parents[2]

# Every Python process notes itself, and each address that it looks up or calls. Only loopback gets through.
WITNESS = """
import ipaddress, os, socket, sys

def note(name, text):
    with open(os.path.join(os.path.dirname(__file__), name), "a") as file:
        file.write(text + "\\n")

def hook(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host in (None, "", "localhost", socket.gethostname())
    note("local" if local else "outside", f"{host} {sys.orig_argv[1:4]}")
    if not local:
        raise OSError("this test allows loopback only")

note("started", f"{os.getpid()} {sys.orig_argv[1:4]}")
sys.addaudithook(hook)
"""


def metric(url, name, home):
    """The sum of a metric's series on a Prometheus endpoint, or None if it is not there."""
    values = re.findall(rf"^ray_rollout_{name}{{.*}} (\S+)$", read_page(url, home), re.MULTILINE)
    return sum(map(float, values)) if values else None


class User:
    """Someone with a home, a temporary folder and so a Ray token of their own, and no Ray settings."""

    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="ops"))  # short, since Ray puts sockets in it
        self.work, self.witness = self.root / "work", self.root / "witness"
        for folder in (self.work, self.witness, self.root / "home"):
            folder.mkdir()
        (self.witness / "sitecustomize.py").write_text(WITNESS)
        self.began = time.time()
        theirs = ("RAY_", "VLLM_", "GLOO_", "ROLLOUT_")
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(theirs)} | {
            "HOME": str(self.root / "home"),
            "XDG_CACHE_HOME": str(self.root / "cache"),
            "RAY_TMPDIR": str(self.root),
            "VLLM_CACHE_ROOT": os.environ.get("VLLM_CACHE_ROOT", str(Path.home() / ".cache/vllm")),
            "PYTHONPATH": f"{self.witness}:{ROOT}",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_metrics_report_interval_ms": "1000",
        }

    def start(self, *command, **env):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(list(map(str, command)), cwd=self.work, env=self.env | env, **pipes)

    def finish(self, process, code=0):
        out, err = process.communicate(timeout=500)
        assert process.returncode == code, out + err
        return out, err

    def run(self, *command, code=0, **env):
        return self.finish(self.start(*command, **env), code)

    def metric(self, name):
        return metric(self.places["Metrics"], name, self.root / "home")

    def assert_nothing_left(self, timeout=5):
        with contextlib.suppress(AssertionError):
            until(lambda: not self.processes(), timeout)
        assert [process.cmdline() for process in self.processes()] == []

    def noted(self, name):
        return (self.witness / name).read_text().splitlines() if (self.witness / name).exists() else []

    def processes(self):
        """What the user's commands started and is still running: Python's, and Ray's own servers."""
        pids = {int(line.split()[0]) for line in self.noted("started")}
        found = {
            process
            for process in psutil.process_iter(["cmdline", "create_time"])
            if (process.pid in pids and process.info["create_time"] > self.began - 2)
            or f"{self.root}/ray/" in " ".join(process.info["cmdline"] or [])
        }
        return [each for each in {member for root in found for member in family(root)} if is_running(each)]

    def close(self):
        kill(self.processes())
        shutil.rmtree(self.root, ignore_errors=True)


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    pytest.fail(f"the output ended without {text!r}")


@pytest.fixture(scope="module")
def user(tiny_folder):
    """With the service `ops` up. Its config lies outside the working folder."""
    with contextlib.closing(User()) as user:
        user.config = user.root / "service.yaml"
        settings = {"model": tiny_folder, "name": "ops", "max_model_len": 1024, "cpu_threads": 1}
        settings["engine_args"] = {"max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}
        user.config.write_text(yaml.safe_dump(settings))
        out, _ = user.run("rollout", "up", user.config)
        user.places = dict(re.findall(r"^(Ray address|Job API|Metrics) +(\S+)$", out, re.MULTILINE))
        yield user


def test_status_finds_the_only_service_and_keeps_watching(user):
    watch = user.start("rollout", "status", "--watch", "--json")
    first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
    watch.send_signal(signal.SIGINT)
    user.finish(watch)
    assert first["name"] == second["name"] == "ops"
    assert [engine["state"] for engine in first["engines"]] == ["serving"]
    assert first["cluster"]["jobs"] == user.places["Job API"]


def test_a_second_up_is_refused_and_harms_nothing(user):
    assert "already running" in user.run("rollout", "up", user.config, code=2)[1]
    out, _ = user.run("rollout", "status", "--name", "ops", "--address", user.places["Ray address"])
    assert "1 of 1 engine(s) serving" in out


def test_generate_writes_in_order_names_failures_and_moves_the_metrics(user):
    before = user.metric("tokens_total") or 0
    rows = ['"ab"', "", "[1, 9, 8]", '{"prompt_ids": [99999]}', '[{"role": "user", "content": "hi"}]']
    (user.work / "p.jsonl").write_bytes("\r\n".join(rows).encode("utf-16"))
    _, err = user.run("rollout", "generate", "p.jsonl", "-n", 2, "--max-tokens", 5, "--ignore-eos", code=1)
    assert re.search("p.jsonl, line 4: token id 99999", err)
    samples = load_trajectories(user.work / "p.trajectories.parquet")
    assert [(t.prompt_index, t.sample_index) for t in samples] == [(p, s) for p in range(4) for s in range(2)]
    assert [len(t.token_ids) for t in samples] == [5, 5, 5, 5, 0, 0, 5, 5]
    assert samples[2].prompt_ids == [1, 9, 8]
    assert not list(user.work.glob("*.partial"))
    until(lambda: user.metric("tokens_total") == before + 30)
    until(lambda: user.metric("serving_engines") == 1)
    for name in ("ledger_findings", "repairs", "nonfinite_logits", "sync_failures", "failovers"):
        until(lambda name=name: user.metric(f"{name}_total") == 0)  # there before its first event


def test_ctrl_c_keeps_the_finished_samples(user):
    (user.work / "many.txt").write_text("".join(f"prompt {i}\n" for i in range(5000)))
    command = "rollout", "generate", "many.txt", "-o", "part.parquet", "--max-tokens", 32, "--ignore-eos"
    process = user.start(*command)
    read_until(process.stderr, "of 5000 samples")
    for name in ("tokens_per_second", "active_requests", "kv_usage", "queue_depth", "client_queue_depth"):
        until(lambda name=name: user.metric(name))
    process.send_signal(signal.SIGINT)
    out, _ = user.finish(process, 130)
    samples = load_trajectories(user.work / "part.parquet")
    assert f"wrote {len(samples)} of 5000" in out
    assert {(t.finish_reason, len(t.token_ids)) for t in samples} == {("length", 32)}
    assert [t.prompt_index for t in samples] == sorted({t.prompt_index for t in samples})
    until(lambda: user.metric("active_requests") == 0)


def test_a_killed_generate_keeps_the_finished_samples(user):
    (user.work / "many.txt").write_text("".join(f"prompt {i}\n" for i in range(5000)))
    output = user.work / "killed.parquet"
    process = user.start("rollout", "generate", "many.txt", "-o", output, "--max-tokens", 32, "--ignore-eos")
    read_until(process.stderr, "of 5000 samples")
    flushed = until(lambda: load_trajectories(output, partial=True))
    process.kill()
    user.finish(process, -signal.SIGKILL)
    samples = load_trajectories(output, partial=True)
    assert samples[: len(flushed)] == flushed
    assert {(t.finish_reason, len(t.token_ids)) for t in samples} == {("length", 32)}
    until(lambda: user.metric("active_requests") == 0)


def test_push_makes_a_folder_the_next_version(user, tiny_folder):
    shutil.copytree(tiny_folder, user.work / "step-7")
    out, _ = user.run("rollout", "push", "step-7", "--step", 7)
    assert "version 1 (step 7)" in out and "version 1 (step 7)" in user.run("rollout", "status")[0]


def test_a_job_gets_its_config_and_arguments_and_uses_the_service(user):
    (user.work / "job.py").write_text(
        "import json, os, sys\n"
        "from rollout import RolloutClient, Sampling, ServiceConfig\n"
        "os.chdir('/')\n"
        "client = RolloutClient.connect(ServiceConfig.load(os.environ['ROLLOUT_CONFIG']).name)\n"
        "(sample,) = client.generate(['a'], Sampling(max_tokens=3, ignore_eos=True))\n"
        "print('RESULT', json.dumps([len(sample.token_ids), os.environ['RAY_ADDRESS'], *sys.argv[1:]]))\n"
        "sys.exit(7)\n"
    )
    words = ["two words", "$HOME; echo", "--help"]
    submit = "rollout", "submit", "--address", user.places["Job API"], "--config", user.config
    # Ray's own client would prefer this variable, and the cluster's address is not a job API.
    elsewhere = {"RAY_ADDRESS": f"http://{user.places['Ray address']}"}
    out, _ = user.run(*submit, "--", "python", "job.py", *words, code=7, **elsewhere)
    assert re.findall("^RESULT (.*)", out, re.MULTILINE) == [
        json.dumps([3, user.places["Ray address"], *words])
    ]


def test_a_jobs_tasks_find_its_config_and_the_folder_is_left_alone(user):
    folder = user.root / "tasks"
    folder.mkdir()
    (folder / ".gitignore").write_text("*.yaml\n")
    (folder / "job.py").write_text(
        "import os, pathlib, ray\n"
        "read = ray.remote(num_cpus=0)(lambda: pathlib.Path(os.environ['ROLLOUT_CONFIG']).read_text())\n"
        "print(ray.get(read.remote()))\n"
    )
    before = folder.stat().st_mtime_ns
    submit = "rollout", "submit", "--working-dir", folder, "--config", user.config
    assert user.config.read_text() in user.run(*submit, "--", "python", "job.py")[0]
    assert folder.stat().st_mtime_ns == before


def test_ctrl_c_stops_the_job(user):
    process = user.start("rollout", "submit", "--", "sh", "-c", 'echo "PID"=$$; exec sleep 600')
    job = psutil.Process(int(read_until(process.stdout, "PID=").partition("=")[2]))
    process.send_signal(signal.SIGINT)
    user.finish(process, 130)
    assert not is_running(job)


def test_plain_ray_job_submit_works_with_the_job_files(user):
    shutil.copytree(ROOT / "configs", user.work / "configs")
    (user.work / "show.sh").write_text('grep "^device" "$ROLLOUT_CONFIG"\n')
    submit = "ray", "job", "submit", "--address", user.places["Job API"]
    out, _ = user.run(*submit, "--runtime-env", "configs/ray/cpu.yaml", "--", "sh", "show.sh")
    assert "device: cpu" in out


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("HOME", "/nonexistent", "is missing"), ("RAY_AUTH_TOKEN", "old", "is wrong")],
)
def test_the_cluster_wants_its_token(user, variable, value, cause):
    command = "rollout", "submit", "--address", user.places["Job API"], "--", "true"
    _, err = user.run(*command, code=2, **{variable: value})
    assert cause in err and "ray get-auth-token" in err


@pytest.mark.slow
def test_scale_grows_and_shrinks_the_fleet(user):
    assert "too small" in user.run("rollout", "scale", 100_000, code=2)[1]
    for engines in (2, 1):
        user.run("rollout", "scale", engines)
        until(lambda engines=engines: user.metric("serving_engines") == engines)


def test_the_cluster_listens_on_loopback_and_calls_nobody(user):
    listening = set()
    for process in user.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            listening |= {each.laddr for each in process.net_connections() if each.status == "LISTEN"}
    printed = {int(re.search(r":(\d+)", place)[1]) for place in user.places.values()}
    assert len(printed) == 3 and printed <= {port for _, port in listening}
    assert [
        at for at in listening if not ipaddress.ip_address(at.ip.removeprefix("::ffff:")).is_loopback
    ] == []
    # The API server is the process that would ask which cloud it is on.
    assert any("dashboard.py" in line for line in user.noted("started")) and user.noted("local")
    assert user.noted("outside") == []


def test_down_ends_the_service_and_its_cluster(user):
    assert user.processes()
    assert "has ended" in user.run("rollout", "down")[0]
    user.assert_nothing_left()
    assert "no service is running" in user.run("rollout", "status", code=2)[1]


@pytest.mark.parametrize("killed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_failed_up_leaves_no_process(tiny_folder, killed):
    with contextlib.closing(User()) as user:
        (user.work / "big.yaml").write_text(yaml.safe_dump({"model": tiny_folder, "engines": 100_000}))
        process = user.start("rollout", "up", "big.yaml")
        if killed:
            until(lambda: any("dashboard.py" in line for line in user.noted("started")))
            process.kill()
            user.finish(process, -signal.SIGKILL)
        else:
            assert "too small" in user.finish(process, 2)[1]
        user.assert_nothing_left(180 if killed else 5)
