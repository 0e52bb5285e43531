"""The stacks whose states are stored in ``tests/fixtures/states-vN``.

Each directory was written once, by the release that introduced the version, with
``python -m tests.experiments.stored DIRECTORY``. Beside the states, ``futures.json`` has a digest
of what that release went on to show. Stacks may be added here, but none may change.
"""

import functools
import hashlib
import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import wrappers as theirs

import batchenv
from batchenv import testing, types_np, wrappers as ours
from tests.experiments import envs

STEPS_BEFORE, STEPS_AFTER = 23, 60
# Their states hold more than plain data, in version 1.
NEED_TRUST = {"dm_control"}


def made(id, num=2, workers=0, **kwargs):
    return lambda seed: batchenv.make(id, num, seed, workers, **kwargs)


def twin(id, **kwargs):
    return made(id, accelerate=True, **kwargs)


def wrapped(id, *wrappers, **kwargs):
    return made(id, wrappers=list(wrappers), **kwargs)


def vectorized(function, num=2):
    return lambda seed: batchenv.vectorize_gym(num, function, seed=seed, workers=0)


def under(wrapper, source, *args, **kwargs):
    return lambda seed: wrapper(source(seed), *args, **kwargs)


def with_args(wrapper, *args, **kwargs):
    return lambda env: wrapper(env, *args, **kwargs)


def sb3_monitor():
    from stable_baselines3.common.monitor import Monitor

    return Monitor(gymnasium.make("CartPole-v1"))


def minigrid_wrappers():
    from minigrid import wrappers

    env = wrappers.PositionBonus(wrappers.ActionBonus(gymnasium.make("MiniGrid-DoorKey-5x5-v0")))
    return wrappers.ImgObsWrapper(wrappers.FullyObsWrapper(env))


def dm_control():
    return gymnasium.make("shimmy:dm_control/cartpole-swingup-v0")


def heavy_hopper(seed):
    env = batchenv.make("Hopper-v5", 2, seed, accelerate=True, max_episode_steps=15)
    if seed == 0:
        env.callmethod("set_params", [{"body_mass": np.full(5, 2.0)}, None])
    return env


def side_by_side(seed):
    return batchenv.ConcatEnv([CARTPOLE(seed), made("native/CartPole-v1")(seed)])


CARTPOLE = made("CartPole-v1")
PENDULUM = made("Pendulum-v1", max_episode_steps=30)
SNAKE = made("native/Snake-v0")
LIVES = {"episodic_life": True, "fire_reset": True}

