"""Every wrapper, recorder, adapter and placement, each set up so that an oracle's observations and
actions pass through it unchanged. Rewards only gain 1 from each "bonus"."""

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

import batchenv
from batchenv import wrappers
from batchenv.wrappers import TransformAction, TransformObservation
from tests.stacks.oracle import AC_SPACE, OB_SPACE, SOURCES, Oracle

TIME_LIMIT, STACK = 4, 3
BAD_STACK = 2**24 - 1
BITS = 2 ** np.arange(24)


def as_image(ob):
    """A line of two pixels for each bit, which survives every change of images below."""
    bits = (ob.astype(np.int64)[:, :, None] & BITS > 0).reshape(len(ob), -1)
    return np.broadcast_to(255 * bits[:, :, None, None], (*bits.shape, 2, 3)).astype(np.uint8)


def from_image(images):
    bits = images.reshape(len(images), 4, len(BITS), -1)[..., 0] > 127
    return (bits @ BITS).astype(np.float64)


def through_images(wrap):
    def build(env, *args):
        inner = wrap(TransformObservation(env, as_image), *args)
        return TransformObservation(inner, from_image, OB_SPACE)

    return build


def newest_of_stack(stacks):
    """The newest frame; or ``BAD_STACK``, unless the others are the steps just before it."""
    newest = stacks[:, -1]
    steps = np.maximum(newest[:, None, 2] - np.arange(STACK)[::-1], 0)
    is_right = (stacks[:, :, :2] == newest[:, None, :2]).all((1, 2))
    is_right &= (stacks[:, :, 2] == steps).all(1)
    return np.where(is_right[:, None], newest, BAD_STACK)


def normalized_observation(env):
    pair = TransformObservation(env, lambda ob: {"kept": ob.astype(np.int64), "step": ob[:, 2]})
    kept = batchenv.ExtractDictObWrapper(wrappers.NormalizeObservation(pair), "kept")
    return TransformObservation(kept, lambda ob: ob.astype(np.float64), OB_SPACE)


def normalized_reward(env):
    scaled = wrappers.NormalizeReward(env)

    def scale_back(rew):
        (moments,) = scaled.state_dict()["moments"].values()
        return np.round(rew * np.sqrt(moments["var"] + 1e-8))

    return wrappers.TransformReward(scaled, scale_back)


def rescaled(env):
    return wrappers.RescaleAction(wrappers.RescaleAction(with_bounds(env), 0, 8))


def with_bounds(env):
    return env if env.ac_space == AC_SPACE else TransformAction(env, lambda ac: ac, AC_SPACE)


class Visits(batchenv.StepWrapper, shared_state=("steps", "total")):
    """A user's wrapper with state. It sums the rewards, and shows them as they are."""

    def __init__(self, env):
        super().__init__(env)
        self.steps = self.total = 0

    def on_step(self, step):
        self.steps += step.moved.sum()
        self.total += step.rew.sum()
        return step.rew


class Undeclared(batchenv.Wrapper):
    """A user's wrapper that does not say that it leaves steps alone."""

    def act(self, ac):
        self.env.act(ac)


class Lines(wrappers.Recording):
    """It leaves out ``info["annotate"]``, a function that no worker could send."""

    def show_infos(self, infos):
        return infos


WRAPPERS = {
    "time limit": lambda env: wrappers.TimeLimit(env, TIME_LIMIT),
    "stack": lambda env: TransformObservation(
        wrappers.FrameStack(env, STACK), newest_of_stack, OB_SPACE
    ),
    "statistics": lambda env: wrappers.EpisodeStatistics(env, 10_000),
    "episode ids": wrappers.EpisodeID,
    "normalize observation": normalized_observation,
    "normalize reward": normalized_reward,
    "clip reward": lambda env: wrappers.ClipReward(env, -99, 99),
    "bonus": lambda env: wrappers.TransformReward(env, lambda rew: rew + 1),
    "clip action": wrappers.ClipAction,
    "rescale action": rescaled,
    "flatten": lambda env: TransformObservation(
        wrappers.FlattenObservation(TransformObservation(env, lambda ob: (ob[:, :1], ob[:, 1:]))),
        np.copy,
        OB_SPACE,
    ),
    "images": through_images(
        lambda env: wrappers.GrayscaleObservation(
            wrappers.CropObservation(wrappers.ResizeObservation(env, (96, 4)), 1, 0, 2, 96)
        )
    ),
    "channels": through_images(
        lambda env: wrappers.Vision(wrappers.ChannelsLast(wrappers.ChannelsFirst(env)))
    ),
    "timer": wrappers.Timer,
    "throttle": lambda env: wrappers.Throttle(env, None),
    "logger": lambda env: wrappers.Logger(env, 0, log=len),
    "asserts": batchenv.testing.AssertSpacesWrapper,
    "visits": Visits,
    "undeclared": Undeclared,
}

RECORDERS = {
    "trajectories": batchenv.TrajectoryRecorderWrapper,
    "in the background": lambda env, to: batchenv.TrajectoryRecorderWrapper(
        env, to, background=True, queue_bytes=0, drop_info=True
    ),
    "monitor": lambda env, to: batchenv.Monitor(env, to, False, resume=True),
    "lines": lambda env, to: Lines(env, to, "always"),
    "video": through_images(
        lambda env, to: batchenv.VideoRecorderWrapper(env, to, episodes=lambda n: n == 1)
    ),
}


