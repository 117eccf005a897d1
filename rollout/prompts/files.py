"""Prompts from a text, JSON Lines, JSON, CSV or Parquet file, gzipped or not, each with the place that it came from."""

from __future__ import annotations

import ast
import contextlib
import functools
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollout.common.plain import KEYS
from rollout.errors import InputError, one_line
from rollout.prompts.chat import as_messages, is_chat, is_message, text_of
from rollout.prompts.rows import split
from rollout.prompts.tables import PromptTable, no_field
from rollout.types import Prompt

_LISTS = ("messages", "prompt_ids", "conversations", "input_ids")
_MOST_UNPACKED_BYTES = 8 << 30
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_OTHER_FORMATS = (".xlsx", ".xls", ".yaml", ".yml", ".arrow", ".zip", ".zst")
_NEWLINE = re.compile(r"\r\n|\r|\n")  # `splitlines` would also cut a prompt at U+2028 or a form feed
_MOST_NAMED = 5
_MOST_LIST_ENDS = 20


class Row(NamedTuple):
    """A prompt, and its place in the file."""

    where: str
    """Such as `line 3`, counted from 1."""
    prompt: Prompt
    metadata: dict[str, Any]
    """Its other fields."""


def read_prompts(path: str | os.PathLike[str], key: str | None = None) -> list[Row]:
    """Every prompt in the file, or an error that names the bad rows. `key` is the prompt's field, such as `a.b`."""
    rows, faults = [], []
    records, parse = _records(Path(path).expanduser(), key)
    for where, record in records:
        try:
            rows.append(Row(where, *_split(parse(record), key)))
        except InputError as error:
            faults.append(f"{where}: {error}")
    if faults:
        more = [f"and {len(faults) - _MOST_NAMED} more bad rows"] if len(faults) > _MOST_NAMED else []
        raise InputError(f"{path}, " + "; ".join(faults[:_MOST_NAMED] + more))
    if not rows:
        raise InputError(f"{path} has no prompts")
    return rows


def _records(path: Path, key: str | None) -> tuple[list[tuple[str, Any]], Callable[[Any], Any]]:
    """The file's rows with their places, and what turns one into a value."""
    zipped = path.suffix.lower() == ".gz"
    suffix = (path.with_suffix("") if zipped else path).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path} is a {suffix} file; save it as text, JSON Lines, CSV or Parquet")
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            if suffix in (".parquet", ".pq"):
                return list(_parquet_rows(path, file, key)), _as_is
            data = _unpacked(path, file) if zipped else file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or one_line(error)}"
        ) from None
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return list(_parquet_rows(path, io.BytesIO(data), key)), _as_is
    text = _decode(path, data)
    table_record = functools.partial(_table_record, key)
    if suffix in (".csv", ".tsv"):
        return _table_rows(path, PromptTable(text, key, "\t" if suffix == ".tsv" else ",")), table_record
    if suffix == ".json" and (items := _document(path, text)) is not None:
        return [(f"item {number}", item) for number, item in enumerate(items, 1)], _as_is
    # Files that were joined with `cat` have a BOM at each seam.
    lines = [(f"line {n}", line.lstrip("\ufeff")) for n, line in enumerate(_NEWLINE.split(text), 1)]
    lines = [(where, line) for where, line in lines if line.strip()]
    first = _parse_or_none(lines[0][1]) if lines else None
    if (
        suffix in _JSON_LINES
        or isinstance(first, dict)
        or (isinstance(first, list) and any(map(is_message, first)))
    ):
        return lines, _parse
    table = PromptTable(text, key, "\t")
    if table.is_in_plain_text() or (key is not None and first is None):
        return _table_rows(path, table), table_record
    if key is not None:
        return lines, _parse
    with _naming(path):
        table.check_unquoted()
    return lines, _as_is


def _unpacked(path: Path, file: Any) -> bytes:
    data = bytearray()
    while piece := file.read(1 << 24):
        data += piece
        if len(data) > _MOST_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to over {_MOST_UNPACKED_BYTES >> 30} GiB; split it")
    return bytes(data)


def _table_rows(path: Path, table: PromptTable) -> list[tuple[str, Any]]:
    with _naming(path):
        return [(f"line {line}", cells) for line, cells in table.rows()]


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _table_record(key: str | None, cells: dict[str, str] | InputError) -> dict[str, Any]:
    if isinstance(cells, InputError):
        raise cells
    return {name: _cell(name, cell, name == key if key else name in KEYS) for name, cell in cells.items()}


def _cell(name: str, cell: str, is_prompt: bool) -> Any:
    """A cell is text, unless all of it is a list of messages, or a list in a column of lists."""
    if name in KEYS and not cell:
        return None
    value = _literal(cell)
    if isinstance(value, list) and (
        name.lower() in (*_LISTS, "attention_mask") or any(map(is_message, value))
    ):
        return value
    if is_prompt and value is None and (name in _LISTS or _is_broken_chat(cell)):
        raise InputError(
            f"{name!r} is no whole list in JSON or Python; save the table as Parquet or JSON Lines, "
            "which tell text from messages"
        )
    return cell


def _literal(text: str) -> Any:
    """The list or mapping that `text` spells, as JSON or as the Python that pandas writes. None if there is none."""
    if not (text := text.strip()).startswith(("[", "{")):
        return None
    if (value := _parse_or_none(text)) is not None:
        return value
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    return None


