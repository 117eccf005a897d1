"""The gateway with many sessions and with long ones, on SYNTHETIC engines behind the real client and controller."""

from __future__ import annotations

import asyncio
import dataclasses
import gc
import itertools
import json
import random
import statistics
import sys
import tempfile
import threading
import time
import warnings
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import psutil
import ray
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from benchmarks.common import judged, ratio, spread, until
from benchmarks.http_load import BODIES, COMMAND, THOUGHT, Load
from benchmarks.synthetic_engine import BATCH, OFFERED_RATE, SyntheticEngine
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig, Trajectory, cluster
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from rollout.engine.sessions import POLL_S
from rollout.models import checkpoint
from rollout.models.tokenizer import settings_of
from rollout.protocol.columns import TokenColumns
from rollout.protocol.kv_room import Demands
from rollout.protocol.outputs import OutputBatch
from scheduler_ext.ledger.steps import hash_output
from scheduler_ext.protocol import make_receipt
from tests.agents import make_agent_tokenizer, save_agent_model

SESSIONS = 1000
_ASK = [{"role": "user", "content": "Begin."}]
_RESULT = "A line of a tool's output. " * 10
_TURNS, _AROUND = (20, 200), 4
_WORDS = [" def", " self", " for", " not", " line", " file", " path", " None"]
"""Each is made a token, so that a body has as many bytes for a token as with a real tokenizer."""
_OUTPUT = "".join(_WORDS) * 64


class ChatEngine(SyntheticEngine):
    """It also has the files and the tokenizer that a gateway needs, and stands still when paused."""

    def build(self) -> tuple[Any, Any]:
        core, _ = super().build()
        files, tokenizer = checkpoint.small_files(Path(self.launch.config.model)), make_agent_tokenizer()
        core.model = dataclasses.replace(
            core.model,
            files=files,
            tokenizer_settings=settings_of(tokenizer),
            eos_token_ids=(tokenizer.eos_token_id,),
        )
        core.pause, core.resume, self._held = self._hold, self._release, False
        return core, core

    async def _hold(self, *_: Any) -> None:
        self._held = True

    async def _release(self) -> None:
        self._held = False

    async def poll(self, name: str, interval_s: float, low: int, demands: Demands) -> OutputBatch:
        """It makes tokens only when polled, and an agent's next turn would otherwise wait out an empty poll."""
        session, deadline = self.manager.session(name), time.monotonic() + POLL_S
        while not session._ready.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(BATCH / OFFERED_RATE)
            if not self._held:
                self.core.catch_up()
        session.wake()
        return await EngineActor.poll(self, name, 0, low, demands)


class CallingEngine(ChatEngine):
    """It answers at once with some thinking and one to three calls, as Qwen3's template writes them."""

    def build(self) -> tuple[Any, Any]:
        core, _ = super().build()
        self._tokenizer, core.catch_up = Tokenizer.from_str(core.model.tokenizer_json), self._answer
        return core, core

    def _answer(self) -> None:
        core: Any = self.core
        call = f"<tool_call>\n{json.dumps({'name': 'bash', 'arguments': COMMAND})}\n</tool_call>"
        while core._left:
            name, (request, _) = core._left.popitem()
            calls = "\n".join([call] * random.choice([1, 1, 1, 2, 3]))
            text = f"<think>\n{THOUGHT}\n</think>\n\n{calls}<|im_end|>"
            ids = self._tokenizer.encode(text, add_special_tokens=False).ids
            logprobs, versions = [-1.0] * len(ids), [core._version] * len(ids)
            note = {"finish": "stop", "receipt": make_receipt(array("i", ids))}
            hashes = [hash_output(request.prompt_ids, ids, versions)]
            core._deliver(name, TokenColumns(ids, logprobs, versions, list(logprobs)), note, hashes)


class _Costs:
    """Of one run: the milliseconds of the turns around each of `_TURNS`, and the tokens before it."""

    def __init__(self) -> None:
        self.ms = defaultdict[str, defaultdict[int, list[float]]](lambda: defaultdict(list))
        self.prompt_tokens: list[int] = []

    def add(self, name: str, turn: int, seconds: float) -> None:
        self.ms[name][turn].append(seconds * 1e3)

    def of(self, whole: Trajectory) -> _Costs:
        self.prompt_tokens = [len(whole.prompt_ids) + whole.turns[turn - 1].start for turn in _TURNS]
        return self


def _at_once(client: RolloutClient, gateway: Any, load: Any, turns: int = 3) -> dict[str, float]:
    """The engines are paused until every session has a request on them."""
    sessions = [gateway.session() for _ in range(SESSIONS)]
    client.pause()
    agents = [(session.base_url, session.api_key, _ASK) for session in sessions]
    playing = load.play.remote(agents, {"max_completion_tokens": 32}, turns, _RESULT)
    until(lambda: sum(engine.active_requests for engine in client.status().engines) == SESSIONS, timeout=60)
    client.resume()
    _, seconds = ray.get(playing)
    whole = 0
    for session in sessions:
        session.close()
        whole += [sum(each.loss_mask) for each in session.trajectories()] == [32 * turns]
    return {"whole": whole, "turns_per_s": SESSIONS * turns / seconds}


