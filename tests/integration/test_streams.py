"""Streams and episodes, on two real engines."""

import asyncio
import collections
import dataclasses
import io
import itertools
import json

import PIL.Image
import pytest

from rollout import InputError, Sampling, ServiceError
from rollout.client.sample import Sample
from rollout.sampling import sample_seed
from tests import tiny
from tests.rig import diverged, fresh_model, prompts
from tests.stored import V1
from tests.unit.test_stateful_sources import Curriculum, OwnIterator
from tests.waiting import until
from trainer_bridge import TrainerBridge

GROUP = Sampling(n=3, max_tokens=24, seed=5)


def rows():
    return ({"prompt": f"question {i}", "answer": i * i} for i in itertools.count())


@pytest.mark.parametrize(("staleness", "batch_size"), [(0, None), (0, 3), (1, None), (2, 3)])
def test_a_stream_meets_its_staleness_and_wastes_nothing(rig, staleness, batch_size):
    model, groups = fresh_model(), []
    with (
        TrainerBridge(rig.client, model) as bridge,
        rig.client.stream(rows(), GROUP, max_staleness=staleness, batch_size=batch_size) as stream,
    ):
        for _ in range(5):
            for group in itertools.islice(stream, 3):
                age = rig.client.version - min(t.versions[0] for t in group)
                assert group.staleness == age <= staleness
                groups.append(group)
            weights = fresh_model()
            model.load_state_dict(weights.state_dict())
            rig.weights[bridge.sync().version] = weights
        assert stream.dropped == 0
    assert len({group.prompt_index for group in groups}) == 15
    assert max(group.staleness for group in groups) >= min(staleness, 1)  # it did run ahead
    for group in groups:
        assert group.metadata == {"answer": group.prompt_index**2}
        assert [(t.prompt_index, t.sample_index) for t in group] == [
            (group.prompt_index, i) for i in range(3)
        ]
    rig.assert_sound([t for group in groups for t in group])


def test_groups_that_grew_too_old_are_counted_and_sampled_again(rig):
    stream = rig.client.stream(prompts(4), GROUP, max_staleness=0, batch_size=4)
    first = next(stream)
    until(lambda: rig.active() == 0)
    version = rig.sync().version
    rest = list(stream)
    assert stream.dropped == 3
    assert sorted(group.prompt_index for group in [first, *rest]) == [0, 1, 2, 3]
    assert {v for group in rest for t in group for v in t.versions} == {version}


def test_a_restarted_stream_skips_and_repeats_no_prompt(rig):
    def start():
        return rig.client.stream(itertools.islice(rows(), 20), Sampling(n=2, max_tokens=20), batch_size=4)

    with start() as stream:
        seen = [group.prompt_index for group in itertools.islice(stream, 7)]
        state = json.loads(json.dumps(stream.state_dict()))
    assert state["pending"]
    resumed = start()
    resumed.load_state_dict(state)
    assert sorted(seen + [group.prompt_index for group in resumed]) == list(range(20))
    with pytest.raises(InputError, match="same prompts in the same order"):
        rig.client.stream(map(str, range(99)), GROUP).load_state_dict(state)
    with pytest.raises(InputError, match="format 4"):
        start().load_state_dict(state | {"format": 4})


def test_a_stream_hands_out_a_bad_prompt_as_errors(rig):
    groups = sorted(rig.client.stream(["fine", ""], GROUP), key=lambda group: group.prompt_index)
    assert [{t.error for t in group} for group in groups] == [{None}, {"the prompt is empty"}]


def numbered(count):
    return [{"prompt": f"p{i}", "id": i} for i in range(count)]


def only_results(group):
    assert group and not any(t.error for t in group) and not any(run.error for run in group.runs)
    return True


async def careless(episode, _):
    await episode.agenerate()
    return 0.0


@pytest.mark.parametrize("count", [7, 60], ids=["at the end", "midway"])
@pytest.mark.parametrize(
    "setting",
    [{}, {"keep": only_results}, {"keep": only_results, "agent": careless}],
    ids=["plain", "keep", "agent"],
)
def test_an_outage_is_raised_and_uses_up_no_prompt(rig, setting, count):
    def start():
        return rig.client.stream(
            numbered(count), Sampling(n=2, max_tokens=2), max_staleness=0, batch_size=4, **setting
        )

    with start() as stream:
        before = list(itertools.islice(stream, 4))
        with diverged(rig):
            for _ in range(2):
                with pytest.raises(
                    ServiceError, match=r"groups failed, and their prompts stay pending.*finite"
                ):
                    next(stream)
            state = json.loads(json.dumps(stream.state_dict()))
        assert state["pending"] == list(range(4, state["read"])) and state["read"] < 30
        went_on = list(stream)
        assert stream.filtered == 0
    with start() as stream:
        stream.load_state_dict(state)
        resumed = list(stream)
    for after in (went_on, resumed):
        assert sorted(group.metadata["id"] for group in before + after if only_results(group)) == list(
            range(count)
        )


