"""NumPy's default generator, PCG64, for compiled code.

It returns the same numbers as the ``np_random`` of a Gymnasium env, and consumes the random stream
in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.envs.native.maths import high_product

# The 128-bit state and increment, each as two halves, and the unused half of the last word, if any.
FIELDS: dict[str, Any] = {
    **dict.fromkeys(["pcg_high", "pcg_low", "pcg_step_high", "pcg_step_low"], np.uint64),
    "pcg_spare": np.int64,
}
OPENING = {"opening_high": np.uint64, "opening_low": np.uint64, "opening_spare": np.int64}
_NO_SPARE = -1
_TIMES_HIGH, _TIMES_LOW = np.uint64(0x2360ED051FC65DA4), np.uint64(0x4385DF649FCCF645)
_11, _32, _58, _63, _64 = (np.uint64(bits) for bits in (11, 32, 58, 63, 64))
_LOW_HALF = np.uint64(2**32 - 1)


def seeded(seeds: Sequence[int | None]) -> dict[str, np.ndarray]:
    """Return each of ``FIELDS``, for generators with these seeds."""
    each = [fields_of(np.random.PCG64(seed).state) for seed in seeds]
    return {key: np.array([fields[key] for fields in each], FIELDS[key]) for key in FIELDS}


def fields_of(state: Mapping[str, Any]) -> dict[str, int]:
    """Return each of ``FIELDS``, from the ``state`` of one of NumPy's bit generators."""
    if state["bit_generator"] != "PCG64":
        raise ValueError(f"a twin cannot draw as {state['bit_generator']} does")
    words = *divmod(state["state"]["state"], 2**64), *divmod(state["state"]["inc"], 2**64)
    spare = state["uinteger"] if state["has_uint32"] else _NO_SPARE
    return dict(zip(FIELDS, [*words, spare], strict=True))


def present_state(s: np.ndarray) -> dict[str, Any]:
    """Return the generator in a row's record, as the ``state`` of a NumPy bit generator."""
    return _state(s, s["pcg_high"], s["pcg_low"], s["pcg_spare"])


def opening_state(s: np.ndarray) -> dict[str, Any] | None:
    """Return the generator's state at the start of the episode, or ``None`` if unknown."""
    if not (s["opening_high"] or s["opening_low"]):
        return None
    return _state(s, s["opening_high"], s["opening_low"], s["opening_spare"])


def _state(s: np.ndarray, high: Any, low: Any, spare: Any) -> dict[str, Any]:
    step = int(s["pcg_step_high"]) << 64 | int(s["pcg_step_low"])
    return {
        "bit_generator": "PCG64",
        "state": {"state": int(high) << 64 | int(low), "inc": step},
        "has_uint32": int(spare != _NO_SPARE),
        "uinteger": max(int(spare), 0),
    }


def note_opening(s: Any) -> None:
    s.opening_high, s.opening_low, s.opening_spare = s.pcg_high, s.pcg_low, s.pcg_spare


def word(s: Any) -> Any:
    product = s.pcg_low * _TIMES_LOW
    low = product + s.pcg_step_low
    high = high_product(s.pcg_low, _TIMES_LOW) + s.pcg_low * _TIMES_HIGH + s.pcg_high * _TIMES_LOW
    high += s.pcg_step_high + np.uint64(low < product)
    s.pcg_high, s.pcg_low = high, low
    mixed, turn = high ^ low, high >> _58
    return (mixed >> turn) | (mixed << ((_64 - turn) & _63))


def half_word(s: Any) -> Any:
    spare = s.pcg_spare
    if spare != _NO_SPARE:
        s.pcg_spare = _NO_SPARE
        return np.uint64(spare)
    both = word(s)
    s.pcg_spare = np.int64(both >> _32)
    return both & _LOW_HALF


def random(s: Any) -> float:
    return np.int64(word(s) >> _11) * 2.0**-53  # type: ignore[no-any-return]


def uniform(s: Any, low: float, high: float) -> float:
    return low + (high - low) * random(s)


def integers(s: Any, low: int, high: int) -> int:
    """Return an int from ``low`` to ``high - 1``, by Lemire's method.

    If only one value is possible, no random number is consumed.
    """
    if high - low <= 1:
        if high <= low:
            raise ValueError("there is nothing to choose from")
        return low
    count = np.uint64(high - low)
    while True:
        scaled = half_word(s) * count
        rest = scaled & _LOW_HALF
        if rest >= count or rest >= (_LOW_HALF + np.uint64(1)) % count:
            return low + np.int64(scaled >> _32)  # type: ignore[return-value]


def shuffle(s: Any, items: np.ndarray, count: int) -> None:
    """Shuffle the first ``count`` of ``items``, in the way that NumPy shuffles a list."""
    for last in range(count - 1, 0, -1):
        mask = 1
        while mask < last:
            mask = 2 * mask + 1
        other = last + 1
        while other > last:
            other = np.int64(half_word(s)) & mask  # type: ignore[assignment]
        items[last], items[other] = items[other], items[last]
