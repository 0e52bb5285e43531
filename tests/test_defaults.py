"""Defaults under which an env could silently give other results than the user has asked for."""

import os
import signal
import textwrap
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import native
from batchenv.types import Real, TensorType, discrete_scalar
from tests import scripts


class Lottery(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return np.random.random(), {}

    def step(self, ac):
        return np.random.random(), 0.0, False, False, {}


def test_forked_workers_draw_apart_from_the_global_generator_and_repeatably():
    runs = []
    for _ in range(2):
        np.random.seed(0)
        with batchenv.vectorize_gym(3, Lottery, workers=3, start_method="fork") as env:
            runs.append(env.observe()[1].tolist())
    assert runs[0] == runs[1] and len(set(runs[0])) == 3


def restart_workers(env):
    for handle in env._group.handles:
        os.kill(handle.worker.pid, signal.SIGKILL)
    env.act(np.zeros(env.num, int))
    assert all("worker_error" in info for info in env.get_info())


def test_a_new_worker_gets_the_parameters_that_were_set():
    with batchenv.make("native/CartPole-v1", 2, workers=2, restarts=2) as env:
        env.callmethod("set_params", gravity=[20, 30])
        for _ in range(3):
            env.callmethod("set_params", [{"length": 2}, None])
        restart_workers(env)
        found = [(row["gravity"], row["length"]) for row in env.callmethod("get_params")]
    assert found == [(20, 2), (30, 0.5)]


@pytest.mark.parametrize("how", ["callmethod", "SB3", "set_state"])
def test_a_new_worker_gets_the_attributes_that_were_set(how):
    with batchenv.make("CartPole-v1", 2, workers=2, restarts=2) as env:
        if how == "SB3":
            adapter = batchenv.ToSB3VecEnv(env)
            adapter.set_attr("gravity", 20)
            adapter.reset()
        elif how == "callmethod":
            env.callmethod("set_attr", ["gravity"] * 2, [20, 20])
        else:
            other = batchenv.make("CartPole-v1", 2, workers=0)
            other.callmethod("set_attr", ["gravity"] * 2, [20, 20])
            batchenv.set_state(env, batchenv.get_state(other))
        for _ in range(2):
            restart_workers(env)
            assert env.callmethod("gravity") == [20, 20]


class Counter(native.NativeEnv):
    ob_space = TensorType(Real(), (1,))
    ac_space = discrete_scalar(2)
    state = {"x": int, "cells": (np.uint8, (2,))}

    def reset(s):
        pass

    def write_ob(s, ob):
        ob[0] = s.x


def nudge(s):
    s.x += 0.5


def in_a_helper(s, ac):
    nudge(s)
    return 0.0, False


def in_an_array(s, ac):
    s.cells[ac] = s.steps / 2
    return 0.0, False


def global_draw(s, ac):
    return np.random.random(), False


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (in_a_helper, r"test_defaults.py:\d+, a float is stored in the integer field 'x'"),
        (in_an_array, "integer array"),
        (global_draw, "ignores the row's seed"),
    ],
)
def test_compiled_code_that_would_not_do_what_it_says_is_refused(step, words):
    with pytest.raises(ValueError, match=words):
        type("Mistaken", (Counter,), {"step": step})()


def test_an_edit_to_a_jitclass_is_picked_up(tmp_path):
    source = """
        import helper
        from batchenv import native, types

        class Paid(native.NativeEnv):
            ob_space = types.TensorType(types.Real(), (1,))
            ac_space = types.discrete_scalar(2)
            state = {"x": float}

            def reset(s):
                pass

            def step(s, ac):
                return helper.Purse(1.0).pay(), False

            def write_ob(s, ob):
                pass

        env = Paid()
        env.act([0])
        print(env.observe()[0][0])
    """
    helper = """
        import numba

        @numba.experimental.jitclass([("coins", numba.float64)])
        class Purse:
            def __init__(self, coins):
                self.coins = coins

            def pay(self):
                return self.coins * {}
    """
    for factor in (2, 30):
        (tmp_path / "helper.py").write_text(textwrap.dedent(helper).format(factor))
        assert float(scripts.run(source, tmp_path)) == factor


@pytest.mark.parametrize("name", ["LINK_MASS_2", "MAX_VEL_2", "step"])
def test_a_patched_env_gets_no_twin_whatever_was_run_before(name, monkeypatch):
    from gymnasium.envs.classic_control import AcrobotEnv

    real = getattr(AcrobotEnv, name)
    patch = (lambda self, ac: real(self, ac)) if name == "step" else 2 * real
    for _ in range(2):
        batchenv.make("Acrobot-v1", accelerate=True).close()
        with monkeypatch.context() as context:
            context.setattr(AcrobotEnv, name, patch)
            with pytest.raises(ValueError, match=f"AcrobotEnv.{name} has been changed"):
                batchenv.make("Acrobot-v1", accelerate=True)


def test_atari_preprocessing_drops_nothing_in_silence(monkeypatch):
    import dataclasses

    import ale_py  # noqa: F401

    clip = gymnasium.envs.registration.WrapperSpec(
        "ClipReward", "gymnasium.wrappers:ClipReward", {}
    )
    for words, changes in (
        ("max_episode_steps=50", {"max_episode_steps": 50}),
        ("ClipReward", {"additional_wrappers": (clip,)}),
        ("obs_type", {"kwargs": {"game": "pong", "obs_type": "ram"}}),
    ):
        spec = dataclasses.replace(gymnasium.spec("ALE/Pong-v5"), id="MyPong-v0", **changes)
        monkeypatch.setitem(gymnasium.registry, "MyPong-v0", spec)
        with pytest.raises(batchenv.BatchEnvError, match=words):
            batchenv.make("MyPong-v0", workers=0, atari=True)
    with pytest.raises(batchenv.BatchEnvError, match="sound_obs"):
        batchenv.make("ALE/Pong-v5", workers=0, atari=True, sound_obs=True)


def test_a_model_that_a_twin_cannot_step_gets_the_real_env(tmp_path):
    text = (Path(gymnasium.__file__).parent / "envs/mujoco/assets/hopper.xml").read_text()
    sleepy = text.replace("<worldbody>", '<option><flag sleep="enable"/></option><worldbody>')
    (tmp_path / "hopper.xml").write_text(sleepy.replace("RK4", "Euler"))
    options = {"xml_file": str(tmp_path / "hopper.xml"), "workers": 0}
    with batchenv.make("Hopper-v5", accelerate="auto", **options) as env:
        assert env.callmethod("frame_skip") == [4]  # which a twin does not have
    with pytest.raises(ValueError, match="cannot be accelerated"):
        batchenv.make("Hopper-v5", accelerate=True, **options)
