import json

import pytest
import typer
from typer.testing import CliRunner

from rollout.cli.audit import audit
from rollout.errors import InputError
from rollout.storage import load_trajectories, save_trajectories
from tests import tiny
from tests.plant import corrupt
from tests.unit.test_alignment_support import generate, model, prompts

BOTH = ("--weights", "0=v0", "--weights", "1=v1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    samples = generate({0: model(0), 1: model(1)}, [0] * 4 + [1] * 6, prompts(2))
    save_trajectories(folder / "good.parquet", samples)
    save_trajectories(folder / "bad.parquet", [samples[0], corrupt(samples[1], "doubled", 5)])
    for version in (0, 1):
        tiny.save_model(folder / f"v{version}", version)
    return folder


@pytest.fixture
def run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    app = typer.Typer()
    app.command()(audit)
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_pass(run):
    result = run("good.parquet", *BOTH)
    assert (result.exit_code, result.stdout[:4]) == (0, "PASS")


def test_a_finding_as_json_and_html(run, folder):
    result = run("bad.parquet", *BOTH, "--json", "--html", "page.html", "--control", "good.parquet")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["format_version"], report["ok"]) == (1, 1, False)
    assert [(f["trajectory"], f["index"], f["kind"]) for f in report["findings"]] == [(1, 5, "doubled")]
    assert report["signs"][0]["control_count"] == 2
    assert "doubled" in (folder / "page.html").read_text(encoding="utf-8")


def test_missing_versions_fail_unless_partial(run):
    result = run("good.parquet", "--weights", "1=v1")
    assert (result.exit_code, result.stdout[:12]) == (1, "INCONCLUSIVE")
    assert run("good.parquet", "--weights", "1=v1", "--partial").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--weights", "v0", "--weights", "1=v1"), "VERSION=PATH"),
        (("--weights", "./absent"), "no checkpoint folder"),
        (("--weights", "0=v0", "--weights", "0=v1"), "twice"),
        (("--weights", "0=./absent"), "no checkpoint folder"),
        ((*BOTH, "--device", "abacus"), "abacus"),
        ((*BOTH, "--html", "absent/page.html"), "no folder"),
        ((*BOTH, "--html", "good.parquet"), "overwrite"),
    ],
)
def test_bad_arguments(run, arguments, message):
    with pytest.raises(InputError, match=message):
        run("good.parquet", *arguments)
    assert len(load_trajectories("good.parquet")) == 2
