"""No step is lost, doubled or wrong, whatever interrupts it."""

import errno
import os
import signal
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
from gymnasium import spaces

import batchenv
from batchenv import ClosedError, RecordingError, SpaceError, StepWrapper, Wrapper, types, wrappers
from batchenv.pool.channel import Channel
from batchenv.pool.flags import FLAG_BITS
from batchenv.recorders import episode_file
from batchenv.testing import CountingEnv, IdentityEnv
from tests import scripts
from tests.gym_envs import Counter, Echo
from tests.pool.test_failures import worker_of
from tests.recorders.test_trajectory import outline

Recorder = batchenv.TrajectoryRecorderWrapper


def counting_pool(num, episode_len, **options):
    def make(rows):
        return CountingEnv(len(rows), episode_len)

    return batchenv.PoolEnv(make, num, **{"workers": num, "start_method": "fork", **options})


def kill(worker):
    worker.kill()
    scripts.eventually(lambda: scripts.is_gone(worker))


class DiesInAReset(CountingEnv, changes=()):
    """The first reset of any row kills its process."""

    def __init__(self, num, episode_len, marker):
        super().__init__(num, episode_len)
        self.marker = marker

    def restart(self, seeds, mask):
        if any(mask) and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().restart(seeds, mask)


def test_a_worker_killed_in_a_time_limits_reset_leaves_the_true_last_observation(tmp_path):
    pool = batchenv.PoolEnv(lambda rows: DiesInAReset(1, 9, tmp_path / "dead"), 1, restarts=1)
    with Recorder(wrappers.TimeLimit(pool, 2), tmp_path) as env:
        env.act([1])
        env.act([1])
        assert [x.tolist() for x in env.observe()] == [[1], [0], [True]]
        assert [x.tolist() for x in env.ending()] == [[True], [2]]
        assert "SIGKILL" in env.get_info()[0]["worker_error"]
        env.act([1])
    assert outline(tmp_path) == [([0, 1, 2], "truncated"), ([0, 1], "unfinished")]


def test_a_restart_in_a_reset_leaves_the_other_rows_alone_until_the_next_step(tmp_path):
    with batchenv.PoolEnv(lambda r: DiesInAReset(2, 9, tmp_path / "dead"), 2, 1, restarts=1) as env:
        env.act([1, 1])
        batchenv.reset(env, mask=[True, False])
        assert [x.tolist() for x in env.observe()] == [[0, 1], [0, 1], [True, False]]
        env.act([1, 1])
        assert [x.tolist() for x in env.observe()] == [[0, 0], [0, 0], [True, True]]
        assert [x.tolist() for x in env.ending()] == [[True, True], [0, 1]]
        env.act([1, 1])
        assert env.observe()[1].tolist() == [1, 1] and env.get_info() == [{}, {}]


def test_a_step_that_was_answered_is_recorded_though_its_worker_then_dies(tmp_path):
    pool = batchenv.vectorize_gym(
        1, Counter, {"lengths": (2,), "terminates": (True,)}, seed=0, restarts=1
    )
    with Recorder(pool, tmp_path, background=True) as env:
        env.act([1])
        env.act([1])
        batchenv.ready(pool.parts)
        pool.callmethod("row")  # so that the infos must be fetched again
        kill(worker_of(pool, 0))
        assert env.observe()[2].all() and not env.ending().truncated.any()
        env.act([1])
    assert outline(tmp_path) == [([0, 1, 2], "terminated")]


def test_a_step_that_a_dead_worker_never_took_is_not_counted():
    pool = counting_pool(2, 9, restarts=1)
    with wrappers.FrameStack(counted := wrappers.EpisodeStatistics(pool), 2) as env:
        env.act([1, 1])
        env.observe()
        kill(worker_of(pool, 1))
        env.act([1, 1])
        assert env.ending().ob.tolist() == [[1, 2], [0, 1]]
        assert counted.lengths.tolist() == [1]


