"""Envs whose observation is (seed, episode, step, hash of the actions).

Any one transition of theirs can be checked by itself, without knowing what came before, and so
wherever a fault has struck.
"""

import random

import dm_env
import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import batchenv
from batchenv import native
from batchenv.native import NativeEnv
from batchenv.types import Real, TensorType

LARGEST = 2**24  # so that every number is exact as a float32 too
OB_SPACE = TensorType(Real("float64"), (4,))
AC_SPACE = TensorType(Real(low=-1, high=1), (1,))
ACTIONS = np.linspace(-1, 1, 9, dtype=np.float32)  # all are exact in binary


def next_hash(hashed, step, ac):
    return (hashed * 31 + step * 7 + round(4 * ac) + 5) % 9973


def reward_of(hashed):
    return 1 + hashed % 5


def terminates(hashed):
    return hashed % 7 == 0


def times_out(hashed):
    return hashed % 11 == 0


def successor(ob, ac):
    seed, episode, step, hashed = ob
    return seed, episode, step + 1, next_hash(hashed, step, float(ac))


class Oracle(gymnasium.Env):
    """It hands out the same array every time."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self):
        self.ob = np.array([random.SystemRandom().randrange(LARGEST), 0, 0, 0], np.float64)

    def reset(self, seed=None, options=None):
        self.ob[1:] = self.ob[1] + 1, 0, 0
        if seed is not None:
            self.ob[0] = seed % LARGEST
        return self.ob, {}

    def step(self, action):
        self.ob[:] = successor(self.ob, action[0])
        hashed = self.ob[3]
        return self.ob, reward_of(hashed), bool(terminates(hashed)), bool(times_out(hashed)), {}


class CompiledOracle(NativeEnv):
    """It refuses actions out of bounds. Its seed and episode are drawn, and it never times out."""

    ob_space, ac_space = OB_SPACE, AC_SPACE
    state = {"seed": int, "episode": int, "hashed": int}

    @staticmethod
    def reset(s):
        s.seed = native.integer(s, LARGEST)
        s.episode = native.integer(s, LARGEST)

    @staticmethod
    def step(s, ac):
        s.hashed = (s.hashed * 31 + s.steps * 7 + round(4 * ac[0]) + 5) % 9973
        return 1 + s.hashed % 5, s.hashed % 7 == 0

    @staticmethod
    def write_ob(s, ob):
        ob[0], ob[1], ob[2], ob[3] = s.seed, s.episode, s.steps, s.hashed


class DmOracle(dm_env.Environment):
    def __init__(self):
        self.env = Oracle()

    def observation_spec(self):
        return dm_env.specs.Array((4,), np.float64)

    def action_spec(self):
        return dm_env.specs.BoundedArray((1,), np.float32, -1, 1)

    def reset(self):
        return dm_env.restart(self.env.reset()[0])

    def step(self, action):
        ob, rew, terminated, truncated, _ = self.env.step(action)
        if terminated:
            return dm_env.termination(rew, ob)
        return (dm_env.truncation if truncated else dm_env.transition)(rew, ob)


class UsersOwn(batchenv.Env):
    """Written as a user would, so that it counts nothing. It moves by one assignment."""

    def __init__(self, num):
        super().__init__(OB_SPACE, AC_SPACE, num)
        self.check = batchenv.core.layout.ActionCheck(AC_SPACE, num)
        ob = np.array([Oracle().ob for _ in range(num)])
        self.now = np.zeros(num, np.float32), ob, np.ones(num, bool), np.zeros(num, bool), ob

    def observe(self):
        return tuple(array.copy() for array in self.now[:3])

    def ending(self):
        return batchenv.Ending(self.now[3].copy(), self.now[4].copy())

    def act(self, ac):
        (ac,) = self.check(ac)
        last = np.array([successor(*pair) for pair in zip(self.now[1], ac[:, 0], strict=True)])
        hashed = last[:, 3]
        first = terminates(hashed) | times_out(hashed)
        rew = reward_of(hashed).astype(np.float32)
        self.now = rew, self.begun(last, first), first, first & ~terminates(hashed), last

    def begun(self, ob, mask):
        return np.where(mask[:, None], ob * [1, 1, 0, 0] + [0, 1, 0, 0], ob)

    def restart(self, seeds, mask):
        (rew, ob, first, truncated, last), mask = self.now, np.array(mask)
        last = np.where(mask[:, None], ob, last)
        self.now = rew * ~mask, self.begun(ob, mask), first | mask, truncated | mask, last
        return [None] * self.num


def copying_oracle():
    return gymnasium.wrappers.TransformObservation(Oracle(), np.copy, Oracle.observation_space)


def vector(mode):
    return lambda num: batchenv.FromGymnasiumVectorEnv(
        SyncVectorEnv([copying_oracle] * num, autoreset_mode=mode)
    )


SOURCES = {
    "gym": lambda num: batchenv.vectorize_gym(num, Oracle, workers=0),
    "gym, no copy": lambda num: batchenv.vectorize_gym(num, Oracle, workers=0, copy=False),
    **{f"vector, {mode.value}": vector(mode) for mode in AutoresetMode},
    "dm": lambda num: batchenv.FromDmEnv([DmOracle() for _ in range(num)]),
    "compiled": CompiledOracle,
    "user's own": UsersOwn,
}