def _is_broken_chat(cell: str) -> bool:
    """Whether it begins as a chat and is cut short or misspelt. A whole list with words after it is text."""
    if not (re.match(r"\s*\[\s*\{", cell) and re.search(r"""["'](role|content|from)["']\s*:""", cell)):
        return False
    ends = itertools.islice(re.finditer(r"\}\s*\]", cell), _MOST_LIST_ENDS)
    return not any(isinstance(_literal(cell[: end.end()]), list) for end in ends)


def _decode(path: Path, data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, errors="replace")
        line = len(_NEWLINE.split(before))
        raise InputError(f"{path}, line {line}: not valid {error.encoding}; save the file as UTF-8") from None
    if "\0" in text:
        line = len(_NEWLINE.split(text[: text.index("\0")]))
        raise InputError(f"{path}, line {line}: a NUL byte, so this is not a text file")
    return text


def _document(path: Path, text: str) -> list[Any] | None:
    """The rows of a file that is one JSON value. None for JSON Lines, which `datasets` also names `.json`."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" or not text.strip():
            return None
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({one_line(error)})") from None
    return value if isinstance(value, list) and not _is_one_prompt(value) else [value]


def _parquet_rows(path: Path, file: Any, key: str | None) -> Iterator[tuple[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file)
        names = parquet.schema_arrow.names
        rows = parquet.read([name for name in names if not name.startswith("__index_level_")]).to_pylist()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {one_line(error)}") from None
    if rows and not any(f"{key}.".startswith(f"{name}.") if key else name in KEYS for name in names):
        raise InputError(f"{path} has {no_field(_nested_names(rows[0]), key)}")
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _as_is(value: Any) -> Any:
    return value


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"not valid JSON ({error.msg}: column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({one_line(error)})") from None


def _parse_or_none(line: str) -> Any:
    try:
        return _parse(line)
    except InputError:
        return None


def _is_one_prompt(items: list[Any]) -> bool:
    return bool(items) and (type(items[0]) is int or is_message(items[0]))


def _nested_names(row: dict[str, Any], depth: int = 3) -> list[str]:
    """The keys that `--key` can name, such as `a.b`."""
    names = []
    for name, value in row.items():
        if isinstance(value, dict) and value and depth:
            names += [f"{name}.{inner}" for inner in _nested_names(value, depth - 1)]
        else:
            names.append(str(name))
    return names


def _take(value: Any, key: str) -> tuple[Any, Any]:
    """What `a.b` names inside `value`, and a copy of `value` without it. A number picks an item of a list.

    A name may itself have dots. Raises `KeyError` if there is no such thing.
    """
    if isinstance(value, str):
        value = _literal(value)
    if isinstance(value, list):
        found, rest = _take({str(index): item for index, item in enumerate(value)}, key)
        return found, list(rest.values())
    if isinstance(value, dict):
        if key in value:
            return value[key], {name: each for name, each in value.items() if name != key}
        for name in value:
            if key.startswith(f"{name}."):
                with contextlib.suppress(KeyError):
                    found, rest = _take(value[name], key.removeprefix(f"{name}."))
                    return found, value | {name: rest}
    raise KeyError(key)


def _split_nested(row: dict[str, Any], key: str) -> tuple[Prompt, dict[str, Any]]:
    try:
        prompt, metadata = _take(row, key)
    except KeyError:
        raise InputError(no_field(_nested_names(row), key)) from None
    return _prompt(prompt, key), metadata


def _split(value: Any, key: str | None) -> tuple[Prompt, dict[str, Any]]:
    if not isinstance(value, dict):
        return _prompt(value), {}
    if key and key not in value:
        return _split_nested(value, key)
    if not (present := [name for name in ([key] if key else KEYS) if name in value]):
        raise InputError(no_field(_nested_names(value), key))
    filled = [name for name in present if value[name] is not None]
    if len(rivals := [name for name in filled if name in KEYS[:4]]) > 1:
        raise InputError(f"it has both {rivals[0]!r} and {rivals[1]!r}; choose one with --key")
    name = (filled or present)[0]
    if name in _LISTS and not isinstance(value[name], list):
        raise InputError(f"{name!r} must be a list, not {_shown(value[name])}")
    metadata = {other: each for other, each in value.items() if other != name}
    # A mask or a system prompt beside it is part of the prompt.
    beside = {other: metadata[other] for other in ("attention_mask", "system") if other in metadata}
    return _prompt(split(beside | {name: value[name]})[0] if name in KEYS else value[name], name), metadata


def _prompt(value: Any, key: str | None = None) -> Prompt:
    if key and isinstance(value, dict) and value and not is_message(value):
        raise InputError(f"{key!r} holds {_nested_names({key: value})!s:.200}; name the prompt's with --key")
    if not isinstance(value, str | list):
        raise InputError(f"a prompt is text, chat messages or token ids, not {_shown(value)}")
    if not value:
        raise InputError("the prompt is empty")
    if isinstance(value, str):
        return _text(value)
    if is_chat(value):
        messages = as_messages(value, first_number=1)
        for message in messages:
            _text(text_of(message))
        return messages
    for token in value:
        if type(token) is not int or token < 0:
            raise InputError(f"a list holds chat messages or token ids, and {_shown(token)} is neither")
    return value


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text has half of a surrogate pair") from None
    return text


def _shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.40}"
