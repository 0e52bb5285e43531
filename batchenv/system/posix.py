"""What is particular to Linux and macOS. ``windows.py`` has the same public names.

A *descriptor* is the number by which the system knows a file or a pipe. A child process that
inherits one knows it by the same number.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import mmap
import os
import secrets
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from batchenv.system.guard import WORKER_MARK, end_processes

IS_X86 = os.uname().machine in ("x86_64", "amd64")
# The arguments of `Popen` for a process that the terminal's Ctrl-C must not reach.
APART_FROM_CTRL_C: dict[str, Any] = {"start_new_session": True}
# A signal for `wake_main_thread`. This one is ignored by default, and programs rarely use it.
WAKING_SIGNAL = signal.SIGURG
_SIGACTION_BYTES = 512  # more than the struct takes on any system

close = os.close
duplicate = os.dup
give_way = os.sched_yield


# Files.


def keep_from_children(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)


def open_nameless_file() -> int:
    """Return the descriptor of a new, empty file, which cannot be left behind."""
    if hasattr(os, "memfd_create"):  # not subject to the size of /dev/shm
        try:
            return os.memfd_create("batchenv")
        except OSError:
            pass  # a sandbox may forbid it
    with tempfile.TemporaryFile(prefix="batchenv") as file:
        return os.dup(file.fileno())


def reserve(descriptor: int, size: int) -> None:
    """Back the file with real space now. A page found missing in mid-run would be a bus error."""
    if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
        raise OSError("that is more than this machine has")
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        for offset in range(0, size, 1 << 20):
            write_at(descriptor, bytes(min(1 << 20, size - offset)), offset)


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        rest = rest[written:]
        offset = offset + written


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    while len(data) < size and (more := os.pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


def map_file(descriptor: int, size: int) -> tuple[int, Callable[[], object]]:
    """Map the file's first bytes. Return their address, and a function that unmaps them."""
    # Not mmap.mmap, which keeps a duplicate of the descriptor open for as long as it is mapped.
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_ssize_t, ctypes.c_size_t]
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(os.strerror(ctypes.get_errno()))
    return address, lambda: libc.munmap(address, size)


def open_pipe() -> tuple[int, int]:
    """Return a descriptor for ``read_available``, and one for ``open_for_writing``."""
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    return reader, writer


def read_available(descriptor: int) -> bytes:
    """Return what the pipe holds now, which may be nothing."""
    try:
        return os.read(descriptor, 1 << 20)
    except BlockingIOError:
        return b""


def open_for_writing(descriptor: int) -> BinaryIO:
    return open(descriptor, "wb", closefd=False)


def hold_while_writing(file: BinaryIO) -> None:
    """Keep ``remove_unless_held`` from the file, until it is closed or this process ends."""
    with contextlib.suppress(OSError):  # not every file system has locks
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def remove_unless_held(path: Path) -> None:
    with contextlib.suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # A writer takes its lock before it writes, so a new and empty file may be in use.
        status = os.fstat(file.fileno())
        if status.st_size or time.time() - status.st_mtime > 60:
            path.unlink()


def rename_over(file: BinaryIO, path: Path) -> None:
    """Give a file that has been written and flushed the name ``path``, in place of any other."""
    os.replace(file.name, path)


@contextlib.contextmanager
def reading_own_memory() -> Iterator[Callable[[int, int], bytes]]:
    """Give ``read(address, size)``, which stops at an address that is not mapped."""
    with open("/proc/self/mem", "rb", buffering=0) as memory:

        def read(address: int, size: int) -> bytes:
            try:
                return os.pread(memory.fileno(), size, address)
            except (OSError, OverflowError):
                return b""

        yield read


def has_symbol(name: str) -> bool:
    """Return whether a library that this process has loaded provides the function ``name``."""
    return hasattr(ctypes.CDLL(None), name)


# Signals.


def wake_main_thread() -> None:
    """Have the main thread run its handler for ``WAKING_SIGNAL``, even if it is asleep."""
    signal.pthread_kill(threading.main_thread().ident or 0, WAKING_SIGNAL)


