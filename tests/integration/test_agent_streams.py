"""Agents in the training loop: streams of episodes and of gateway sessions, and TRL's tools."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from itertools import islice

import httpx
import openai
import pytest
import ray
from datasets import Dataset
from trl import GRPOConfig

from rollout import InputError, Sampling, load_trajectories
from rollout.gateway import Gateway
from tests.rig import fresh_model
from tests.waiting import until
from trainer_bridge import padded_batch
from trainer_bridge.trl import RolloutGRPOTrainer

WORD = Sampling(n=3, regex="[a-z]{6}", seed=1)
NO_THINKING = {"enable_thinking": False}
MORE = {"role": "user", "content": "More."}


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


@pytest.fixture(scope="module")
def gateway(agent_rig):
    with Gateway(agent_rig.client, history="sampled", chat_template_kwargs=NO_THINKING) as gateway:
        yield gateway


def rows(count):
    return [{"prompt": [{"role": "user", "content": f"Task {i}"}], "number": i} for i in range(count)]


async def on_episode(episode, row):
    await episode.agenerate()
    episode.observe(MORE)
    return (await episode.agenerate()).text.count("a") + row["number"] * 10


async def on_session(session, row):
    async with openai.AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
        for _ in range(2):
            reply = await client.chat.completions.create(model=session.model, messages=row["prompt"])
            row["prompt"] += [reply.choices[0].message, MORE]
    return reply.choices[0].message.content.count("a") + row["number"] * 10


@pytest.fixture(params=["episodes", "sessions", "url"])
def setting(request, gateway):
    if request.param == "episodes":
        return {"agent": on_episode, "history": "sampled"}
    if request.param == "url":
        return {"agent": on_session, "gateway": gateway.url, "gateway_key": gateway.api_key}
    return {"agent": on_session, "gateway": gateway}


def test_groups_of_runs_keep_the_staleness_bound_the_filter_and_their_place(rig, gateway, setting):
    def start():
        keep = lambda group: group.metadata["number"] != 1  # noqa: E731
        return rig.client.stream(rows(9), WORD, max_staleness=0, batch_size=2, keep=keep, **setting)

    groups = []
    with start() as stream:
        for _ in range(2):
            version = rig.client.version
            groups += (batch := list(islice(stream, 2)))
            assert {v for group in batch for each in group for v in each.versions} == {-1, version}
            rig.sync(fresh_model())
        state = stream.state_dict()
    with start() as stream:
        stream.load_state_dict(state)
        groups += stream
    assert sorted(group.prompt_index for group in groups) == [0, *range(2, 9)]
    for group in groups:
        assert [run.trajectories for run in group.runs] == [[each] for each in group]
        assert len({tuple(each.token_ids) for each in group}) == 3
        for sample, (run, each) in enumerate(zip(group.runs, group, strict=True)):
            last = rig.tokenizer.decode(each.token_ids[each.turns[1].start :], skip_special_tokens=True)
            assert (run.reward, run.error, run.forks) == (last.count("a") + 10 * group.prompt_index, None, {})
            assert (each.sample_index, each.metadata) == (
                sample,
                {"number": group.prompt_index, "reward": run.reward},
            )
    rig.assert_sound([each for group in groups for each in group])
    until(lambda: not gateway.sessions())


def test_an_agent_that_raises_hangs_or_returns_no_reward_fails_alone(rig, gateway, setting):
    async def agent(record, row):
        reward = await setting["agent"](record, row)
        match record.trajectories()[0].sample_index:
            case 1:
                raise KeyError("tool")
            case 2:
                sys.exit(3)
            case 3:
                return {"tests": "good"}
            case 4:
                await rest.wait()
        return reward

    rest, timers = asyncio.Event(), []

    def later(_, callback):
        timers.append(callback)
        return lambda: callback in timers and timers.remove(callback)

    def expire():
        until(lambda: rest._waiters and len(timers) == 1)
        while timers:  # the first may only move the deadline, by the time that the service took
            timers.pop()()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rig.client._loop, "later", later)
        stream = rig.client.stream(rows(1), WORD.model_copy(update={"n": 5}), **setting | {"agent": agent})
        threading.Thread(target=expire).start()
        (group,) = stream
    causes = ["KeyError: 'tool'", "SystemExit", "finite number", "agent_timeout_s"]
    assert group.runs[0].error is None
    assert all(
        cause in run.error and run.reward is None for cause, run in zip(causes, group.runs[1:], strict=True)
    )
    assert padded_batch(group).loss_mask.any(1).tolist() == [True, False, False, False, False]
    stream.close()


def test_a_plain_function_that_blocks_fails_alone_at_its_deadline(rig, gateway):
    release = threading.Event()

    def agent(episode, _):
        release.wait()

    with rig.client.stream(["Hi"], agent=agent, agent_timeout_s=0.05) as stream:
        assert "agent_timeout_s" in next(stream).runs[0].error
    release.set()

    def solver(session, task):
        client = openai.OpenAI(base_url=session.base_url, api_key=session.api_key)
        if task["ask"]:
            client.chat.completions.create(model=session.model, messages=[MORE], n=2)
        session.reward = 2

    tasks = [{"ask": True}, {"ask": False}]
    with rig.client.stream(tasks, Sampling(max_tokens=3), agent=solver, gateway=gateway) as stream:
        (asked,), (idle,) = (group.runs for group in sorted(stream, key=lambda group: group.prompt_index))
    assert (asked.forks, idle.error) == ({"choices": 1}, "the agent sampled nothing")
    assert [each.metadata for each in asked.trajectories] == [{"ask": True, "reward": 2.0}] * 2


def test_agents_that_spin_or_block_their_loop_do_not_stop_later_ones(rig, monkeypatch):
    monkeypatch.setattr("rollout.client.agents._BLOCKED_S", 0.2)
    release, timers, entered = threading.Event(), [], []

    async def agent(episode, prompt):
        entered.append(prompt)
        while prompt == "":  # an empty prompt has no budget
            await episode.agenerate()
        if prompt == "block":
            release.wait()
        await episode.agenerate()

    def expire():
        for count in (1, 2):
            until(lambda count=count: len(entered) == count)
            timers[count - 1]()

    monkeypatch.setattr(
        rig.client._loop, "later", lambda _, callback: timers.append(callback) or (lambda: None)
    )
    threading.Thread(target=expire).start()
    stream = rig.client.stream(["", "block", "fine"], Sampling(max_tokens=2), max_in_flight=1, agent=agent)
    assert [bool(group.runs[0].error) for group in stream] == [True, True, False]
    release.set()


def test_a_run_that_times_out_keeps_its_tokens_and_gets_the_timeout_reward(rig, setting):
    async def agent(record, row):
        reward = await setting["agent"](record, row)
        while record._indices[1] == 1:  # its deadline most likely finds it in a turn
            row["prompt"] = row["prompt"][:1]
            await (asyncio.Event().wait() if setting.get("history") else setting["agent"](record, row))
        if record._indices[1] == 2:
            await asyncio.Event().wait()
        return reward

    options = setting | {"agent": agent, "agent_timeout_s": 4, "timeout_reward": -1}
    with rig.client.stream(rows(1), WORD, **options) as stream:
        (group,) = stream
    assert [(run.error, run.timed_out) for run in group.runs] == [(None, False), (None, True), (None, True)]
    for run in group.runs[1:]:
        assert run.reward == -1 and {each.metadata["reward"] for each in run.trajectories} == {-1}
        assert run.trajectories[-1].finish_reason == "length" and len(run.trajectories[0].turns) == 2
    assert padded_batch(group).loss_mask.any(1).all()
    rig.assert_sound(group)


def test_a_timeout_in_mid_turn_drops_that_turn_and_one_after_a_fault_is_no_reward(rig):
    async def agent(episode, row):
        if row["number"] == 0:
            await episode.agenerate(Sampling(max_tokens=4, ignore_eos=True))
            episode.observe([5, 6])
            await episode.agenerate(Sampling(max_tokens=2000, ignore_eos=True))
        elif row["number"] == 1:
            await episode.agenerate(Sampling(max_tokens=4, ignore_eos=True))
            episode._fail("a fault of the service")
        await asyncio.Event().wait()

    with rig.client.stream(
        rows(3), batch_size=3, agent=agent, agent_timeout_s=1, timeout_reward=0.5
    ) as stream:
        cut, failed, silent = (
            group.runs[0] for group in sorted(stream, key=lambda group: group.prompt_index)
        )
    assert (cut.reward, cut.error, sum(cut.trajectories[0].loss_mask)) == (0.5, None, 4)
    assert (failed.reward, failed.error) == (None, "a fault of the service")
    assert (silent.reward, silent.error) == (None, "the agent sampled nothing")
    with pytest.raises(InputError, match="timeout_reward: a reward must be a finite number"):
        rig.client.stream(rows(1), agent=agent, timeout_reward="low")


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("stragglers", ["keep", "drop"])
def test_the_trainer_goes_on_without_a_straggler(rig, stragglers, staleness):
    release, attempts = threading.Event(), []

    def agent(episode, row):
        episode.generate(Sampling(max_tokens=2))
        if row["number"] == 0:
            attempts.append(episode)
            release.wait(120)
        return 1

    options = {"max_staleness": staleness, "batch_size": 2, "stragglers": stragglers, "agent": agent}
    with rig.client.stream(rows(12), **options) as stream:
        groups = []
        for _ in range(staleness + 2):
            groups += islice(stream, 2)
            until(lambda: attempts)
            rig.sync(fresh_model())
        assert 0 not in [group.prompt_index for group in groups]
        release.set()
        groups += stream
    assert sorted(group.prompt_index for group in groups) == list(range(12))
    late = next(group for group in groups if group.prompt_index == 0)
    if stragglers == "keep":
        assert (late.staleness, len(attempts), stream.dropped) == (staleness + 2, 1, 0)
    else:
        assert max(group.staleness for group in groups) <= staleness
        assert len(attempts) > 1 and stream.dropped and attempts[0]._closed
    rig.assert_sound([each for group in groups for each in group])


def test_a_prompt_that_is_always_dropped_comes_as_an_error_group(rig, monkeypatch):
    monkeypatch.setattr("rollout.client.stream._MOST_DROPS", 2)

    async def agent(episode, row):
        await (episode.agenerate(Sampling(max_tokens=2)) if row["number"] else asyncio.Event().wait())

    with rig.client.stream(rows(20), max_staleness=0, batch_size=1, stragglers="drop", agent=agent) as stream:
        while (group := next(stream)).prompt_index:
            rig.sync(fresh_model())
    assert "too old 2 times" in group.error and group.metadata == {"number": 0} and group[0].error


def test_the_stream_says_which_group_the_trainer_waits_for(rig, caplog):
    def agent(episode, row):
        episode.generate(Sampling(max_tokens=2))
        if row["number"] == 1:
            until(lambda: "the group of prompt 1," in caplog.text)

    with rig.client.stream(rows(8), max_staleness=1, batch_size=2, agent=agent) as stream:
        groups = list(islice(stream, 2))
        rig.sync(fresh_model())
        groups += islice(stream, 2)
    assert next(group for group in groups if group.prompt_index == 1).runs[0].error is None
    with pytest.raises(InputError, match="stragglers"):
        rig.client.stream(rows(1), stragglers="skip")


def test_a_stream_says_how_to_give_it_episodes(rig):
    with rig.client.stream([rig.client.episode("Hi")]) as stream:
        assert "agent=" in next(stream)[0].error
    with pytest.raises(InputError, match="function of an episode or session, and an item"):
        rig.client.stream(["Hi"], agent=lambda episode: None)


def test_an_episode_warns_once_when_it_departs_from_the_template(rig):
    episode, turn = rig.client.episode([MORE]), Sampling(regex="<think>\nab\n</think>\n\ncd")
    with pytest.warns(UserWarning, match="history='template'") as caught:
        for _ in range(3):
            episode.generate(turn)
            episode.observe(MORE)
    assert len(caught) == 1 and len(episode.trajectory().turns) == 3


def test_the_token_feed_gives_each_token_once_across_a_sync(rig):
    job = rig.hold([[5, 6], [7, 8]], Sampling(n=2, max_tokens=40, ignore_eos=True, top_logprobs=2))
    early = list(islice(feed := job.tokens(), 4))
    assert all(chunk.start == 0 and chunk.token_ids and chunk.trajectory is None for chunk in early)
    rig.sync(fresh_model())
    rig.client.resume()

    async def rest():
        return [chunk async for chunk in feed]

    for chunks in (early + asyncio.run(rest()), list(job.tokens())):
        for position, whole in enumerate(job.result()):
            own = [chunk for chunk in chunks if chunk.position == position]
            assert [chunk.trajectory for chunk in own] == [None] * (len(own) - 1) + [whole]
            assert len(set(whole.versions)) == 2
            for name in ("token_ids", "logprobs", "versions", "top_logprobs"):
                assert [value for chunk in own for value in getattr(chunk, name)] == getattr(whole, name)


def add(a: int) -> int:
    """Adds one.

    Args:
        a: A number.
    """
    return a + 1


class Counter:
    def reset(self, **_):
        return None

    def add(self, a: int) -> int:
        """Adds one.

        Args:
            a: A number.
        """
        return a + 1


@pytest.mark.parametrize(
    "tools", [{"tools": [add]}, {"environment_factory": Counter}], ids=["tools", "environment"]
)
def test_trl_calls_tools_between_the_services_turns(rig, tmp_path, tools):
    call = r'<tool_call>\n\{"name": "add", "arguments": \{"a": [1-8]\}\}\n</tool_call>'
    config = GRPOConfig(
        str(tmp_path),
        per_device_train_batch_size=4,
        num_generations=4,
        max_steps=1,
        max_completion_length=170,
        max_tool_calling_iterations=3,
        vllm_structured_outputs_regex=call,
        top_k=0 if "tools" in tools else 6,
        chat_template_kwargs=NO_THINKING,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        learning_rate=0.0,
    )
    seen, model = [], fresh_model(max_position_embeddings=2048, eos_token_id=rig.tokenizer.eos_token_id)

    def reward(completions, **_):
        seen.extend(completions)
        return [float(each[1]["content"]) for each in completions]

    data = Dataset.from_list([{"prompt": [MORE]}])
    trainer = RolloutGRPOTrainer(
        model, reward, config, data, processing_class=rig.tokenizer, client=rig.client, **tools
    )
    # Random weights would spell these tags letter by letter, which TRL's parser does not take.
    tags = dict.fromkeys(rig.tokenizer.convert_tokens_to_ids(["<tool_call>", "</tool_call>"]), 50.0)
    trainer._sampling = trainer._sampling.model_copy(update={"logit_bias": tags})
    trainer.train()
    logged = trainer.state.log_history[0]
    assert logged["rollout/wait/tools_s"] > 0 and logged["rollout/runs/turns_mean"] > 1
    rig.weights[rig.client.version] = model
    for completion, whole in zip(seen, trainer.last_trajectories, strict=True):
        assert (
            int(completion[1]["content"]) == completion[0]["tool_calls"][0]["function"]["arguments"]["a"] + 1
        )
        assert f"<tool_response>\n{completion[1]['content']}\n</tool_response>" in whole.text
        assert len(whole.turns) == 3 and len(whole.token_ids) == 170
    rig.assert_sound(trainer.last_trajectories)
    if config.top_k:  # the bias on tags leaves about 0.1, and a softmax over all ids would give several nats
        assert trainer.state.log_history[0]["sampling/sampling_logp_difference/mean"] < 0.5
    assert 2 <= trainer.state.log_history[0]["tools/call_frequency"] <= 3  # a cut-off third call may parse


@pytest.mark.slow
def test_the_command_serves_until_it_is_stopped(rig, tmp_path):
    (template := tmp_path / "chat.jinja").write_bytes(
        b"\xef\xbb\xbf{% for m in messages %}{{ m.content }}\r\n:{% endfor %}"
    )
    where = ["--name", "agents", "--address", ray.get_runtime_context().gcs_address]
    command = [sys.executable, "-m", "rollout", "gateway", "--port", "0", "--chat-template", template, *where]
    command += ["--record", tmp_path / "run"]
    env = os.environ | {"ROLLOUT_GATEWAY_KEY": "secret\n"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(found[0] for line in process.stdout if (found := re.search(r"http://127\S+/v1", line)))
            ask = {"messages": [MORE], "max_tokens": 2, "return_token_ids": True}

            def post(key):
                return httpx.post(
                    f"{url}/chat/completions", json=ask, headers={"x-api-key": key}, trust_env=False
                )

            assert rig.tokenizer.decode(post("secret").json()["prompt_token_ids"]) == "More.\n:"
            assert post("other").status_code == 401
            options = {"agent": on_session, "gateway": url, "gateway_key": "secret"}
            (group,) = rig.client.stream(rows(1), WORD, **options)
            own_id = {"x-api-key": "secret", "x-session-id": "open-at-the-end"}
            httpx.post(f"{url}/chat/completions", json=ask, headers=own_id, trust_env=False)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "secret" not in process.stdout.read()
    assert process.returncode == 0
    *streamed, last = recorded = load_trajectories(tmp_path / "run")
    assert sorted(streamed, key=lambda each: each.sample_index) == group
    assert last.metadata == {"session_id": "open-at-the-end"}
    rig.assert_sound(recorded)
    template.write_text("\n")
    refused = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert refused.returncode and "chat.jinja is empty" in refused.stderr
