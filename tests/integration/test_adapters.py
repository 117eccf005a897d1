"""LoRA adapters on real engines: pushed alone, served side by side, and proved like any other weights."""

import concurrent.futures
import copy
import functools
import gc
import itertools
import os
import signal
import tempfile
from functools import partial
from pathlib import Path

import openai
import peft
import pytest
import ray
import torch
from typer.testing import CliRunner

from rollout import InputError, Sampling, SyncError, WeightsError, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.cli import build
from rollout.client.client import service_info
from rollout.gateway import Gateway
from rollout.types import Resume
from rollout.weights.adapter_format import _MAGIC
from rollout.weights.kept_copy import DATA_START
from tests import hybrids, tiny, trainer_process, trainers
from tests.rig import LONG, Rig, fresh_model, prompts
from tests.waiting import until
from trainer_bridge import TrainerBridge


def using(adapter, sampling=LONG, **changes):
    return sampling.model_copy(update={"adapter": adapter, **changes})


def short(adapter):
    return using(adapter, max_tokens=6)


@torch.no_grad()
def logprobs_of(model, sample):
    """By PEFT's own forward pass, which shares nothing with the engine or the checker."""
    logits = model(torch.tensor([sample.prompt_ids + sample.token_ids])).logits[
        0, len(sample.prompt_ids) - 1 : -1
    ]
    return logits.float().log_softmax(-1)[range(len(logits)), sample.token_ids].tolist()


def kept_files(rig):
    launch = service_info(rig.client).launch
    folder = Path(launch.config.sync.keep_dir or tempfile.gettempdir(), f"rollout-{launch.service_id}")
    return sorted(
        path for path in folder.glob("*.weights") if path.read_bytes()[DATA_START:].startswith(_MAGIC)
    )


def test_adapters_and_the_base_serve_in_one_batch_as_peft_computes_them(small_team):
    rig = small_team
    shapes = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"v_proj": 1}, "use_rslora": True}
    models = {
        "a": rig.adapter(),
        "b": rig.adapter(r=6, target_modules=["k_proj", "v_proj", "up_proj"], **shapes),
    }
    before = rig.client.version
    reports = {name: rig.push(name, model, step=5) for name, model in models.items()}
    assert [report.version for report in reports.values()] == [before + 1, before + 2]
    size = sum(tensor.nbytes for tensor in peft.get_peft_model_state_dict(models["a"]).values())
    assert reports["a"].nbytes == size < reports["a"].sent_bytes < 1.1 * size
    status = rig.client.status()
    assert (status.version, status.step, status.adapters["a"]) == (before + 2, 5, before + 1)
    samples = rig.client.generate(prompts(1, 70) * 3, [short("a"), short("b"), short(None)])
    for sample in samples[:2]:
        report = reports[sample.adapter]
        assert sample.digests == {report.version: report.digest} and set(sample.versions) == {report.version}
        assert sample.logprobs == pytest.approx(logprobs_of(models[sample.adapter], sample), abs=1e-4)
    assert max(samples[2].versions) <= before
    assert set(rig.assert_sound(samples).stamps.values()) == {"digests"}


@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_push_carries_its_own_requests_on_and_leaves_the_others_alone(small_team, clear_cache):
    rig = small_team
    old, other = rig.push("a").version, rig.push("b").version
    job = rig.hold(prompts(6, 40), [using(name) for name in ("a", "b", None)] * 2)
    before = rig.total("prefill_tokens")
    report = rig.push("a", clear_cache=clear_cache)
    rig.client.resume()
    samples = job.result()
    for sample in samples:
        recomputed = [resume for resume in sample.resumes if resume.recomputed]
        if sample.adapter == "a":
            change = sample.versions.index(report.version)
            assert change >= 3 and sample.versions == [old] * change + [report.version] * (96 - change)
            assert recomputed == [Resume(change, "pause", True)] * clear_cache
        else:
            assert len(set(sample.versions)) == 1 and sample.versions[0] <= other and not recomputed
        assert sample.stale_kv == (sample.adapter == "a" and not clear_cache)
    redone = sum(40 + sample.versions.count(old) for sample in samples if sample.adapter == "a") * clear_cache
    assert rig.total("prefill_tokens") - before == redone
    assert report.recomputed_tokens == pytest.approx(redone, abs=2)
    rig.assert_sound(samples)