def through_vector(mode):
    return lambda env: batchenv.FromGymnasiumVectorEnv(batchenv.ToGymnasiumVectorEnv(env, mode))


class TakesSeeds(batchenv.ToBaselinesVecEnv):
    def seed(self, seed):
        """A restarted worker is given seeds, which an oracle does not need."""


# Out to another library and back in.
ADAPTERS = {
    "sb3": lambda env: batchenv.FromBaselinesVecEnv(batchenv.ToSB3VecEnv(with_bounds(env))),
    "baselines": lambda env: batchenv.FromBaselinesVecEnv(TakesSeeds(env)),
    **{f"as vector, {mode.value}": through_vector(mode) for mode in AutoresetMode},
}


class AsGymnasium(gymnasium.Env):
    """Makes a Gymnasium env of an ``Unvectorize``, or of one row of ``ToEnvPool``."""

    observation_space, action_space = Oracle.observation_space, Oracle.action_space

    def __init__(self, env):
        self.inner, self.close = env, env.close
        self.is_batch = isinstance(env, batchenv.ToEnvPool)

    def reset(self, seed=None, options=None):
        ob, info = self.inner.reset()
        return (ob[0], {}) if self.is_batch else (ob, info)

    def step(self, action):
        if not self.is_batch:
            return self.inner.step(action)
        *results, _ = self.inner.step(action[None])
        return *(result[0] for result in results), self.inner.get_info()[0]


# Those that take one row at a time.
ROW_ADAPTERS = {
    "gymnasium rows": lambda env: batchenv.FromGymEnv(batchenv.ToGymnasiumEnv(env)),
    "old gym rows": lambda env: batchenv.FromGymEnv(batchenv.ToGymEnv(env)),
    "dm rows": lambda env: batchenv.FromDmEnv(batchenv.ToDmEnv(env)),
    "unvectorized rows": lambda env: batchenv.FromGymEnv(AsGymnasium(wrappers.Unvectorize(env))),
    "envpool rows": lambda env: batchenv.FromGymEnv(AsGymnasium(batchenv.ToEnvPool(env))),
}


def pool(make, num, **options):
    def some_rows(rows):
        return make(len(rows))

    return batchenv.PoolEnv(some_rows, num, 2, start_method="fork", restarts=99, **options)


def joined(make, sizes):
    envs = []
    try:
        for size in filter(None, sizes):
            envs.append(make(size))
    except BaseException:
        for env in envs:
            env.close()
        raise
    return batchenv.ConcatEnv(envs)


POOLS = {
    "pool": pool,
    "pool, no copy": lambda make, num: pool(make, num, copy=False),
    "parts": lambda make, num: batchenv.ConcatEnv(pool(make, num).parts),
    "ray": lambda make, num: batchenv.RayEnv(lambda rows: make(len(rows)), num, 2, 1, restarts=99),
}
PLACEMENTS = {
    **POOLS,
    "concat": lambda make, num: joined(make, [num // 2, num - num // 2]),
    "thread": lambda make, num: batchenv.AsynchronousWrapper(make(num)),
}

# These give up the last observations, or arrays, and so stand on top.
OUTERMOST = {
    "gym3": lambda env: batchenv.FromGym3Env(batchenv.ToGym3Env(env)),
    "torch": lambda env: batchenv.TorchWrapper(env),
}


VEC_ENVS = {"sb3", "baselines"}
# Why a stack may be refused: the words of the error, the layers that give it, and what must stand
# beneath one of those.
REFUSALS = [
    ("would count it as a real step", {"as vector, NextStep"}, {*RECORDERS, "statistics"}),
    ("cannot skip a step in one row", {"as vector, NextStep"}, VEC_ENVS),
    ("cannot reset only some rows", {"as vector, NextStep", "as vector, Disabled"}, VEC_ENVS),
    ("cannot end the episodes of", {"time limit"}, VEC_ENVS),
    ("does not support an AsynchronousWrapper", {"envpool rows"}, {"thread"}),
]


def is_listed_refusal(error, names):
    return any(
        words in str(error) and name in givers and causes & set(names[:level])
        for words, givers, causes in REFUSALS
        for level, name in enumerate(names)
    )


def packages_for(names):
    """Those that ``names`` need, and that not every machine has."""
    packages = {"sb3": "stable_baselines3", "torch": "torch"}
    return [packages[name] for name in names if name in packages]


def build(source, names, directory, made, num):
    """The stack of ``names``, innermost first. ``made`` gets each layer with its level."""
    if not names:
        return SOURCES[source](num)
    *below, name = names

    def beneath(size):
        return build(source, below, directory, made, size)

    def wrapped(wrap, size):
        inner = beneath(size)
        try:
            env = layer = wrap(inner)
        except BaseException:
            inner.close()
            raise
        while isinstance(layer, batchenv.Wrapper) and layer is not inner:
            made.append((len(below), layer))
            layer = layer.env
        return env

    if name in PLACEMENTS:
        return PLACEMENTS[name](beneath, num)
    if name in ROW_ADAPTERS:
        return joined(lambda size: wrapped(ROW_ADAPTERS[name], size), [1] * num)
    if name in RECORDERS:
        return wrapped(lambda env: RECORDERS[name](env, directory / str(len(below))), num)
    return wrapped({**WRAPPERS, **ADAPTERS, **OUTERMOST}[name], num)
