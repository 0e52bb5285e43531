"""Compiles a function of NumPy arrays, by recording its operations during the first call.

The function has no arguments. It reads and writes arrays that stay at the same address. It must
access every array whose contents can change through ``traced``::

    speed, energy = traced(speeds), traced(energies)

    def update():
        energy[...] = 0.5 * np.square(speed)

    update = Compiled(update)

Later calls repeat the same operations on the same memory, without running the function. So it must
not branch on a value, and anything else that it reads is treated as a constant. It returns the same
arrays in every call, with new contents.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from batchenv.errors import UsageError
from batchenv.system import numpy_loops

_T = TypeVar("_T")
_program: contextvars.ContextVar[numpy_loops.LoopProgram] = contextvars.ContextVar("program")
# Each of these returns a new array, whose shape does not depend on any value.
_PURE_FUNCTIONS = (np.where, np.einsum, np.stack, np.mean, np.min, np.max, np.cross, np.linalg.norm)


def traced(array: np.ndarray) -> Any:
    """Return a stand-in for ``array`` that a ``Compiled`` function can use."""
    return Traced(array) if numpy_loops.is_available() else array


class Compiled(Generic[_T]):
    def __init__(self, function: Callable[[], _T]) -> None:
        self._function = function
        self._steps: list[Callable[[], Any]] | None = None

    def __call__(self) -> _T:
        if self._steps is None:
            return self._trace() if numpy_loops.is_available() else self._function()
        for step in self._steps:
            step()
        return self._result

    def _trace(self) -> _T:
        self._program = numpy_loops.LoopProgram()
        token = _program.set(self._program)
        try:
            self._result: _T = _plain(self._function())
        finally:
            _program.reset(token)
        self._steps = self._program.finish()
        return self._result


def _plain(value: Any) -> Any:
    """Return ``value``, with the array itself in place of each ``Traced`` in it."""
    if isinstance(value, Traced):
        return value.array
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return value


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} cannot be compiled; write it with NumPy's operators, ufuncs and where"
    )


def _result_of(function: Callable[[], Any]) -> Traced:
    """Return an array that is refilled with the result of ``function`` in every run."""
    result = np.array(function())
    _program.get().call(lambda: np.copyto(result, function()))
    return Traced(result)


class Traced(np.lib.mixins.NDArrayOperatorsMixin):
    """An array whose operations are recorded.

    It is not an ``ndarray``, so an operation that cannot be recorded raises instead of being
    skipped.
    """

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __len__(self) -> int:
        return len(self.array)

    def __bool__(self) -> NoReturn:
        _refuse("a test of an array's value")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("this use of an array")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        outputs = options.pop("out", None)
        if method == "__call__" and ufunc.nout == 1 and not options:
            result = Traced(_program.get().apply(ufunc, _plain(inputs)))
        elif method == "reduce" and options.keys() == {"axis"}:
            result = Traced(_program.get().reduce(ufunc, _plain(inputs[0]), options["axis"]))
        else:
            _refuse(f"this call of {ufunc.__name__}")
        if outputs is None:
            return result
        if not isinstance(outputs[0], Traced):
            _refuse("writing into an array that is not traced")
        outputs[0][...] = result
        return outputs[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.concatenate and "out" not in kwargs:
            return _concatenate(*_plain(args), **kwargs)
        if function is np.clip and len(args) == 3 and not kwargs:
            first = args[0] if isinstance(args[0], Traced) else Traced(np.asarray(args[0]))
            return first.clip(*args[1:])
        if function in (np.sum, np.all, np.any) and args and args[0] is self:
            return getattr(self, function.__name__)(*args[1:], **kwargs)
        if function not in _PURE_FUNCTIONS or "out" in kwargs:
            _refuse(f"np.{function.__name__}")
        return _result_of(functools.partial(function, *_plain(args), **_plain(kwargs)))

    def __pow__(self, exponent: Any) -> Any:
        # NumPy's `**` uses these shortcuts, which may round differently from `np.power`.
        short_cuts = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}
        if type(exponent) in (int, float) and exponent in short_cuts and self.dtype.kind == "f":
            return short_cuts[exponent](self)
        return np.power(self, exponent)

    def __getitem__(self, key: Any) -> Traced:
        keys = key if isinstance(key, tuple) else (key,)
        if any(isinstance(each, Traced) and each.dtype == bool for each in keys):
            _refuse("indexing with a mask, whose result varies in size,")
        key = _plain(key)
        part = self.array[key]
        if isinstance(part, np.ndarray) and (
            np.may_share_memory(part, self.array) or not part.size
        ):
            return Traced(part)
        return _result_of(functools.partial(self.array.__getitem__, key))

    def __setitem__(self, key: Any, value: Any) -> None:
        key, value = _plain(key), np.asarray(_plain(value))
        part = self.array[key]
        if isinstance(part, np.ndarray) and np.may_share_memory(part, self.array):
            _program.get().copy(value, part)
        else:
            _program.get().call(functools.partial(self.array.__setitem__, key, value))

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        if not copy and self.dtype == dtype:
            return self
        result = np.empty(self.shape, dtype)
        _program.get().copy(self.array, result)
        return Traced(result)

    def copy(self) -> Traced:
        return self.astype(self.dtype)

    def reshape(self, *shape: Any) -> Traced:
        result = self.array.reshape(*shape)
        is_view = np.may_share_memory(result, self.array) or not result.size
        return Traced(result) if is_view else self.copy().reshape(*shape)

    def clip(self, low: Any, high: Any) -> Any:
        if low is None or high is None:
            return np.minimum(self, high) if low is None else np.maximum(self, low)
        return numpy_loops.clip_ufunc()(self, low, high)

    def sum(self, axis: int) -> Any:
        return np.add.reduce(self, axis=axis)

    def all(self, axis: int) -> Any:
        return np.logical_and.reduce(self, axis=axis)

    def any(self, axis: int) -> Any:
        return np.logical_or.reduce(self, axis=axis)


def _concatenate(arrays: Any, axis: int = 0) -> Traced:
    result = np.concatenate(arrays, axis)
    ends = np.cumsum([array.shape[axis] for array in arrays])
    for array, place in zip(arrays, np.split(result, ends[:-1], axis), strict=True):
        _program.get().copy(array, place)
    return Traced(result)
