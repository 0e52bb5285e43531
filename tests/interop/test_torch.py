import numpy as np
import pytest
import torch
from hypothesis import given

import batchenv
from batchenv import TorchWrapper, types, types_np, types_th
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import Layout
from batchenv.wrappers import TransformAction, TransformObservation
from batchenv.wrappers.assert_spaces import expect_exact
from tests import strategies


@given(strategies.gym_spaces)
def test_samples_fit_their_space_and_join_and_split_like_numpy(gym_space):
    space = from_gym_space(gym_space)
    layout = Layout(space, "sample")
    if any(leaf.is_object for leaf in layout.leaves):
        with pytest.raises(batchenv.BatchEnvError, match="TensorType"):
            types_th.sample(space, (2,))
        return
    values = [types_th.sample(space, (2,)), types_th.zeros(space, (2,))]
    arrays = [types.multimap(torch.Tensor.numpy, value) for value in values]
    expect_exact(layout, arrays[0], 2)
    for name in ("concat", "stack"):
        joined = types_th.split(getattr(types_th, name)(values), [1, 2])[1]
        expected = types_np.split(getattr(types_np, name)(arrays), [1, 2])[1]
        np.testing.assert_equal(types.multimap(torch.Tensor.numpy, joined), expected)


def test_samples_follow_the_seed_of_torch():
    def draw(seed):
        torch.manual_seed(seed)
        return types_th.sample(types.discrete_scalar(1000), (4,)).tolist()

    assert draw(0) == draw(0) != draw(1)


def test_tensors_share_memory_in_both_directions():
    taken = []
    source = batchenv.make("native/Pendulum-v1", 3, 0, copy=False, max_episode_steps=1)
    env = TorchWrapper(TransformAction(source, lambda ac: taken.append(ac) or ac))
    ac = torch.ones(3, 1, requires_grad=True)
    env.act(ac)
    assert taken[0].ctypes.data == ac.data_ptr()
    for tensor, array in zip(env.observe(), source.observe(), strict=True):
        assert tensor.data_ptr() == array.ctypes.data
    assert env.ending().truncated.all() and (env.ending().ob.numpy() == source.ending().ob).all()
    env.act(ac.bfloat16())


def test_objects_stay_and_views_that_torch_cannot_share_are_copied():
    grid = batchenv.make("MiniGrid-Empty-5x5-v0", 2, workers=0)
    env = TransformObservation(grid, lambda ob: {**ob, "image": ob["image"][:, ::-1]})
    ob = TorchWrapper(env).observe()[1]
    assert (
        isinstance(ob["mission"][0], str)
        and (ob["image"].numpy() == env.observe()[1]["image"]).all()
    )


def test_another_device_gets_the_tensors_and_a_missing_one_is_named():
    env = batchenv.testing.CountingEnv()
    assert TorchWrapper(env, "meta").observe()[1].device.type == "meta"
    with pytest.raises(batchenv.BatchEnvError, match="device 'abacus'"):
        TorchWrapper(env, "abacus")
