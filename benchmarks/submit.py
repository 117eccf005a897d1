"""What the client's calls cost on long or many prompts. The engine is SYNTHETIC, and the tokenizer is real."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import inspect
import io
import itertools
import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import typer
from transformers import AutoTokenizer

from benchmarks.common import interleave, random_prompts, ratio, spread
from benchmarks.long_contexts import _peak_mb, groups
from benchmarks.synthetic_engine import SyntheticEngine
from rollout import RolloutClient, RolloutService, Sampling, ServiceConfig
from rollout.cli.generate import generate
from rollout.client.client import service_info
from rollout.client.connection import EngineConnection
from rollout.client.stream import Stream
from rollout.models.tokenizer import settings_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_CHATS, _MESSAGES, _CHARS = 512, 9, 1600
_ENDLESS = Sampling(n=8, max_tokens=100_000)


class ChatEngine(SyntheticEngine):
    """It has its model's vocabulary and chat template, and makes up scores too."""

    def build(self) -> tuple[Any, Any]:
        core, tokenizer = super().build()[0], AutoTokenizer.from_pretrained(self.launch.config.model)
        core.model = dataclasses.replace(
            core.model, vocab_size=len(tokenizer), tokenizer_settings=settings_of(tokenizer)
        )
        connect, add, scored = core.connect, core.add, {}

        async def add_scored(request: Any, name: str, seed: int) -> None:
            if request.scored:
                scored[name] = {"scores": ([-1.0] * request.scored, [])}
            await add(request, name, seed)

        def connect_scored(deliver: Any) -> None:
            connect(
                lambda name, new, note, hashes: deliver(
                    name, new, note and note | scored.pop(name, {}), hashes
                )
            )

        core.add, core.connect = add_scored, connect_scored
        return core, core


@functools.cache
def _text() -> str:
    """Code and prose: the source of some of Python's own modules."""
    return "".join(map(inspect.getsource, (inspect, dataclasses, tempfile, random, mock, functools)))


def _chats(count: int, messages: int = _MESSAGES, chars: int = _CHARS) -> list[list[dict[str, str]]]:
    def passage() -> str:
        return _text()[(start := random.randrange(len(_text()) - chars)) : start + chars]

    roles = [("user", "assistant")[number % 2] for number in range(messages)]
    return [[{"role": role, "content": passage()} for role in roles] for _ in range(count)]


def _timed(call: Callable[[], Any], end: Callable[[Any], object] = id) -> dict[str, float]:
    """The seconds that it takes, and those until an engine is sent its first sample. `end` gets its result."""
    sent, add = list[float](), EngineConnection.add

    def noted(*given: Any) -> None:
        sent.append(time.perf_counter())
        add(*given)

    gc.collect()  # what the last turn left
    with mock.patch.object(EngineConnection, "add", noted):
        cpu, began, result = time.process_time(), time.perf_counter(), call()
        whole_s, cpu_s = time.perf_counter() - began, time.process_time() - cpu
        end(result)
    return {"whole_s": whole_s, "cpu_s": cpu_s, "first_sent_s": min(sent, default=began + whole_s) - began}


def _figures(
    calls: dict[str, Callable[[], dict[str, float]]], rounds: int
) -> dict[str, dict[str, list[float]]]:
    """Each call's figures, round by round, and its peak memory. With no rounds, all are of one run."""
    runs, result = interleave(calls, rounds) if rounds else {}, {}
    for name, call in calls.items():
        once = list[dict[str, float]]()
        peak_mb = _peak_mb(lambda call=call, once=once: once.append(call()))  # type: ignore[misc]
        turns = runs.get(name, once)
        result[name] = {key: [each[key] for each in turns] for key in turns[0]} | {"peak_mb": [peak_mb]}
    return result


def _spreads(figures: dict[str, list[float]]) -> dict[str, Any]:
    return {name: spread(values) for name, values in figures.items()}


