"""A table as people save it gives the clean table's rows, or a message whose advice works."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.errors import InputError
from rollout.prompts.files import read_prompts

CHAT = [{"role": "user", "content": "Hi"}]
PROMPTS = ["  def f():", 'One, "two";\nthree ', "Où?"]
TABLE = [["id", "prompt", "answer"], *([str(i), prompt, " 4"] for i, prompt in enumerate(PROMPTS))]
CLEAN = [(prompt, {"id": str(i), "answer": " 4"}) for i, prompt in enumerate(PROMPTS)]
FORMS = [
    ("a.csv", ",", "utf-8"),
    ("a.csv", ";", "utf-8-sig"),
    ("a.tsv", "\t", "utf-8"),
    ("a.txt", "\t", "utf-16"),
]


def saved(rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, text, key=None, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [(row.prompt, row.metadata) for row in read_prompts(tmp_path / name, key)]

    return read


@pytest.mark.parametrize(("name", "delimiter", "encoding"), FORMS)
@pytest.mark.parametrize(
    "above",
    [
        [],
        [["Maths, week 3"]],
        [["Maths, week 3", "", ""], ["", "", ""], ["Exported", "2024-01-02", ""]],
        [["", "Input", "Reference"]],
        [["Input", "Input", "Reference"]],
        [["Prompt"]],
        [["Prompt", "", "Reference"]],
        [["Set A"], ["", "Text", ""]],
    ],
)
def test_titles_and_bands_above_the_header_are_skipped(read, above, name, delimiter, encoding):
    assert read(name, saved(above + TABLE, delimiter), encoding=encoding) == CLEAN
    renamed = [*above, ["id", "question", "answer"], *TABLE[1:]]
    assert read(name, saved(renamed, delimiter), "question", encoding) == CLEAN
    with pytest.raises(InputError, match=r"question.*--key|--key.*question"):
        read(name, saved(renamed, delimiter), encoding=encoding)


@pytest.mark.parametrize(
    ("text", "advice", "key", "prompts"),
    [
        ("question,kind\nHi,text\nBye,maths\n", r"only \['question', 'kind'\]", "question", ["Hi", "Bye"]),
        (",question,kind\n0,Hi,text\n", "only .*question", "question", ["Hi"]),
        (
            "Exported,today\nprompt,answer\nHi,4\n",
            "line 2 is the header, give --key prompt",
            "prompt",
            ["Hi"],
        ),
        ("Prompt,Answer\ntext,gold\nHi,4\n", r"among \['text', 'gold'\]", "text", ["Hi"]),
        ("Prompt,Answer\ntext,gold\nHi,4\n", "Give --key Prompt if", "Prompt", ["text", "Hi"]),
        ("prompt,,kind\nHi,a,b\n", "Give --key prompt if", "prompt", ["Hi"]),
    ],
)
def test_a_header_in_doubt_is_refused_with_advice_that_works(read, text, advice, key, prompts):
    with pytest.raises(InputError, match=advice):
        read("a.csv", text)
    assert [prompt for prompt, _ in read("a.csv", text, key)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        ("a.csv", "prompt,kind\nHi,text\nBye,prompt\n", ["Hi", "Bye"]),
        ("a.csv", ",prompt,kind\na,Hi,text\n", ["Hi"]),
        ("a.csv", "prompt,answer\na;text;b;c,4\n", ["a;text;b;c"]),
        ("a.csv", "prompt,answer\nHi,4\n\ufeffprompt,answer\nBye,5\n", ["Hi", "Bye"]),
        ("a.csv", "sep=;\nid;prompt\n1;Hi, you\n", ["Hi, you"]),
        ("a.txt", 'prompt\n"Hi, ""you""\nthere"\nBye\n', ['Hi, "you"\nthere', "Bye"]),
        ("a.txt", "Set A\nid,prompt\n1,Hi\n", ["Hi"]),
        ("a.txt", "Text, audio or video?\nBye, you\n", ["Text, audio or video?", "Bye, you"]),
        ("a.txt", "\tif a:\n\tif b:\nc\td\n", ["\tif a:", "\tif b:", "c\td"]),
        ("a.txt", '"Hi," she said\n"Bye"\n', ['"Hi," she said', '"Bye"']),
        ("a.txt", json.dumps(CHAT), [CHAT]),
    ],
)
def test_data_is_not_taken_for_a_header_nor_prose_for_a_table(read, name, text, prompts):
    assert [prompt for prompt, _ in read(name, text)] == prompts


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "2 + 2?\t4\n3 + 3?\t6\n", "line 1: .*needs a header row"),
        ("a.txt", 'Hi\n"Bye, ""you"""\n', "line 2: it is quoted like a spreadsheet's cell"),
        ("a.csv", "prompt\nHi\nprompt\nBye\n", "line 3: it repeats the header"),
        ("a.csv", "id, prompt\n1, Hi\n2,     return\n", "line 3: .*Put the cell in quotes"),
        ("a.csv", "prompt,a,a\nHi,1,2\n", "line 1: two columns are named 'a'"),
        ("a.csv", saved([["prompt"], [json.dumps(CHAT)[:-4]]]), "line 2: 'prompt' is no whole list"),
        ("a.csv", "", "has no prompts"),
    ],
)
def test_what_can_be_read_in_two_ways_is_refused(read, name, text, cause):
    with pytest.raises(InputError, match=cause):
        read(name, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('prompt,"answer, short"\n  Hi, 4\n', ("  Hi", {"answer, short": " 4"})),
        ("prompt, answer\n  Hi, 4\n", ("  Hi", {"answer": "4"})),
        ('id, prompt\n1, "  Hi, you"\n', ("  Hi, you", {"id": "1"})),
        ('id,prompt\n1, "Hi, you"\n', ("Hi, you", {"id": "1"})),
        ("name, prompt , x\n1,    Hi     , 2\n", ("Hi", {"name": "1", "x": "2"})),
    ],
)
def test_a_cell_keeps_its_spaces_unless_its_columns_name_is_padded(read, text, expected):
    assert read("a.csv", text) == [expected]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_is_a_chat_only_if_all_of_it_is_one(read, spell):
    named = [{"name": "Al", "content": "Hi", "role": "user"}]
    texts = [f"{spell(CHAT)} is what format?", spell([{"value": 3}]), "[1, 2]"]
    rows = [["prompt", "note"], *([cell, '[{"role": cut'] for cell in [spell(named), *texts])]
    assert read("a.csv", saved(rows)) == [(prompt, {"note": '[{"role": cut'}) for prompt in [named, *texts]]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.tuples(*[st.text(' ",;\t\na') for _ in range(3)]), min_size=1, max_size=4),
    st.sampled_from(FORMS),
)
def test_any_cells_come_back_exactly(tmp_path_factory, rows, form):
    name, delimiter, encoding = form
    rows = [(before, f"{prompt}?{prompt}", after) for before, prompt, after in rows]
    path = tmp_path_factory.getbasetemp() / name
    path.write_bytes(saved([["a", "prompt", "b"], *rows], delimiter).encode(encoding))
    assert [(row.metadata["a"], row.prompt, row.metadata["b"]) for row in read_prompts(path)] == rows


def test_a_key_with_dots_reaches_a_nested_prompt(read, tmp_path):
    row = {"task": {"turns": [{"ask": CHAT, "gold": "4"}]}, "id": "7"}
    expected = [(CHAT, {"task": {"turns": [{"gold": "4"}]}, "id": "7"})]
    assert read("a.jsonl", json.dumps(row), "task.turns.0.ask") == expected
    assert read("a.csv", saved([list(row), [repr(row["task"]), 7]]), "task.turns.0.ask") == expected
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert [each[1:] for each in read_prompts(tmp_path / "a.parquet", "task.turns.0.ask")] == expected
    assert read("a.jsonl", '{"a.b": "flat", "a": {"b": "nested"}}', "a.b")[0][0] == "flat"


@pytest.mark.parametrize("key", [None, "task", "task.typo"])
def test_a_nested_prompts_key_is_offered(read, key):
    with pytest.raises(InputError, match=r"\['task.question'\].*--key"):
        read("a.jsonl", '{"task": {"question": "Hi"}}', key)