def test_a_last_group_that_the_service_failed_is_an_error_and_stays_pending(rig):
    with diverged(rig), rig.client.stream(["one"], GROUP, keep=only_results) as stream:
        (group,) = stream
    assert "finite" in group.error and stream.state_dict()["pending"] == [0]


@pytest.mark.parametrize("setting", [{"regex": "(("}, {"adapter": "absent"}], ids=["regex", "adapter"])
def test_a_sampling_that_fails_every_prompt_is_raised(rig, setting):
    with (
        rig.client.stream(rows(), Sampling(**setting)) as stream,
        pytest.raises(ServiceError, match=next(iter(setting))),
    ):
        next(stream)


@pytest.mark.parametrize("setting", [{}, {"agent": careless}], ids=["plain", "agent"])
def test_bad_rows_come_once_as_error_groups_and_never_reach_the_filter(rig, setting):
    PIL.Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    cut = PIL.Image.open(io.BytesIO(file.getvalue()[:1500]))
    bad = {i: {"prompt": "x" * 2000} for i in range(2, 14)}
    bad |= {15: {"prompt": [{"role": "user", "content": [{"type": "image", "image": cut}]}]}}
    bad |= {i: {"sampling": {"regex": "(("}} for i in (17, 19)}
    source = [row | bad.get(row["id"], {}) for row in numbered(20)]
    with rig.client.stream(
        source, Sampling(max_tokens=2), batch_size=1, keep=only_results, **setting
    ) as stream:
        groups = list(stream)
    assert sorted((group.prompt_index, group.metadata["id"]) for group in groups) == [
        (i, i) for i in range(20)
    ]
    assert {group.prompt_index for group in groups if group.error} == set(bad)
    assert (stream.filtered, stream.state_dict()["pending"]) == (0, [])


def fail_samples(monkeypatch, fails):
    """The rows' samples for which `fails(prompt_index, sample_index, attempt)` holds end as errors."""
    finish, attempts = Sample.trajectory, collections.Counter()

    def trajectory(sample, *args):
        attempts[sample.indices] += 1
        whole = finish(sample, *args)
        if whole.metadata and fails(*sample.indices, attempts[sample.indices]):
            return dataclasses.replace(whole, finish_reason="error", error="planted")
        return whole

    monkeypatch.setattr(Sample, "trajectory", trajectory)


def test_a_group_that_fails_once_is_sampled_again_and_one_that_always_does_is_an_error(rig, monkeypatch):
    fail_samples(
        monkeypatch, lambda prompt, _, attempt: prompt in (2, 8, 9) or (prompt == 4 and attempt == 1)
    )
    groups = list(
        rig.client.stream(numbered(10), Sampling(n=2, max_tokens=2), batch_size=1, keep=only_results)
    )
    assert sorted((group.prompt_index, group.error) for group in groups) == [
        (i, "planted" if i in (2, 8, 9) else None) for i in range(10)
    ]


def test_the_filter_sees_no_failed_sample_and_a_failure_filters_no_prompt(rig, monkeypatch):
    lost = {0: {0}, 1: {0, 2}, 2: {0, 2}}
    fail_samples(monkeypatch, lambda i, sample, attempt: sample in lost.get(i, ()) and (i, attempt) != (1, 2))
    stream = rig.client.stream(numbered(3), GROUP, keep=lambda group: only_results(group) and len(group) > 1)
    partial, retried, hopeless = sorted(stream, key=lambda group: group.prompt_index)
    assert ([t.sample_index for t in partial], [t.sample_index for t in partial.failed]) == ([1, 2], [0])
    assert (len(retried), hopeless.error, stream.filtered) == (3, "planted", 0)


def test_a_filter_that_turns_everything_down_is_logged_and_then_raised(rig, caplog):
    with rig.client.stream(rows(), Sampling(max_tokens=1), keep=lambda _: False) as stream:
        with pytest.raises(InputError, match="1,024 groups in a row"):
            next(stream)
        assert "128 groups in a row" in caplog.text


def test_an_episode_has_the_templates_separators_and_one_bos(rig):
    tokenizer, chat = tiny.make_tokenizer(), [{"role": "user", "content": "hi"}]
    episode = rig.client.episode(chat)
    closed = episode.generate(Sampling(regex="[0-9]{5}"))  # ends with its own EOS
    tool = [{"role": "tool", "content": "4"}, {"role": "tool", "content": "2"}]
    for message in tool:
        episode.observe([message])
    rig.sync()
    cut = episode.generate(Sampling(regex="[0-9]{50}", max_tokens=4))  # needs an EOS from the template
    episode.observe([{"role": "user", "content": "more"}])
    last = asyncio.run(episode.agenerate(Sampling(choice=["1", "2"], temperature=0.5)))

    def reply(turn):
        return {"role": "assistant", "content": turn.text}

    chat += [reply(closed), *tool, reply(cut), {"role": "user", "content": "more"}, reply(last)]
    whole = episode.trajectory()
    assert whole.prompt_ids + whole.token_ids == tokenizer.apply_chat_template(chat, return_dict=False)[:-1]
    sampled = [token for token, mask in zip(whole.token_ids, whole.loss_mask, strict=True) if mask]
    assert sampled == closed.token_ids + cut.token_ids + last.token_ids
    assert [version == -1 for version in whole.versions] == [not mask for mask in whole.loss_mask]
    assert len(set(whole.versions)) == 3
    rig.assert_sound([whole])


