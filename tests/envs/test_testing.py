import gym3.testing
import numpy as np
import pytest

import batchenv
from batchenv.core.snapshot import same


@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.testing.IdentityEnv(),
        lambda lib: lib.testing.IdentityEnv(lib.types.discrete_scalar(3), 5, 2, seed=4),
        lambda lib: lib.testing.IdentityEnv(lib.types.TensorType(lib.types.Real(), ()), 3),
        lambda lib: lib.testing.TimingEnv(num=2, episode_len=4),
        lambda lib: lib.testing.FixedSequenceEnv(3, 7, num=2),
    ],
)
def test_the_test_envs_step_as_those_of_gym3(build, monkeypatch):
    monkeypatch.setattr(np, "bool", bool, raising=False)  # gym3 uses it, and NumPy 1.26 lacks it
    ours, theirs, rng = build(batchenv), build(gym3), np.random.default_rng(0)
    for _ in range(30):
        ac = batchenv.types_np.sample(ours.ac_space, (ours.num,), rng)
        ours.act(ac)
        theirs.act(ac)
        assert same(ours.observe(), theirs.observe())


def test_assert_spaces_holds_actions_to_their_dtype():
    env = batchenv.testing.AssertSpacesWrapper(batchenv.testing.TimingEnv())
    with pytest.raises(AssertionError, match="int64"):
        env.act(np.zeros(1, np.int32))
    with pytest.raises(AssertionError, match="row 0: action holds 2"):
        env.act(np.array([2]))
