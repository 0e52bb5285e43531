"""The functions of ``maths`` that compile to something other than their Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_builtin
from numba.extending import type_callable

from batchenv.envs.native import maths
from batchenv.system import machine_code, numpy_random


def _define(function: Any, signature: Any, generate: Callable[..., Any]) -> None:
    type_callable(function)(lambda _: _typer(signature))
    lower_builtin(function, *signature.args)(lambda _, builder, __, args: generate(builder, *args))


def _typer(signature: Any) -> Any:
    """Numba reads the number of arguments from the function that this returns."""
    return {
        2: lambda a, b: signature,
        3: lambda a, b, c: signature,
        5: lambda a, b, c, d, e: signature,
    }[len(signature.args)]


def _numpy_draw(builder: Any, kind: Any, generator: Any, word: Any, a: Any, b: Any) -> Any:
    machine_code.provide(numpy_random.SYMBOL)
    place = cgutils.alloca_once_value(builder, word)
    arguments = [kind, generator, place, a, b]
    signature = ir.FunctionType(a.type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, numpy_random.SYMBOL)
    value = builder.call(function, arguments)
    return cgutils.make_anonymous_struct(builder, [value, builder.load(place)])


def _high_product(builder: Any, a: Any, b: Any) -> Any:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(a, wide), builder.zext(b, wide))
    return builder.trunc(builder.lshr(product, wide(64)), a.type)


def _call_libm(name: str) -> Callable[..., Any]:
    def generate(builder: Any, a: Any, b: Any) -> Any:
        kind = ir.FunctionType(a.type, [a.type, a.type])
        function = cgutils.get_or_insert_function(builder.module, kind, name)
        # Hidden from LLVM, which would turn a square into a product, and round it otherwise.
        hide = ir.FunctionType(b.type, [b.type])
        return builder.call(function, [a, builder.asm(hide, "", "=r,0", [b], side_effect=False)])

    return generate


_DOUBLE, _SINGLE, _WORD = types.float64, types.float32, types.uint64
# Asked for by name, not left to fast-math, which might fuse a vector loop and its scalar remainder
# differently, and so make a row's results depend on its place in the batch.
_define(maths.fma, _DOUBLE(_DOUBLE, _DOUBLE, _DOUBLE), lambda builder, *args: builder.fma(*args))
_DRAWN = types.Tuple([_DOUBLE, _WORD])
_define(maths.numpy_draw, _DRAWN(types.int64, _WORD, _WORD, _DOUBLE, _DOUBLE), _numpy_draw)
_define(maths.high_product, _WORD(_WORD, _WORD), _high_product)
_define(maths.libm_pow, _DOUBLE(_DOUBLE, _DOUBLE), _call_libm("pow"))
_define(maths.libm_powf, _SINGLE(_SINGLE, _SINGLE), _call_libm("powf"))