def _long_runs(rounds: int) -> dict[str, Any]:
    from rollout.gateway import Gateway

    with tempfile.TemporaryDirectory() as folder:
        tokenizer = AutoTokenizer.from_pretrained(save_agent_model(folder))
        tokenizer.add_tokens(_WORDS)
        tokenizer.save_pretrained(folder)
        config = ServiceConfig(model=folder, engines=1, device="cpu", sync={"keep": False})
        with (
            RolloutService._start(config, engine_class=CallingEngine) as service,
            Gateway(client := service.client()) as gateway,
            warnings.catch_warnings(action="error", category=UserWarning),
        ):
            load = ray.remote(Load).options(num_cpus=0).remote()
            _session_costs(client, gateway, load, "messages", True)  # what a process does only once
            result = {"episode": _judged([_episode_costs(client) for _ in range(rounds)], at_most=2)}
            for route, stream in itertools.product(BODIES, (False, True)):
                runs = [_session_costs(client, gateway, load, route, stream) for _ in range(rounds)]
                result[f"{route}{', streamed' * stream}"] = _judged(runs, at_most=3)
    return result


def _session_costs(client: RolloutClient, gateway: Any, load: Any, route: str, stream: bool) -> _Costs:
    """For a new shape, the gateway first forgets every chat that it has rendered."""
    costs, done = _Costs(), 0
    with gateway.session() as session:
        agent = session.base_url, session.api_key, route, {"model": session.model, "stream": stream}
        for turn in _TURNS:
            ray.get(load.code.remote(*agent, turn - _AROUND - done, _OUTPUT))
            for is_new in [False, True] * _AROUND:
                if is_new:
                    service_info(client).codec.template._forms.clear()
                began = _gateway_time(), time.process_time()
                ray.get(load.code.remote(*agent, 1, _OUTPUT))
                costs.add("new_shape" if is_new else "turn", turn, _gateway_time() - began[0])
                if not is_new:
                    costs.add("whole_process", turn, time.process_time() - began[1])
            done = turn + _AROUND
    (whole,) = session.trajectories()
    return costs.of(whole)


def _episode_costs(client: RolloutClient) -> _Costs:
    tools = BODIES["chat/completions"]([])["tools"]
    episode, costs = client.episode(_ASK, tools=tools), _Costs()
    for number in range(1, _TURNS[-1] + _AROUND + 1):
        calls = episode.generate(Sampling(max_tokens=4096)).text.count("<tool_call>")
        results = [{"role": "tool", "content": _OUTPUT[: len(_OUTPUT) // calls]}] * calls
        began = time.thread_time()
        episode.observe(results)
        for turn in _TURNS:
            if turn - _AROUND < number <= turn + _AROUND:
                costs.add("observe", turn, time.thread_time() - began)
    return costs.of(episode.trajectory())


def _gateway_time() -> float:
    """CPU seconds of its thread, and of those on which it reads large requests."""
    threads = [
        each
        for each in threading.enumerate()
        if each.name.startswith(("rollout-gateway", "asyncio_", "uvloop_"))
    ]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threads)


def _judged(runs: list[_Costs], at_most: float) -> dict[str, Any]:
    """The target is not for the whole process, in which the client also sends and checks each prompt's ids."""
    result: dict[str, Any] = {"prompt_tokens": runs[0].prompt_tokens}
    for name in runs[0].ms:
        early, late = ([statistics.mean(each.ms[name][turn]) for each in runs] for turn in _TURNS)
        target = {} if name == "whole_process" else {"at_most": at_most}
        result[name] = {
            "ms_at_20": spread(early),
            "ms_at_200": spread(late),
            "at_200_over_at_20": ratio(late, early, **target),
        }
    return result


def run_long(rounds: int) -> dict[str, Any]:
    """What turn 200 of a coding agent's run costs, over its turn 20."""
    cluster.start_private(num_cpus=4)
    try:
        return {"engines": "synthetic"} | _long_runs(rounds)
    finally:
        cluster.stop_private()


def _held(client: RolloutClient) -> tuple[int, int]:
    until(lambda: not client._loop._dispatcher.connections)  # each holds the last requests that it sent
    gc.collect()
    return sys.getallocatedblocks(), psutil.Process().memory_info().rss


def run(rounds: int) -> dict[str, Any]:
    from rollout.gateway import Gateway, Session

    cluster.start_private(num_cpus=4)
    with tempfile.TemporaryDirectory() as folder:
        config = ServiceConfig(model=save_agent_model(folder), engines=4, device="cpu", sync={"keep": False})
        try:
            with (
                RolloutService._start(config, engine_class=ChatEngine) as service,
                Gateway(client := service.client()) as gateway,
            ):
                load, result = ray.remote(Load).options(num_cpus=0).remote(), {"engines": "synthetic"}
                runs = [_at_once(client, gateway, load) for _ in range(2)]
                before = _held(client)
                runs += [_at_once(client, gateway, load) for _ in range(rounds)]
                blocks, rss = (now - then for now, then in zip(_held(client), before, strict=True))
                alive = sum(type(each) is Session for each in gc.get_objects())
        finally:
            cluster.stop_private()
    return result | {
        "whole_sessions_at_once": judged({"median": min(each["whole"] for each in runs)}, at_least=SESSIONS),
        "turns_per_s": spread([each["turns_per_s"] for each in runs]),
        "closed_sessions": rounds * SESSIONS,
        "closed_sessions_alive": judged({"median": alive}, at_most=0),
        "blocks_left_by_each": judged({"median": round(blocks / rounds / SESSIONS, 3)}, at_most=0.5),
        "rss_growth_mb": round(rss / 1e6, 1),
    }
