"""Lets XLA call a Python function on the CPU, through its foreign function interface (FFI).

Such a call takes a few microseconds, whereas JAX's own callbacks take hundreds. This is the only
module that knows the FFI's C structs. It was tested on version 0.3 of the FFI, which jaxlib 0.10
has.

The handler is machine code rather than a ``ctypes`` callback. Python may raise
``KeyboardInterrupt`` anywhere in Python code, and XLA must get a valid answer even then.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.system import machine_code
from batchenv.system.extras import require

KNOWN_VERSIONS = [(0, 3)]
_TARGET = "batchenv_call"
_MAX_MESSAGE_BYTES = 16_384

# The call's only attribute is the address of an array of 64-bit words, which starts with these
# fields. They are followed by the address and size of each input array, then of each output array.
_FUNCTION, _LOCK, _MESSAGE, _RUN_ID, _FIRST_ARRAY = range(5)
_HANDLER = """
declare ptr @memcpy(ptr, ptr, i64)
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare ptr @PyObject_CallNoArgs(ptr)
declare i32 @PyObject_IsTrue(ptr)
declare void @Py_DecRef(ptr)
declare void @PyErr_Clear()
declare void @PyErr_SetInterrupt()

@interrupted = constant [33 x i8] c"batchenv: interrupted by Ctrl-C.\\00"

define ptr @word(ptr %struct, i64 %index) {
  %at = getelementptr ptr, ptr %struct, i64 %index
  %value = load ptr, ptr %at
  ret ptr %value
}

; Copies the frame's arguments into our arrays, or our arrays into its results. Returns the place of
; the arrays that follow.
define ptr @copy(ptr %list, ptr %arrays, i1 %is_input) {
entry:
  %count_at = getelementptr i64, ptr %list, i64 2
  %count = load i64, ptr %count_at
  %buffers = call ptr @word(ptr %list, i64 4)
  br label %test
test:
  %index = phi i64 [0, %entry], [%next, %one]
  %array_at = getelementptr [2 x i64], ptr %arrays, i64 %index
  %has_more = icmp slt i64 %index, %count
  br i1 %has_more, label %one, label %exit
one:
  %buffer = call ptr @word(ptr %buffers, i64 %index)
  %theirs = call ptr @word(ptr %buffer, i64 3)
  %ours = load ptr, ptr %array_at
  %size_at = getelementptr i64, ptr %array_at, i64 1
  %size = load i64, ptr %size_at
  %target = select i1 %is_input, ptr %ours, ptr %theirs
  %source = select i1 %is_input, ptr %theirs, ptr %ours
  call ptr @memcpy(ptr %target, ptr %source, i64 %size)
  %next = add i64 %index, 1
  br label %test
exit:
  ret ptr %array_at
}

define ptr @handle(ptr %frame) {
entry:
  %request = alloca [4 x i64]
  %extension = call ptr @word(ptr %frame, i64 1)
  %has_extension = icmp ne ptr %extension, null
  br i1 %has_extension, label %read_extension, label %execute
read_extension:
  %kind_at = getelementptr i64, ptr %extension, i64 1
  %kind = load i32, ptr %kind_at
  %asks_for_metadata = icmp eq i32 %kind, 1
  br i1 %asks_for_metadata, label %describe, label %execute
describe:
  %metadata = call ptr @word(ptr %extension, i64 3)
  %version_at = getelementptr i64, ptr %metadata, i64 3
  store [3 x i32] [i32 MAJOR, i32 MINOR, i32 0], ptr %version_at
  ret ptr null
execute:
  %api = call ptr @word(ptr %frame, i64 2)
  %attributes = call ptr @word(ptr %frame, i64 20)
  %attribute = call ptr @word(ptr %attributes, i64 0)
  %value = call ptr @word(ptr %attribute, i64 1)
  %words = load ptr, ptr %value
  %lock = call ptr @word(ptr %words, i64 1)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)

  %third = getelementptr i64, ptr %request, i64 2
  %fourth = getelementptr i64, ptr %request, i64 3
  store [4 x i64] [i64 32, i64 0, i64 0, i64 0], ptr %request
  %context = call ptr @word(ptr %frame, i64 3)
  store ptr %context, ptr %third
  %get_run_id = call ptr @word(ptr %api, i64 22)
  call ptr %get_run_id(ptr %request)
  %run_id = load i64, ptr %fourth
  %run_id_at = getelementptr i64, ptr %words, i64 3
  store i64 %run_id, ptr %run_id_at

  %arguments = getelementptr i64, ptr %frame, i64 5
  %inputs = getelementptr i64, ptr %words, i64 4
  %outputs = call ptr @copy(ptr %arguments, ptr %inputs, i1 true)
  %gil = call i32 @PyGILState_Ensure()
  %function = load ptr, ptr %words
  %result = call ptr @PyObject_CallNoArgs(ptr %function)
  %has_raised = icmp eq ptr %result, null
  br i1 %has_raised, label %pass_interrupt_on, label %returned