def test_trainers_push_side_by_side_while_the_base_is_never_interrupted(small_team):
    rig = small_team
    for name in "ab":
        rig.push(name)
    samplings = [using(name, max_tokens=400) for name in ("a", "b", None)] * 2
    job = rig.client.submit(prompts(6, 40), samplings)

    def train(name, model):
        with TrainerBridge(rig.client, model, adapter=name) as bridge:
            for step in range(6):
                for factor in (p for p in model.parameters() if p.requires_grad):
                    factor.data.mul_(0.9)
                report = bridge.sync(clear_cache=step % 3 > 0)
                rig.weights[report.version] = copy.deepcopy(model)
                yield report.version

    with concurrent.futures.ThreadPoolExecutor() as pool:
        versions = dict(
            zip("ab", pool.map(list, map(train, "ab", [rig.adapter(), rig.adapter()])), strict=True)
        )
    assert len({*versions["a"], *versions["b"]}) == 12
    samples = job.result()
    for sample in samples:
        assert set(sample.versions[1:]) - {sample.versions[0]} <= set(versions.get(sample.adapter, ()))
        assert sample.adapter or not sample.resumes
    assert all(len(set(sample.versions)) > 1 for sample in samples if sample.adapter)
    rig.assert_sound(samples)


def test_a_new_version_never_finds_the_kv_of_the_last(small_team):
    rig, same = small_team, prompts(1, 100) * 4
    for _ in range(2):
        rig.push("a")
        rig.assert_sound(rig.client.generate(same, short("a")))
    before = rig.total("prefill_tokens")
    rig.assert_sound(rig.client.generate(same, short("a")))
    assert rig.total("prefill_tokens") - before < 100  # within a version, prefixes are shared


def test_more_adapters_than_slots_take_turns_and_none_starves(small_team):
    rig, names, restarts = small_team, ["a", "b", "c", "d"], small_team.client.status().restarts
    for rank, name in enumerate(names, 2):
        rig.push(
            name, rig.adapter(r=rank, target_modules=["q_proj", "down_proj"] if rank % 2 else "all-linear")
        )
    rig.assert_sound(rig.client.generate(prompts(16), [short(name) for name in names] * 4))
    busy = [rig.client.submit(prompts(400), using(name, max_tokens=24)) for name in "ab"]
    until(lambda: all(job.num_tokens for job in busy))
    late = rig.client.generate(prompts(2), short("c"), priority=1)
    assert not all(job.done() for job in busy)
    for job in busy:
        job.cancel()
    rig.assert_sound(late + [sample for job in busy for sample in job.result() if sample.token_ids][:8])
    assert rig.client.status().restarts == restarts


def test_a_push_of_the_base_keeps_the_adapters_and_restamps_their_tokens(small_team):
    rig = small_team
    pushed = {name: rig.push(name).version for name in "ab"}
    job = rig.hold(prompts(3), [using("a"), using("b"), using(None)])
    base = rig.sync().version
    rig.client.resume()
    samples = job.result()
    assert [sorted(set(sample.versions)) for sample in samples[:2]] == [[pushed[name], base] for name in "ab"]
    assert len({sample.digests[base] for sample in samples}) == 3
    assert set(rig.assert_sound(samples).stamps.values()) == {"digests"}


