"""What is particular to Windows. ``posix.py`` has the same public names, and documents them.

A *descriptor* is a Win32 handle here.
"""

from __future__ import annotations

import sys

assert sys.platform == "win32"  # type checkers for other systems stop here

import _winapi
import contextlib
import ctypes
import functools
import msvcrt
import os
import signal
import subprocess
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID, UINT
from pathlib import Path
from typing import Any, BinaryIO

IS_X86 = sysconfig.get_platform() == "win-amd64"
APART_FROM_CTRL_C: dict[str, Any] = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
WAKING_SIGNAL = signal.SIGINT  # the only one that ends a sleep

_MAX_TRANSFER = 1 << 30  # bytes in one call
_PIPE_BYTES = 1 << 16
_MAX_WAITED = 62  # handles in one wait; Windows takes 64, and Python adds one for Ctrl-C
_RENAME_SECONDS = 5.0
_STUCK_MILLISECONDS = 29_000
_PAGE_BYTES = 4096
_PAGE_READWRITE, _FILE_MAP_WRITE, _CREATE_SUSPENDED, _WT_EXECUTEONLYONCE = 4, 2, 4, 8
_SEM_NOGPFAULTERRORBOX = 2
_EXTENDED_LIMIT_INFORMATION = 9
_DIE_ON_UNHANDLED_EXCEPTION, _KILL_ON_JOB_CLOSE = 0x400, 0x2000
_CRASHES = {
    0xC0000005: "an access violation",
    0xC0000017: "no memory left",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "a call of abort",
}

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_SIZE = ctypes.c_size_t


