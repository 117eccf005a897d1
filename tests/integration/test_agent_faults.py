"""An agent that catches a fault of the service, and is graded all the same, gives no training signal."""

import asyncio
import concurrent.futures
import contextlib
import time

import anthropic
import openai
import pytest

from rollout import Sampling, ServiceError, load_trajectories
from rollout.client.loop import NoRoom
from rollout.client.sample import Sample
from rollout.gateway import Gateway
from rollout.gateway.outputs import Writer
from tests.integration.test_gateway import ASK, client_of, http
from tests.rig import diverged
from tests.waiting import until
from trainer_bridge import padded_batch

SHORT = Sampling(regex="[a-z]{4}", max_tokens=8)
ERRORS = (openai.APIError, anthropic.APIError)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


@pytest.fixture(scope="module")
def gateway(agent_rig):
    with Gateway(
        agent_rig.client, history="sampled", chat_template_kwargs={"enable_thinking": False}
    ) as gateway:
        yield gateway


def ask(session, text="Add.", api="chat", stream=False, **more):
    client, chat = client_of(session), [{"role": "user", "content": text}]
    request = {"model": session.model, "stream": stream} | more
    match api:
        case "chat":
            reply = client.chat.completions.create(messages=chat, **request)
        case "completions":
            reply = client.completions.create(prompt=text, **request)
        case "responses":
            reply = client.responses.create(input=text, **request)
        case "messages":
            reply = client_of(session, anthropic.Anthropic).messages.create(
                messages=chat, max_tokens=8, **request
            )
    return list(reply) if stream else reply


@contextlib.contextmanager
def fault(rig, kind):
    """Each comes about below the gateway, or in its writing of a reply."""
    submit, finish = rig.client._loop.submit, Sample.trajectory

    def refuse(*_, **__):
        raise {"429": NoRoom, "503": ServiceError, "writer": RuntimeError}[kind]("planted")

    def without_adapter(requests, **options):
        for request in requests:
            request.error = "there is no adapter 'planted'"
        return submit(requests, **options)

    def ends_badly(sample, codec, *_):
        return finish(sample, codec, "error", "planted")

    place = {
        "adapter": (rig.client._loop, "submit", without_adapter),
        "tokens": (Sample, "trajectory", ends_badly),
        "writer": (Writer, "write", refuse),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*place.get(kind, (rig.client._loop, "submit", refuse)))
        yield


def trained(run):
    """How many of its trajectories have tokens in a batch's loss."""
    return int(padded_batch(run.trajectories()).loss_mask.any(1).sum())


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
def test_a_fault_fails_a_session_until_a_retry_gets_past_it(rig, gateway, api, stream):
    for kind in ("429", "503", "adapter", "tokens", "writer"):
        with gateway.session(sampling=SHORT) as session:
            session.reward = 0
            ask(session, "One", api, stream)
            with fault(rig, kind), pytest.raises(ERRORS, match="planted"):
                ask(session, "Two", api, stream)
            ask(session, "Three", api, stream)  # it is no retry
            assert "planted" in session.error and trained(session) == 0, kind
            assert not any("reward" in each.metadata for each in session.trajectories())
            ask(session, "Two", api, not stream)
            until(lambda session=session: not session._jobs)
        assert session.error is None and trained(session) == 3, kind


def test_the_clients_own_retry_and_a_bad_request_leave_a_run_sound(rig, gateway, monkeypatch):
    submit, refusals = rig.client._loop.submit, [NoRoom("full")]

    def full_once(*args, **options):
        if refusals:
            raise refusals.pop()
        return submit(*args, **options)

    def agent(session, _):
        client = client_of(session).with_options(max_retries=1)
        client.chat.completions.create(model=session.model, messages=ASK)
        for bad in (
            {"extra_body": {"structured_outputs": {"regex": "(("}}},
            {"model": "other"},
            {"text": "x" * 3000},
        ):
            with pytest.raises((openai.BadRequestError, openai.NotFoundError)):
                ask(session, **bad)
        return 1

    monkeypatch.setattr(rig.client._loop, "submit", full_once)
    (group,) = rig.client.stream(["task"], SHORT, agent=agent, gateway=gateway)
    assert (group.runs[0].error, group.runs[0].reward, refusals) == (None, 1, [])


def test_a_turn_with_no_tokens_fails_the_run_and_its_exports(rig, gateway, tmp_path):
    def agent(session, _):
        ask(session)
        with diverged(rig), pytest.raises(openai.InternalServerError):
            ask(session, "More.", extra_body={"structured_outputs": {"regex": "[a-z]+"}})
        session.reward = 0
        path = f"/sessions/{session.id}/trajectories"
        exports.extend([http(gateway, "GET", path).json(), http(gateway, "GET", f"{path}.parquet").content])
        return 0

    exports = []
    (group,) = rig.client.stream(["task"], SHORT, agent=agent, gateway=gateway, max_staleness=None)
    (run,), (exported, file) = group.runs, exports
    assert "finite" in run.error and run.reward is None and not padded_batch(group).loss_mask.any()
    assert (exported["error"], exported["reward"]) == (run.error, None)
    assert {row["finish_reason"] for row in exported["trajectories"]} == {"error"}
    (tmp_path / "session.parquet").write_bytes(file)
    assert not padded_batch(load_trajectories(tmp_path / "session.parquet")).loss_mask.any()


