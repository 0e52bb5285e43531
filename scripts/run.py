"""Sets up .venv and runs one of the project's commands, on any system.

    python scripts/run.py batchenv ARGUMENTS    the batchenv command
    python scripts/run.py test [ARGUMENTS]      the checks and the tests; arguments go to pytest
    python scripts/run.py benchmark [NAMES]     the speed of batchenv beside its peers
    python scripts/run.py docs                  serves the manual as a site, on loopback
    python scripts/run.py soak                  half an hour of kills and stops
    python scripts/run.py pin                   moves constraints.txt to the newest releases

The tests take these options of their own:

    --quick      only the core's tests, which need no torch, Ray or browser
    --all        the sweeps and soaks too
    --windows    the tests for Windows, under Wine; with --quick, the part that CI runs
    --arm        the twins' self-check on 64-bit ARM, under QEMU
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import other_systems
from environment import NOT_INSTALLED, PROGRAMS, PYTHON, ROOT, VENV, set_up

QUICK_TESTS = [
    "batchenv/core",
    "batchenv/pool/env.py",
    "batchenv/wrappers",
    "tests/stacks",
    "tests/wrappers",
    "tests/test_conformance.py",
    "tests/test_env.py",
    "tests/test_lost_steps.py",
    "tests/test_types.py",
    "tests/pool/test_failures.py",
    "tests/pool/test_pool.py",
    "tests/recorders/test_ctrl_c.py",
    "tests/recorders/test_trajectory.py",
]
QUICK_WINDOWS_TESTS = ["tests/pool/test_failures.py", "tests/test_every_system.py"]
WINDOWS_TESTS = QUICK_WINDOWS_TESTS + [
    "tests/pool/test_pool.py",
    "tests/pool/test_surroundings.py",
    "tests/twins/test_self_checks.py",
]


def call(*command: str | Path, **variables: str) -> int:
    """Run a program in the foreground. A Ctrl-C is its own to handle."""
    earlier = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        return subprocess.call(command, env={**os.environ, **variables})
    finally:
        signal.signal(signal.SIGINT, earlier)


def check_style() -> int:
    ruff = PROGRAMS / "ruff"
    return call(ruff, "check", ".") or call(ruff, "format", "--check", ".")


def check_types(arguments: list[str]) -> int:
    if NOT_INSTALLED.exists():
        missing = ", ".join(NOT_INSTALLED.read_text("utf-8").splitlines())
        print(f"Types are not checked, since these are not installed: {missing}")
        return 0
    # On the core that mypy leaves idle, this compiles what every test process is about to import.
    collect = [PYTHON, "-m", "pytest", "--collect-only", *arguments]
    with subprocess.Popen(collect, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        return call(PYTHON, "-m", "mypy", "--platform", "linux")


def test(arguments: list[str]) -> int:
    os.chdir(ROOT)
    is_quick = "--quick" in arguments
    pytest = "-m", "pytest", "-n", "3"
    others = [each for each in arguments if each not in ("--windows", "--arm", "--quick")]
    names_tests = any(each.startswith("tests") for each in others)
    windows_tests = [] if names_tests else QUICK_WINDOWS_TESTS if is_quick else WINDOWS_TESTS
    if "--arm" in arguments:
        set_up("test-quick")
        self_checks = "tests/twins/test_self_checks.py", "--all", "--timeout", "3600"
        return other_systems.arm_python("-m", "pytest", *self_checks, *others)
    if "--windows" in arguments and sys.platform != "win32":
        set_up("test-quick")
        return other_systems.windows_python(*pytest, *others, *windows_tests)
    if sys.platform == "win32":
        set_up("test-windows")
        return check_style() or call(PYTHON, *pytest, *others, *windows_tests)
    if is_quick:
        set_up("test-quick")
        return check_style() or call(PYTHON, *pytest, *arguments, *QUICK_TESTS)
    set_up("test")
    return check_style() or check_types(arguments) or call(PYTHON, *pytest, *arguments)


def batchenv(arguments: list[str]) -> int:
    set_up("all")
    command = [str(PROGRAMS / "batchenv"), *arguments]
    if sys.platform != "win32":  # a signal then reaches the command itself
        os.execv(command[0], command)
    return call(*command)


def benchmark(arguments: list[str]) -> int:
    os.chdir(ROOT)
    if "--windows" in arguments and sys.platform != "win32":
        set_up("test-quick")
        return other_systems.windows_python("-m", "benchmarks.on_windows")
    set_up("test")
    return call(PYTHON, "-m", "benchmarks", *arguments)


def docs(arguments: list[str]) -> int:
    os.chdir(ROOT)
    set_up("test")  # the reference imports every extra
    return call(PYTHON, "-m", "mkdocs", *(arguments or ["serve"]))


def soak(arguments: list[str]) -> int:
    os.chdir(ROOT)
    set_up("test")
    # Checkpoints must also go on to the bit for a hundred times as long as the tests try, and in
    # every Atari game.
    checkpoints = [f"tests/experiments/test_{x}.py" for x in ("checkpoints", "exact_or_refused")]
    longer = {"BATCHENV_CHECKPOINT_STEPS": "10000", "BATCHENV_ALL_GAMES": "1"}
    pytest = "-m", "pytest", "-q", "-n", "2", "--timeout", "0", "--all"
    status = call(PYTHON, *pytest, *checkpoints, **longer)
    return status or call(PYTHON, "-m", "tests.soak", *arguments)


def pin(arguments: list[str]) -> int:
    """Run this with Python 3.11 on Linux, as CI has, and then run the tests."""
    constraints = ROOT / "constraints.txt"
    shutil.rmtree(VENV, ignore_errors=True)
    constraints.write_text("", "utf-8")
    set_up("test")
    freeze = [PYTHON, "-m", "pip", "freeze", "--exclude-editable", "--exclude", "torch"]
    lines = [
        "# What the tests run with. scripts/pin writes this file.",
        "# Many of these have dropped Python 3.10, where only the tools are pinned.",
    ]
    for line in subprocess.check_output(freeze, text=True).splitlines():
        is_tool = line.startswith(("mypy==", "pytest", "ruff=="))
        lines.append(line if is_tool else f'{line}; python_version >= "3.11"')
    constraints.write_text("\n".join(lines) + "\n", "utf-8")
    return 0


def main() -> int:
    commands = {each.__name__: each for each in (batchenv, test, benchmark, docs, soak, pin)}
    if len(sys.argv) < 2 or sys.argv[1] not in commands:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        return commands[sys.argv[1]](sys.argv[2:])
    except subprocess.CalledProcessError as error:
        print(f"The set-up failed at: {' '.join(map(str, error.cmd))}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
