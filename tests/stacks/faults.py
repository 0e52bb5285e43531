"""Strikes at the nth call or return within the package: with Ctrl-C, a kill, or a full disk."""

import contextlib
import errno
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import batchenv
from batchenv.recorders import episode_file
from batchenv.recorders.monitor.stats_file import StatsFile
from batchenv.system.files import cannot_write
from batchenv.wrappers import recording

PLACES = (str(Path(batchenv.__file__).parent), str(Path(__file__).with_name("oracle.py")))


@contextlib.contextmanager
def striking(count, strike):
    """These are the instants at which Python looks for signals, but for the ends of loops."""
    pid = os.getpid()

    def count_down(frame, event, _):
        nonlocal count
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PLACES):
            count -= 1
            if count < 0 or os.getpid() != pid:
                sys.setprofile(None)
                if os.getpid() == pid:
                    strike()

    sys.setprofile(count_down)
    try:
        yield
    finally:
        sys.setprofile(None)


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def kill_a_worker(others, choice):
    """``others`` are the children that this process had before it made the stack."""
    me = psutil.Process()
    with contextlib.suppress(psutil.NoSuchProcess):
        workers = [p for p in me.children() if p not in others and p.name() == me.name()]
        if workers:
            workers[choice % len(workers)].kill()


@contextlib.contextmanager
def disk_that_fills(flag):
    """Every recorder's writes fail while the file ``flag`` exists, in forked workers too."""

    def if_there_is_room(write):
        def checked(*args):
            if flag.exists():
                raise cannot_write(flag, OSError(errno.ENOSPC, "No space left on device"))
            return write(*args)

        return checked

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [
            (episode_file, "write_episode"),
            (StatsFile, "add"),
            (recording._Log, "_write"),
        ]:
            patch.setattr(owner, name, if_there_is_room(getattr(owner, name)))
        yield
