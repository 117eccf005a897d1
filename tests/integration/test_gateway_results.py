"""Where a session's result goes: its rewards, a stream in another process, and a folder."""

import asyncio
import errno
import threading
import time

import openai
import pytest
import torch

from rollout import InputError, Sampling, ServiceError, load_trajectories, save_trajectories
from rollout.gateway import Gateway
from rollout.storage import parts
from tests.integration.test_agent_faults import ask, fault
from tests.integration.test_gateway import ASK, client_of, http, outside
from tests.waiting import until
from trainer_bridge import packed_batch, padded_batch

WORD = Sampling(regex="[a-z]{4}", max_tokens=8)
MORE = {"role": "user", "content": "More."}
OPTIONS = {"history": "sampled", "chat_template_kwargs": {"enable_thinking": False}}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


@pytest.fixture(scope="module")
def gateway(agent_rig):
    with Gateway(agent_rig.client, **OPTIONS) as gateway:
        yield gateway


def by_url(gateway):
    return {"gateway": gateway.url, "gateway_key": gateway.api_key}


def grow_idle(gateway):
    for session in gateway.sessions():
        until(lambda session=session: not session._jobs)
        session._used_at = time.monotonic() - 3601
    until(lambda: not gateway.stats()["open"])


def three_turns(run, item):
    chat = list(ASK)
    for rewards in ([0.5, 0.25], [], [torch.tensor(-1.0)]):
        if hasattr(run, "base_url"):
            reply = client_of(run).chat.completions.create(model=run.model, messages=chat)
            chat += [reply.choices[0].message, MORE]
        else:
            run.generate()
            run.observe(MORE)
        for reward in rewards:
            run.reward_turn(reward)
    run.metadata["seen"] = len(run.trajectories()[0].turns), run.forks, run.error
    return item["result"]


@pytest.mark.parametrize("setting", ["episodes", "sessions", "url"])
def test_named_parts_and_turn_rewards_reach_the_batch_and_the_file(rig, gateway, setting, tmp_path):
    options = {"episodes": {"history": "sampled"}, "sessions": {"gateway": gateway}, "url": by_url(gateway)}
    results = [{"tests": 1, "length": -0.25}, 2, {"tests": float("nan")}, {1: 2}]
    items = [{"prompt": ASK, "result": each} for each in results]
    with rig.client.stream(items, WORD, agent=three_turns, max_staleness=None, **options[setting]) as stream:
        runs = [group.runs[0] for group in sorted(stream, key=lambda group: group.prompt_index)]
    parts = [results[0], {"reward": 2}, {}, {}]
    assert [(run.reward, run.rewards) for run in runs] == list(zip([0.75, 2, None, None], parts, strict=True))
    assert "'tests' must be a finite number" in runs[2].error and "names for keys" in runs[3].error
    wholes = [run.trajectories[0] for run in runs]
    assert wholes[0].metadata == {"result": results[0], "seen": (3, {}, None), "reward": 0.75}
    assert len({each.run_id for each in wholes}) == 4
    save_trajectories(tmp_path / "run.parquet", wholes)
    loaded = load_trajectories(tmp_path / "run.parquet")
    assert [(each.rewards, each.run_id) for each in loaded] == [
        (rewards, each.run_id) for rewards, each in zip(parts, wholes, strict=True)
    ]
    assert [each.turn_rewards for each in loaded] == [[0.75, 0, -1]] * 2 + [[], []]
    turns = [i for each in loaded[:2] for i, turn in enumerate(each.turns) for _ in range(*turn[:2])]
    for batch in (padded_batch(loaded), packed_batch(loaded)):
        mask = batch.loss_mask
        assert batch.turn_index[mask].tolist() == turns and (batch.turn_index[~mask] == -1).all()
        assert batch.turn_rewards[mask].tolist() == [(0.75, 0, -1)[turn] for turn in turns]
        assert not batch.turn_rewards[~mask].any()
        columns = {name: values.tolist() for name, values in batch.to("cpu").rewards.items()}
        assert columns == {"length": [-0.25, 0, 0, 0], "reward": [0, 2, 0, 0], "tests": [1, 0, 0, 0]}
    rig.assert_sound(loaded[:2])


