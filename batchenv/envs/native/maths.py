"""Random numbers, and arithmetic that vectorizes, for use inside a compiled env's functions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

# SplitMix64, by Steele, Lea and Flood: one word of state, and no branches.
_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MIX_1, _MIX_2 = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_11, _27, _30, _31 = (np.uint64(bits) for bits in (11, 27, 30, 31))

# Taylor series in x squared, highest power first. Within a quarter turn they err by under 1e-13.
_SIN = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(9)))
_COS = tuple((-1) ** k / math.factorial(2 * k) for k in reversed(range(10)))
_PI_REST = 1.2246467991473532e-16  # pi - math.pi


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


def fma(a: float, b: float, c: float) -> float:
    """``a * b + c``, which compiles to one instruction."""
    return a * b + c


def sin_cos(x: float) -> tuple[float, float]:
    """Both, to 1e-13. A call to ``math.sin`` would keep the loop over rows from vectorizing."""
    half_turns = np.rint(x * (1 / math.pi))
    x = fma(half_turns, -_PI_REST, fma(half_turns, -math.pi, x))
    square = x * x
    sine, cosine = _SIN[0], _COS[0]
    for term in _SIN[1:]:
        sine = fma(sine, square, term)
    for term in _COS[1:]:
        cosine = fma(cosine, square, term)
    sign = 1.0 if np.rint(half_turns * 0.5) == half_turns * 0.5 else -1.0
    return sign * x * sine, sign * cosine


def sin(x: float) -> float:
    return sin_cos(x)[0]


def cos(x: float) -> float:
    return sin_cos(x)[1]


def clip(x: float, low: float, high: float) -> float:
    x = low if x < low else x
    return high if x > high else x


def wrap_angle(x: float) -> float:
    """The same direction, from -pi to pi."""
    return x - 2 * math.pi * np.rint(x * (0.5 / math.pi))  # type: ignore[no-any-return]
