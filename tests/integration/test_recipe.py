"""What an RL recipe needs of real engines: each way to sample, both ratios, scores, pins, priorities and filters."""

import asyncio
import copy
import itertools
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from rollout import InputError, RolloutError, Sampling, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.controller.actor import Controller
from rollout.controller.coordinator import SyncCoordinator
from rollout.protocol.messages import SyncRequest
from tests import tiny
from tests.rig import LONG, Rig, fresh_model, prompts
from tests.waiting import until
from trainer_bridge import check_batch, packed_batch, padded_batch, token_logprobs, tree_batch

TOKENIZER = tiny.make_tokenizer()
EOS = TOKENIZER.eos_token_id
THINK, DONE = (TOKENIZER.encode(text, add_special_tokens=False) for text in ("<think>", "</think>"))
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[0-9]{60}"}, "end": "</a>"}
SETTINGS = [
    {"min_p": 0.2, "top_p": 0.9, "temperature": 0.8, "top_logprobs": 3, "return_kept_ids": True},
    {"min_tokens": 30, "logit_bias": {EOS: 30}, "presence_penalty": 0.5, "ignore_eos": False},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": 1.0, "temperature": 0},
    {"allowed_token_ids": range(10, 20), "frequency_penalty": -0.3, "top_k": 4},
    {"thinking_budget": 20},
    {"structural_tag": {"type": "structural_tag", "format": TAG}, "top_logprobs": 1},
]


def each_way(most=40):
    samplings = [Sampling(**{"max_tokens": most, "ignore_eos": True, "seed": 3} | each) for each in SETTINGS]
    return [prompt + THINK for prompt in prompts(len(samplings))], samplings


def assert_each_way_held(rig, samples):
    report = rig.assert_sound(samples)
    assert report.checked_tokens == sum(len(t.token_ids) for t in samples) and not report.caveats
    cut, held_back, _, allowed, thinking, tagged = samples
    assert {len(top) for top in cut.top_logprobs} == {3} and len(cut.kept_ids) == len(cut.token_ids)
    assert len(held_back.token_ids) == 31 and held_back.token_ids[-1] == EOS
    assert set(allowed.token_ids) <= set(range(10, 20))
    assert thinking.token_ids[20 : 20 + len(DONE)] == DONE
    assert tagged.text.startswith("<a>") and tagged.text[3:].isdigit()


def test_each_way_to_sample_carries_on_through_a_sync_and_a_move_to_another_engine(rig, tmp_path):
    batch, samplings = each_way()
    undisturbed, job = rig.client.generate(batch, samplings), rig.hold(batch, samplings, tokens=6)
    handles = rig.handles().values()
    for handle in handles:
        handle.evict.remote(False)
    until(lambda: all(sample.resumes for sample in running(rig)) and len(running(rig)) == len(batch))
    rig.client.resume()
    assert all(t.resumes[-1].cause == "failover" or t.resumes[0].recomputed for t in job.result())
    rig.assert_same_draws(job.result(), undisturbed)
    assert_each_way_held(rig, job.result())

    job = rig.hold(batch, samplings)
    rig.sync()
    rig.client.resume()
    save_trajectories(tmp_path / "run.parquet", job.result())
    assert load_trajectories(tmp_path / "run.parquet") == job.result()
    assert_each_way_held(rig, job.result())

    neutral = Sampling(max_tokens=40, ignore_eos=True, seed=3)
    assert len(audit([replace(t, sampling=neutral) for t in job.result()], rig.weights).failed()) == len(
        batch
    )
    cut = job.result()[0]
    spoiled = [
        replace(cut, untruncated_logprobs=cut.logprobs),
        replace(cut, top_logprobs=cut.top_logprobs[::-1]),
        replace(cut, kept_ids=cut.kept_ids[::-1]),
    ]
    assert [finding.kind for finding in audit(spoiled, rig.weights).findings] == ["bad_logprob"] * 3


def running(rig):
    return [
        s
        for each in list(rig.client._loop._dispatcher.connections.values())
        for s in list(each.samples.values())
    ]


@pytest.mark.slow
@pytest.mark.parametrize("speculative", [None, {"method": "ngram", "prompt_lookup_min": 1}])
def test_each_way_to_sample_on_vllms_gpu_runner(tmp_path, speculative):
    folder = tiny.save_model(tmp_path, num_hidden_layers=1)
    settings = {"cpu_runner": "triton", "speculative": speculative, "engine_args": {"max_num_seqs": 8}}
    with Rig(folder, name="ways", recovery={"stall_timeout_s": 200}, **settings) as rig:
        job = rig.hold(*each_way(), tokens=3)
        next(iter(rig.handles().values())).evict.remote(False)
        until(lambda: all(sample.resumes for sample in running(rig)))
        rig.client.resume()
        assert_each_way_held(rig, job.result())
        assert (rig.total("drafts_accepted") > 0) == (speculative is not None)
        (score,) = rig.client.score(job.result()[4:5])
        assert score.logprobs == pytest.approx(job.result()[4].untruncated_logprobs, abs=2e-4)


