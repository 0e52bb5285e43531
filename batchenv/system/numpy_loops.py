"""Runs a fixed list of NumPy operations on fixed arrays, with no Python between them.

On a few numbers, a NumPy call spends a microsecond on its arguments and ten nanoseconds on its
loop. A ``LoopProgram`` looks each loop up once, and then calls NumPy's own machine code directly.
The results are therefore NumPy's, to the bit.

This is the only module that uses NumPy's private ``_get_strided_loop``, which was tested on NumPy
2.0 to 2.4. With a release that lays its result out differently, ``is_available`` returns False.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.system import machine_code

_CAPSULE_NAME = b"numpy_1.24_ufunc_call_info"
_MAX_OPERANDS = 4
# An instruction has 17 words: a loop, its context and its extra data; how many items a row has, and
# how many rows there are; and for four operands, the addresses, item strides and row strides.
_RUN = """
define void @run(ptr %first, ptr %end) {
entry:
  %addresses = alloca <4 x i64>
  br label %instruction
instruction:
  %at = phi ptr [%first, %entry], [%next, %finished]
  %loop = load ptr, ptr %at
  %context_at = getelementptr i64, ptr %at, i64 1
  %context = load ptr, ptr %context_at
  %extra_at = getelementptr i64, ptr %at, i64 2
  %extra = load ptr, ptr %extra_at
  %items_at = getelementptr i64, ptr %at, i64 3
  %rows_at = getelementptr i64, ptr %at, i64 4
  %rows = load i64, ptr %rows_at
  %starts_at = getelementptr i64, ptr %at, i64 5
  %starts = load <4 x i64>, ptr %starts_at, align 8
  %item_strides_at = getelementptr i64, ptr %at, i64 9
  %row_strides_at = getelementptr i64, ptr %at, i64 13
  %row_strides = load <4 x i64>, ptr %row_strides_at, align 8
  br label %row
row:
  %done = phi i64 [0, %instruction], [%more, %row]
  %current = phi <4 x i64> [%starts, %instruction], [%following, %row]
  store <4 x i64> %current, ptr %addresses
  call i32 %loop(ptr %context, ptr %addresses, ptr %items_at, ptr %item_strides_at, ptr %extra)
  %following = add <4 x i64> %current, %row_strides
  %more = add i64 %done, 1
  %has_more = icmp slt i64 %more, %rows
  br i1 %has_more, label %row, label %finished
finished:
  %next = getelementptr i64, ptr %at, i64 17
  %is_last = icmp eq ptr %next, %end
  br i1 %is_last, label %exit, label %instruction
exit:
  ret void
}
"""
# NumPy does not hand out its loops for copies and casts, so this is one with the same signature.
_COPY = """
define i32 @{name}(ptr %context, ptr %addresses, ptr %items_at, ptr %strides_at, ptr %extra) {{
entry:
  %items = load i64, ptr %items_at
  %starts = load <2 x i64>, ptr %addresses, align 8
  %strides = load <2 x i64>, ptr %strides_at, align 8
  br label %item
item:
  %done = phi i64 [0, %entry], [%more, %item]
  %current = phi <2 x i64> [%starts, %entry], [%following, %item]
  %places = inttoptr <2 x i64> %current to <2 x ptr>
  %source = extractelement <2 x ptr> %places, i32 0
  %target = extractelement <2 x ptr> %places, i32 1
  %value = load {source}, ptr %source
  %converted = {conversion} {source} %value to {target}
  store {target} %converted, ptr %target
  %following = add <2 x i64> %current, %strides
  %more = add i64 %done, 1
  %has_more = icmp slt i64 %more, %items
  br i1 %has_more, label %item, label %exit
exit:
  ret i32 0
}}
"""
_LLVM_TYPES = {"bool": "i8", "int64": "i64", "float32": "float", "float64": "double"}
_CONVERSIONS = {
    **{(name, name): "bitcast" for name in _LLVM_TYPES},
    ("bool", "int64"): "zext",
    ("bool", "float64"): "uitofp",
    ("int64", "float64"): "sitofp",
    ("float32", "float64"): "fpext",
    ("float64", "float32"): "fptrunc",
}


class _CallInfo(ctypes.Structure):
    _fields_ = (
        ("loop", ctypes.c_int64),
        ("context", ctypes.c_int64),
        ("extra", ctypes.c_int64),
        ("needs_python", ctypes.c_bool),
    )


_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def is_available() -> bool:
    """Before NumPy 2, the dtype of a result could depend on a value, so no loop could be fixed."""
    if np.lib.NumpyVersion(np.__version__) < "2.0.0" or not importlib.util.find_spec("llvmlite"):
        return False
    resolve = getattr(np.add, "_resolve_dtypes_and_context", None)
    double = np.dtype(np.float64)
    return resolve is not None and bool(_is_capsule(resolve((double,) * 3)[1], _CAPSULE_NAME))


def clip_ufunc() -> np.ufunc:
    """Return the ufunc behind ``ndarray.clip``."""
    return importlib.import_module("numpy._core.umath").clip  # type: ignore[no-any-return]


@functools.cache
def _own_code() -> machine_code.Code:
    copies = [
        _COPY.format(
            name=f"{source}_to_{target}",
            source=_LLVM_TYPES[source],
            target=_LLVM_TYPES[target],
            conversion=conversion,
        )
        for (source, target), conversion in _CONVERSIONS.items()
    ]
    return machine_code.assemble("".join([_RUN, *copies]), "run")


class LoopProgram:
    """Operations are added in their order. Each of them is also done at once, by NumPy itself.

    What has no loop of its own here, such as a matrix product, stays a call of NumPy.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], Any] | list[int]] = []
        self._kept: list[Any] = []  # all that the instructions have the addresses of

    def call(self, function: Callable[[], Any]) -> None:
        function()
        self._steps.append(function)

    def copy(self, source: np.ndarray, target: np.ndarray) -> None:
        function = functools.partial(np.copyto, target, source, "unsafe")
        function()
        names = source.dtype.name, target.dtype.name
        loop = None
        if names in _CONVERSIONS:
            loop = [_own_code().owner.get_function_address("_to_".join(names)), 0, 0]
        self._add(loop, [source, target], function)

    def apply(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> np.ndarray:
        """Return a new array, which has ``ufunc`` of the inputs after every run."""
        result = np.asarray(ufunc(*inputs))
        function = functools.partial(ufunc, *inputs, out=result)
        if ufunc.signature is not None:
            self._steps.append(function)
            return result
        kinds = [type(x) if type(x) in (int, float) else np.asarray(x).dtype for x in inputs]
        dtypes = ufunc.resolve_dtypes((*kinds, None))
        operands = [self._as_dtype(x, dtype) for x, dtype in zip(inputs, dtypes, strict=False)]
        self._add(self._loop_of(ufunc, dtypes), [*operands, result], function)
        return result

    def reduce(self, ufunc: np.ufunc, array: np.ndarray, axis: int) -> np.ndarray:
        result = np.asarray(ufunc.reduce(array, axis))
        # Only along a row of adjacent items is NumPy's order known: it is one call of the loop.
        is_along_rows = array.ndim == 2 and axis in (1, -1) and array.strides[1] == array.itemsize
        loop = None
        if is_along_rows and array.size and ufunc.identity is not None:
            loop = self._loop_of(ufunc, (array.dtype,) * 3) if result.dtype == array.dtype else None
        if loop is None:
            self._steps.append(functools.partial(ufunc.reduce, array, axis, out=result))
            return result
        totals = np.empty_like(result)
        self.copy(np.array(ufunc.identity, result.dtype), totals)
        totals[...] = result
        column = np.broadcast_to(totals[:, None], array.shape)
        self._add_instruction(loop, [column, array, column])
        return totals

    def _as_dtype(self, value: Any, dtype: np.dtype) -> np.ndarray:
        if not isinstance(value, np.ndarray):
            return np.array(value, dtype)
        if value.dtype == dtype:
            return value
        converted = np.empty(value.shape, dtype)
        self.copy(value, converted)
        return converted

    def _loop_of(self, ufunc: Any, dtypes: tuple[np.dtype, ...]) -> list[int] | None:
        capsule = ufunc._resolve_dtypes_and_context(dtypes)[1]
        ufunc._get_strided_loop(capsule)
        self._kept.append(capsule)
        info = _CallInfo.from_address(_open_capsule(capsule, _CAPSULE_NAME))
        # A loop over integers may raise, as for a negative power.
        may_raise = info.needs_python or (ufunc is np.power and dtypes[-1].kind != "f")
        return None if may_raise else [info.loop, info.context, info.extra]

    def _add(
        self, loop: list[int] | None, operands: list[np.ndarray], function: Callable[[], Any]
    ) -> None:
        """Add an instruction if one can do what ``function`` does. The output is the last
        operand."""
        *inputs, output = operands
        if not output.size:
            return
        overlaps = any(np.may_share_memory(each, output) for each in inputs)
        matrices = _as_matrices([np.broadcast_to(each, output.shape) for each in operands])
        if loop is None or overlaps or matrices is None or len(operands) > _MAX_OPERANDS:
            self._steps.append(function)
        else:
            self._add_instruction(loop, matrices)

    def _add_instruction(self, loop: list[int], matrices: list[np.ndarray]) -> None:
        self._kept.append(matrices)
        unused = [0] * (_MAX_OPERANDS - len(matrices))
        rows, items = matrices[0].shape
        words = [*loop, items, rows]
        words += [matrix.ctypes.data for matrix in matrices] + unused
        words += [matrix.strides[1] for matrix in matrices] + unused
        words += [matrix.strides[0] for matrix in matrices] + unused
        self._steps.append(words)

    def finish(self) -> list[Callable[[], Any]]:
        """Return the functions which, called in turn, do all the operations again. They may be
        used for as long as this object is kept."""
        run = ctypes.PYFUNCTYPE(None)(_own_code().address)
        functions: list[Any] = []
        for are_calls, steps in itertools.groupby(self._steps, callable):
            if are_calls:
                functions += steps
                continue
            table = np.array(list(steps), np.int64)
            self._kept.append(table)
            bounds = map(ctypes.c_void_p, (table.ctypes.data, table.ctypes.data + table.nbytes))
            functions.append(functools.partial(run, *bounds))
        return functions


def _as_matrices(arrays: list[np.ndarray]) -> list[np.ndarray] | None:
    """Return views with two axes, of arrays of one shape; or ``None`` if they have no such
    views."""
    axes: list[tuple[int, list[int]]] = []  # each with its length, and every array's stride
    for axis, length in enumerate(arrays[0].shape):
        strides = [array.strides[axis] for array in arrays]
        if length == 1:
            continue
        if axes and axes[-1][1] == [stride * length for stride in strides]:
            length *= axes.pop()[0]
        axes.append((length, strides))
    if len(axes) > 2 or not all(array.flags.aligned for array in arrays):
        return None
    while len(axes) < 2:
        axes.insert(0, (1, [array.itemsize for array in arrays]))
    (rows, row_strides), (items, item_strides) = axes
    return [
        np.lib.stride_tricks.as_strided(array, (rows, items), strides)
        for array, *strides in zip(arrays, row_strides, item_strides, strict=True)
    ]