@pytest.mark.parametrize("objects", [False, True], ids=["reset", "step with objects"])
def test_a_request_that_ctrl_c_has_repeated_leaves_its_reply_whole(objects, monkeypatch):
    space = spaces.Text(5) if objects else spaces.Discrete(2)
    with batchenv.vectorize_gym(1, lambda: Echo(space), workers=1, start_method="fork") as env:
        env.observe()
        post = Channel.post

        def post_and_be_interrupted(channel, word):
            monkeypatch.undo()
            post(channel, word)
            scripts.eventually(lambda: channel.peek() >> FLAG_BITS == word >> FLAG_BITS)
            raise KeyboardInterrupt

        monkeypatch.setattr(Channel, "post", post_and_be_interrupted)
        with pytest.raises(KeyboardInterrupt):
            env.act(["abc"]) if objects else batchenv.reset(env)
        _, ob, first = env.observe()
        assert ob[0] == "abc" if objects else first[0] and env.ending().truncated[0]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """It is full while the file ``disk`` exists, in forked workers too."""
    flag, write = tmp_path / "disk", episode_file.write_episode

    def write_if_there_is_room(*args):
        if flag.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*args)

    monkeypatch.setattr(episode_file, "write_episode", write_if_there_is_room)
    return flag


PLACES = {
    "alone": lambda make: make(),
    "joined": lambda make: batchenv.ConcatEnv([make(), make()]),
    "on a thread": lambda make: batchenv.AsynchronousWrapper(make()),
    "in workers": lambda make: batchenv.PoolEnv(lambda rows: make(), 2, 2, start_method="fork"),
}


@pytest.mark.parametrize("place", PLACES)
def test_layers_above_a_recorder_miss_nothing_when_its_disk_fills(place, disk, tmp_path):
    recorded = PLACES[place](lambda: Recorder(CountingEnv(1, 3), tmp_path / "out"))
    with wrappers.EpisodeStatistics(wrappers.FrameStack(recorded, 2)) as env:
        disk.touch()
        seen, failures = [], 0
        for _ in range(9):
            try:
                env.act([1] * env.num)
                env.observe()
            except RecordingError:
                failures += 1
                disk.unlink()
            seen.append(env.observe()[1][-1].tolist())
        assert failures == 1 and seen == [[0, 1], [1, 2], [0, 0]] * 3
        assert env.lengths.tolist() == [3] * 3 * env.num
    assert outline(tmp_path / "out") == [([0, 1, 2, 3], "truncated")] * 3 * env.num


class CtrlC(Wrapper, changes=()):
    """Raises once, before or after it passes on the call that ``arm`` names."""

    armed = None

    def arm(self, name, when):
        self.armed = name, when

    def around(self, name, *args):
        for when in ("before", "after"):
            if self.armed == (name, when):
                self.armed = None
                raise KeyboardInterrupt
            if when == "before":
                result = getattr(self.env, name)(*args)
        return result

    def act(self, ac):
        self.around("act", ac)

    def observe(self):
        return self.around("observe")

    def callmethod(self, *args):
        return self.around("callmethod", *args)


@pytest.mark.parametrize(
    "adapter",
    [
        batchenv.ToGymnasiumVectorEnv,
        lambda env: batchenv.ToGymnasiumVectorEnv(env, "NextStep"),
        lambda env: batchenv.ToBaselinesVecEnv(env),
    ],
)
def test_an_adapter_that_could_not_report_a_step_refuses_to_go_on_until_a_reset(adapter):
    envs = adapter(inner := CtrlC(CountingEnv(1, 1)))
    envs.reset()
    inner.arm("act", "before")  # which takes no step, so there is nothing to report
    with pytest.raises(KeyboardInterrupt):
        envs.step(np.array([1]))
    inner.arm("observe", "after")
    for _ in range(2):  # the first of these looks at the env, to see what became of that
        with pytest.raises(KeyboardInterrupt):
            envs.step(np.array([1]))
        inner.arm("act", "after")
    inner.armed = None
    with pytest.raises(ClosedError, match=r"call reset\(\)"):
        envs.step(np.array([1]))
    envs.reset()
    assert envs.step(np.array([1]))[1].tolist() == [1]