def note_handler_in_c(number: int) -> Callable[[], object]:
    """Return a function that puts back what the system does now for the signal."""
    sigaction = ctypes.CDLL(None).sigaction
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    return lambda: sigaction(number, action, None)


# Worker processes.


def reducers_for_children() -> dict[type, Callable[[Any], Any]]:
    """How to pickle those objects of ``multiprocessing`` that hold a descriptor."""
    from multiprocessing.reduction import ForkingPickler

    modules = [f"multiprocessing.{name}" for name in ("connection", "heap", "sharedctypes")]
    reducers = ForkingPickler._extra_reducers.items()  # type: ignore[attr-defined]
    return {kind: each for kind, each in reducers if getattr(each, "__module__", "") in modules}


class Bell:
    """Lets a caller and a worker wake each other. Each has one, which owns its descriptors.

    It is a pipe in each direction, whose end-of-file tells that the other side has hung up.
    """

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._open = [incoming, outgoing]
        os.set_blocking(outgoing, False)
        self._poll = select.poll()
        self._poll.register(incoming, select.POLLIN)

    def ring(self) -> None:
        """Wake the other side, or cut its next sleep short."""
        try:  # noqa: SIM105 (suppress() would double the cost)
            os.write(self._outgoing, b"\0")
        except OSError:
            pass  # it has rung plenty already, or they are gone, which a wait will find

    def sleep(self, seconds: float | None) -> bool:
        """Wait for a ring, or for ``seconds``. Return whether the other side has hung up."""
        if seconds is None or self._poll.poll(seconds * 1000):
            return not os.read(self._incoming, 256)
        return False

    @staticmethod
    def sleep_on_any(bells: Sequence[Bell], seconds: float) -> list[Bell]:
        """Wait until one of them rings. Return those whose other sides have hung up."""
        poll = select.poll()
        for bell in bells:
            poll.register(bell._incoming, select.POLLIN)
        rung = dict(poll.poll(seconds * 1000))
        return [x for x in bells if x._incoming in rung and not os.read(x._incoming, 256)]

    def hang_up(self) -> None:
        if self._outgoing in self._open:
            self._open.remove(self._outgoing)
            os.close(self._outgoing)

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop())


