"""Gets a function as machine code: from the disk cache if it can, without importing Numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchenv.system.extras import require
from batchenv.system.files import replace_file
from batchenv.system.host import host

_PURPOSE = "compiling an env"
_loaded: dict[str, Code] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Code:
    """A function, and what keeps it in memory."""

    address: int
    owner: Any


# By their names, our own functions that compiled code may call. Each is built when it is needed.
OWN_SYMBOLS: dict[str, Callable[[], Code]] = {}


def provide(symbol: str) -> None:
    """Make one of ``OWN_SYMBOLS`` known to LLVM."""
    _llvm().add_symbol(symbol, OWN_SYMBOLS[symbol]().address)


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "batchenv"


def get(name: str, digest: str | None, compile: Callable[[], Any]) -> Code:
    """What ``compile()`` gives, which is Numba's result for a function of one address. ``digest``
    stands for all that it depends on, or is ``None`` if that is not known."""
    with _lock:
        if digest is None:
            return _compile(name, compile, None)
        if digest not in _loaded:
            key = hashlib.sha256((digest + target()).encode()).hexdigest()[:32]
            path = cache_directory() / f"{re.sub(r'[^A-Za-z0-9]', '', name)}-{key}"
            _loaded[digest] = _read(path) or _compile(name, compile, path)
        return _loaded[digest]


def bind(code: Code, job: Any) -> Callable[[], int]:
    """A call of what ``get`` gave, on an array of int64. It gives 0, and leaves the function's
    result in the first item; or else the address of Numba's exception in the second."""
    at = job.ctypes.data
    arguments = [ctypes.c_void_p(address) for address in (at, at + 8, at)]
    return functools.partial(ctypes.CFUNCTYPE(ctypes.c_int)(code.address), *arguments)


def assemble(source: str, entry: str) -> Code:
    """The function ``entry`` of a module in LLVM's own language."""
    llvm = _llvm()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source), _target_machine())
    engine.finalize_object()
    return Code(engine.get_function_address(entry), engine)


@functools.cache
def _llvm() -> Any:
    llvm = require("llvmlite.binding", _PURPOSE)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def target() -> str:
    """The processor and the versions, on which any machine code depends."""
    llvm = _llvm()
    cpu = (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )
    versions = sys.version_info[:2], sys.modules["llvmlite"].__version__
    return repr((cpu, versions))


def _target_machine() -> Any:
    llvm = _llvm()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=3,
        reloc="static" if target.name.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


def _compile(name: str, compile: Callable[[], Any], path: Path | None) -> Code:
    require("numba", _PURPOSE)
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"Compiling {name}, which takes a few seconds the first time.", file=sys.stderr)
    compiled = compile()
    entry, library = compiled.fndesc.mangled_name, compiled.library
    module = _llvm().parse_assembly(library.get_llvm_str())
    symbols = [*module.functions, *module.global_variables]
    needs = [s.name for s in symbols if s.is_declaration and not s.name.startswith("llvm.")]
    # Code that holds an address, or calls into Python as print does, is good for this process only.
    if path is not None and not library.has_dynamic_globals and "numba_gil_ensure" not in needs:
        header = json.dumps({"entry": entry, "needs": needs}).encode()
        write_cached(path, header + b"\n" + _target_machine().emit_object(module))
    executable = compiled.target_context.codegen()
    executable.set_env(compiled.target_context.get_env_name(compiled.fndesc), compiled.environment)
    return Code(library.get_pointer_to_function(entry), compiled)


def write_cached(path: Path, body: bytes) -> None:
    with contextlib.suppress(OSError):  # without a cache, the next process does it again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(path, hashlib.sha256(body).digest() + body)


def read_cached(path: Path) -> bytes | None:
    """What ``write_cached`` was given, unless the file is missing or damaged."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None


def _read(path: Path) -> Code | None:
    if (data := read_cached(path)) is None:
        return None
    header, _, code = data.partition(b"\n")
    description, llvm = json.loads(header), _llvm()

    for symbol in OWN_SYMBOLS.keys() & description["needs"]:
        provide(symbol)

    def can_link() -> bool:  # LLVM would abort the process over a missing symbol
        return all(llvm.address_of_symbol(n) or host.has_symbol(n) for n in description["needs"])

    if not can_link():  # it uses Numba's run-time library, as allocating an array does
        require("numba.core.registry", _PURPOSE).cpu_target.target_context.refresh()
        runtime = importlib.import_module("numba.core.runtime").rtsys
        runtime.initialize(sys.modules["numba.core.registry"].cpu_target.target_context)
        if not can_link():
            return None
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(description["entry"])
    return Code(address, engine) if address else None