@pytest.mark.parametrize("when", ["before", "after"])
def test_ctrl_c_in_a_time_limits_reset_changes_nothing(when, workers):
    inner = CtrlC(counting_pool(1, 9) if workers else CountingEnv(1, 9))
    with wrappers.TimeLimit(inner, 2) as env:
        env.act([1])
        env.act([1])
        inner.arm("callmethod", when)
        with pytest.raises(KeyboardInterrupt):
            env.observe()
        assert (env.observe()[0].tolist(), env.ending().ob.tolist()) == ([1], [2])
        seen = [(env.act([1]), env.observe()[1].item())[1] for _ in range(4)]
        assert seen == [1, 0, 1, 0]


PRESSES = """
    import random, signal, batchenv, numpy as np
    from batchenv import wrappers
    armed = False
    signal.signal(signal.SIGALRM, lambda *_: armed and signal.raise_signal(signal.SIGINT))
    random.seed(0)

    def press_ctrl_c(env, times):
        global armed
        for _ in range(times):
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
                for _ in iter(lambda: signal.getitimer(signal.ITIMER_REAL)[0], 0):
                    env.act([1, 1]), env.observe()
                armed = False
            except KeyboardInterrupt:
                armed = False
"""


def test_hundreds_of_presses_leave_no_step_out_of_a_normalizer_and_hang_nothing(tmp_path):
    source = """
    make = lambda rows: batchenv.testing.CountingEnv(len(rows), 10**9)
    for source in (make(range(2)), batchenv.PoolEnv(make, 2, 2)):
        with wrappers.NormalizeReward(source) as env:
            press_ctrl_c(env, 600)
            (moments,) = env.state_dict()["moments"].values()
            assert round(moments["count"]) == env.observe()[1].sum() > 0
    """
    scripts.run(PRESSES + source, tmp_path)


@pytest.mark.parametrize("wrap", [lambda env: env, wrappers.EpisodeStatistics])
def test_a_second_thread_waits_its_turn(wrap):
    with wrap(counting_pool(2, 10**9)) as env:
        stop, answers = threading.Event(), []

        def ask():
            while not stop.wait(0.001):
                answers.append(env.get_info())

        asker = threading.Thread(target=ask)
        asker.start()
        steps = 0
        try:
            while steps < 2000 or (len(answers) < 50 and asker.is_alive()):
                env.act([1, 1])
                steps += 1
                assert env.observe()[1].tolist() == [steps, steps]
            assert asker.is_alive()
        finally:
            stop.set()
            asker.join()


@pytest.mark.parametrize(
    ("wrap", "bad"),
    [
        (wrappers.ClipReward, 9.0),
        (wrappers.RescaleAction, 1.5),
        (wrappers.ClipAction, np.nan),
        (lambda env: wrappers.FrameStack(wrappers.Timer(wrappers.ClipReward(env)), 2), 9.0),
    ],
)
def test_workers_over_wrappers_refuse_what_the_env_would_and_go_on(wrap, bad):
    def make(rows):
        return wrap(batchenv.make("native/Pendulum-v1", len(rows), list(rows)))

    with batchenv.PoolEnv(make, 2, 2, start_method="fork") as env, make(range(2)) as alone:
        for each in (env, alone):
            with pytest.raises(SpaceError, match="row 1"):
                each.act([[0.0], [bad]])
            each.act([[0.0], [1.0]])
        np.testing.assert_equal(env.observe(), alone.observe())


def test_a_refusal_that_only_a_worker_could_know_of_costs_a_reset_and_not_the_pool():
    def make(rows):
        return wrappers.TransformAction(batchenv.make("native/Pendulum-v1"), lambda ac: 3 * ac)

    with batchenv.PoolEnv(make, 2, 2, start_method="fork") as env:
        env.act([[0.0], [1.0]])
        with pytest.raises(SpaceError, match="row 1"):
            env.observe()
        with pytest.raises(ClosedError, match="batchenv.reset"):
            env.observe()
        batchenv.reset(env)
        env.act([[0.0], [0.5]])
        assert not env.observe()[2].any()


class Plain(Wrapper):
    def act(self, ac):
        self.env.act(ac)


