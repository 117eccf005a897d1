"""A job whose first prompts run while the client still reads its last."""

import asyncio
import threading
from array import array

import pytest

from rollout import InputError, Sampling
from rollout.prompts import batch
from rollout.prompts.codec import Codec
from tests.waiting import until

SHORT = Sampling(n=2, max_tokens=3, seed=1)


@pytest.fixture
def before_row(monkeypatch):
    """Each row is a part of its own. The calls that are put in this dict run before their rows are read."""
    calls, read = {}, Codec.read

    def hooked(codec, request, *rest):
        calls.get(request.index, int)()
        return read(codec, request, *rest)

    monkeypatch.setattr(batch, "_MOST_READ_S", -1)
    monkeypatch.setattr(Codec, "read", hooked)
    return calls


def test_engines_start_before_the_last_prompt_is_read_and_the_result_is_the_same(rig, before_row):
    prompts = ["one", [7, 8], "", {"prompt": "three", "sampling": {"n": 3}}, [9, 10]]
    alone = [rig.client.generate([each], SHORT) for each in prompts]
    rig.client.pause()
    before_row[4] = lambda: until(lambda: rig.active() == 7)
    job = rig.client.submit(prompts, SHORT)
    prompts[4].clear()
    rig.client.resume()
    assert [(t.prompt_index, t.sample_index, t.prompt_ids, t.error) for t in job.result()] == [
        (index, t.sample_index, t.prompt_ids, t.error) for index, group in enumerate(alone) for t in group
    ]
    rig.assert_sound([each for each in job.result() if each.prompt_index != 2])


def test_rows_that_ask_for_too_many_samples_are_refused_before_any_is_read(rig, before_row):
    before_row[0] = pytest.fail
    with pytest.raises(InputError, match="too large"):
        rig.client.submit(["a", *[{"prompt": "b", "sampling": {"n": 65_536}}] * 16])


def test_a_ctrl_c_among_the_prompts_leaves_nothing_running(rig, before_row):
    def interrupt():
        until(lambda: rig.active() == 4)
        raise KeyboardInterrupt

    rig.client.pause()
    before_row[2] = interrupt
    with pytest.raises(KeyboardInterrupt):
        rig.client.generate(list("abcd"), SHORT)
    until(lambda: not rig.active() and not rig.client._loop._pending)


def test_a_cancelled_task_stops_reading_its_prompts(rig, before_row):
    async def main():
        task = asyncio.create_task(rig.client.agenerate(list("abcd"), SHORT))
        await asyncio.to_thread(until, lambda: rig.active() == 4)
        task.cancel()
        await asyncio.wait([task])
        cancelled.set()

    cancelled, late = threading.Event(), []
    before_row.update({2: cancelled.wait, 3: lambda: late.append(3)})
    rig.client.pause()
    asyncio.run(main())
    until(lambda: not rig.active() and not rig.client._loop._pending)
    assert not late


def test_a_stream_starts_the_rows_before_its_sources_error_each_as_it_was_given(rig):
    def source():
        chat = []
        for text in "abc":
            chat[:] = [5, ord(text)]
            yield chat
        raise OSError("the disk has gone")

    with rig.client.stream(source(), SHORT, max_staleness=None) as stream:
        with pytest.raises(OSError, match="disk"):
            next(stream)
        assert len(stream._pending) == 3
        assert sorted(group[0].prompt_ids[1] for group in stream) == [97, 98, 99]


def test_scores_in_parts_keep_their_places_and_leave_a_trajectory_packed(rig, monkeypatch):
    (sample,) = rig.client.generate(["one"], Sampling(max_tokens=4, ignore_eos=True))
    monkeypatch.setattr("rollout.client.scoring._PART_TOKENS", 1)
    short, bad, own, ids = rig.client.score([[5], [10**6, 5], sample, [5, 6, 7]])
    assert isinstance(sample._stored("token_ids"), array)
    assert (short.logprobs, short.error, len(ids.logprobs)) == ([], None, 2) and "vocabulary" in bad.error
    assert own.logprobs == pytest.approx(sample.untruncated_logprobs, abs=1e-4)
