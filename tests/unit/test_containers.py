"""Whatever container or file holds prompts gives the same ids as the plain Python that was put into it."""

import dataclasses
import gzip
import io
import json

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from rollout import (
    ConfigError,
    InputError,
    Sampling,
    ServiceConfig,
    Trajectory,
    load_trajectories,
    save_trajectories,
)
from rollout.common.token_set import TokenSet
from rollout.prompts.files import read_prompts
from rollout.prompts.rows import as_batch, items_of
from tests.unit.test_templates import TOOLS, USER, codec_of


def chat(**arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        *USER,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "Sunny"},
    ]


COUNTER = {
    "name": "count",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}},
}
ROWS = [
    {"prompt": chat(days=3, ratio=0.5), "tools": TOOLS, "answer": "a", "sampling": {"top_k": 5}},
    {
        "prompt": chat(city="Oslo"),
        "tools": [{"type": "function", "function": COUNTER}],
        "answer": "b",
        "sampling": {"n": 2},
    },
    {"prompt": USER, "tools": None, "answer": "c", "sampling": None},
]


def through_pandas(rows):
    pd.DataFrame(rows).to_parquet(file := io.BytesIO())
    return pd.read_parquet(file)


TABLES = {
    "DataFrame": pd.DataFrame,
    "DataFrame from Parquet": through_pandas,
    "its rows": lambda rows: [row for _, row in through_pandas(rows).iterrows()],
    "Arrow": pa.Table.from_pylist,
    "Dataset": datasets.Dataset.from_list,
    "a Dataset's slice": lambda rows: datasets.Dataset.from_list(rows)[:],
    "generator": iter,
}
COLUMNS = {
    "Series": pd.Series,
    "Series from Parquet": lambda items: through_pandas({"prompt": items})["prompt"],
    "Arrow": pa.array,
    "Arrow's scalars": lambda items: list(pa.array(items)),
    "Dataset": lambda items: datasets.Dataset.from_dict({"prompt": items})["prompt"],
    "tuple": tuple,
}


def prepared(items):
    requests = [codec_of("qwen3").prepare(0, item, Sampling(), 0) for item in items]
    assert [request.error for request in requests] == [None] * len(requests)
    return [(each.prompt_ids, each.sampling, each.metadata.get("answer")) for each in requests]


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("read", [as_batch, items_of])
def test_a_table_gives_its_rows(kind, read):
    assert prepared(read(TABLES[kind](ROWS))) == prepared(ROWS)


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("items", [["One", "Two"], [[5, 6], [7]], [row["prompt"] for row in ROWS]], ids=str)
def test_a_column_gives_its_prompts(kind, items):
    assert prepared(as_batch(COLUMNS[kind](items))) == prepared(items)


@pytest.mark.parametrize(
    "make", [np.array, torch.tensor, pa.array, pd.Series, lambda ids: list(np.array(ids))]
)
def test_one_prompt_of_ids_is_a_batch_of_one(make):
    assert prepared(as_batch(make([5, 6]))) == prepared([[5, 6]]) == prepared([make([5, 6])])


def test_one_row_is_a_batch_of_one_and_a_tokenizers_padding_is_left_out():
    assert (
        prepared(as_batch(ROWS[0])) == prepared(as_batch(through_pandas(ROWS).iloc[0])) == prepared(ROWS[:1])
    )
    padded = {"input_ids": torch.tensor([[0, 5], [6, 7]]), "attention_mask": torch.tensor([[0, 1], [1, 1]])}
    assert prepared(as_batch(padded)) == prepared([[5], [6, 7]])
    assert (
        "a row needs the key 'prompt'"
        in codec_of("qwen3").prepare(0, {"question": "Hi"}, Sampling(), 0).error
    )


def test_a_null_argument_of_plain_python_is_kept():
    messages = chat(city=None)
    messages[1]["refusal"] = None
    ((ids, _, _),) = prepared([messages])
    assert '{"city": null}' in codec_of("qwen3").backend.decode(ids)


