"""`rollout demo`, `verify` and `doctor`, on tiny models."""

import json
import os
import subprocess
import sys
import uuid

import psutil
import pytest
from typer.testing import CliRunner

from examples import swap
from rollout import Trajectory
from rollout.alignment import audit
from rollout.cli import build
from rollout.cli.demo import verdicts
from tests import tiny, trainers
from tests.waiting import until


@pytest.fixture
def config(ray_cluster, tiny_folder, tmp_path):
    (path := tmp_path / "tiny.yaml").write_text(
        f"model: {tiny_folder}\ncpu_threads: 1\nsync:\n  bucket_mb: 4\n"
    )
    return str(path)


def run_json(*arguments):
    result = CliRunner().invoke(build(), [*arguments, "--json"], catch_exceptions=False)
    return result.exit_code, json.loads(result.stdout)


def test_the_demo_aligns_all_13_and_leaves_no_process(tiny_folder, tmp_path):
    mark = uuid.uuid4().hex
    command = ["demo", "--base", tiny_folder, "--tuned", tiny.save_model(tmp_path, 1), "--max-tokens", "640"]
    env = {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"} | {
        "SPT_NOENV": "1",
        "MARK": mark,
    }
    done = subprocess.run(
        [sys.executable, "-m", "rollout", *command], capture_output=True, text=True, env=env, cwd=tmp_path
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.rstrip().endswith("13/13 aligned")
    until(
        lambda: (
            not [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("MARK") == mark]
        ),
        30,
    )


def test_the_demo_counts_only_sound_samples_that_crossed():
    models = [tiny.make_model(0), tiny.make_model(1)]
    old, new = (trainers.scored(model, 4, 8, version=version) for version, model in enumerate(models))
    crossed = Trajectory(
        old.prompt_ids, old.token_ids, old.logprobs[:4] + new.logprobs[4:], [0] * 4 + [1] * 4
    )
    misstamped = Trajectory(old.prompt_ids, old.token_ids, old.logprobs, crossed.versions)
    samples = [crossed, old, misstamped]
    misses = verdicts(samples, audit(samples, dict(enumerate(models))))
    assert misses == [None, "it did not cross the swap", "wrong_version at token 4"]


def test_verify_passes_a_sound_engine_and_says_what_it_left_out(config, tmp_path):
    code, report = run_json(
        "verify", config, "--quick", "--max-tokens", "64", "--html", str(tmp_path / "v.html")
    )
    assert [(row["verdict"], row["problems"]) for row in report["rows"]] == [("pass", [])] * 6, report[
        "not_checked"
    ]
    assert code == 0 and any("NCCL" in line for line in report["not_checked"])
    assert "sync + grammar + preemption" in (tmp_path / "v.html").read_text()


@pytest.mark.slow
def test_verify_meets_drafts_though_its_batches_are_in_a_range_without_any(config):
    with open(config, "a") as file:
        file.write("speculative:\n  method: suffix\n  suffix_decoding_max_tree_depth: 4\n")
        file.write("  num_speculative_tokens_per_batch_size: [[1, 1, 2], [2, 64, 0]]\n")
    code, report = run_json("verify", config, "--quick", "--samples", "2", "--max-tokens", "48")
    assert [(row["verdict"], row["problems"]) for row in report["rows"]] == [("pass", [])] * 6, report["rows"]
    assert code == 0


@pytest.mark.parametrize(
    ("fault", "sign"),
    [
        ("first-token-drop", "[ledger]"),
        pytest.param("accepted-count-race", "the model was fed", marks=pytest.mark.slow),
        pytest.param("early-stamp", "the worker had version", marks=pytest.mark.slow),
        pytest.param("bit-flip", "failed read-back", marks=pytest.mark.slow),
        pytest.param("stale-count-overwrite", "repair", marks=pytest.mark.slow),
        pytest.param("stale-drafts", "repair", marks=pytest.mark.slow),
        pytest.param("grammar-rollback", "repair", marks=pytest.mark.slow),
    ],
)
def test_verify_fails_on_an_injected_fault(config, fault, sign):
    size = (
        ["--samples", "2", "--max-tokens", "32"]
        if fault in ("stale-drafts", "grammar-rollback")
        else ["--max-tokens", "96"]
    )
    code, report = run_json("verify", config, "--inject", fault, *size)
    control, drill = report["rows"]
    assert (code, control["problems"], drill["verdict"]) == (1, [], "fail")
    assert any(sign in problem for problem in drill["problems"])


def test_doctor_checks_the_wire_and_survives_a_dead_peer(config):
    code, report = run_json("doctor", config, "--timeout", "20")
    results = {check["name"]: check["result"] for check in report["checks"]}
    passed = dict.fromkeys(["layout", "versions", "devices", "transport", "bandwidth", "recovery"], "pass")
    passed |= dict.fromkeys(["kept copy", "NCCL_*", "priority"], "pass")
    assert (code, results) == (0, passed | dict.fromkeys(["driver", "kernels", "NCCL"], "not checked")), (
        report
    )


def test_doctor_fails_a_layout_that_does_not_fit_and_settings_that_differ(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_PROTO", "Simple")  # after Ray has started, so its workers lack it
    (path := tmp_path / "big.yaml").write_text("model: m\ndevice: cuda\nengines: 999\n")
    code, report = run_json("doctor", str(path))
    assert code == 1 and "999 GPUs needed" in report["checks"][0]["detail"]
    (settings,) = [check for check in report["checks"] if check["name"] == "NCCL_*"]
    assert settings["result"] == "fail" and "'Simple' on this process" in settings["detail"]


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_report_runs_every_step_and_writes_one_file(tiny_folder, tmp_path):
    (config := tmp_path / "tiny.yaml").write_text(f"model: {tiny_folder}\ndevice: cpu\ncpu_threads: 1\n")
    command = [sys.executable, "-m", "rollout", "report", config, "--quick", "--address", "local"]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    steps = json.loads((tmp_path / "rollout-report.json").read_text())["steps"]
    verdicts = {name: step["verdict"] for name, step in steps.items()}
    assert verdicts == {"doctor": "pass", "tests": "not run", "verify": "pass", "benchmark": "pass"}, steps
    assert done.returncode == 1 and "needs a GPU" in done.stdout
    assert len(steps["verify"]["result"]["rows"]) == 6 and steps["benchmark"]["result"]["sync"]["bytes"]


@pytest.mark.slow
def test_the_swap_example_runs(ray_cluster, tiny_folder, tmp_path, capsys):
    swap.main(tiny_folder, tiny.save_model(tmp_path, 1))
    assert "PASS" in capsys.readouterr().out
