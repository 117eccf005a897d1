"""The client, against two real engines."""

import asyncio
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray

from rollout import InputError, RolloutClient, Sampling, ServiceError, WaitTimeout
from tests import tiny
from tests.rig import LONG, prompts
from tests.waiting import until

SHORT = Sampling(max_tokens=12, ignore_eos=True, seed=1)


def ids(trajectories):
    return [t.token_ids for t in trajectories]


def test_text_chat_and_ids_are_tokenised_as_transformers_does(rig):
    tokenizer, chat = tiny.make_tokenizer(), [{"role": "user", "content": "héllo"}]
    samples = rig.client.generate(["the end", chat, [9, 8, 7]], SHORT)
    rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert [t.prompt_ids for t in samples] == [tokenizer.encode("the end"), rendered, [9, 8, 7]]
    assert rendered.count(tiny.BOS) == 1
    for sample in samples:
        assert (sample.finish_reason, sample.loss_mask) == ("length", [1] * 12)
        assert sample.versions == [rig.client.version] * 12
        assert sample.text == tokenizer.decode(sample.token_ids, skip_special_tokens=True)
    assert rig.assert_sound(samples).max_error < 1e-3


def test_groups_differ_inside_and_replay_as_a_whole(rig):
    sampling = Sampling(n=4, max_tokens=12, ignore_eos=True, seed=3)
    first, again = (rig.client.generate(["same", "same"], sampling) for _ in range(2))
    assert [(t.prompt_index, t.sample_index) for t in first] == [(p, s) for p in range(2) for s in range(4)]
    assert len({tuple(tokens) for tokens in ids(first)}) == 8
    rig.assert_same_draws(again, first)
    unseeded = Sampling(max_tokens=12, ignore_eos=True)
    assert ids(rig.client.generate(["same"], unseeded)) != ids(rig.client.generate(["same"], unseeded))


def test_logprobs_are_those_really_sampled_from(rig):
    settings = [{"temperature": 0}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.6, "temperature": 1.3}]
    samples = rig.client.generate(prompts(4), [Sampling(n=2, max_tokens=24, **each) for each in settings])
    rig.assert_sound(samples)


def test_constraints_hold(rig):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    constraints = [
        {"regex": "[a-f]{6}", "ignore_eos": True},
        {"choice": ["yes", "no"]},
        {"grammar": 'root ::= "x" [0-9] "y"'},
        {"json_schema": schema | {"additionalProperties": False}},
    ]
    samples = rig.client.generate(
        prompts(4), [Sampling(seed=0, max_tokens=300, **each) for each in constraints]
    )
    assert [t.finish_reason for t in samples] == ["stop"] * 4
    assert re.fullmatch("[a-f]{6}", samples[0].text) and samples[1].text in ("yes", "no")
    assert re.fullmatch("x[0-9]y", samples[2].text) and json.loads(samples[3].text)["a"] in (1, 2)
    rig.assert_sound(samples)


def test_a_stop_string_or_token_ends_the_sample_exactly_there(rig):
    settings = {"regex": "[0-9]{40}", "seed": 2}
    (free,) = rig.client.generate(["go"], Sampling(**settings))
    stop = free.text[20:24]
    at = free.text.index(stop)
    (cut,) = rig.client.generate(["go"], Sampling(stop=["never", stop], **settings))
    assert (cut.finish_reason, cut.text, cut.token_ids) == ("stop", free.text[:at], free.token_ids[: at + 4])
    (free,) = rig.client.generate(["go"], SHORT)
    at = free.token_ids.index(free.token_ids[5])
    (ended,) = rig.client.generate(["go"], SHORT.model_copy(update={"stop_token_ids": (free.token_ids[5],)}))
    assert (ended.finish_reason, ended.token_ids) == ("stop", free.token_ids[: at + 1])
    rig.assert_sound([cut, ended])


def test_bad_requests_fail_alone_and_at_once_even_while_paused(rig):
    bad = [
        ("", SHORT, "empty"),
        ([], SHORT, "empty"),
        ([5] * 512, SHORT, "too long: 512 tokens"),
        ([5, tiny.VOCAB], SHORT, "token id 320 at position 1"),
        ([-1], SHORT, "outside the vocabulary"),
        ([1.5], SHORT, "must be integers"),
        (None, SHORT, "not NoneType"),
        ("\ud800", SHORT, "Unicode"),
        ([{"content": "x"}], SHORT, "no 'role'"),
        ("x", Sampling(regex="(("), "bad regex"),
        ("x", Sampling(grammar="root ::= missing"), "bad grammar"),
        ("x", Sampling(json_schema="{"), "bad json_schema"),
        ("x", Sampling(choice=[]), "bad choice"),
        ("x", Sampling(regex="a" * (2**20 + 1)), "too large"),
        ("x", Sampling(stop_token_ids=[999]), "stop_token_ids"),
    ]
    good = prompts(100)  # more than the engines take at once, so the bad ones are behind a queue
    rig.client.pause()
    job = rig.client.submit(good + [p for p, _, _ in bad], [SHORT] * 100 + [s for _, s, _ in bad])
    finished = job.as_completed()
    errors = {t.prompt_index - 100: t for t in (next(finished) for _ in bad)}
    for index, (_, _, cause) in enumerate(bad):
        assert errors[index].finish_reason == "error" and cause in errors[index].error
    rig.client.resume()
    rig.assert_sound(job.result()[:100])


