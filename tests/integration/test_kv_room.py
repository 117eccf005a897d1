"""Scheduling by KV room on a real engine, whose cache holds 4,096 tokens, and what runs keep through a sync."""

import asyncio
import gc
import os
import random
import signal
import threading
import weakref
from collections import Counter

import httpx
import pytest
import ray

from rollout import Sampling, load_trajectories, save_trajectories
from rollout.alignment import audit
from rollout.client.client import service_info
from rollout.client.episode import Episode
from rollout.gateway import Gateway
from tests import tiny
from tests.hybrids import make_hybrid, save_hybrid
from tests.rig import Rig
from tests.waiting import until

pytestmark = pytest.mark.usefixtures("ray_cluster")
BLOCK, TURNS, RUNS = 16, 8, 32
TURN = Sampling(max_tokens=8, ignore_eos=True)
CACHE = {"num_gpu_blocks_override": 257, "block_size": BLOCK, "max_num_seqs": 64}


@pytest.fixture(scope="module")
def shared(ray_cluster, tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("kv"))
    with Rig(folder, name="kv-room", engine_args=CACHE, lora={"max_rank": 8}) as rig:
        yield rig


@pytest.fixture
def rig(shared):
    yield from shared.for_one_test()


def ids(count):
    return [random.randrange(10, 250) for _ in range(count)]


class Counts:
    """How far the engines' counters have risen."""

    def __init__(self, rig):
        self._controller = service_info(rig.client).controller
        self._before = Counter(self._controller.totals())

    def __getitem__(self, name):
        return self._controller.totals()[name] - self._before[name]

    def again(self):
        causes = ("sync", "eviction", "preemption", "failover")
        counts = {cause: self[f"recomputed_by_{cause}"] for cause in causes}
        assert sum(counts.values()) == self["recomputed_tokens"]
        return {cause: count for cause, count in counts.items() if count}

    def assert_account_for(self, runs):
        """Each prefilled token is new, or is counted as prefilled again. A turn's last token is fed with the next."""
        new = sum(
            len(t.prompt_ids) + t.turns[-1].start - (TURN.max_tokens - 1) * (len(t.turns) - 1) for t in runs
        )
        rest = self["prefill_tokens"] - new - self["recomputed_tokens"] - self["partial_block_tokens"]
        assert 0 <= rest <= self["preemptions"]  # after one, the last sampled token is fed with the prefill


async def play(episode, _=None):
    """It ends with 504 tokens, so 32 of them need four times the cache."""
    for turn in range(TURNS):
        if turn:
            await asyncio.sleep(random.expovariate(50))
            episode.observe(ids(56))
        await episode.agenerate(TURN)


async def play_session(session, row):
    prompt = list(row)
    async with httpx.AsyncClient(headers={"Authorization": f"Bearer {session.api_key}"}, timeout=120) as http:
        for _ in range(TURNS):
            body = {"model": session.model, "prompt": prompt, "max_tokens": 8, "ignore_eos": True}
            reply = await http.post(f"{session.base_url}/completions", json=body | {"return_token_ids": True})
            prompt += reply.json()["choices"][0]["token_ids"] + ids(56)
            await asyncio.sleep(random.expovariate(50))


def loose_episodes(client, count):
    async def one():
        await play(episode := client.episode(ids(48)))
        return episode.trajectory()

    async def together():
        return await asyncio.gather(*(one() for _ in range(count)))

    return asyncio.run(together())


def in_a_stream(rig, **options):
    with rig.client.stream([ids(48) for _ in range(RUNS)], TURN, batch_size=RUNS, **options) as stream:
        return [trajectory for group in stream for trajectory in group]


def on_a_gateway(rig):
    with Gateway(rig.client) as gateway:
        return in_a_stream(rig, agent=play_session, gateway=gateway)


