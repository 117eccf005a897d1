"""Which trainer rank sends which bytes to which engine rank, and when. It is pure, and is planned once.

A transfer is a series of rounds. In each, every sender passes one buffer, with a segment for each receiver, and
every receiver fills one, with a segment for each sender. A rank's rounds, end to end, are its image: the layout
of the trainer's last pushed copy, of the kept copy, and of an engine's staging copy.
"""

from __future__ import annotations

import functools
import itertools
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from rollout.protocol.manifest import itemsize
from rollout.weights.sharding import EngineSharding, Rect

ALIGN = 16
"""Of each piece in a round, so that a GPU can read it in vectors."""
_LEAST_ROUNDS = 16
"""So that packing, sending and checking overlap even when the weights fill only a few buckets."""
_SMALL_ROUND = 1 << 20
_LARGEST_ROUND = 1 << 30
"""A delta numbers the 16-bit words of a round with 32 bits."""


class SourceSlice(NamedTuple):
    """A rectangle of a tensor that a sender has."""

    tensor: int
    rect: Rect


class Piece(NamedTuple):
    """A rectangle that goes from one sender to one receiver, as one of the two sees it."""

    tensor: int
    rect: Rect
    source_slice: int
    """Its source, among the sender's source slices."""
    target_slice: int
    """Its destination, among the needs of the shares."""
    peer: int
    start: int
    """Its first byte in this rank's buffer for the round."""


class Round(NamedTuple):
    """One rank's part in one exchange."""

    pieces: list[Piece]
    sizes: list[int]
    """The bytes of each peer's segment."""


