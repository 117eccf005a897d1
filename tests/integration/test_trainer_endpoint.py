"""The trainer's endpoint on two real engines, driven over HTTP and by vLLM's own sender."""

import copy
import os
import pickle
import shutil
import socket
import subprocess
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pandas as pd
import pytest
import torch
from vllm.distributed.utils import StatelessProcessGroup
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateTokensResponse
from vllm.utils.network_utils import get_open_port

from rollout import ConfigError, Sampling, load_trajectories
from rollout.common.threads import spawn
from rollout.gateway import TrainerEndpoint
from tests.endpoint_rig import (
    ROOT,
    WAIT_S,
    Sender,
    announce,
    call,
    gateway_command,
    named,
    ok,
    refusal,
    running_gateway,
)
from tests.foreign import stand_ins
from tests.records import headers
from tests.rig import fresh_model, prompts
from tests.waiting import until

GENERATE = "/inference/v1/generate"
PROMPT = prompts(1)[0]
OLDER_HANDSHAKE = {"packed_num_buffers": 2}


@pytest.fixture(autouse=True)
def nccl():
    with stand_ins.for_vllm():
        yield
    assert stand_ins.mismatches == []


@pytest.fixture
def endpoint(rig):
    with TrainerEndpoint(rig.client) as endpoint:
        yield endpoint


@pytest.fixture
def sender(endpoint):
    with Sender(endpoint) as sender:
        ok(sender.joined)
        yield sender


def generate(endpoint, model=None, **params):
    return call(endpoint, GENERATE, model=model, token_ids=PROMPT, sampling_params=params)


def versions(reply):
    return [span["version"] for span in ok(reply)["choices"][0]["weight_versions"]]


def assert_serves(rig, version, model):
    rig.weights[version] = rig.base = model
    rig.assert_serves(version)


def held(endpoint):
    lines = call(endpoint, "/metrics", "GET").text.splitlines()
    return int(next(line for line in lines if line.startswith("vllm:num_requests_waiting")).split()[-1])


# Weights by broadcast.


@pytest.mark.parametrize("packed", [True, False])
def test_vllms_own_sender_syncs_again_and_again_and_by_deltas(rig, endpoint, packed):
    model, before = fresh_model(), rig.client.version
    info = NCCLTrainerInitInfo("127.0.0.1", get_open_port(), 2, packed, 20_000, rank=0)
    engine = NCCLTrainerWeightTransferEngine.trainer_init(
        info, client=HTTPVLLMWeightSyncClient(endpoint.url, WAIT_S), source=ModuleSource(model)
    )
    for step in (1, 2, 3):  # the later ones send no names
        model.model.norm.weight.data += 0.1
        engine.send_weights()
        assert_serves(rig, before + step, copy.deepcopy(model))
    engine.shutdown()
    assert [report.sent_bytes < report.nbytes / 10 for report in endpoint.reports] == [False, True, True]


def test_engines_decode_during_a_broadcast_and_nothing_commits_before_its_finish(rig, endpoint, sender):
    assert_serves(rig, old := sender.update(named(first := fresh_model())), first)
    tensors = named(model := fresh_model())
    ok(sender.post("/start_weight_update"))
    for part in (tensors[:9], tensors[9:]):
        ok(sender.send(part))
        assert versions(generate(endpoint, max_tokens=4)) == [str(old)]
    replies = [ok(sender.post("/finish_weight_update", weight_version="step-7")) for _ in range(2)]
    assert [each["version"] for each in replies] == [old + 1] * 2 and len(endpoint.reports) == 2
    assert_serves(rig, old + 1, model)
    assert (
        versions(generate(endpoint))
        == [ok(call(endpoint, "/weight_info", "GET"))["weight_version"]]
        == ["step-7"]
    )


def with_nan(tensors):
    return [(tensors[0][0], tensors[0][1] * torch.nan), *tensors[1:]]


@pytest.mark.parametrize("is_first", [True, False], ids=["first", "later"])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: tensors[:-1], "missing tensors: model.norm.weight"),
        (lambda tensors: [tensors[1], *tensors], "repeated tensors"),
        (lambda tensors: [("stranger", torch.ones(3)), *tensors], "unexpected tensors: stranger"),
        (with_nan, "NaN"),
    ],
    ids=["short", "repeated", "unknown", "nan"],
)
def test_a_bad_update_is_received_to_its_end_and_refused(rig, sender, spoil, cause, is_first):
    version = rig.client.version if is_first else sender.update(named(fresh_model()))
    ok(sender.post("/start_weight_update"))
    sent = sender.send(spoil(named(fresh_model())))
    assert sent.status_code == 200 or cause in refusal(sent, 400)
    for _ in range(2):  # TRL finishes a failed update too, and repeats requests
        assert cause in refusal(sender.post("/finish_weight_update"), 400)
    assert rig.client.version == version
    assert_serves(rig, sender.update(named(model := fresh_model())), model)  # on the same group