pass_interrupt_on:
  call void @PyErr_Clear()
  call void @PyErr_SetInterrupt()
  call void @PyGILState_Release(i32 %gil)
  br label %fail
returned:
  %truth = call i32 @PyObject_IsTrue(ptr %result)
  call void @Py_DecRef(ptr %result)
  call void @PyGILState_Release(i32 %gil)
  %own_message = call ptr @word(ptr %words, i64 2)
  %has_succeeded = icmp eq i32 %truth, 1
  br i1 %has_succeeded, label %succeed, label %fail
succeed:
  %results = getelementptr i64, ptr %frame, i64 10
  call ptr @copy(ptr %results, ptr %outputs, i1 false)
  call void @PyThread_release_lock(ptr %lock)
  ret ptr null
fail:
  %message = phi ptr [@interrupted, %pass_interrupt_on], [%own_message, %returned]
  store [4 x i64] [i64 28, i64 0, i64 0, i64 10], ptr %request  ; 10 is the code ABORTED
  store ptr %message, ptr %third
  %create_error = call ptr @word(ptr %api, i64 6)
  %error = call ptr %create_error(ptr %request)
  call void @PyThread_release_lock(ptr %lock)
  ret ptr %error
}
"""
# These objects are never freed. Compiled functions hold their addresses, for an unknown time.
_kept: list[Any] = []
_threads = threading.local()


def installed_version() -> tuple[int, ...]:
    """Return the FFI's version from jaxlib's header file, or ``()`` if that is missing."""
    header = Path(require("jaxlib", "ToJaxEnv").__file__).parent / "include/xla/ffi/api/c_api.h"
    text = header.read_text("utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def is_usable() -> bool:
    is_on_cpu = require("jax", "ToJaxEnv").default_backend() == "cpu"
    has_compiler = importlib.util.find_spec("llvmlite") is not None
    return is_on_cpu and has_compiler and installed_version() in KNOWN_VERSIONS


@functools.cache
def _register() -> None:
    major, minor = installed_version()
    source = _HANDLER.replace("MAJOR", str(major)).replace("MINOR", str(minor))
    for name in re.findall(r"declare \w+ @(Py\w+)", source):
        address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
        require("llvmlite.binding", "ToJaxEnv").add_symbol(name, address)
    code = machine_code.assemble(source, "handle")
    _kept.append(code)
    jax = require("jax", "ToJaxEnv")
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(code.address)
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform="cpu")


class ForeignCall:
    """Calls ``function(run_id)``, which reads the arrays ``inputs`` and fills in ``outputs``.

    ``run_id`` is the same throughout one call of a compiled function, and new in the next.
    """

    def __init__(
        self,
        function: Callable[[int], None],
        inputs: Sequence[np.ndarray],
        outputs: Sequence[np.ndarray],
    ) -> None:
        _register()
        self._function, self._inputs, self._outputs = function, inputs, outputs
        self._message = ctypes.create_string_buffer(_MAX_MESSAGE_BYTES)
        self._entry = self._run
        allocate_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(
            ("PyThread_allocate_lock", ctypes.pythonapi)
        )
        words = [id(self._entry), allocate_lock(), ctypes.addressof(self._message), 0]
        for array in (*inputs, *outputs):
            words += [array.ctypes.data, array.nbytes]
        self._array = np.array(words, np.int64)
        self._words = self._array.data
        _kept.append(self)

    def __call__(self, *arguments: Any) -> list[Any]:
        jax = require("jax", "ToJaxEnv")
        shapes = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in self._outputs]
        call = jax.ffi.ffi_call(_TARGET, shapes, has_side_effect=True)
        return list(call(*arguments, words=np.int64(self._array.ctypes.data)))

    def replace_function(self, function: Callable[[int], None]) -> None:
        self._function = function

    def _run(self) -> bool:
        """Call the function, and return True on success. Only a Ctrl-C is raised from here."""
        if not vars(_threads):
            # Keep this thread's Python state alive. Otherwise it would be recreated in every call.
            _threads.state = ctypes.pythonapi.PyGILState_Ensure()
        try:
            self._function(self._words[_RUN_ID])
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            text = f"batchenv: {type(error).__name__}: {error}".encode(errors="replace")
            self._message.value = text[: _MAX_MESSAGE_BYTES - 1].decode(errors="ignore").encode()
            return False
        return True
