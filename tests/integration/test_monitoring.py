"""`status` and the metrics of a real service with a gateway, against what its samples themselves say."""

import dataclasses
import gc
import json
import re
from pathlib import Path

import httpx
import openai
import pytest

from rollout import Sampling, cluster
from rollout.client import loop
from rollout.controller.metrics import METRICS, VLLM_METRICS
from rollout.gateway import Gateway, TrainerEndpoint
from tests.integration.test_gateway import client_of, http
from tests.rig import fresh_model, prompts
from tests.scrape import DASHBOARD, TARGETS, Scrape, read_page
from tests.waiting import until

SHORT = Sampling(max_tokens=5, ignore_eos=True)
LONG = Sampling(max_tokens=1900, ignore_eos=True)
ASK = [{"role": "user", "content": "Add."}]
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def rig(agent_rig):
    gc.collect()  # an episode that an earlier test left would count as being in its tools
    yield from agent_rig.for_one_test()


def scrape():
    pages = [read_page(url, Path.home()) for url in cluster.endpoints()["metrics"]]
    return Scrape(pages, "agents")


def runs(status, state):
    return sum(getattr(client, state) for client in status.clients)


def status_when(rig, condition):
    return until(lambda: condition(status := rig.client.status()) and status, timeout=60)


def test_status_says_why_engines_are_idle(rig, monkeypatch):
    monkeypatch.setattr(loop, "_LINGER_S", 0.0)
    client = rig.client
    status_when(rig, lambda status: status.idle == "no_work")

    job = client.submit(prompts(1), LONG)
    status = status_when(rig, lambda status: status.tokens_per_second > 0 and status.idle is None)
    assert sorted(engine.idle or "" for engine in status.engines) == ["", "stragglers"]
    assert runs(status, "running") + runs(status, "queued") == 1
    client.pause()
    status = status_when(rig, lambda status: runs(status, "paused") == 1)
    assert status.idle == "paused"
    job.cancel()
    client.resume()
    job.result()

    with Gateway(client) as gateway, gateway.session() as session:
        client_of(session).chat.completions.create(model=session.model, messages=ASK, max_tokens=3)
        status = status_when(rig, lambda status: status.idle == "tools")
        assert (status.sessions, runs(status, "tools")) == (1, 1)
        assert [(each.server, each.url) for each in status.gateways] == [("gateway", gateway.url)]
        json.dumps(dataclasses.asdict(status))
    status = status_when(rig, lambda status: status.idle == "no_work" and not status.gateways)
    assert status.sessions == 0


def test_a_client_reports_for_as_long_as_an_episode_is_in_its_tools(rig, monkeypatch):
    monkeypatch.setattr(loop, "_LINGER_S", 0.0)
    client_loop = rig.client._loop
    episode = rig.client.episode(prompts(1)[0])
    episode.generate(SHORT)
    until(lambda: not client_loop._dispatcher.connections)
    assert rig.client.status().idle == "tools" and not client_loop._watching.done()
    episode.trajectory()
    until(client_loop._watching.done)
    assert rig.client.status().idle == "no_work"


def test_a_gateway_counts_each_way_in_which_a_request_ends(rig):
    with Gateway(rig.client, max_sessions=1) as gateway, gateway.session(sampling=SHORT) as session:
        ask = client_of(session).chat.completions.create
        before = gateway.metrics()
        assert {value for name, value in before.items() if name != "gateway/sessions_open"} == {0}
        ask(model=session.model, messages=ASK)
        list(ask(model=session.model, messages=ASK, stream=True))
        with pytest.raises(openai.BadRequestError):
            ask(model=session.model, messages=ASK, temperature=-1)
        assert http(gateway, "POST", "/v1/completions", "wrong").status_code == 401
        assert http(gateway, "POST", "/sessions").status_code == 429
        assert http(gateway, "GET", "/health").status_code == 200
        with ask(model=session.model, messages=ASK, stream=True, max_tokens=1900) as stream:
            next(iter(stream))
            assert gateway.metrics()["gateway/requests_active"] == 1
        until(lambda: gateway.metrics()["gateway/requests"] == 6)
        found = gateway.metrics("")
        want = {"errors": 4, "errors/bad_request": 2, "errors/busy": 1, "errors/hung_up": 1}
        want |= {"errors/service": 0, "requests_active": 0, "sessions_open": 1, "forks/retry": 1}
        assert {name: found[name] for name in want} == want
        assert (
            0 < found["first_event_p50_s"] <= 2 * found["request_mean_s"]
        )  # one of the two answers was streamed
        assert {type(value) for value in found.values()} == {float}


