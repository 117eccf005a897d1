"""Routing, pacing, the client's end of the ledger, and failover decisions."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import Sampling
from rollout.client.dispatcher import Dispatcher
from rollout.client.job import Job
from rollout.client.pacing import Pacer
from rollout.client.sample import Sample
from rollout.prompts.codec import PromptRequest
from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import EngineLoad, KvCache
from rollout.protocol.messages import EngineRoute, FleetView, Versions
from rollout.protocol.outputs import OutputBatch, Segment
from scheduler_ext.ledger.steps import hash_output
from scheduler_ext.protocol import make_receipt

quick = settings(derandomize=True, max_examples=150, deadline=None)


@quick
@given(st.integers(0, 3), st.integers(1, 6), st.booleans(), st.integers(0, 999))
def test_pacing_never_drops_and_never_deadlocks_a_steady_trainer(staleness, batch, told, seed):
    rng, pacer = random.Random(seed), Pacer(staleness, batch if told else None)
    running, done, most = [], [], 0

    def admit(version, waiting):
        while len(running) + len(done) < pacer.places(version, waiting=waiting):
            running.append(version)

    for version in range(12):
        for _ in range(batch):
            pacer.observe(version)
            admit(version, True)
            while not (done and pacer.may_take(min(done), running)):
                assert running, "the trainer would wait for ever"
                done.append(running.pop(-1 if rng.random() < 0.8 else 0))  # the oldest are the slowest
            assert not any(map(pacer.too_old, running + done))
            most = max(most, len(running) + len(done))
            done.remove(min(done))
            pacer.took()
            admit(version, False)
    assert most == (staleness + 1) * batch  # and it does run as far ahead as it may


def columns(tokens, version=0):
    return TokenColumns(list(tokens), [-1.0] * len(tokens), [version] * len(tokens), [-1.0] * len(tokens))


def sample_with(tokens, base=0):
    sample = Sample(None, SimpleNamespace(cached_tokens=None, prompt_ids=[5]), 0, 0, 0, columns(tokens))
    sample.columns = TokenColumns.concatenate([sample.columns])
    sample.base, sample.token_hash = (
        base,
        hash_output([5, *tokens[:base]], tokens[base:], [0] * (len(tokens) - base)),
    )
    return sample


@quick
@given(st.lists(st.integers(0, 10**5), min_size=2, max_size=40, unique=True), st.data())
def test_the_ledger_names_a_lost_doubled_or_reordered_token(tokens, data):
    note, before = {"receipt": make_receipt(tokens)}, [7, 7, 7]
    at = data.draw(st.integers(0, len(tokens) - 2))
    assert sample_with(before + tokens, 3).check_tokens(note) is None
    for received, index in (
        (tokens[:at] + tokens[at + 1 :], at),
        (tokens[: at + 1] + tokens[at:], at + 1),
        ([*tokens[:at], tokens[at + 1], tokens[at], *tokens[at + 2 :]], at),
        (tokens[:-1], len(tokens) - 1),
    ):
        sample = sample_with(before + received, 3)
        assert f"token {3 + index}:" in sample.check_tokens(note) and sample.ledger_index == 3 + index


def test_the_ledger_wants_a_receipt_and_finite_logprobs():
    assert "without the scheduler's receipt" in sample_with([1]).check_tokens({"receipt": None})
    assert sample_with([1, 2]).check_tokens({"receipt": make_receipt([1, 2, 3]), "cut": True}) is None
    sample = sample_with([1, 2])
    sample.columns.logprobs[1] = float("nan")
    assert "token 1: its logprob" in sample.check_tokens({"receipt": make_receipt([1, 2])})


def test_the_ledger_names_the_first_token_whose_stamp_is_not_the_workers_version():
    def error(runs):
        return sample_with([9, 1, 2, 3], 1).check_tokens({"receipt": make_receipt([1, 2, 3], versions=runs)})

    assert error([(0, 0)]) is error([(0, 0), (3, 1)]) is None
    assert "token 3: it is stamped with version 0, and the worker had version 1" in error([(0, 0), (2, 1)])


@quick
@given(st.lists(st.integers(0, 10**5), min_size=2, max_size=40, unique=True), st.data())
def test_tokens_without_a_receipt_must_match_their_hashes(tokens, data):
    at = data.draw(st.integers(1, len(tokens) - 1))
    assert sample_with([7, *tokens], 1).check_tokens({}) is None
    for damage in (
        lambda s: [column.pop(at) for column in (s.columns.token_ids, s.columns.versions)],
        lambda s: [column.insert(at, column[at]) for column in (s.columns.token_ids, s.columns.versions)],
        lambda s: s.columns.token_ids.insert(at, s.columns.token_ids.pop(at + 1)),
        lambda s: s.columns.versions.__setitem__(at, 1),
        lambda s: s.columns.token_ids.__setitem__(0, 8),
        lambda s: setattr(s.request, "prompt_ids", [6]),
    ):
        damage(sample := sample_with([7, *tokens], 1))
        assert "the scheduler hashed" in sample.check_tokens({}) and sample.ledger_index == 1


def test_two_engines_must_agree_on_a_versions_digest():
    sample = sample_with([1, 2])
    for digest, fine in (("one", True), ("one", True), ("other", False)):
        sample.take_note({"digest": (0, digest)}, 1)
        assert (sample.check_tokens({}) is None) == fine


class Silent:
    """An engine handle whose calls never return. The test plays the engine through the dispatcher."""

    def __getattr__(self, _):
        return SimpleNamespace(remote=lambda *_: asyncio.get_running_loop().create_future())


def play(script, count=5, n=1):
    async def main():
        model = SimpleNamespace(
            quantization=None, max_num_seqs=8, block_size=16, dtype="float32", eos_token_ids=(), sampler=None
        )
        model.kv_cache, model.max_model_len = KvCache(), 128
        dispatcher = Dispatcher(SimpleNamespace(model=model, text=lambda *_: ""), 2, lambda: None)
        job = Job(count * n, None)
        requests = [PromptRequest(i, [i], Sampling(n=n), 50, 0) for i in range(count)]
        dispatcher.add([[Sample(job, each, i, each.index * n + i, 0) for i in range(n)] for each in requests])
        script(dispatcher)
        return job

    return asyncio.run(main())


def fleet(**versions):
    return FleetView(
        (1, 1),
        Versions(max(versions.values(), default=0)),
        {name: EngineRoute(Silent(), version, True) for name, version in versions.items()},
    )


def advance(dispatcher, engine, tokens, version=0, finish=False):
    connection, segments = dispatcher.connections[engine], []
    for key, sample in connection.samples.items():
        ids, versions = list(sample.columns.token_ids), [*sample.columns.versions, *[version] * len(tokens)]
        here = [*ids[sample.base :], *tokens]
        token_hash = hash_output(
            [*sample.request.prompt_ids, *ids[: sample.base]], here, versions[sample.base :]
        )
        note = {"finish": "stop", "receipt": make_receipt(here)} if finish else None
        segments.append(Segment(key, columns(tokens, version), note, token_hash))
    return dispatcher.on_outputs(connection, OutputBatch.pack(segments, EngineLoad()))


@pytest.mark.parametrize("poison", range(5))
def test_a_request_that_kills_engines_fails_alone_after_two_failovers(poison):
    deaths = []

    def script(dispatcher):
        dispatcher.update(fleet(e0=0))
        while (connection := dispatcher.connections.get(f"e{len(deaths)}")) and connection.samples:
            if any(sample.slot == poison for sample in connection.samples.values()):
                deaths.append(connection.engine)
                dispatcher.update(fleet(**{f"e{len(deaths)}": 0}))
            else:
                advance(dispatcher, connection.engine, [1, 2, 3, 4], finish=not dispatcher.backlog)

    samples = play(script).result(timeout=0)
    assert len(deaths) == 3
    assert [t.finish_reason for t in samples] == ["error" if i == poison else "stop" for i in range(5)]
    assert "3 engines failed" in samples[poison].error


@quick
@given(st.integers(1, 4), st.integers(1, 12), st.integers(2, 8), st.integers(0, 999))
def test_a_prompt_that_kills_engines_takes_its_siblings_and_no_other_sample(engines, n, count, seed):
    rng, names, deaths = random.Random(seed), list(map(str, range(engines))), []

    def script(dispatcher):
        dispatcher.update(fleet(**dict.fromkeys(names, 0)))
        while busy := [each for each in dispatcher.connections.values() if each.samples]:
            connection = rng.choice(busy)
            if any(sample.request.index == seed % count for sample in connection.samples.values()):
                deaths.append(connection.engine)
                names[names.index(connection.engine)] += "+"
                dispatcher.update(fleet(**dict.fromkeys(names, 0)))
            else:
                advance(dispatcher, connection.engine, [1, 2], finish=rng.random() < 0.3)

    samples = play(script, count, n).result(timeout=0)
    assert {t.prompt_index for t in samples if t.error} <= {seed % count}
    assert all("3 engines failed" in t.error for t in samples if t.prompt_index == seed % count)
    assert len(deaths) <= 3 * engines


def test_an_engine_is_asked_to_report_empty_places_only_while_samples_wait():
    def script(dispatcher):
        dispatcher.update(fleet(e=0))
        assert advance(dispatcher, "e", [1]).low == 8 and dispatcher.backlog == 5
        assert advance(dispatcher, "e", [2], finish=True).low == 1 and dispatcher.backlog == 0

    play(script, count=15)


def test_a_moved_sample_never_goes_to_an_older_version():
    def script(dispatcher):
        dispatcher.update(fleet(new=2))
        advance(dispatcher, "new", [5], version=2)
        dispatcher.update(fleet(old=1))
        assert not dispatcher.connections and dispatcher.backlog == 1
        dispatcher.update(fleet(old=2))
        (request,) = dispatcher.connections["old"]._requests
        assert (request.prompt_ids, request.resumed, request.max_tokens, request.min_version) == (
            [0, 5],
            1,
            49,
            2,
        )
        advance(dispatcher, "old", [6], version=2, finish=True)

    (sample,) = play(script, count=1).result(timeout=0)
    assert (sample.token_ids, sample.versions, sample.resumes) == ([5, 6], [2, 2], [(1, "failover", True)])


def test_a_token_lost_before_an_engine_died_fails_its_sample_alone():
    def script(dispatcher):
        dispatcher.update(fleet(e0=0))
        advance(dispatcher, "e0", [1, 2, 3])
        dispatcher.connections["e0"].samples[1].columns.truncate(2)
        dispatcher.update(fleet(e1=0))
        advance(dispatcher, "e1", [4], finish=True)

    assert [(t.finish_reason, t.ledger_index) for t in play(script, count=3).result()] == [
        ("stop", None),
        ("error", 0),
        ("stop", None),
    ]