def test_other_forms_of_a_tool_call_give_the_same_ids():
    user, _, result = expected = chat(a=1)
    forms = [
        {"tool_calls": [{"name": "weather", "args": {"a": 1}, "type": "tool_call"}]},
        {"tool_calls": [{"name": "weather", "parameters": {"a": 1}}]},
        {"function_call": {"name": "weather", "arguments": '{"a": 1}'}},
    ]
    assert prepared([user, {"role": "assistant"} | form, result] for form in forms) == prepared(
        [expected] * 3
    )
    stored = through_pandas({"prompt": [expected, chat(b="x")]})["prompt"][0]
    assert prepared([[*stored[:2], result]]) == prepared([expected])


def test_ordinary_tables_are_not_misread():
    assert prepared(as_batch(pd.DataFrame([{"text": "Hi", "id": "x"}]).iloc[0])) == prepared(["Hi"])
    assert prepared(as_batch([{"messages": USER, "role": "nurse"}] * 2)) == prepared([USER] * 2)
    assert prepared(as_batch(pd.DataFrame([{"prompt": "Hi"}, {"messages": USER}]))) == prepared(["Hi", USER])
    assert prepared(as_batch(datasets.Dataset.from_list(ROWS).with_format("pandas"))) == prepared(ROWS)
    labels = [
        {"prompt": "Hi", "sampling": "hard", "tools": "none"},
        {"prompt": "weather clock", "tools": TOOLS},
    ]
    assert prepared(labels) == prepared(["Hi", "weather clock"])
    loader = torch.utils.data.DataLoader([{"input_ids": [5, 6, 7]}] * 2, batch_size=2)
    with pytest.raises(InputError, match="collate_fn=list"):
        as_batch(next(iter(loader)))


def test_sampling_takes_numpy_and_torch_values_exactly():
    given = Sampling(
        seed=np.int64(2**62 + 1),
        stop=np.array(["a", "b"]),
        stop_token_ids=torch.tensor([1, 2]),
        choice=pd.Series(["x"]),
        logit_bias={np.int64(3): np.float32(0.5)},
    )
    assert given == Sampling(
        seed=2**62 + 1, stop=["a", "b"], stop_token_ids=[1, 2], choice=["x"], logit_bias={3: 0.5}
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"temperature": 2.5}, "less than or equal to 2"),
        ({"min_tokens": 300}, "above max_tokens 256"),
        ({"presence_penalty": 3}, "presence_penalty"),
        ({"allowed_token_ids": range(1025)}, "at most 1024"),
        ({"thinking_budget": 1, "regex": "a"}, "thinking_budget cannot go with regex"),
        ({"bad_words": ["a"]}, "'bad_words' is unsupported"),
        ({"prompt_logprobs": 1}, "unsupported: use `client.score`"),
    ],
)
def test_sampling_refuses_what_an_engine_would(values, cause):
    with pytest.raises(ConfigError, match=cause):
        Sampling(**values)


def test_a_file_keeps_metadata_and_the_details_of_each_token(tmp_path):
    kept = TokenSet(np.array([[0, 0b110], [2, 1 << 31]], "<u4").tobytes())
    assert kept == {1, 2, 95} and 95 in kept
    sampling = Sampling(logit_bias={2: 1.0}, top_logprobs=2).model_copy(update={"temperature": 2.5})
    details = {"untruncated_logprobs": [-2.0], "top_logprobs": [{9: -0.5, 2: -2.0}], "kept_ids": [kept]}
    sample = Trajectory([1], [2], [-1.0], [0], sampling=sampling, metadata={"a": {"b": [1, None]}}, **details)
    odd = dataclasses.replace(sample, metadata={"array": np.arange(2), "set": {(1, 2): 3}, "type": int})
    save_trajectories(tmp_path / "run.parquet", [sample, odd])
    first, second = load_trajectories(tmp_path / "run.parquet")
    assert first == sample and list(first.top_logprobs[0]) == [9, 2]
    assert second.metadata["array"] == [0, 1] and set(second.metadata) == set(odd.metadata)


def rows_in(path):
    return prepared([row.metadata | {"prompt": row.prompt} for row in read_prompts(path)])