def test_a_new_start_gives_up_the_open_update(rig, sender):
    version = rig.client.version
    ok(sender.post("/start_weight_update"))
    ok(sender.send(named(fresh_model())))
    model = fresh_model()
    assert sender.update(named(model)) == version + 1
    assert_serves(rig, version + 1, model)


@pytest.mark.parametrize("successor", [False, True], ids=["until the timeout", "until a new trainer joins"])
def test_a_trainer_that_dies_in_its_broadcast_commits_nothing(rig, endpoint, sender, successor):
    version, tensors = rig.client.version, named(fresh_model())
    ok(sender.post("/start_weight_update"))
    reply = spawn("post", lambda: sender.post("/update_weights", update_info=announce(tensors)))
    sender.group.broadcast(torch.zeros(20_000, dtype=torch.uint8), 0)
    sender.group.destroy()
    if not successor:
        assert "did not arrive within sync.timeout_s" in refusal(reply.result(WAIT_S), 409)
        assert "did not arrive" in refusal(sender.post("/finish_weight_update"), 409)
        assert "call /init_weight_transfer_engine again" in refusal(sender.post("/start_weight_update"), 400)
    with Sender(endpoint) as new:
        assert reply.result(WAIT_S).status_code == 409
        model = fresh_model()
        assert new.update(named(model)) == version + 1
    assert_serves(rig, version + 1, model)


def test_closing_ends_a_broadcast_and_leaves_no_thread(rig):
    version, before = rig.client.version, set(threading.enumerate())
    with TrainerEndpoint(rig.client) as endpoint, Sender(endpoint) as sender:
        ok(sender.post("/start_weight_update"))
        info = announce(named(fresh_model()))
        reply = spawn("post", lambda: sender.post("/update_weights", update_info=info))
        sender.group.broadcast(torch.zeros(20_000, dtype=torch.uint8), 0)
        endpoint.close()
        assert "the endpoint was closed" in refusal(reply.result(WAIT_S), 409)
    until(lambda: not [t for t in set(threading.enumerate()) - before if t.name.startswith("rollout-")], 20)
    assert rig.client.version == version


def test_a_broadcast_that_was_not_received_is_never_taken_for_a_later_one(sender):
    reply = sender.post("/update_weights", update_info=announce(named(fresh_model())))
    assert "call /start_weight_update first" in refusal(reply, 400)
    assert "group has ended" in refusal(sender.post("/start_weight_update"), 400)


# Another vLLM's layout.


def test_an_older_layout_works_once_its_release_is_known(rig):
    tensors = named(model := fresh_model())
    with TrainerEndpoint(rig.client, trainer_vllm="0.33.0") as endpoint, Sender(endpoint, "whole") as sender:
        assert_serves(rig, sender.update(tensors), model)


def test_a_sender_that_names_its_packing_with_each_update_has_the_older_layout(rig, endpoint):
    tensors = named(model := fresh_model())
    with Sender(endpoint, "whole", packed=False) as sender:
        info = announce(tensors) | {"packed": True, "packed_buffer_size_bytes": 20_000}
        assert_serves(rig, sender.update(tensors, info), model)


def test_an_unknown_release_is_refused_at_the_handshake_unless_its_layout_cannot_matter(rig, endpoint):
    with Sender(endpoint, "whole", **OLDER_HANDSHAKE) as sender:
        assert "trainer_vllm" in refusal(sender.joined, 400)
        assert "trainer_vllm" in refusal(sender.post("/start_weight_update"), 400)
    with Sender(endpoint, "whole", 1 << 30, **OLDER_HANDSHAKE) as sender:
        assert_serves(rig, sender.update(named(model := fresh_model())), model)


# Weights from a folder.


