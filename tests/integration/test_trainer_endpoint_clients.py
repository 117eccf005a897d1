"""SkyRL's and verifiers' own clients against the endpoint, each in an environment that has none of our code."""

import json
import subprocess

import peft
import pytest

from rollout import load_trajectories
from rollout.gateway import TrainerEndpoint
from rollout.models.pretrained import load_language_model
from tests.endpoint_rig import ROOT
from tests.foreign import stand_ins
from tests.rig import fresh_model

pytestmark = pytest.mark.slow


def run_client(rig, name, folder, *arguments):
    """Returns the endpoint's reports, and its record, which has the very samples that the client got."""
    if not (python := ROOT / ".venv" / name / "bin/python").exists():
        pytest.skip(f"`make .venv/{name}` builds its environment")
    with stand_ins.for_vllm(), TrainerEndpoint(rig.client, record=folder / "run") as endpoint:
        command = [python, "-m", f"tests.foreign.{name}_client", endpoint.url, endpoint.model, folder]
        subprocess.run([*command, *arguments], cwd=ROOT, check=True, timeout=300)
    samples = load_trajectories(folder / "run")
    got = json.loads((folder / "samples.json").read_text())
    assert sorted(got) == sorted([each.token_ids, each.logprobs] for each in samples)
    assert [each.versions[0] for each in samples] == [r.version for r in endpoint.reports for _ in range(4)]
    return endpoint.reports, samples


def test_skyrl_syncs_in_the_layout_of_its_older_vllm_and_loads_adapters(small_team, tmp_path):
    rig, adapters = small_team, [tmp_path / "first", tmp_path / "second"]
    for folder in adapters:
        rig.adapter().save_pretrained(folder)
    reports, samples = run_client(rig, "skyrl", tmp_path, *adapters)
    for step, report in enumerate(reports[:3]):
        rig.weights[report.version] = rig.base = str(tmp_path / str(step))
    for folder, report in zip(adapters, reports[3:], strict=True):
        rig.weights[report.version] = peft.PeftModel.from_pretrained(load_language_model(rig.base), folder)
    rig.assert_sound(samples)
    assert "skyrl-lora" not in rig.client.status().adapters and stand_ins.mismatches == []


def test_verifiers_samples_from_each_folder_of_weights(rig, tmp_path):
    folders = [str(tmp_path / str(step)) for step in range(3)]
    for folder in folders:
        fresh_model().save_pretrained(folder)
    reports, samples = run_client(rig, "verifiers", tmp_path, *folders)
    for folder, report in zip(folders, reports, strict=True):
        rig.weights[report.version] = rig.base = folder
    rig.assert_sound(samples)
