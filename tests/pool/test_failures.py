import faulthandler
import multiprocessing
import os
import signal
import time

import numpy as np
import psutil
import pytest

import batchenv
from batchenv import ClosedError, PoolEnv, SubprocError, WorkerTimeoutError, Wrapper, vectorize_gym
from tests import scripts
from tests.gym_envs import Counter, Faulty, raise_error, send, sleep_for_an_hour
from tests.scripts import IS_WINDOWS, KILLED, SIGKILL, START_METHODS
from tests.test_conformance import counting

pytestmark = pytest.mark.usefixtures("no_leaks")


def step(env, times):
    for _ in range(times):
        env.act([1] * env.num)
        seen = env.observe()
    return seen


def worker_of(env, index):
    return psutil.Process(env._group.handles[index].worker.pid)


def test_an_exception_comes_with_row_type_message_and_traceback(tmp_path):
    env = vectorize_gym(4, lambda: Faulty(raise_error, closed_dir=tmp_path), seed=0, workers=2)
    step(env, 4)
    with pytest.raises(SubprocError, match="row 2: step raised ValueError: the reactor") as caught:
        step(env, 1)
    assert "in raise_error" in str(caught.value) and caught.value.rows == (2,)
    assert len(list(tmp_path.glob("closed-*"))) == 4
    with pytest.raises(ClosedError, match="failed with: row 2"):
        env.observe()
    env.close()


def crash():
    faulthandler._sigsegv() if os.name == "posix" else faulthandler._raise_exception(0xC0000005)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (send(SIGKILL), KILLED),
        (crash, "an access violation" if IS_WINDOWS else "SIGSEGV"),
        pytest.param(send(signal.SIGTERM), "SIGTERM", marks=pytest.mark.posix),
        (lambda: os._exit(3), "status 3"),
        (lambda: exit(4), "status 4"),
        # The child has the pipes.
        pytest.param(
            lambda: (os.fork() or time.sleep(600), os._exit(5)), "status 5", marks=pytest.mark.posix
        ),
    ],
)
@pytest.mark.parametrize("start_method", START_METHODS)
def test_a_death_names_rows_and_cause(fault, words, start_method):
    env = vectorize_gym(
        4, lambda: Faulty(fault), seed=0, workers=2, timeout=None, start_method=start_method
    )
    workers = [worker_of(env, index) for index in (0, 1)]
    with pytest.raises(SubprocError, match=f"rows 2, 3: the worker .*{words}.* during act"):
        step(env, 5)
    assert not any(worker.is_running() for worker in workers)


def test_a_death_is_not_hidden_behind_another_workers_long_step():
    def make(rows):
        fault = send(SIGKILL) if rows.start else sleep_for_an_hour
        return batchenv.FromGymEnv(Faulty(fault, row=None, at=1))

    with pytest.raises(SubprocError, match=f"row 1: .*{KILLED}"):
        step(PoolEnv(make, 2, 2, timeout=None), 1)


def test_a_factory_that_sleeps_times_out():
    with pytest.raises(WorkerTimeoutError, match="row 1: make did not return .* 1 s"):
        PoolEnv(lambda rows: time.sleep(3600 * rows.start) or counting(rows), 2, 2, timeout=1)


def test_a_factory_that_raises_is_reported():
    with pytest.raises(SubprocError, match="make raised ZeroDivisionError"):
        PoolEnv(lambda rows: 1 / 0, 2, 2)


def test_a_step_that_sleeps_times_out_and_its_env_is_still_closed(tmp_path):
    env = vectorize_gym(
        4, lambda: Faulty(sleep_for_an_hour, closed_dir=tmp_path), seed=0, workers=2, timeout=2
    )
    with pytest.raises(WorkerTimeoutError, match="rows 2, 3: act did not return"):
        step(env, 5)
    env.close()
    assert len(list(tmp_path.glob("closed-*"))) == 4


def test_ready_holds_a_stuck_part_to_the_timeout_while_others_keep_it_busy():
    env = vectorize_gym(2, lambda: Faulty(sleep_for_an_hour, row=1), seed=0, workers=2, timeout=2)
    with pytest.raises(WorkerTimeoutError, match="row 1"):
        while True:
            batchenv.ready(env.parts)[0].act([0])


def test_close_returns_from_a_stopped_worker():
    with vectorize_gym(2, Counter, workers=2) as env:
        worker_of(env, 0).suspend()
        env.act([0, 0])


def test_a_failure_to_close_is_reported():
    class Unflushable(Wrapper):
        def _release(self):
            raise OSError("the disk is full")

    env = PoolEnv(lambda rows: Unflushable(counting(rows)), 2, 2)
    with pytest.raises(SubprocError, match="row 0: close raised OSError: the disk is full"):
        env.close()
    env.close()