def test_prime_rls_folders_commit_once_each_and_by_deltas(rig, endpoint, tmp_path):
    model, before = fresh_model(), rig.client.version
    for step in (1, 2):
        model.model.norm.weight.data += 0.1
        model.save_pretrained(folder := tmp_path / str(step))
        ok(call(endpoint, "/pause", params={"mode": "keep", "clear_cache": "false"}))
        for _ in range(2):
            assert ok(call(endpoint, "/update_weights", weight_dir=str(folder)))["version"] == before + step
        ok(call(endpoint, "/resume"))
        assert_serves(rig, before + step, str(folder))
    assert [(r.clear_cache, r.sent_bytes < r.nbytes / 10) for r in endpoint.reports] == [
        (False, False),
        (False, True),
    ]
    (other := fresh_model()).save_pretrained(folder)
    assert_serves(rig, ok(call(endpoint, "/update_weights", weight_dir=str(folder)))["version"], other)
    assert "cannot read" in refusal(call(endpoint, "/update_weights", weight_dir=str(tmp_path / "no")), 400)
    assert "no weights" in refusal(call(endpoint, "/update_weights", weight_dir=str(tmp_path)), 400)


def test_a_trainer_that_was_fenced_out_is_told_so_and_the_next_one_can_sync(rig, sender):
    sender.update(named(fresh_model()))
    version = rig.sync().version
    ok(sender.post("/start_weight_update"))
    assert "fenced" in refusal(sender.send(named(fresh_model())), 409)
    assert rig.client.version == version
    assert_serves(rig, sender.update(named(model := fresh_model())), model)


# Pausing.


def test_a_pause_holds_new_requests_and_lets_running_ones_decode(rig, endpoint, sender):
    old = rig.client.version
    rig.client.pause()
    running = spawn("post", lambda: generate(endpoint, max_tokens=8, ignore_eos=True))
    until(rig.active)
    ok(call(endpoint, "/pause", params={"mode": "keep"}))
    late = spawn("post", lambda: generate(endpoint, max_tokens=8))
    draining = spawn("post", lambda: call(endpoint, "/pause", params={"mode": "wait"}))
    until(lambda: held(endpoint) == 1)
    assert not draining.done() and ok(call(endpoint, "/is_paused", "GET")) == {"is_paused": True}
    rig.client.resume()
    ok(draining.result(WAIT_S))
    assert versions(running.result(WAIT_S)) == [str(old)]
    assert_serves(rig, new := sender.update(named(model := fresh_model())), model)
    assert not late.done()
    ok(call(endpoint, "/resume"))
    assert versions(late.result(WAIT_S)) == [str(new)]


# Sampling.


@pytest.mark.parametrize("settings", [{}, {"top_k": 4}, {"top_p": 0.6}, {"min_tokens": 2}], ids=str)
def test_logprobs_are_of_the_distribution_that_was_sampled_from(rig, endpoint, settings):
    rig.sync(model := fresh_model())
    params = {"max_tokens": 6, "temperature": 0.7, "logprobs": 5, "seed": 3, "ignore_eos": True} | settings
    reply = generate(endpoint, **params)
    GenerateTokensResponse.model_validate_json(reply.content)
    (choice,) = ok(reply)["choices"]
    ids, mask, content = choice["token_ids"], choice["sampling_mask"], choice["logprobs"]["content"]
    logits = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 :].detach() / 0.7
    assert (mask is None) == (not settings.keys() & {"top_k", "top_p"})
    for at, entry in enumerate(content):
        if at < settings.get("min_tokens", 0):
            assert len(entry["top_logprobs"]) == 1
            continue
        kept = mask[at] if mask else list(range(len(logits[at])))
        wanted = dict(zip(kept, logits[at, kept].log_softmax(0).tolist(), strict=True))
        best = [ids[at], *sorted(wanted, key=wanted.get, reverse=True)[:5]]
        top = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
        assert list(top) == list(dict.fromkeys(best)) and entry["token"] == f"token_id:{ids[at]}"
        assert top == pytest.approx({token: wanted[token] for token in best}, abs=1e-3)
    as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True, "cache_salt": "v1"}
    (same,) = ok(call(endpoint, "/v1/completions", prompt=PROMPT, **params, **as_ids))["choices"]
    assert same["token_ids"] == ids
    for entry, top in zip(content, same["logprobs"]["top_logprobs"], strict=True):
        assert top == pytest.approx(
            {each["token"]: each["logprob"] for each in entry["top_logprobs"]}, abs=1e-4
        )


def test_the_token_route_stops_scores_and_fills_the_context(rig, endpoint):
    (free,) = rig.client.generate([PROMPT], Sampling(max_tokens=9, temperature=0, regex="[a-z]{20}"))
    greedy = {"temperature": 0, "structured_outputs": {"regex": "[a-z]{20}"}}
    (choice,) = ok(generate(endpoint, stop=[free.text[3:6]], **greedy))["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", free.text[3:6])
    assert choice["token_ids"] == free.token_ids[: len(choice["token_ids"])]
    reply = ok(generate(endpoint, n=2, ignore_eos=True, prompt_logprobs=1))
    assert [len(each["token_ids"]) for each in reply["choices"]] == [512 - len(PROMPT)] * 2
    firsts = [next(iter(row.values()))["logprob"] for row in reply["prompt_logprobs"][1:]]
    assert firsts == pytest.approx(rig.client.score([PROMPT])[0].logprobs, abs=1e-4)
    tokens = ok(call(endpoint, "/tokenize", prompt="the cat"))["tokens"]
    assert ok(call(endpoint, "/detokenize", tokens=tokens)) == {"prompt": "<s>the cat"}