def test_a_stop_string_counts_only_after_min_tokens(rig):
    forced = {"allowed_token_ids": TOKENIZER.encode("x", add_special_tokens=False), "stop": ["xx", "y"]}
    (sample,) = rig.client.generate(prompts(1), Sampling(min_tokens=5, top_logprobs=1, **forced))
    assert (len(sample.token_ids), len(sample.top_logprobs), sample.text, sample.stop_string) == (
        6,
        6,
        "xxxx",
        "xx",
    )


@pytest.mark.parametrize("make_batch", [padded_batch, packed_batch, tree_batch])
def test_both_ratios_are_1_under_the_same_weights(rig, make_batch):
    version, narrowed = (
        rig.sync(model := fresh_model()).version,
        [{"top_p": 0.9}, {"top_k": 5}, {"regex": "[a-z]+"}, {}],
    )
    samplings = [
        Sampling(max_tokens=12, temperature=0.8, return_kept_ids=bool(each), **each) for each in narrowed
    ]
    batch = make_batch(samples := rig.client.generate(prompts(4), samplings))
    assert (batch.logprobs - batch.untruncated_logprobs).max() > 0.5
    torch.testing.assert_close(token_logprobs(model, batch), batch.untruncated_logprobs, atol=2e-4, rtol=0)
    torch.testing.assert_close(
        token_logprobs(model, batch, truncated=True), batch.logprobs, atol=2e-4, rtol=0
    )
    if batch.cu_seqlens is None:
        some = replace(
            batch, **{name: rows[[2, 0]] for name, rows in vars(batch).items() if rows is not None}
        )
        torch.testing.assert_close(
            token_logprobs(model, some, truncated=True), some.logprobs, atol=2e-4, rtol=0
        )
    assert {len(kept) for kept in samples[1].kept_ids} == {5}
    mismatch = check_batch(model, batch, version)
    assert mismatch.tokens == int(batch.loss_mask.sum()) and mismatch.max_abs_error < 2e-4
    with pytest.raises(InputError, match="return_kept_ids"):
        token_logprobs(model, make_batch([replace(samples[0], kept_ids=[])]), truncated=True)


def test_scores_are_those_of_the_served_model_at_any_length(rig):
    samples = rig.client.generate(prompts(2), Sampling(max_tokens=5, top_k=3))
    version, longest = rig.sync(model := fresh_model()).version, prompts(1, 512)[0]
    items = [*samples, torch.tensor([7, 8]), longest, longest[:100], [7], [*longest, 7], [7, -1]]
    *scores, single, too_long, bad = rig.client.score(items, top_logprobs=2)
    whole = [*(t.prompt_ids + t.token_ids for t in samples), [7, 8], longest, longest[:100]]
    for score, ids, count in zip(
        scores, whole, [*(len(t.token_ids) for t in samples), 1, 511, 99], strict=True
    ):
        expected = model(torch.tensor([ids])).logits[0, -count - 1 : -1].log_softmax(-1).detach()
        assert score.logprobs == pytest.approx(expected[range(count), ids[-count:]].tolist(), abs=5e-4)
        top = torch.tensor([list(each.values()) for each in score.top_logprobs])
        torch.testing.assert_close(top, expected.topk(2).values, atol=5e-4, rtol=0)
        assert score.version == version
    assert (single.logprobs, single.error) == ([], None)
    assert "513 tokens" in too_long.error and "outside the vocabulary" in bad.error


def test_a_score_under_weights_that_overflow_fails_alone(rig):
    model, restarts = fresh_model(), rig.client.status().restarts
    model.model.norm.weight.data.fill_(3e38)
    rig.sync(model)
    (score,) = rig.client.score(prompts(1))
    rig.sync()
    assert "NaN or infinite" in score.error and rig.client.status().restarts == restarts


def test_a_sync_that_fails_before_its_plan_holds_no_pin_back(rig):
    controller, version = service_info(rig.client).controller, rig.client.version
    controller.coordinator.call(SyncCoordinator.attach, "bridge")
    with pytest.raises(RolloutError):
        controller.coordinator.call(
            SyncCoordinator.begin, "bridge", SyncRequest("key", "staged", True, False, None, {})
        )
    with rig.client.pin_version() as pinned:
        assert pinned == version


def test_a_group_that_aged_after_a_cancelled_call_is_not_handed_out(rig):
    async def take(stream):
        rig.client.pause()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.1)
        rig.client.resume()
        until(lambda: any(pending.kept for pending in list(stream._pending.values())))
        return rig.sync().version, await anext(stream)

    with rig.client.stream(prompts(2), Sampling(max_tokens=1), max_staleness=0, batch_size=1) as stream:
        version, group = asyncio.run(take(stream))
    assert group[0].versions == [version]


