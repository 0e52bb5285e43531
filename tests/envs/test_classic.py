"""The compiled classic control envs, against Gymnasium's."""

import math
import re

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import types_np
from batchenv.core.gym_spaces import to_gym_space
from batchenv.envs.native.compiler import compile_loop

PI, FALLEN = math.pi, 12 * 2 * math.pi / 360
# For each field: the range to draw from, then the values where behaviour changes.
FIELDS = {
    "CartPole-v1": {
        "x": (-2.6, 2.6, -2.4, 2.4),
        "x_dot": (-4, 4, 0),
        "theta": (-0.42, 0.42, -FALLEN, FALLEN),
        "theta_dot": (-4, 4, 0),
    },
    "Pendulum-v1": {"theta": (-90, 90, -PI, 0, PI, 3 * PI), "theta_dot": (-8, 8, 0)},
    "Acrobot-v1": {
        "theta1": (-PI, PI, 0, PI / 2),
        "theta2": (-PI, PI, 0),
        "theta1_dot": (-4 * PI, 4 * PI, 0),
        "theta2_dot": (-9 * PI, 9 * PI, 0),
    },
    "MountainCar-v0": {"position": (-1.2, 0.6, 0.5, 0.43), "velocity": (-0.07, 0.07, 0)},
    "MountainCarContinuous-v0": {"position": (-1.2, 0.6, 0.45), "velocity": (-0.07, 0.07, 0)},
}
each_env = pytest.mark.parametrize("id", FIELDS)


def with_edges(values, edges, rng):
    return np.where(rng.random(values.shape) < 0.2, rng.choice(edges, values.shape), values)


@pytest.mark.sweep(keep=1)
@each_env
def test_one_step_agrees_over_a_hundred_thousand_states(id):
    num, rng = 100_000, np.random.default_rng(0)
    columns = [
        with_edges(rng.uniform(*edges[:2], num), edges, rng) for edges in FIELDS[id].values()
    ]
    states = np.stack(columns, 1)
    env, peer = batchenv.make(f"native/{id}", num), gymnasium.make(id).unwrapped
    ac = types_np.sample(env.ac_space, (num,), rng)
    if ac.dtype.kind == "f":
        ac = with_edges(ac, [0, *peer.action_space.low, *peer.action_space.high], rng).astype("f")
    env.callmethod("set_state", [dict(zip(FIELDS[id], state, strict=True)) for state in states])
    env.act(ac)
    expected = []
    for state, action in zip(states, ac, strict=True):
        peer.state, peer.steps_beyond_terminated = state.copy(), None
        expected.append(peer.step(action)[:3])
    obs, rewards, terminated = map(np.array, zip(*expected, strict=True))
    rew, _, first = env.observe()
    truncated, last_ob = env.ending()
    assert np.array_equal(first, terminated) and not truncated.any()
    assert terminated.any() or id == "Pendulum-v1"
    np.testing.assert_allclose(last_ob, obs, rtol=0, atol=1e-5)
    np.testing.assert_allclose(rew, rewards, rtol=0, atol=1e-5)


@pytest.mark.sweep(keep=2)
@each_env
def test_spaces_and_time_limits_are_equal(id):
    env, peer = batchenv.make(f"native/{id}", 1, seed=0), gymnasium.make(id)
    assert to_gym_space(env.ob_space, gymnasium.spaces) == peer.observation_space
    assert to_gym_space(env.ac_space, gymnasium.spaces) == peer.action_space
    at_rest = dict.fromkeys(FIELDS[id], 0.0)
    for step in range(1, peer.spec.max_episode_steps + 1):
        env.set_state([at_rest])
        env.act(types_np.zeros(env.ac_space, (1,)))
        assert env.observe()[2][0] == (step == peer.spec.max_episode_steps)
    assert env.ending().truncated[0]


@each_env
def test_start_states_have_the_same_distribution(id):
    num, peer = 5000, gymnasium.make(id)
    env = batchenv.make(f"native/{id}", num, seed=0)
    peer.reset(seed=0)
    theirs = np.array([peer.reset()[0] for _ in range(num)])
    for _ in range(2):  # straight from the seed, and further along the stream
        ours = env.observe()[1]
        for a, b in zip(np.sort(ours.T), np.sort(theirs.T), strict=True):
            gap = np.searchsorted(a, b, "right") - np.searchsorted(b, b, "right")
            assert abs(gap).max() / num < 0.045  # Kolmogorov-Smirnov, at p = 0.0001
        fields = np.array([[state[key] for key in FIELDS[id]] for state in env.get_state()])
        varying = fields[:, fields.std(0) > 0]
        both = np.hstack([varying[1:], varying[:-1]])  # within a row, and between neighbours
        assert abs(np.corrcoef(both.T) - np.eye(both.shape[1])).max() < 0.06
        batchenv.reset(env)


@each_env
def test_the_step_loop_is_vectorized(id):
    blueprint = batchenv.make(f"native/{id}")._backend.memory.blueprint
    compiled = compile_loop(blueprint, "step")
    code = compiled.library.get_llvm_str()
    assert re.search(r"call <\d+ x double> @llvm\.fma", code)
    assert re.search(r"store <\d+ x double>", code) and re.search(r"store <\d+ x i8>", code)


@pytest.mark.sweep(keep=2)
@each_env
def test_frames_follow_the_state(id):
    env = batchenv.make(f"native/{id}", 2, seed=0, render_mode="rgb_array")
    field = next(iter(FIELDS[id]))
    env.set_state([{field: -0.9}, {field: 0.3}])
    left, right = (info["rgb"] for info in env.get_info())
    peer = gymnasium.make(id, render_mode="rgb_array").unwrapped
    peer.reset(seed=0)
    peer.state = np.array([list(state.values())[: len(FIELDS[id])] for state in env.get_state()])[0]
    theirs = peer.render()
    peer.state = np.array(list(env.get_state()[1].values())[: len(FIELDS[id])])
    assert left.shape == theirs.shape and left.dtype == np.uint8
    # The same part of the picture changes, so nothing is mirrored or upside down.
    centres = [
        np.argwhere((a != b).any(2)).mean(0) for a, b in [(left, right), (theirs, peer.render())]
    ]
    assert abs(centres[0] - centres[1]).max() < 35
