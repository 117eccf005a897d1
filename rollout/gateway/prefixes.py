"""Finds the completion that a later prompt goes on from. Pure."""

from __future__ import annotations

import bisect

import xxhash

from rollout.client.tree import Node


class PrefixIndex:
    """Turns, by the bytes of their prompt and reply. It keeps only hashes, and reads a prompt once."""

    def __init__(self) -> None:
        self._nodes: dict[bytes, Node] = {}
        self._lengths: list[int] = []

    def add(self, data: bytes, node: Node) -> None:
        self._nodes[xxhash.xxh3_128_digest(data)] = node
        bisect.insort(self._lengths, len(data))

    def longest(self, data: bytes) -> tuple[Node, int] | None:
        """The turn with the most bytes that `data` begins with, and their number."""
        digest, read, found = xxhash.xxh3_128(), 0, None
        for length in self._lengths[: bisect.bisect(self._lengths, len(data))]:
            digest.update(data[read:length])
            read = length
            if node := self._nodes.get(digest.digest()):
                found = node, length
        return found
