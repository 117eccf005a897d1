"""`rollout report`: how each step's ending is recorded."""

import json
import os

import pytest

from rollout import ServiceConfig
from rollout.checks.report import STEPS, Report, ReportStep, read_tests, run_step, steps


def run(tmp_path, source, *words, timeout=120, **options):
    (tmp_path / "step.py").write_text(source)
    return run_step(
        ReportStep(list(words or ["step"]), **options), os.environ | {"PYTHONPATH": str(tmp_path)}, timeout
    )


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("print('{\"ok\": true}')", {"verdict": "pass", "result": {"ok": True}}),
        ("print('{\"ok\": false}'); exit(1)", {"verdict": "fail", "result": {"ok": False}}),
        ("exit('no cluster')", {"verdict": "fail", "reason": "it exited with 1", "log": "no cluster\n"}),
        ("print('not JSON')", {"verdict": "fail", "reason": "it gave no result"}),
    ],
)
def test_a_step_passes_only_with_a_result_and_a_clean_exit(tmp_path, source, expected):
    assert run(tmp_path, source).items() >= expected.items()


def test_a_step_that_hangs_is_ended(tmp_path):
    assert (
        run(tmp_path, "import signal; signal.pause()", timeout=0.2)["reason"]
        == "it did not finish within 0.2 s"
    )


@pytest.mark.parametrize(
    ("body", "verdict", "passed"),
    [("pass", "pass", 1), ("assert 0", "fail", 0), ("pytest.skip('x')", "not run", 0)],
)
def test_tests_that_were_all_skipped_are_no_pass(tmp_path, monkeypatch, body, verdict, passed):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    source = f"import pytest\ndef test_a(): {body}\ndef test_b(): pytest.skip('needs a GPU')"
    outcome = run(
        tmp_path, source, "pytest", "--junitxml={result}", str(tmp_path / "step.py"), read=read_tests
    )
    assert (outcome["verdict"], outcome["result"]["passed"]) == (verdict, passed)
    assert outcome["result"]["skipped"]["needs a GPU"] == 1


def test_without_a_checkout_the_report_says_what_could_not_run(tmp_path):
    planned = steps(tmp_path / "c.yaml", tmp_path, quick=False)
    assert tuple(planned) == STEPS
    for name in ("tests", "benchmark"):
        assert "--checkout" in run_step(planned[name], {}, 1)["reason"]


def test_the_file_is_whole_after_each_step_and_holds_no_token(tmp_path):
    token, path = "hf_" + "a" * 30, tmp_path / "report.json"
    report = Report(
        ServiceConfig(model="m", engine_args={"hf_token": "plain", "max_num_batched_tokens": 8}), path
    )
    for name in STEPS:
        assert not json.loads(path.read_text())["ok"]
        report.record(name, {"verdict": "pass", "log": f"using {token}"})
    written = json.loads(path.read_text())
    assert (written["format_version"], written["ok"]) == (1, True) and token not in path.read_text()
    assert written["config"]["engine_args"] == {"hf_token": "(removed)", "max_num_batched_tokens": 8}