def test_a_sync_waits_for_a_pin_and_engines_go_on(rig):
    controller = service_info(rig.client).controller
    asked, start = threading.Event(), controller.start

    def watched(method, *args, **kwargs):
        reply = start(method, *args, **kwargs)
        if method is Controller.coordinate and args[0] is SyncCoordinator.begin:
            reply.add_done_callback(lambda _: asked.set())
        return reply

    with ThreadPoolExecutor(1) as trainer, pytest.MonkeyPatch.context() as patch:
        patch.setattr(controller, "start", watched)
        with rig.client.pin_version() as version:
            with pytest.raises(InputError, match="inside `pin_version`"):
                rig.sync()
            syncing = trainer.submit(rig.sync)
            assert asked.wait(60)
            os.kill(rig.client.status().controller_pid, signal.SIGKILL)
            with copy.copy(rig.client).pin_version() as again:
                samples = rig.client.generate(prompts(4), LONG)
            assert again == version == rig.client.version and not syncing.done()
        assert syncing.result().version == version + 1
    assert all(set(t.versions) == {version} and not t.resumes for t in samples)


def test_the_pin_of_a_client_that_died_ends(rig):
    version = service_info(rig.client).controller.coordinator.call(SyncCoordinator.pin, "nobody renews this")
    assert rig.sync().version == version + 1


def test_a_higher_priority_starts_on_a_full_fleet_without_waiting_for_a_place(rig):
    rig.client.pause()
    crowd = rig.client.submit(prompts(12), Sampling(n=16, max_tokens=400, ignore_eos=True))
    until(lambda: rig.active() >= 80)
    while not crowd.num_tokens:
        rig.step()
    before = rig.total("preemptions")
    urgent = rig.client.submit(prompts(4), Sampling(max_tokens=2, ignore_eos=True), priority=1)
    until(lambda: sum(sample.job is urgent for sample in running(rig)) == 4 and rig.active() >= 84)
    while not urgent.done():
        rig.step()
    assert not crowd._finished and 0 < rig.total("preemptions") - before <= 4
    until(lambda: rig.step() or any(r.recomputed for sample in running(rig) for r in sample.resumes))
    crowd.cancel()
    rig.client.resume()
    rig.assert_sound(urgent.result() + [t for t in crowd.result() if any(r.recomputed for r in t.resumes)])


def test_a_stream_filters_takes_rows_and_is_async(rig):
    rows = ({"prompt": prompts(1)[0], "id": i, "sampling": {"n": 1 + i % 3}} for i in itertools.count())

    async def take():
        stream = rig.client.stream(
            rows, Sampling(max_tokens=2), batch_size=4, keep=lambda g: g.metadata["id"] % 2
        )
        async with stream:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 1e-4)
            groups = []
            async for group in stream:
                if len(groups := [*groups, group]) == 8:
                    return groups, stream.state_dict()

    groups, state = asyncio.run(take())
    assert all(g.metadata["id"] % 2 and len(g) == 1 + g.metadata["id"] % 3 == len(g) for g in groups)
    assert all(t.metadata == g.metadata for g in groups for t in g)
    assert state["read"] == 8 + state["filtered"] + len(state["pending"]) and state["filtered"]


def test_a_sample_that_stops_under_a_schema_parses(rig):
    text = {"type": "string", "minLength": 4, "maxLength": 12}
    schema = {"type": "object", "properties": {"a": text}, "required": ["a"]}
    samples = rig.client.generate(
        prompts(1), Sampling(n=16, max_tokens=60, json_schema=schema, logit_bias={EOS: 9})
    )
    stopped = [json.loads(t.text) for t in samples if t.finish_reason == "stop"]
    # A random model also writes bytes that are no UTF-8, and those decode to several characters.
    assert stopped and all(4 <= len(each["a"]) <= 12 or "\ufffd" in each["a"] for each in stopped)
    rig.assert_sound(samples)


@pytest.mark.parametrize(
    ("field", "keyword"),
    [
        ({"type": "array", "uniqueItems": True, "items": {"type": "integer"}}, "`uniqueItems`: true"),
        (
            {"anyOf": [{"type": "null"}, {"type": "integer", "multipleOf": 5}]},
            "`multipleOf`: 5, at #/properties/a/anyOf/1",
        ),
        (
            {"type": "string", "format": "uri", "maxLength": 2083, "title": "A"},
            '`format`: "uri" with `maxLength`',
        ),
    ],
)
def test_a_refused_schema_names_the_keyword(rig, field, keyword):
    (sample,) = rig.client.generate(
        prompts(1), Sampling(json_schema={"type": "object", "properties": {"a": field}})
    )
    assert keyword in sample.error