def test_bad_names_and_ranks_fail_alone_with_their_cause(small_team):
    rig = small_team
    version = rig.push("a").version
    good, unknown = rig.client.generate(prompts(2), [short("a"), short("nobody")])
    assert (
        unknown.finish_reason == "error" and "no adapter 'nobody'" in unknown.error and "'a'" in unknown.error
    )
    assert "no adapter" in rig.client.score([good], adapter="nobody")[0].error
    with pytest.raises(WeightsError, match=r"has rank 7, and the service's lora.max_rank is 6"):
        rig.push("wide", rig.adapter(r=7))
    with pytest.raises(WeightsError, match="cannot adapt lm_head"):
        rig.push("head", rig.adapter(target_modules=["lm_head"]))
    assert rig.client.version == version and not {"wide", "head"} & rig.client.status().adapters.keys()
    rig.assert_sound([good])


def test_a_service_without_lora_says_so(rig):
    (sample,) = rig.client.generate(prompts(1), short("a"))
    assert "set `lora` in its config" in sample.error
    with pytest.raises(InputError, match="set `lora` in its config"):
        TrainerBridge(rig.client, tiny.with_lora(fresh_model()), adapter="a")


def test_a_bridge_fences_out_only_those_of_its_own_adapter_and_waits_for_a_pin(small_team):
    rig, client = small_team, small_team.client
    models = [rig.adapter() for _ in range(3)]
    first, other = (
        TrainerBridge(client, models[0], adapter="a"),
        TrainerBridge(client, models[1], adapter="b"),
    )
    with first, other, TrainerBridge(client, models[2], adapter="a") as second:
        with pytest.raises(SyncError, match="fenced this one out"):
            first.sync()
        rig.weights |= {other.sync().version: models[1], second.sync().version: models[2]}
        with concurrent.futures.ThreadPoolExecutor() as pool:
            with client.pin_version() as pinned:
                waiting = pool.submit(other.sync)
                samples = client.generate(prompts(3), [using(name) for name in ("a", "b", None)])
                assert pinned == client.version and not waiting.done()
            rig.weights[waiting.result().version] = models[1]
    rig.assert_sound(samples)


def test_staleness_counts_only_the_pushes_that_changed_a_samples_own_weights(small_team):
    rig = small_team
    for name in "ab":
        rig.push(name)
    with rig.client.stream(itertools.cycle(prompts(9)), short("a"), max_staleness=1, batch_size=4) as stream:
        groups = [next(stream)]
        for _ in range(3):
            rig.push("b")
        groups.append(next(stream))
        assert [group.staleness for group in groups] == [0, 0]
        version = rig.push("a").version
        group = next(stream)
        assert group.staleness == (min(group[0].versions) < version) and stream.dropped == 0
        rig.sync()
        groups = [next(stream) for _ in range(8)]
        assert all(group.staleness <= 1 and min(group[0].versions) >= version for group in groups)


def test_score_gives_the_base_as_a_reference_and_any_adapter_on_request(small_team):
    rig, model = small_team, small_team.adapter()
    version = rig.push("a", model).version
    samples = rig.client.generate(prompts(2, 40), short("a"))
    for sample, own, base in zip(
        samples, rig.client.score(samples, adapter="a"), rig.client.score(samples), strict=True
    ):
        assert own.version == version > base.version
        assert own.logprobs == pytest.approx(sample.logprobs, abs=1e-4)
        with model.disable_adapter():
            assert base.logprobs == pytest.approx(logprobs_of(model, sample), abs=1e-4)


def test_an_episode_keeps_its_adapter(small_team):
    rig = small_team
    rig.push("a")
    episode = rig.client.episode(prompts(1)[0])
    episode.generate(short("a"))
    episode.observe([9, 10])
    rig.push("a")
    assert episode.generate(Sampling(max_tokens=4, ignore_eos=True)).adapter == "a"
    with pytest.raises(InputError, match="one sample of one model"):
        episode.generate(short(None))
    rig.assert_sound([episode.trajectory()])


