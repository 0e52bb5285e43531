"""Makes ``.venv``, and installs the checkout in it with all that a command needs.

It uses only the standard library, since it runs before anything is installed. It does nothing more
until what it installs has changed.
"""

from __future__ import annotations

import concurrent.futures
import ctypes.util
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = PROGRAMS / ("python.exe" if sys.platform == "win32" else "python")
# It lists what pip could not install, whose tests are then skipped.
NOT_INSTALLED = VENV / "not-installed"
TORCH = "torch==2.13.0"

# By a program, a library or a file that shows that they are there: Debian's packages.
_DEBIAN = {
    "cc": "gcc libc6-dev",
    "libgthread-2.0": "libglib2.0-0",  # for procgen
    "Xvfb xdotool xrdb": "xvfb xdotool x11-xserver-utils libgl1 libglx-mesa0 libgl1-mesa-dri "
    "libglu1-mesa libfontconfig1",
    "Xvnc x11vnc xterm xev xrandr xtigervncviewer": "tigervnc-standalone-server tigervnc-viewer "
    "x11vnc xterm xfonts-base x11-utils",
    "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf": "fonts-dejavu-core",
    "libEGL": "libegl1",
    "curl": "curl",
    "chromium chromedriver": "chromium chromium-driver",
}


def run(*command: str | Path) -> None:
    """Run a step of the set-up. What it prints goes to standard error."""
    subprocess.run(command, check=True, stdout=sys.stderr)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def apt_install(*packages: str) -> None:
    """System packages are installed only as root; or in CI, where sudo asks for no password."""
    if not shutil.which("apt-get") or (os.geteuid() and not os.environ.get("CI")):
        say(f"Going on without these Debian packages, which need root: {' '.join(packages)}")
        return
    apt = ["sudo", "-n"] if os.geteuid() else []
    apt += ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    run(*apt, "update")
    run(*apt, "install", "-y", "--no-install-recommends", *packages)


def pip_install(*arguments: str | Path, python: Path = PYTHON) -> None:
    # Compiling every module now takes longer than compiling the few that are used.
    options = "--quiet", "--disable-pip-version-check", "--no-compile"
    run(python, "-m", "pip", "install", *options, *arguments)


def install_pinned(*arguments: str | Path) -> None:
    pip_install("--constraint", ROOT / "constraints.txt", *arguments)


def install_cpu_torch(*arguments: str | Path, python: Path = PYTHON) -> None:
    """PyPI's build for Linux brings gigabytes of CUDA. So take a wheel that pip already knows of,
    or else one from PyTorch's own index."""
    torch = "--no-deps", *arguments, TORCH
    if sys.platform != "linux":
        return pip_install(*torch, python=python)
    try:
        pip_install("--no-index", *torch, python=python)
    except subprocess.CalledProcessError:
        index = "https://download.pytorch.org/whl/cpu"
        pip_install("--retries", "1", "--index-url", index, *torch, python=python)


def _site_packages() -> Path:
    source = "import sysconfig; print(sysconfig.get_path('platlib'))"
    return Path(subprocess.check_output([PYTHON, "-c", source], text=True).strip())


def _if_possible(name: str, install: Callable[[], None]) -> None:
    try:
        install()
    except subprocess.CalledProcessError:
        say(f"Going on without {name}")
        with NOT_INSTALLED.open("a", encoding="utf-8") as file:
            print(name, file=file)


def _is_on_this_machine(name: str) -> bool:
    if name.startswith("lib"):
        return ctypes.util.find_library(name.removeprefix("lib")) is not None
    return os.path.isfile(name) if name.startswith("/") else shutil.which(name) is not None


def _install_programs() -> None:
    """Install the programs that the tests and benchmarks run."""
    missing = [
        package
        for signs, packages in _DEBIAN.items()
        if not all(map(_is_on_this_machine, signs.split()))
        for package in packages.split()
    ]
    if missing and sys.platform == "linux":
        apt_install(*missing)


def _install_gym3() -> None:
    # Their requirements pin NumPy below 2.
    install_pinned("--no-deps", "gym3", "gym", "gym_notices", "filelock")


