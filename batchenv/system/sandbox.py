"""Runs a function in a fork of this process that leaves no trace outside its own memory.

The fork starts with a copy of every object, so it can step an env that the caller goes on using.
It is cut off from the caller's files, sockets and shared memory. What it prints, and what it does
to files, is discarded. Any other attempt to change something outside raises ``BlockedError``.

Windows cannot fork. There the function is pickled, and runs under the same rules in a new
interpreter, so it has only what it brings along.

This guards against the side effects of ordinary code. It is no defence against hostile code.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import faulthandler
import gc
import io
import mmap
import os
import pickle
import random
import select
import signal
import stat
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import cloudpickle

_T = TypeVar("_T")

CAN_FORK = hasattr(os, "fork")
STALL_SECONDS = 30
_MAX_SECONDS_IN_NEW_INTERPRETER = 600
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; "
    "from batchenv.system.sandbox import serve_as_new_interpreter; serve_as_new_interpreter()"
)
_ALIVE, _RESULT = b".", b"="
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_BLOCKED_EVENTS = frozenset(
    {
        *("os.chmod", "os.chown", "os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"),
        *("os.symlink", "os.truncate", "os.utime", "shutil.rmtree", "sqlite3.connect"),
        *("os.exec", "os.fork", "os.kill", "os.killpg", "os.posix_spawn", "os.system"),
        *("subprocess.Popen", "socket.bind", "socket.connect", "socket.sendto"),
        *("os.spawn", "os.startfile", "_winapi.CreateProcess", "winreg.SetValue"),
    }
)
_MAX_COPIED_BYTES = 1 << 28
_MAP_FIXED = 0x10
_LOCK_MAKERS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class SandboxError(Exception):
    """The function did not return. The message says what happened instead."""


class UnsendableError(SandboxError):
    """The function was not run at all, since it cannot be pickled for a new interpreter."""


class BlockedError(PermissionError):
    """Code in the sandbox tried to reach outside it."""


def run_in_sandbox(function: Callable[[Callable[[], None]], _T]) -> _T:
    """Return ``function(report_progress)``, computed in a fork.

    The fork is ended if ``STALL_SECONDS`` pass without a call of ``report_progress``.
    """
    if not CAN_FORK:
        return _run_in_new_interpreter(function)  # type: ignore[no-any-return]
    reader, writer = os.pipe()
    random_state = random.getstate()  # Python reseeds this generator in a fork
    # No handler of the caller's may run in the fork.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    pid = 0
    try:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python and JAX warn of forking beside threads
                pid = os.fork()
                if not pid:
                    random.setstate(random_state)
                    _serve(function, writer)
        finally:
            os.close(writer)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _read_result(reader)  # type: ignore[no-any-return]
    finally:
        os.close(reader)
        if pid:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _read_result(reader: int) -> Any:
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    data = bytearray()
    while poller.poll(2000 * STALL_SECONDS) and (more := os.read(reader, 1 << 16)):
        data += more
    return _result_in(bytes(data))


def _result_in(data: bytes) -> Any:
    _, has_result, result = data.partition(_RESULT)
    if not has_result:
        raise SandboxError(f"it crashed, or was stuck for {STALL_SECONDS} s")
    has_returned, value = pickle.loads(result)
    if not has_returned:
        raise SandboxError(value)
    return value


def _serve(function: Callable[[Callable[[], None]], Any], writer: int) -> NoReturn:
    def report_progress() -> None:
        signal.alarm(STALL_SECONDS)
        os.write(writer, _ALIVE)

    def isolate_and_call(report: Callable[[], None]) -> Any:
        _isolate(writer)
        return function(report)

    try:
        # The alarm ends this process even if it is stuck in C, or its parent is gone.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
        report_progress()
        gc.disable()  # the finalizers of the caller's garbage are the caller's to run
        faulthandler.disable()
        data = memoryview(_outcome_of(isolate_and_call, report_progress))
        while data:
            data = data[os.write(writer, data) :]
    finally:
        os._exit(0)


class _SandboxPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """As in a fork's sandbox, a lock is the copy's own, and what it writes is discarded."""
        if type(value) in _LOCK_MAKERS:
            return _LOCK_MAKERS[type(value)], ()
        if isinstance(value, io.IOBase) and "r" not in str(getattr(value, "mode", "r")):
            return open, (os.devnull, "w" if isinstance(value, io.TextIOBase) else "wb")
        return super().reducer_override(value)


def pickle_for_sandbox(value: Any) -> bytes:
    try:
        _SandboxPickler(data := io.BytesIO()).dump(value)
    except Exception as error:
        raise UnsendableError(f"it cannot be sent to another process: {error}") from None
    return data.getvalue()


def _run_in_new_interpreter(function: Callable[[Callable[[], None]], Any]) -> Any:
    pickled = pickle_for_sandbox(function)
    try:
        finished = subprocess.run(
            [sys.executable, "-B", "-c", _BOOTSTRAP, *map(str, sys.path)],
            input=pickled,
            capture_output=True,
            timeout=_MAX_SECONDS_IN_NEW_INTERPRETER,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"its process failed: {type(error).__name__}") from None
    return _result_in(finished.stdout)


def serve_as_new_interpreter() -> NoReturn:
    """Read a pickled function from standard input, and write its result to standard output."""
    with open(os.dup(1), "wb") as answer, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)

        def report_progress() -> None:
            # This timer is written in C, so it ends the process even if the GIL is held.
            faulthandler.dump_traceback_later(STALL_SECONDS, file=nowhere, exit=True)

        def load_and_call(report: Callable[[], None]) -> Any:
            function = pickle.loads(sys.stdin.buffer.read())  # which imports the libraries
            report()
            _restrict_python()
            return function(report)

        answer.write(_outcome_of(load_and_call, report_progress))
    os._exit(0)


def _outcome_of(function: Callable[[Callable[[], None]], Any], report: Callable[[], None]) -> bytes:
    try:
        outcome = True, function(report)
    except BaseException as error:
        outcome = False, f"{type(error).__name__}: {error}"
    return _RESULT + pickle.dumps(outcome)


def _isolate(writer: int) -> None:
    import resource  # which Windows lacks

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # for files that a C library writes
    sys.dont_write_bytecode = True
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # its other threads are not in the fork
    _detach_descriptors(writer)
    _unshare_memory()
    _restrict_python()


def _restrict_python() -> None:
    _discard_written_files()
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (a notebook's are no files)
    sys.addaudithook(_block_outside_effects)


def _detach_descriptors(but: int) -> None:
    """Open each file that is being read anew, and point all other descriptors at nothing."""
    import fcntl  # which Windows lacks

    descriptors = [int(name) for name in os.listdir("/dev/fd")]
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for fd in set(descriptors) - {but, nowhere}:
        replacement = nowhere
        with contextlib.suppress(OSError):
            is_read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(fd).st_mode):
                # A fork shares its position in a file with the caller, and a new opening does not.
                replacement = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
                os.lseek(replacement, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(replacement, fd)


def _unshare_memory() -> None:
    """Replace shared memory with a private copy, or make it read-only if it cannot be copied."""
    maps = Path("/proc/self/maps")
    libc = ctypes.CDLL(None)
    for line in maps.read_text().splitlines() if maps.exists() else ():
        addresses, permissions, *rest = line.split()
        if permissions != "rw-s":
            continue
        start, stop = (int(address, 16) for address in addresses.split("-"))
        where = ctypes.c_void_p(start), ctypes.c_size_t(stop - start)
        path = "".join(rest[3:4])
        is_device = path.startswith("/dev/") and not path.startswith(("/dev/shm", "/dev/zero"))
        if is_device or stop - start > _MAX_COPIED_BYTES:
            libc.mprotect(*where, mmap.PROT_READ)
            continue
        content = ctypes.string_at(start, stop - start)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        libc.mmap(*where, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0))
        ctypes.memmove(start, content, len(content))


def _discard_written_files() -> None:
    real_open, real_os_open = io.open, os.open
    written: set[str] = set()
    nowhere = os.path.abspath(os.devnull)

    def open_in_sandbox(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, int) and (path := os.path.abspath(file)) != nowhere:
            if set(mode) & set("wax"):
                written.add(path)
                file, mode = os.devnull, mode.replace("x", "w")
            elif path in written:
                raise BlockedError(f"it reads {path}, which it has written")
        return real_open(file, mode, *args, **kwargs)

    def os_open_in_sandbox(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & (os.O_WRONLY | os.O_RDWR) == os.O_WRONLY:
            written.add(os.path.abspath(path))
            return real_os_open(os.devnull, os.O_WRONLY)
        return real_os_open(path, flags, *args, **kwargs)

    builtins.open = io.open = open_in_sandbox  # type: ignore[assignment]
    os.open = os_open_in_sandbox
    os.rename = os.replace = lambda old, new, **_: written.add(os.path.abspath(new))  # type: ignore[assignment,misc]
    for name in ("chmod", "mkdir", "remove", "rmdir", "unlink", "utime"):
        setattr(os, name, lambda *args, **kwargs: None)


def _block_outside_effects(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        path, _, flags = arguments
        if flags & _WRITING and path != os.devnull and not isinstance(path, int):
            raise BlockedError(f"it writes to {path}")
    elif event in _BLOCKED_EVENTS:
        raise BlockedError(f"it calls {event}")
