"""The innermost loop of `host_kernels`, written as LLVM vector operations, which compile for any CPU.

Left to vectorise plain loops, the compiler makes code that is twice as slow as memory on rows of a few hundred words.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32
READ, COPY, STREAM, COMPARE = range(4)
_PAIRS = ir.VectorType(ir.IntType(64), LANES // 2)
_BLOCKS_AHEAD = 48
"""A CPU's own prefetching stops at the end of each page."""


def _prefetch(builder: Any, pointer: Any) -> None:
    flag, address = ir.IntType(32), builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, flag, flag, flag])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [address, flag(0), flag(2), flag(1)])  # to read, into the second-level data cache


def _store_past_the_cache(builder: Any, block: Any, pointer: Any) -> None:
    store = builder.store(block, pointer, align=2 * LANES)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


def _paired_products(builder: Any, left: Any, right: Any) -> Any:
    """Multiply 32-bit lanes in 64 bits, and add neighbours. A CPU does that with no shuffle to widen them."""
    half, pairs = _PAIRS([32] * _PAIRS.count), [builder.bitcast(each, _PAIRS) for each in (left, right)]
    even = builder.mul(*(builder.ashr(builder.shl(each, half), half) for each in pairs))
    return builder.add(even, builder.mul(*(builder.ashr(each, half) for each in pairs)))


def _row_pass(mode: int) -> Any:
    """Make `row_pass(words, keys, copy, differs, blocks, masks)`, which takes `blocks` of `LANES` words.

    The first four are addresses. It returns the sum of each word times its 32-bit key, and whether any word has all
    the bits of its mask, where `masks` packs those of four neighbours and 0 stands for no mask. `COPY` also writes
    the words to `copy`, and `STREAM` does so past the cache, to aligned blocks, which saves reading them first.
    `COMPARE` sets a bit in `differs` for each word that differs from `copy`.
    """
    i16, i32 = (ir.VectorType(ir.IntType(bits), LANES) for bits in (16, 32))
    bits = ir.IntType(LANES)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words_at, keys_at, copy_at, differs_at, blocks, packed = args
        fours = ir.VectorType(packed.type, LANES // 4)
        first = builder.insert_element(fours(None), packed, ir.IntType(32)(0))
        masks = builder.bitcast(
            builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES // 4)(None)), i16
        )
        totals, highest = (cgutils.alloca_once_value(builder, kind(None)) for kind in (_PAIRS, i16))

        def where(comparison: str, left: Any, right: Any) -> Any:
            return builder.bitcast(builder.icmp_unsigned(comparison, left, right), bits)

        with cgutils.for_range(builder, blocks) as loop:

            def block(address: Any, kind: Any) -> Any:
                return builder.gep(builder.inttoptr(address, kind.as_pointer()), [loop.index])

            words, keys = (
                builder.load(block(words_at, i16), align=2),
                builder.load(block(keys_at, i32), align=4),
            )
            for address in (words_at, copy_at)[: 1 if mode in (READ, STREAM) else 2]:
                _prefetch(builder, builder.gep(block(address, i16), [blocks.type(_BLOCKS_AHEAD)]))
            products = _paired_products(builder, builder.sext(words, i32), keys)
            builder.store(builder.add(builder.load(totals), products), totals)
            masked, before = builder.and_(words, masks), builder.load(highest)
            builder.store(builder.select(builder.icmp_signed(">", masked, before), masked, before), highest)
            if mode == COPY:
                builder.store(words, block(copy_at, i16), align=2)
            elif mode == STREAM:
                _store_past_the_cache(builder, words, block(copy_at, i16))
            elif mode == COMPARE:
                builder.store(
                    where("!=", words, builder.load(block(copy_at, i16), align=2)), block(differs_at, bits)
                )
        add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(packed.type, [_PAIRS]), f"llvm.vector.reduce.add.v{LANES // 2}i64"
        )
        full = builder.and_(where("==", builder.load(highest), masks), where("!=", masks, i16(None)))
        results = builder.call(add, [builder.load(totals)]), builder.icmp_unsigned("!=", full, bits(0))
        return context.make_tuple(builder, signature.return_type, results)

    def row_pass(_: Any, words: Any, keys: Any, copy: Any, differs: Any, blocks: Any, masks: Any) -> Any:
        return types.Tuple([types.int64, types.boolean])(*[types.int64] * 6), generate

    return intrinsic(row_pass)


read_row, copy_row, stream_row, compare_row = map(_row_pass, (READ, COPY, STREAM, COMPARE))


@intrinsic
def stream_block(_: Any, source: Any, target: Any) -> Any:
    """Copies `LANES` words from one address to an aligned one, past the cache."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words, copy = (
            builder.inttoptr(arg, ir.VectorType(ir.IntType(16), LANES).as_pointer()) for arg in args
        )
        _prefetch(builder, builder.gep(words, [ir.IntType(64)(_BLOCKS_AHEAD)]))
        _store_past_the_cache(builder, builder.load(words, align=2), copy)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), generate


@intrinsic
def as_pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _prefetch(builder, builder.inttoptr(args[0], cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def fence(_: Any) -> Any:
    """Makes streamed words visible to other threads."""

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.none(), generate