STACKS = {
    "twin-cartpole": twin("CartPole-v1"),
    "twin-pendulum": twin("Pendulum-v1", g=np.float64(9.0)),
    "twin-acrobot": twin("Acrobot-v1"),
    "twin-mountain-car": twin("MountainCar-v0"),
    "twin-mountain-car-continuous": twin("MountainCarContinuous-v0"),
    "twin-frozen-lake": twin("FrozenLake-v1", desc=["SFF", "FHF", "FFG"]),
    "twin-cliff-walking": twin("CliffWalking-v1"),
    "twin-taxi": twin("Taxi"),
    "twin-blackjack": twin("Blackjack-v1"),
    "twin-door-key": twin("MiniGrid-DoorKey-5x5-v0", max_steps=30),
    "twin-dynamic-obstacles": twin("MiniGrid-Dynamic-Obstacles-6x6-v0"),
    "twin-key-corridor": twin("MiniGrid-KeyCorridorS3R1-v0", max_steps=30),
    "twin-ant": twin("Ant-v5", max_episode_steps=30),
    "twin-reacher": twin("Reacher-v5"),
    "twin-hopper-with-params": heavy_hopper,
    "cartpole-in-workers": made("CartPole-v1", 4, 2),
    "pendulum-per-row": made("Pendulum-v1", g=batchenv.per_row([9.8, 1.6])),
    "frozen-lake": made("FrozenLake-v1"),
    "blackjack": made("Blackjack-v1"),
    "key-corridor": made("MiniGrid-KeyCorridorS3R1-v0", max_steps=30),
    "babyai": made("BabyAI-GoToLocal-v0"),
    "hopper": made("Hopper-v5"),
    "ant": made("Ant-v5", 1, max_episode_steps=30),
    "dm_control": vectorized(dm_control, 1),
    "atari-raw": made("ALE/Breakout-v5", 1),
    "atari-preprocessed": made("ALE/Breakout-v5", 1, atari=LIVES),
    "procgen": made("procgen/starpilot"),
    "native-snake": SNAKE,
    "native-pendulum": made("native/Pendulum-v1", g=batchenv.per_row([1, 2])),
    "counting": lambda seed: testing.CountingEnv(2, episode_len=[4, 7]),
    "identity": lambda seed: testing.IdentityEnv(episode_len=5, delay_steps=2, seed=seed),
    "concat": side_by_side,
    "user-attributes": vectorized(envs.Plain),
    "user-methods": vectorized(envs.WithMethods),
    "user-step-wrapper": under(envs.Boredom, CARTPOLE),
    "our-asynchronous": under(ours.AsynchronousWrapper, CARTPOLE),
    "our-clip-action": under(ours.ClipAction, PENDULUM),
    "our-clip-reward": under(ours.ClipReward, PENDULUM),
    "our-episode-id": under(ours.EpisodeID, CARTPOLE, 5),
    "our-episode-statistics": under(ours.EpisodeStatistics, CARTPOLE),
    "our-flatten": under(ours.FlattenObservation, made("Blackjack-v1")),
    "our-frame-stack": under(ours.FrameStack, CARTPOLE, 3, "zero"),
    "our-images": under(ours.GrayscaleObservation, under(ours.ResizeObservation, SNAKE, (8, 8))),
    "our-normalize-observation": under(ours.NormalizeObservation, CARTPOLE, clip=3),
    "our-normalize-reward": under(ours.NormalizeReward, PENDULUM, 0.9),
    "our-rescale-action": under(ours.RescaleAction, PENDULUM, 0, 1),
    "our-time-limit": under(ours.TimeLimit, CARTPOLE, 9),
    "our-transform-observation": under(ours.TransformObservation, CARTPOLE, lambda ob: ob * 2),
    "our-transform-reward": under(ours.TransformReward, CARTPOLE, lambda rew: rew - 0.5),
    "gymnasium-cleanrl": vectorized(envs.cleanrl_cheetah, 1),
    "gymnasium-atari": vectorized(envs.gymnasium_pacman, 1),
    "gymnasium-actions": wrapped(
        "Pendulum-v1",
        with_args(theirs.StickyAction, 0.5),
        with_args(theirs.RescaleAction, 0, 1),
        with_args(theirs.ClipReward, -5, 0),
    ),
    "gymnasium-observations": wrapped(
        "Pendulum-v1",
        with_args(theirs.MaxAndSkipObservation, 2),
        with_args(theirs.RescaleObservation, 0, 1),
        with_args(theirs.DtypeObservation, np.float64),
        theirs.FlattenObservation,
        functools.partial(theirs.RecordEpisodeStatistics, buffer_length=5),
        max_episode_steps=30,
    ),
    "minigrid-wrappers": vectorized(minigrid_wrappers),
    "sb3-monitor": vectorized(sb3_monitor),
    "sb3-atari": vectorized(envs.stock_breakout, 1),
}


def as_bytes(value):
    """Two values have the same bytes only if their types and their bits are the same."""
    if isinstance(value, dict):
        items = [(key, item) for key, item in value.items() if key != "t"]  # an episode's duration
        return b"{" + as_bytes(sorted(items, key=lambda pair: str(pair[0]))) + b"}"
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return b"[" + b",".join(map(as_bytes, value)) + b"]"
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype}{value.shape}".encode() + value.tobytes()
    return repr(value).encode()


def future(env, steps, seed=0):
    """A digest of all that ``env`` shows now, and one after each further random step."""
    rng, digests = np.random.default_rng(seed), []
    for _ in range(steps):
        shown = [env.observe(), env.ending(), env.get_info()]
        digests.append(hashlib.sha1(as_bytes(shown)).hexdigest())
        env.act(types_np.sample(env.ac_space, (env.num,), rng))
    return digests


def digest_of_future(env):
    return hashlib.sha1(repr(future(env, STEPS_AFTER, seed=1)).encode()).hexdigest()


def store(directory, names):
    directory.mkdir()
    futures = {}
    for name in names:
        with STACKS[name](0) as env:
            future(env, STEPS_BEFORE)
            batchenv.get_state(env).save(directory / f"{name}.state")
            futures[name] = digest_of_future(env)
    (directory / "futures.json").write_text(json.dumps(futures, indent=1) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]), sys.argv[2:] or STACKS)
