"""Runs Python programs as a user would."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
IS_WINDOWS = sys.platform == "win32"
START_METHODS = ["spawn"] if IS_WINDOWS else ["spawn", "fork"]
# `os.kill` takes this number everywhere. An error then describes the death in these words.
SIGKILL, KILLED = 9, "status 9" if IS_WINDOWS else "SIGKILL"
# The program gets a terminal of its own, so that a Ctrl-C reaches only it and its children.
_APART = {"creationflags": 0x08000000} if IS_WINDOWS else {"start_new_session": True}


def start(source, directory, **options):
    script = directory / "script.py"
    script.write_text(
        f"import sys; sys.path.append({str(ROOT)!r})\n" + textwrap.dedent(source), "utf-8"
    )
    return subprocess.Popen(
        [sys.executable, "-u", str(script)],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **_APART,
        **options,
    )


def run(source, directory, **options):
    """The program's standard output. It must succeed, and so must its threads and workers."""
    process = start(source, directory, **options)
    out, err = process.communicate(timeout=200)
    assert process.returncode == 0 and "Traceback" not in err, err
    return out


def eventually(holds, seconds=20):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
