"""What long samples cost a trainer: its forward and backward pass, its batches, its experts and its files."""

from __future__ import annotations

import ctypes
import gc
import pickle
import tempfile
import threading
import time
import tracemalloc
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.common import interleave, judged, ratio, spread
from rollout import (
    RolloutClient,
    RolloutService,
    Sampling,
    ServiceConfig,
    Trajectory,
    load_trajectories,
    save_trajectories,
)
from rollout.client.sample import Sample
from rollout.models import checkpoint
from rollout.models.pretrained import load_language_model
from rollout.types import NUMBER_FIELDS, Image
from tests.tiny import make_model, save_model
from trainer_bridge import Batch, micro_batches, packed_batch, padded_batch, token_logprobs, tree_batch

VOCAB = 150_000
_SAMPLING = Sampling(n=16, top_p=0.95)
_rng = np.random.default_rng(0)


def groups(count: int, size: int, shared: int, own: int, vocab: int = VOCAB) -> list[Trajectory]:
    """Random tokens, held as the client holds an engine's."""

    def ids(length: int) -> Any:
        return array("i", _rng.integers(4, vocab, length, np.int32).tobytes())

    def sample(prompt: Any) -> Trajectory:
        logprobs: Any = [array("f", (-_rng.random(own, np.float32)).tobytes()) for _ in range(2)]
        return Trajectory(
            prompt,
            ids(own),
            logprobs[0],
            array("i", [3]) * own,
            untruncated_logprobs=logprobs[1],
            sampling=_SAMPLING,
        )

    return [sample(prompt) for prompt in map(ids, [shared] * count) for _ in range(size)]


def _cpu_s(call: Callable[[], Any]) -> Callable[[], float]:
    def timed() -> float:
        gc.collect()  # or a walk of vLLM's modules, which this process has imported, falls on either rival
        began = time.process_time()
        result = call()
        seconds = time.process_time() - began
        del result
        return seconds

    return timed


def _race(ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int, **target: float) -> dict[str, Any]:
    seconds = interleave({"ours": _cpu_s(ours), "theirs": _cpu_s(theirs)}, rounds)
    return {"cpu_s": spread(seconds["ours"]), "ratio": ratio(seconds["ours"], seconds["theirs"], **target)}


def _peak_mb(call: Callable[[], Any], every_s: float = 0.001) -> int:
    """What it adds to the resident memory, once the allocators have given back what they hold in reserve."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(every_s):
            sizes.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        call()
    finally:
        done.set()
        watcher.join()
    return (max(sizes) - sizes[0]) // 10**6


def _step(model: Any, batch: Batch, score: Any = token_logprobs) -> Callable[[], None]:
    def step() -> None:
        score(model, batch).sum().backward()
        model.zero_grad()

    return step


def trees(rounds: int) -> dict[str, Any]:
    """Four layers of SmolLM2-135M with a head of 4,096 tokens, which is about the head's share of an 8B model."""
    model = load_language_model(checkpoint.locate("HuggingFaceTB/SmolLM2-135M"), dtype=torch.float32)
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:4], 4
    model.resize_token_embeddings(4096)
    model.train()
    given, result = list[int](), {}
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: given.append(args[0].numel()))
    shapes = {
        "groups_of_8": (groups(1, 8, 1024, 128, 4096), 1024 + 8 * 128, 3.5),
        "nothing_shared": (groups(4, 1, 1024, 128, 4096), 4 * 1152, 0.9),
    }
    for name, (samples, distinct, target) in shapes.items():
        steps = {
            make.__name__: _step(model, make(samples)) for make in (tree_batch, packed_batch, padded_batch)
        }
        seconds = interleave({kind: _cpu_s(step) for kind, step in steps.items()}, rounds)
        steps["tree_batch"]()
        result[name] = {
            "tokens_over_the_trees": judged({"median": given[-1] / distinct}, at_most=1),
            "packed_over_tree": ratio(seconds["packed_batch"], seconds["tree_batch"], at_least=target),
            "padded_over_tree": ratio(seconds["padded_batch"], seconds["tree_batch"]),
            "peak_mb": {kind: _peak_mb(step) for kind, step in steps.items()},
        }
    model.gradient_checkpointing_enable()
    long = groups(1, 8, 10_240, 1280, 4096)  # a packed batch's mask alone would take 34 GB
    seconds_of = {}
    for kind, batches in {"tree": [tree_batch(long)], "one_sample": [padded_batch(long[:1])]}.items():
        began = time.process_time()
        peak = _peak_mb(_step(model, batches[0]))
        seconds_of[kind] = time.process_time() - began
        result.setdefault("ten_times", {})[f"{kind}_peak_mb"] = peak
    result["ten_times"]["one_by_one_over_tree"] = round(8 * seconds_of["one_sample"] / seconds_of["tree"], 2)
    return result


