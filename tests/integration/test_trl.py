"""The real TRL on the shared tiny service. As a script, this file is one rank of the two-process test."""

import copy
import importlib
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollout import ConfigError, RolloutClient, RolloutError, ServiceError
from tests import tiny
from tests.rig import fresh_model
from trainer_bridge import padded_batch, token_logprobs

CHAT = [{"role": "user", "content": "hi"}]
TOO_LONG = "x" * 2000


@pytest.fixture
def service(rig):
    yield rig
    rig.sync()


def first_token(completion_ids, **_):
    return [ids[0] / tiny.VOCAB for ids in completion_ids]


def make_trainer(client, folder, prompts=("one", "two"), model=None, trainer=None, **settings):
    """It starts from weights that the service has never seen. `rounds` gets what each generation gave."""
    from datasets import Dataset
    from trl import GRPOConfig

    from trainer_bridge.trl import RolloutGRPOTrainer

    defaults = dict(max_steps=2, learning_rate=1e-2, num_generations=4, max_completion_length=6)
    defaults |= dict(per_device_train_batch_size=8, per_device_eval_batch_size=8, shuffle_dataset=False)
    defaults |= dict(use_cpu=True, bf16=False, activation_checkpointing=False, disable_tqdm=True)
    defaults |= dict(logging_steps=1, save_strategy="no", report_to="none")
    rounds = []

    def reward(completion_ids, **_):
        assert completion_ids == [t.token_ids or [tiny.EOS] for t in made.last_trajectories]
        rounds.append((made.last_trajectories, copy.deepcopy(made.model.state_dict())))
        return first_token(completion_ids)

    dataset = Dataset.from_dict({"prompt": list(prompts)})
    config = GRPOConfig(str(folder), **defaults | settings)
    made = RolloutGRPOTrainer(
        model or fresh_model(),
        reward,
        config,
        dataset,
        dataset,
        tiny.make_tokenizer(),
        client=client,
        **trainer or {},
    )
    made.rounds = rounds
    return made


def assert_on_policy(rig, rounds, build=tiny.make_model):
    """Each round was sampled by exactly the weights that the trainer had at the time."""
    for samples, state in rounds:
        (version,) = {v for sample in samples for v in sample.versions}
        rig.weights[version] = model = build()
        model.load_state_dict(state)
        rig.assert_sound(samples)


def versions(trainer):
    return [samples[0].versions[0] for samples, _ in trainer.rounds]


def test_it_syncs_first_and_whenever_the_step_changes(service, tmp_path):
    start = service.client.version
    settings = dict(gradient_accumulation_steps=2, steps_per_generation=1, temperature=0.7)
    trainer = make_trainer(
        service.client, tmp_path, ["one", "two"] * 2, eval_strategy="steps", eval_steps=2, **settings
    )
    trainer.train()
    assert versions(trainer) == [start + 1] * 2 + [start + 2] * 2 + [start + 3] * 2
    encode = trainer.processing_class.encode
    for samples, _ in trainer.rounds:
        assert [t.prompt_ids for t in samples] == [encode("one")] * 4 + [encode("two")] * 4
    assert len({t.seed for samples, _ in trainer.rounds for t in samples}) == 6 * 8
    assert trainer.state.log_history[0]["sampling/sampling_logp_difference/max"] < 1e-3

    trainer.model.load_state_dict(fresh_model().state_dict())  # new weights at the same step
    trainer.evaluate()
    assert versions(trainer)[6:] == [start + 4] * 2
    assert_on_policy(service, trainer.rounds)


