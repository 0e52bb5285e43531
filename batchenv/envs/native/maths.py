"""Random numbers, and arithmetic that vectorizes, for use inside a compiled env's functions."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from batchenv.system import numpy_random

# SplitMix64, by Steele, Lea and Flood: one word of state, and no branches.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_1, _MIX_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_11, _27, _30, _31 = (np.uint64(bits) for bits in (11, 27, 30, 31))

# sin(x) / x and cos(x) as 1 + q * P(q), where q is x squared: the coefficients of P, lowest first,
# from Chebyshev interpolation over a quarter turn.
_SIN = (
    -0.16666666666658447,
    0.008333333330937739,
    -0.00019841268708299502,
    2.755712309078843e-06,
    -2.503674110471818e-08,
    1.550244418513612e-10,
)
_COS = (
    -0.4999999999987734,
    0.04166666663087988,
    -0.0013888887195798781,
    2.4801294116890072e-05,
    -2.753433847419929e-07,
    2.0043755399746635e-09,
)


def scramble(z: Any) -> Any:
    """Unrelated 64-bit words from related ones."""
    z = (z ^ (z >> _30)) * _MIX_1
    z = (z ^ (z >> _27)) * _MIX_2
    return z ^ (z >> _31)


def uniform(s: Any, low: float, high: float) -> float:
    """The next number of the row's stream, from ``low`` up to ``high``."""
    s.rng += _GAMMA
    return low + (high - low) * (np.int64(scramble(s.rng) >> _11) * 2.0**-53)  # type: ignore[no-any-return]


def integer(s: Any, n: int) -> int:
    """A random integer from 0 to ``n - 1``."""
    return int(uniform(s, 0.0, 1.0) * n)


def normal(s: Any) -> float:
    """A random number with mean 0 and deviation 1."""
    radius = math.sqrt(-2 * math.log(1 - uniform(s, 0.0, 1.0)))
    return radius * cos(uniform(s, -math.pi, math.pi))


# The next five have no Python that Numba could compile; `intrinsics` says what they become.


def fma(a: float, b: float, c: float) -> float:
    """``a * b + c``, rounded once, which compiles to one instruction."""
    if not math.isfinite(a * b + c):
        return a * b + c
    return float(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(c)))


def high_product(a: Any, b: Any) -> Any:
    """The upper 64 bits of the product of two unsigned words."""
    return np.uint64(int(a) * int(b) >> 64)


def libm_pow(base: float, exponent: float) -> float:
    """As Python and NumPy work out ``**``, which at times is not the product, even for a square."""
    return np.float64(base) ** exponent  # type: ignore[no-any-return]


def libm_powf(base: Any, exponent: Any) -> Any:
    """``libm_pow`` in float32."""
    return np.float32(base) ** np.float32(exponent)


def numpy_draw(kind: int, generator: Any, word: Any, a: float, b: float) -> tuple[float, Any]:
    """Return a number from one of NumPy's distributions, and the stream's word afterwards."""
    value, word = numpy_random.draw(int(kind), int(generator), int(word), a, b)
    return value, np.uint64(word)


INTRINSICS = (fma, high_product, libm_pow, libm_powf, numpy_draw)


def _series(c: tuple[float, ...], q: float) -> float:
    # In pairs rather than by Horner's rule: the chain of dependent operations is what takes time.
    q2 = q * q
    tail = fma(fma(c[5], q, c[4]), q2, fma(c[3], q, c[2]))
    return fma(fma(tail, q2, fma(c[1], q, c[0])), q, 1.0)


def sin_cos(x: float) -> tuple[float, float]:
    """Both, to 1e-11. A call to ``math.sin`` would keep the loop over rows from vectorizing."""
    half_turns = np.rint(x * (1 / math.pi))
    x = fma(half_turns, -math.pi, x)
    is_even = np.rint(half_turns * 0.5) == half_turns * 0.5
    cosine = _series(_COS, x * x)
    return (x if is_even else -x) * _series(_SIN, x * x), cosine if is_even else -cosine


def sin(x: float) -> float:
    """As from ``sin_cos``."""
    return sin_cos(x)[0]


def cos(x: float) -> float:
    """As from ``sin_cos``."""
    return sin_cos(x)[1]


def clip(x: float, low: float, high: float) -> float:
    """``x``, or the bound that it is beyond."""
    x = low if x < low else x
    return high if x > high else x


def wrap_angle(x: float) -> float:
    """The same direction, from -pi to pi."""
    return x - 2 * math.pi * np.rint(x * (0.5 / math.pi))  # type: ignore[no-any-return]
