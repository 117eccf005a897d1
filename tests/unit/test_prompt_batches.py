"""Prompts that are tokenised together, against the same ones one at a time."""

import dataclasses
import random

import pytest

from rollout import Sampling
from rollout.prompts import batch
from rollout.prompts.batch import prepare_in_parts
from rollout.prompts.rows import Options
from tests.unit.test_templates import codec_of

SAMPLING, OPTIONS = Sampling(n=2), Options()


def item_of(rng):
    text = "".join(rng.choices("ab é\n", k=rng.choice([1, 30, 400])))
    chat = [{"role": "user", "content": text}]
    good = [text, "<bos>" + text, chat, [5, 6], {"messages": chat, "sampling": {"n": 3}, "answer": 4}]
    bad = ["", "\udce9", [{"role": "user"}], [10**6], {"prompt": text, "sampling": {"n": 0}}, 1.5]
    return rng.choice(bad if rng.random() < 0.1 else good)


def begun(codec, items):
    return (codec.begin(index, item, SAMPLING, 7, OPTIONS) for index, item in enumerate(items))


@pytest.mark.parametrize("seed", range(8))
def test_a_batch_gives_each_row_the_request_that_it_would_get_alone(monkeypatch, seed):
    monkeypatch.setattr(batch, "_FIRST_CHARS", 100)
    monkeypatch.setattr(batch, "_MOST_CHARS", 2000)
    rng, codec = random.Random(seed), codec_of("qwen2_5")
    items = [item_of(rng) for _ in range(120)]
    parts = list(prepare_in_parts(codec, begun(codec, items), OPTIONS))
    alone = [codec.prepare(index, item, SAMPLING, 7) for index, item in enumerate(items)]
    assert [dataclasses.astuple(each) for part in parts for each in part] == list(
        map(dataclasses.astuple, alone)
    )
    assert len(parts) > 3 and 0 < sum(each.is_invalid for each in alone) < 30


def test_the_first_part_comes_before_the_rest_are_read_and_texts_go_to_the_tokenizer_together(monkeypatch):
    codec, source = codec_of("qwen2_5"), (f"{number} " * 2000 for number in range(100, 200))
    monkeypatch.setattr(batch, "_MOST_READ_S", 60)
    monkeypatch.setattr(codec, "_encode_prompt", None)  # which takes one at a time
    parts = prepare_in_parts(codec, begun(codec, source), OPTIONS)
    first = next(parts)
    assert len(first) == 5 and next(source).startswith("105 ")
    assert [len(each.prompt_ids) for part in [first, *parts] for each in part] == [8001] * 99


def test_equal_prompts_in_a_row_are_tokenised_once_and_share_no_list():
    codec = codec_of("qwen2_5")
    before = codec._encode_prompt.cache_info().misses
    first, second = (codec.prepare(0, "one task of a group", SAMPLING, 0).prompt_ids for _ in range(2))
    assert first == second and first is not second and codec._encode_prompt.cache_info().misses == before + 1
