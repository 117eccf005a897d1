"""verl's own GRPO trainer, from its command line and in its own environment, with the service as its rollout side."""

import contextlib
import json
import subprocess
from collections import Counter

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from rollout import load_trajectories
from rollout.alignment import audit
from rollout.cluster import kill
from tests import tiny
from tests.light_install import ROOT, Trainer
from tests.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("verl")]
STEPS, PROMPTS, N = 4, 4, 4
TASK = ROOT / "tests/verl_task.py"
ON_A_CPU = f"""
    algorithm.adv_estimator=grpo data.train_batch_size={PROMPTS} data.max_prompt_length=64 data.max_response_length=160
    data.dataloader_num_workers=0 data.filter_overlong_prompts=False @model.use_remove_padding=False
    @model.enable_gradient_checkpointing=False +@model.override_config.attn_implementation=sdpa
    @actor.strategy=fsdp2 @actor.ppo_mini_batch_size={PROMPTS} @actor.ppo_micro_batch_size_per_gpu=4
    @actor.use_torch_compile=False @actor.fsdp_config.use_torch_compile=False @actor.checkpoint.save_contents=[hf_model]
    @rollout.n={N} @rollout.tensor_model_parallel_size=1 @rollout.log_prob_micro_batch_size_per_gpu=4
    @rollout.agent.num_workers=1 reward.num_workers=1 reward.custom_reward_function.path={TASK}
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 trainer.device=cpu trainer.n_gpus_per_node=1
    trainer.nnodes=1 trainer.logger=[file] trainer.val_before_train=False trainer.total_training_steps={STEPS}
    trainer.save_freq=1 @actor.optim.lr=1e-3 @rollout.name=rollout_service
"""
SEPARATE = """
    trainer.v1.trainer_mode=separate_async @rollout.checkpoint_engine.backend=rollout_service @rollout.nnodes=1
    trainer.v1.separate_async.parameter_sync_step=1
"""
TOOLS = f"""
    @rollout.agent.default_agent_loop=tool_agent @rollout.multi_turn.enable=True @rollout.multi_turn.format=always
    @rollout.multi_turn.function_tool_path={TASK} @rollout.multi_turn.max_assistant_turns=3
"""


class VerlUser(Trainer):
    """Has a Ray cluster of verl's environment, which services join from their own."""

    def __init__(self):
        super().__init__("verl")
        self.base, self.data = tiny.save_model(self.root / "base"), self.root / "prompts.parquet"
        rows = [
            {
                "data_source": "made up",
                "prompt": [{"role": "user", "content": f"Say {index}."}],
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": index},
            }
            for index in range(64)
        ]
        pq.write_table(pa.Table.from_pylist(rows), self.data)
        self.env |= {"VERL_USE_EXTERNAL_MODULES": "tests.verl_stand_ins", "VERL_ENGINE_DEVICE": "cuda"}
        self.env |= {"TORCHDYNAMO_DISABLE": "1", "RAY_AUTH_MODE": "token"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [self.prefix / "bin/python", "-m", "tests.verl_cluster"]
        self.cluster = subprocess.Popen(command, cwd=self.work, env=self.env, **pipes)
        self.env["RAY_ADDRESS"] = self.cluster.stdout.readline().strip()

    def up(self, name, **settings):
        settings |= {
            "model": self.base,
            "name": name,
            "device": "cpu",
            "cpu_threads": 1,
            "max_model_len": 256,
        }
        settings["engine_args"] = {"max_num_seqs": 32, "kv_cache_memory_bytes": 1 << 26}
        self.config.write_text(yaml.safe_dump(settings))
        self.run(self.service, "up", self.config, "--address", self.env["RAY_ADDRESS"])

    def status(self, name="rollout"):
        return json.loads(self.run("rollout", "status", "--json", "--name", name)[0])

    def overrides(self, folder, more=""):
        here = f"""
            @model.path={self.base} data.train_files={self.data} data.val_files={self.data}
            trainer.default_local_dir={folder} +@rollout.engine_kwargs.rollout_service.trajectories={folder}/samples
        """
        return (ON_A_CPU + here + more).replace("@", "actor_rollout_ref.").split()

    def train(self, folder, more=""):
        """Its output goes to a file, since it would fill a pipe that nobody reads yet."""
        command = [self.prefix / "bin/python", "-m", "verl.trainer.main_ppo", *self.overrides(folder, more)]
        logged = f"++ray_kwargs.ray_init.runtime_env.env_vars.VERL_FILE_LOGGER_PATH={folder}/metrics.jsonl"
        with (folder / "output").open("w") as output:
            return subprocess.Popen(
                [*command, logged], cwd=self.work, env=self.env, stdout=output, stderr=output
            )

    def close(self):
        self.cluster.communicate()
        super().close()


@pytest.fixture(scope="module")
def user():
    with contextlib.closing(VerlUser()) as user:
        user.up("rollout", engines=2)
        yield user


def ending(process, folder, code=0):
    process.wait(timeout=600)
    output = (folder / "output").read_text()
    assert process.returncode == code, output[-12_000:]
    return output


def metrics(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line)["data"] for line in path.read_text().splitlines()] if path.exists() else []


