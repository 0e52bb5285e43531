"""Compares ``make`` and both adapters with the other libraries' own vector envs, id by id.

It takes every id of Gymnasium, MiniGrid, highway-env and popgym that is installed, and a dozen
Atari games; or the ids that match a regular expression. It prints those that differ or fail.
"""

import argparse
import contextlib
import functools
import importlib
import re
import warnings

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

import batchenv
from batchenv.core.snapshot import snapshot

PACKAGES = ["ale_py", "minigrid", "highway_env", "popgym"]
GAMES = """Pong Breakout MsPacman Seaquest Qbert SpaceInvaders BeamRider Enduro Asteroids Freeway
Frostbite MontezumaRevenge""".split()  # noqa: SIM905
NUM, EPISODES = 2, 3


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    is_objects = isinstance(value, np.ndarray) and value.dtype == object
    if isinstance(value, tuple | list) or is_objects:
        return [plain(item) for item in value]
    return snapshot(value)


def play_vector(envs, actions, *, as_make=False):
    """It adds random actions until every row has had its episodes, unless it is given them."""
    is_given, ended = bool(actions), np.zeros(NUM)
    envs.action_space.seed(0)
    seen = [plain(envs.reset(seed=0)[0])]
    while len(seen) <= len(actions) if is_given else ended.min() < EPISODES:
        if not is_given:
            actions.append(envs.action_space.sample())
        ob, rew, terminated, truncated, _ = envs.step(actions[len(seen) - 1])
        ended += terminated | truncated
        flags = [terminated | truncated] if as_make else [terminated, truncated]
        seen.append(plain([ob, rew.astype(np.float32) if as_make else rew, *flags]))
    return seen


def play_batch(env, actions):
    seen = [plain(env.observe()[1])]
    for ac in actions:
        env.act(ac)
        rew, ob, first = env.observe()
        seen.append(plain([ob, rew, first]))
    return seen


def play_sb3(envs, actions):
    envs.seed(0)
    return [plain(envs.reset())] + [plain(envs.step(ac)[:3]) for ac in actions]


def differences(id, limit):
    """The name and the error of each way in which the results are not the peer's."""
    ones = [functools.partial(gymnasium.make, id, max_episode_steps=limit)] * NUM

    def run(play, envs, actions, **options):
        with contextlib.closing(envs):
            return play(envs, actions, **options)

    same, later = [], []
    sync = gymnasium.vector.SyncVectorEnv
    peers = {
        "make": run(play_vector, sync(ones, autoreset_mode="SameStep"), same, as_make=True),
        "Gymnasium": run(play_vector, sync(ones), later),
    }
    with contextlib.suppress(Exception):  # it does not take every space
        if isinstance(same[0], np.ndarray):
            peers["SB3"] = run(play_sb3, DummyVecEnv(ones), same)
    for workers in (0, 2):
        place = {"workers": workers, "start_method": "fork"} if workers else {"workers": 0}
        for name, expected in peers.items():
            try:
                if name == "make":
                    env = batchenv.make(id, NUM, 0, max_episode_steps=limit, **place)
                    got = run(play_batch, env, same)
                elif name == "SB3":
                    got = run(play_sb3, batchenv.ToSB3VecEnv(ones, **place), same)
                else:
                    envs = batchenv.ToGymnasiumVectorEnv(ones, "NextStep", **place)
                    got = run(play_vector, envs, later)
                np.testing.assert_equal(got, expected)
            except Exception as error:
                yield f"{name} with {workers} workers", error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--limit", type=int, default=200, help="the most steps in an episode")
    options = parser.parse_args()
    for package in PACKAGES:
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
    warnings.simplefilter("ignore")
    specs = gymnasium.registry.items()
    ids = [id for id, spec in specs if not str(spec.entry_point).startswith("ale_py")]
    ids += [f"ALE/{game}-v5" for game in GAMES]
    for id in filter(re.compile(options.pattern).search, ids):
        try:
            found = [f"{way}: {error!r:.200}" for way, error in differences(id, options.limit)]
        except Exception as error:
            found = [f"the peer itself fails: {error!r:.100}"]
        print(id, "; ".join(found) or "is the same", flush=True)


if __name__ == "__main__":
    main()
