import errno
import gc
import os
import subprocess
import threading
import time
import tracemalloc

import numpy as np
import psutil
import pytest

import batchenv
from batchenv import BatchEnvError, ClosedError, PoolEnv, SubprocEnv, Wrapper, ready, types
from batchenv.pool import channel, cores
from batchenv.pool.pacer import Pacer
from batchenv.testing import CountingEnv, TimingEnv, check_conformance
from tests import scripts
from tests.scripts import START_METHODS
from tests.test_conformance import counting
from tests.test_env import Gym3Style, Shifted

pytestmark = pytest.mark.usefixtures("no_leaks")


class Probe(Wrapper):
    """Runs functions inside its worker, and holds each step until ``gate`` exists."""

    def __init__(self, rows, gate=None):
        super().__init__(counting(rows))
        self.gate, self.asked = gate if rows.start == 0 else None, []

    def act(self, ac):
        while self.gate and not self.gate.exists():
            time.sleep(0.01)
        self.env.act(ac)

    def ending(self):
        self.asked.append("ending")
        return self.env.ending()

    def get_info(self):
        self.asked.append("get_info")
        return self.env.get_info()

    def callmethod(self, method, functions, *args):
        return (
            [f(self) for f in functions]
            if method == "run"
            else self.env.callmethod(method, functions, *args)
        )


def inside(env, function):
    return env.callmethod("run", [function] * env.num)


@pytest.mark.parametrize(("num", "workers", "sizes"), [(7, 3, [2, 2, 3]), (2, 8, [1, 1])])
def test_row_order_is_kept_over_uneven_splits(num, workers, sizes):
    with PoolEnv(counting, num, workers) as pool, counting(range(num)) as local:
        assert [part.num for part in pool.parts] == sizes
        for step in range(20):
            for env in (pool, local):
                env.act((np.arange(num) + step) % 2)
            np.testing.assert_equal(pool.observe(), local.observe())
            np.testing.assert_equal(pool.ending(), local.ending())


def test_acts_need_no_observe_between_them_and_the_action_may_be_reused_at_once():
    with PoolEnv(lambda rows: CountingEnv(len(rows), 1000), 2, 2) as pool:
        ac = np.zeros(2, np.int64)
        for _ in range(100):
            ac[:] = 1
            pool.act(ac)
            ac[:] = 0
        assert [x.tolist() for x in pool.observe()[:2]] == [[1, 1], [100, 100]]


def test_endings_and_infos_cost_nothing_until_they_are_asked_for():
    with PoolEnv(Probe, 1) as pool:
        for _ in range(10):
            pool.act([0])
            pool.observe()
        assert inside(pool, lambda env: env.asked) == [[]]
        pool.get_info()
        for _ in range(10):
            pool.act([0])
        assert inside(pool, lambda env: env.asked) == [["get_info"] * 2]


def test_a_method_that_changes_the_state_changes_what_is_observed():
    with SubprocEnv(lambda: Shifted(Gym3Style(3))) as env:
        env.callmethod("set_time", [2] * 3)
        assert env.observe()[1].tolist() == [102] * 3 and env.ending().ob is None


def test_shared_arrays_stay_readable_after_close():
    with PoolEnv(counting, 2, 2, copy=False) as pool:
        ob = pool.observe()[1]
        pool.act([0, 0])
        assert pool.observe()[1] is ob
    del pool
    gc.collect()
    assert ob.tolist() == [1, 1]


def test_a_pool_that_is_dropped_stops_its_workers():
    before = psutil.Process().children()
    PoolEnv(counting, 2, 2).act([0, 0])
    assert psutil.Process().children() == before


def test_a_pool_outlives_the_thread_that_made_it():
    made = []
    thread = threading.Thread(target=lambda: made.append(PoolEnv(counting, 2, 2)))
    thread.start()
    thread.join()
    with made.pop() as pool:
        pool.act([0, 0])
        assert pool.observe()[1].tolist() == [1, 1]