def test_it_logs_a_streams_metrics_through_trl(service, tmp_path):
    trainer = make_trainer(service.client, tmp_path, eval_strategy="steps", eval_steps=1)
    trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    training = trainer.rounds[:: len(trainer.rounds) // 2]  # an evaluation follows each of the two steps
    for row, (samples, _) in zip(rows, training, strict=True):
        assert row["rollout/tokens/sampled"] == sum(len(t.token_ids) for t in samples)
        assert row["rollout/length/mean"] == pytest.approx(row["completions/mean_length"])
        waits = {name: value for name, value in row.items() if name.startswith("rollout/wait/")}
        assert sum(waits.values()) == pytest.approx(row["rollout/trainer/wait_s"])
        assert (
            row["rollout/trainer/wait_s"] > waits["rollout/wait/sync_s"] > 0 == waits["rollout/wait/tools_s"]
        )
    assert rows[0]["rollout/sync/total_s"] == rows[0]["rollout/sync_s"] and rows[0]["rollout/sync/nbytes"] > 0


def test_it_pushes_an_adapter_alone_and_trains_while_the_engines_sleep(small_team, tmp_path):
    from peft import LoraConfig
    from transformers import TrainerCallback

    class Watch(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            asleep.append(rig.client.status().asleep)

    def lora():
        return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")

    rig, asleep = small_team, []
    with pytest.raises(ConfigError, match="`adapter` without `peft_config`"):
        make_trainer(rig.client, tmp_path, trainer={"adapter": "trl"})
    settings = {"peft_config": lora(), "adapter": "trl", "callbacks": [Watch()]}
    trainer = make_trainer(rig.client, tmp_path, model=rig.adapter().unload(), trainer=settings)
    trainer.train()
    status = rig.client.status()
    assert asleep == [True, True] and not status.asleep and status.adapters["trl"] == versions(trainer)[-1]
    assert {sample.adapter for samples, _ in trainer.rounds for sample in samples} == {"trl"}
    assert_on_policy(
        rig, trainer.rounds, lambda: rig.adapter(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"])
    )


def test_chat_prompts_and_lora(service, tmp_path):
    from peft import LoraConfig, get_peft_model

    def lora():
        return LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")

    trainer = make_trainer(service.client, tmp_path, [CHAT, CHAT], trainer={"peft_config": lora()})
    trainer.train()
    (samples, _), (_, trained) = trainer.rounds
    assert (
        trainer.processing_class.decode(samples[0].prompt_ids) == "<s><turn>user\nhi</s>\n<turn>assistant\n"
    )
    assert len({tuple(t.token_ids) for t in samples}) == 8
    assert all(weight.any() for name, weight in trained.items() if "lora_B" in name)
    assert_on_policy(service, trainer.rounds, lambda: get_peft_model(tiny.make_model(), lora()))


def test_the_correction_weights_the_loss_when_trainer_and_engine_differ(service, tmp_path):
    trainer = make_trainer(service.client, tmp_path, vllm_importance_sampling_mode="token_truncate")
    with trainer._own_bridge():
        inputs = trainer._generate_and_score_completions([{"prompt": "one"} for _ in range(8)])
    batch = padded_batch(trainer.last_trajectories)
    advantages = inputs["advantages"][batch.trajectory_index][batch.loss_mask]
    plain = -advantages.mean().item()
    assert trainer.compute_loss(trainer.model, inputs).item() == pytest.approx(plain, abs=1e-4)

    with torch.no_grad():
        trainer.model.model.norm.weight.mul_(torch.linspace(0.2, 1.8, 64))
        ratios = (token_logprobs(trainer.model, batch) - batch.logprobs).exp()[batch.loss_mask]
    corrected = -(ratios.clamp(max=3.0) * advantages).mean().item()
    assert abs(corrected - plain) > 2e-3
    assert trainer.compute_loss(trainer.model, inputs).item() == pytest.approx(corrected, abs=1e-4)
    trainer.vllm_importance_sampling_correction = False
    assert trainer.compute_loss(trainer.model, inputs).item() == pytest.approx(plain, abs=1e-4)


def test_a_failed_sample_is_in_neither_the_loss_nor_its_groups_baseline(service, tmp_path):
    trainer = make_trainer(service.client, tmp_path)
    rows = [{"prompt": prompt} for prompt in ["one", TOO_LONG, "one", "one"]]
    with trainer._own_bridge(), pytest.warns(UserWarning, match="1 failed samples .* too long"):
        inputs = trainer._generate_and_score_completions(rows)
    good = [t for t in trainer.last_trajectories if not t.error]
    rewards = torch.tensor(first_token([t.token_ids for t in good]))
    expected = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    torch.testing.assert_close(inputs["advantages"][[0, 2, 3]], expected)
    assert inputs["advantages"][1] == 0 and not (inputs["completion_mask"] * inputs["tool_mask"])[1].any()
    assert inputs["num_items_in_batch"] == sum(len(t.token_ids) for t in good)
    assert trainer.compute_loss(trainer.model, inputs).isfinite()

    with pytest.raises(ServiceError, match=r"every sample of step 0 failed: .*too long"):
        make_trainer(service.client, tmp_path, [TOO_LONG] * 2).train()


@pytest.mark.parametrize(
    "settings",
    [
        {"vllm_structured_outputs_regex": "[ab]{3}", "top_k": 5, "top_p": 0.9, "min_p": 0.1},
        {"vllm_structured_outputs_regex": "[ab]{3}", "repetition_penalty": 1.1},
    ],
    ids=["kept tokens", "whole vocabulary"],
)
def test_narrowed_sampling_reaches_the_engine_and_leaves_the_importance_ratio_at_1(
    service, tmp_path, settings
):
    trainer = make_trainer(service.client, tmp_path, max_steps=1, **settings)
    trainer.train()
    ratios = [
        trainer.state.log_history[0][f"sampling/importance_sampling_ratio/{end}"] for end in ("min", "max")
    ]
    assert ratios == pytest.approx([1, 1], abs=1e-3)
    for sample in trainer.last_trajectories:
        assert len(sample.text) == 3 and set(sample.text) <= {"a", "b"}
        assert sample.sampling.top_k == settings.get("top_k", 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 30},
        {"top_k": 200, "top_p": 0.6, "temperature": 0.7},
        {"top_k": 200, "min_p": 0.3, "temperature": 1.3},
        {"top_p": 0.6, "vllm_importance_sampling_correction": False},
    ],
    ids="-".join,
)
def test_the_gradient_is_over_the_kept_tokens_where_it_is_on_trls_own_vllm(service, tmp_path, settings):
    """The reference truncates with transformers' own processors, and knows nothing of the engine's sets."""
    # With fixed weights the samples are fixed. Others may give a group one reward, and so no gradient.
    trainer = make_trainer(service.client, tmp_path, model=tiny.make_model(7), loss_type="bnpo", **settings)
    args, model = trainer.args, trainer.model
    rows = [{"prompt": prompt} for prompt in ["one", "one", TOO_LONG, "one"]]
    with trainer._own_bridge(), pytest.warns(UserWarning, match="1 failed"):
        inputs = trainer._generate_and_score_completions(rows)
    (ours,) = torch.autograd.grad(trainer.compute_loss(model, inputs), model.model.norm.weight)

    cuts = [TopKLogitsWarper(args.top_k or tiny.VOCAB), TopPLogitsWarper(args.top_p)]
    terms = []
    for row, sample in enumerate(trainer.last_trajectories):
        if sample.error:
            continue
        ids = torch.tensor(sample.prompt_ids + sample.token_ids)
        whole = kept = model(ids[None]).logits[0, len(sample.prompt_ids) - 1 : -1] / args.temperature
        for cut in [MinPLogitsWarper(args.min_p or 0.0), *cuts]:
            kept = cut(None, kept)
        tokens = torch.tensor(sample.token_ids)[:, None]
        sampled = kept.log_softmax(-1).gather(1, tokens)[:, 0]
        given = inputs["sampling_per_token_logps"][row, : len(tokens)]
        torch.testing.assert_close(given, sampled.detach(), atol=1e-4, rtol=0)
        logprobs = (
            sampled
            if args.vllm_importance_sampling_correction
            else whole.log_softmax(-1).gather(1, tokens)[:, 0]
        )
        terms.append(-inputs["advantages"][row] * logprobs)
    (expected,) = torch.autograd.grad(torch.cat(terms).mean(), model.model.norm.weight)
    assert expected.abs().max() > 1e-2
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_vllm": True},
        {"use_transformers_continuous_batching": True},
        {"generation_kwargs": {"num_beams": 2}},
        {"temperature": 0.0},
        {"loss_type": "vespo"},
        {"top_p": 0.9},
        {"min_p": 0.1},
        {"repetition_penalty": 1.1, "top_k": 5},
        {"rollout_func": print},
        {"quantization_config": {"load_in_4bit": True}},
    ],
    ids="-".join,
)
def test_what_it_would_get_wrong_is_refused_by_name(rig, tmp_path, settings):
    name = next(iter(settings))
    if name in ("rollout_func", "quantization_config"):
        settings = {"trainer": settings}
    with pytest.raises(ConfigError, match=f"refuses `{name}"):
        make_trainer(rig.client, tmp_path, **settings)


