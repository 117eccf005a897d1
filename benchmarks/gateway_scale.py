"""The gateway with many sessions and with long ones, on SYNTHETIC engines behind the real client and controller."""

from __future__ import annotations

import asyncio
import dataclasses
import gc
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import ray

from benchmarks.common import judged, ratio, spread, until
from benchmarks.http_load import Load
from benchmarks.synthetic_engine import BATCH, OFFERED_RATE, SyntheticEngine
from rollout import RolloutClient, RolloutService, ServiceConfig, cluster
from rollout.client.client import service_info
from rollout.engine.actor import EngineActor
from rollout.engine.sessions import POLL_S
from rollout.models import checkpoint
from rollout.models.tokenizer import settings_of
from rollout.protocol.kv_room import Demands
from rollout.protocol.outputs import OutputBatch
from tests.agents import make_agent_tokenizer, save_agent_model

SESSIONS = 1000
_ASK = [{"role": "user", "content": "Begin."}]
_RESULT = "A line of a tool's output. " * 10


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


def _turn_costs(
    client: RolloutClient, gateway: Any, load: Any, turn: int, count: int
) -> tuple[list[float], list[float], int]:
    """Milliseconds of the gateway's thread for that turn, in `count` sessions and in as many whose chat has a shape
    that no other has had. Also the length of that turn's prompt."""
    thread = next(thread for thread in threading.enumerate() if thread.name == "rollout-gateway")
    clock, codec = time.pthread_getcpuclockid(thread.ident), service_info(client).codec
    sessions, request, costs = [gateway.session() for _ in range(2 * count)], {"max_completion_tokens": 4}, []
    ray.get(
        load.play.remote(
            [(each.base_url, each.api_key, _ASK) for each in sessions], request, turn - 1, _RESULT
        )
    )
    reply = codec.backend.decode(sessions[0].trajectories()[0].token_ids[-4:])
    chat = _ASK + [{"role": "assistant", "content": reply}, {"role": "user", "content": _RESULT}] * (turn - 1)
    for number, session in enumerate(sessions):
        if not number % 2:
            codec.template._forms.clear()
        began = time.clock_gettime(clock)
        ray.get(load.play.remote([(session.base_url, session.api_key, chat)], request))
        costs.append((time.clock_gettime(clock) - began) * 1e3)
        session.close()
        (whole,) = session.trajectories()
    return costs[1::2], costs[::2], len(whole.prompt_ids) + whole.turns[turn - 1].start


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
                short, long = (_turn_costs(client, gateway, load, turn, 2 * rounds) for turn in (10, 100))
                result["prompt_tokens_at_10_and_100"], most = (
                    [short[2], long[2]],
                    round(long[2] / short[2], 2),
                )
                for i, name in enumerate(("turn_cost", "turn_cost_of_a_new_shape")):
                    result[name] = {"ms_at_10": spread(short[i]), "ms_at_100": spread(long[i])}
                    result[name]["at_100_over_at_10"] = ratio(long[i], short[i], at_most=most)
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
