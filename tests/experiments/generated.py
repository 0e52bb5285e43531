"""Makes env classes whose state is built of the things that people keep, in any combination.

A *part* has a function that gives an env some attributes, and one that moves them on and returns a
number. The numbers are the env's observation, so any part that is restored wrongly shows.
"""

import collections
import dataclasses
import enum
import functools
import itertools
import logging
import random
import tempfile
import threading
import types

import gymnasium
import numpy as np

ORDINARY, HIDDEN = {}, {}  # the first must be saved; the second may be refused instead


def part(table):
    def register(function):
        table[function.__name__] = function
        return function

    return register


def noise(env, *shape):
    """Numbers of very different sizes, whose sum depends on the order in which they are added."""
    return env.np_random.normal(size=shape) * 10.0 ** env.np_random.integers(-8, 8, shape)


class Weather(enum.Flag):
    WIND, RAIN = 1, 2


@dataclasses.dataclass(slots=True)
class Body:
    place: float
    trail: list


@dataclasses.dataclass(frozen=True)
class Rule:
    weight: float
    uses: list


Pair = collections.namedtuple("Pair", "left right")


@part(ORDINARY)
def layouts(env, when):
    if when == "reset":
        env.arrays = [
            np.asfortranarray(noise(env, 9, 20)),
            noise(env, 300)[::-3],
            noise(env, 4, 5, 6).transpose(1, 2, 0),
            noise(env, 30).astype(">f8"),
            np.array(noise(env, 1)[0]),
            np.broadcast_to(noise(env, 7), (20, 7)),
        ]
    elif when == "step":
        for array in env.arrays[:-1]:
            array *= 1.01
        sums = [array.sum() + array.ravel("K")[-1] for array in env.arrays]
        return sum(sums) + env.arrays[-1].flags.writeable


@part(ORDINARY)
def views(env, when):
    if when == "make":
        env.world = np.zeros((6, 4), order="F")
        env.column, env.backwards = env.world[:, 1], env.world[::-1]
    elif when == "reset":
        block = noise(env, 12)
        env.first, env.bits = block[2:9], block[4:].view(np.uint64)
    else:
        env.column += noise(env, 6)
        env.first += 1
        return env.backwards[0].sum() + env.world.sum() + float(env.bits[0] % 1000)


@part(ORDINARY)
def records(env, when):
    if when == "reset":
        env.records = np.zeros(3, [("x", "f4"), ("name", "U3"), ("at", "M8[s]")])
        env.xs = env.records["x"]
        env.things = np.array([[1], {"a": 2}, None], object)
    elif when == "step":
        env.xs += 0.1
        env.things[0].append(1)
        return float(env.records["x"].sum()) + len(env.things[0])


@part(ORDINARY)
def signs_and_types(env, when):
    if when == "reset":
        env.zero, env.flag, env.small = -0.0, True, np.float32(0.1)
    elif when == "step":
        env.small = env.small * 3 % 1
        return np.copysign(1, env.zero) + (env.flag is True) + float(env.small)


@part(ORDINARY)
def generators(env, when):
    if when == "make":
        env.dice, env.old = random.Random(), np.random.RandomState()
        bits = np.random.Philox()
        env.twins = np.random.Generator(bits), np.random.Generator(bits)
        env.roll, env.gauss = env.dice.random, env.old.normal
    elif when == "reset":
        env.draw = env.np_random.normal
        env.child = env.np_random.spawn(1)[0]
    else:
        drawn = env.roll() + env.dice.gauss(0, 1) + env.gauss() + env.old.normal() + env.draw()
        return drawn + env.twins[0].random() + env.twins[1].random() + env.child.random()


@part(ORDINARY)
def spaces(env, when):
    if when == "make":
        env.goal_space = gymnasium.spaces.Box(0, 1, (2,))
        env.choices = {"pick": gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(99)])}
    elif when == "step":
        env.goal_space.high += 0.5
        picks = env.choices["pick"].sample()[0] + env.action_space.sample()
        return float(env.goal_space.sample().sum()) + picks


@part(ORDINARY)
def closures(env, when):
    if when == "make":
        count, history, scale = 0, [], random.SystemRandom().random()

        def tick(seen={}):  # noqa: B006
            nonlocal count
            count += 1
            seen[count % 5] = count
            history.append(count * scale)
            return sum(seen.values())

        env.tick, env.total, env.history = tick, lambda: sum(history) + count, history
    elif when == "reset":
        target = env.np_random.random()
        env.distance = lambda x: abs(x - target) + len(env.history)
        env.scaled = functools.partial(np.multiply, env.np_random.random())
    else:
        return env.tick() + env.total() + env.distance(0.5) + env.scaled(2.0)


@part(ORDINARY)
def containers(env, when):
    if when == "make":
        env.recent = collections.deque(maxlen=3)
        env.remember = env.recent.append
        env.visits = collections.defaultdict(lambda: [0])
        env.order, env.counts = collections.OrderedDict(a=1, b=2), collections.Counter()
        env.tags = {"red", "green", "blue"}
    elif when == "step":
        key = int(env.np_random.integers(4))
        env.remember(key)
        env.visits[key][0] += 1
        env.counts[key] += 1
        env.order.move_to_end("ab"[key % 2])
        env.tags ^= {str(key)}
        totals = sum(env.recent) + env.visits[0][0] + env.counts[1] + len(env.tags)
        return totals + next(iter(env.order.values()))