def test_an_episode_keeps_its_budget_its_ids_and_its_engine(rig):
    episode, turn = rig.client.episode([5, 6, 7], max_tokens=30), Sampling(max_tokens=12, ignore_eos=True)
    first = episode.generate(turn)
    (context,) = episode._claims._contexts
    home = context.engine
    assert "bad regex" in episode.generate(Sampling(regex="((")).error
    with pytest.raises(InputError, match="outside the vocabulary"):
        episode.observe([999])
    episode.observe([10] * 10)
    rig.client.pause()
    others = rig.client.submit(prompts(3), turn)  # these leave its engine no emptier than the other
    until(lambda: rig.active() == 3)
    rig.client.resume()
    second = episode.generate(turn)
    others.result()
    assert (context.engine, len(second.token_ids), episode.remaining) == (home, 8, 0)
    assert episode.generate(turn).token_ids == []
    whole = episode.trajectory()
    assert (whole.token_ids, whole.finish_reason) == (
        first.token_ids + [10] * 10 + second.token_ids,
        "length",
    )
    rig.assert_sound([whole])


def test_an_episode_carries_on_when_its_request_is_moved(rig):
    async def play():
        episode = rig.client.episode("go")
        await episode.agenerate(Sampling(max_tokens=5, ignore_eos=True))
        episode.observe(" and then")
        turn = asyncio.create_task(episode.agenerate(Sampling(max_tokens=400, regex="[a-z]{999}")))
        dispatcher = rig.client._loop._dispatcher

        def running():
            return [
                connection
                for connection in list(dispatcher.connections.values())
                for s in list(connection.samples.values())
                if s.columns
            ]

        (connection,) = await asyncio.to_thread(until, running)
        await connection.handle.evict.remote(False)
        await turn
        return episode.trajectory()

    whole = asyncio.run(play())
    assert [resume.cause for resume in whole.resumes] == ["failover"]
    assert whole.turns[1].start < whole.resumes[0].index < whole.turns[1].end
    rig.assert_sound([whole])


def test_a_version_1_stream_state_goes_on_where_it_stopped(rig):
    rows = [{"prompt": f"prompt {i}", "id": i} for i in range(10)]
    with rig.client.stream(rows, Sampling(max_tokens=4, n=2), batch_size=2) as stream:
        stream.load_state_dict(json.loads((V1 / "stream.json").read_text()))
        groups = list(stream)
    assert sorted(group.metadata["id"] for group in groups) == list(range(3, 10))
    assert all(t.seed == sample_seed(9, g.prompt_index, t.sample_index) for g in groups for t in g)


def test_a_curriculum_that_follows_the_rewards_resumes_with_another_mix(rig):
    def start(source):
        return rig.client.stream(source, Sampling(n=2, max_tokens=8), max_staleness=1, batch_size=4)

    seen = []
    with start(source := Curriculum()) as stream:
        for group in itertools.islice(stream, 10):
            source.rewards[group.metadata["topic"]] = group[0].token_ids[0] % 10 / 10
            seen.append(group)
        state, rewards = json.loads(json.dumps(stream.state_dict())), dict(source.rewards)
    assert state["pending"]
    with start(source := Curriculum(topics=[7])) as stream:
        stream.load_state_dict(state)
        assert source.rewards == rewards
        while not {group.prompt_index for group in seen} >= set(range(state["read"] + 4)):
            seen.append(next(stream))
    assert len({group.prompt_index for group in seen}) == len(seen)
    for group in seen:
        assert group.metadata["id"] == group.prompt_index and group.error is None
        assert (group.metadata["topic"] == 7) == (group.prompt_index >= state["read"])


def test_the_items_of_dropped_and_failed_groups_are_stored(rig):
    def start(rows):
        return rig.client.stream(
            OwnIterator(rows), Sampling(n=2, max_tokens=2), max_staleness=0, batch_size=4
        )

    with start(numbered(30)) as stream:
        before = [next(stream)]
        until(lambda: rig.active() == 0)
        with diverged(rig), pytest.raises(ServiceError, match="stay pending"):
            next(stream)
        state = json.loads(json.dumps(stream.state_dict()))
    assert state["dropped"] == 3
    with start([None] * state["read"] + numbered(30)[state["read"] :]) as stream:
        stream.load_state_dict(state)
        assert sorted(group.metadata["id"] for group in [*before, *stream]) == list(range(30))
    with diverged(rig), start(numbered(1)) as stream:
        assert next(stream).error and stream.state_dict()["items"] == numbered(1)
