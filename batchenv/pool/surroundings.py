"""The environment and settings that a worker on this machine inherits from its caller.

They are captured when the pool is made, so that a restarted worker gets the same as the first.
"""

from __future__ import annotations

import collections
import contextlib
import io
import os
import subprocess
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cloudpickle

from batchenv.pool.log_pipe import LogWriter, Routes, find_routes
from batchenv.pool.settings import InterpreterSettings
from batchenv.system.host import host

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# An MPI launcher's variables would make a worker that imports mpi4py pose as its parent's rank.
_MPI_PREFIXES = ("OMPI_", "PMI_")
_kept_alive: dict[int, object] = {}


@dataclass(frozen=True)
class Surroundings:
    interpreter: list[str]  # the command that starts Python, with its flags
    environ: dict[str, str]
    directory: str | None  # None if the working directory has been deleted
    path: list[str]
    settings: InterpreterSettings
    log_routes: Routes
    multiprocessing: dict[str, Any]  # data for `multiprocessing.spawn.prepare`, if it is in use
    tracker_fd: int | None  # the descriptor of multiprocessing's resource tracker, if it is running
    fds: list[int]  # the descriptors that the worker inherits

    @classmethod
    def capture(cls) -> Surroundings:
        directory = None
        with contextlib.suppress(FileNotFoundError):
            directory = os.getcwd()
        # These private names are those that `multiprocessing` uses, on Python 3.10 to 3.14.
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        tracking = sys.modules.get("multiprocessing.resource_tracker")
        tracker_fd = None if tracking is None else tracking._resource_tracker._fd
        spawn = sys.modules.get("multiprocessing.spawn")
        executable = (spawn and spawn.get_executable()) or sys.executable
        return cls(
            interpreter=[os.fsdecode(executable), *flags],
            environ=dict(os.environ),
            directory=directory,
            path=list(map(str, sys.path)),
            settings=InterpreterSettings.capture(),
            log_routes=find_routes(),
            multiprocessing=_multiprocessing_data(),
            tracker_fd=tracker_fd,
            fds=[] if tracker_fd is None else [tracker_fd],
        )

    def directory_to_enter(self) -> str | None:
        """Return the working directory, or ``None`` if it has been deleted in the meantime."""
        return self.directory if self.directory and os.path.isdir(self.directory) else None

    def environ_to_spawn_with(self) -> dict[str, str]:
        variables = {k: v for k, v in self.environ.items() if not k.startswith(_MPI_PREFIXES)}
        if not variables.keys() & set(_THREAD_VARIABLES):
            variables.update(dict.fromkeys(_THREAD_VARIABLES, "1"))
        variables.setdefault("NUMBA_NUM_THREADS", "1")
        return variables

    def enter_spawned(self, logs: LogWriter) -> None:
        """Set up a spawned worker, which already has the environment, path and directory."""
        self.settings.apply()
        logs.follow(self.log_routes)
        for fd in self.fds:
            host.keep_from_children(fd)
        if self.multiprocessing:
            from multiprocessing import resource_tracker, spawn

            spawn.prepare(self.multiprocessing)
            # With a tracker of its own, a worker's exit would delete the caller's shared memory.
            resource_tracker._resource_tracker._fd = self.tracker_fd  # type: ignore[attr-defined]

    def enter_forked(self) -> None:
        """Set up a forked worker, which already has the caller's log handlers.

        The caller may have changed since the pool was made, so this restores what was captured.
        """
        # A worker is a background process of its terminal, so reading from that would stop it.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        sys.stdin = open(0, closefd=False)  # noqa: SIM115 (it is the process's own)
        os.environ.clear()
        os.environ.update(self.environ)
        if (directory := self.directory_to_enter()) is not None:
            os.chdir(directory)
        sys.path[:] = self.path
        self.settings.apply()

    def dump(self, make: Callable[..., Any]) -> bytes:
        """Pickle ``make``, with any queues, locks, pipes and values of ``multiprocessing``."""
        if not self.multiprocessing:
            return cloudpickle.dumps(make)  # type: ignore[no-any-return]
        from multiprocessing import context

        reducers = host.reducers_for_children()

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            dispatch_table = collections.ChainMap(reducers, cloudpickle.Pickler.dispatch_table)

        data = io.BytesIO()
        duplicates: list[int] = []
        weakref.finalize(self, _close_all, duplicates)
        context.set_spawning_popen(_Spawning(duplicates))  # type: ignore[arg-type]
        try:
            Pickler(data, cloudpickle.DEFAULT_PROTOCOL).dump(make)
        finally:
            context.set_spawning_popen(None)
        self.fds.extend(duplicates)
        if b"multiprocessing" in data.getvalue():
            # A shared object is freed with its last reference, but a restart will need it.
            _kept_alive[id(self)] = make
            weakref.finalize(self, _kept_alive.pop, id(self))
        return data.getvalue()


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        host.close(fd)


def _multiprocessing_data() -> dict[str, Any]:
    library = sys.modules.get("multiprocessing")
    if library is None:
        return {}
    data: dict[str, Any] = {"authkey": bytes(library.current_process().authkey)}
    if (start_method := library.get_start_method(allow_none=True)) is not None:
        data["start_method"] = start_method
    return data


@dataclass
class _InheritedFd:
    fd: int

    def detach(self) -> int:
        return self.fd


@dataclass
class _Spawning:
    """The stand-in for a ``Popen`` that ``multiprocessing`` objects need while being pickled."""

    fds: list[int]
    DupFd = _InheritedFd

    def duplicate_for_child(self, fd: int) -> int:
        # The caller may close its descriptor, and by a restart the number could be another file's.
        self.fds.append(host.duplicate(fd))
        return self.fds[-1]