@part(ORDINARY)
def objects(env, when):
    if when == "make":
        env.log, env.lock = logging.getLogger("env"), threading.Lock()
        env.kind, env.squash = np.float32, np.tanh
    elif when == "reset":
        env.body = Body(env.np_random.random(), [])
        env.rule = Rule(env.np_random.random(), env.body.trail)
        env.misc = types.SimpleNamespace(pair=Pair(env.body, env), weather=Weather.WIND)
    else:
        with env.lock:
            env.misc.pair.left.place += env.rule.weight
        env.rule.uses.append(env.misc.pair.right is env)
        env.misc.weather ^= Weather.RAIN
        return env.squash(env.kind(env.body.place)) + sum(env.body.trail) + env.misc.weather.value


@part(ORDINARY)
def late_attributes(env, when):
    if when == "reset":
        vars(env).pop("previous", None)
    elif when == "step":
        env.previous = getattr(env, "previous", 0) + 1
        return env.previous


LEVELS = [{"size": size} for size in range(5)]


@part(ORDINARY)
def pick_from_a_table(env, when):
    if when == "make":
        env.level = LEVELS[0]
    elif when == "reset":
        env.level = LEVELS[env.np_random.integers(5)]
    else:
        return env.level["size"] + sum(level["size"] for level in LEVELS)


@part(ORDINARY)
def shared(env, when):
    if when == "make":
        env.task = types.SimpleNamespace(curriculum=env.given["curriculum"])
        env.table, env.luck = env.given["table"], env.given["luck"]
    elif when == "reset":
        env.window = env.table[env.np_random.integers(3) :]
    else:
        env.task.curriculum["steps"] += 1
        env.window += 1
        return env.task.curriculum["steps"] + env.table.sum() + env.luck.random()


WORLDS = {}


@part(HIDDEN)
def simulator_by_number(env, when):
    if when == "make":
        env.client = len(WORLDS)
    elif when == "reset":
        WORLDS[env.client] = 0.0
    else:
        WORLDS[env.client] += env.np_random.random()
        return WORLDS[env.client]


@part(HIDDEN)
def global_generator(env, when):
    if when == "reset":
        env.start = np.random.random()
    elif when == "step":
        return env.start


@part(HIDDEN)
def rare_use_of_a_global_generator(env, when):
    if when == "step":
        return float(random.random() < 0.002)


@part(HIDDEN)
def slow_global_curriculum(env, when):
    if when == "step":
        env.count_a_step()
        return env.level_of_class()


@part(HIDDEN)
def python_generator(env, when):
    if when == "make":
        counter = (number for number in itertools.count())
        env.count = lambda: next(counter)
    elif when == "step":
        return env.count()


@part(HIDDEN)
def open_file(env, when):
    if when == "make":
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        file.write(bytes(range(256)) * 20)
        file.seek(0)
        env.read = lambda: file.read(1)[0]
    elif when == "step":
        return env.read()


@part(HIDDEN)
def order_of_a_set(env, when):
    if when == "make":
        env.names = {"a", "bb", "ccc", "dddd", "eeeee"}
    elif when == "step":
        return len(list(env.names)[env.np_random.integers(5)])


class Generated(gymnasium.Env):
    steps_of_all = 0

    def __init__(self, names, given):
        self.names_of_parts, self.given = names, given
        self.action_space = gymnasium.spaces.Discrete(3)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (len(names),), np.float64)
        self.call_parts("make")

    def call_parts(self, when):
        return [{**ORDINARY, **HIDDEN}[name](self, when) for name in self.names_of_parts]

    def count_a_step(self):
        Generated.steps_of_all += 1

    def level_of_class(self):
        return Generated.steps_of_all // 100_000

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.call_parts("reset")
        return np.zeros(self.observation_space.shape), {}

    def step(self, ac):
        ob = np.array(self.call_parts("step"), float) + ac
        return ob, 1.0, self.np_random.random() < 0.08, False, {"first": ob[0]}


def make(names, seed):
    import batchenv

    given = {"curriculum": {"steps": 0}, "table": np.zeros(5), "luck": np.random.default_rng(seed)}
    return batchenv.vectorize_gym(2, lambda: Generated(names, given), seed=seed, workers=0)


class Ball(gymnasium.Env):
    """A ball in PyBullet, whose world the env reaches by the number of its client."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self):
        import pybullet

        self.bullet, self.client = pybullet, pybullet.connect(pybullet.DIRECT)
        shape = self.call("createCollisionShape", pybullet.GEOM_SPHERE)
        self.ball = self.call("createMultiBody", 1, shape)

    def call(self, name, *args):
        return getattr(self.bullet, name)(*args, physicsClientId=self.client)

    def place(self):
        return np.array(self.call("getBasePositionAndOrientation", self.ball)[0])

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.call(
            "resetBasePositionAndOrientation", self.ball, self.np_random.random(3), [0, 0, 0, 1]
        )
        return self.place(), {}

    def step(self, ac):
        self.call("resetBaseVelocity", self.ball, [ac - 1, 0, 0])
        self.call("stepSimulation")
        return self.place(), 0.0, False, False, {}

    def close(self):
        self.call("disconnect")


class BallWithMethods(Ball):
    def get_state(self):
        return self.place()

    def set_state(self, place):
        self.call("resetBasePositionAndOrientation", self.ball, place, [0, 0, 0, 1])