def test_workers_get_one_blas_thread_unless_the_user_chose(monkeypatch):
    def variables(_):
        return [os.environ.get(f"{x}_NUM_THREADS") for x in ("OMP", "OPENBLAS")]

    for name in ("OMP", "OPENBLAS", "MKL"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    with PoolEnv(Probe, 1) as pool:
        assert inside(pool, variables) == [["1", "1"]]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with PoolEnv(Probe, 1) as pool:
        assert inside(pool, variables) == [["3", None]]


@pytest.mark.posix  # test_surroundings.py has the same for Windows
def test_processes_that_an_env_started_end_with_the_pool():
    with PoolEnv(Probe, 1) as pool:
        (pid,) = inside(pool, lambda _: subprocess.Popen(["sleep", "600"]).pid)
        helper = psutil.Process(pid)
    scripts.eventually(lambda: scripts.is_gone(helper))


def test_ready_gives_the_parts_that_have_finished(tmp_path):
    with PoolEnv(lambda rows: Probe(rows, tmp_path / "gate"), 3, 3) as pool:
        slow, *quick = parts = [Wrapper(part) for part in pool.parts]
        assert ready(parts, 3) == parts
        for part in reversed(parts):
            part.act([0])
        assert ready(parts, 2) == quick[::-1]
        assert ready([slow], timeout=0.1) == []
        (tmp_path / "gate").touch()
        assert ready(parts, 3) == parts[::-1]
        assert pool.observe()[1].tolist() == [1, 1, 1]
        with pytest.raises(BatchEnvError, match="only 3 parts"):
            ready(parts, 4)


def test_taking_only_the_first_ready_part_starves_none():
    with PoolEnv(lambda rows: CountingEnv(1, 1000), 3, 3) as pool:
        for _ in range(30):
            ready(pool.parts, 3)[0].act([0])
        assert pool.observe()[1].tolist() == [10, 10, 10]


def test_closing_one_part_leaves_the_others_working():
    with PoolEnv(counting, 2, 2) as pool:
        pool.parts[0].close()
        pool.parts[1].act([0])
        assert pool.parts[1].observe()[1].tolist() == [1]
        with pytest.raises(ClosedError, match="row 0 was closed"):
            pool.observe()
    with pytest.raises(ClosedError, match="closed"):
        pool.parts[1].act([0])


def test_the_portable_path_conforms(monkeypatch):
    for name in ("memfd_create", "posix_fallocate", "sched_getaffinity", "sched_setaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.setattr(channel, "_WEAKLY_ORDERED", True)
    for method in START_METHODS:
        check_conformance(lambda: PoolEnv(counting, 3, 2, start_method=method))  # noqa: B023


def large(rows):
    return TimingEnv(types.TensorType(types.Discrete(256, "uint8"), (640, 640, 3)), num=len(rows))


def test_large_observations_do_not_go_through_dev_shm():
    def mapped():
        return {m.path for m in psutil.Process().memory_maps() if m.path.startswith("/dev/shm")}

    before = mapped()  # Ray's object store outlives its tests
    with PoolEnv(large, 64, 2) as pool:
        pool.act([0] * 64)
        assert pool.observe()[1].shape == (64, 640, 640, 3)
        assert mapped() <= before


@pytest.mark.posix
def test_a_lack_of_shared_memory_is_found_at_the_start(monkeypatch):
    def fallocate(fd, offset, size, real=os.posix_fallocate):
        if size > 64e6:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(fd, offset, size)

    monkeypatch.setattr(os, "posix_fallocate", fallocate)
    with pytest.raises(BatchEnvError, match="cannot reserve 157 MB.*fewer rows"):
        PoolEnv(large, 64, 2)


def test_memory_stays_flat(workers):
    with batchenv.make("CartPole-v1", 16, seed=0, workers=workers) as env:
        tracemalloc.start()
        sizes = []
        for _ in range(2):
            for _ in range(1000):
                env.act([0] * 16)
                env.observe(), env.ending(), env.get_info()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"workers": 0}, "workers must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"restarts": -1}, "restarts must be"),
        ({"start_method": "thread"}, "'spawn' or 'fork'"),
        ({"make": lambda rows: CountingEnv(5)}, "must build an env with num=1"),
        ({"make": lambda rows: None}, "must be a batchenv.Env"),
        ({"make": lambda rows: TimingEnv() if rows.start else counting(rows)}, "row 1: ob_space"),
        ({"make": lambda rows, lock=threading.Lock(): 0}, "cannot be sent to a worker"),  # noqa: B008
    ],
)
def test_bad_options_are_explained(options, words):
    with pytest.raises(BatchEnvError, match=words):
        PoolEnv(**{"make": counting, "num": 2, "workers": 2, **options})


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu.max": "250000 100000"}, 3),
        ({"job/cpu.max": "200000 100000", "job/task/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_usable_cores_obey_the_cgroup_quota(files, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "allowed_cores", lambda: list(range(16)))
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": "0::/job/task\n", **texts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.usable_cores(tmp_path) == expected


def time_spent_spinning(pacer, start, seconds, spin_cost, sleep_cost):
    now, spun = start, 0
    while now < start + seconds:
        spin = pacer.tick(now)
        now += spin_cost if spin else sleep_cost
        spun += spin * spin_cost
    return spun / seconds


def test_the_pacer_follows_whichever_is_faster():
    pacer = Pacer(may_spin=True)
    assert time_spent_spinning(pacer, 0, 10, 1e-4, 2e-4) > 0.98
    assert time_spent_spinning(pacer, 10, 10, 4e-3, 4e-4) < 0.03  # the cores become busy
    assert time_spent_spinning(pacer, 20, 20, 1e-4, 2e-4) > 0.85  # and idle again
    assert time_spent_spinning(Pacer(may_spin=False), 0, 1, 1e-4, 2e-4) == 0


def test_a_result_that_is_not_one_for_each_row_is_never_mangled():
    class Stats(Gym3Style):
        def stats(self):
            return {"a": 1}

    with SubprocEnv(Stats, {"num": 1}) as env:
        assert env.callmethod("stats") == {"a": 1}
        with pytest.raises(BatchEnvError, match="stats must return a list"):
            batchenv.ConcatEnv([env, Stats(1)]).callmethod("stats")
        with pytest.raises(BatchEnvError, match="AsynchronousWrapper"):
            ready([batchenv.AsynchronousWrapper(env)])
        with pytest.raises(BatchEnvError, match="pool.parts"):
            ready(env)