def test_without_trl_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    monkeypatch.delitem(sys.modules, "trainer_bridge.trl", raising=False)
    with pytest.raises(ImportError, match=r"rollout-service\[trl\]") as caught:
        importlib.import_module("trainer_bridge.trl")
    assert isinstance(caught.value, RolloutError)


def test_the_private_names_that_we_use_are_still_in_trl():
    from trl import GRPOTrainer

    for name in ("_tokenize_prompts", "_calculate_rewards"):
        assert hasattr(GRPOTrainer, name), f"TRL has moved GRPOTrainer.{name}: update trainer_bridge/trl.py"


@pytest.mark.slow
def test_two_processes_share_a_group_and_draw_different_samples(service, tmp_path):
    from tests.integration.test_examples import torchrun

    start = service.client.version
    torchrun("-m", "tests.integration.test_trl", tmp_path)
    first, second = (pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(2))
    assert service.client.version == start + 2
    for (ours, our_weights), (theirs, their_weights) in zip(first, second, strict=True):
        assert len({tuple(t.prompt_ids) for t in ours + theirs}) == 1
        assert len({tuple(t.token_ids) for t in ours + theirs}) == 4
        torch.testing.assert_close(our_weights, their_weights)
    assert_on_policy(service, first + second)
    tokens = sum(len(t.token_ids) for t in first[0][0] + second[0][0])
    assert pickle.loads((tmp_path / "logs").read_bytes())[0]["rollout/tokens/sampled"] == tokens


