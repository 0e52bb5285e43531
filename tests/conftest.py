import gc
import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the programs that the tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        cache = tempfile.TemporaryDirectory()
        config.add_cleanup(cache.cleanup)
        os.environ["XDG_CACHE_HOME"] = cache.name


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped:
        report.outcome = "failed"
        report.longrepr = f"a skipped test counts as a failure: {report.longrepr}"
    return report


def _holdings():
    me = psutil.Process()
    return {
        "children": {child.pid for child in me.children(recursive=True)},
        "descriptors": me.num_fds(),
        "mappings": Path("/proc/self/maps").read_text().count("batchenv (deleted)"),
    }


@pytest.fixture
def no_leaks():
    """Fails the test if it leaves a process, a descriptor or shared memory behind."""
    gc.collect()
    before = _holdings()
    yield
    gc.collect()
    assert _holdings() == before


@pytest.fixture(params=[0, 2], ids=["in-process", "pool"])
def workers(request):
    return request.param