def test_max_tokens_is_cut_to_the_context(rig):
    (sample,) = rig.client.generate([[5] * 508], Sampling(max_tokens=10**9, ignore_eos=True))
    assert (len(sample.token_ids), sample.finish_reason) == (4, "length")


def test_bad_arguments_are_refused(rig):
    assert rig.client.generate([]) == []
    assert len(rig.client.generate("one bare prompt", SHORT)) == 1
    with pytest.raises(InputError, match="2 prompts but 1 Sampling"):
        rig.client.submit(["a", "b"], [SHORT])
    with pytest.raises(InputError, match=r"too large.*max_pending"):
        rig.client.submit(["a"] * 100, Sampling(n=65_536))
    with pytest.raises(ServiceError, match="no service named 'nobody'"):
        RolloutClient.connect("nobody")


def test_cancelling_returns_the_partial_tokens(rig):
    whole = rig.client.generate(prompts(4), LONG)
    job = rig.hold(prompts(4))
    with pytest.raises(WaitTimeout, match="0 of 4"):
        job.result(timeout=0.01)
    received = job.num_tokens
    job.cancel()
    samples = job.result()
    assert [t.finish_reason for t in samples] == ["aborted"] * 4
    assert sum(map(len, ids(samples))) == received > 0  # nothing was still on its way when `pause` returned
    assert all(
        full.token_ids[: len(t.token_ids)] == t.token_ids for t, full in zip(samples, whole, strict=True)
    )
    assert rig.active() == 0


def test_routing_keeps_groups_together_but_starves_no_engine(rig):
    def spread(batch, n):
        job = rig.client.submit(batch, Sampling(n=n, max_tokens=4))
        until(lambda: rig.active() == len(job))
        loads = sorted(engine.active_requests for engine in rig.client.status().engines)
        job.cancel()
        job.result()
        return loads

    rig.client.pause()
    assert spread(prompts(1, length=100), n=8) == [4, 4]
    assert spread(prompts(5, length=100), n=4) == [8, 12]
    assert spread(prompts(10), n=1) == [5, 5]


def test_threads_asyncio_and_ray_tasks_share_a_client(rig):
    expected = rig.client.generate(prompts(3), SHORT)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: rig.client.generate(prompts(3), SHORT), range(8)))

    async def gather():
        return await asyncio.gather(*(rig.client.agenerate(prompts(3), SHORT) for _ in range(8)))

    results += asyncio.run(gather())
    results.append(pickle.loads(pickle.dumps(rig.client)).generate(prompts(3), SHORT))
    task = ray.remote(lambda client, batch, sampling: client.generate(batch, sampling))
    results.append(ray.get(task.remote(rig.client, prompts(3), SHORT)))
    for result in results:
        rig.assert_same_draws(result, expected)


def test_cancelling_an_asyncio_task_cancels_its_samples(rig):
    async def cancel():
        task = asyncio.create_task(rig.client.agenerate(prompts(3), LONG))
        await asyncio.to_thread(until, lambda: rig.active() == 3)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    rig.client.pause()
    asyncio.run(cancel())
    until(lambda: rig.active() == 0)


def test_a_dead_clients_requests_are_cancelled(rig):
    @ray.remote(num_cpus=0)
    class Holder:
        def submit(self, client, batch, sampling):
            self.job = client.submit(batch, sampling)

    rig.client.pause()
    holder = Holder.remote()
    ray.get(holder.submit.remote(rig.client, prompts(6), LONG))
    until(lambda: rig.active() == 6)
    ray.kill(holder)
    until(lambda: rig.active() == 0)


def test_a_client_that_lost_its_session_carries_on(rig):
    expected = rig.client.generate(prompts(4), LONG)
    job = rig.hold(prompts(4))
    for connection in list(rig.client._loop._dispatcher.connections.values()):
        ray.get(connection.handle.drop.remote(connection.session))
    rig.client.resume()
    rig.assert_same_draws(job.result(), expected)


def test_a_long_queue_is_held_in_the_client_and_blocks_no_control_call(rig):
    job = rig.client.submit(prompts(500), Sampling(n=40, max_tokens=200, ignore_eos=True))
    until(lambda: job.num_tokens)
    assert 0 < rig.active() <= 2 * 2 * 40
    rig.client.pause()
    version = rig.sync().version
    job.cancel()
    samples = job.result()
    assert len({(t.prompt_index, t.sample_index) for t in samples}) == 20_000
    rig.client.resume()
    rig.assert_serves(version)
