"""One C function, ``draw``, through which compiled code reaches NumPy's own distributions.

NumPy exports them for use from C. They take their bits from a ``bitgen_t``, which here is either
that of a real ``Generator``, or one over a single word of SplitMix64. Tested on NumPy 1.26 to 2.4.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from batchenv.system import machine_code

SYMBOL = "batchenv_draw"
# For each distribution, NumPy's function, its result, and what it takes after the generator. The
# two parameters are %a and %b, or as integers %whole_a and %whole_b.
_CALLS = {
    "uniform": ("random_uniform", "double", "double %a, double %b"),
    "normal": ("random_normal", "double", "double %a, double %b"),
    "lognormal": ("random_lognormal", "double", "double %a, double %b"),
    "exponential": ("random_exponential", "double", "double %a"),
    "gamma": ("random_gamma", "double", "double %a, double %b"),
    "beta": ("random_beta", "double", "double %a, double %b"),
    "poisson": ("random_poisson", "i64", "double %a"),
    "geometric": ("random_geometric", "i64", "double %a"),
    "binomial": ("random_binomial", "i64", "double %a, i64 %whole_b, ptr %scratch"),
    "up_to": ("random_bounded_uint64", "i64", "i64 0, i64 %whole_a, i64 0, i8 0"),
    "up_to_by_mask": ("random_interval", "i64", "i64 %whole_a"),
}
KINDS = tuple(_CALLS)

_SPLIT_MIX = """
define i64 @next_word(ptr %word) {
  %old = load i64, ptr %word
  %a = add i64 %old, -7046029254386353131
  store i64 %a, ptr %word
  %b = lshr i64 %a, 30
  %c = xor i64 %a, %b
  %d = mul i64 %c, -4658895280553007687
  %e = lshr i64 %d, 27
  %f = xor i64 %d, %e
  %g = mul i64 %f, -7723592293110705685
  %h = lshr i64 %g, 31
  %result = xor i64 %g, %h
  ret i64 %result
}

define i32 @next_half(ptr %word) {
  %bits = call i64 @next_word(ptr %word)
  %result = trunc i64 %bits to i32
  ret i32 %result
}

define double @next_double(ptr %word) {
  %bits = call i64 @next_word(ptr %word)
  %top = lshr i64 %bits, 11
  %whole = uitofp i64 %top to double
  %result = fmul double %whole, 0x3CA0000000000000
  ret double %result
}
"""
_DRAW = """
define double @draw(i64 %kind, ptr %given, ptr %word, double %a, double %b) {{
entry:
  %own = alloca [5 x ptr]
  %functions = insertvalue [5 x ptr]
    [ptr null, ptr @next_word, ptr @next_half, ptr @next_double, ptr @next_word], ptr %word, 0
  store [5 x ptr] %functions, ptr %own
  %has_none = icmp eq ptr %given, null
  %generator = select i1 %has_none, ptr %own, ptr %given
  %scratch = alloca [32 x i64]
  store i64 0, ptr %scratch
  %whole_a = fptosi double %a to i64
  %whole_b = fptosi double %b to i64
  switch i64 %kind, label %{first} [{cases}]
{blocks}
}}
"""


def _block(library: ctypes.CDLL, kind: str) -> str:
    name, result, arguments = _CALLS[kind]
    address = ctypes.cast(getattr(library, name), ctypes.c_void_p).value
    conversion = "bitcast" if result == "double" else "sitofp"
    return f"""{kind}:
  %{kind}.drawn = call {result} inttoptr (i64 {address} to ptr)(ptr %generator, {arguments})
  %{kind}.result = {conversion} {result} %{kind}.drawn to double
  ret double %{kind}.result
"""


@functools.cache
def code() -> machine_code.Code:
    """Return ``double draw(kind, bitgen_t *or_null, uint64_t *word, double a, double b)``."""
    library = ctypes.CDLL(np.random._generator.__file__)  # type: ignore[attr-defined]
    source = _DRAW.format(
        first=KINDS[0],
        cases=" ".join(f"i64 {index}, label %{kind}" for index, kind in enumerate(KINDS)),
        blocks="".join(_block(library, kind) for kind in KINDS),
    )
    return machine_code.assemble(_SPLIT_MIX + source, "draw")


def draw(kind: int, generator: int, word: int, a: float, b: float) -> tuple[float, int]:
    """Call that function from Python. Return the number, and the word as it is afterwards."""
    pointer, double = ctypes.c_void_p, ctypes.c_double
    signature = ctypes.CFUNCTYPE(double, ctypes.c_int64, pointer, pointer, double, double)
    state = ctypes.c_uint64(word)
    value = signature(code().address)(kind, generator, ctypes.byref(state), a, b)
    return value, state.value


machine_code.OWN_SYMBOLS[SYMBOL] = code
