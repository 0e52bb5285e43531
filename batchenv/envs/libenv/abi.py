"""Loads a libenv library, and converts what crosses to and from it."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.errors import BatchEnvError, UsageError
from batchenv.system.extras import require
from batchenv.types import DictType, Discrete, Real, ScalarType, TensorType

VERSION = 1
OBSERVATION, ACTION, INFO = 1, 2, 3
_DTYPES = {1: "uint8", 2: "int32", 3: "float32"}
_REAL, _DISCRETE = 1, 2
_FUNCTIONS = ("version", "make", "get_tensortypes", "set_buffers", "observe", "act", "close")
_NAME_BYTES, _MAX_AXES = 127, 16
_MAX_TENSORS, _MAX_ELEMENTS = 4096, 2**31


class LibraryError(BatchEnvError):
    """A C library is missing, or does not keep to the ABI."""


def get_header_dir() -> str:
    """The directory of ``libenv.h``, for a compiler's ``-I``."""
    return str(Path(__file__).parent)


@functools.cache
def declare(extra: tuple[str, ...]) -> Any:
    """An FFI that knows the header, and the declarations in ``extra``."""
    cffi = require("cffi", "CEnv")
    header = (Path(get_header_dir()) / "libenv.h").read_text("utf-8")
    text = header[header.index("/* DECLARATIONS") : header.rindex("/* DECLARATIONS")]
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"#ifndef.*|#endif|LIBENV_API", "", text))
    for declaration in extra:
        try:
            ffi.cdef(declaration)
        except (cffi.CDefError, cffi.FFIError) as error:
            raise UsageError(
                f"c_func_defs holds {declaration!r}, which is not C: {error}"
            ) from None
    return ffi


def library_path(lib_dir: str | os.PathLike[str], lib_name: str) -> Path:
    patterns = {"win32": "{}.dll", "darwin": "lib{}.dylib"}
    return Path(lib_dir).absolute() / patterns.get(sys.platform, "lib{}.so").format(lib_name)


_builds: dict[Path, list[int]] = {}


def _fresh_name(path: Path) -> str:
    """The loader knows a library by its name, so a rebuilt one needs a new spelling of it."""
    builds, inode = _builds.setdefault(path, []), path.stat().st_ino
    if inode not in builds:
        builds.append(inode)
    return os.path.join(path.parent, *["."] * builds.index(inode), path.name)


@functools.cache  # cffi keeps every opening for good
def _load(ffi: Any, name: str, flags: int) -> Any:
    return ffi.dlopen(name, flags)


def open_library(ffi: Any, path: Path) -> Any:
    if not path.is_file():
        raise LibraryError(
            f"there is no library at {path}; build it, or check lib_dir and lib_name"
        )
    # DEEPBIND: the library's own symbols win over those of another env that is already loaded.
    # NODELETE: unloading would pull the code from under any thread that it has started.
    flags = sum(getattr(ffi, f"RTLD_{name}", 0) for name in ("NOW", "DEEPBIND", "NODELETE"))
    try:
        library = _load(ffi, _fresh_name(path), flags)
    except OSError as error:
        raise LibraryError(f"cannot load {path}: {error}") from None
    for name in _FUNCTIONS:
        if not hasattr(library, f"libenv_{name}"):
            raise LibraryError(
                f"{path} does not export libenv_{name}; see libenv.h in {get_header_dir()}"
            )
        if name == "version" and (found := library.libenv_version()) != VERSION:
            raise LibraryError(
                f"{path} has version {found} of the libenv ABI, and batchenv needs version "
                f"{VERSION}; build it against libenv.h in {get_header_dir()}"
            )
    return library


def pack_options(ffi: Any, options: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """A ``struct libenv_options``, and the objects that must live as long as it is in use."""
    items = ffi.new("struct libenv_option[]", len(options))
    packed = ffi.new("struct libenv_options *", {"items": items, "count": len(options)})
    alive = [items, packed]
    codes = {name: code for code, name in _DTYPES.items()}
    for item, (key, value) in zip(items, options.items(), strict=True):
        name, array = str(key).encode(), _option_array(key, value)
        if len(name) > _NAME_BYTES:
            raise UsageError(f"the option name {key!r} is longer than {_NAME_BYTES} bytes")
        alive.append(ffi.new("char[]", array.tobytes()))  # with a closing zero, for text
        item.name = name
        item.dtype = codes[array.dtype.name]
        item.count = array.size
        item.data = alive[-1]
    return packed[0], alive


def _option_array(key: str, value: Any) -> np.ndarray:
    if isinstance(value, str | bytes):
        return np.frombuffer(value.encode() if isinstance(value, str) else value, np.uint8)
    if isinstance(value, bool | np.bool_):
        return np.array(value, np.uint8)
    if isinstance(value, int | np.integer) and -(2**31) <= value < 2**31:
        return np.array(value, np.int32)
    if isinstance(value, float | np.floating):
        return np.array(value, np.float32)
    if isinstance(value, np.ndarray) and value.dtype.name in _DTYPES.values():
        return value
    raise UsageError(
        f"the option {key!r} must be text, bytes, a bool, a 32-bit int, a float, or an array of "
        f"uint8, int32 or float32; got {value!r}"
    )


def read_space(ffi: Any, library: Any, handle: Any, which: int) -> DictType:
    word = {OBSERVATION: "observation", ACTION: "action", INFO: "info"}[which]
    count = library.libenv_get_tensortypes(handle, which, ffi.NULL)
    if not 0 <= count <= _MAX_TENSORS:
        raise LibraryError(f"the {word} space has {count} tensors; the limit is {_MAX_TENSORS}")
    records = ffi.new("struct libenv_tensortype[]", count)
    if count:
        library.libenv_get_tensortypes(handle, which, records)
    tensors = {}
    for record in records:
        name = ffi.string(record.name).decode(errors="replace")
        try:
            if name in tensors:
                raise UsageError("its name is used twice")
            tensors[name] = _tensor(record)
        except UsageError as error:
            raise LibraryError(f"the library's {word} {name!r} is wrong: {error}") from None
    return DictType(tensors)


def _tensor(record: Any) -> TensorType:
    if not 0 <= record.ndim <= _MAX_AXES:
        raise UsageError(f"ndim is {record.ndim}, and must be from 0 to {_MAX_AXES}")
    shape, dtype = tuple(record.shape[0 : record.ndim]), _DTYPES.get(record.dtype)
    if math.prod(shape) > _MAX_ELEMENTS:
        raise UsageError(f"its shape {shape} has more than {_MAX_ELEMENTS} elements")
    if dtype is None or record.scalar_type != (_REAL if dtype == "float32" else _DISCRETE):
        raise UsageError("it must be REAL with FLOAT32, or DISCRETE with UINT8 or INT32")
    low, high = getattr(record.low, dtype), getattr(record.high, dtype)
    eltype: ScalarType
    if dtype == "float32":  # gym3 ignores these bounds, so libraries leave them unset
        eltype = Real(low=low, high=high) if low < high else Real()
    else:
        eltype = Discrete(high - low + 1, dtype, start=low)
    return TensorType(eltype, shape)