@pytest.mark.parametrize(
    "between", [wrappers.Timer, lambda env: wrappers.Throttle(env, None), Plain]
)
def test_episode_ids_in_next_step_mode_do_not_depend_on_what_stands_beneath(between):
    env = wrappers.EpisodeID(between(CountingEnv(2, [2, 5])))
    envs, ids = batchenv.ToGymnasiumVectorEnv(env, "NextStep"), []
    envs.reset()
    for _ in range(9):
        *_, truncated, infos = envs.step(np.array([1, 1]))
        if truncated[0]:
            ids.append(infos["vectorized.episode_id"][0])
    assert ids == [0, 2, 4]


def test_a_reset_by_keywords_is_a_reset(tmp_path, workers):
    with Recorder(counting_pool(1, 9) if workers else CountingEnv(1, 9), tmp_path) as env:
        env.act([1])
        env.callmethod("restart", seeds=[None], mask=[True])
        env.act([1])
        env.callmethod("restart", [None], mask=[True])
    assert outline(tmp_path) == [([0, 1], "truncated")] * 2


class Halved(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew / 2, ob, first


class HalvedAndSaysSo(Wrapper, changes="rewards"):
    observe = Halved.observe


def test_a_wrapper_that_hides_last_observations_is_named(workers):
    def final_obs(kind):
        env = kind(CountingEnv(1, 2))
        envs = batchenv.ToGymnasiumVectorEnv(batchenv.SubprocEnv(lambda: env) if workers else env)
        envs.reset()
        infos = [envs.step(np.array([1]))[4] for _ in range(4)]
        envs.close()
        return [info["final_obs"][0] for info in infos[1::2]]

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert final_obs(HalvedAndSaysSo) == [2, 2] and not caught
    with pytest.raises(batchenv.BatchEnvError, match="Halved changes .* changes='rewards'"):
        final_obs(Halved)


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: wrappers.FrameStack(env, 2)])
def test_setting_a_state_on_a_boundary_keeps_the_ending(wrap):
    env = wrap(batchenv.make("native/CartPole-v1", 1, 0, max_episode_steps=2))
    env.act([0])
    env.act([0])
    ending = env.ending()
    env.callmethod("set_state", env.callmethod("get_state"))
    np.testing.assert_equal(env.ending(), ending)


def test_time_for_which_the_whole_job_was_stopped_is_no_timeout(tmp_path):
    source = """
        import pathlib, time, batchenv
        class Slow(batchenv.testing.CountingEnv):
            def act(self, ac):
                pathlib.Path("stepping").touch()
                while not pathlib.Path("resumed").exists():
                    time.sleep(0.01)
                time.sleep(0.2)
                super().act(ac)
        pool = batchenv.SubprocEnv(Slow, timeout=3)
        with batchenv.AsynchronousWrapper(batchenv.Monitor(pool, ".", False), timeout=3) as env:
            env.act([1])
            print(env.observe()[1])
    """
    script = scripts.start(source, tmp_path)
    scripts.eventually((tmp_path / "stepping").exists, 60)
    job = [caller := psutil.Process(script.pid), *caller.children()]
    for process in job:
        process.suspend()
    time.sleep(3.5)
    (tmp_path / "resumed").touch()
    for process in job:
        process.resume()
    assert script.communicate(timeout=60) == ("[1]\n", "")


class Told(StepWrapper):
    """Lists what it is told, and fails in ``on_step`` when asked to."""

    def __init__(self, env):
        super().__init__(env)
        self.told, self.fails = [], False

    def on_step(self, step):
        self.told.append(("step", step.ac.tolist(), step.moved.tolist()))
        if self.fails:
            self.fails = False
            raise KeyError("the hook's own fault")
        return step.rew + 10

    def on_reset(self, reset):
        self.told.append(("jump" if reset.after_failure else "reset", reset.mask.tolist()))


def test_a_step_wrapper_is_told_of_each_event_once_and_its_rewards_follow_the_rules():
    env = Told(CountingEnv(2, [1, 9]))
    env.act(ac := np.array([1, 0]))
    ac[:] = 0
    assert env.observe()[0].tolist() == env.observe()[0].tolist() == [11, 10]
    with pytest.raises(SpaceError):
        env.act([0, 7])
    batchenv.reset(env, mask=[False, True])
    assert env.observe()[0].tolist() == [11, 0]
    assert env.told == [("step", [1, 0], [True, True]), ("reset", [False, True])]