def _win32(name: str, result: Any, *arguments: Any) -> Any:
    """Return a function of kernel32, which raises ``OSError`` where that gives zero."""

    def check(value: Any, *_: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _kernel32[name]
    function.restype = result
    function.argtypes = arguments
    function.errcheck = check
    return function


_assign_to_job = _win32("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_create_event = _win32("CreateEventW", HANDLE, LPVOID, BOOL, BOOL, LPVOID)
_create_job = _win32("CreateJobObjectW", HANDLE, LPVOID, LPVOID)
_create_mapping = _win32("CreateFileMappingW", HANDLE, HANDLE, LPVOID, DWORD, DWORD, DWORD, LPVOID)
_create_thread = _win32("CreateThread", HANDLE, LPVOID, _SIZE, LPVOID, LPVOID, DWORD, LPVOID)
_map_view = _win32("MapViewOfFile", LPVOID, HANDLE, DWORD, DWORD, DWORD, _SIZE)
_memory_status = _win32("GlobalMemoryStatusEx", BOOL, LPVOID)
_read_file = _win32("ReadFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_read_memory = _win32("ReadProcessMemory", BOOL, HANDLE, LPVOID, LPVOID, _SIZE, LPVOID)
_register_wait = _win32(
    "RegisterWaitForSingleObject", BOOL, LPVOID, HANDLE, LPVOID, HANDLE, DWORD, DWORD
)
_set_event = _win32("SetEvent", BOOL, HANDLE)
_set_job = _win32("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
_terminate_job = _win32("TerminateJobObject", BOOL, HANDLE, UINT)
_unmap_view = _win32("UnmapViewOfFile", BOOL, LPVOID)
_write_file = _win32("WriteFile", BOOL, HANDLE, LPVOID, DWORD, LPVOID, LPVOID)

close = _winapi.CloseHandle
give_way = _kernel32.SwitchToThread


# Files.


def duplicate(descriptor: int) -> int:
    process = _winapi.GetCurrentProcess()
    return _winapi.DuplicateHandle(
        process, descriptor, process, 0, False, _winapi.DUPLICATE_SAME_ACCESS
    )


def keep_from_children(descriptor: int) -> None:
    os.set_handle_inheritable(descriptor, False)


def open_nameless_file() -> int:
    # Windows deletes it with its last handle, and keeps a short-lived file in memory if it can.
    path = os.path.join(tempfile.gettempdir(), f"batchenv-{os.urandom(8).hex()}")
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_TEMPORARY | os.O_SHORT_LIVED)
    try:
        return duplicate(msvcrt.get_osfhandle(fd))
    finally:
        os.close(fd)


def reserve(descriptor: int, size: int) -> None:
    status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which begins with its own size
    _memory_status(status)
    if size > status[1]:
        raise OSError("that is more than this machine has")
    write_at(descriptor, b"\0", size - 1)


def _position(offset: int) -> Any:
    """Return an OVERLAPPED struct, which tells a read or a write where to start."""
    return (ctypes.c_uint64 * 4)(0, 0, offset, 0)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    count = DWORD()
    for start in range(0, len(data), _MAX_TRANSFER):
        part = data[start : start + _MAX_TRANSFER]
        _write_file(descriptor, part, len(part), ctypes.byref(count), _position(offset + start))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    data, count = ctypes.create_string_buffer(size), DWORD()
    for start in range(0, size, _MAX_TRANSFER):
        part = ctypes.byref(data, start), min(size - start, _MAX_TRANSFER)
        _read_file(descriptor, *part, ctypes.byref(count), _position(offset + start))
    return data.raw


def map_file(descriptor: int, size: int) -> tuple[int, Callable[[], object]]:
    mapping = _create_mapping(descriptor, None, _PAGE_READWRITE, *divmod(size, 1 << 32), None)
    try:
        address = _map_view(mapping, _FILE_MAP_WRITE, 0, 0, size)
    finally:
        close(mapping)
    return address, functools.partial(_unmap_view, address)


def open_pipe() -> tuple[int, int]:
    return _winapi.CreatePipe(None, _PIPE_BYTES)


def read_available(descriptor: int) -> bytes:
    try:
        size = _winapi.PeekNamedPipe(descriptor)[0]
    except BrokenPipeError:
        return b""
    return _winapi.ReadFile(descriptor, size)[0] if size else b""  # type: ignore[arg-type]


def open_for_writing(descriptor: int) -> BinaryIO:
    fd = msvcrt.open_osfhandle(descriptor, os.O_WRONLY | os.O_NOINHERIT)
    return open(fd, "wb", closefd=False)


def hold_while_writing(file: BinaryIO) -> None:
    """There is nothing to do, since Windows does not delete a file that is open."""


def remove_unless_held(path: Path) -> None:
    with contextlib.suppress(OSError):
        # A writer closes its file in order to rename it, so a new one may be in use.
        if time.time() - path.stat().st_mtime > 60:
            path.unlink()


def rename_over(file: BinaryIO, path: Path) -> None:
    """Windows renames nothing while either file is open, as in a reader or a virus scanner."""
    file.close()
    deadline = time.monotonic() + _RENAME_SECONDS
    while True:
        try:
            return os.replace(file.name, path)
        except PermissionError as error:
            if path.is_dir():
                raise
            if time.monotonic() > deadline:
                reason = "a program has it open, or it is read-only"
                raise PermissionError(error.errno, reason) from error
        time.sleep(0.01)


@contextlib.contextmanager
def reading_own_memory() -> Iterator[Callable[[int, int], bytes]]:
    def read(address: int, size: int) -> bytes:
        data = ctypes.create_string_buffer(size)
        done = 0
        with contextlib.suppress(OSError):
            while done < size:  # a page at a time, since a read fails as a whole
                count = min(size - done, _PAGE_BYTES - (address + done) % _PAGE_BYTES)
                where = ctypes.byref(data, done)
                _read_memory(_winapi.GetCurrentProcess(), address + done, where, count, None)
                done += count
        return data.raw[:done]

    yield read


def has_symbol(name: str) -> bool:
    return hasattr(ctypes.pythonapi, name) or hasattr(ctypes.CDLL("ucrtbase"), name)


# Signals.


def wake_main_thread() -> None:
    signal.raise_signal(WAKING_SIGNAL)


def note_handler_in_c(number: int) -> Callable[[], object]:
    get = ctypes.PYFUNCTYPE(LPVOID, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    put = ctypes.PYFUNCTYPE(LPVOID, ctypes.c_int, LPVOID)(("PyOS_setsig", ctypes.pythonapi))
    return functools.partial(put, number, get(number))


# Worker processes.


def reducers_for_children() -> dict[type, Callable[[Any], Any]]:
    from multiprocessing import connection, context
    from multiprocessing.reduction import ForkingPickler

    def reduce_pipe(pipe: Any) -> Any:
        # The library's own way serves one child, but this pickle goes to every worker.
        spawning: Any = context.get_spawning_popen()
        return type(pipe), (
            spawning.duplicate_for_child(pipe.fileno()),
            pipe.readable,
            pipe.writable,
        )

    reducers = ForkingPickler._extra_reducers.items()  # type: ignore[attr-defined]
    module = "multiprocessing.sharedctypes"
    found = {kind: each for kind, each in reducers if getattr(each, "__module__", "") == module}
    return {**found, connection.PipeConnection: reduce_pipe}


def _wait(handles: Sequence[int], seconds: float | None) -> int | None:
    """Return the index of the first handle that is signalled, or ``None`` if none is."""
    milliseconds = _winapi.INFINITE if seconds is None else round(seconds * 1000)
    try:
        index = _winapi.WaitForMultipleObjects(handles, False, milliseconds)
    except InterruptedError:  # by a Ctrl-C whose handler has raised nothing
        return None
    return None if index == _winapi.WAIT_TIMEOUT else index


class Bell:
    """It is an event in each direction. A third event, or the end of a process, is the hang-up."""

    def __init__(self, incoming: int, outgoing: int, hang_up: int) -> None:
        self._outgoing = outgoing
        self._hang_up = hang_up
        self._waited = [incoming, hang_up]
        self._open = [incoming, outgoing, hang_up]

    def watch(self, process: int, heeds_hang_up: bool) -> None:
        self._waited = [*self._waited[: 1 + heeds_hang_up], process]

    def ring(self) -> None:
        if self._open:
            _set_event(self._outgoing)

    def sleep(self, seconds: float | None) -> bool:
        return bool(_wait(self._waited, seconds))

    @staticmethod
    def sleep_on_any(bells: Sequence[Bell], seconds: float) -> list[Bell]:
        owners = [(bell, handle) for bell in bells for handle in bell._waited]
        # More handles than one wait takes are looked at in turn, and often.
        if len(owners) > _MAX_WAITED:
            seconds = min(seconds, 0.001)
        for start in range(0, len(owners), _MAX_WAITED):
            some = owners[start : start + _MAX_WAITED]
            is_last = start + _MAX_WAITED >= len(owners)
            index = _wait([handle for _, handle in some], seconds if is_last else 0)
            if index is not None:
                bell, handle = some[index]
                return [] if handle == bell._waited[0] else [bell]
        return []

    def hang_up(self) -> None:
        if self._open:
            _set_event(self._hang_up)

    def close(self) -> None:
        while self._open:
            close(self._open.pop())


_spawning = threading.Lock()  # a handle is inheritable only while one child is being started


class Child:
    """The worker and all that it starts are in a *job*, which Windows ends with its last handle.

    The worker has a handle too, so that it can close its env after the caller has died.
    """

    def __init__(self) -> None:
        self.pid = 0
        self._status: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        with contextlib.ExitStack() as undo:

            def own(handle: int) -> int:
                undo.callback(close, handle)
                return handle

            down, up, self._interrupt = (own(_create_event(None, 0, 0, None)) for _ in range(3))
            hang_up = own(_create_event(None, True, 0, None))  # this one stays set
            caller = own(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, os.getpid()))
            self._job = own(_create_job(None, None))
            limits = (DWORD * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            limits[4] = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
            _set_job(self._job, _EXTENDED_LIMIT_INFORMATION, limits, ctypes.sizeof(limits))
            undo.pop_all()
        self.bell = Bell(up, down, hang_up)
        self._open = [self._interrupt, caller, self._job]
        self.descriptors = [down, up, hang_up, *self._open]

    def spawn(
        self,
        command: list[str],
        directory: str | None,
        variables: Mapping[str, str],
        inherited: Sequence[int],
    ) -> None:
        base = getattr(sys, "_base_executable", sys.executable)
        if command[0] == sys.executable != base:
            # A venv's python.exe only starts the real one, as a child that is not in our job.
            variables = {**variables, "__PYVENV_LAUNCHER__": sys.executable}
            command = [base, *command[1:]]
        handles = [*self.descriptors, *inherited]
        with _spawning, contextlib.ExitStack() as stack:
            for handle in handles:
                stack.callback(keep_from_children, handle)
                os.set_handle_inheritable(handle, True)
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                cwd=directory,
                env=variables,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles}),
                **APART_FROM_CTRL_C,
            )
        self.pid = self._popen.pid
        process = duplicate(self._popen._handle)  # type: ignore[attr-defined]
        self._open.append(process)
        self.bell.watch(process, heeds_hang_up=False)
        # The worker starts nothing before its first request, so nothing escapes the job.
        _assign_to_job(self._job, process)

    def has_exited(self) -> bool:
        if self._status is None and self._popen is not None:
            self._status = self._popen.poll()
            if self._status is not None:
                self._popen = None
                if self._open:
                    _terminate_job(self._job, 1)
        return self._popen is None

    def interrupt(self) -> None:
        if self._open:
            _set_event(self._interrupt)

    def kill(self) -> None:
        if not self.has_exited() and self._popen is not None:
            self._popen.kill()

    def fate(self) -> str:
        if self._status is None:
            return "stopped answering"
        if self._status >= 0xC0000000:
            return f"crashed with {_CRASHES.get(self._status, f'status {self._status:#X}')}"
        return f"exited with status {self._status}"

    def close(self) -> None:
        self.bell.close()
        while self._open:
            close(self._open.pop())


class Parent:
    def __init__(
        self,
        descriptors: Sequence[int],
        interrupt: Callable[[], None],
        finish_seconds: float,
        close_seconds: float,
    ) -> None:
        incoming, outgoing, hang_up, asks_to_stop, self._caller, self._job = descriptors
        self.bell = Bell(incoming, outgoing, hang_up)
        self.bell.watch(self._caller, heeds_hang_up=True)
        _kernel32.SetErrorMode(_SEM_NOGPFAULTERRORBOX)  # a crash must not wait for a click
        signal.signal(WAKING_SIGNAL, lambda *_: interrupt())

        def watch() -> None:
            if _wait([asks_to_stop, self._caller], None):
                time.sleep(finish_seconds)
            wake_main_thread()
            _wait([self._caller], None)
            time.sleep(close_seconds)
            _terminate_job(self._job, 1)

        threading.Thread(target=watch, name="batchenv-lifeline", daemon=True).start()
        # That thread cannot run if C code is stuck holding the GIL. So the caller's death also
        # resumes a thread that only calls Sleep, and the end of that thread ends the job.
        sleep, resume, terminate = (
            ctypes.cast(_kernel32[name], LPVOID)
            for name in ("Sleep", "ResumeThread", "TerminateJobObject")
        )
        sleeper = _create_thread(None, 0, sleep, _STUCK_MILLISECONDS, _CREATE_SUSPENDED, None)
        for waited, function, argument in (
            (self._caller, resume, sleeper),
            (sleeper, terminate, self._job),
        ):
            wait = ctypes.byref(HANDLE())
            _register_wait(wait, waited, function, argument, _winapi.INFINITE, _WT_EXECUTEONLYONCE)

    def leave(self, was_interrupted: bool) -> None:
        if _wait([self._caller], 0) is not None:
            _terminate_job(self._job, 1)
