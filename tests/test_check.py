"""An env with each kind of fault, and sound ones."""

import json
import os
import random
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import batchenv
from batchenv import check_env
from batchenv.cli import main
from batchenv.testing import CountingEnv, IdentityEnv
from batchenv.tools.check.trials import find_problems
from tests.gym_envs import OldCounter, Recycler
from tests.interop.test_pettingzoo import Relay
from tests.test_conformance import AlwaysTruncated


class Walk(gymnasium.Env):
    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.x = 0, np.zeros(2, np.float32)
        return self.look(), {}

    def draw(self):
        return self.np_random.random()

    def look(self):
        return self.x.copy()

    def rest(self):
        return 1.0, self.t == 8, False, {"t": self.t}

    def step(self, action):
        self.t += 1
        self.x += np.float32(self.draw())
        return self.look(), *self.rest()


def broken(**methods):
    return type("Broken", (Walk,), methods)


def seeds_numpy(self, seed=None, options=None):
    if seed is not None:
        np.random.seed(seed)
    return Walk.reset(self, seed)


def with_own_generator(self):
    self.draw = random.Random(0).random


def opens_a_file(self):
    self.file = open(os.devnull)  # noqa: SIM115


def starts_a_thread(self):
    threading.Thread(target=time.sleep, args=[4], daemon=True).start()


def hoards(self):
    vars(self).setdefault("history", []).append(np.zeros(100))
    return self.x.copy()


class Coupled(CountingEnv):
    def act(self, ac):
        super().act(ac[::-1])


FAULTS = {
    "outside": (broken(look=lambda s: s.x * 5), "space", r"at \[0\], outside its range of -9.0"),
    "shape": (broken(look=lambda s: s.x[:1].copy()), "space", r"shape \(2,\), but is shape \(1,\)"),
    "dtype": (broken(look=lambda s: s.x.astype(float)), "dtype", "float64.*np.float32"),
    "nan": (broken(look=lambda s: s.x * np.float32("nan")), "nan", "observation from reset"),
    "nan reward": (broken(rest=lambda s: (np.inf, True, False, {})), "nan", "the reward holds inf"),
    "reward": (broken(rest=lambda s: (np.ones(1), True, False, {})), "dtype", r"float\(reward\)"),
    "flag": (broken(rest=lambda s: (0, 1, False, {})), "dtype", "terminated is 1"),
    "buffer": (broken(look=lambda s: s.x), "reuse", "last step's observation"),
    "info buffer": (
        broken(rest=lambda s: (0, s.t == 8, False, {"x": s.x})),
        "reuse",
        "last step's info",
    ),
    "both buffers": (Recycler, "reuse", "last step's info"),
    "unseeded": (broken(draw=lambda s: random.random()), "seed", "same seed and actions differ"),
    "own seed": (broken(__init__=with_own_generator), "seed", "second reset"),
    "global": (broken(reset=seeds_numpy, draw=lambda s: np.random.rand()), "shared", "beside it"),
    "info": (broken(rest=lambda s: (0, True, False, {"lock": threading.Lock()})), "info", "'lock'"),
    "file": (broken(__init__=opens_a_file), "leak", "open files"),
    "thread": (broken(__init__=starts_a_thread), "leak", "threads"),
    "memory": (broken(look=hoards), "leak", "memory grows"),
    "raises": (broken(draw=lambda s: 1 / 0), "error", "ZeroDivisionError at .*test_check.py"),
    "old reset": (
        broken(reset=lambda s, seed=None: Walk.reset(s)[0]),
        "error",
        r"\(observation, info\)",
    ),
    "no frame": (broken(render_mode="rgb_array", render=lambda s: None), "render", "NoneType"),
    "render raises": (broken(render_mode="rgb_array", render=lambda s: s.nope), "error", "nope"),
    "no seed": (broken(reset=lambda s: Walk.reset(s)), "error", "seed=None"),
    "rows": (lambda: Coupled(3), "shared", "actions of other rows"),
    "batch buffers": (
        lambda: batchenv.make("CartPole-v1", 2, 0, 0, copy=False),
        "reuse",
        "observation",
    ),
    "contract": (lambda: AlwaysTruncated(CountingEnv(2)), "contract", "where first is not"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_found_and_no_other(name):
    make, kind, words = FAULTS[name]
    problems = find_problems(make, 60)
    assert {problem.kind for problem in problems} == {kind}
    with pytest.raises(AssertionError, match=words):
        raise batchenv.tools.check.CheckError(problems)


SOUND = {
    "Walk": Walk,
    "old gym": OldCounter,
    **{
        id: lambda id=id: gymnasium.make(id)
        for id in ("Pendulum-v1", "Blackjack-v1", "Hopper-v5", "minigrid:MiniGrid-Empty-5x5-v0")
    },
    "IdentityEnv": IdentityEnv,
    "compiled": lambda: batchenv.make("native/Snake-v0", 3),
    "Atari": lambda: batchenv.make("ALE/Pong-v5", 1, workers=0, atari=True),
    "procgen": lambda: batchenv.make("procgen/maze", 1, 0, 0),
    "agents": lambda: batchenv.FromPettingZooEnv(Relay()),
}


@pytest.mark.sweep(keep=5)
@pytest.mark.parametrize("name", SOUND)
def test_a_sound_env_passes_in_silence(name):
    assert find_problems(SOUND[name], 40) == []


def test_a_crash_and_a_hang_are_findings(no_leaks):
    with pytest.raises(AssertionError, match=r"\[crash\].*SIGKILL"):
        check_env(broken(draw=lambda s: os.kill(os.getpid(), 9)))
    with pytest.raises(AssertionError, match=r"\[hang\].*in 1 s"):
        check_env(broken(draw=lambda s: time.sleep(3600)), timeout=1)


def test_the_command_prints_the_findings_and_fails_only_with_some(capsys):
    assert main(["check", "FrozenLake-v1", "--arg", "is_slippery=False"]) == 0
    assert capsys.readouterr().out == "FrozenLake-v1: 0 problems found\n"
    assert main(["check", "tests.gym_envs:Recycler", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["problems"][0]["kind"] == "reuse"
    assert main(["check", "Nope-v0"]) == 2


class Unseen(Walk):
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def render(self):
        pass


def test_the_command_tries_the_frames_that_an_env_declares(capsys):
    assert main(["check", "tests.test_check:Unseen"]) == 1 and "[render]" in capsys.readouterr().out
    assert main(["check", "native/CartPole-v1"]) == 0
