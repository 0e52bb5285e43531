"""The memory accesses of the batch loop, written in LLVM IR so that no trace of them is left."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from batchenv.envs.native import maths
from batchenv.envs.native.blueprint import Blueprint

_BYTES = ir.IntType(8).as_pointer()
_WORD = ir.IntType(64)


@intrinsic  # type: ignore[untyped-decorator]
def pointer(typing_context: Any, address: Any) -> Any:
    return types.voidptr(types.int64), lambda _, builder, __, args: builder.inttoptr(
        args[0], _BYTES
    )


@intrinsic  # type: ignore[untyped-decorator]
def _fused(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    double = types.float64
    return double(double, double, double), lambda _, builder, __, args: builder.fma(*args)


# Asked for by name, not left to fast-math, which might fuse a vector loop and its scalar remainder
# differently, and so make a row's results depend on its place in the batch.
@overload(maths.fma, jit_options={"forceinline": True})  # type: ignore[untyped-decorator]
def _compile_fma(a, b, c):  # type: ignore[no-untyped-def]  # Numba compares the annotations
    return lambda a, b, c: _fused(a, b, c)


def tensor_reader(dtype: Any, shape: tuple[int, ...]) -> Any:
    """``at(base, index)``: one tensor of a batch, as an array whose shape is a constant."""
    dtype, shape = np.dtype(dtype), shape or (1,)
    array_type = types.Array(numba.from_dtype(dtype), len(shape), "C")
    strides = [dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        base = builder.bitcast(args[0], array.data.type)
        context.populate_array(
            array,
            data=builder.gep(base, [builder.mul(args[1], _WORD(math.prod(shape)))], inbounds=True),
            shape=[_WORD(size) for size in shape],
            strides=[_WORD(stride) for stride in strides],
            itemsize=dtype.itemsize,
            meminfo=None,
        )
        return array._getvalue()

    return intrinsic(lambda _, base, index: (array_type(types.voidptr, types.int64), generate))


def state_accessors(blueprint: Blueprint) -> tuple[Any, Any, Any]:
    """``load(block, lane)``, ``store(s, block, lane)`` and ``clear(s)``.

    ``s`` is a record on the stack. Once the env's function is inlined, its fields become registers.
    """
    row, record = blueprint.row, numba.from_dtype(blueprint.row)
    offsets: Any = row.fields
    block_offsets: Any = blueprint.block.fields

    def pairs(context: Any, builder: Any, s: Any, block: Any, lane: Any) -> Iterator[Any]:
        for name, (dtype, offset) in offsets.items():
            field = context.get_data_type(numba.from_dtype(dtype)).as_pointer()
            own = builder.gep(builder.bitcast(s, _BYTES), [_WORD(offset)], inbounds=True)
            column = builder.gep(block, [_WORD(block_offsets[name][1])], inbounds=True)
            stored = builder.gep(builder.bitcast(column, field), [lane], inbounds=True)
            yield builder.bitcast(own, field), stored

    def load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if blueprint.lanes == 1:
            return builder.bitcast(args[0], context.get_value_type(record))
        s = cgutils.alloca_once(builder, context.get_data_type(record))
        s.align = row.alignment
        for own, stored in pairs(context, builder, s, *args):
            builder.store(builder.load(stored), own)
        return s

    def store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if blueprint.lanes > 1:
            for own, stored in pairs(context, builder, *args):
                builder.store(builder.load(own), stored)
        return context.get_dummy_value()

    def clear(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.memset(builder, args[0], _WORD(offsets["rng"][1]), 0)  # the stream comes last
        return context.get_dummy_value()

    place = types.voidptr, types.int64
    return (
        intrinsic(lambda _, block, lane: (record(*place), load)),
        intrinsic(lambda _, s, block, lane: (types.none(record, *place), store)),
        intrinsic(lambda _, s: (types.none(record), clear)),
    )


def lane_loop(body: Any, wide: bool) -> Any:
    """``each(count, context)``: the ``or`` of ``body(lane, context)`` over ``count`` lanes.

    Python has no way to pass LLVM a hint for a loop. Left alone, it does 4 rows at a time and then
    waits out their latency; told to keep 16 in flight, CartPole steps a fifth faster.
    """

    def define(typing_context: Any, count: Any, shared: Any) -> Any:
        body_type = types.Dispatcher(body)
        call = body_type.get_call_type(typing_context, (types.int64, shared), {})

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            bits = cgutils.alloca_once_value(builder, _WORD(0))
            with cgutils.for_range(builder, args[0]) as loop:
                result = context.get_function(body_type, call)(builder, (loop.index, args[1]))
                builder.store(builder.or_(builder.load(bits), result), bits)
                latch = builder.block
            if wide:
                module = builder.module
                hints = [
                    module.add_metadata([f"llvm.loop.{name}", ir.IntType(32)(value)])
                    for name, value in (("vectorize.width", 8), ("interleave.count", 2))
                ]
                node = ir.MDValue(module, hints, name=str(len(module.metadata)))
                node.operands = (node, *hints)
                latch.terminator.set_metadata("llvm.loop", node)
            return builder.load(bits)

        return types.uint64(types.int64, shared), generate

    return intrinsic(define)
