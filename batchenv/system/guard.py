"""Ends all that a desktop or a worker has started, wherever those processes have gone.

Run as a program, it guards a desktop whose owner may be killed: when its standard input ends, it
ends the desktop's processes and removes its directory. It imports nothing of ours, to be small.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterable

# Variables that a program gets, and passes on to all that it starts. Their values are marks.
DESKTOP_MARK = "BATCHENV_DESKTOP"
WORKER_MARK = "BATCHENV_WORKER"


def outside_the_worker() -> dict[str, str]:
    """The environment for a process that must outlive a worker, in order to clean up after it."""
    return {name: value for name, value in os.environ.items() if name != WORKER_MARK}


def end_processes(groups: Iterable[int], variable: str, mark: str) -> None:
    """Kill the process groups, and every other process whose ``variable`` starts with ``mark``."""
    for group in groups:
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    entry = f"\0{variable}={mark}".encode()
    for _ in range(100):  # one may start another while it is being looked for
        found = False
        for name in os.listdir("/proc") if os.path.isdir("/proc") else ():
            with contextlib.suppress(OSError, ValueError):
                pid = int(name)
                with open(f"/proc/{pid}/environ", "rb") as file:
                    if pid != os.getpid() and entry in b"\0" + file.read():
                        os.kill(pid, signal.SIGKILL)
                        found = True
        if not found:
            return
        time.sleep(0.01)


def main(directory: str) -> None:
    """Each line of input gives the X server's process group, and the program's or 0."""
    server = program = 0
    for line in sys.stdin:
        server, program = map(int, line.split())
    end_processes([program] if program else [], DESKTOP_MARK, directory + os.sep)
    # Asked first, so that it removes its socket and its lock.
    with contextlib.suppress(OSError):
        for signum in [signal.SIGTERM, *[0] * 20, signal.SIGKILL] if server else ():
            os.killpg(server, signum)
            time.sleep(0.05)
    shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