def _install_procgen() -> None:
    # Its wheels stop at Python 3.10, but hold only Python and a plain C library.
    options = "--no-deps", "--python-version", "3.10", "--only-binary", ":all:", "--upgrade"
    install_pinned(*options, "--target", _site_packages(), "procgen")


def _install_visdom() -> None:
    # Its setup.py imports pkg_resources, which newer setuptools lack.
    pip_install("wheel", "setuptools<80")
    install_pinned("--no-build-isolation", "visdom")


def _install_envpool() -> None:
    install_pinned("--only-binary", "envpool", "envpool")
    # It cannot be imported without its assets, but their 500 MB of meshes and textures can go.
    for path in _site_packages().glob("envpool_assets*/**/*"):
        if path.suffix.lower() in (".obj", ".stl", ".msh", ".png"):
            path.unlink()


def _install_rl_zoo() -> None:
    # Its link to the model hub requires MoviePy, which would hold Pillow back.
    install_pinned("huggingface_hub", "optuna", "pytablewriter", "pyyaml", "rich", "wasabi")
    install_pinned("--no-deps", "rl_zoo3", "sb3_contrib", "sb3-team-hf-integration")


def _install_peers() -> None:
    """Install what the tests and benchmarks compare with, or what not every system has."""
    _install_gym3()
    install_pinned("--no-deps", "moviepy", "decorator", "proglog", "python-dotenv")
    _if_possible("procgen", _install_procgen)
    _if_possible("visdom", _install_visdom)
    fetch = ROOT / "scripts" / "fetch_old_gym.py"
    _if_possible("gym 0.21", lambda: run(PYTHON, fetch, VENV / "old-gym"))
    _if_possible("envpool", _install_envpool)
    _if_possible("minari", lambda: install_pinned("minari[hdf5]"))
    _if_possible("ray", lambda: install_pinned("ray"))
    _if_possible("rl_zoo3", _install_rl_zoo)


def _install_everything(extra: str) -> None:
    site_packages, staged = _site_packages(), VENV / "staged"
    shutil.rmtree(staged, ignore_errors=True)
    NOT_INSTALLED.unlink(missing_ok=True)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        beside = [threads.submit(_install_programs)]
        if not (site_packages / "torch").exists():
            # pip uses one core. A second one unpacks torch where the first will not trip on it.
            beside.append(
                threads.submit(_if_possible, "torch", lambda: install_cpu_torch("--target", staged))
            )
        install_pinned("--editable", f"{ROOT}[{extra}]")
        _install_peers()
        for job in beside:
            job.result()
    for path in staged.glob("*torch*"):
        path.rename(site_packages / path.name)
    if (site_packages / "torch").exists():
        install_pinned(TORCH, "stable-baselines3", "torchrl", "skrl")


def fingerprint(*scripts: str) -> str:
    """Return a text that changes whenever what these scripts install may have changed."""
    paths = ["setup.cfg", "constraints.txt", *scripts]
    return hashlib.sha1(b"".join((ROOT / path).read_bytes() for path in paths)).hexdigest()[:12]


def set_up(extra: str) -> None:
    """Install ``batchenv[extra]``, and put the venv's programs first on this process's path."""
    if not PYTHON.exists():
        if importlib.util.find_spec("ensurepip") is None:
            apt_install("python3-venv")
        run(sys.executable, "-m", "venv", VENV)
    os.environ["VIRTUAL_ENV"] = str(VENV)
    os.environ["PATH"] = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    # Many containers set this. Each of the tests' workers would then compile all that it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    stamp = VENV / f"installed-{extra}-{fingerprint('scripts/environment.py')}"
    has_everything = stamp.with_name(stamp.name.replace(extra, "test", 1)).exists()
    if stamp.exists() or has_everything:
        return
    say(f"Installing batchenv[{extra}] in {VENV}")
    if extra == "all":
        pip_install("--editable", f"{ROOT}[all]")
    elif extra == "test":
        _install_everything(extra)
    else:
        install_pinned("--editable", f"{ROOT}[{extra}]")
        _install_gym3()
    stamp.touch()
