"""Agents that wait for longer than their clients would, and replies that are lost on the way."""

import concurrent.futures
import json

import anthropic
import httpx
import openai
import pytest

from rollout import Sampling
from rollout.gateway import Gateway
from tests.integration.test_agent_faults import ask, fault, trained
from tests.integration.test_gateway import ASK, client_of, http, running
from tests.waiting import until
from trainer_bridge import padded_batch

WORD = Sampling(regex="[a-z]{12}", max_tokens=16)
APIS = ["chat", "completions", "responses", "messages"]
ERRORS = (openai.APITimeoutError, anthropic.APITimeoutError)
RETRY = {"extra_headers": {"x-stainless-retry-count": "1"}}
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def rig(agent_rig):
    yield from agent_rig.for_one_test()


@pytest.fixture(scope="module")
def gateway(agent_rig):
    options = {"history": "sampled", "chat_template_kwargs": {"enable_thinking": False}}
    with Gateway(agent_rig.client, **options) as gateway:
        yield gateway


@pytest.fixture
def pool(rig):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool
        rig.client.resume()


def streamed_text(session, api, timeout):
    client, model = client_of(session).with_options(timeout=timeout), session.model
    if api == "completions":
        return "".join(each.choices[0].text for each in ask(session, api=api, stream=True, timeout=timeout))
    if api == "chat":
        with client.chat.completions.stream(model=model, messages=ASK) as events:
            return events.get_final_completion().choices[0].message.content
    if api == "responses":
        with client.responses.stream(model=model, input="Add.") as events:
            return events.get_final_response().output_text
    client = client_of(session, anthropic.Anthropic).with_options(timeout=timeout)
    with client.messages.stream(model=model, messages=ASK, max_tokens=16) as events:
        return events.get_final_text()


def test_streams_outlast_their_clients_timeout_before_and_between_tokens(rig, gateway, pool):
    sessions = [gateway.session(sampling=WORD) for _ in APIS]
    rig.client.pause()
    texts = [pool.submit(streamed_text, *each, 1.5) for each in zip(sessions, APIS, strict=True)]
    until(lambda: rig.active() == len(APIS))
    assert not concurrent.futures.wait(texts, timeout=2).done
    while min(len(sample.columns) for _, sample in running(rig)) < 2:
        rig.step()
    assert not concurrent.futures.wait(texts, timeout=2).done
    rig.sync()
    rig.client.resume()
    for session, text in zip(sessions, texts, strict=True):
        assert [text.result()] == [each.text for each in session.trajectories()] and session.error is None
        rig.assert_sound(session.trajectories())
        session.close()


@pytest.mark.parametrize(
    ("route", "body", "sign"),
    [
        ("chat/completions", {"messages": ASK}, ": keep-alive"),
        ("messages", {"messages": ASK, "max_tokens": 16}, "event: ping"),
        ("responses", {"input": "Add."}, "event: response.in_progress"),
    ],
)
def test_a_stream_that_fails_after_keep_alives_ends_in_an_error_event(rig, gateway, route, body, sign):
    rig.client.pause()
    session = gateway.session(sampling=WORD)
    headers = {"x-api-key": session.api_key, "x-stainless-read-timeout": "0.2"}
    body, url, lines = body | {"model": session.model, "stream": True}, f"{session.base_url}/{route}", []
    with httpx.stream("POST", url, json=body, headers=headers, trust_env=False) as reply:
        for line in filter(None, reply.iter_lines()):
            lines.append(line)
            if lines.count(sign) == 3:
                session.close()
    assert "session is closed" in json.loads(lines[-1].removeprefix("data: "))["error"]["message"]


def test_anthropics_stream_adds_nothing_to_its_open_block_while_it_waits(rig, gateway, pool):
    def deltas():
        client = client_of(session, anthropic.Anthropic).with_options(timeout=1.5)
        for event in client.messages.create(model=session.model, messages=ASK, max_tokens=16, stream=True):
            if event.type == "content_block_delta":
                texts.append(event.delta.text)  # noqa: PERF401 - the test reads it meanwhile

    with gateway.session(sampling=WORD) as session:
        rig.client.pause()
        texts = []
        done = pool.submit(deltas)
        until(lambda: rig.active() == 1)
        while len(running(rig)[0][1].columns) < 2:
            rig.step()
        until(lambda: texts[-3:] == [""] * 3 or done.done())
        assert not done.done()
        rig.client.resume()
        done.result()
    assert "".join(texts) == session.trajectories()[0].text


