"""A partial file holds a writer's rows until it closes, since Parquet cannot be read before its footer is written.

It is a run of blocks. Each has a header (a marker, the length of the rest and its CRC-32) and then an Arrow IPC stream,
whose schema has the format version. So a file that is cut anywhere still gives every block before the cut.
"""

from __future__ import annotations

import logging
import os
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

log = logging.getLogger(__name__)
SUFFIX = ".partial"
MARKER = b"ROLLOUT\0"
_HEADER = struct.Struct("<8sQI")
_LONGEST_NAME = 230


def create(path: Path) -> Path:
    """A new, empty partial file for `path`, such as `run.parquet.1.partial`. It never takes another writer's."""
    number = max(_numbered(path), default=0)
    while True:
        number += 1
        file = path.with_name(f"{_stem(path)}.{number}{SUFFIX}")
        try:
            file.touch(exist_ok=False)
        except FileExistsError:
            continue
        return file


def find(path: Path) -> list[Path]:
    """The partial files of `path`, in the order in which their writers began."""
    return [file for _, file in sorted(_numbered(path).items())]


def _numbered(path: Path) -> dict[int, Path]:
    name = re.compile(rf"{re.escape(_stem(path))}\.([0-9]+){re.escape(SUFFIX)}")
    return {
        int(match[1]): file for file in path.parent.glob(f"*{SUFFIX}") if (match := name.fullmatch(file.name))
    }


def _stem(path: Path) -> str:
    """The name, or for one that leaves no room for a suffix, its start and its hash."""
    name = os.fsencode(path.name)
    return path.name if len(name) <= _LONGEST_NAME else f"{path.name[:50]}{zlib.crc32(name):08x}"


def write_block(file: Path, offset: int, rows: list[pa.RecordBatch]) -> int:
    """Returns where the block ends. After a failure, call it again with the same offset."""
    table, sink = pa.Table.from_batches(rows).combine_chunks(), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table)
    data = sink.getvalue()
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(_HEADER.pack(MARKER, len(data), zlib.crc32(data)))
        opened.write(data)
        return opened.tell()


def read_blocks(file: Path) -> Iterator[pa.RecordBatch]:
    """The rows of each whole block. What is cut short or damaged is left out, with a warning."""
    with file.open("rb") as opened:
        size = unread = os.fstat(opened.fileno()).st_size
        while size - opened.tell() >= _HEADER.size:
            marker, length, checksum = _HEADER.unpack(opened.read(_HEADER.size))
            if marker != MARKER or length > size - opened.tell():
                break
            data = opened.read(length)
            if zlib.crc32(data) == checksum:
                unread -= _HEADER.size + length
                yield from pa.ipc.open_stream(data)
    if unread:
        log.warning("%s: left out %d of its %d bytes, which are cut short or damaged", file, unread, size)