@pytest.mark.parametrize("fault", [send(SIGKILL), raise_error, sleep_for_an_hour])
def test_a_restart_cuts_the_lost_episodes_short_and_goes_on(fault, tmp_path):
    def make():
        return Faulty(fault, row=3, at=100, marker=tmp_path / "crashed")

    with vectorize_gym(4, make, seed=0, workers=2, restarts=1, timeout=3) as env:
        rew, ob, first = step(env, 100)
        assert (rew.tolist(), first.tolist()) == ([1, 1, 0, 0], [False, False, True, True])
        assert ob[:, 0].tolist() == [100, 100, 0, 0]
        assert not {2, 3} & set(env.callmethod("row")[2:])  # fresh seeds
        truncated, last_ob = env.ending()
        assert truncated.tolist() == first.tolist() and last_ob[:, 0].tolist() == [100, 100, 99, 99]
        assert ["worker_error" in info for info in env.get_info()] == first.tolist()
        assert step(env, 100)[1][:, 0].tolist() == [200, 200, 100, 100]
        assert "worker_error" not in env.get_info()[3]


def test_a_worker_killed_between_steps_shows_its_boundary_with_the_next_step():
    with PoolEnv(lambda rows: Wrapper(counting(range(8, 9))), 2, 2, restarts=1) as env:
        before = step(env, 2)
        os.kill(worker_of(env, 1).pid, SIGKILL)
        assert KILLED in env.get_info()[1]["worker_error"]
        with pytest.raises(SubprocError, match=KILLED):
            env.callmethod("observe")
        np.testing.assert_equal(env.observe(), before)
        assert step(env, 1)[1].tolist() == [3, 0]
        batchenv.reset(env, mask=[True, False])
        assert [x.tolist() for x in env.ending()] == [[True, True], [3, 2]]


@pytest.mark.parametrize("asks_first", [False, True])
def test_a_worker_killed_before_its_frame_is_read_gives_a_black_one(asks_first):
    with vectorize_gym(1, Counter, render_mode="rgb_array", restarts=1) as env:
        step(env, 1)
        frame = env.get_info()[0]["rgb"]
        if not asks_first:
            env.callmethod("row")  # so that the infos must be fetched again
        worker_of(env, 0).kill()
        assert frame.all() and np.array_equal(env.get_info()[0]["rgb"], 0 * frame)
        assert step(env, 1)[2].all()


def test_restarts_run_out():
    env = vectorize_gym(1, lambda: Faulty(raise_error, row=None, at=2), restarts=2)
    assert [step(env, 1)[2][0] for _ in range(5)] == [False, True, False, True, False]
    with pytest.raises(SubprocError, match="too hot"):
        step(env, 1)


def test_interrupts_at_any_instant_keep_the_rows_in_step(tmp_path):
    scripts.run(
        """
        import random, signal, threading, batchenv
        armed = False
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        def interrupt_after(seconds):
            if hasattr(signal, "setitimer"):
                signal.setitimer(signal.ITIMER_REAL, seconds)
            else:
                threading.Timer(seconds, signal.raise_signal, [signal.SIGINT]).start()
        signal.signal(getattr(signal, "SIGALRM", signal.SIGINT), interrupt)
        random.seed(0)
        make = lambda rows: batchenv.testing.CountingEnv(len(rows), 10**9)
        env = batchenv.PoolEnv(make, 3, 3, timeout=20)
        for _ in range(1000):
            try:
                armed = True
                interrupt_after(random.uniform(1e-5, 1e-3))
                while True:
                    env.act([0, 0, 0])
                    env.observe(), env.ending(), env.get_info()
            except KeyboardInterrupt:
                pass
            assert len(set(env.observe()[1])) == 1
            assert env.get_info() == [{}] * 3
        """,
        tmp_path,
    )


STUCK = """
    import pathlib, signal, threading, batchenv
    from tests.gym_envs import *
    here = pathlib.Path.cwd()
    def fault():
        (here / f"stuck-{{os.getpid()}}").touch()
        {hang}
    make = lambda: Faulty(fault, row=None, at=1, closed_dir=here)
    env = batchenv.vectorize_gym({num}, make, seed=0, workers={num})
    def press_ctrl_c_when_told():  # on Windows, only a process of the same console can
        while not (here / "ctrl-c").exists():
            time.sleep(0.02)
        os.kill(0, getattr(signal, "CTRL_C_EVENT", signal.SIGINT))
    threading.Thread(target=press_ctrl_c_when_told, daemon=True).start()
    env.act([0] * {num})
    env.observe()
"""


def start_stuck(directory, num, hang="time.sleep(3600)"):
    script = scripts.start(STUCK.format(num=num, hang=hang), directory)
    scripts.eventually(lambda: len(list(directory.glob("stuck-*"))) == num, 60)
    return script, psutil.Process(script.pid).children()


def test_ctrl_c_gives_one_interrupt_and_closes_every_env(tmp_path):
    script, workers = start_stuck(tmp_path, 3)
    (tmp_path / "ctrl-c").touch()
    _, err = script.communicate(timeout=20)
    assert err.count("KeyboardInterrupt") == err.count("Traceback") == 1
    assert len(list(tmp_path.glob("closed-*"))) == 3
    assert all(map(scripts.is_gone, workers))