def after_a_step(process, folder):
    until(lambda: metrics(folder) or process.poll() is not None, 600)


def audited(user, folder, last_version):
    """The samples, once the audit has passed them against the checkpoints that verl saved for each step."""
    weights = {last_version - STEPS: user.base}
    for step in range(1, STEPS + 1):
        weights[last_version - STEPS + step] = str(folder / f"global_step_{step}/actor/huggingface")
    [part] = (folder / "samples").iterdir()
    samples = load_trajectories(part, partial=True)
    report = audit(samples, weights)
    assert report.ok and set(report.stamps.values()) == {"digests"}, report.summary()
    assert len({digest for sample in samples for digest in sample.digests.values()}) > 1
    assert len(samples) >= STEPS * PROMPTS * N and not any(sample.error for sample in samples)
    assert len(metrics(folder)) == STEPS
    return samples


def test_the_default_mode_trains_on_policy_on_two_ranks(user, tmp_path):
    ending(user.train(tmp_path, "trainer.n_gpus_per_node=2 @actor.strategy=fsdp"), tmp_path)
    samples = audited(user, tmp_path, user.status()["version"])
    assert (
        list(Counter(tuple(sample.digests.values()) for sample in samples).values()) == [PROMPTS * N] * STEPS
    )
    for step in metrics(tmp_path):
        assert step["training/rollout_probs_diff_max"] < 0.05
        assert step["training/off_policy/trajectory_staleness_worst/max"] == 0
        assert step["training/off_policy/trajectory_staleness/min"] == 0


def test_agents_go_on_through_syncs_and_an_engines_death_in_the_asynchronous_mode(user, tmp_path):
    victim = user.status()["engines"][0]
    process = user.train(tmp_path, SEPARATE + TOOLS)
    after_a_step(process, tmp_path)
    kill([psutil.Process(victim["pid"])])
    output = ending(process, tmp_path)
    status = user.status()
    assert status["restarts"] == 1 and "Error in _run_prompt" not in output
    samples = audited(user, tmp_path, status["version"])
    assert sum(len(sample.turns) == 3 for sample in samples) > len(samples) / 2
    assert max(step["training/off_policy/trajectory_staleness_worst/max"] for step in metrics(tmp_path)) > 0


def test_requests_from_verls_client(user, tmp_path):
    user.run("python", "-m", "tests.verl_requests", user.base, *user.overrides(tmp_path))


def test_colocated_engines_sleep_while_verl_trains(user, tmp_path):
    user.up("turns", colocate=True)
    more = "trainer.v1.trainer_mode=colocate_async +@rollout.engine_kwargs.rollout_service.name=turns"
    ending(
        user.train(tmp_path, f"{more} ++trainer.checkpoint_callback_class=tests.verl_task.ExpectsSleep"),
        tmp_path,
    )
    assert [each.read_text() for each in tmp_path.glob("*/asleep")] == ["True"] * STEPS
    audited(user, tmp_path, user.status("turns")["version"])
    user.run("rollout", "down", "--name", "turns")


def test_the_trainer_stops_with_the_cause_when_the_service_does(user, tmp_path):
    """Before its first sync after that, verl would fail one prompt after another for ever."""
    (user.work / "hold").touch()
    (user.work / "called").unlink(missing_ok=True)
    process = user.train(tmp_path, SEPARATE + TOOLS)
    until(lambda: process.poll() is not None or (user.work / "called").exists(), 600)
    user.run("rollout", "down", "--name", "rollout")
    (user.work / "hold").unlink()
    assert "ServiceError: service 'rollout' has stopped" in ending(process, tmp_path, code=1)[-3000:]
    assert metrics(tmp_path) == []
