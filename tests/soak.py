"""Abuses a recorded pool for a long time, and then makes many pools. Run it by ``scripts/soak``.

A program steps a pool under a time limit, both recorders, a Monitor, the normalizers and adapters,
while this one kills and stops its workers and presses Ctrl-C. Each env notes the episodes that it
finishes, and every one of them must be found, whole, in what was recorded.
"""

import argparse
import contextlib
import faulthandler
import gc
import logging
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import gymnasium
import imageio_ffmpeg
import numpy as np
import psutil
from gymnasium import spaces

import batchenv
from batchenv import wrappers
from batchenv.pool import launcher
from tests import scripts

ROWS, WORKERS, TIMEOUT, HANG_SECONDS = 8, 2, 3.0, 60.0
TIME_LIMIT = 150
LOW_BITS = 20
ALLOWED_GROWTH = 10e6  # bytes


def length_of(episode):
    return 20 + episode * 37 % 160


def append(path, data):
    """Gives the file's size after it."""
    with open(path, "ab", buffering=0) as file:
        file.write(data)
        return file.tell()


class Numbered(gymnasium.Env):
    """Observes its episode's number, its time and its last action. Its return is that number."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    render_mode = "rgb_array"
    observation_space = spaces.Box(0, 2**62, (3,), np.int64)
    action_space = spaces.Discrete(5)

    def __init__(self, directory):
        self.ledger = directory / "finished"
        self.limit_reached = directory / "limit reached"
        self.episode = append(directory / "builds", b".") << LOW_BITS

    def reset(self, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return np.array([self.episode, 0, 0]), {}

    def step(self, action):
        time.sleep(0.0002)
        self.time += 1
        left, low = length_of(self.episode) - self.time, self.episode % (1 << LOW_BITS)
        if left and self.time == TIME_LIMIT:
            self.limit_reached.touch()
        if not left:
            append(self.ledger, b"%d\n" % self.episode)
        rew = {0: low, 1: self.episode - low}.get(left, 0)  # in two parts, each an exact float32
        return np.array([self.episode, self.time, action]), rew, not left, False, {"left": left}

    def render(self):
        return np.full((16, 16, 3), self.time, np.uint8)


def be_abused(directory):
    """Goes on after each Ctrl-C, as a notebook's user does, until it is told to stop."""
    faulthandler.register(signal.SIGUSR1)
    logging.basicConfig(filename=directory / "log")
    launcher.IMPORT_SECONDS = 10  # or each worker that is stopped while it starts costs two minutes
    env = batchenv.vectorize_gym(
        ROWS,
        lambda: Numbered(directory),
        render_mode="rgb_array",
        workers=WORKERS,
        timeout=TIMEOUT,
        restarts=10**9,
    )
    env = wrappers.TimeLimit(env, TIME_LIMIT)
    env = batchenv.TrajectoryRecorderWrapper(env, directory / "episodes", drop_info=["rgb"])
    env = batchenv.VideoRecorderWrapper(env, directory / "videos", episodes=40)
    env = batchenv.Monitor(env, directory / "monitor")
    env = tally = Tally(env)
    env = scaled = wrappers.NormalizeObservation(env)
    env = wrappers.NormalizeReward(env)
    with env:
        step_until_enough(env, directory)
        # Each normalizer has taken in just the steps that the layer beneath them has seen.
        assert (count_of(env), count_of(scaled) - ROWS) == (tally.steps, tally.steps)
    assert tally.jumps == 0


class Tally(batchenv.StepWrapper, changes=()):
    steps = jumps = 0

    def on_step(self, step):
        self.steps += step.moved.sum()

    def on_jump(self, jump):
        self.jumps += 1


def count_of(normalizer):
    (moments,) = normalizer.state_dict()["moments"].values()
    return round(moments["count"])


def step_until_enough(env, directory):
    """Steps by turns directly and through an adapter."""
    is_armed = False

    def interrupt(*_):
        nonlocal is_armed
        if is_armed:  # a press outside the `try` below would end the program, and test nothing
            is_armed = False
            raise KeyboardInterrupt
        append(directory / "listening", b".")

    signal.signal(signal.SIGINT, interrupt)
    rng = np.random.default_rng(0)
    adapters = [batchenv.ToGymnasiumVectorEnv(env), batchenv.ToBaselinesVecEnv(env)]
    while not (directory / "enough").exists():
        adapter = rng.choice([None, *adapters])
        try:
            is_armed = True
            append(directory / "listening", b".")
            while not (directory / "enough").exists():
                for ac in rng.integers(5, size=(20, ROWS)):
                    take_step(env, adapter, ac)
                (directory / "pulse").touch()
            is_armed = False
        except KeyboardInterrupt:
            pass


def take_step(env, adapter, ac):
    if adapter is None:
        env.act(ac)
        env.observe()
        return
    try:
        adapter.step(ac)
    except batchenv.ClosedError as error:  # a Ctrl-C has kept it from returning the last step
        assert "call reset()" in str(error)
        adapter.reset()


def holdings(process):
    memory = process.memory_info()
    return memory.rss - memory.shared, process.num_fds()


def size_of(path):
    return path.stat().st_size if path.exists() else 0


