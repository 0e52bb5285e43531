import gc
import os
import signal
from pathlib import Path

import cloudpickle
import psutil
import pytest
from hypothesis import HealthCheck, Phase, settings

from batchenv.pool import group
from batchenv.pool.pacer import Pacer
from tests.scripts import IS_WINDOWS

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or torch spins on the other tests' cores
os.environ.setdefault("RAY_worker_niceness", "0")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a failure with real envs takes minutes
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the programs that the tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Compiled code is kept between runs, but apart from the user's own.
    os.environ["XDG_CACHE_HOME"] = str(config.cache.mkdir("xdg"))


def pytest_collection_finish(session):
    # A worker would otherwise import the test's module, and pytest with it, to find a function.
    for module in {getattr(item, "module", None) for item in session.items} - {None}:
        if module.__name__.startswith("tests.") and not hasattr(module, "WORKERS_IMPORT_IT"):
            cloudpickle.register_pickle_by_value(module)


def pytest_runtest_setup():
    # With torch, Ray and Numba loaded, each full collection would take a second.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def spin_only_in_the_pools_tests(request, monkeypatch):
    """Elsewhere it would only take the cores from the other tests."""
    if request.path.parent.name != "pool":
        monkeypatch.setattr(group, "Pacer", lambda may_spin: Pacer(may_spin=False))


def _holdings():
    me, maps = psutil.Process(), Path("/proc/self/maps")  # which only Linux has
    return {
        "children": {child.pid for child in me.children(recursive=True)},
        "descriptors": me.num_handles() if IS_WINDOWS else me.num_fds(),
        "mappings": maps.read_text().count("batchenv (deleted)") if maps.exists() else 0,
    }


@pytest.fixture
def no_leaks():
    """Fails the test if it leaves a process, a descriptor or shared memory behind."""
    before = _holdings()
    yield
    gc.collect()
    after = _holdings()  # less is fine: a thread of an earlier test may have been closing its own
    assert all(after[kind] <= before[kind] for kind in before), (before, after)


@pytest.fixture(params=[0, 2], ids=["in-process", "pool"])
def workers(request):
    return request.param
