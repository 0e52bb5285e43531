"""A program that catches Ctrl-C and goes on has its episodes recorded as they were."""

from tests import scripts

START = """
    import os, random, signal, time, numpy as np, batchenv
    from batchenv import Monitor, TrajectoryRecorderWrapper as Recorder, wrappers
    from batchenv.testing import CountingEnv
"""


def test_each_episode_is_kept_once_and_whole_over_our_wrappers(tmp_path):
    source = """
    armed = False
    signal.signal(signal.SIGALRM, lambda *_: armed and signal.raise_signal(signal.SIGINT))
    random.seed(0)
    stacks = [
        lambda env: env,
        lambda env: wrappers.Timer(wrappers.Throttle(wrappers.ClipReward(env), None)),
        batchenv.AsynchronousWrapper,
    ]
    for place, stack in enumerate(stacks):
        pool = batchenv.PoolEnv(lambda rows: CountingEnv(len(rows), 7), 2, 2)
        with Monitor(Recorder(stack(pool), f"{place}"), f"{place}", False) as env:
            for _ in range(300):
                try:
                    armed = True
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                    for _ in iter(lambda: signal.getitimer(signal.ITIMER_REAL)[0], 0):
                        env.act([1, 1]), env.observe()
                    armed = False
                except KeyboardInterrupt:
                    armed = False
            env.act([1, 1]), env.observe()
        episodes = batchenv.load_trajectories(f"{place}")
        counted = batchenv.load_results(f"{place}")
        names = sorted((e["origin"]["episode"], e["origin"]["row"]) for e in episodes)
        assert names == [divmod(n, 2) for n in range(len(names))] and names, place
        assert all(e["ob"].tolist() == list(range(7)) and e["reward"].all() for e in episodes)
        assert counted["episode_lengths"] == counted["episode_rewards"] == [7] * len(names), place
    """
    scripts.run(START + source, tmp_path)


def test_a_step_counts_if_only_the_throttles_sleep_was_cut_off(tmp_path):
    source = """
    def sleep(seconds):
        raise KeyboardInterrupt

    throttled = wrappers.Throttle(CountingEnv(1, 3), 1, sleep=sleep)
    with Monitor(Recorder(throttled, "."), ".", False) as env:
        for _ in range(6):
            try:
                env.act([1])
            except KeyboardInterrupt:
                env.observe()
    lengths = [len(episode["act"]) for episode in batchenv.load_trajectories(".")]
    print(lengths, batchenv.load_results(".")["episode_lengths"])
    """
    assert scripts.run(START + source, tmp_path) == "[3, 3] [3, 3]\n"


def test_one_press_gets_out_of_a_stuck_render(tmp_path):
    source = """
    from tests.gym_envs import Counter

    class Stuck(Counter):
        renders = 0

        def render(self):
            self.renders += 1
            if self.renders == 3:
                os.kill(os.getppid(), signal.SIGINT)
                time.sleep(3600)
            return np.zeros((32, 32, 3), np.uint8)

    for recorder in (Recorder, Monitor, batchenv.VideoRecorderWrapper):
        make = lambda: Stuck(lengths=(100,))
        pool = batchenv.vectorize_gym(1, make, workers=1, render_mode="rgb_array", timeout=None)
        try:
            with recorder(pool, recorder.__name__) as env:
                while True:
                    env.act([0])
        except KeyboardInterrupt:
            print(recorder.__name__)
    """
    assert len(scripts.run(START + source, tmp_path).split()) == 3