def test_the_audit_takes_folders_and_merged_copies_and_finds_the_wrong_adapter(small_team, tmp_path):
    rig, model = small_team, small_team.adapter(rank_pattern={"q_proj": 2})
    base = {max(v for v, each in rig.weights.items() if each is rig.base): rig.base}
    with TrainerBridge(rig.client, model, adapter="a") as bridge:
        report = bridge.sync()
        bridge.snapshot(tmp_path / "snapshot")
    rig.weights[version := report.version] = model
    model.save_pretrained(tmp_path / "saved")
    save_trajectories(tmp_path / "samples.parquet", rig.client.generate(prompts(3), short("a")))
    samples = load_trajectories(tmp_path / "samples.parquet")
    for folder in ("snapshot", "saved"):
        found = audit(samples, base | {version: tmp_path / folder})
        assert found.ok and found.stamps == {version: "digests"}, found.summary()
    reloaded = peft.PeftModel.from_pretrained(rig.adapter().unload(), tmp_path / "snapshot")
    assert logprobs_of(reloaded, samples[0]) == pytest.approx(samples[0].logprobs, abs=1e-4)
    merged = audit(samples, {version: copy.deepcopy(model).merge_and_unload()})
    assert merged.ok and merged.stamps == {version: "rescoring"} and "have no adapter" in merged.summary()
    nearly = copy.deepcopy(model)
    next(p for p in nearly.parameters() if p.requires_grad).data[0, 0] *= 1 + 1e-6
    assert {(f.kind, f.level) for f in audit(samples, {version: nearly}).findings} == {
        ("wrong_version", "digest")
    }
    pushed = CliRunner().invoke(
        build(), ["push", str(tmp_path / "saved"), "--adapter", "disk", "--name", "lora"]
    )
    assert report.digest in pushed.output, pushed.output
    rig.weights[rig.client.version] = model


def test_the_gateway_serves_each_adapter_as_a_model(small_team):
    rig = small_team
    rig.push("a")
    with Gateway(rig.client) as gateway, gateway.session(sampling=Sampling(adapter="a")) as session:
        rig.push("late")
        agent = openai.OpenAI(base_url=session.base_url, api_key=session.api_key, max_retries=0)
        chat = [{"role": "user", "content": "hi"}]
        for model in (session.model, gateway.model, "late"):
            reply = agent.chat.completions.create(model=model, messages=chat, max_tokens=4, seed=1)
            chat += [reply.choices[0].message, {"role": "user", "content": "more"}]
        assert reply.model == "late" and {gateway.model, "a", "late"} <= {
            each.id for each in agent.models.list()
        }
        with pytest.raises(openai.NotFoundError, match="'nobody' is not served"):
            agent.chat.completions.create(model="nobody", messages=chat)
    first, second = session.trajectories()
    assert (first.adapter, len(first.turns), second.adapter, session.forks) == ("a", 2, "late", {"model": 1})
    assert (
        second.prompt_ids[: len(first.prompt_ids) + len(first.token_ids)]
        == first.prompt_ids + first.token_ids
    )
    rig.assert_sound([first, second])


def push_sharded(wrap, client, group):
    with TrainerBridge(
        client, wrap(tiny.with_lora(tiny.make_model(), r=3)), group=group, adapter="a"
    ) as bridge:
        return bridge.sync()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [trainers.fsdp2, trainers.fsdp1, trainers.zero3])
def test_two_ranks_push_the_adapter_of_one_trainer(small_team, tmp_path, wrap):
    if wrap is trainers.zero3 and not trainers.DEEPSPEED.exists():
        pytest.skip("`make test-all` installs DeepSpeed")
    small_team.sync(tiny.make_model())  # the ranks' base
    first, second = trainer_process.on_two_ranks("lora", tmp_path / "meet", partial(push_sharded, wrap))
    assert (
        first == second
        and first.digest == small_team.push("a", tiny.with_lora(tiny.make_model(), r=3)).digest
    )


