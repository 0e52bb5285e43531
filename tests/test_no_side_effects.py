"""The library leaves the program's input, output and signal handlers as they were."""

import os
import pty
import subprocess
import sys
import time

import gymnasium
import pytest

import batchenv
from batchenv import BatchEnvError
from batchenv.registry.make import workers_of
from tests import scripts
from tests.gym_envs import Counter

SLOW = """
    import os, signal, sys, time, gymnasium, batchenv
    from batchenv.registry import placement
    from batchenv.registry.make import workers_of
    from tests.gym_envs import Counter

    placement.usable_cores = lambda: 2

    class Slow(Counter):
        def step(self, action):
            time.sleep(0.002)
            self.work()
            return super().step(action)

    gymnasium.register("Slow-v0", Slow)
"""


def test_the_trial_reads_no_input_and_such_an_env_stays_in_this_process(tmp_path):
    (tmp_path / "input").write_text("first\nsecond\n")
    program = """
    Slow.work = lambda self: sys.stdin.readline()
    print(workers_of(batchenv.make("Slow-v0", 4)), input())
    """
    with open(tmp_path / "input") as lines:
        assert scripts.run(SLOW + program, tmp_path, stdin=lines) == "0 first\n"


def test_the_trial_leaves_no_signal_handler(tmp_path):
    program = """
    Slow.work = lambda self: signal.signal(signal.SIGINT, print)
    with batchenv.make("Slow-v0", 4) as env:
        print(workers_of(env), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert scripts.run(SLOW + program, tmp_path) == "2 True\n"


class Stuck(Counter):
    def step(self, action):
        time.sleep(3600)


def test_the_trial_has_the_timeout(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Stuck-v0", Stuck)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with batchenv.make(spec.id, 2, timeout=1.5) as env:
        assert workers_of(env) > 0
        env.act([0, 0])
        with pytest.raises(batchenv.WorkerTimeoutError):
            env.observe()


def test_a_handler_that_c_code_has_installed_is_kept(tmp_path):
    program = """
        import ctypes, signal, batchenv

        presses = []
        handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(presses.append)
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGINT, handler)
        env = batchenv.wrappers.EpisodeStatistics(batchenv.make("CartPole-v1", 2, 0, 0))
        env.act([0, 0])
        env.observe()
        getattr(libc, "raise")(signal.SIGINT)
        print(presses)
    """
    assert scripts.run(program, tmp_path) == "[2]\n"


def test_a_forked_worker_that_reads_the_terminal_is_not_stopped(tmp_path):
    program = """
        import fcntl, subprocess, termios, batchenv
        from tests.gym_envs import Counter

        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

        class Reader(Counter):
            def step(self, action):
                subprocess.run(["cat"])
                return super().step(action)

        with batchenv.vectorize_gym(1, Reader, workers=1, start_method="fork", timeout=20) as env:
            env.act([0])
            print(env.observe()[2])
    """
    ends = pty.openpty()
    try:
        assert scripts.run(program, tmp_path, stdin=ends[1]) == "[False]\n"
    finally:
        for end in ends:
            os.close(end)


def test_what_a_worker_prints_into_a_pipe_is_seen_at_once():
    program = """if True:
        import os, batchenv
        from batchenv.testing import CountingEnv

        env = batchenv.SubprocEnv(lambda: print("worker") or CountingEnv())
        os.write(1, b"caller")
    """
    variables = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    done = subprocess.run([sys.executable, "-c", program], env=variables, capture_output=True)
    assert done.stdout == b"worker\ncaller"


def test_a_child_whose_target_is_in_the_script_is_explained(tmp_path):
    program = """
        import multiprocessing, batchenv
        from tests.gym_envs import Counter

        def work():
            pass

        def make():
            multiprocessing.get_context("spawn").Process(target=work).start()
            return Counter()

        try:
            batchenv.vectorize_gym(1, make, workers=1)
        except batchenv.SubprocError as error:
            print(error)
    """
    assert "Move them into a module of their own" in scripts.run(program, tmp_path)


class Seeded(Counter):
    def __init__(self, seed=None, wrappers=None):
        super().__init__()
        self.given = seed, wrappers


def test_env_kwargs_reach_arguments_that_are_named_like_those_of_make(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Seeded-v0", Seeded)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    own = {"seed": 4, "wrappers": "mine"}
    with batchenv.make(spec.id, 1, 0, 0, wrappers=["FlattenObservation"], env_kwargs=own) as env:
        assert env.callmethod("given") == [(4, "mine")]
    with pytest.raises(BatchEnvError, match="g is given both"):
        batchenv.make("Pendulum-v1", g=1.0, env_kwargs={"g": 2.0})


def test_rows_whose_own_states_are_equal_each_get_their_own_observation_back():
    class Goal(gymnasium.Env):
        observation_space, action_space = (
            gymnasium.spaces.Discrete(99),
            gymnasium.spaces.Discrete(2),
        )

        def __init__(self, goal):
            self.goal, self.x = goal, 0

        def reset(self, *, seed=None, options=None):
            return self.goal, {}

        def step(self, action):
            self.x += 1
            return self.goal + self.x, self.goal, False, False, {}

        def get_state(self):
            return self.x

        def set_state(self, x):
            self.x = x

    env = batchenv.vectorize_gym(2, Goal, {"goal": batchenv.per_row([5, 9])}, workers=0)
    env.act([0, 0])
    saved = env.callmethod("get_state")
    env.act([0, 0])
    env.callmethod("set_state", saved)
    assert [x.tolist() for x in env.observe()[:2]] == [[5, 9], [6, 10]]
    env.callmethod("set_state", [7, 7])
    with pytest.raises(BatchEnvError, match="observation is unknown"):
        env.observe()


def test_a_monitor_adds_no_argument_to_a_reset_that_hands_its_keywords_on(tmp_path):
    class Passer(Counter):
        def reset(self, **kw):
            return self._begin(**kw)

        def _begin(self, seed=None, options=None):
            return super().reset(seed=seed)

    with batchenv.Monitor(Passer(), tmp_path, False) as env:
        assert env.reset(seed=0)[0] is not None
