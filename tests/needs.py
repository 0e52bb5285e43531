"""Skips the tests that need something which this machine lacks, and says what that is.

It is a pytest plugin. With ``--no-skips``, as in CI, each of those tests fails instead.
"""

import importlib.util
import shutil
import sys
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from batchenv.errors import MissingExtraError
from tests.scripts import IS_WINDOWS

OLD_GYM = Path(sys.prefix) / "old-gym"
# What pip cannot install, with its Debian package.
PROGRAMS = {
    "cc": "gcc",
    "chromedriver": "chromium-driver",
    "chromium": "chromium",
    "x11vnc": "x11vnc",
    "xdotool": "xdotool",
    "xev": "x11-utils",
    "xrandr": "x11-xserver-utils",
    "xrdb": "x11-xserver-utils",
    "xsetroot": "x11-xserver-utils",
    "xterm": "xterm",
    "xtigervncviewer": "tigervnc-viewer",
    "Xvfb": "xvfb",
    "Xvnc": "tigervnc-standalone-server",
}
# What pip cannot install on every system, or `--quick` does without. All else must be there.
PACKAGES = [
    "Box2D",
    "envpool",
    "minari",
    "procgen",
    "ray",
    "rl_zoo3",
    "selenium",
    "skrl",
    "stable_baselines3",
    "torch",
    "torchrl",
    "visdom",
]


def why_missing(name):
    """The reason to skip a test that needs this program or package, if there is one."""
    if name in PROGRAMS:
        reason = f"{name} is not installed (in Debian, it is in {PROGRAMS[name]})"
        return None if shutil.which(name) else reason
    if name == "gym 0.21":
        return None if OLD_GYM.exists() else "gym 0.21 could not be fetched"
    assert name in PACKAGES, name
    if name in sys.modules:
        return None if sys.modules[name] else f"--quick leaves {name} out"
    return None if importlib.util.find_spec(name) else f"pip could not install {name}"


def need(*names):
    """Call it where the lack would not show as a plain failure to import or start the thing."""
    for name in names:
        if reason := why_missing(name):
            pytest.skip(reason)


def _reason_to_skip(error):
    while error is not None:
        name = None
        if isinstance(error, MissingExtraError):
            name = next((name for name in PACKAGES if f"needs {name}:" in str(error)), None)
        elif isinstance(error, ModuleNotFoundError):
            name = (error.name or "").partition(".")[0]
        elif isinstance(error, FileNotFoundError):
            name = error.filename
        if name in (*PROGRAMS, *PACKAGES):
            return why_missing(name)
        error = error.__cause__
    return None


def _judge(report, error, config):
    if reason := report.failed and _reason_to_skip(error):
        report.outcome = "skipped"
        report.longrepr = report.fspath, 0, f"Skipped: {reason}"
    if report.skipped and config.option.no_skips:
        report.outcome = "failed"
        report.longrepr = f"a skipped test counts as a failure: {report.longrepr}"
    return report


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that is skipped")
    parser.addoption("--quick", action="store_true", help=f"do without {', '.join(PACKAGES)}")
    parser.addoption("--all", action="store_true", help="also run the sweeps and soaks")


def _beyond_the_samples(items):
    """Of a sweep with ``keep=N``, the same N cases always run. They are picked by their names."""
    cases = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            cases[item.path, item.originalname, mark.kwargs.get("keep", 0)].append(item)
    return {
        item
        for (_, _, keep), all_of_one in cases.items()
        for item in sorted(all_of_one, key=lambda item: zlib.crc32(item.name.encode()))[keep:]
    }


def pytest_collection_modifyitems(config, items):
    other_system = "posix" if IS_WINDOWS else "windows"
    left_out = {item for item in items if item.get_closest_marker(other_system)}
    if not config.option.all:
        left_out |= _beyond_the_samples(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_ignore_collect(collection_path):
    other_system = "posix.py" if IS_WINDOWS else "windows.py"
    return collection_path.name == other_system or None


def pytest_configure(config):
    config.addinivalue_line("markers", "sweep(keep=0): only --all runs more than so many cases")
    config.addinivalue_line("markers", "posix: it needs fork, signals or the like")
    config.addinivalue_line("markers", "windows: it is about Windows alone")
    if config.option.quick:
        sys.modules.update(dict.fromkeys(PACKAGES))  # `None` there makes an import fail


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    call = getattr(report, "call", None)
    return _judge(report, call and call.excinfo and call.excinfo.value, collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    return _judge((yield), call.excinfo and call.excinfo.value, item.config)


def pytest_terminal_summary(terminalreporter):
    files_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        path, _, test = report.nodeid.partition("::")
        files_by_reason[reason][path] += bool(test)
    if files_by_reason:
        terminalreporter.section("skipped")
    for reason, files in sorted(files_by_reason.items()):
        terminalreporter.line(f"{reason}:")
        for path, count in sorted(files.items()):
            terminalreporter.line(f"    {count or 'all'} in {path}")
