"""How a trainer's vLLM packs tensors into the chunks that it broadcasts.

That changed between vLLM's releases, and the handshake does not name one. NCCL does not compare the sizes at the two
ends either: if they differ, it hangs or delivers other bytes. So the layout is never guessed.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
from vllm.distributed.weight_transfer.packed_tensor import Chunk, Piece, chunks

Spec = tuple[Sequence[int], torch.dtype]
Packing = Callable[[Sequence[Spec], int], Iterator[Chunk]]
"""From the tensors' shapes and dtypes, and the sender's buffer size."""
Release = tuple[int, int]

_FIRST_THAT_SPLITS = (0, 35)
_FIRST_WITH_LOAD_PLAN = (0, 34)
_LIBRARIES = (r"(/.*)/vllm/[^/\n]+\.so", r"(/.*)/torch/lib/[^/\n]+\.so")
"""A process that has loaded none of vLLM's own has its vLLM beside its torch."""


def release_of(version: str) -> Release | None:
    found = re.match(r"v?(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


INSTALLED = release_of(metadata.version("vllm")) or (0, 0)


def whole_tensor_chunks(specs: Sequence[Spec], buffer_size: int) -> Iterator[Chunk]:
    """The older layout. Tensors follow each other with no padding, and a chunk ends once it is over the size."""
    pieces, used = list[Piece](), 0
    for position, (shape, dtype) in enumerate(specs):
        nbytes = math.prod(shape) * dtype.itemsize
        pieces.append(Piece(position, 0, nbytes, used))
        used += nbytes
        if used > buffer_size:
            yield Chunk(used, pieces, True)
            pieces, used = [], 0
    if pieces:
        yield Chunk(used, pieces, False)


def packing_of(release: Release | None) -> Packing | None:
    """None for a release that is not known, or is newer than this process's."""
    if release is None or not (0, 1) < release <= INSTALLED:  # a build without its tags calls itself 0.1
        return None
    return chunks if release >= _FIRST_THAT_SPLITS else whole_tensor_chunks


def packed_alike(specs: Sequence[Spec], buffer_size: int) -> bool:
    """Whether both layouts give the same bytes, as they do for most models that fit in one chunk."""
    pairs = itertools.zip_longest(chunks(specs, buffer_size), whole_tensor_chunks(specs, buffer_size))
    return all(new and old and (new.nbytes, new.pieces) == (old.nbytes, old.pieces) for new, old in pairs)


def find_release(init_info: Mapping[str, Any]) -> Release | None:
    """That of the trainer which sent this handshake and has been joined, if it runs on this machine."""
    with contextlib.suppress(OSError, psutil.Error):
        if pid := _owner_of(init_info.get("master_address"), init_info.get("master_port")):
            release = _installed_for(pid)
            # vLLM's own sender lists every field that it has. If one lacks, the process has imported an older vLLM.
            is_older = "packed_num_buffers" in init_info and "use_load_plan" not in init_info
            if release and not (is_older and release >= _FIRST_WITH_LOAD_PLAN):
                return release
    return None


def _owner_of(host: str | None, port: int | None) -> int | None:
    if host is None:
        return None
    addresses = {each[4][0] for each in socket.getaddrinfo(host, port)}
    for each in psutil.net_connections("tcp"):
        if (
            each.pid
            and each.laddr
            and each.laddr.port == port
            and each.laddr.ip.removeprefix("::ffff:") in addresses
        ):
            return each.pid
    return None


def _installed_for(pid: int) -> Release | None:
    loaded = Path(f"/proc/{pid}/maps").read_text(errors="surrogateescape")
    for pattern in _LIBRARIES:
        if found := re.search(pattern, loaded):
            beside = metadata.distributions(name="vllm", path=[f"/proc/{pid}/root{found[1]}"])
            # A nightly build has the number of the last release, and may have the layout of the next.
            return next((release_of(each.version) for each in beside if "dev" not in each.version), None)
    return None