class Child:
    """A worker process as its caller sees it. The worker makes a ``Parent`` of ``descriptors``."""

    def __init__(self) -> None:
        self.pid = 0
        self._status: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        # It starts with the mark of the worker that this process may be, and so ends with that one.
        self._mark = f"{os.environ.get(WORKER_MARK, '')}{secrets.token_hex(8)}/"
        with contextlib.ExitStack() as undo:
            pipes = []
            for _ in range(3):
                pipes.append(os.pipe())
                for end in pipes[-1]:
                    undo.callback(os.close, end)
            undo.pop_all()
        # Nothing is written to the lifeline. It breaks when the caller is gone.
        down, up, lifeline = pipes
        self.bell = Bell(up[0], down[1])
        self.descriptors = [down[0], up[1], lifeline[0]]
        self._open = [*self.descriptors, lifeline[1]]

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        # The worker inherits the mask, so that a Ctrl-C cannot hit it before it can ignore one.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            for descriptor in self.descriptors:
                self._open.remove(descriptor)
                os.close(descriptor)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def spawn(
        self,
        command: list[str],
        directory: str | None,
        variables: Mapping[str, str],
        inherited: Sequence[int],
    ) -> None:
        """Start a fresh interpreter, which inherits ``descriptors`` and ``inherited``."""
        with self._starting():
            self._popen = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                cwd=directory,
                env={**variables, WORKER_MARK: self._mark},
                pass_fds=[*self.descriptors, *inherited],
            )
            self.pid = self._popen.pid

    def fork(self, prepare: Callable[[], None], run: Callable[[], None]) -> None:
        """Start a copy of this process, which calls the two functions and then exits."""
        with self._starting():
            self.pid = os.fork()
            if not self.pid:
                self._live_as_the_fork(prepare, run)

    def _live_as_the_fork(self, prepare: Callable[[], None], run: Callable[[], None]) -> None:
        status = 1
        try:
            prepare()
            os.environ[WORKER_MARK] = self._mark
            run()
            status = 0
        except SystemExit as error:
            status = error.code if isinstance(error.code, int) else 1
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    def has_exited(self) -> bool:
        """Reap the process if it has exited, and end what it left running."""
        if self._status is None and self.pid:
            if self._popen is not None:
                self._status = self._popen.poll()
            else:
                try:
                    pid, status = os.waitpid(self.pid, os.WNOHANG)
                    self._status = os.waitstatus_to_exitcode(status) if pid else None
                except ChildProcessError:  # the program reaps its children itself
                    self._status = 0
            if self._status is not None:
                end_processes([self.pid], WORKER_MARK, self._mark)
        return self._status is not None or not self.pid

    def interrupt(self) -> None:
        """Have the worker call the function that it gave to its ``Parent``."""
        if not self.has_exited():
            os.kill(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        if not self.has_exited():
            os.kill(self.pid, signal.SIGKILL)

    def fate(self) -> str:
        """Return how the process has ended, in words."""
        if self._status is None:
            return "closed its pipes"
        if self._status >= 0:
            return f"exited with status {self._status}"
        names = {member.value: member.name for member in signal.Signals}
        hint = " (out of memory?)" if self._status == -signal.SIGKILL else ""
        return f"was killed by {names.get(-self._status, f'signal {-self._status}')}{hint}"

    def close(self) -> None:
        self.bell.close()
        while self._open:
            os.close(self._open.pop())

    def disown(self) -> None:
        """In a fork of the caller: close the caller's ends, and forget the worker."""
        self.pid = 0
        self._open = [x for x in self._open if x not in self.descriptors]
        self.close()
        if self._popen is not None:
            self._popen.returncode = 0


class Parent:
    """The caller as a worker sees it. Once this is made, the worker cannot outlive its caller.

    The main thread calls ``interrupt`` when the caller asks for that, or ``finish_seconds`` after
    the caller has died. In the second case the worker is killed ``close_seconds`` later.
    """

    def __init__(
        self,
        descriptors: Sequence[int],
        interrupt: Callable[[], None],
        finish_seconds: float,
        close_seconds: float,
    ) -> None:
        incoming, outgoing, self._lifeline = descriptors
        self.bell = Bell(incoming, outgoing)
        # A process group of its own: Ctrl-C reaches only the caller, which then closes the pool in
        # order, and one signal ends whatever the env has started.
        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: interrupt())
        # A process that the env forks must end quietly when the env terminates it.
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        main = threading.get_ident()

        def watch() -> None:
            os.read(self._lifeline, 1)
            time.sleep(finish_seconds)
            signal.pthread_kill(main, signal.SIGTERM)
            time.sleep(close_seconds)
            _end_everything()

        threading.Thread(target=watch, name="batchenv-lifeline", daemon=True).start()
        if sys.platform == "linux":
            # That thread cannot run if C code is stuck holding the GIL. So the kernel also sends
            # SIGIO when the lifeline breaks, with libc's alarm() as the handler. That is called
            # with the signal's number, 29, and SIGALRM ends the process that many seconds later.
            libc = ctypes.CDLL(None)
            libc.signal(signal.SIGIO, libc.alarm)
            fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def leave(self, was_interrupted: bool) -> None:
        """The env is closed. If the caller is gone, end what the env has started."""
        poll = select.poll()
        poll.register(self._lifeline, select.POLLIN)
        if poll.poll(5):  # a dying process's pipes close one by one, so allow a few milliseconds
            _end_everything()
        if was_interrupted:  # the exit status then names the signal
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)


def _end_everything() -> None:
    """Kill all that the env has started, and then this process."""
    end_processes([], WORKER_MARK, os.environ[WORKER_MARK])
    os.killpg(0, signal.SIGKILL)