def test_a_choice_that_the_agent_never_got_is_not_trained_on(rig, gateway, monkeypatch):
    finish = Sample.trajectory

    def second_fails(sample, codec, *ending):
        return finish(sample, codec, *(("error", "planted") if sample.slot == 1 else ending))

    with gateway.session(sampling=SHORT) as session:
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
            patch.setattr(Sample, "trajectory", second_fails)
            ask(session, n=3)
        texts = [choice.message.content for choice in ask(session, n=3).choices]
    assert session.error is None
    assert [each.text for each in session.trajectories() if each.finish_reason == "stop"] == texts


def test_an_agent_that_stops_waiting_has_failed_unless_it_asks_again(rig, gateway):
    sessions = [gateway.session(sampling=SHORT) for _ in range(2)]
    for session in sessions:
        ask(session, "One")
    rig.client.pause()
    for session in sessions:
        with pytest.raises(openai.APITimeoutError):
            ask(session, "Two", timeout=0.5)
    sessions[0].close()
    rig.client.resume()
    ask(sessions[1], "Two")
    assert "stopped waiting" in sessions[0].error and trained(sessions[0]) == 0
    assert sessions[1].error is None
    sessions[1].close()


def test_a_session_that_loses_its_adapter_its_time_or_its_gateway_has_failed(rig, gateway):
    with (
        gateway.session(sampling=Sampling(adapter="gone")) as session,
        pytest.raises(openai.InternalServerError),
    ):
        ask(session)
    assert "no adapter 'gone'" in session.error

    ask(session := gateway.session(sampling=SHORT))
    until(lambda: not session._jobs)
    session._used_at = time.monotonic() - 3601
    with pytest.raises(openai.NotFoundError):
        ask(session)
    assert "idle" in session.error and trained(session) == 0

    def agent(session, _):
        ask(session)
        own.close()
        with pytest.raises(openai.APIConnectionError):
            ask(session)
        return 0

    with Gateway(rig.client) as own:
        ask(finished := own.session(sampling=SHORT))
        (group,) = rig.client.stream(["task"], SHORT, agent=agent, gateway=own)
    assert "gateway is closed" in group.error and finished.error is None


@pytest.mark.parametrize("kind", ["503", "adapter", "timeout"])
@pytest.mark.parametrize("then", ["ends", "observes", "retries"])
def test_a_fault_fails_an_episode_unless_its_turn_is_retried(rig, kind, then):
    async def agent(episode, _):
        await episode.agenerate()
        episode.observe(" and")
        if kind == "timeout":
            rig.client.pause()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(episode.agenerate(), 0.05)
            rig.client.resume()
        else:
            with fault(rig, kind), contextlib.suppress(ServiceError):
                await episode.agenerate()
        if then == "observes":
            episode.observe("That failed.")
        if then != "ends":
            assert (await episode.agenerate()).error is None
        seen.append(episode.trajectory().finish_reason)
        return 0

    seen = []
    (group,) = rig.client.stream(["Count"], SHORT, agent=agent)
    expected = (0, ["stop"], True) if then == "retries" else (None, ["error"], False)
    assert (group.runs[0].reward, seen, bool(padded_batch(group).loss_mask.any())) == expected


def test_agents_that_all_raise_stop_the_stream_and_a_few_that_are_quick_to_do_not(rig):
    async def agent(episode, row):
        if row["id"] in broken:
            raised.add(row["id"])
            raise OSError("no sandbox")
        await asyncio.to_thread(until, lambda: raised >= broken)
        await episode.agenerate()

    def start():
        return rig.client.stream(
            [{"prompt": "Go", "id": i} for i in range(24)], SHORT, batch_size=8, agent=agent
        )

    broken, raised = set(range(24)), set()
    with start() as stream:
        with pytest.raises(ServiceError, match=r"stay pending.*no sandbox"):
            next(stream)
        broken = set()
        assert sorted(group.prompt_index for group in stream if not group.error) == list(range(24))
    broken, raised = set(range(10)), set()
    assert sorted((group.prompt_index, bool(group.error)) for group in start()) == [
        (i, i < 10) for i in range(24)
    ]


def test_a_twin_of_a_failed_request_is_no_retry(rig, gateway):
    with gateway.session(sampling=SHORT) as session, concurrent.futures.ThreadPoolExecutor(1) as pool:
        rig.client.pause()
        twin = pool.submit(ask, session)
        until(lambda: session._jobs)
        with fault(rig, "429"), pytest.raises(openai.RateLimitError):
            ask(session)
        rig.client.resume()
        twin.result()
    assert session.error == "planted"
