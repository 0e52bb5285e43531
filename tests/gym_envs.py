"""Gymnasium envs with known answers and known faults."""

import copy
import os
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes its step count. Its seed, which is its row under seed=0, picks how episodes end."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}
    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(3)

    def __init__(self, lengths=(3,), terminates=(False,), render_mode=None):
        self.lengths, self.terminates, self.render_mode = lengths, terminates, render_mode
        self.row = self.total = self.renders = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.row = self.row if seed is None else seed
        self.t = (options or {}).get("start", 0)
        return np.array([self.t], np.float32), {"opened": self.total}

    def step(self, action):
        self.t += 1
        self.total += 1
        over = self.t >= self.lengths[self.row % len(self.lengths)]
        terminates = self.terminates[self.row % len(self.terminates)]
        ob = np.array([self.t], np.float32)
        return ob, float(action), over and terminates, over and not terminates, {"t": self.t}

    def render(self):
        self.renders += 1
        return np.full((6, 8, 3), self.t, np.uint8)

    def add(self, a, b=0):
        return self.row + a + b


class Recycler(Counter):
    """Returns the same array and the same info every time, and zeroes both on reset."""

    def __init__(self):
        super().__init__()
        self.ob, self.info = np.zeros(1, np.float32), {"t": 0, "deep": {"t": np.zeros(1)}}

    def _fill(self):
        self.ob[0] = self.info["t"] = self.info["deep"]["t"][0] = self.t

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self._fill()
        return self.ob, self.info

    def step(self, action):
        _, *middle, _ = super().step(action)
        self._fill()
        return self.ob, *middle, self.info


class Faulty(Counter):
    """Calls ``fault()`` in ``row`` on step ``at``; only once across processes, given ``marker``."""

    def __init__(self, fault, row=2, at=5, marker=None, lengths=(1000,), closed_dir=None):
        super().__init__(lengths)
        self.fault, self.bad_row, self.at, self.marker = fault, row, at, marker
        self.closed_dir = closed_dir

    def step(self, action):
        result = super().step(action)
        due = self.total == self.at and self.bad_row in (None, self.row)
        if due and not (self.marker and self.marker.exists()):
            if self.marker:
                self.marker.touch()
            self.fault()
        return result

    def close(self):
        if self.closed_dir:
            (self.closed_dir / f"closed-{self.row}").touch()


def raise_error():
    raise ValueError("the reactor is too hot")


def send(signum):
    return lambda: os.kill(os.getpid(), signum)


def sleep_for_an_hour():
    time.sleep(3600)


class Echo(gymnasium.Env):
    """Observes its last action. Episodes open with a sample of the space, and last 3 steps."""

    def __init__(self, space):
        self.observation_space, self.action_space = copy.deepcopy(space), copy.deepcopy(space)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.t = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.t += 1
        return action, 0.0, self.t == 3, False, {}


class Returns(gymnasium.Env):
    """Row 1's steps give ``ob``, ``rew`` and ``info``, whatever they are."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, ob, rew=0.0, info=dict):
        self.observation_space, self.ob, self.rew, self.info = space, ob, rew, info

    def reset(self, seed=None, options=None):
        self.row = seed
        return self.observation_space.sample(), {}

    def step(self, action):
        if self.row == 1:
            return self.ob, self.rew, False, False, self.info()
        return self.observation_space.sample(), 0.0, False, False, {}


class OldCounter:
    """The interface of gym 0.21."""

    observation_space = spaces.Box(0, 1e6, (2,), np.float32)
    action_space = spaces.Discrete(2)
    row = 0

    def seed(self, seed):
        self.row = seed

    def reset(self):
        self.t = 0
        return np.array([0, self.row], np.float32)

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": True} if self.t == 2 and self.row % 2 else {}
        return np.array([self.t, self.row], np.float32), 1, self.t == 2, info

    def render(self, mode="human"):
        return np.full((2, 2, 3), self.t, np.uint8) if mode == "rgb_array" else None