def test_a_plain_reply_is_kept_alive_and_broken_off_if_it_then_fails(rig, gateway, pool, monkeypatch):
    monkeypatch.setattr("rollout.gateway.reply._SPACE_GAP_S", 0.1)
    good, closed = gateway.session(sampling=WORD), gateway.session(sampling=WORD)
    rig.client.pause()
    replies = [pool.submit(ask, session, timeout=1.5) for session in (good, closed)]
    until(lambda: rig.active() == 2)
    assert not concurrent.futures.wait(replies, timeout=2).done
    closed.close()
    assert type(replies[1].exception()) is openai.APIConnectionError
    rig.client.resume()
    assert replies[0].result().choices[0].message.content == good.trajectories()[0].text
    good.close()


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("has_ended", [False, True], ids=["running", "finished"])
def test_a_request_that_is_made_again_gets_the_sample_that_it_left(rig, gateway, pool, api, has_ended):
    with gateway.session(sampling=Sampling(regex="[a-z]{7}", max_tokens=8)) as session:
        rig.client.pause()
        with pytest.raises(ERRORS):
            ask(session, api=api, timeout=0.3)
        until(lambda: session.error and rig.active() == 1)
        ((_, sample),) = running(rig)
        rig.step()
        if has_ended:
            rig.client.resume()
            until(sample.job.done)
        again = pool.submit(ask, session, api=api, stream=has_ended)
        until(lambda: again.done() or session._log._waiting)
        rig.client.resume()
        again.result()
    (whole,) = session.trajectories()
    assert (whole.token_ids, whole.finish_reason, session.error) == (
        list(sample.columns.token_ids),
        "stop",
        None,
    )
    rig.assert_sound([whole])


def test_an_abandoned_sample_is_cancelled_once_the_agent_goes_on_without_it(rig, gateway, pool):
    with gateway.session(sampling=WORD) as session:
        rig.client.pause()
        with pytest.raises(openai.APITimeoutError):
            ask(session, timeout=0.3)
        until(lambda: session.error and rig.active() == 1)
        ((_, sample),) = running(rig)
        create = client_of(session).chat.completions.create
        later = pool.submit(
            create, model=session.model, messages=[*ASK, {"role": "user", "content": "Well?"}]
        )
        until(sample.job.done)
        rig.client.resume()
        later.result()
    assert sample.job.result()[0].finish_reason == "aborted" and trained(session) == 0


class LosesReplies(httpx.HTTPTransport):
    """A proxy that takes the first replies whole, and gives a 502 for them."""

    def __init__(self, count):
        super().__init__()
        self.left = count

    def handle_request(self, request):
        (reply := super().handle_request(request)).read()
        self.left -= 1
        return httpx.Response(502, headers={"retry-after-ms": "1"}) if self.left >= 0 else reply


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_that_a_proxy_lost_is_given_again_and_trained_on_once(rig, gateway, stream):
    with gateway.session(sampling=WORD) as session:
        chat, texts = list(ASK), []
        for _ in range(2):
            proxy = httpx.Client(transport=LosesReplies(2))
            client = client_of(session).with_options(http_client=proxy, max_retries=2)
            reply = client.chat.completions.create(model=session.model, messages=chat, stream=stream)
            parts = [each.choices[0].delta for each in reply] if stream else [reply.choices[0].message]
            texts.append("".join(part.content or "" for part in parts))
            chat += [{"role": "assistant", "content": texts[-1]}, {"role": "user", "content": "More."}]
    (whole,) = session.trajectories()
    assert [rig.tokenizer.decode(whole.token_ids[start : end - 1]) for start, end, _ in whole.turns] == texts
    rig.assert_sound([whole])