@dataclass(frozen=True)
class Schedule:
    """One rank's rounds. A sender's pieces are in the order of its source slices."""

    rounds: list[Round]

    @functools.cached_property
    def spans(self) -> list[slice]:
        """Where each round lies in the rank's image."""
        sizes = [sum(each.sizes) for each in self.rounds]
        starts = itertools.accumulate(map(padded, sizes), initial=0)
        return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]

    @property
    def sizes(self) -> list[list[int]]:
        return [each.sizes for each in self.rounds]

    @functools.cached_property
    def tensors(self) -> frozenset[int]:
        return frozenset(piece.tensor for each in self.rounds for piece in each.pieces)

    @property
    def nbytes(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    @functools.cached_property
    def largest(self) -> int:
        return max((span.stop - span.start for span in self.spans), default=0)

    def encode(self) -> bytes:
        return self._encoded

    @functools.cached_property
    def _encoded(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @classmethod
    def decode(cls, data: bytes) -> Schedule:
        return msgspec.msgpack.decode(zlib.decompress(data), type=cls)


class TransferPlan(NamedTuple):
    """Every rank's schedule. All have the same number of rounds."""

    senders: list[Schedule]
    receivers: list[Schedule]


class _Move(NamedTuple):
    """A piece that has no round yet."""

    sender: int
    receiver: int
    nbytes: int
    tensor: int
    rect: Rect
    source_slice: int
    target_slice: int


def padded(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGN


def buffer_size(bucket_bytes: int) -> int:
    """The most bytes that a rank sends or receives in one round."""
    return min(max(padded(bucket_bytes), 4 * ALIGN), _LARGEST_ROUND)


def plan_transfer(
    sharding: EngineSharding,
    source_slices: Sequence[Sequence[SourceSlice]],
    bucket_bytes: int,
    only: int | None = None,
) -> TransferPlan:
    """Route each sender's source slices to the ranks that need them, or to rank `only` as the one receiver.

    Two senders may hold the same rectangle, but not rectangles that overlap otherwise.
    """
    receivers = sharding.ranks if only is None else 1
    limit = buffer_size(bucket_bytes)
    busiest = max(map(sharding.nbytes, range(sharding.ranks))) * max(receivers / len(source_slices), 1)
    limit = min(limit, max(int(busiest) // _LEAST_ROUNDS, _SMALL_ROUND))
    moves = _moves(sharding, source_slices, limit // 4, only)
    rounds = _cut(_interleave(moves), len(source_slices), receivers, limit)
    outbound = [_lay_out(each, len(source_slices), receivers, outbound=True) for each in rounds]
    inbound = [_lay_out(each, receivers, len(source_slices), outbound=False) for each in rounds]
    return TransferPlan(
        [Schedule([each[rank] for each in outbound]) for rank in range(len(source_slices))],
        [Schedule([each[rank] for each in inbound]) for rank in range(receivers)],
    )


def _moves(
    sharding: EngineSharding,
    source_slices: Sequence[Sequence[SourceSlice]],
    piece_bytes: int,
    only: int | None,
) -> list[list[_Move]]:
    wanted: defaultdict[int, list[int]] = defaultdict(list)
    for index in range(len(sharding.target_slices)) if only is None else sharding.spans[only]:
        wanted[sharding.target_slices[index].tensor].append(index)
    shapes = {
        tensor: tuple(sharding.target_slices[i].rect for i in target_slices)
        for tensor, target_slices in wanted.items()
    }

    @functools.cache  # layers and experts repeat the same few shapes
    def overlaps(held: Rect, needed: tuple[Rect, ...], most: int) -> list[tuple[int, Rect]]:
        found = ((index, held.overlap(rect)) for index, rect in enumerate(needed))
        return [(index, piece) for index, rect in found if rect for piece in rect.split(most)]

    owners = _owners(source_slices)
    moves: list[list[_Move]] = [[] for _ in source_slices]
    for sender, held in enumerate(source_slices):
        for index, (tensor, rect) in enumerate(held):
            if owners[tensor, rect] != sender or tensor not in shapes:
                continue
            size = itemsize(sharding.specs[tensor].dtype)
            for which, piece in overlaps(rect, shapes[tensor], piece_bytes // size):
                target_slice = wanted[tensor][which]
                receiver = sharding.target_slices[target_slice].rank if only is None else 0
                moves[sender].append(
                    _Move(sender, receiver, padded(piece.size * size), tensor, piece, index, target_slice)
                )
    return moves


def _owners(source_slices: Sequence[Sequence[SourceSlice]]) -> dict[tuple[int, Rect], int]:
    """Of the senders that hold a rectangle, the one that has least to send so far sends it."""
    holders: defaultdict[SourceSlice, list[int]] = defaultdict(list)
    for sender, held in enumerate(source_slices):
        for source_slice in held:
            holders[source_slice].append(sender)
    loads, owners = [0] * len(source_slices), dict[tuple[int, Rect], int]()
    for source_slice in sorted(
        holders, key=lambda source_slice: (len(holders[source_slice]), -source_slice.rect.size)
    ):
        owners[source_slice] = sender = min(holders[source_slice], key=loads.__getitem__)
        loads[sender] += source_slice.rect.size
    return owners


def _interleave(moves: list[list[_Move]]) -> list[_Move]:
    """One sequence, in which all senders get through their bytes at the same pace."""
    progress: list[float] = []
    for own in moves:
        ends = list(itertools.accumulate(move.nbytes for move in own))
        progress += (end / ends[-1] for end in ends)
    flat = list(itertools.chain(*moves))
    return [flat[index] for index in sorted(range(len(flat)), key=progress.__getitem__)]


def _cut(moves: list[_Move], senders: int, receivers: int, limit: int) -> list[list[_Move]]:
    """Give each move the first round with room for it at both ends, without reordering a sender's moves."""
    rounds: list[list[_Move]] = []
    received: list[list[int]] = []
    current, sent = [0] * senders, [0] * senders
    for move in moves:
        sender, receiver, nbytes = move[:3]
        while True:
            if (number := current[sender]) == len(rounds):
                rounds.append([])
                received.append([0] * receivers)
            if max(sent[sender], received[number][receiver]) + nbytes <= limit:
                break
            current[sender], sent[sender] = number + 1, 0
        rounds[number].append(move)
        sent[sender] += nbytes
        received[number][receiver] += nbytes
    return rounds


def _lay_out(moves: list[_Move], ranks: int, peers: int, outbound: bool) -> list[Round]:
    ends = [(move.sender, move.receiver) if outbound else (move.receiver, move.sender) for move in moves]
    rounds = [Round([], [0] * peers) for _ in range(ranks)]
    for (rank, peer), move in zip(ends, moves, strict=True):
        rounds[rank].sizes[peer] += move.nbytes
    starts = [list(itertools.accumulate(each.sizes, initial=0)) for each in rounds]
    for (rank, peer), move in zip(ends, moves, strict=True):
        rounds[rank].pieces.append(Piece(*move[3:], peer, starts[rank][peer]))
        starts[rank][peer] += move.nbytes
    return rounds
