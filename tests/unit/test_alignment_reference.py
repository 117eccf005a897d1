"""Where weights come from, what is left of them afterwards, and how much is held at once."""

import gc
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout.alignment import audit, scorer
from rollout.errors import InputError
from tests import tiny
from tests.unit.test_alignment_support import found, generate, model, prompts


def test_checkpoints_and_loaders_are_held_one_at_a_time(tmp_path):
    samples = generate({v: model(v) for v in range(4)}, [0, 1, 1, 2, 3], prompts(2))
    loaded = []

    def load(seed):
        if any(ref() for ref in loaded):
            gc.collect()
        assert not any(ref() for ref in loaded)
        fresh = tiny.make_model(seed)
        loaded.append(weakref.ref(fresh))
        return fresh

    tiny.save_model(tmp_path, 0)
    steps = []
    weights = {0: tmp_path} | {v: lambda v=v: load(v) for v in (1, 2, 3, 4)}
    assert audit(samples, weights, progress=lambda *step: steps.append(step)).ok
    assert len(loaded) == 3
    assert steps == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    tiny.save_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"model\.norm\.weight"):
        audit(generate({0: model(0)}, [0], prompts(1)), {0: tmp_path})


def test_a_live_trainer_is_left_as_it_was():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.5, init_lora_weights=False)
    trainer = get_peft_model(tiny.make_model(0, attention_dropout=0.5), config).eval()
    samples = generate({0: trainer}, [0] * 6, prompts(2))
    trainer.train().activation_checkpointing_enable()
    trainer.get_base_model().model.norm.eval()
    modes = [module.training for module in trainer.modules()]
    before = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
    random_state = torch.get_rng_state()

    def never_compile(graph, inputs):
        raise AssertionError("the audit compiled the model")

    trainer.get_base_model().model.layers[0].compile(backend=never_compile)
    with torch.autocast("cpu"):
        assert audit(samples, {0: torch.compile(trainer, backend=never_compile)}).ok
    assert [module.training for module in trainer.modules()] == modes
    assert all(torch.equal(tensor, before[name]) for name, tensor in trainer.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert audit(samples, {0: model(0)}).findings  # the adapter mattered


@pytest.mark.parametrize(
    ("kind", "overrides"), [("gpt2", {}), ("mistral", {"sliding_window": 8}), ("qwen3_moe", {})]
)
def test_long_sequences_go_in_bounded_chunks(monkeypatch, kind, overrides):
    models = {v: tiny.make_model(v, kind, **overrides) for v in (0, 1)}
    stamps = [0] * 6 + [1] * 10
    samples = generate(models, stamps, prompts(2, 40)) + generate(
        models, stamps, prompts(1, 20), keep_kv=True
    )
    monkeypatch.setattr(scorer, "LOGIT_ELEMENTS", 4 * tiny.VOCAB)
    monkeypatch.setattr(scorer, "STEP_TOKENS", 16)
    logits, inputs = [], []
    models[1].lm_head.register_forward_hook(lambda _, __, output: logits.append(output.numel()))
    models[1].get_input_embeddings().register_forward_hook(lambda _, ids, __: inputs.append(ids[0].numel()))
    report = audit(samples, models)
    assert (report.ok, report.checked_tokens) == (True, 48)
    assert (max(logits), max(inputs)) == (4 * tiny.VOCAB, 16)


def test_a_sample_longer_than_the_position_table_fails_alone():
    gpt2 = {0: tiny.make_model(0, "gpt2", n_positions=8)}
    (full,) = generate(gpt2, [0] * 4, prompts(1, 5))
    assert found(audit([full, replace(full, prompt_ids=[5] * 20)], gpt2)) == [(1, 0, "overrun")]


@pytest.mark.slow
def test_the_checker_never_imports_the_engine():
    code = "import sys, rollout.alignment; sys.exit('vllm' in sys.modules or 'ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
