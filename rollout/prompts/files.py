"""Prompts from a text, JSON Lines, JSON or Parquet file, each with the place that it came from."""

from __future__ import annotations

import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollout.errors import InputError, one_line
from rollout.prompts.chat import check_messages, is_chat, is_message
from rollout.types import Prompt

KEYS = ("prompt", "text", "messages", "prompt_ids")
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".xls", ".yaml", ".yml", ".arrow", ".gz", ".zip", ".zst")
_NEWLINE = re.compile(r"\r\n|\r|\n")  # `splitlines` would also cut a prompt at U+2028 or a form feed
_MOST_NAMED = 5


class Row(NamedTuple):
    """A prompt, and its place in the file."""

    where: str
    """Such as `line 3`, counted from 1."""
    prompt: Prompt


def read_prompts(path: str | os.PathLike[str], key: str | None = None) -> list[Row]:
    """Every prompt in the file, or an error that names the bad rows. `key` is the prompt's field."""
    rows, faults = [], []
    records, parse = _records(Path(path), key)
    for where, record in records:
        try:
            rows.append(Row(where, _prompt(parse(record), key)))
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
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(f"{path} is a {suffix} file; save it as text, JSON Lines or Parquet")
    try:
        with path.open("rb") as file:
            if suffix in (".parquet", ".pq"):
                return list(_parquet_rows(path, file, key)), _as_is
            data = file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return list(_parquet_rows(path, io.BytesIO(data), key)), _as_is
    text = _decode(path, data)
    if suffix == ".json" and (items := _document(path, text)) is not None:
        return [(f"item {number}", item) for number, item in enumerate(items, 1)], _as_is
    # Files that were joined with `cat` have a BOM at each seam.
    lines = [(f"line {n}", line.lstrip("\ufeff")) for n, line in enumerate(_NEWLINE.split(text), 1)]
    lines = [(where, line) for where, line in lines if line.strip()]
    is_json = suffix in _JSON_LINES or key is not None or (lines and _is_object(lines[0][1]))
    return lines, _parse if is_json else _as_is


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
        if not (columns := [name for name in ([key] if key else KEYS) if name in names]):
            raise InputError(f"{path} has {_no_field(names, key)}")
        rows = parquet.read(columns).to_pylist()
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is not a whole Parquet file: {one_line(error)}") from None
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


def _is_object(line: str) -> bool:
    try:
        return isinstance(_parse(line), dict)
    except InputError:
        return False


def _is_one_prompt(items: list[Any]) -> bool:
    return bool(items) and (type(items[0]) is int or is_message(items[0]))


def _no_field(names: list[str], key: str | None) -> str:
    wanted = repr(key) if key else f"{', '.join(KEYS[:-1])} or {KEYS[-1]}"
    return f"no field {wanted}, only {names!s:.200}; name the prompt's with --key"


def _prompt(value: Any, key: str | None) -> Prompt:
    if isinstance(value, dict):
        if not (present := [name for name in ([key] if key else KEYS) if name in value]):
            raise InputError(_no_field(list(value), key))
        filled = [name for name in present if value[name] is not None]
        if len(filled) > 1:
            raise InputError(f"it has both {filled[0]!r} and {filled[1]!r}; choose one with --key")
        name = (filled or present)[0]
        value = value[name]
        if name in ("messages", "prompt_ids") and not isinstance(value, list):
            raise InputError(f"{name!r} must be a list, not {_shown(value)}")
    if not isinstance(value, str | list):
        raise InputError(f"a prompt is text, chat messages or token ids, not {_shown(value)}")
    if not value:
        raise InputError("the prompt is empty")
    if isinstance(value, str):
        return _text(value)
    if is_chat(value):
        messages = [_message(message) if isinstance(message, dict) else message for message in value]
        check_messages(messages, first_number=1)
        return messages
    for token in value:
        if type(token) is not int or token < 0:
            raise InputError(f"a list holds chat messages or token ids, and {_shown(token)} is neither")
    return value


def _message(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(message.get("content"), str):
        _text(message["content"])
    # Parquet gives each message every field that any has, and templates ask whether a field is there.
    return {name: value for name, value in message.items() if value is not None or name == "content"}


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the text has half of a surrogate pair") from None
    return text


def _shown(value: Any) -> str:
    return "null" if value is None else f"{value!r:.40}"
