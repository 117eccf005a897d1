import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.errors import InputError
from rollout.prompts.files import read_prompts

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]
ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: ("\ufeff" + text).encode("utf-16-le"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, key=None):
        path = tmp_path / name
        if isinstance(content, list):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row[:2] for row in read_prompts(path, key)]

    return read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(read, encoding, newline):
    def saved(lines):
        return ENCODINGS[encoding](newline.join(lines))

    text = saved(["", "Café 東京 ", " \t", "one\u2028line", "42", ""])
    assert read("a.txt", text) == [("line 2", "Café 東京 "), ("line 4", "one\u2028line"), ("line 5", "42")]
    rows = saved(['"Café"', "", '{"text": "b"}'])
    assert read("a.jsonl", rows) == [("line 1", "Café"), ("line 3", "b")]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ("hi", "hi"),
        ([1, 0, 7], [1, 0, 7]),
        (CHAT, CHAT),
        ({"prompt": "hi", "answer": 4}, "hi"),
        ({"prompt": CHAT}, CHAT),
        ({"text": "hi", "messages": None}, "hi"),
        ({"messages": CHAT}, CHAT),
        ({"prompt_ids": [5]}, [5]),
    ],
)
def test_each_shape_of_row(read, row, prompt):
    assert read("a.jsonl", json.dumps(row)) == [("line 1", prompt)]
    assert read("a.json", json.dumps(row, indent=2)) == [("item 1", prompt)]
    assert read("b.json", json.dumps([row, row], indent=2)) == [("item 1", prompt), ("item 2", prompt)]
    if isinstance(row, dict):
        assert read("a.parquet", [row]) == read("no-suffix", [row]) == [("row 1", prompt)]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl.txt", "a", "A.JSONL"])
def test_json_lines_under_another_name_are_not_taken_for_text(read, name):
    assert read(name, '{"prompt": "a"}\n\ufeff{"prompt": "b"}\n') == [("line 1", "a"), ("line 2", "b")]


def test_a_key_chooses_the_field(read):
    row = {"prompt": "a", "messages": CHAT, "question": "q"}
    assert read("a.jsonl", json.dumps(row), "messages") == [("line 1", CHAT)]
    assert read("a.parquet", [row], "question") == [("row 1", "q")]


def test_parquet_adds_no_fields_to_messages(read):
    chat = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b", "name": "add"}]
    assert read("a.parquet", [{"messages": chat}]) == [("row 1", chat)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("42", "not 42"),
        ('{"prompt": null}', "not null"),
        ('""', "empty"),
        ("[]", "empty"),
        ("[1, true]", "True is neither"),
        ("[1, -2]", "-2 is neither"),
        ("[1.0]", "1.0 is neither"),
        ('["a", "b"]', "'a' is neither"),
        ('{"question": "a"}', r"only \['question'\].*--key"),
        ('{"prompt": "a", "text": "b"}', "both 'prompt' and 'text'"),
        ('{"prompt_ids": "1 2"}', "must be a list"),
        ('{"messages": [{"speaker": "human", "value": "a"}]}', "message 1 has no 'role'"),
        ('[{"role": "user"}]', "message 1 has no 'content'"),
        (r'"\ud83d"', "surrogate"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, line, cause):
    with pytest.raises(InputError, match=f"a.jsonl, line 3: .*{cause}"):
        read("a.jsonl", f'"fine"\r\n\r\n{line}\r\n"fine"')


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", " \n\n", "no prompts"),
        ("a.json", "", "no prompts"),
        ("a.txt", "one\ncafé\n".encode("cp1252"), "line 2: not valid utf-8"),
        ("a.txt", b"first\nb\0c", "line 2: a NUL"),
        ("a.xlsx", "prompt\nhi\n", "save it as text, JSON Lines, CSV or Parquet"),
        ("a.json", '[\n"a",\n"b" "c"]', "line 3: not valid JSON"),
        ("a.jsonl", "x\n" * 8, "line 1: .*line 5: .*and 3 more"),
        ("a.parquet", b"PAR1 cut short", "not a whole Parquet file"),
        ("a.parquet", [{"question": "a"}], r"only \['question'\]"),
        ("a.parquet", [{"prompt": "a"}, {"prompt": None}], "row 2: .*not null"),
    ],
)
def test_a_bad_file_is_explained(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.text(st.characters(codec="utf-8"), min_size=1), min_size=1, max_size=4), st.booleans())
def test_any_text_survives_json_lines(tmp_path_factory, prompts, escaped):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes("\n".join(json.dumps(prompt, ensure_ascii=escaped) for prompt in prompts).encode())
    assert [row.prompt for row in read_prompts(path)] == prompts