@pytest.mark.parametrize("between", [Wrapper, Plain], ids=["held", "filler"])
def test_a_step_wrapper_counts_no_step_of_a_row_that_next_step_mode_holds(between):
    env = Told(CountingEnv(2, [1, 9]))
    envs = batchenv.ToGymnasiumVectorEnv(between(env), "NextStep")
    envs.reset()
    assert [envs.step(np.array([1, 1]))[1].tolist() for _ in range(2)] == [[11, 11], [0, 11]]
    assert [event[2] for event in env.told if event[0] == "step"] == [[True, True], [False, True]]


def test_a_hook_that_raises_is_not_called_again_and_a_jump_follows():
    env = Told(CountingEnv())
    env.fails = True
    env.act(np.array([1]))
    with pytest.raises(KeyError):
        env.observe()
    assert env.observe()[1].tolist() == [1]
    assert env.told == [("step", [1], [True]), ("jump", [True])]


def test_an_interrupted_step_of_an_env_that_counts_nothing_is_a_jump():
    env = Told(inner := CtrlC(IdentityEnv()))
    inner.arm("act", "after")
    with pytest.raises(KeyboardInterrupt):
        env.act(np.array([0]))
    assert env.catch_up() and env.told == [("jump", [True])]


def test_mistakes_in_a_subclass_are_named():
    with pytest.raises(batchenv.BatchEnvError, match="some of .*'rewards'.*got 'reward'"):
        type("Misspelt", (Wrapper,), {}, changes="reward")
    with pytest.raises(batchenv.BatchEnvError, match="only inside on_step"):
        Told(CountingEnv()).truncate([True])
    with pytest.raises(batchenv.BatchEnvError, match="keeps must be"):
        StepWrapper(CountingEnv(), keeps="all")


@pytest.mark.parametrize("id", ["CartPole-v1", "native/CartPole-v1"])
def test_a_state_that_is_refused_leaves_a_stack_as_it_was(id, workers):
    with wrappers.FrameStack(batchenv.make(id, 2, 0, workers), 3) as env:
        env.act([0, 1])
        before = env.observe()
        with pytest.raises(batchenv.BatchEnvError):
            env.callmethod("set_state", [b"x", b"x"])
        np.testing.assert_equal(env.observe(), before)


class SkipsInit(Wrapper):
    def __init__(self, env):
        self.env, self.ob_space, self.ac_space, self.num = env, env.ob_space, env.ac_space, env.num


def swapped(env):
    wrapper = Wrapper(Plain(CountingEnv(2)))
    batchenv.ToGymnasiumVectorEnv(wrapper, "NextStep")
    wrapper.env = env
    return wrapper


@pytest.mark.parametrize("wrap", [SkipsInit, swapped])
def test_a_wrapper_that_sets_its_env_by_hand_passes_on_what_that_can_do(wrap):
    counted = wrappers.EpisodeStatistics(CountingEnv(2, [2, 5]))
    envs = batchenv.ToGymnasiumVectorEnv(wrap(counted), "NextStep")
    envs.reset()
    for _ in range(11):
        envs.step(np.array([1, 1]))
    assert counted.lengths.tolist() == [2, 2, 5, 2, 2, 5]


def test_a_users_env_may_refuse_with_any_exception_and_have_a_progress_of_its_own():
    class Own(batchenv.Env):
        def __init__(self):
            super().__init__(types.discrete_scalar(9), types.discrete_scalar(2), 1)
            self._progress = 0

        def observe(self):
            return np.zeros(1, "f4"), np.array([self._progress]), np.array([not self._progress])

        def act(self, ac):
            if ac[0]:
                raise ValueError("not now")
            self._progress += 1

    envs = batchenv.ToGymnasiumVectorEnv(wrappers.FrameStack(Own(), 3))
    envs.reset()
    envs.step([0])
    with pytest.raises(ValueError, match="not now"):
        envs.step([1])
    assert envs.step([0])[0].tolist() == [[0, 1, 2]]
