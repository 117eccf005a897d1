"""Each turn's timings and steps, from real engines."""

import time

import pytest

from rollout import Sampling
from tests.rig import LONG, prompts
from tests.waiting import until

TURN = Sampling(max_tokens=8, ignore_eos=True)


def test_a_sample_has_one_timing_whose_parts_add_up_to_its_time(rig):
    rig.sync()
    began, before = time.time(), rig.total("prefill_tokens")
    samples = rig.client.generate(prompts(3, 100), LONG)
    ended, engines = time.time(), {engine.id for engine in rig.client.status().engines}
    for sample in samples:
        (timing,) = sample.timings
        assert began <= timing.began_at < timing.ended_at <= ended
        assert 0 < timing.prefill_s < timing.decode_s and timing.queued_s > 0
        assert timing.outside_s == timing.paused_s == timing.kv_wait_s == timing.recompute_s == 0
        assert (timing.prefill_tokens, timing.cached_tokens) == (100, 0) and timing.engine in engines
    assert rig.total("prefill_tokens") - before == 300


def test_a_pause_is_no_decoding_and_a_sync_is_recomputed_under_its_step(rig):
    first = rig.sync(step=41)
    job = rig.hold(prompts(2, 40))
    held_at = time.monotonic()
    second = rig.sync(step=42)
    held_s = time.monotonic() - held_at
    rig.client.resume()
    for sample in job.result():
        (timing,), (*_, last) = sample.timings, sample.resumes
        assert held_s <= timing.paused_s <= timing.queued_s
        assert 0 < timing.recompute_s < timing.prefill_s
        assert timing.prefill_tokens == 40 + 40 + last.index
        assert sample.steps == {first.version: 41, second.version: 42}
    rig.sync()
    assert rig.client.generate(prompts(1), TURN)[0].steps == {}


def test_an_episode_has_a_timing_for_each_turn_with_its_tools_time_and_its_cache_hits(rig):
    rig.sync()
    episode, tool_s = rig.client.episode(prompts(1, 200)[0]), 0.3
    episode.generate(TURN)
    time.sleep(tool_s)  # the tool
    assert rig.client._loop._dispatcher.activity().tools >= 1
    episode.observe([5] * 20)
    episode.generate(TURN)
    first, second = episode.trajectory().timings
    assert first.outside_s == 0 and second.outside_s >= tool_s
    assert second.began_at - first.ended_at == pytest.approx(second.outside_s, abs=0.05)
    assert second.cached_tokens >= 128 and second.cached_tokens + second.prefill_tokens == 228


def test_samples_beyond_the_engines_places_are_queued_and_lack_no_kv(rig):
    job = rig.client.submit(prompts(250), LONG)
    until(lambda: rig.client._loop._dispatcher.scheduler.blocked)
    timings = [sample.timings[0] for sample in job.result()]
    assert sum(each.queued_s for each in timings) > 0.5 * sum(each.decode_s for each in timings)
    assert sum(each.kv_wait_s for each in timings) < 0.1 * sum(each.queued_s for each in timings)


def test_an_adapter_has_its_own_step_until_the_base_is_newer(small_team):
    rig, sampling = small_team, TURN.model_copy(update={"adapter": "a"})
    base, pushed = rig.sync(step=3), rig.push("a", step=70)
    own, plain = rig.client.generate(prompts(2), [sampling, TURN])
    assert (own.steps, plain.steps) == ({pushed.version: 70}, {base.version: 3})
    later = rig.sync(step=4)
    assert rig.client.generate(prompts(1), sampling)[0].steps == {later.version: 4}
