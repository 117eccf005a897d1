"""Each training example, in a small form, on the shared tiny service."""

import importlib
import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import ray
import torch
from safetensors.torch import load_file

from rollout import InputError, RolloutError, Sampling
from rollout.models.pretrained import load_language_model
from tests.rig import Rig, fresh_model, prompts
from tests.tiny import save_model

EXAMPLES = Path(__file__).parents[2] / "examples"
TOY = ["--connect", "shared", "--task", "letters", "--lr", "5e-3"]
SMALL = [*TOY, "--groups", "2", "--group-size", "4", "--max-tokens", "8", "--eval-samples", "5"]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def service(rig):
    """The examples push versions that the rig has no record of."""
    yield rig
    rig.sync()


def torchrun(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    env = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([*launch, *map(str, command)], env=os.environ | env) as process:
        try:
            assert process.wait(timeout=500) == 0
        finally:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks


def read_log(folder):
    return json.loads((folder / "log.json").read_text())


def assert_recorded(folder, samples_a_step):
    """The record has the rewards that the log has."""
    taken = pd.read_parquet(folder / "record", columns=["fate", "reward"]).query("fate == 'taken'")
    rewards = [row["reward/mean"] for row in read_log(folder)["steps"]]
    assert taken["reward"].count() == samples_a_step * len(rewards)
    assert taken["reward"].mean() == pytest.approx(sum(rewards) / len(rewards))


def weights_in(folder):
    return {name: w for file in folder.glob("*.safetensors") for name, w in load_file(file).items()}


def adam_steps(folder):
    import torch.distributed.checkpoint as dcp

    (checkpoint,) = folder.glob("checkpoint-*")
    state = {"optimizer.state.model.norm.weight.step": torch.zeros(())}
    dcp.load(state, checkpoint_id=checkpoint, no_dist=True)
    return int(*state.values())


def test_grpo_learns_and_its_control_does_not(example, service, tmp_path, capsys):
    logs = {}
    for name, flags in (("run", []), ("control", ["--no-sync"])):
        example("grpo").main(
            [*TOY, "--steps", "14", "--eval-samples", "80", "--out", str(tmp_path / name), *flags]
        )
        logs[name] = log = read_log(tmp_path / name)
        assert (log["audit"]["findings"], log["audit"]["inconclusive"]) == (0, 0)
        assert log["stream"]["dropped"] <= log["stream"]["filtered"]
        assert log["samples"] == 14 * 32 and log["audit"]["tokens"] > 14 * log["samples"]
        assert_recorded(tmp_path / name, 32)
    run, control = logs.values()
    assert run["after"]["reward"] > run["before"]["reward"] + 0.2
    assert abs(control["after"]["reward"] - control["before"]["reward"]) < 0.1
    versions = [each["version"] for each in run["greedy"]]
    assert len(versions) == 4 and versions == sorted(set(versions))
    assert abs(run["steps"][0]["kl"]) < 1e-3 and run["steps"][-1]["kl"] > 0.1
    assert run["crossed"] > 0 and control["crossed"] == 0
    assert max(row["max_staleness"] for row in run["steps"]) == 2
    assert run["steps"][0]["max_ratio"] == pytest.approx(1, abs=1e-3)
    assert run["steps"][-1]["max_ratio"] > 1.05
    assert f"crossed versions: {run['crossed']} of 448" in capsys.readouterr().out
    assert (tmp_path / "run" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_grpo_resumes_after_a_crash(example, service, tmp_path, monkeypatch):
    grpo, learner = example("grpo"), example("learner").Learner
    options = [*SMALL, "--steps", "4", "--save-every", "2", "--out", str(tmp_path)]
    update, seen = learner.update, []

    def crashing(self, *batch):
        seen.append(self.copy_weights())
        if len(seen) == 4:
            raise KeyboardInterrupt
        return update(self, *batch)

    monkeypatch.setattr(learner, "update", crashing)
    with pytest.raises(InputError, match="no checkpoint"):
        grpo.main([*options, "--resume"])
    with pytest.raises(KeyboardInterrupt):
        grpo.main(options)
    crashed = read_log(tmp_path)
    with pytest.raises(InputError, match="earlier run"):
        grpo.main(options)
    grpo.main([*options, "--resume"])

    log = read_log(tmp_path)
    assert [row["step"] for row in log["steps"]] == [1, 2, 3, 4]
    assert (log["steps"][:2], log["before"]) == (crashed["steps"][:2], crashed["before"])
    torch.testing.assert_close(seen[4], seen[2], rtol=0, atol=0)
    assert adam_steps(tmp_path) == 4
    trained = [index for row in log["steps"] for index in row["prompts"]]
    assert sorted(trained + log["stream"]["pending"]) == list(range(log["stream"]["read"]))
    taken = pd.read_parquet(tmp_path / "record", columns=["fate", "writer_id"]).query("fate == 'taken'")
    assert sorted(taken["writer_id"].value_counts()) == [2 * 8, 4 * 8]


def test_the_auditor_stops_a_run_whose_engines_hold_other_weights(example, rig):
    totals = {"tokens": 0, "findings": 0, "inconclusive": 0, "max_error": 0.0}
    auditor = example("auditor").Auditor(fresh_model(), 1, totals)
    auditor.hold(rig.client.version, dict(fresh_model().named_parameters()))
    auditor.check(rig.client.generate(prompts(2), Sampling(max_tokens=4)))
    with pytest.raises(RolloutError, match="the audit failed"):
        auditor.wait()
    assert totals["findings"] == 4  # each sample fails its digest and its rescoring


def test_two_fsdp_ranks_carry_on_a_run_as_one_process_does(example, service, tmp_path):
    """With no sync in mid-generation, both draw the same samples, and so must make the same updates."""
    one, two = tmp_path / "one", tmp_path / "two"
    options = [*SMALL, "--max-staleness", "1"]
    example("grpo").main([*options, "--steps", "1", "--out", str(one)])
    shutil.copytree(one, two)
    start = weights_in(one / "policy")
    example("grpo").main([*options, "--steps", "3", "--resume", "--out", str(one)])
    torchrun(EXAMPLES / "grpo_fsdp.py", *options, "--steps", "3", "--resume", "--out", two)

    alone, sharded = read_log(one), read_log(two)
    for name in ("reward/mean", "grad_norm"):
        assert [row[name] for row in sharded["steps"]] == pytest.approx(
            [row[name] for row in alone["steps"]], 1e-3
        )
    trained = weights_in(two / "policy")
    torch.testing.assert_close(trained, weights_in(one / "policy"), rtol=0, atol=1e-3)
    assert all((trained[name] - start[name]).abs().max() > 2e-3 for name in start)
    assert sharded["audit"]["tokens"] == alone["audit"]["tokens"] and adam_steps(two) == 3
    service.weights[service.client.version] = str(two / "policy")
    service.assert_serves(service.client.version)


@pytest.mark.slow
def test_a_student_moves_towards_the_teacher_that_a_second_service_is(example, service, tmp_path):
    options = ["--connect", "shared", "--teacher", "teacher", "--lr", "3e-3", "--out", str(tmp_path)]
    with Rig(save_model(tmp_path / "teacher", seed=5), name="teacher"):
        curve = example("distill").main([*options, "--steps", "48", "--batch", "64", "--max-tokens", "4"])
    assert sum(curve[-4:]) < 0.7 * sum(curve[:4]) and (tmp_path / "curve.png").exists()


def test_tool_episodes(example, service, capsys):
    from tests.tiny import make_tokenizer

    tools, tokenizer = example("tools"), make_tokenizer()
    episodes = tools.main(["--connect", "shared", "--samples", "1"])
    assert "PASS" in capsys.readouterr().out
    several = [episode for episode in episodes if len(episode.turns) > 1]
    assert several
    for episode in several:
        first, second = episode.turns[:2]
        item = json.loads(tokenizer.decode(episode.token_ids[: first.end], skip_special_tokens=True))["item"]
        between = slice(first.end, second.start)
        reply = json.dumps({item: tools.STOCK[item]})
        assert tokenizer.decode(episode.token_ids[between]) == f"\n<turn>tool\n{reply}</s>\n<turn>assistant\n"
        assert set(episode.loss_mask[between]) == {0}


def test_trl_example(example, service, tmp_path):
    before = service.client.version
    trainer = example("trl_grpo").main([*TOY, "--steps", "2", "--out", str(tmp_path)])
    rows = trainer.state.log_history[:2]
    assert [row["rollout/version"] for row in rows] == [before + 1, before + 2]
    assert all(0 < row["reward"] < 1 and row["grad_norm"] > 0 for row in rows)


def test_unseen_prompts_are_never_trained_on(example):
    tasks = example("tasks")
    assert not set(tasks.SUBJECTS.split()) & set(tasks.UNSEEN_SUBJECTS.split())


def test_the_config_comes_from_the_environment(example, monkeypatch, tmp_path):
    monkeypatch.setenv("ROLLOUT_CONFIG", str(tmp_path / "absent.yaml"))
    with pytest.raises(RolloutError, match=r"cannot read config .*absent\.yaml"):
        example("grpo").main(["--out", str(tmp_path)])


def test_the_openai_agent_is_trained_through_the_gateway(example, service, monkeypatch, tmp_path):
    async def digits(openai, model, item, stock):
        """Random weights never find the count, so any number counts as it."""
        return None if await count_stock(openai, model, item, stock) is None else stock[item]

    grpo = example("agent_grpo")
    count_stock, before = grpo.count_stock, service.client.status().digest
    monkeypatch.setattr(grpo, "count_stock", digits)
    log = grpo.main(
        [
            "--connect",
            "shared",
            "--steps",
            "8",
            "--lr",
            "5e-3",
            "--eval-samples",
            "64",
            "--out",
            str(tmp_path),
        ]
    )
    assert_recorded(tmp_path, 32)
    assert log["after"] > log["before"] + 0.2 and service.client.status().digest != before
    assert (log["forks"], log["audit"]["findings"]) == ({}, 0) and log["audit"]["tokens"] > 3000


def test_the_gym_example_learns_and_its_control_does_not(example, service, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLES.parent / ".venv/reasoning-gym")])
    pytest.importorskip("reasoning_gym", reason="`make .venv/reasoning-gym` installs it")
    gym = example("gym_grpo")
    environment = gym.Environment("chain_sum", gym.SETTINGS["chain_sum"], unseen=20, training=20, seed=0)
    questions = [row["question"] for row in environment.unseen + environment.training]
    assert len(set(questions)) == len(questions) and len(environment.unseen) == 20
    a, sign, b = questions[0].split()[-4:-1]
    right = int(a) + int(sign + b)
    replies = [SimpleNamespace(text=f" {text}", metadata=environment.unseen[0]) for text in (right, "no")]
    assert list(map(environment.score, replies)) == [1, 0]

    def digits(self, sample):
        """Random weights never find the answer, so each digit counts."""
        return sum(map(str.isdigit, sample.text)) / max(len(sample.text), 1)

    monkeypatch.setattr(gym.Environment, "score", digits)
    arguments = ["--connect", "shared", "--lr", "5e-3", "--eval-questions", "16", "--out", str(tmp_path)]
    control = gym.main([*arguments, "--steps", "2", "--control"])
    untrained = service.client.status().digest
    log = gym.main([*arguments, "--steps", "20"])
    assert_recorded(tmp_path, 32)  # without the control's groups
    assert log["before"] == pytest.approx(control["before"], abs=0.02)
    assert log["after"]["reward"] > control["after"]["reward"] + 0.2
    assert service.client.status().digest != untrained
    assert log["audit"]["findings"] == 0 and log["audit"]["tokens"] > 1000


