"""Envs and wrappers as users write them, importable by workers and by other processes."""

import collections
import dataclasses
import enum
import random

import gymnasium
import numpy as np
from gymnasium import wrappers as gym_wrappers

import batchenv
from batchenv import wrappers


class Mood(enum.Enum):
    CALM, WILD = 1, 2


@dataclasses.dataclass
class Coin:
    place: int
    worth: float


Step = collections.namedtuple("Step", "ac place")


class Plain(gymnasium.Env, gymnasium.utils.EzPickle):
    """It has most kinds of attribute, some of which share their memory."""

    def __init__(self, size=5):
        gymnasium.utils.EzPickle.__init__(self, size)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,), np.float64)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.size = size
        self.vector = np.zeros(4)
        self.head = self.vector[:2]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.dice, self.old_dice = random.Random(seed), np.random.RandomState(seed)
            self.action_space.seed(seed)
        self.coins = [Coin(place, self.dice.random()) for place in range(self.size)]
        self.favourite = self.coins[0]
        self.visits = collections.defaultdict(int)
        self.trail = collections.deque(maxlen=3)
        self.mood, self.move = Mood.CALM, self.walk
        self.vector[:] = self.np_random.random(4)
        return self.vector.copy(), {"first": True}

    def walk(self):
        self.move = self.run
        return 1

    def run(self):
        self.move = self.walk
        return 3

    def step(self, ac):
        self.head += self.old_dice.rand() + self.action_space.sample() + self.move()
        self.coins[0].worth += ac
        self.visits[int(ac)] += 1
        self.trail.append(Step(int(ac), self.dice.randrange(9)))
        self.mood = Mood.WILD if ac else self.mood
        rew = self.favourite.worth + self.visits[0] + self.trail[0].place + self.mood.value
        return self.vector.copy(), rew, self.np_random.random() < 0.1, False, {"rew": rew}


class WithMethods(gymnasium.Env):
    """It holds what cannot be pickled, and says itself what its state is."""

    observation_space = gymnasium.spaces.Box(0, 1000, (1,), np.int64)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.engine = (x for x in ())
        self.place = int(self.np_random.integers(10))
        return np.array([2 * self.place]), {}

    def step(self, ac):
        self.place += int(ac)
        return np.array([2 * self.place]), 1.0, self.place > 20, False, {}

    def get_state(self):
        return {"place": self.place}

    def set_state(self, state):
        self.place = state["place"]


class Boredom(batchenv.StepWrapper, row_state="age", shared_state="total"):
    def __init__(self, env):
        super().__init__(env)
        self.age, self.total = np.zeros(env.num), 0

    def on_step(self, step):
        self.age += step.moved
        self.total += 1
        rew = step.rew - self.age + self.total
        self.age[step.ended] = 0
        return rew

    def on_reset(self, reset):
        self.age[reset.mask] = 0


def cleanrl_cheetah():
    env = gym_wrappers.RecordEpisodeStatistics(
        gymnasium.make("HalfCheetah-v5", max_episode_steps=37)
    )
    env = gym_wrappers.NormalizeObservation(gym_wrappers.ClipAction(env))
    env = gym_wrappers.TransformObservation(env, lambda ob: ob.clip(-10, 10), env.observation_space)
    env = gym_wrappers.FrameStackObservation(gym_wrappers.NormalizeReward(env), 3)
    return gym_wrappers.TimeAwareObservation(gym_wrappers.DelayObservation(env, 1))


def stock_breakout():
    from stable_baselines3.common.atari_wrappers import AtariWrapper

    return AtariWrapper(gymnasium.make("ale_py:ALE/Breakout-v5", frameskip=1))


def gymnasium_pacman():
    env = gymnasium.make("ale_py:ALE/MsPacman-v5", frameskip=1)
    return gym_wrappers.FrameStackObservation(gym_wrappers.AtariPreprocessing(env), 2)


def _made(id, **kwargs):
    return lambda seed, workers: batchenv.make(id, 4, seed, workers, **kwargs)


def _vectorized(function):
    return lambda seed, workers: batchenv.vectorize_gym(4, function, seed=seed, workers=workers)


SOURCES = {
    "CartPole": _made("CartPole-v1"),
    "Pendulum": _made("Pendulum-v1", max_episode_steps=30),
    "Taxi": _made("Taxi", max_episode_steps=30),
    "Blackjack": _made("Blackjack-v1"),
    "Ant": _made("Ant-v5", max_episode_steps=30),
    "Humanoid": _made("Humanoid-v5"),
    "Reacher": _made("Reacher-v5"),
    "raw Breakout": _made("ALE/Breakout-v5"),
    "preprocessed Breakout": _made(
        "ALE/Breakout-v5", atari={"episodic_life": True, "fire_reset": True}
    ),
    "SB3's Breakout": _vectorized(stock_breakout),
    "Gymnasium's MsPacman": _vectorized(gymnasium_pacman),
    "Dynamic-Obstacles": _made("MiniGrid-Dynamic-Obstacles-6x6-v0"),
    "KeyCorridor": _made("MiniGrid-KeyCorridorS3R1-v0", max_steps=30),
    "procgen": _made("procgen/starpilot"),
    "native Snake": _made("native/Snake-v0"),
    "native Pendulum": _made("native/Pendulum-v1", g=batchenv.per_row([1, 2, 3, 4])),
    "twin CartPole": _made("CartPole-v1", accelerate=True),
    "twin Taxi": _made("Taxi", accelerate=True, max_episode_steps=30),
    "twin DoorKey": _made("MiniGrid-DoorKey-5x5-v0", accelerate=True, max_steps=30),
    "twin Ant": _made("Ant-v5", accelerate=True, max_episode_steps=30),
    "twin Humanoid": _made("Humanoid-v5", accelerate=True),
    "CleanRL's HalfCheetah": _vectorized(cleanrl_cheetah),
    "plain": _vectorized(Plain),
    "with methods": _vectorized(WithMethods),
}


def stack(name, seed, workers):
    """The source under every kind of stateful wrapper that it can take."""
    env = SOURCES[name](seed, workers)
    env = wrappers.EpisodeStatistics(wrappers.TimeLimit(env, 45))
    if "mission" in getattr(env.ob_space, "keys", list)():
        env = batchenv.ExtractDictObWrapper(env, "image")
    if isinstance(env.ob_space, batchenv.types.TensorType):
        env = wrappers.NormalizeObservation(env)
    return wrappers.ClipReward(wrappers.NormalizeReward(Boredom(wrappers.FrameStack(env, 2))))
