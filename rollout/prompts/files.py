"""Prompts from a text, JSON Lines, JSON, CSV or Parquet file, gzipped or not, each with the place that it came from."""

from __future__ import annotations

import ast
import csv
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rollout.common.plain import KEYS
from rollout.errors import InputError, one_line
from rollout.prompts.chat import as_messages, is_chat, is_message, text_of
from rollout.prompts.rows import split
from rollout.types import Prompt

_LISTS = ("messages", "prompt_ids", "conversations", "input_ids")
_MOST_UNPACKED_BYTES = 8 << 30
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines", ".json")
_OTHER_FORMATS = (".xlsx", ".xls", ".yaml", ".yml", ".arrow", ".zip", ".zst")
_NEWLINE = re.compile(r"\r\n|\r|\n")  # `splitlines` would also cut a prompt at U+2028 or a form feed
_MOST_NAMED = 5


class Row(NamedTuple):
    """A prompt, and its place in the file."""

    where: str
    """Such as `line 3`, counted from 1."""
    prompt: Prompt
    metadata: dict[str, Any]
    """Its other fields."""


def read_prompts(path: str | os.PathLike[str], key: str | None = None) -> list[Row]:
    """Every prompt in the file, or an error that names the bad rows. `key` is the prompt's field."""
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
    if suffix in (".csv", ".tsv"):
        return list(_csv_rows(path, text, key, "\t" if suffix == ".tsv" else ",")), _csv_record
    if suffix == ".json" and (items := _document(path, text)) is not None:
        return [(f"item {number}", item) for number, item in enumerate(items, 1)], _as_is
    # Files that were joined with `cat` have a BOM at each seam.
    lines = [(f"line {n}", line.lstrip("\ufeff")) for n, line in enumerate(_NEWLINE.split(text), 1)]
    lines = [(where, line) for where, line in lines if line.strip()]
    is_json = suffix in _JSON_LINES or key is not None or (lines and _is_object(lines[0][1]))
    return lines, _parse if is_json else _as_is


def _unpacked(path: Path, file: Any) -> bytes:
    data = bytearray()
    while piece := file.read(1 << 24):
        data += piece
        if len(data) > _MOST_UNPACKED_BYTES:
            raise InputError(f"{path} unpacks to over {_MOST_UNPACKED_BYTES >> 30} GiB; split it")
    return bytes(data)


def _csv_rows(path: Path, text: str, key: str | None, usual: str) -> Iterator[tuple[str, Any]]:
    """Each row as its header and its cells. The delimiter is the one under which the header names the prompt."""
    csv.field_size_limit(sys.maxsize)
    first = list[str]()
    for delimiter in dict.fromkeys([usual, *",;\t"]):
        # Where the names are typed with a space after each delimiter, so are the cells.
        spaced, lines = f"{delimiter} " in _NEWLINE.split(text, 1)[0], io.StringIO(text, newline=None)
        reader, line = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced), 1
        header: list[str] = []
        try:
            for cells in reader:
                if header and any(map(str.strip, cells)):
                    yield f"line {line}", (header, cells)
                elif any(map(str.strip, cells)) and not (line == 1 and cells[0].startswith("sep=")):
                    names = [name.strip() for name in cells]
                    header, first = (
                        [n.lower() if n.lower() in KEYS and n != key else n for n in names],
                        first or names,
                    )
                    if not {*header} & {*([key] if key else KEYS)}:
                        header = []
                        break
                line = reader.line_num + 1
        except csv.Error as error:
            if header:
                raise InputError(f"{path}, line {line}: not valid CSV ({error})") from None
        if header:
            return
    if first:
        raise InputError(f"{path}: its first row has {_no_field(first, key)}")


def _csv_record(row: tuple[list[str], list[str]]) -> dict[str, Any]:
    header, cells = row
    if any(cells[len(header) :]):
        raise InputError(
            f"it has {len(cells)} cells under {len(header)} names; put a cell that has a delimiter in quotes"
        )
    named = [name for name in header if name]
    if len({*named}) < len(named):
        raise InputError(f"two columns are named {next(name for name in named if named.count(name) > 1)!r}")
    return {name: _cell(name, cell) for name, cell in zip(header, cells, strict=False) if name}


def _cell(name: str, cell: str) -> Any:
    """A cell is text, unless it holds messages or ids: as JSON, or as the Python that pandas writes."""
    if name in KEYS and not cell:
        return None
    if name not in _LISTS and not re.match(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", cell):
        return cell
    try:
        return _parse(cell)
    except InputError:
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InputError(f"{name!r} is no list in JSON or Python; save the table as Parquet") from None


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
        if not {*names} & {*([key] if key else KEYS)}:
            raise InputError(f"{path} has {_no_field(names, key)}")
        rows = parquet.read([name for name in names if not name.startswith("__index_level_")]).to_pylist()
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


def _split(value: Any, key: str | None) -> tuple[Prompt, dict[str, Any]]:
    if not isinstance(value, dict):
        return _prompt(value), {}
    if not (present := [name for name in ([key] if key else KEYS) if name in value]):
        raise InputError(_no_field(list(value), key))
    filled = [name for name in present if value[name] is not None]
    if len(rivals := [name for name in filled if name in KEYS[:4]]) > 1:
        raise InputError(f"it has both {rivals[0]!r} and {rivals[1]!r}; choose one with --key")
    name = (filled or present)[0]
    if name in _LISTS and not isinstance(value[name], list):
        raise InputError(f"{name!r} must be a list, not {_shown(value[name])}")
    metadata = {other: each for other, each in value.items() if other != name}
    # A mask or a system prompt beside it is part of the prompt.
    beside = {other: metadata[other] for other in ("attention_mask", "system") if other in metadata}
    return _prompt(split(beside | {name: value[name]})[0] if name in KEYS else value[name]), metadata


def _prompt(value: Any) -> Prompt:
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