def test_a_turn_reward_needs_one_turn_and_is_lost_with_a_fault(rig, gateway):
    with gateway.session(sampling=WORD) as session:
        for run in (session, rig.client.episode(ASK)):
            with pytest.raises(InputError, match="none has been sampled"):
                run.reward_turn(1)
        ask(session, n=2)
        with pytest.raises(InputError, match="`n` above 1"):
            session.reward_turn(1)
        ask(session, "Other.")
        labels = {"turn_reward": 2, "reward": {"a": 1, "b": 2}}
        assert http(gateway, "PATCH", f"/sessions/{session.id}", json=labels).json()["reward"] == 3
        assert [each.turn_rewards for each in session.trajectories()] == [[0], [0], [2]]
        with fault(rig, "503"), pytest.raises(openai.InternalServerError):
            ask(session, "Last.")
    assert not any(each.rewards or each.turn_rewards for each in session.trajectories())


def test_plain_samples_have_run_ids_of_their_own(rig):
    samples = [
        each for _ in range(2) for each in rig.client.generate(["a"], Sampling(n=2, max_tokens=1, seed=1))
    ]
    assert len({each.run_id for each in samples}) == 4 and {each.fork for each in samples} == {None}


def test_a_callers_own_session_id_opens_a_session(rig, gateway):
    def say(name, *chat):
        create = outside(gateway).chat.completions.create
        reply = create(model=gateway.model, messages=chat, max_tokens=3, extra_headers={"X-Session-ID": name})
        return reply.choices[0].message

    say(name := "task-7:rollout_2", *ASK, say(name, *ASK), MORE)
    (row,) = http(gateway, "GET", f"/sessions/{name}/trajectories").json()["trajectories"]
    assert (len(row["turns"]), row["metadata"]) == (2, {"session_id": name})
    (session,) = gateway.sessions()
    ask(session, max_tokens=1)  # with its own key
    session.close()
    say(name, *ASK)
    assert http(gateway, "DELETE", f"/sessions/{name}").json()["turns"] == 1
    with pytest.raises(openai.BadRequestError, match="no space or slash"):
        say("a/b", *ASK)
    (ours := gateway.session()).close()
    with pytest.raises(openai.NotFoundError, match="was closed"):
        say(ours.id, *ASK)


def test_an_idle_session_is_kept_until_it_is_exported(rig):
    with Gateway(rig.client, max_sessions=3, **OPTIONS) as gateway:
        exported, kept, _unused = (gateway.session(sampling=WORD) for _ in range(3))
        ask(exported), ask(kept)
        exported.trajectories()
        grow_idle(gateway)
        until(lambda: gateway.sessions() == [kept])
        last, _ = gateway.session(sampling=WORD), gateway.session()
        assert "1 of them are idle and were never exported" in http(gateway, "POST", "/sessions").text
        http(gateway, "PATCH", f"/sessions/{kept.id}", json={"reward": 1})
        (row,) = http(gateway, "GET", f"/sessions/{kept.id}/trajectories").json()["trajectories"]
        assert (row["rewards"], row["finish_reason"]) == ({"reward": 1}, "stop")
        kept._used_at -= 3601
        until(lambda: kept not in gateway.sessions())
        ask(last)
    assert gateway.sessions() == [last] and last.trajectories()[0].finish_reason == "stop"