def _from_whole_logits(model: Any, batch: Batch) -> torch.Tensor:
    logits, ids = model(batch.input_ids, use_cache=False).logits[0, :-1], batch.input_ids[0, 1:]
    pieces = zip(logits.split(1024), ids.split(1024), strict=True)
    return -torch.cat([torch.nn.functional.cross_entropy(*each, reduction="none") for each in pieces])


def _from_layers_alone(model: Any, batch: Batch) -> torch.Tensor:
    given = {"position_ids": batch.position_ids, "attention_mask": batch.attention_mask, "use_cache": False}
    return model.model(batch.input_ids, **given).last_hidden_state


def logprobs(rounds: int) -> dict[str, Any]:
    """Two narrow layers under a vocabulary of 150,000, so that the head is all of the cost."""
    result: dict[str, Any] = {}
    for kind, settings in {"llama": {}, "gemma3_text": {"final_logit_softcapping": 30.0}}.items():
        model = make_model(0, kind, vocab_size=VOCAB, max_position_embeddings=4096, **settings)
        usual, large = (padded_batch(groups(count, 1, 1, 3072)) for count in (1, 10))
        ours, theirs = _step(model, usual), _step(model, usual, _from_whole_logits)
        result[kind] = {
            "over_whole_logits": _race(ours, theirs, min(rounds, 3), at_most=1),
            "peak_mb": judged({"median": _peak_mb(ours)}, at_most=600),
            "whole_logits_peak_mb": _peak_mb(theirs),
            "ten_times_peak_mb": _peak_mb(_step(model, large)),
            "ten_times_layers_alone_peak_mb": _peak_mb(_step(model, large, _from_layers_alone)),
        }
    return result


def _numpy_batch(samples: list[dict[str, Any]]) -> list[Any]:
    """As many columns as a packed batch has, of the same types, from arrays that are ready."""
    prompts, counts = (
        np.array([len(each[name]) for each in samples]) for name in ("prompt_ids", "token_ids")
    )
    blank, lengths = np.zeros(prompts.max(), np.int8), prompts + counts

    def column(name: str, dtype: Any) -> Any:
        parts = [part for each in samples for part in (blank[: len(each["prompt_ids"])], each[name])]
        return np.concatenate(parts, dtype=dtype, casting="unsafe")

    ids = np.concatenate(
        [each[name] for each in samples for name in ("prompt_ids", "token_ids")], dtype=np.int64
    )
    sampled = {"logprobs": "f4", "untruncated_logprobs": "f4", "versions": "i8", "loss_mask": "?"}
    by_sample = [
        np.repeat(np.arange(len(samples)).astype(dtype), lengths) for dtype in ("i8", "i8", "f4", "?")
    ]
    positions = np.concatenate([np.arange(length) for length in lengths])
    return [ids, positions, *(column(*each) for each in sampled.items()), *by_sample]


def trajectories(rounds: int) -> dict[str, Any]:
    return {
        "usual": _trajectories(groups(32, 16, 1000, 3000), rounds),
        "ten_times": _trajectories(groups(40, 16, 8000, 24_000), min(rounds, 3)),
        "short": _trajectories(groups(512, 16, 64, 192), rounds),
    }