def test_the_record_has_every_sample_that_was_returned(rig, tmp_path):
    with TrainerEndpoint(rig.client, record=(path := tmp_path / "run")) as endpoint:
        replies = [
            generate(endpoint, n=3, max_tokens=5, top_k=3),
            call(endpoint, "/v1/completions", prompt=prompts(2), n=2, return_token_ids=True),
            call(endpoint, "/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], max_tokens=5,
                 return_token_ids=True),
        ]  # fmt: skip
    returned = [choice["token_ids"] for reply in replies for choice in ok(reply)["choices"]]
    assert sorted(t.token_ids for t in load_trajectories(path)) == sorted(returned) and len(returned) == 8
    rig.assert_sound(load_trajectories(path))
    with TrainerEndpoint(rig.client, record=path) as endpoint:
        report = rig.sync(step=12)
        ok(generate(endpoint, n=2, max_tokens=5))
    rows = pd.read_parquet(path)
    assert list(rows.groupby("group_id").size().sort_values()) == [1, 2, 2, 2, 3]
    assert set(rows.fate) == {"taken"} and rows.writer_id.nunique() == 2
    assert rows[["version", "step"]][-2:].values.tolist() == [[report.version, 12]] * 2
    assert [sync.digest for header in headers(path) for sync in header.syncs] == [report.digest]


# Adapters.


def test_an_unloaded_adapter_lasts_until_its_requests_have_ended(small_team, tmp_path):
    rig, path = small_team, tmp_path / "run"
    with TrainerEndpoint(rig.client, record=path) as endpoint:

        def load(name, route="/v1/load_lora_adapter"):
            (model := rig.adapter()).save_pretrained(folder := tmp_path / "adapter")
            (version,) = {
                ok(call(endpoint, route, lora_name=name, lora_path=str(folder)))["version"] for _ in "12"
            }
            shutil.rmtree(folder)
            rig.weights[version] = model
            return str(version)

        def listed():
            return {each["id"] for each in ok(call(endpoint, "/v1/models", "GET"))["data"]} & {"v1", "v2"}

        first = load("v1")
        ok(call(endpoint, "/pause"))
        waiting = spawn("post", lambda: generate(endpoint, "v1", max_tokens=8))
        until(lambda: held(endpoint) == 1)
        load("v2")
        again = load("v2", "/load_lora_adapter")
        ok(call(endpoint, "/v1/unload_lora_adapter", lora_name="v1"))
        assert listed() == {"v2"} and "v1" in rig.client.status().adapters
        assert "unloaded" in refusal(generate(endpoint, "v1"), 404)
        ok(call(endpoint, "/resume"))
        assert versions(waiting.result(WAIT_S)) == [first]
        assert versions(generate(endpoint, "v2", max_tokens=8)) == [again]
        until(lambda: "v1" not in rig.client.status().adapters)
        ok(call(endpoint, "/v1/unload_lora_adapter", lora_name="v2"))
        assert "v2" not in rig.client.status().adapters and generate(endpoint, "v2").status_code == 404
        assert "no adapter" in refusal(call(endpoint, "/v1/unload_lora_adapter", lora_name="v2"), 404)
    rig.assert_sound(load_trajectories(path))


# What it refuses.


def test_only_its_health_is_served_without_the_secret(endpoint):
    root, _, secret = endpoint.url.rpartition("/")
    assert urlsplit(root).hostname == "127.0.0.1" and len(secret) >= 32
    with httpx.Client(base_url=root, trust_env=False) as http:
        for prefix in ("", "/wrong", f"/{secret[:-1]}", f"/{secret}0", "/é"):
            assert http.get(f"{prefix}/health").status_code == 200
            for path in ("/pause", "/update_weights", "/v1/completions", "/v1/load_lora_adapter"):
                assert secret not in refusal(http.post(prefix + path), 403)
    assert ok(call(endpoint, "/is_paused", "GET")) == {"is_paused": False}


HANDSHAKE = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
ONE = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}


