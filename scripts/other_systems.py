"""Sets up the Pythons of other systems on an x86 Linux machine, so that tests can run on them.

Windows' Python runs under Wine, and that of 64-bit ARM under QEMU. Both come from conda-forge, with
the wheels that PyPI has for those systems.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from pathlib import Path

from environment import ROOT, VENV, apt_install, fingerprint, install_pinned, pip_install, run, say

_PYTHON_VERSION = "3.11"
_ONLY_WHEELS = "--python-version", _PYTHON_VERSION, "--only-binary", ":all:"
_FOR_TWINS = [
    *("numpy", "cloudpickle", "gymnasium", "numba", "mujoco", "imageio", "minigrid"),
    *("hypothesis", "packaging", "psutil", "pytest", "pytest-timeout", "pytest-xdist"),
]
_FOR_WINDOWS = [
    *("ale-py", "opencv-python-headless", "box2d", "dm-env", "pettingzoo", "imageio-ffmpeg"),
    *("zstandard", "uvicorn", "httptools", "websockets", "requests", "tqdm"),
    *("matplotlib", "colorama", "dm-tree"),
]


def _install(
    folder: Path, platform: str, conda: list[str], site_packages: str, pip: list[str]
) -> None:
    stamp = folder / f"installed-{fingerprint('scripts/other_systems.py')}"
    if stamp.exists():
        return
    conda_program = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if conda_program is None:
        sys.exit("The Pythons of other systems come from conda-forge. Install micromamba first.")
    say(f"Installing Python for {platform} in {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    where = "--prefix", folder, "--platform", platform, "--channel", "conda-forge"
    run(conda_program, "create", "--quiet", "--yes", *where, f"python={_PYTHON_VERSION}", *conda)
    install_pinned(*_ONLY_WHEELS, "--target", folder / site_packages, *pip)
    stamp.touch()


def _run_python(command: list[str | Path], variables: dict[str, str]) -> int:
    environment = {**os.environ, **variables}
    for name in ("VIRTUAL_ENV", "DISPLAY"):
        environment.pop(name, None)
    # Wine's standard streams must be pipes.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **streams) as process:
        while data := process.stdout.read1():
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
    return process.returncode


def windows_python(*arguments: str) -> int:
    """Run Windows' Python with these arguments, and return its exit status."""
    if not shutil.which("wine"):
        apt_install("wine", "wine64")
    folder = VENV / "windows" / "python"  # one level up, it would take itself for part of the venv
    wheels = ["--platform", "win_amd64", *_FOR_TWINS, *_FOR_WINDOWS]
    _install(folder, "win-64", ["vc14_runtime", "ucrt"], "Lib/site-packages", wheels)
    if not (folder / "Lib/site-packages/fastapi").exists():
        # A newer pydantic needs bcryptprimitives.dll, which Debian 12's Wine lacks.
        older = "--upgrade", "--platform", "win_amd64", "fastapi==0.115.0", "pydantic==2.7.1"
        pip_install(*_ONLY_WHEELS, "--target", folder / "Lib/site-packages", *older)
    variables = {
        "WINEPREFIX": str(VENV / "wine"),
        "WINEDEBUG": "-all",
        # Microsoft's C library, whose mathematics users get; no installers, and no debugger.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe=d",
        "PYTHONPATH": f"Z:{ROOT}",
    }
    return _run_python(["wine", folder / "python.exe", *arguments], variables)


def arm_python(*arguments: str) -> int:
    """Run the Python of 64-bit ARM with these arguments, and return its exit status."""
    if not shutil.which("qemu-aarch64-static") or not os.path.isdir("/usr/aarch64-linux-gnu"):
        apt_install("qemu-user-static", "libc6-arm64-cross")
    folder = VENV / "arm"
    tags = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 36)]
    site_packages = f"lib/python{_PYTHON_VERSION}/site-packages"
    wheels = [*tags, "--platform=manylinux2014_aarch64", *_FOR_TWINS]
    _install(folder, "linux-aarch64", ["libstdcxx"], site_packages, wheels)
    # This is the processor of Amazon's Graviton 2.
    qemu = ["qemu-aarch64-static", "-cpu", "neoverse-n1", "-L", "/usr/aarch64-linux-gnu"]
    variables = {
        "PYTHONPATH": str(ROOT),
        "MUJOCO_GL": "disable",
        # Otherwise GLFW looks for this by starting Python, which only QEMU can run.
        "PYGLFW_LIBRARY": str(folder / site_packages / "glfw" / "x11" / "libglfw.so"),
    }
    return _run_python([*qemu, folder / "bin" / "python", *arguments], variables)
