"""A stream's connection to a gateway that is given as a URL, and a gateway's record. They need no engine."""

import math
import multiprocessing
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import requests

from rollout import InputError, Sampling, ServiceError, load_trajectories
from rollout.client import remote_gateway
from rollout.client.agents import Agents
from rollout.gateway import Gateway, app, leases
from rollout.prompts.rows import Options
from tests.scripted_client import ScriptedClient
from tests.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def client():
    client = ScriptedClient("qwen2_5")
    client.reply, loop = "Four.", client._loop
    loop.service.launch.service_id = "service"
    loop.when_room = lambda runs, _: [start() for _, start in runs]
    loop.later = lambda *_: lambda: None
    loop.watch_activity = lambda _: None
    loop.service.controller = mock.Mock(
        **{"coordinator.start.side_effect": ServiceError("there is no service")}
    )
    return client


def ask(session):
    body, key = {"model": session.model, "prompt": "Add."}, {"x-api-key": session.api_key}
    with requests.Session() as http:
        http.trust_env = False
        http.post(f"{session.base_url}/completions", json=body, headers=key).raise_for_status()


def asks(session, _):
    ask(session)
    return 1


@pytest.fixture
def connect(client):
    """Gives what a stream has of a gateway. Its agents wait for `go_on` before they return."""
    opened, go_on = [], threading.Event()

    def connect(gateway, held=False):
        def agent(session, item):
            reward = asks(session, item)
            asked.append(session)
            if held:
                go_on.wait(60)
            return reward

        def start(item="task", n=1):
            return agents.start(0, item, Sampling(n=n), 0, Options(), 0)

        asked = []
        opened.append(agents := Agents(client._loop, agent, gateway.url, gateway.api_key, 60, None))
        return SimpleNamespace(start=start, asked=asked, go_on=go_on.set, remote=agents.gateway)

    yield connect
    go_on.set()
    for agents in opened:
        agents.close()


def runs_of(job):
    until(job.done, 20)
    return job.runs


def test_a_run_ends_and_is_recorded_whatever_its_metadata(client, connect, tmp_path):
    items = [{"output": "caf\udce9", "score": math.inf}, {"files": "x" * 8192}]
    with Gateway(client, record=tmp_path, max_body_bytes=4096) as gateway:
        stream = connect(gateway)
        runs = [runs_of(stream.start(item))[0] for item in items]
        assert not gateway.sessions()
    assert [run.trajectories[0].metadata for run in runs] == [item | {"reward": 1} for item in items]
    assert [each.metadata for each in load_trajectories(tmp_path)] == [
        items[0] | {"reward": 1},
        {"reward": 1},
    ]


@pytest.mark.parametrize(("status", "body"), [(502, b""), (200, b"<html>")])
def test_a_session_whose_end_a_proxy_lost_fails_and_keeps_no_place(
    client, connect, monkeypatch, status, body
):
    with Gateway(client, max_sessions=1) as gateway:
        stream = connect(gateway, held=True)
        job, reply = stream.start(), requests.Response()
        reply.status_code, reply._content = status, body
        until(lambda: stream.asked)
        with monkeypatch.context() as patch:
            patch.setattr(stream.remote._http, "request", lambda *_, **__: reply)
            stream.go_on()
            assert "rollout gateway" in runs_of(job)[0].error and job.service_failed
        assert runs_of(stream.start())[0].reward == 1


def test_a_run_whose_result_cannot_be_built_still_ends(client, connect, monkeypatch):
    monkeypatch.setattr(remote_gateway, "from_message", lambda _: 1 / 0)
    with Gateway(client) as gateway:
        job = connect(gateway).start()
        assert "ZeroDivisionError" in runs_of(job)[0].error and job.service_failed


def test_a_cancelled_group_frees_its_sessions_for_the_next(client, connect, monkeypatch):
    monkeypatch.setattr(app, "result_of", lambda *given: time.sleep(0.1) or leases.result_of(*given))
    with Gateway(client, max_sessions=8) as gateway:
        stream = connect(gateway, held=True)
        dropped = stream.start(n=8)
        until(lambda: len(stream.asked) == 8)
        dropped.cancel()
        job = stream.start(n=8)
        stream.go_on()
        assert [run.error for run in runs_of(job)] == [None] * 8


def test_runs_that_end_while_the_gateway_hangs_wait_for_it_once(client, connect, monkeypatch):
    def hangs(*_, **__):
        tries.append(None)
        time.sleep(0.5)
        raise requests.ReadTimeout

    monkeypatch.setattr(remote_gateway, "_CONNECTIONS", 2)
    with Gateway(client) as gateway:
        stream, tries = connect(gateway, held=True), []
        job = stream.start(n=16)
        until(lambda: len(stream.asked) == 16)
        monkeypatch.setattr(stream.remote._http, "request", hangs)
        stream.go_on()
        assert all("does not answer" in run.error for run in runs_of(job)) and len(tries) <= 4


def test_a_closed_stream_frees_its_sessions_although_its_process_has_forked(client, connect):
    with Gateway(client) as gateway:
        stream = connect(gateway, held=True)
        stream.start()
        until(lambda: stream.asked)
        (worker := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])).start()
        try:
            stream.remote.close()
            until(lambda: not gateway.sessions(), 20)
        finally:
            worker.kill()
            worker.join()


def test_a_session_that_cannot_be_stored_holds_up_no_other(client, tmp_path):
    with Gateway(client, record=tmp_path) as gateway:
        bad, good = gateway.session(prompt_index=1), gateway.session(prompt_index=2)
        ask(bad), ask(good)
        bad.metadata = None
        bad.close(), good.close()
        until(lambda: list(tmp_path.glob("*.parquet")), 20)
        assert [each.prompt_index for each in load_trajectories(tmp_path)] == [2]
        with pytest.raises(InputError, match="cannot record some results"):
            gateway.close()
        bad.metadata = {}
    assert [each.prompt_index for each in load_trajectories(tmp_path)] == [2, 1]