def _trajectories(samples: list[Trajectory], rounds: int) -> dict[str, Any]:
    arrays = [{name: np.array(each.as_array(name)) for name in NUMBER_FIELDS} for each in samples]
    tokens = sum(len(each["prompt_ids"]) + len(each["token_ids"]) for each in arrays)
    with tempfile.TemporaryDirectory() as folder:
        save_trajectories(
            Path(folder, "run.parquet"), samples[:1]
        )  # pyarrow imports pandas at its first call
        save_s = _cpu_s(lambda: save_trajectories(Path(folder, "run.parquet"), samples))()
        path = Path(folder, "run.parquet")
        table = pq.read_table(path)
        write_s = _cpu_s(lambda: pq.write_table(table, Path(folder, "copy"), compression="zstd"))()
        table = None
        tracemalloc.start()
        loaded = load_trajectories(path)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        del loaded
        return {
            "tokens": tokens,
            "bytes_a_token": judged({"median": round(held / tokens, 1)}, at_most=24),
            "packed_batch": _race(
                lambda: packed_batch(samples), lambda: _numpy_batch(arrays), rounds, at_most=2
            ),
            "tree_micro_batches": _race(
                lambda: [len(each.input_ids) for each in micro_batches(samples, 65_536, tree_batch)],
                lambda: _numpy_batch(arrays),
                rounds,
            ),
            "pickle": _race(
                lambda: pickle.loads(pickle.dumps(samples)),
                lambda: pickle.loads(pickle.dumps(arrays)),
                rounds,
                at_most=2,
            ),
            "load": _race(lambda: load_trajectories(path), lambda: pq.read_table(path), rounds, at_most=2),
            "save_over_pyarrow": round(save_s / write_s, 2),
            "peak_mb": {
                "load": _peak_mb(lambda: load_trajectories(path)),
                "packed_batch": _peak_mb(lambda: packed_batch(samples)),
            },
        }


def _routed_episode(client: RolloutClient, turns: int) -> dict[str, float]:
    """The client's CPU time, and the rows of experts that it was sent and that it keeps for each position."""
    take, sent = Sample._take_routing, list[int]()

    def counting(sample: Sample, note: Any, count: int) -> None:
        sent.extend(map(len, note["routed"][1:]))
        take(sample, note, count)

    episode, began = client.episode(_rng.integers(4, 250, 200).tolist()), time.process_time()
    with mock.patch.object(Sample, "_take_routing", counting):
        for _ in range(turns):
            episode.generate(Sampling(max_tokens=1))
            episode.observe(_rng.integers(4, 250, 7).tolist())
    whole = episode.trajectory()
    assert whole.routed_experts is not None
    size, changed = whole.routed_experts.nbytes, sum(change.experts.nbytes for change in whole.rerouted)
    return {"cpu_s": time.process_time() - began, "sent": sum(sent) / size, "kept": 1 + changed / size}


def routing() -> dict[str, Any]:
    """On a real engine, whose two layers send each token to 96 experts: a row has half a 30B model's bytes."""
    shape = {"num_experts": 128, "num_experts_per_tok": 96, "moe_intermediate_size": 32}
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, 0, "qwen3_moe", max_position_embeddings=16_384, **shape)
        with RolloutService.start(ServiceConfig(model=folder, device="cpu", cpu_threads=1)) as service:
            client, runs = service.client(), {}
            _routed_episode(client, 2)
            for turns in (200, 2000):
                peak = _peak_mb(lambda turns=turns: runs.update({turns: _routed_episode(client, turns)}), 0.1)
                runs[turns]["peak_mb"] = peak
    growth = {name: round(runs[2000][name] / runs[200][name], 2) for name in ("cpu_s", "sent")}
    return {
        **{
            f"{turns}_turns": {name: round(value, 2) for name, value in run.items()}
            for turns, run in runs.items()
        },
        "cpu_for_each_turn_2000_over_200": judged({"median": growth["cpu_s"] / 10}, at_most=1.5),
        "sent_for_each_position_2000_over_200": judged({"median": growth["sent"]}, at_most=1.5),
    }


def images() -> dict[str, Any]:
    result = {}
    for name, count in {"usual": 8, "ten_times": 80}.items():
        samples = groups(count, 16, 300, 200)
        for group in range(count):
            image = Image(0, 1, 0, _rng.bytes(500_000), "{}")
            for sample in samples[group * 16 : group * 16 + 16]:
                sample.images = [image]
        with tempfile.TemporaryDirectory() as folder:
            save_trajectories(path := Path(folder, "run.parquet"), samples)
            result[name] = judged({"median": round(path.stat().st_size / count / 500_000, 2)}, at_most=1.25)
    return result