def _admit(stream: Stream) -> Stream:
    """What the first `next` does before it waits."""
    stream._pacer.observe(stream._read_clock())
    stream._admit(waiting=True)
    return stream


def _tokenising(client: RolloutClient, count: int, rounds: int) -> dict[str, Any]:
    chats, tokenizer = _chats(count), service_info(client).codec.tokenizer

    def drained(work: Any) -> None:
        work.close() if isinstance(work, Stream) else work.cancel()
        while client._loop._has_work:
            time.sleep(0.01)

    def admit() -> Stream:
        return _admit(client.stream(chats, _ENDLESS, max_staleness=0, batch_size=count))

    calls: dict[str, tuple[Any, ...]] = {
        "batched": (lambda: tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=True),),
        "submit": (lambda: client.submit(chats, _ENDLESS), drained),
        "stream": (admit, drained),
    }
    runs = _figures({name: functools.partial(_timed, *call) for name, call in calls.items()}, rounds)
    result: dict[str, Any] = {name: _spreads(figures) for name, figures in runs.items()}
    for name in ("submit", "stream"):
        result[name]["over_batched"] = ratio(runs[name]["whole_s"], runs["batched"]["whole_s"], at_most=1.2)
        result[name]["cpu_over_batched"] = ratio(runs[name]["cpu_s"], runs["batched"]["cpu_s"])
    return result | {"chats": count, "tokens_each": len(tokenizer.apply_chat_template(chats[0])["input_ids"])}


def _stream_costs(client: RolloutClient, rounds: int) -> dict[str, Any]:
    """Milliseconds of the trainer's thread for each group, and for a `state_dict`, by how many are pending."""

    def costs(pending: int) -> tuple[float, float]:
        prompts, taken = itertools.cycle(random_prompts(64, 32)), pending // 2 - 1
        with client.stream(prompts, Sampling(max_tokens=1), batch_size=pending // 2) as stream:
            next(stream)
            began = time.thread_time()
            list(itertools.islice(stream, taken))
            took = time.thread_time()
            stream.state_dict()
            return (took - began) / taken * 1e3, (time.thread_time() - took) * 1e3

    runs = interleave({str(size): functools.partial(costs, size) for size in (512, 5120)}, rounds)
    few, many = ([group_ms for group_ms, _ in each] for each in runs.values())
    return {
        "group_ms": {"512": spread(few), "5120": spread(many)},
        "at_ten_times": ratio(many, few),
        "state_dict_ms": spread([state_ms for _, state_ms in runs["5120"]]),
    }


def _scoring(client: RolloutClient, count: int) -> dict[str, Any]:
    samples = groups(count // 8, 8, 1024, 15_360, vocab=40_000)
    return _spreads(_figures({"score": lambda: _timed(lambda: client.score(samples))}, 0)["score"])


def _command(name: str, count: int) -> dict[str, float]:
    """`rollout generate`, in this process."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        rows = ({"messages": chat, "id": number} for number, chat in enumerate(_chats(count, 1, 600)))
        (file := Path(folder, "prompts.jsonl")).write_text("\n".join(map(json.dumps, rows)))

        def run() -> None:
            with contextlib.suppress(typer.Exit):
                generate(file, Path(folder, "out.parquet"), max_tokens=1, name=name)

        return {name: round(value, 2) for name, value in _timed(run).items()}


def run(rounds: int) -> dict[str, Any]:
    config = ServiceConfig(model=MODEL, name="submit", device="cpu", sync={"keep": False})
    with RolloutService._start(config, engine_class=ChatEngine) as service:
        client = service.client()
        return {
            "usual": _tokenising(client, _CHATS, rounds),
            "ten_times": _tokenising(client, 10 * _CHATS, 0),
            "stream": _stream_costs(client, rounds),
            "score": _scoring(client, 512),
            "command": _command(config.name, 10_000),
        }