def test_a_folder_gets_every_session_however_it_ends_and_outlasts_a_full_disk(rig, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def agent(session, item):
        ask(session)
        return {"tests": 1 / item["divisor"]}

    def written():
        return {each.prompt_index: each for each in load_trajectories(tmp_path / "run")}

    with Gateway(rig.client, record=tmp_path / "run", max_sessions=2, **OPTIONS) as gateway:
        ask(idle := gateway.session(prompt_index=10, sampling=WORD))
        idle.reward = 1
        grow_idle(gateway)
        until(lambda: list(tmp_path.glob("run/2*.parquet")))
        assert written()[10].metadata == {"reward": 1}
        with monkeypatch.context() as patch:
            patch.setattr(parts, "write_parquet", full)
            for index in (11, 12):
                with gateway.session(prompt_index=index, sampling=WORD) as session:
                    ask(session)
            until(lambda: gateway._registry.record.error)
            assert "No space left" in http(gateway, "POST", "/sessions").text
        until(lambda: len(written()) == 3)
        items = [{"divisor": 2}, {"divisor": 0}]
        for options in ({"gateway": gateway}, by_url(gateway)):
            with rig.client.stream(items, WORD, agent=agent, **options) as stream:
                wholes = [group[0] for group in sorted(stream, key=lambda group: group.prompt_index)]
            assert [each.finish_reason for each in wholes] == ["stop", "error"]
            until(
                lambda wholes=wholes: (
                    {each.run_id for each in wholes} <= {each.run_id for each in written().values()}
                )
            )
            assert [written()[0], written()[1]] == wholes
        ask(gateway.session(prompt_index=13, sampling=WORD))
    assert not gateway.sessions() and len(load_trajectories(tmp_path / "run")) == 8
    rig.assert_sound([written()[index] for index in (0, 10, 11, 12, 13)])
    with pytest.raises(InputError, match="it is a file"):
        Gateway(rig.client, record=next(tmp_path.glob("run/*.parquet")))


def test_a_stream_says_what_is_wrong_with_a_gateways_url(rig, gateway, monkeypatch):
    def start(**options):
        return rig.client.stream(["task"], WORD, agent=lambda session, _: ask(session) and 1, **options)

    monkeypatch.delenv("ROLLOUT_GATEWAY_KEY", raising=False)
    for options, cause in [
        (by_url(gateway) | {"gateway": "localhost:8000"}, "URL such as"),
        ({"gateway": gateway.url}, "needs its key"),
        (by_url(gateway) | {"gateway_key": "wrong"}, "key is wrong"),
        (by_url(gateway) | {"gateway": gateway}, "given as a URL"),
    ]:
        with pytest.raises(InputError, match=cause):
            start(**options)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="this process has 0"):
        patch.setattr("rollout.client.remote_gateway.VERSION", "0")
        start(**by_url(gateway))
    monkeypatch.setenv("ROLLOUT_GATEWAY_KEY", gateway.api_key + "\n")
    assert [group.runs[0].reward for group in start(gateway=gateway.url + "/v1/")] == [1]


def test_a_pause_does_not_count_towards_a_remote_runs_timeout(rig, gateway):
    async def agent(session, _):
        await client_of(session, openai.AsyncOpenAI).chat.completions.create(
            model=session.model, messages=ASK
        )
        return 1

    async def main():
        rig.client.pause()
        with rig.client.stream(["task"], WORD, agent=agent, agent_timeout_s=3, **by_url(gateway)) as stream:
            group = asyncio.ensure_future(anext(stream))
            assert not (await asyncio.wait([group], timeout=5))[0]
            rig.client.resume()
            return await group

    assert asyncio.run(main()).runs[0].reward == 1


def test_a_closed_stream_frees_its_sessions_and_a_lost_gateway_loses_no_prompt(rig):
    def agent(session, item):
        ask(session)
        asked.add(item["id"])
        go_on.wait(60)
        return 1

    def start(gateway):
        items = [{"id": i} for i in range(12)]
        return rig.client.stream(
            items, WORD, agent=agent, max_staleness=None, batch_size=12, **by_url(gateway)
        )

    def begin(stream):
        asked.clear()
        with stream._lock:
            stream._pacer.observe(stream._read_clock())
            stream._admit(waiting=True)
        until(lambda: len(asked) == 12)

    asked, go_on = set(), threading.Event()
    with Gateway(rig.client, **OPTIONS) as gateway:
        with start(gateway) as stream:
            begin(stream)
        until(lambda: not gateway.sessions())
        begin(stream := start(gateway))
    with pytest.raises(ServiceError, match=r"stay pending.*gateway at"):
        next(stream)
    go_on.set()
    with Gateway(rig.client, port=int(gateway.url.rpartition(":")[2]), api_key=gateway.api_key), stream:
        assert sorted(group.prompt_index for group in stream if group.runs[0].reward) == list(range(12))
