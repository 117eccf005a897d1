"""TRL's own trainers against the endpoint. They have its URL and none of our code."""

import contextlib
import copy
import os
import re
import signal
import subprocess

import pytest
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback
from vllm.utils.network_utils import get_open_port

from rollout import load_trajectories
from rollout.gateway import TrainerEndpoint
from rollout.models.pretrained import load_language_model
from tests import tiny
from tests.endpoint_rig import ON_STAND_INS, ROOT, running_gateway
from tests.foreign import stand_ins
from tests.foreign.rewards import first_token
from tests.rig import fresh_model
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:TRL currently supports vLLM")

SETTINGS = dict(learning_rate=1e-2, num_generations=4, per_device_train_batch_size=8, temperature=0.8)
SETTINGS |= dict(use_cpu=True, bf16=False, activation_checkpointing=False, disable_tqdm=True)
SETTINGS |= dict(logging_steps=1, save_strategy="no", report_to="none")
CHATS = [[{"role": "user", "content": word}] for word in ("one", "two", "three", "four")]
LORA = {"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}


@pytest.fixture(autouse=True)
def nccl():
    with stand_ins.for_trl():
        yield
    assert stand_ins.mismatches == []


class Weights(TrainerCallback):
    """Keeps the trainer's weights after each number of steps. Those are what its syncs send, in order."""

    def __init__(self, after_step=lambda step: None):
        self.models, self._after_step = [], after_step

    def on_train_begin(self, args, state, control, model, **_):
        self.models.append(copy.deepcopy(model.state_dict()))

    def on_step_end(self, args, state, control, model, **_):
        self.models.append(copy.deepcopy(model.state_dict()))
        self._after_step(state.global_step)


def train(rig, folder, kind, after_step=lambda step: None, lora=False, **settings):
    """Returns the trainer's log and the endpoint's record, which has passed the audit."""
    import peft
    import trl

    base = rig.base if lora else fresh_model()
    base = load_language_model(base) if isinstance(base, str) else base
    base.save_pretrained(name := str(folder / "policy"))
    weights, record = Weights(after_step), folder / "run"
    with TrainerEndpoint(rig.client, aliases=[name], record=record) as endpoint:
        config = getattr(trl, f"{kind}Config")(
            str(folder), vllm_server_base_url=endpoint.url, **SETTINGS | settings
        )
        trainer = getattr(trl, f"{kind}Trainer")(
            name,
            first_token,
            config,
            Dataset.from_dict({"prompt": CHATS * 16}),
            processing_class=tiny.make_tokenizer(),
            callbacks=[weights],
            peft_config=LoraConfig(**LORA) if lora else None,
        )
        trainer.train()
    for report, state in zip(endpoint.reports, weights.models, strict=False):
        model = peft.get_peft_model(copy.deepcopy(base), LoraConfig(**LORA)) if lora else tiny.make_model()
        model.load_state_dict(state)
        rig.weights[report.version] = model
    if not lora:
        rig.base = model
    samples = load_trajectories(record)
    rig.assert_sound(samples)
    used = {version for sample in samples for version in sample.versions}
    least = 2 if kind == "AsyncGRPO" else 3  # that trainer may have sampled for several steps ahead
    assert len(used) >= least and used <= {report.version for report in endpoint.reports}
    assert (
        len({report.digest for report in endpoint.reports}) == len(endpoint.reports) >= settings["max_steps"]
    )
    return trainer.state.log_history[:-1], samples


def server_mode(**settings):
    return dict(use_vllm=True, vllm_mode="server", vllm_group_port=get_open_port(), **settings)


@pytest.mark.parametrize("top_k", [0, 8])
def test_grpo_in_server_mode_samples_from_the_weights_that_it_has(rig, tmp_path, top_k):
    log, samples = train(
        rig, tmp_path, "GRPO", **server_mode(max_steps=3, max_completion_length=6, top_k=top_k)
    )
    assert len(samples) == 3 * 8 and {bool(sample.kept_ids) for sample in samples} == {bool(top_k)}
    assert max(step["sampling/sampling_logp_difference/max"] for step in log) < 1e-3


def test_grpo_in_server_mode_loads_each_steps_adapter(small_team, tmp_path):
    rig, before = small_team, set(small_team.client.status().adapters)
    log, samples = train(
        rig, tmp_path, "GRPO", lora=True, **server_mode(max_steps=3, max_completion_length=6)
    )
    assert {sample.adapter for sample in samples} == {f"trl-policy-v{n}" for n in (1, 2, 3)}
    assert max(step["sampling/sampling_logp_difference/max"] for step in log) < 1e-3
    assert set(rig.client.status().adapters) - before == {"trl-policy-v3"}
    rig.client.remove_adapter("trl-policy-v3")


def test_async_grpo_trains_on_through_an_engines_death(rig, tmp_path):
    killed = []

    def kill_a_busy_engine(step):
        """TRL may have nothing in flight when a step ends, so any step from the second on will do."""
        if step >= 2 and not killed:
            rig.client.pause()
            with contextlib.suppress(AssertionError):
                until(rig.active, 3)
            killed.extend(
                [engine.pid for engine in rig.client.status().engines if engine.active_requests][:1]
            )
            for pid in killed:
                os.kill(pid, signal.SIGKILL)
            rig.client.resume()

    settings = dict(max_steps=5, max_completion_length=48, top_k=20, max_staleness=3)
    log, samples = train(rig, tmp_path, "AsyncGRPO", kill_a_busy_engine, **settings)
    assert any(resume.cause == "failover" for sample in samples for resume in sample.resumes)
    assert not any(step.get("rollout/vllm_retry_count") for step in log) and len(log) == 5


@pytest.mark.slow
def test_async_grpo_loads_each_steps_adapter(small_team, tmp_path):
    rig, before = small_team, set(small_team.client.status().adapters)
    log, _ = train(
        rig, tmp_path, "AsyncGRPO", lora=True, max_steps=5, max_completion_length=48, max_staleness=1
    )
    assert not any(step.get("rollout/vllm_retry_count") for step in log) and len(log) == 5
    assert set(rig.client.status().adapters) - before == {"trl-policy-v5", "trl-policy-v6"}
    for name in ("trl-policy-v5", "trl-policy-v6"):
        rig.client.remove_adapter(name)


@pytest.mark.slow
def test_the_async_example_learns(rig, tmp_path):
    before = rig.client.version
    options = ["--task", "letters", "--lr", "5e-3", "--steps", "16", "--out", tmp_path]
    try:
        with running_gateway() as url:
            command = [*ON_STAND_INS, "examples/trl_async_grpo.py", url, *options]
            printed = subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)
        assert rig.client.version == before + 17
    finally:
        rig.sync()
    first, last = map(float, re.findall(r"\d\.\d+", printed.rpartition("Mean reward")[2]))
    assert last > first + 0.08  # without learning, the two differ by about 0.017
