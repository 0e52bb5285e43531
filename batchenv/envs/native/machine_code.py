"""Gets a batch loop as machine code: from the disk cache if it can, without importing Numba."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib
import json
import os
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchenv.envs.native.blueprint import Blueprint
from batchenv.envs.native.fingerprint import Fingerprint
from batchenv.system.extras import require

_PURPOSE = "compiling an env"
_loaded: dict[str, Code] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Code:
    """A function ``int (result *, exception **, job *)``, and what keeps it in memory."""

    address: int
    owner: Any


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "batchenv"


def get_code(blueprint: Blueprint, kind: str) -> Code:
    """An env's loop: ``"step"``; ``"fixed"``, which is that with the parameters' defaults as
    constants; or ``"frame"``."""
    defaults = tuple(param.default for param in blueprint.params.values())
    fingerprint = Fingerprint(
        [
            *(blueprint.functions[key] for key in blueprint.keys_for(kind)),
            (kind, _platform(), str(blueprint.record), blueprint.frame_shape, blueprint.is_exact),
            (blueprint.agents, repr((blueprint.ob, blueprint.ac, blueprint.info))),
            (
                blueprint.action_bounds(),
                tuple(blueprint.params),
                defaults if kind == "fixed" else (),
            ),
        ]
    )
    with _lock:
        if fingerprint.digest is None:
            return _compile(blueprint, kind, None)
        if fingerprint.digest not in _loaded:
            path = cache_directory() / f"{blueprint.name}-{kind}-{fingerprint.digest}"
            _loaded[fingerprint.digest] = _read(path) or _compile(blueprint, kind, path)
        return _loaded[fingerprint.digest]


@functools.cache
def _llvm() -> Any:
    llvm = require("llvmlite.binding", _PURPOSE)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def _platform() -> str:
    """Everything besides the env that the machine code depends on, this package included."""
    llvm = _llvm()
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    cpu = (
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    )
    versions = sys.version_info[:2], sys.modules["llvmlite"].__version__
    return repr((cpu, versions, hashlib.sha256(sources).hexdigest()))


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


def compile_with_numba(blueprint: Blueprint, kind: str) -> Any:
    require("numba", _PURPOSE)
    return importlib.import_module("batchenv.envs.native.compiler").compile_loop(blueprint, kind)


def _compile(blueprint: Blueprint, kind: str, path: Path | None) -> Code:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"Compiling {blueprint.name}, which takes a few seconds, once.", file=sys.stderr)
    compiled = compile_with_numba(blueprint, kind)
    entry, library = compiled.fndesc.mangled_name, compiled.library
    module = _llvm().parse_assembly(library.get_llvm_str())
    symbols = [*module.functions, *module.global_variables]
    needs = [s.name for s in symbols if s.is_declaration and not s.name.startswith("llvm.")]
    # Code that holds an address, or calls into Python as print does, is good for this process only.
    if path is not None and not library.has_dynamic_globals and "numba_gil_ensure" not in needs:
        header = json.dumps({"entry": entry, "needs": needs}).encode()
        _write(path, header + b"\n" + _target_machine().emit_object(module))
    executable = compiled.target_context.codegen()
    executable.set_env(compiled.target_context.get_env_name(compiled.fndesc), compiled.environment)
    return Code(library.get_pointer_to_function(entry), compiled)


def _write(path: Path, body: bytes) -> None:
    with contextlib.suppress(OSError):  # without a cache, the next process compiles again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(body).digest() + body)
        os.replace(file.name, path)


def _read(path: Path) -> Code | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if hashlib.sha256(data[32:]).digest() != data[:32]:
        return None
    header, _, code = data[32:].partition(b"\n")
    description, llvm = json.loads(header), _llvm()

    def can_link() -> bool:  # LLVM would abort the process over a missing symbol
        process = ctypes.CDLL(None) if os.name == "posix" else None
        return all(llvm.address_of_symbol(n) or hasattr(process, n) for n in description["needs"])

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