def test_workers_close_their_envs_when_the_caller_is_killed(tmp_path):
    script, workers = start_stuck(tmp_path, 2)
    script.kill()
    script.communicate(timeout=20)
    scripts.eventually(lambda: all(map(scripts.is_gone, workers)))
    assert len(list(tmp_path.glob("closed-*"))) == 2


def test_a_worker_stuck_in_c_with_the_gil_does_not_outlive_its_caller(tmp_path):
    hang = (
        "import ctypes; lock = ctypes.PyDLL(None).pthread_mutex_lock; "
        "mutex = ctypes.create_string_buffer(64); lock(mutex); lock(mutex)"
    )
    if IS_WINDOWS:
        hang = "import ctypes; ctypes.PyDLL('kernel32').Sleep(3_600_000)"
    script, workers = start_stuck(tmp_path, 1, hang)
    script.kill()
    script.communicate(timeout=60)
    scripts.eventually(lambda: all(map(scripts.is_gone, workers)))


def test_a_script_that_raises_without_closing_leaves_nothing(tmp_path):
    source = """
        import psutil, batchenv
        env = batchenv.vectorize_gym(2, lambda: __import__("gymnasium").make("CartPole-v1"))
        print(*(child.pid for child in psutil.Process().children()))
        raise SystemError
    """
    out, err = scripts.start(source, tmp_path).communicate(timeout=60)
    assert out and err.count("Traceback") == 1
    assert not any(psutil.pid_exists(int(pid)) for pid in out.split())


@pytest.mark.posix
def test_a_forked_child_can_neither_use_nor_stop_its_parents_pool(tmp_path):
    scripts.run(
        """
        import os, batchenv
        env = batchenv.SubprocEnv(batchenv.testing.CountingEnv)
        if not os.fork():
            try:
                env.act([0])
            except batchenv.ClosedError:
                sys.exit(0)
            sys.exit(1)
        assert os.wait()[1] == 0
        env.act([0])
        assert env.observe()[1] == 1
        """,
        tmp_path,
    )


def test_envs_defined_and_registered_in_the_main_script_reach_workers(tmp_path):
    scripts.run(
        """
        import gymnasium, batchenv
        from tests.gym_envs import Counter
        class Mine(Counter):
            pass
        gymnasium.register("Mine-v0", "__main__:Mine", kwargs={"lengths": (1,)})
        cartpole = "gymnasium.envs.classic_control:CartPoleEnv"
        gymnasium.register("Short-v0", cartpole, max_episode_steps=1)
        for id in ("Mine-v0", "Short-v0"):
            for env in (
                batchenv.make(id, 2, workers=2),
                batchenv.vectorize_gym(2, lambda: gymnasium.make(id)),
            ):
                env.act([0, 0])
                assert env.observe()[2].all()
        """,
        tmp_path,
    )


@pytest.mark.parametrize("wrap", [lambda env: env, Wrapper])
def test_a_reset_that_fails_half_way_shows_nothing_until_one_succeeds(wrap):
    with PoolEnv(
        lambda rows: wrap(batchenv.make("CartPole-v1", len(rows), workers=0)), 2, 2
    ) as env:
        step(env, 1)
        with pytest.raises(SubprocError, match="row 0: reset raised ValueError"):
            batchenv.reset(env, options={"low": 1, "high": 0})
        for use in (env.observe, env.ending, env.get_info, lambda: env.act([0, 0])):
            with pytest.raises(ClosedError, match="batchenv.reset"):
                use()
        batchenv.reset(env)
        assert env.observe()[2].all() and not step(env, 1)[2].any()


def test_a_failed_step_that_was_never_observed_is_logged_at_close(caplog):
    with vectorize_gym(1, lambda: Faulty(raise_error, row=None, at=1)) as env:
        env.act([0])
    assert "the reactor is too hot" in caplog.text


def test_what_an_idle_worker_started_ends_when_the_caller_is_killed(tmp_path):
    source = """
        import os, subprocess, batchenv
        sleep = [sys.executable, "-c", "import time; time.sleep(600)"]
        def make():
            print(subprocess.Popen(sleep, stdout=sys.stdout).pid, flush=True)
            return batchenv.testing.TimingEnv()
        env = batchenv.SubprocEnv(make)
        os.kill(os.getpid(), 9)
    """
    out, _ = scripts.start(source, tmp_path).communicate(timeout=60)  # sleep holds the pipe too
    assert int(out) > 0


@pytest.mark.posix
def test_a_process_that_an_env_forks_can_be_terminated():
    class Forking(batchenv.testing.CountingEnv):
        def end_a_child(self):
            context = multiprocessing.get_context("fork")
            is_up = context.Event()
            child = context.Process(target=lambda: (is_up.set(), time.sleep(60)))
            child.start()
            is_up.wait(20)
            child.terminate()
            child.join(20)
            return [child.exitcode]

    with batchenv.SubprocEnv(Forking) as env:
        assert env.callmethod("end_a_child") == [-signal.SIGTERM]