def test_parquet_and_gzip_keep_a_rows_other_fields(tmp_path):
    pd.DataFrame(ROWS, index=[7, 8, 3]).to_parquet(tmp_path / "verl.parquet")
    (tmp_path / "rows.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode()))
    assert rows_in(tmp_path / "verl.parquet") == rows_in(tmp_path / "rows.jsonl.gz") == prepared(ROWS)
    assert set(read_prompts(tmp_path / "verl.parquet")[0].metadata) == {"tools", "answer", "sampling"}
    (tmp_path / "cut.jsonl.gz").write_bytes((tmp_path / "rows.jsonl.gz").read_bytes()[:-20])
    with pytest.raises(InputError, match="cannot read"):
        read_prompts(tmp_path / "cut.jsonl.gz")


def test_sharegpt_rows_are_chats(tmp_path):
    turns = [("system", "Be brief"), ("human", "Hi"), ("gpt", "Hello"), ("human", "Bye")]
    row = {"id": 1, "conversations": [{"from": speaker, "value": text} for speaker, text in turns]}
    (tmp_path / "a.json").write_text(json.dumps([row]))
    roles = ["system", "user", "assistant", "user"]
    expected = prepared(
        [[{"role": role, "content": text} for role, (_, text) in zip(roles, turns, strict=True)]]
    )
    assert rows_in(tmp_path / "a.json") == prepared([row]) == expected
    (tmp_path / "a.json").write_text(
        json.dumps([row := {"system": "Be brief", "conversations": row["conversations"][1:]}])
    )
    assert rows_in(tmp_path / "a.json") == prepared([row]) == expected


@pytest.mark.parametrize(
    "options", [{}, {"sep": ";", "encoding": "utf-8-sig", "lineterminator": "\r\n"}, {"sep": "\t"}]
)
def test_csv_as_pandas_and_spreadsheets_write_it(tmp_path, options):
    rows = [{"prompt": each, "answer": "007"} for each in ('One, "two";\nthree', "NA", "[1, 2]", USER)]
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", **options)
    assert rows_in(tmp_path / "a.csv") == prepared(rows)


def test_csv_typed_with_spaces_after_the_commas(tmp_path):
    (tmp_path / "a.csv").write_text('answer, Prompt\n4, "Two, and two"\n')
    assert rows_in(tmp_path / "a.csv") == prepared([{"prompt": "Two, and two", "answer": "4"}])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prompt,answer\nHi, you,4\n", "line 2: it has 3 cells under 2 names"),
        ('prompt\nHi\n"Open\nBye\n', "line 3: not valid CSV"),
        ("question,answer\nHi,4\n", "line 1: it has no field prompt"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_the_line(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "a.csv")


def test_a_configs_numbers_and_paths_mean_what_they_do_in_yaml_1_2_and_a_shell(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("DISK", "/data")
    (tmp_path / "a.yaml").write_text(
        "model: ~/policy\nmax_model_len: 0100\nlimits: {max_pending: 1e6}\nsync: {keep_dir: $DISK/kept, rolling: yes}\n"
        "engine_args: {kv_cache_memory_bytes: 2e9, enforce_eager: yes, hf_overrides: {eps: 1e-6, at: 1:30}}"
    )
    config = ServiceConfig.load("~/a.yaml")
    assert (config.model, config.sync.keep_dir) == (f"{tmp_path}/policy", "/data/kept")
    assert (config.max_model_len, config.limits.max_pending, config.sync.rolling) == (100, 10**6, True)
    assert repr(list(config.engine_args.values())) == "[2000000000, True, {'eps': 1e-06, 'at': '1:30'}]"
    with pytest.raises(ConfigError, match="variable NOWHERE is not set"):
        config.replace(model="$NOWHERE/policy")


def test_an_iterable_dataset_keeps_the_order_of_its_epoch():
    rows = datasets.Dataset.from_dict({"prompt": list("abcdefgh")}).to_iterable_dataset().shuffle(seed=0)
    first = list(items_of(rows))
    rows.set_epoch(1)
    assert list(items_of(rows)) == list(rows) != first