@pytest.mark.parametrize(
    ("own", "engines", "gpus"),
    [
        ([0, 1, 2, 3], "45", [0, 1, 2, 3]),
        ([0], "1", [0]),
        ([], "234567", [0, 1]),
        ([4, 5], "01", None),
        ([], "0", None),
    ],
)
def test_device_map_auto_keeps_off_the_engines_gpus(monkeypatch, tmp_path, own, engines, gpus):
    from transformers.integrations.accelerate import _get_device_map
    from trl import GRPOConfig

    from trainer_bridge.trl import _off_the_engines

    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, model_init_kwargs={"dtype": "float32"})
    with torch.device("meta"):
        model = tiny.make_model(num_hidden_layers=16, tie_word_embeddings=False)
    monkeypatch.setattr(GRPOConfig, "device", torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: SimpleNamespace(uuid=gpu.index))
    service = SimpleNamespace(controller=SimpleNamespace(call=lambda _: set(engines)))
    client = SimpleNamespace(trainer_gpus=lambda: own, _loop=SimpleNamespace(service=service))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (70 << 30, 80 << 30))
    if gpus is None:
        with pytest.raises(ConfigError, match="rollout trainer-gpus"):
            _off_the_engines(client, config)
        return
    kept = _off_the_engines(client, config)
    assert config.model_init_kwargs == {"dtype": "float32"} and kept.model_init_kwargs["dtype"] == "float32"
    spread = _get_device_map(model, "auto", kept.model_init_kwargs["max_memory"], None)
    assert (set(spread.values()), kept.n_gpu) == (set(gpus), 1)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    ranked = make_trainer(RolloutClient.connect("shared"), out, per_device_train_batch_size=2)
    ranked.train()
    (out / f"rank{ranked.accelerator.process_index}").write_bytes(pickle.dumps(ranked.rounds))
    if ranked.accelerator.is_main_process:
        (out / "logs").write_bytes(pickle.dumps(ranked.state.log_history))
    torch.distributed.destroy_process_group()