def test_the_controller_lets_go_of_an_adapter_once_it_is_pushed_and_kept(small_team):
    def syncs_held(actor):
        gc.collect()
        return sum(type(each).__name__ == "AdapterSync" for each in gc.get_objects())

    small_team.push("a")
    controller = service_info(small_team.client).controller.actor
    until(lambda: not ray.get(controller.__ray_call__.remote(syncs_held)))


def test_a_damaged_push_is_refused_and_the_last_one_serves(small_team, monkeypatch):
    rig = small_team
    rig.push("a")
    version = rig.push("a").version
    with monkeypatch.context() as patch, pytest.raises(SyncError, match="does not match its checksum"):
        patch.setattr("trainer_bridge.adapter.digest_of", lambda _: "0" * 32)
        rig.push("a")
    assert rig.client.status().adapters["a"] == version
    samples = rig.client.generate(prompts(4), short("a"))
    assert {sample.versions[0] for sample in samples} == {version}
    rig.assert_sound(samples)


@pytest.mark.slow
def test_a_push_that_its_only_engine_dies_in_is_served_from_the_kept_copy(ray_cluster, tiny_folder):
    with (
        Rig(tiny_folder, name="cut-off-adapter", lora={}) as rig,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        rig.push("a")
        engine, controller = rig.client.status().engines[0], service_info(rig.client).controller.actor

        def is_staging(actor):
            return "a" in (syncs := actor._coordinator._syncs) and engine.id in syncs["a"]._steps

        os.kill(engine.core_pid, signal.SIGSTOP)
        pushing = pool.submit(rig.push, "a")
        until(lambda: ray.get(controller.__ray_call__.remote(is_staging)))
        os.kill(engine.core_pid, signal.SIGKILL)
        assert (second := pushing.result()).lost_engines == (engine.id,)
        samples = rig.client.generate(prompts(2), short("a"))
        assert samples[0].versions[0] == second.version
        rig.assert_sound(samples)


@pytest.mark.slow
def test_a_new_engine_and_a_new_controller_get_every_adapter_back(small_team):
    rig = small_team
    for name in "abc":
        rig.push(name)
    status = rig.client.status()
    assert status.kept and len(kept_files(rig)) == len(status.adapters)
    damaged = max(kept_files(rig), key=os.path.getmtime)  # so that one comes from the peer
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    job = rig.hold(prompts(4), [using("a"), using("c")] * 2)
    for pid in (status.engines[0].pid, status.controller_pid):
        os.kill(pid, signal.SIGKILL)
    rig.client.resume()
    rig.assert_sound(job.result())
    until(lambda: rig.client.status().restarts > status.restarts)
    rig.wait_until_serving()
    assert rig.client.status().adapters == status.adapters
    samples = rig.client.generate(prompts(12), [short(name) for name in "abc" for _ in range(4)])
    until(lambda: all(engine.counters["tokens"] for engine in rig.client.status().engines))
    rig.assert_sound(samples)


@pytest.mark.slow
def test_an_adapter_with_no_copy_left_fails_its_samples_alone_until_it_is_pushed_again(
    ray_cluster, tiny_folder
):
    with Rig(tiny_folder, name="lost-adapter", lora={}) as rig:
        rig.push("kept")
        kept = kept_files(rig)
        rig.push("lost")
        next(path for path in kept_files(rig) if path not in kept).write_bytes(b"")
        os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
        until(lambda: rig.client.status().restarts)
        meanwhile = rig.push("meanwhile")  # with no engine up
        *good, lost = rig.client.generate(prompts(3), [short(name) for name in ("kept", "meanwhile", "lost")])
        assert "of adapter 'lost'" in lost.error and "push it again" in lost.error
        assert good[1].versions[0] == meanwhile.version
        rig.push("lost")
        rig.assert_sound(good + rig.client.generate(prompts(2), short("lost")))


ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
LAYOUTS = {
    "tensor-parallel": ("llama", {"tensor_parallel": 2, "dtype": "bfloat16"}, "all-linear"),
    "pipeline": ("llama", {"pipeline_parallel": 2}, "all-linear"),
    "experts": ("qwen3_moe", {}, ATTENTION),
    "hybrid": ("qwen3_5_text", {}, "all-linear"),
    "hybrid-experts": ("qwen3_next", {}, [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]),
    "fp8": ("llama", {"quantization": "fp8"}, "all-linear"),
    "speculation": ("llama", {"speculative": {"method": "ngram"}}, "all-linear"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "settings", "targets"), LAYOUTS.values(), ids=LAYOUTS)
def test_adapters_and_sleep_on_other_layouts(ray_cluster, tmp_path, kind, settings, targets):
    make = hybrids.make_hybrid if kind in hybrids.KINDS else tiny.make_model
    if "quantization" in settings:  # wide enough for its blocks
        make = functools.partial(
            make, hidden_size=256, intermediate_size=256, head_dim=128, initializer_range=0.08
        )
    make(0, kind).save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    with Rig(str(tmp_path), name="lora-layout", lora={}, colocate=True, **settings) as rig:
        rig.push("a", rig.adapter(target_modules=targets))
        job = rig.hold([[5, 6, 7] * 4] * 2, [using(name, max_tokens=24) for name in ("a", None)])
        rig.push("a", rig.adapter(target_modules=targets))
        rig.step()
        rig.client.sleep()
        rig.sync(make(1, kind))
        rig.client.wake()
        rig.client.resume()
        samples = job.result()
        assert [sorted(set(sample.versions)) for sample in samples] == [[1, 2, 3], [0, 3]]
        assert set(rig.assert_sound(samples).stamps.values()) == {"digests"}


def test_an_urgent_sample_takes_a_slot_from_long_ones_of_a_lower_priority(small_team):
    rig, client = small_team, small_team.client
    names = ["a", "b", "c"]
    for name in names:
        rig.push(name)
    job = rig.hold(prompts(8), [using(name, max_tokens=400) for name in "aaaabbbb"])
    urgent = client.submit(prompts(1), short("c"), priority=10)
    until(lambda: rig.active() == 9)
    for _ in range(20):
        rig.step()
    assert urgent.done() and not job.done()
    client.resume()
    assert any(
        resume.cause in ("preemption", "pause") and resume.recomputed
        for s in job.result()
        for resume in s.resumes
    )
    rig.assert_sound(job.result() + urgent.result())


def test_a_removed_adapter_is_freed_everywhere_and_its_samples_say_so(small_team):
    def mapped():
        maps = [Path(f"/proc/{engine.core_pid}/maps").read_text() for engine in client.status().engines]
        return {line.split()[-2] for text in maps for line in text.splitlines() if line.endswith("(deleted)")}

    rig, client = small_team, small_team.client
    rig.push("a")
    files, maps = kept_files(rig), mapped()
    version = rig.push("gone").version
    assert (its_own := mapped() - maps)
    job = rig.hold(prompts(4), [using("gone"), using("a")] * 2)
    queued = client.submit(prompts(1), using("gone", n=300))
    client.remove_adapter("gone")
    assert {sample.error for sample in queued.result(60)} == {"adapter 'gone' was removed"}
    assert kept_files(rig) == files and not its_own & mapped()
    assert client.version == version and "gone" not in client.status().adapters
    client.resume()
    assert all(
        sample.error == "adapter 'gone' was removed" and sample.token_ids for sample in job.result()[::2]
    )
    rig.assert_sound(job.result()[1::2])
    assert "there is no adapter 'gone'" in client.generate(prompts(1), short("gone"))[0].error
    with pytest.raises(InputError, match="there is no adapter 'gone'"):
        client.remove_adapter("gone")
    assert rig.push("gone").version == version + 1
    rig.assert_sound(client.generate(prompts(2), short("gone")))
    os.truncate(next(iter({*kept_files(rig)} - {*files})), 0)
    until(lambda: client.status().kept and len(kept_files(rig)) == len(files) + 1)
