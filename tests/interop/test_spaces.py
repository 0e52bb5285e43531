import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings

import batchenv
from batchenv import types, types_np
from batchenv.core.gym_spaces import from_gym_space, to_gym_space
from batchenv.core.snapshot import same
from tests.gym_envs import Echo
from tests.strategies import gym_spaces

OFFSETS = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 11], start=[0, 25])])


@given(gym_spaces)
@settings(max_examples=200)
@example(OFFSETS)
@example(spaces.Box(0, 2**64 - 1, (2,), np.uint64))
@example(spaces.Dict({1: spaces.Discrete(2, dtype=np.int16), 2: spaces.MultiDiscrete([3, 3])}))
def test_every_space_makes_the_round_trip_unchanged(space):
    back = to_gym_space(from_gym_space(space), spaces)
    assert back == space and repr(back) == repr(space)
    for copy in (back, space):
        copy.seed(0)
    if "uint64" not in repr(space):  # Gymnasium cannot sample it
        assert same(back.sample(), space.sample())


@given(gym_spaces)
@settings(max_examples=25)
@example(OFFSETS)
@example(spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Tuple([OFFSETS, spaces.Box(0, 1, ())])))
@example(spaces.Dict(image=spaces.Box(0, 255, (2, 2), np.uint8), mission=spaces.Text(5)))
def test_values_come_back_whole_from_every_back_end(space):
    def make(workers):
        return batchenv.vectorize_gym(
            3, lambda: Echo(space), seed=0, workers=workers, start_method="fork"
        )

    with make(0) as local, make(2) as pool:
        assert same(local.observe(), pool.observe())
        for step in range(3):
            ac = types_np.sample(local.ac_space, (3,), np.random.default_rng(step))
            for env in (local, pool):
                env.act(ac)
                assert same(env.ending().ob, ac)
            assert same(local.observe(), pool.observe())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (types.discrete_scalar(4), spaces.Discrete(4)),
        (types.TensorType(types.Real(), (2,)), spaces.Box(-np.inf, np.inf, (2,))),
        (types.TensorType(types.Discrete(256, "uint8"), (2,)), spaces.Box(0, 255, (2,), np.uint8)),
        (types.TensorType(types.Discrete([2, 5]), (2,)), spaces.MultiDiscrete([2, 5])),
    ],
)
def test_spaces_written_for_gym3_match_their_gymnasium_twins(ours, theirs):
    assert to_gym_space(ours, spaces) == theirs
    assert from_gym_space(theirs) == ours
