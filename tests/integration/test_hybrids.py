"""Hybrid models through the service: generating, syncing in mid-generation, preemption, failover and the audit."""

import os
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollout import Sampling
from rollout.alignment import audit
from scheduler_ext import core_calls
from tests import tiny
from tests.hybrids import make_hybrid, rounding, save_hybrid
from tests.rig import Rig, prompts
from tests.tiny_drafts import save_eagle3_head
from trainer_bridge import TrainerBridge

pytestmark = pytest.mark.usefixtures("ray_cluster")
slow = pytest.mark.slow
PATIENT = {"sync": {"timeout_s": 120}, "recovery": {"stall_timeout_s": 180, "client_timeout_s": 60}}


def assert_exact(rig, samples):
    report = rig.assert_sound(samples)
    has_experts = "num_experts_per_tok" in Path(rig.config.model, "config.json").read_text()
    assert {each.routed_experts is not None for each in samples} == {has_experts}
    assert report.max_error < rounding(rig.config.model)
    assert report.checked_tokens == sum(len(each.token_ids) for each in samples)


def exercise(rig, kind, length, prompt):
    """Both kinds of sync, a cached prefix and preemption. `prompt` is longer than a block of the cache."""
    sampling = Sampling(n=2, max_tokens=length, ignore_eos=True, seed=1)
    for seed, clear_cache in ((1, True), (2, False)):
        job = rig.hold([prompt, *prompts(1, 5)], sampling, tokens=2)
        # A trainer of the published shape may hold the text model alone.
        model = make_hybrid(seed, kind)
        rig.sync(
            make_hybrid(seed) if kind == "qwen3_5" and clear_cache else model, model, clear_cache=clear_cache
        )
        rig.client.resume()
        assert {(tuple(sorted({*t.versions})), t.stale_kv) for t in job.result()} == {
            ((seed - 1, seed), not clear_cache)
        }
        assert_exact(rig, job.result())
    short = Sampling(max_tokens=4, ignore_eos=True)
    rig.client.generate([prompt], short)
    computed = rig.total("prefill_tokens")
    assert_exact(rig, rig.client.generate([prompt], short))
    assert rig.total("prefill_tokens") - computed < len(prompt)
    job = rig.hold(prompts(2), sampling, tokens=2)
    rig.drill(core_calls.rollout_preempt, 2)
    rig.client.resume()
    assert all(any(resume.recomputed for resume in t.resumes) for t in job.result())
    assert_exact(rig, job.result())


def fail_over(rig, length):
    job = rig.hold(prompts(2), Sampling(max_tokens=length, ignore_eos=True), tokens=2)
    os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
    rig.client.resume()
    assert all("failover" in [resume.cause for resume in t.resumes] for t in job.result())
    assert_exact(rig, job.result())


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("qwen3_5", 1),
        pytest.param("qwen3_5_text", 2, marks=slow),
        pytest.param("qwen3_next", 2, marks=slow),
        pytest.param("qwen3_5_moe_text", 1, marks=slow),
    ],
)
def test_a_hybrid_model_agrees_with_transformers_through_syncs_and_preemption(tmp_path, kind, ranks):
    with Rig(save_hybrid(tmp_path, 0, kind), name="hybrid", tensor_parallel=ranks, **PATIENT) as rig:
        exercise(rig, kind, 80, *prompts(1, 150))
        if ranks > 1:
            fail_over(rig, 80)


@slow
def test_a_hybrid_model_passes_the_audit_in_bfloat16_and_fails_over(tmp_path):
    with Rig(save_hybrid(tmp_path, 0, "qwen3_5"), name="hybrid", dtype="bfloat16", **PATIENT) as rig:
        job = rig.hold(prompts(8, 40), Sampling(n=2, max_tokens=80, ignore_eos=True))
        rig.sync(make_hybrid(1, "qwen3_5"))
        os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
        rig.client.resume()
        assert rig.assert_sound(job.result()).stamps == {0: "digests", 1: "digests"}


def mtp_rig(folder, **settings):
    speculative = {"method": "mtp", "num_speculative_tokens": 2}
    engine_args = {"max_num_seqs": 4} | settings.pop("engine_args", {})
    return Rig(folder, name="mtp", speculative=speculative, engine_args=engine_args, **PATIENT | settings)


def acceptance(rig):
    before = [rig.total(name) for name in ("drafts_accepted", "drafts_proposed")]
    assert_exact(
        rig, rig.client.generate(prompts(3), Sampling(max_tokens=12, temperature=0, ignore_eos=True))
    )
    return (rig.total("drafts_accepted") - before[0]) / (rig.total("drafts_proposed") - before[1])


@slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("qwen3_5", {}), ("qwen3_next", {"tensor_parallel": 2})],
)
def test_mtp_agrees_too_and_a_trainers_head_is_synced_and_restored(tmp_path, kind, layout):
    with mtp_rig(save_hybrid(tmp_path / "0", 0, kind), **layout, max_model_len=256) as rig:
        first = acceptance(rig)
        exercise(rig, kind, 16, *prompts(1, 140))
        trainer = load_file(f"{save_hybrid(tmp_path / '3', 3, kind)}/model.safetensors")
        with TrainerBridge(rig.client, trainer) as bridge:
            rig.weights[bridge.sync().version] = tmp_path / "snapshot"
            bridge.snapshot(tmp_path / "snapshot")
        (file,) = (tmp_path / "snapshot").glob("*.safetensors")
        torch.testing.assert_close(load_file(file), trainer, rtol=0, atol=0)
        synced = acceptance(rig)
        assert 0 < rig.client.status().engines[0].draft_acceptance < 1
        fail_over(rig, 16)
        assert acceptance(rig) == synced
        # The first policy under the trainer's head, and then under its own, as vLLM's loader had read it.
        rig.sync(make_hybrid(0, kind))
        stale = acceptance(rig)
        with TrainerBridge(rig.client, make_hybrid(0, kind.replace("3_5", "3_5_text"))) as bridge:
            bridge.snapshot(tmp_path / "completed")  # with the checkpoint's head, and its tower
        (file,) = (tmp_path / "completed").glob("*.safetensors")
        torch.testing.assert_close(
            load_file(file), load_file(tmp_path / "0" / "model.safetensors"), rtol=0, atol=0
        )
        with TrainerBridge(rig.client, load_file(tmp_path / "0" / "model.safetensors")) as bridge:
            rig.weights[bridge.sync().version] = tmp_path / "0"
        print(f"acceptance of {kind}: {first:.2f} with its own head, {stale:.2f} with another policy's")
        assert stale < first == acceptance(rig)
        assert rig.total("ledger_findings") == 0


@slow
@pytest.mark.parametrize(("dtype", "caching"), [("float32", True), ("bfloat16", False)])
def test_another_rows_accepted_count_is_caught_when_it_is_read(tmp_path, dtype, caching):
    folder, args = save_hybrid(tmp_path / "first"), {"enable_prefix_caching": caching}
    with mtp_rig(folder, dtype=dtype, max_model_len=256, engine_args=args) as rig:
        # These cross the edges of blocks, where a sound count is 1.
        batch = [prompts(4, length)[i] for i, length in enumerate((20, 27, 52, 59))]
        job = rig.hold(batch, Sampling(max_tokens=48, temperature=0, ignore_eos=True), tokens=1)
        rig.drill(core_calls.rollout_arm, "accepted-count-race")
        rig.client.resume()
        (struck,) = [t for t in job.result() if t.error]
        assert "accepted count" in struck.error and rig.total("faults_fired") == 1
        rig.assert_sound([t for t in job.result() if not t.error])
        if dtype == "float32":
            found = {finding.level: finding.index for finding in audit([struck], rig.weights).findings}
            assert found["rescore"] == found["ledger"] == struck.ledger_index
        newer = save_hybrid(tmp_path / "newer", 1)
        rig.sync(load_file(f"{newer}/model.safetensors"), newer)  # with its head
        rig.assert_sound(rig.client.generate(batch, Sampling(max_tokens=8, ignore_eos=True)))
        assert rig.client.status().restarts == 0


@slow
def test_the_guard_on_counts_is_quiet_when_only_some_steps_have_drafts(tmp_path):
    speculative = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 3}
    settings = {"speculative": speculative, "max_model_len": 256, "engine_args": {"max_num_seqs": 4}}
    with Rig(save_hybrid(tmp_path), name="ngram-hybrid", **settings, **PATIENT) as rig:
        batch = [prompts(4, length)[i] for i, length in enumerate((20, 27, 52, 59))]
        few = dict.fromkeys((40, 41, 42), 30)  # so that the output repeats itself
        assert_exact(rig, rig.client.generate(batch, Sampling(max_tokens=48, temperature=0, logit_bias=few)))
        assert 0 < rig.total("drafts_accepted") < rig.total("drafts_proposed")


@slow
def test_eagle3_runs_and_its_head_is_synced(tmp_path, tiny_folder):
    speculative = {"method": "eagle3", "model": save_eagle3_head(tmp_path / "0"), "num_speculative_tokens": 2}
    with Rig(
        tiny_folder, name="eagle3", speculative=speculative, engine_args={"max_num_seqs": 4}, **PATIENT
    ) as rig:
        first = acceptance(rig)
        job = rig.hold(prompts(2), Sampling(max_tokens=16, ignore_eos=True), tokens=2)
        rig.sync(tiny.make_model(1))
        rig.client.resume()
        assert_exact(rig, job.result())
        stale = acceptance(rig)
        rig.sync(tiny.make_model(1), draft=save_eagle3_head(tmp_path / "1", 1))
        synced = acceptance(rig)
        print(
            f"acceptance of EAGLE-3: {first:.2f}, then {stale:.2f} with the first head, {synced:.2f} with the new"
        )
        assert min(first, synced) > stale
        fail_over(rig, 16)
        assert acceptance(rig) == synced