def abuse(directory, seconds, pause, seed):
    rng, faults, samples, seen = random.Random(seed), Counter(), [], set()
    code = f"import pathlib, tests.soak; tests.soak.be_abused(pathlib.Path({str(directory)!r}))"
    child = subprocess.Popen([sys.executable, "-c", code], cwd=scripts.ROOT, start_new_session=True)
    subject, pulse, listening = (
        psutil.Process(child.pid),
        directory / "pulse",
        directory / "listening",
    )

    def await_(condition):
        try:
            scripts.eventually(lambda: child.poll() is not None or condition(), HANG_SECONDS)
        except AssertionError:
            child.send_signal(signal.SIGUSR1)  # it prints where it is
            time.sleep(1)
            raise AssertionError(f"it hangs: {(directory / 'log').read_text()[-2000:]}") from None
        assert child.poll() is None, f"it ended with status {child.returncode}"

    def interrupt():
        before = size_of(listening)
        os.killpg(child.pid, signal.SIGINT)
        await_(lambda: size_of(listening) > before)

    def workers():
        seen.update(family := subject.children())
        return [p for p in family if not scripts.is_gone(p) and "pool.worker" in str(p.cmdline())]

    try:
        await_(pulse.exists)
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(faults) < 4:
            for _ in range(rng.randint(1, 3)):  # so that some come while it deals with another
                fault = rng.choice(["kill", "stop", "stop and go on", "Ctrl-C", "Ctrl-C", "Ctrl-C"])
                with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                    worker = rng.choice(workers())
                    {"Ctrl-C": interrupt, "kill": worker.kill}.get(fault, worker.suspend)()
                    faults[fault] += 1
                    time.sleep(rng.uniform(0, 0.3))
                    if fault == "stop and go on":
                        worker.resume()
            pulse.unlink()
            await_(pulse.exists)
            time.sleep(rng.uniform(0, pause))
            samples.append(holdings(subject))
        # On a busy machine, no episode lasts from one fault to its time limit.
        limit_reached = directory / "limit reached"
        limit_reached.unlink(missing_ok=True)
        await_(limit_reached.exists)
        (directory / "enough").touch()
        workers()
        assert child.wait(HANG_SECONDS) == 0
        scripts.eventually(lambda: all(map(scripts.is_gone, seen)))
    finally:
        child.kill()
        child.wait()
        for process in seen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    quarter = max(1, len(samples) // 4)
    early, late = samples[quarter:][:quarter] or samples, samples[-quarter:]
    return f"{dict(faults)}; {expect_flat(early, late, spare_descriptors=12)}"


def expect_flat(early, late, spare_descriptors=0):
    """A film that is under way holds a few descriptors."""
    (memory, files), (memory_now, files_now) = (
        (statistics.median(m for m, _ in part), min(f for _, f in part)) for part in (early, late)
    )
    text = f"memory {memory / 1e6:.1f} to {memory_now / 1e6:.1f} MB, "
    text += f"descriptors {files} to {files_now}"
    assert memory_now < memory + ALLOWED_GROWTH and files_now <= files + spare_descriptors, text
    return text


def check_recordings(directory):
    episodes = batchenv.load_trajectories(directory / "episodes", unfinished=True)
    whole, cut, unfinished = set(), {}, {}
    for index, path in enumerate(episodes.paths):
        episode = episodes[index]
        obs, length = np.vstack([episode["ob"], episode["last_ob"]]), len(episode["act"])
        number = int(obs[0, 0])
        assert (obs[:, 0] == number).all() and (obs[:, 1] == np.arange(length + 1)).all(), path
        assert (obs[1:, 2] == episode["act"]).all() and number not in whole, path
        assert length <= TIME_LIMIT, path
        if not episode["complete"]:
            unfinished[number] = length
        elif episode["truncated"]:
            cut[number] = length
        else:
            assert length == length_of(number) and episode["reward"].sum(dtype=float) == number, (
                path
            )
            whole.add(number)
    assert TIME_LIMIT in cut.values()
    assert len(unfinished) <= ROWS, "episodes were left unfinished before the end"
    # A worker may be killed, or the program end, after an episode's last step and before its reply.
    for number in set(map(int, (directory / "finished").read_bytes().split())) - whole:
        assert {**cut, **unfinished}.get(number) == length_of(number) - 1, f"{number} is missing"

    results = batchenv.load_results(directory / "monitor")
    counted = Counter(zip(results["episode_rewards"], results["episode_lengths"], strict=True))
    missed = [number for number in whole if counted[number, length_of(number)] != 1]
    last_step = set(map(int, (directory / "finished").read_bytes().split()[-ROWS:]))
    assert set(missed) <= last_step, f"the Monitor lacks {missed}"
    videos = list(directory.glob("*/*.mp4"))
    assert whole and videos and all(imageio_ffmpeg.count_frames_and_secs(v)[0] for v in videos)
    return f"{len(whole):,} whole episodes, {len(cut):,} cut short, {len(videos)} videos"


def make_many_pools(count):
    me, samples = psutil.Process(), []
    children = me.children()
    for index in range(count):
        with batchenv.PoolEnv(lambda rows: batchenv.testing.CountingEnv(len(rows)), 2, 2) as env:
            env.act([0, 1])
            if index % 2:  # the others are closed in mid-step
                assert env.observe()[0].tolist() == [0, 1]
        gc.collect()
        samples.append(holdings(me))
    assert me.children() == children
    return f"{count:,} pools: {expect_flat(samples[1:3], samples[-2:])}"


def main(argv=None):
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--pools", type=int, default=1000)
    parser.add_argument("--pause", type=float, default=2, help="most seconds between faults")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as name:
        print(abuse(Path(name), args.minutes * 60, args.pause, args.seed), flush=True)
        print(check_recordings(Path(name)), flush=True)
    if args.pools:
        print(make_many_pools(max(args.pools, 4)))


if __name__ == "__main__":
    main()
