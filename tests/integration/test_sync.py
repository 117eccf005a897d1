"""Weight syncs that work, and those that are refused, on two real engines."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import ConfigError, Sampling, SyncError, WeightsError
from rollout.alignment import audit, replay_tails
from scheduler_ext import core_calls
from tests import tiny
from tests.rig import LONG, Rig, fresh_model, prompts
from tests.trainers import KINDS
from tests.waiting import until
from trainer_bridge import TrainerBridge

GREEDY = Sampling(max_tokens=96, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("options", [{"mode": "direct"}, {"mode": "staged"}, {"rolling": True}], ids=str)
def test_running_requests_carry_on_under_the_new_weights(rig, options):
    old = rig.client.version
    job = rig.hold(prompts(6), GREEDY)
    held = job.num_tokens
    report = rig.sync(step=17, **options)
    assert (report.version, report.step, report.mode) == (old + 1, 17, options.get("mode", "staged"))
    assert report.nbytes == sum(4 * p.numel() for p in fresh_model().parameters())
    assert list(report.phases) == ["check", "seal", "join", "transfer", "commit"]
    status = rig.client.status()
    assert status.digest == report.digest
    assert [(e.state, e.version) for e in status.engines] == [("serving", old + 1)] * 2
    assert status.paused and job.num_tokens == held  # the user's pause stands
    rig.client.resume()
    samples = job.result()
    assert all(set(t.versions) == {old, old + 1} for t in samples)
    for sample in samples:
        assert len(sample.token_ids) == 96 and not sample.stale_kv
        assert sample.versions == sorted(sample.versions)
    rig.assert_sound(samples)
    assert replay_tails(samples, rig.client.generate).ok


@pytest.mark.parametrize("mode", ["direct", "staged"])
def test_syncs_land_in_unpaused_generation(rig, mode):
    model = fresh_model()
    job = rig.client.submit(prompts(8), Sampling(max_tokens=500, ignore_eos=True))
    with TrainerBridge(rig.client, model) as bridge:
        for _ in range(3):
            seen = job.num_tokens
            until(lambda seen=seen: job.num_tokens > seen + 16 or job.done())
            model.load_state_dict(fresh_model().state_dict())
            rig.weights[bridge.sync(mode=mode).version] = copy.deepcopy(model)
    job.cancel()
    samples = job.result()
    assert max(len(set(t.versions)) for t in samples) >= 3
    rig.assert_sound(samples)


def test_pausing_early_in_the_middle_and_at_the_last_token_changes_no_output(rig):
    same = fresh_model()
    rig.sync(same)
    samplings = [Sampling(max_tokens=length, ignore_eos=True, seed=1) for length in range(2, 34)]
    expected = rig.client.generate(prompts(32), samplings)
    places = set()
    with TrainerBridge(rig.client, same) as bridge:
        for _ in range(8):
            rig.client.pause()
            job = rig.client.submit(prompts(32), samplings)
            until(lambda: rig.active() == 32)
            while not job.done():  # a step or two at a time, with a cache-clearing sync between
                rig.step()
                rig.weights[bridge.sync().version] = same
            samples = job.result()
            rig.assert_same_draws(samples, expected)
            assert [t.error for t in samples] == [None] * 32
            for sample in samples:
                for index in (resume.index for resume in sample.resumes if resume.recomputed):
                    places.add(
                        "last" if index == len(sample.token_ids) - 1 else "early" if index <= 3 else "middle"
                    )
            if len(places) == 3:
                break
    assert places == {"early", "middle", "last"}


def test_a_dropped_first_token_is_caught_by_the_ledger_and_by_rescoring(rig):
    job = rig.hold(prompts(6))
    rig.drill(core_calls.rollout_arm, "first-token-drop")
    try:
        new = rig.sync().version
        rig.client.resume()
        samples = job.result()
    finally:
        rig.drill(core_calls.rollout_arm, None)
    drops = sorted(at for victims in rig.drill(core_calls.rollout_victims) for at in victims.values())
    failed = {position: t for position, t in enumerate(samples) if t.finish_reason == "error"}
    assert drops and sorted(t.ledger_index for t in failed.values()) == drops
    for sample in failed.values():
        assert sample.ledger_index == sample.versions.index(new)
        assert f"token {sample.ledger_index}" in sample.error
    report = audit(samples, rig.weights)
    for level in ("ledger", "rescore"):
        found = {f.trajectory: f.index for f in report.findings if f.level == level}
        assert found == {position: t.ledger_index for position, t in failed.items()}


@pytest.mark.parametrize("mode", ["direct", "staged"])
def test_kept_kv_is_marked_and_never_reaches_a_later_request(rig, mode):
    batch = prompts(2, length=100)
    running = rig.hold(batch)
    queued = rig.client.submit(batch, LONG)
    until(lambda: rig.active() == 4)
    new = rig.sync(mode=mode, clear_cache=False).version
    rig.client.resume()
    kept = running.result()
    assert all(t.stale_kv for t in kept)
    later = queued.result() + rig.client.generate(batch + [t.prompt_ids + t.token_ids for t in kept], LONG)
    assert not any(t.stale_kv for t in later) and {v for t in later for v in t.versions} == {new}
    rig.assert_sound(kept + later)


def test_a_group_recomputes_its_shared_prompt_once(rig):
    job = rig.hold(prompts(2, length=256), LONG.model_copy(update={"n": 8}))
    before, generated = rig.total("prefill_tokens"), job.num_tokens
    rig.sync()
    rig.client.resume()
    job.result()
    # Each sample recomputes its own tokens and at most one block of the prompt.
    assert rig.total("prefill_tokens") - before <= 2 * 256 + generated + 16 * 32


@pytest.mark.parametrize("kind", list(KINDS)[:13])
def test_each_kind_of_trainer_arrives_whole(rig, kind):
    trainer = KINDS[kind](seed=100 + list(KINDS).index(kind))
    rig.assert_serves(rig.sync(trainer.model, trainer.reference, transform=trainer.transform).version)


def spoil(weights, how):
    norm = "model.norm.weight"
    changes = {
        "extra": {"value_head.weight": torch.ones(3)},
        "misshapen": {norm: torch.ones(3)},
        "nan": {norm: torch.full((64,), float("nan"))},
        "infinite": {norm: torch.full((64,), float("inf"))},
        "untied": {"lm_head.weight": weights["lm_head.weight"] + 1},
    }
    return {n: t for n, t in weights.items() if n != norm} if how == "missing" else weights | changes[how]


@pytest.mark.parametrize("mode", ["direct", "staged"])
def test_bad_weights_are_refused_by_name_and_the_old_version_serves(rig, mode):
    version = rig.client.version
    names = {"extra": "value_head.weight", "untied": "lm_head.weight"}
    for how in ("missing", "extra", "misshapen", "nan", "infinite", "untied"):
        with pytest.raises(WeightsError, match=names.get(how, "model.norm.weight")):
            rig.sync(spoil(fresh_model().state_dict(), how), mode=mode)
    with pytest.raises(WeightsError, match=r"repeated tensors: model\."):
        rig.sync(transform=lambda tensors: (pair for pair in tensors for _ in range(2)), mode=mode)
    with pytest.raises(ConfigError, match="rolling"):
        rig.sync(mode="direct", rolling=True)
    assert rig.client.version == version
    rig.assert_serves(version)


def test_a_new_bridge_fences_out_the_one_before(rig):
    with TrainerBridge(rig.client, fresh_model()) as old:
        version = rig.sync().version
        with pytest.raises(SyncError, match="newer bridge"):
            old.sync()
    rig.assert_serves(version)


def test_the_digest_names_the_weights(rig):
    model = fresh_model()
    first, again, other = rig.sync(model), rig.sync(model.state_dict(), model, mode="direct"), rig.sync()
    assert first.digest == again.digest != other.digest


def test_a_snapshot_is_a_checkpoint_of_what_was_pushed(rig, tmp_path):
    trainer = KINDS["lora"](seed=55)
    with TrainerBridge(rig.client, trainer.model) as bridge:
        version = bridge.sync().version
        bridge.snapshot(tmp_path / "snapshot")
    rig.weights[version] = tmp_path / "snapshot"
    rig.assert_serves(version)
    assert AutoTokenizer.from_pretrained(tmp_path / "snapshot").chat_template == tiny.CHAT_TEMPLATE
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "snapshot").state_dict()
    torch.testing.assert_close(loaded, trainer.reference.state_dict())


def test_a_sync_reports_the_tokens_that_the_engines_then_recompute(rig, caplog):
    job = rig.hold(prompts(2, 100), LONG.model_copy(update={"n": 4}))
    assert rig.sync(clear_cache=False).recomputed_tokens == 0
    with caplog.at_level("INFO", "rollout"):
        report, before = rig.sync(step=12), rig.total("prefill_tokens")
    rig.client.resume()
    job.result()
    # Each sample's latest token had no KV yet, so it is computed, and not recomputed.
    assert report.recomputed_tokens == rig.total("prefill_tokens") - before - len(job)
    assert rig.client.status().step == 12
    (line,) = caplog.messages
    assert line.startswith(f"sync to version {report.version} (step 12): staged over shm")


@pytest.mark.slow
def test_syncs_without_rest_do_not_starve_a_long_prompt(ray_cluster, tmp_path):
    shape = {"max_position_embeddings": 2048}
    settings = {"name": "starved", "max_model_len": 2048, "engine_args": {"max_num_batched_tokens": 32}}
    with Rig(tiny.save_model(tmp_path, **shape), **settings) as rig:
        model, versions = fresh_model(**shape), [fresh_model(**shape) for _ in range(2)]
        bridge = TrainerBridge(rig.client, model)
        for mode in ("staged", "direct"):
            reports = []
            rig.client.pause()
            batch = [prompts(3, 1900)[1 + (mode == "direct")], [7] * 8]
            job = rig.client.submit(batch, Sampling(max_tokens=8, ignore_eos=True))
            until(lambda: rig.active() == 2)
            rig.client.resume()
            while not job.done():
                model.load_state_dict((weights := versions[rig.client.version % 2]).state_dict())
                reports.append(bridge.sync(mode=mode))
                rig.weights[reports[-1].version] = weights
                assert len(reports) <= 24, "each sync should leave each request a token further"
            assert any("catch_up" in report.phases for report in reports)
            rig.assert_sound(job.result())


def test_a_small_step_travels_as_a_delta_under_running_requests(rig):
    model = fresh_model()
    with TrainerBridge(rig.client, model) as bridge:
        first = bridge.sync()
        rig.weights[first.version] = copy.deepcopy(model)
        job = rig.hold(prompts(4))
        for weight in model.parameters():
            weight.data.view(-1)[::100] += 0.3
        delta = bridge.sync()
    rig.weights[delta.version] = model
    rig.client.resume()
    assert delta.sent_bytes < 0.05 * first.sent_bytes
    assert all(set(t.versions) == {first.version, delta.version} for t in job.result())
    rig.assert_sound(job.result())
    assert rig.sync(model).digest == delta.digest != first.digest
