"""Reads a pickle of plain data and NumPy values, and refuses one that could run any other code."""

from __future__ import annotations

import io
import pickle
from typing import Any

import numpy as np

PROTOCOL = 5  # the first that writes an array without copying it

_NUMPY = {
    (f"numpy.{core}.{module}", name)
    for core in ("core", "_core")
    for module, name in (("multiarray", "scalar"), ("numeric", "_frombuffer"))
}
_PLAIN = {
    *(
        ("builtins", name)
        for name in ("bytearray", "complex", "frozenset", "range", "set", "slice")
    ),
    ("collections", "OrderedDict"),
    ("collections", "deque"),
    ("dm_env._environment", "StepType"),  # an enum, which is in every info of dm_control
    ("gymnasium.spaces.graph", "GraphInstance"),
    ("numpy", "dtype"),
}
_NUMPY_CORE = "numpy._core" if int(np.__version__.partition(".")[0]) >= 2 else "numpy.core"


class NotPlainError(pickle.UnpicklingError):
    """Its text is the name of what the pickle asked for."""


class TrustingUnpickler(pickle.Unpickler):
    """Reads anything, with NumPy's values under the names of either major version."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.core.", "numpy._core.")):
            module = f"{_NUMPY_CORE}.{module.split('.', 2)[2]}"
        return super().find_class(module, name)


class PlainUnpickler(TrustingUnpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _PLAIN or (module, name) in _NUMPY:
            return super().find_class(module, name)
        # An array is pickled as an empty one plus its contents. Calling ndarray itself could lay
        # objects over arbitrary bytes, so the file never gets hold of it.
        if (module, name) == ("numpy", "ndarray"):
            return None
        if name == "_reconstruct" and (module, "scalar") in _NUMPY:
            return lambda *_: np.empty(0, np.int8)
        raise NotPlainError(f"{module}.{name}")


def loads(data: bytes, trusted: bool) -> Any:
    return (TrustingUnpickler if trusted else PlainUnpickler)(io.BytesIO(data)).load()


def is_plain(value: Any) -> bool:
    """Whether a file that holds ``value`` can be read without trusting it."""
    try:
        loads(pickle.dumps(value, PROTOCOL), trusted=False)
    except Exception:
        return False
    return True