def test_what_it_cannot_honour_is_refused_by_name(rig, endpoint):
    join, sampled = "/init_weight_transfer_engine", {"token_ids": PROMPT, "sampling_params": {}}
    for path, body, status, cause in [
        ("/collective_rpc", {"method": "anything"}, 404, "does not serve /collective_rpc"),
        ("/init_broadcaster", {}, 404, "pickled"),
        (join, {"init_info": {"packed": True}}, 400, "only the dense NCCL broadcast"),
        (join, {"init_info": HANDSHAKE | {"replica_rank": 0}}, 400, "replica_rank"),
        (join, {"init_info": HANDSHAKE | {"rank_offset": 2}}, 400, "rank_offset"),
        ("/start_weight_update", {}, 400, "call /init_weight_transfer_engine first"),
        ("/start_weight_update", {"is_checkpoint_format": False}, 400, "is_checkpoint_format"),
        ("/finish_weight_update", {}, 400, "no update to finish"),
        ("/finish_weight_update", {"baseline": {"a": "b"}}, 400, "baseline"),
        ("/update_weights", {"weight_dir": None}, 400, "weight_dir"),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": rig.config.model}, 400, "adapter"),
        (GENERATE, sampled | {"stream": True}, 400, "stream"),
        (GENERATE, sampled | {"sampling_params": {"bad_words": ["a"]}}, 400, "sampling_params.bad_words"),
        (GENERATE, sampled | {"sampling_params": {"temperature": -1}}, 400, "temperature"),
        (GENERATE, sampled | {"sampling_params": {"n": 129}}, 400, "at most 128"),
        (GENERATE, sampled | {"token_ids": [10**6]}, 400, "outside the vocabulary"),
        (GENERATE, sampled | {"model": "other"}, 404, "not served"),
        (GENERATE, {}, 400, "required"),
    ]:
        assert cause in refusal(call(endpoint, path, **body), status)
    assert call(endpoint, GENERATE, "GET").status_code == 405  # by which TRL knows that the route exists


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        (ONE | {"ipc_handles_pickled": "gAQ="}, "nothing pickled"),
        (ONE | {"dtype_names": ["load"]}, "dtype 'load'"),
        (ONE | {"shapes": [[-1]]}, "shape"),
        (ONE | {"shapes": []}, "same size"),
        (ONE | {"src": 1}, "src 1"),
        ({}, "no earlier one"),
    ],
)
def test_an_update_that_cannot_be_received_is_refused_and_cannot_be_finished(sender, info, cause):
    ok(sender.post("/start_weight_update"))
    assert cause in refusal(sender.post("/update_weights", update_info=info), 400)
    assert cause in refusal(sender.post("/finish_weight_update"), 409)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_the_rendezvous_unpickles_nothing_but_nccls_id(endpoint, tmp_path):
    info = HANDSHAKE | {"master_port": get_open_port()}
    reply = spawn("post", lambda: call(endpoint, "/init_weight_transfer_engine", init_info=info))
    group = StatelessProcessGroup.create("127.0.0.1", info["master_port"], 0, 2)
    group.broadcast_obj(payload := MakesFolder(tmp_path / "made"), src=0)
    assert "not NCCL's id" in refusal(reply.result(WAIT_S), 400) and not (tmp_path / "made").exists()
    pickle.loads(pickle.dumps(payload))
    assert (tmp_path / "made").exists()


def test_bad_settings_are_refused(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for settings, cause in [
            ({"secret": "short"}, "secret"),
            ({"trainer_vllm": 0.3}, "trainer_vllm"),
            ({"device": "cuda:99"}, "cuda:99"),
            ({"port": taken.getsockname()[1]}, "cannot listen"),
        ]:
            with pytest.raises(ConfigError, match=cause):
                TrainerEndpoint(rig.client, **settings)


@pytest.mark.slow
def test_the_command_serves_a_trainer_and_finishes_its_record_when_it_is_stopped(rig, tmp_path):
    record, secret = tmp_path / "run", "only-the-trainer-knows"
    refused = subprocess.run(
        gateway_command("--trainer-host", "::1"), cwd=ROOT, capture_output=True, text=True
    )
    assert refused.returncode and "need --trainer-port" in refused.stderr
    with running_gateway("--record", record, env=os.environ | {"ROLLOUT_TRAINER_SECRET": secret}) as shown:
        assert secret not in shown
        endpoint = SimpleNamespace(url=shown.replace("$ROLLOUT_TRAINER_SECRET", secret))
        with Sender(endpoint) as sender:
            assert_serves(rig, version := sender.update(named(model := fresh_model())), model)
        assert versions(generate(endpoint, max_tokens=4)) == [str(version)]
    (sample,) = load_trajectories(record)
    rig.assert_sound([sample])