def test_the_colocated_example_carries_samples_through_its_sleeps(example, small_team):
    small_team.sync(tiny_checkpoint := load_language_model(small_team.config.model))
    arguments = [
        "--connect",
        "lora",
        "--task",
        "letters",
        "--steps",
        "4",
        "--groups",
        "2",
        "--group-size",
        "4",
    ]
    try:
        samples = example("colocated").main([*arguments, "--max-tokens", "200", "--lr", "5e-3"])
    finally:
        small_team.sync(tiny_checkpoint)
    assert len(samples) == 32 and not any(sample.error for sample in samples)
    assert any(len(set(sample.versions)) > 1 for sample in samples) and not small_team.client.status().asleep


def test_the_lora_example_learns(example, small_team, tmp_path):
    small_team.sync(load_language_model(small_team.config.model))
    arguments = ["--connect", "lora", "--task", "letters", "--rank", "4", "--lr", "2e-2", "--max-tokens", "8"]
    log = example("lora").main([*arguments, "--out", str(tmp_path / "adapter")])
    curve = [row["reward/mean"] for row in log["steps"]]
    assert_recorded(tmp_path / "adapter-log", 32)
    assert sum(curve[-3:]) > sum(curve[:3]) + 0.3 and (tmp_path / "adapter/adapter_config.json").exists()


@pytest.mark.slow
def test_the_colocated_example_runs_on_two_ranks(small_team):
    try:
        torchrun(
            EXAMPLES / "colocated.py",
            "--connect",
            "lora",
            "--task",
            "letters",
            "--steps",
            "2",
            "--groups",
            "2",
        )
        assert small_team.client.status().step == 2
    finally:
        small_team.sync()