def test_a_retry_joins_a_request_that_a_proxy_still_holds(rig, gateway, pool):
    with gateway.session(sampling=WORD) as session:
        rig.client.pause()
        held = pool.submit(ask, session)
        until(lambda: rig.active() == 1)
        retry = pool.submit(ask, session, **RETRY)
        until(lambda: len(session._retries._kept[0].attempts) == 2)
        rig.client.resume()
        texts = {each.result().choices[0].message.content for each in (held, retry)}
    assert [each.text for each in session.trajectories()] == [*texts] and session.error is None


def test_of_twins_with_one_lost_reply_only_those_that_the_agent_uses_are_trained_on(rig, gateway, pool):
    with gateway.session(sampling=WORD) as session:
        rig.client.pause()
        twins = [pool.submit(ask, session) for _ in range(3)]
        until(lambda: rig.active() == 3)
        rig.client.resume()
        used, *unknown = (each.result().choices[0].message for each in twins)
        retried = ask(session, **RETRY).choices[0].message.content
        chat = [*ASK, used, {"role": "user", "content": "More."}]
        client_of(session).chat.completions.create(model=session.model, messages=chat)
    wholes = session.trajectories()
    in_loss = [
        each.text[:12]
        for each, mask in zip(wholes, padded_batch(wholes).loss_mask, strict=True)
        if mask.any()
    ]
    assert in_loss == [retried, used.content] and retried not in [each.content for each in unknown]


def test_a_retry_after_our_own_error_gets_a_new_sample(rig, gateway):
    with gateway.session(sampling=WORD) as session:
        first = ask(session).choices[0].message.content
        with fault(rig, "429"), pytest.raises(openai.RateLimitError):
            ask(session)
        assert ask(session, **RETRY).choices[0].message.content != first
    assert [(each.fork, each.discarded) for each in session.trajectories()] == [
        (None, True),
        ("retry", False),
    ]
    assert trained(session) == 2


def test_a_reply_that_the_agent_drops_is_marked_and_keeps_no_shared_turn(rig, gateway):
    with gateway.session(sampling=WORD) as session:

        def say(*chat):
            reply = client_of(session).chat.completions.create(model=session.model, messages=chat)
            return reply.choices[0].message

        wrong, more = {"role": "user", "content": "Wrong format."}, {"role": "user", "content": "More."}
        say(*ASK)
        kept = say(*ASK, wrong)
        say(*ASK, wrong, kept, more)
        say(*ASK, wrong, kept, more, wrong)
    marks = [(each.fork, each.discarded, len(each.turns)) for each in session.trajectories()]
    assert marks == [(None, True, 1), ("new_chat", True, 1), ("branch", False, 2)]


def test_usage_has_the_cached_tokens_in_each_api(rig, gateway):
    readers = {
        "chat": lambda usage: (usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens),
        "completions": lambda usage: (usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens),
        "responses": lambda usage: (usage.input_tokens_details.cached_tokens, usage.input_tokens),
        "messages": lambda usage: (cached := usage.cache_read_input_tokens, cached + usage.input_tokens),
    }
    block = rig.client._loop.service.model.block_size
    for api, read in readers.items():
        with gateway.session(sampling=WORD) as session:
            text = f"{session.id} " * 20
            (first, total), (second, _) = (read(ask(session, text, api).usage) for _ in range(2))
        assert (first, second) == (0, (total - 1) // block * block), api


def test_requests_at_once_cannot_take_a_session_past_its_limit(rig, pool):
    with Gateway(rig.client, max_session_tokens=100) as small:
        session = small.session(sampling=Sampling(max_tokens=60, ignore_eos=True))
        rig.client.pause()
        replies = [pool.submit(ask, session, text) for text in "ab"]
        until(lambda: rig.active() == 2)
        rig.client.resume()
        (refusal,) = filter(None, (each.exception() for each in replies))
        assert refusal.status_code == 400 and "max_session_tokens" in refusal.message
        assert http(small, "GET", f"/sessions/{session.id}").json()["tokens"] <= 100
        with pytest.raises(openai.BadRequestError, match="max_session_tokens"):
            ask(small.session(), "a" * 100)
