"""Random stacks of sources, placements, wrappers, recorders and adapters, beside a plain loop over
Gymnasium envs under Gymnasium's own wrappers."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers as theirs
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import Phase, assume, given, reject, settings, strategies as st

import batchenv
from batchenv import wrappers as ours
from batchenv.core.reset import can_restart
from batchenv.errors import UsageError
from tests.needs import why_missing
from tests.stacks.layers import is_listed_refusal, packages_for


class Walk(gymnasium.Env):
    """Ends at random, either way, and hands out the same array every time."""

    observation_space = spaces.Box(-99, 99, (4,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.ob = np.zeros(4, np.float32)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.ob[:] = self.np_random.random(4)
        return self.ob, {"start": float(self.ob[0])}

    def step(self, action):
        self.ob += self.np_random.random(4, np.float32) - action
        ending, rew = self.np_random.integers(9), float(self.np_random.integers(-2, 4))
        return self.ob, rew, bool(ending == 0), bool(ending == 1), {"x": float(self.ob[1])}


def plain_walk():
    return theirs.TransformObservation(Walk(), np.copy, Walk.observation_space)


def vector(mode):
    return lambda rows: batchenv.FromGymnasiumVectorEnv(
        SyncVectorEnv([plain_walk] * len(rows), autoreset_mode=mode), list(rows)
    )


SOURCES = {
    "gym": lambda rows: batchenv.vectorize_gym(len(rows), Walk, seed=list(rows), workers=0),
    "gym, no copy": lambda rows: batchenv.vectorize_gym(
        len(rows), Walk, seed=list(rows), workers=0, copy=False
    ),
    "singles": lambda rows: batchenv.ConcatEnv(batchenv.FromGymEnv(Walk(), seed=r) for r in rows),
    **{f"vector, {mode.value}": vector(mode) for mode in AutoresetMode},
    "compiled": lambda rows: batchenv.make("native/CartPole-v1", len(rows), list(rows)),
}


def halves(make, rows):
    cuts = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    return batchenv.ConcatEnv([make(some) for some in cuts if some])


def pool(make, rows, **options):
    def some_rows(some):
        return make(rows[some.start : some.stop])

    return batchenv.PoolEnv(some_rows, len(rows), 2, start_method="fork", **options)


PLACEMENTS = {
    "concat": halves,
    "pool": pool,
    "pool, no copy": lambda make, rows: pool(make, rows, copy=False),
    "parts": lambda make, rows: batchenv.ConcatEnv(pool(make, rows).parts),
    "thread": lambda make, rows: batchenv.AsynchronousWrapper(make(rows)),
}


def as_dict(ob):
    return {"a": ob + 1, "b": 2 * ob}


def mapped(env, func):
    shape = func(np.zeros(env.observation_space.shape, np.float32)).shape
    return theirs.TransformObservation(env, func, spaces.Box(-np.inf, np.inf, shape, np.float32))


def round_trip(mode):
    return lambda env: batchenv.FromGymnasiumVectorEnv(batchenv.ToGymnasiumVectorEnv(env, mode))


def unchanged(env):
    return env


# Ours, and what it stands for.
LAYERS = {
    "time limit": (lambda e: ours.TimeLimit(e, 4), lambda e: theirs.TimeLimit(e, 4)),
    "stack": (lambda e: ours.FrameStack(e, 2), lambda e: theirs.FrameStackObservation(e, 2)),
    "flatten": (ours.FlattenObservation, theirs.FlattenObservation),
    "dict": (
        lambda e: ours.ExtractDictObWrapper(ours.TransformObservation(e, as_dict), "b"),
        lambda e: mapped(e, lambda ob: as_dict(ob)["b"]),
    ),
    "clip": (ours.ClipReward, lambda e: theirs.ClipReward(e, -1, 1)),
    "bonus": (
        lambda e: ours.TransformReward(e, lambda rew: rew + 0.5),
        lambda e: theirs.TransformReward(e, lambda rew: rew + 0.5),
    ),
    "mirror": (
        lambda e: ours.TransformAction(e, lambda ac: 1 - ac),
        lambda e: theirs.TransformAction(e, lambda ac: 1 - ac, e.action_space),
    ),
    "timer": (ours.Timer, unchanged),
    "asserts": (batchenv.testing.AssertSpacesWrapper, unchanged),
    "sb3": (lambda e: batchenv.FromBaselinesVecEnv(batchenv.ToSB3VecEnv(e)), unchanged),
    "baselines": (lambda e: batchenv.FromBaselinesVecEnv(batchenv.ToBaselinesVecEnv(e)), unchanged),
    **{f"as vector, {mode.value}": (round_trip(mode), unchanged) for mode in AutoresetMode},
}

RECORDERS = {
    "trajectories": batchenv.TrajectoryRecorderWrapper,
    "in the background": lambda e, to: batchenv.TrajectoryRecorderWrapper(e, to, background=True),
    "monitor": lambda e, to: batchenv.Monitor(e, to, False),
}


class Episode(NamedTuple):
    ob: bytes
    act: tuple
    reward: tuple
    last_ob: bytes
    truncated: bool


class Tap(gymnasium.Wrapper):
    """Keeps the episodes that pass it."""

    def __init__(self, env, episodes):
        super().__init__(env)
        self.episodes, self.steps = episodes, []

    def end(self, truncated):
        if self.steps:
            obs, acs, rews = zip(*self.steps, strict=True)
            self.episodes.append(Episode(b"".join(obs), acs, rews, self.ob, truncated))
        self.steps = []

    def reset(self, **kwargs):
        self.end(truncated=True)
        ob, info = self.env.reset(**kwargs)
        self.ob = ob.tobytes()
        return ob, info

    def step(self, action):
        ob, rew, terminated, truncated, info = self.env.step(action)
        self.steps.append((self.ob, int(action), float(rew)))
        self.ob = ob.tobytes()
        if terminated or truncated:
            self.end(not terminated)
        return ob, rew, terminated, truncated, info


def our_stack(source, names, directory, rows):
    if not names:
        return SOURCES[source](rows)
    *below, name = names
    if name in PLACEMENTS:
        return PLACEMENTS[name](lambda some: our_stack(source, below, directory, some), rows)
    env = our_stack(source, below, directory, rows)
    try:
        if name in RECORDERS:
            return RECORDERS[name](env, directory / str(len(below)) / str(rows.start))
        return LAYERS[name][0](env)
    except BaseException:
        env.close()
        raise


def plain_stack(source, names, taps, row):
    env = batchenv.ToGymnasiumEnv(SOURCES[source]([row])) if source == "compiled" else plain_walk()
    for level, name in enumerate(names):
        if name in RECORDERS:
            env = Tap(env, taps.setdefault(level, []))
        elif name in LAYERS:
            env = LAYERS[name][1](env)
    return env


def arrays(values):
    return tuple(map(np.asarray, values))


def own_keys(info):
    return {key: float(info[key]) for key in ("x", "start") if key in info}


def compare(env, plain, moves):
    obs = [each.reset(seed=None if is_compiled(each) else row)[0] for row, each in enumerate(plain)]
    np.testing.assert_array_equal(env.observe()[1], obs)
    for actions, mask, looks in moves:
        if mask is not None:
            batchenv.reset(env, mask=mask)
            obs = [e.reset()[0] if due else ob for e, ob, due in zip(plain, obs, mask, strict=True)]
            np.testing.assert_array_equal(env.observe()[1], obs)
        env.act(actions.copy())
        steps = [each.step(ac) for each, ac in zip(plain, actions, strict=True)]
        last_obs, rews, terminated, truncated, infos = map(np.array, zip(*steps, strict=True))
        first = terminated | truncated
        starts = {row: plain[row].reset() for row in first.nonzero()[0]}
        obs = [starts[row][0] if first[row] else ob for row, ob in enumerate(last_obs)]
        if "observe" in looks:
            np.testing.assert_equal(arrays(env.observe()), (rews, np.array(obs), first))
        if "ending" in looks:
            np.testing.assert_equal(arrays(env.ending()), (first & ~terminated, last_obs))
        for row, info in enumerate(env.get_info() if "info" in looks else ()):
            assert own_keys(info) == own_keys(infos[row])
            assert own_keys(info.get("reset_info", {})) == own_keys(starts.get(row, (0, {}))[1])
    env.observe()


def is_compiled(env):
    return isinstance(env.unwrapped, batchenv.ToGymnasiumEnv)


def compare_recording(name, directory, expected):
    if name == "monitor":
        runs = map(batchenv.load_results, directory.iterdir())
        found = [
            p for r in runs for p in zip(r["episode_lengths"], r["episode_rewards"], strict=True)
        ]
        assert Counter(found) == Counter((len(e.reward), sum(e.reward)) for e in expected)
        return
    assert Counter(expected) == Counter(
        Episode(
            e["ob"].tobytes(),
            tuple(e["act"]),
            tuple(e["reward"]),
            e["last_ob"].tobytes(),
            e["truncated"],
        )
        for part in directory.iterdir()
        for e in batchenv.load_trajectories(part)
    )


def random_moves(rng, num, knows_endings, shares):
    """Actions, a reset that comes before them at times, and what to look at after them."""
    for _ in range(30):
        mask = None if rng.integers(8) else rng.random(num) < rng.choice(shares)
        looks = [
            look for look in ("observe", "info", "ending")[: 2 + knows_endings] if rng.integers(3)
        ]
        yield rng.integers(2, size=num), mask, looks


# These give up the last observations, or arrays, and so stand on top.
OUTERMOST = {
    None: unchanged,
    "gym3": lambda env: batchenv.FromGym3Env(batchenv.ToGym3Env(env)),
    "torch": lambda env: batchenv.TorchWrapper(env),
}


@settings(max_examples=70, phases=[Phase.generate, Phase.shrink])
@given(
    st.sampled_from(sorted(SOURCES)),
    st.lists(st.sampled_from([*PLACEMENTS, *LAYERS, *RECORDERS]), min_size=2, max_size=6),
    st.integers(1, 5),
    st.sampled_from([None, None, *OUTERMOST]),
    st.integers(0, 99),
)
def test_any_stack_gives_what_a_plain_loop_does(source, names, num, top, seed):
    assume(not any(map(why_missing, packages_for([*names, top]))))
    with tempfile.TemporaryDirectory() as directory:
        taps = {}
        plain = [plain_stack(source, names, taps, row) for row in range(num)]
        try:
            env = our_stack(source, names, Path(directory), range(num))
        except UsageError as error:
            assert is_listed_refusal(error, names), error
            reject()
        with OUTERMOST[top](env) as env:
            shares = [0.5, 1] if can_restart(env) else [1]  # some rows start only together
            moves = random_moves(np.random.default_rng(seed), num, top != "gym3", shares)
            compare(env, plain, moves)
        for level, expected in taps.items():
            compare_recording(names[level], Path(directory, str(level)), expected)


@pytest.mark.parametrize("place", [halves, pool])
def test_a_reset_that_only_some_rows_took_shows_nothing_until_one_succeeds(place):
    def together(rows):
        return LAYERS["baselines"][0](SOURCES["gym"](rows))

    with ours.FrameStack(place(together, range(4)), 2) as env:
        with pytest.raises(UsageError, match="every row at once"):
            batchenv.reset(env, mask=[False, False, True, False])
        env.act([0] * 4)  # nothing had moved
        with pytest.raises(UsageError, match="every row at once"):
            batchenv.reset(env, mask=[True, True, True, False])
        with pytest.raises(batchenv.ClosedError, match="batchenv.reset"):
            env.observe()
        batchenv.reset(env)
        assert env.observe()[2].all()