def test_a_scrape_agrees_with_the_samples_and_has_all_that_the_dashboard_names(rig):
    # A scrape that has this sync has all that came before it. Earlier tests may have left other processes' series.
    engines = {engine.id for engine in status_when(rig, lambda status: status.idle == "no_work").engines}
    paused_s = rig.sync(fresh_model(max_position_embeddings=2048)).paused_s
    (mark,) = until(lambda: [s for s in scrape().series("sync_paused_seconds") if s.value == paused_s], 60)

    def scrape_ours():
        return scrape().only("WorkerId", [mark.labels["WorkerId"]]).only("engine", engines)

    before = scrape_ours()
    with Gateway(rig.client, history="sampled") as gateway, TrainerEndpoint(rig.client) as endpoint:
        with gateway.session(sampling=SHORT) as session:
            ask, chat = (
                client_of(session).chat.completions.create,
                [{"role": "user", "content": "Add. " * 20}],
            )
            said = ask(model=session.model, messages=chat).choices[0].message.content
            chat += [{"role": "assistant", "content": said or ""}, {"role": "user", "content": "Again."}]
            list(ask(model=session.model, messages=chat, stream=True))
        body = {"model": endpoint.model, "prompt": [5, 6, 7], "max_tokens": 0.5}
        assert httpx.post(f"{endpoint.url}/v1/completions", json=body, trust_env=False).status_code == 400
        until(lambda: endpoint.metrics()["endpoint/errors/bad_request"] == 1)
        assert endpoint.url.rpartition("/")[2] not in str(rig.client.status())
        until(lambda: len(rig.client.status().gateways) == 2)
        samples = [*session.trajectories(), *rig.client.generate(prompts(3), SHORT)]
        report = rig.sync(fresh_model(max_position_embeddings=2048))
        timings = [timing for sample in samples for timing in sample.timings]
        context = sum(timing.prefill_tokens + timing.cached_tokens for timing in timings)
        assert len(timings) == 5
        want = {
            "turns_total": 5,
            "turn_queue_seconds_sum": sum(timing.queued_s for timing in timings),
            "turn_prefill_seconds_sum": sum(timing.prefill_s for timing in timings),
            "turn_decode_seconds_sum": sum(timing.decode_s for timing in timings),
            "turn_tool_seconds_sum": sum(timing.outside_s for timing in timings),
            "turn_tool_seconds_count": 1,
            "turn_prompt_tokens_sum": context,
            "turn_output_tokens_sum": 25,
            "time_to_first_token_seconds_count": 5,
            "sync_duration_seconds_sum": report.total_s,
            "sync_pause_duration_seconds_sum": report.paused_s,
            "ray_vllm_generation_tokens_total": 25,
            "ray_vllm_prompt_tokens_total": context,
            "ray_vllm_prompt_tokens_cached_total": sum(timing.cached_tokens for timing in timings),
            "ray_vllm_inter_token_latency_seconds_count": 20,
            "ray_vllm_iteration_tokens_total_sum": 25 + sum(timing.prefill_tokens for timing in timings),
            "gateway_requests_total": 3,
            "gateway_errors_total": 1,
            "gateway_turns_total": 2,
            "gateway_sessions_closed_total": 1,
            "gateway_request_seconds_count": 2,
            "gateway_first_event_seconds_count": 1,
        }
        assert want["ray_vllm_prompt_tokens_cached_total"] > 0
        rises = {}

        def has_risen():
            now = scrape_ours()
            rises.update({name: (now(name) or 0) - (before(name) or 0) for name in want})
            return rises == pytest.approx(want) and now

        try:
            now = until(has_risen, timeout=60)
        finally:
            assert rises == pytest.approx(want)

    lengths = {each.labels["le"]: each.value for each in now.series("turn_output_tokens_bucket")}
    earlier = {each.labels["le"]: each.value for each in before.series("turn_output_tokens_bucket")}
    assert [lengths[le] - earlier[le] for le in ("4.0", "8.0", "+Inf")] == [0, 5, 5]
    assert {each.labels["engine"] for each in now.series("ray_vllm_num_requests_running")} == engines

    assert [lack for each in TARGETS for lack in now.lacks(each["expr"], each.get("legendFormat", ""))] == []
    assert now.lacks("sum by (node) (rate(ray_rollout_tokens_total[1m])) / ray_rollout_token") != []
    name, label = re.findall(r"label_values\((\w+), (\w+)\)", json.dumps(DASHBOARD["templating"]))[0]
    assert now.lacks(f"sum by ({label}) ({name})") == []

    declared = [f"ray_rollout_{name}" for name in METRICS] + [f"ray_vllm_{name}" for name in VLLM_METRICS]
    absent = [name for name in declared if not any(now.series(name + end) for end in ("", "_total", "_sum"))]
    assert absent == [name for name in declared if "spec_decode" in name]  # this service has no speculation
