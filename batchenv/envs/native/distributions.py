"""NumPy's distributions, for use inside a compiled env's functions.

They run NumPy's own code on the row's stream. In a twin, that stream is the real env's
``np_random``, so each gives what the ``Generator`` method of its name would.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from batchenv.envs.native import maths
from batchenv.envs.native.maths import numpy_draw
from batchenv.system.numpy_random import KINDS

GENERATOR = "generator_address"  # the field by which a twin's record finds its real env's generator
_UNIFORM, _NORMAL, _LOGNORMAL = map(KINDS.index, ("uniform", "normal", "lognormal"))
_EXPONENTIAL, _GAMMA, _BETA = map(KINDS.index, ("exponential", "gamma", "beta"))
_POISSON, _GEOMETRIC, _BINOMIAL = map(KINDS.index, ("poisson", "geometric", "binomial"))
_UP_TO, _UP_TO_BY_MASK = map(KINDS.index, ("up_to", "up_to_by_mask"))
_NO_GENERATOR, _ONE = np.uint64(0), np.uint64(1)
_LARGEST = 2.0**53  # of the whole numbers that are passed as floats


def _draw(s: Any, kind: int, a: float, b: float) -> float:
    value, s.rng = numpy_draw(kind, _NO_GENERATOR, s.rng, a, b)
    return value


def integers(s: Any, low: int, high: int) -> int:
    """Return a random integer from ``low`` to ``high - 1``."""
    if not 0 < high - low <= _LARGEST:
        raise ValueError("integers needs low < high, and at most 2**53 between them")
    return low + int(_draw(s, _UP_TO, high - low - 1, 0.0))


def exponential(s: Any, scale: float) -> float:
    """Return an exponentially distributed number whose mean is ``scale``."""
    if not scale >= 0:
        raise ValueError("exponential needs scale >= 0")
    return _draw(s, _EXPONENTIAL, scale, 0.0)


def lognormal(s: Any, mean: float, sigma: float) -> float:
    """Return a number whose logarithm is normal, with this mean and deviation."""
    if not sigma >= 0:
        raise ValueError("lognormal needs sigma >= 0")
    return _draw(s, _LOGNORMAL, mean, sigma)


def gamma(s: Any, shape: float, scale: float) -> float:
    """Return a number from the gamma distribution."""
    if not (shape >= 0 and scale >= 0):
        raise ValueError("gamma needs shape >= 0 and scale >= 0")
    return _draw(s, _GAMMA, shape, scale)


def beta(s: Any, a: float, b: float) -> float:
    """Return a number from the beta distribution."""
    if not (a > 0 and b > 0):
        raise ValueError("beta needs a > 0 and b > 0")
    return _draw(s, _BETA, a, b)


def poisson(s: Any, lam: float) -> int:
    """Return a count of events, whose mean is ``lam``."""
    if not 0 <= lam <= _LARGEST / 2:
        raise ValueError("poisson needs lam from 0 to 2**52")
    return int(_draw(s, _POISSON, lam, 0.0))


def binomial(s: Any, n: int, p: float) -> int:
    """Return how many of ``n`` trials succeed, if each does with probability ``p``."""
    if not (0 <= n <= _LARGEST and 0 <= p <= 1):
        raise ValueError("binomial needs n from 0 to 2**53, and p from 0 to 1")
    return int(_draw(s, _BINOMIAL, p, n))


def geometric(s: Any, p: float) -> int:
    """Return how many trials it takes to succeed once, if each does with probability ``p``."""
    if not 1e-12 <= p <= 1:
        raise ValueError("geometric needs p from 1e-12 to 1")
    return int(_draw(s, _GEOMETRIC, p, 0.0))


def choice(s: Any, items: Any, p: Any = None) -> Any:
    """Return one of ``items``, which is an array or a tuple; or, if it is an int, a number below
    it. ``p`` has the probability of each."""
    if isinstance(items, (int, np.int64)):
        return _index(s, items, p)
    return items[_index(s, len(items), p)]


def _index(s: Any, count: Any, p: Any) -> int:
    if p is None:
        return integers(s, 0, count)
    total = 0.0
    for chance in p:
        if not chance >= 0:
            raise ValueError("the probabilities of a choice must not be negative")
        total += chance
    if len(p) != count or abs(total - 1) > 1e-3:
        raise ValueError("choice needs a probability for each item, and they must add up to 1")
    drawn, below = _draw(s, _UNIFORM, 0.0, 1.0), 0.0
    for index in range(count - 1):
        below += p[index]
        if drawn < below / total:
            return index
    return count - 1  # type: ignore[no-any-return]


def shuffle(s: Any, items: Any) -> None:
    """Put the items of an array with one axis in a random order, in place."""
    for last in range(len(items) - 1, 0, -1):
        other = int(_draw(s, _UP_TO_BY_MASK, last, 0.0))
        items[last], items[other] = items[other], items[last]


def _draw_from_real_env(s: Any, kind: int, a: float, b: float) -> float:
    s.rng += _ONE  # by which the loops tell that a function has drawn
    return numpy_draw(kind, s.generator_address, s.rng, a, b)[0]


def _uniform_from_real_env(s: Any, low: float, high: float) -> float:
    return _draw_from_real_env(s, _UNIFORM, low, high - low)


def _normal_from_real_env(s: Any) -> float:
    return _draw_from_real_env(s, _NORMAL, 0.0, 1.0)


def _integer_from_real_env(s: Any, n: int) -> int:
    if n < 1:
        raise ValueError("integer needs n >= 1")
    return int(_draw_from_real_env(s, _UP_TO, n - 1, 0.0))


# What a twin calls in the place of each of these functions. Its sines must be the C library's too.
AS_IN_NUMPY: dict[Any, Any] = {
    _draw: _draw_from_real_env,
    maths.uniform: _uniform_from_real_env,
    maths.normal: _normal_from_real_env,
    maths.integer: _integer_from_real_env,
    maths.sin_cos: lambda x: (np.sin(x), np.cos(x)),
}