def from_four_clients(rig):
    @ray.remote(num_cpus=0)
    class Worker:
        def connect(self, client):
            self.client = client
            client.status()

        def play(self):
            return loose_episodes(self.client, RUNS // 4)

    workers = [Worker.remote() for _ in range(4)]
    ray.get([worker.connect.remote(rig.client) for worker in workers])
    return [each for runs in ray.get([worker.play.remote() for worker in workers]) for each in runs]


WAYS = {
    "stream": lambda rig: in_a_stream(rig, agent=play),
    "episodes": lambda rig: loose_episodes(rig.client, RUNS),
    "gateway": on_a_gateway,
    "clients": from_four_clients,
}


@pytest.mark.parametrize("way", WAYS)
def test_agents_that_need_four_times_the_cache_keep_their_kv(rig, way):
    counts = Counts(rig)
    runs = WAYS[way](rig)
    assert [len(each.turns) for each in runs] == [TURNS] * RUNS
    counts.assert_account_for(runs)
    # With every run let in at once, it is three quarters.
    assert counts["recomputed_tokens"] < 0.25 * counts["prefill_tokens"]
    rig.assert_sound(runs[::8])


def test_runs_that_wait_on_each_other_all_get_their_turns(rig):
    async def in_lockstep():
        episodes = [rig.client.episode(ids(400)) for _ in range(20)]
        for _ in range(2):
            await asyncio.gather(*(episode.agenerate(TURN) for episode in episodes))
            for episode in episodes:
                episode.observe(ids(8))
        return [episode.trajectory() for episode in episodes]

    counts = Counts(rig)
    counts.assert_account_for(asyncio.run(asyncio.wait_for(in_lockstep(), 120)))
    assert list(counts.again()) == ["eviction"]


def test_a_run_in_a_tool_call_outlasts_any_number_of_finished_samples(rig):
    episode, counts = rig.client.episode(ids(320)), Counts(rig)
    episode.generate(TURN)
    for _ in range(4):  # together they write twice the cache
        rig.client.generate([ids(250) for _ in range(8)], Sampling(max_tokens=1))
    episode.observe(ids(8))
    episode.generate(TURN)
    assert counts.again() == {}


def test_an_agents_own_call_to_the_service_does_not_wait_behind_the_agents_that_have_not_begun(rig):
    async def judged(episode, _):
        for turn in range(TURNS):
            if turn:
                await rig.client.agenerate([ids(8)], Sampling(max_tokens=1))
                episode.observe(ids(56))
            await episode.agenerate(TURN)

    counts = Counts(rig)
    assert [len(each.turns) for each in in_a_stream(rig, agent=judged)] == [TURNS] * RUNS
    assert counts["recomputed_tokens"] < 0.25 * counts["prefill_tokens"]


def test_a_closed_stream_frees_the_runs_that_waited_and_their_room(rig, monkeypatch):
    episodes, make = weakref.WeakSet(), Episode.__init__
    monkeypatch.setattr(Episode, "__init__", lambda self, *args: (episodes.add(self), make(self, *args))[1])
    with rig.client.stream([ids(48) for _ in range(RUNS)], TURN, batch_size=RUNS, agent=play) as stream:
        next(stream)
        rig.client.pause()
        assert rig.client._loop._dispatcher.scheduler.waiting
        until(lambda: rig.client.status().engines[0].kv_claimed > 0)
    del stream
    until(lambda: (gc.collect(), not episodes)[1])
    until(lambda: not rig.client.status().engines[0].kv_claimed)
    assert not rig.client._loop._dispatcher.scheduler.waiting


def test_status_says_that_runs_in_their_tools_keep_the_others_from_the_engine(rig):
    seen = threading.Event()

    async def agent(episode, _):
        await episode.agenerate(TURN)
        await asyncio.to_thread(seen.wait, 120)
        return 1

    def is_blocked():
        status = rig.client.status()
        runs = sum(each.tools + each.kv_room + each.running + each.queued for each in status.clients)
        return (
            status.idle == "kv_room"
            and runs == RUNS
            and any(each.tools for each in status.clients)
            and status
        )

    with rig.client.stream([ids(480) for _ in range(RUNS)], TURN, batch_size=RUNS, agent=agent) as stream:
        (trainer := threading.Thread(target=list, args=[stream])).start()
        try:
            status = until(is_blocked, 60)
        finally:
            seen.set()
            trainer.join()
    assert sum(each.waiting for each in status.clients) > RUNS / 2


def test_waiting_for_room_or_a_resume_is_not_an_agents_time(rig):
    began, timeout_s = [], 4

    async def agent(episode, row):
        began.append(row)
        await episode.agenerate(TURN)
        return 1

    rows = [ids(480) for _ in range(16)]
    rig.client.pause()
    resume = threading.Timer(2 * timeout_s, lambda: (began.append("resume"), rig.client.resume()))
    resume.start()
    with rig.client.stream(rows, TURN, batch_size=16, agent=agent, agent_timeout_s=timeout_s) as stream:
        assert [run.reward for group in stream for run in group.runs] == [1] * 16
    assert 0 < began.index("resume") <= 8  # no more had room


@pytest.mark.parametrize("adapter", [None, "kept"])
def test_a_run_keeps_its_own_kv_through_a_sync_and_no_other_request_gets_it(rig, tmp_path, adapter):
    def sync(**options):
        return rig.push(adapter, **options) if adapter else rig.sync(**options)

    def turn(episode):
        counts = Counts(rig)
        return episode.generate(sampling), counts

    sampling, prompt = TURN.model_copy(update={"adapter": adapter, "temperature": 0}), ids(300)
    sync()
    episode, twin = rig.client.episode(prompt), rig.client.episode(prompt)
    turn(episode), turn(twin)
    for syncs in (1, 0, 2):
        episode.trajectory()  # a look at it is no end of it
        for _ in range(syncs):
            sync(clear_cache=False)
        episode.observe(seen := ids(21))
        last, counts = turn(episode)
        assert last.stale_kv and counts["prefill_tokens"] <= 21 + BLOCK and counts.again() == {}
        if syncs == 1:  # its twin has the same tokens from now on, and KV of another history
            twin.observe(seen)
    assert turn(twin)[0].stale_kv

    counts = Counts(rig)
    (stranger,) = rig.client.generate([last.prompt_ids], sampling)
    assert not stranger.stale_kv and counts["prefill_tokens"] == len(last.prompt_ids)
    save_trajectories(tmp_path / "runs.parquet", [episode.trajectory(), twin.trajectory(), stranger])
    runs = load_trajectories(tmp_path / "runs.parquet")
    report = rig.assert_sound(runs)
    assert report.checked_tokens == 7 * 8 and report.max_error < 1e-4
    runs[0].kept_kv = []
    assert audit(runs[:1], rig.weights).checked_tokens < 4 * 8
    assert not audit([last], rig.weights).findings  # alone, it does not say whose KV it had

    sync()
    episode.observe(ids(21))
    last, counts = turn(episode)
    assert not last.stale_kv and counts.again() == {"sync": (len(last.prompt_ids) - 22) // BLOCK * BLOCK}
    assert rig.assert_sound([episode.trajectory()]).checked_tokens == 5 * 8


def test_agents_pass_the_audit_while_syncs_keep_their_kv_and_they_overflow(rig):
    rows, runs = [ids(48) for _ in range(12)], []
    sampling = TURN.model_copy(update={"n": 2})
    with rig.client.stream(rows, sampling, max_staleness=None, agent=play) as stream:
        for group in stream:
            runs += group
            rig.sync(clear_cache=False)
    assert any(run.kept_kv for run in runs)
    assert rig.assert_sound(runs).checked_tokens > 0.5 * 24 * TURNS * 8


def test_a_session_keeps_its_kv_through_a_sync_and_a_fork_of_it_passes_the_audit(rig):
    def reply(prompt):
        body = {"model": session.model, "prompt": prompt, "max_tokens": 8, "return_token_ids": True}
        headers = {"Authorization": f"Bearer {session.api_key}"}
        answer = httpx.post(
            f"{session.base_url}/completions", json=body | {"ignore_eos": True}, headers=headers
        )
        return prompt + answer.json()["choices"][0]["token_ids"] + ids(20)

    with Gateway(rig.client) as gateway, gateway.session() as session:
        second = reply(ids(300))
        reply(ids(30))  # a side call
        rig.sync(clear_cache=False)
        counts = Counts(rig)
        third = reply(second)
        assert counts["prefill_tokens"] <= 20 + BLOCK
        reply(third), reply(third[:-5] + ids(5))
    runs = session.trajectories()
    assert [run.stale_kv for run in runs] == [False, True, True]
    assert rig.assert_sound(runs).checked_tokens >= 4 * 8


@pytest.mark.parametrize("kind", ["hybrid", pytest.param("sliding", marks=pytest.mark.slow)])
def test_models_with_bounded_layers_keep_their_kv_too(tmp_path, kind):
    if kind == "hybrid":
        folder, make, blocks = (
            save_hybrid(tmp_path, 0, "qwen3_5_text"),
            lambda: make_hybrid(1, "qwen3_5_text"),
            161,
        )
    else:
        shape = dict(sliding_window=64, layer_types=["sliding_attention", "full_attention"])
        folder, blocks = tiny.save_model(tmp_path, 0, "ministral", **shape), 257
        make = lambda: tiny.make_model(1, "ministral", **shape)  # noqa: E731
    engine_args = CACHE | {"num_gpu_blocks_override": blocks, "max_num_seqs": 16}
    with Rig(folder, name="bounded", engine_args=engine_args, sync={"timeout_s": 120}) as rig:
        cache = service_info(rig.client).model.kv_cache
        assert RUNS * (cache.bounded(504) + 504 * cache.per_token) > 3 * cache.blocks
        counts = Counts(rig)
        runs = in_a_stream(rig, agent=play)
        counts.assert_account_for(runs)
        assert counts["recomputed_tokens"] < 0.2 * counts["prefill_tokens"]

        episode = rig.client.episode(ids(400))
        episode.generate(TURN)
        rig.sync(make(), clear_cache=False)
        episode.observe(ids(20))
        assert episode.generate(TURN).kept_kv[0].positions > 250
        report = rig.assert_sound([episode.trajectory(), *runs[:2]])
        assert report.checked_tokens == (2 + 2 * TURNS) * 8 and report.max_error < 1e-4


def test_a_preemption_is_counted(rig):
    counts = Counts(rig)
    samples = rig.client.generate([ids(8) for _ in range(16)], Sampling(max_tokens=400, ignore_eos=True))
    resumed = sum(len(t.resumes) for t in samples)
    assert list(counts.again()) == ["preemption"]
    assert counts["prefill_tokens"] == pytest.approx(16 * 8 + counts["recomputed_tokens"], abs=resumed)
    timings = [t.timings[0] for t in samples]
    assert sum(each.prefill_tokens for each in timings) == counts["prefill_tokens"]
    assert all(t.timings[0].kv_wait_s > 0 for t in samples if t.resumes)


def test_a_failover_is_counted_in_a_turn_and_between_turns(rig):
    episode = rig.client.episode(ids(200))
    episode.generate(TURN)
    job = rig.hold([ids(100)])
    os.kill(rig.client.status().engines[0].pid, signal.SIGKILL)
    rig.client.resume()
    (sample,) = job.result()
    episode.observe(ids(8))
    episode.generate(TURN)
    (moved,) = (resume.index for resume in sample.resumes if resume.cause == "failover")
    until(lambda: rig.client.status().engines[0].counters.get("recomputed_by_failover") == 99 + moved + 207)
    (timing,) = sample.timings
    assert timing.engine == rig.client.status().engines[0].id and timing.prefill_tokens == 200 + moved
    assert timing.queued_s > timing.decode_s > 0  # it waited for a new engine
    rig.assert_sound([sample, episode.trajectory()])
