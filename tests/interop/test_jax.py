"""A batch inside JAX gives the transitions of a plain loop, and fails in words."""

import gc
import os
import signal
import subprocess
import sys
import time
import weakref

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchenv
from batchenv import ToJaxEnv
from batchenv.adapters.jax import ffi
from batchenv.core.random_actions import random_actions
from batchenv.testing import CountingEnv
from batchenv.wrappers import EpisodeStatistics
from tests import scripts

NUM, STEPS = 4, 30


@pytest.fixture(params=["ffi", "callbacks"])
def way(request, monkeypatch):
    if request.param == "callbacks":
        monkeypatch.setattr(ffi, "KNOWN_VERSIONS", [])
    assert ffi.is_usable() == (request.param == "ffi")
    return request.param


def stacked(items):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


def plain_loop(env, actions):
    def numbers(ob):
        return {key: x for key, x in ob.items() if x.dtype != object} if type(ob) is dict else ob

    steps = []
    for ac in actions:
        env.act(ac)
        (rew, ob, first), (truncated, last_ob) = env.observe(), env.ending()
        steps.append((numbers(ob), rew, first & ~truncated, truncated, numbers(last_ob)))
    return stacked(steps)


def expect_same_bits(ours, expected):
    assert jax.tree.structure(ours) == jax.tree.structure(expected)
    for mine, theirs in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
        theirs = theirs.astype(jax.dtypes.canonicalize_dtype(theirs.dtype))
        assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
        assert np.asarray(mine).tobytes() == theirs.tobytes()


ENVS = {
    "twin": lambda: batchenv.make("Hopper-v5", NUM, 0, max_episode_steps=12),
    "text": lambda: batchenv.make("MiniGrid-DoorKey-5x5-v0", NUM, 0, max_steps=9),
    "tuple": lambda: batchenv.make("Blackjack-v1", NUM, 0, workers=0),
    "pool": lambda: batchenv.make("CartPole-v1", NUM, 0, workers=2),
    "wrapped": lambda: EpisodeStatistics(batchenv.make("native/CartPole-v1", NUM, 0)),
}


@pytest.mark.sweep(keep=4)
@pytest.mark.parametrize("groups", [None, 2])
@pytest.mark.parametrize("kind", ENVS)
def test_a_scan_equals_a_plain_loop(kind, groups, way):
    with ENVS[kind]() as plain, ToJaxEnv(ENVS[kind](), groups=groups) as envs:
        source = random_actions(plain.ac_space, NUM, 0)
        actions = np.stack([next(source) for _ in range(STEPS)])
        handle, _ = envs.reset()

        def play(handle, actions):
            return jax.lax.scan(envs.step, handle, actions)[1][:5]

        if groups is None:
            steps = jax.jit(play)(handle, actions)
        else:
            by_group = actions.reshape(STEPS, groups, -1, *actions.shape[2:])
            steps = jax.jit(jax.vmap(play, (0, 1), 1))(handle, by_group)
            steps = jax.tree.map(lambda x: x.reshape(STEPS, NUM, *x.shape[3:]), steps)
        expect_same_bits(steps, plain_loop(plain, actions))


def test_dtypes_follow_x64():
    with jax.enable_x64(True), ToJaxEnv(ENVS["twin"](), info=["x_velocity"]) as envs:
        actions = np.ones((5, NUM, 3), np.float32)
        steps = jax.lax.scan(envs.step, envs.reset()[0], actions)[1]
        assert steps.ob.dtype == steps.info["x_velocity"].dtype == np.float64
        expect_same_bits(steps[:5], plain_loop(ENVS["twin"](), actions))


def test_steps_are_taken_once_and_in_order_even_if_unused(way):
    taken = []

    class Noting(CountingEnv):
        def act(self, ac):
            taken.append(int(ac[0]))
            super().act(ac)

    envs = ToJaxEnv(Noting())

    def step(handle, ac):
        return envs.step(handle, jnp.array([ac]))[0]

    @jax.jit
    def play(flag):
        handle = step(envs.reset()[0], 1)
        handle = jax.lax.cond(flag, lambda: step(handle, 0), lambda: handle)
        handle = jax.lax.while_loop(
            lambda x: x[1] < 3, lambda x: (step(x[0], x[1] % 2), x[1] + 1), (handle, 0)
        )[0]
        step(envs.reset(after=handle)[0], 1)

    play(True)
    play(False)
    envs.close()
    assert taken == [1, 0, 0, 1, 0, 1] + [1, 0, 1, 0, 1]


def test_infos():
    source = EpisodeStatistics(batchenv.make("Taxi-v4", 2, 0, max_episode_steps=3))
    envs = ToJaxEnv(source, info=["prob", "action_mask", "episode"])
    info = jax.lax.scan(envs.step, envs.reset()[0], np.zeros((3, 2), int))[1].info
    assert set(info) == {"prob", "action_mask", "episode"}
    assert info["action_mask"][-1].tolist() == [
        x["action_mask"].tolist() for x in source.get_info()
    ]
    np.testing.assert_equal(np.asarray(info["episode"]["r"][:, 0]), [np.nan, np.nan, -3])
    assert info["episode"]["l"][-1].tolist() == [3, 3] and (info["prob"] == 1).all()


def test_a_seed_a_checkpoint_and_a_gradient():
    envs = ToJaxEnv(batchenv.make("Pendulum-v1", 2))
    handle, ob = envs.reset(seed=5)
    np.testing.assert_array_equal(ob[1], gymnasium.make("Pendulum-v1").reset(seed=6)[0])
    state = batchenv.get_state(envs)

    def loss(weight, handle):
        handle, step = envs.step(handle, weight * ob[:, :1])
        return weight * step.reward.sum(), step.reward

    gradient, reward = jax.grad(loss, has_aux=True)(1.0, handle)
    assert gradient == reward.sum()
    batchenv.set_state(envs, state)
    handle, again = envs.resume()
    assert (again == ob).all() and (loss(1.0, handle)[1] == reward).all()


def run(envs, handle, ac):
    return jax.block_until_ready(jax.jit(envs.step)(handle, np.array(ac)))[0]


def test_bad_handles_and_actions(way):
    envs, other = (ToJaxEnv(batchenv.make("CartPole-v1", 2, 0)) for _ in range(2))
    first = envs.reset()[0]
    with pytest.raises(batchenv.SpaceError, match="must have shape"):
        run(envs, first, [0, 0, 0])
    with pytest.raises(batchenv.SpaceError, match="must be integers"):
        run(envs, first, [0.0, 1.0])
    with pytest.raises(Exception, match="row 1: action holds 7"):
        run(envs, first, [0, 7])
    second = run(envs, first, [0, 1])
    with pytest.raises(Exception, match="has been used already"):
        run(envs, first, [0, 1])
    with pytest.raises(Exception, match="did not come from this env"):
        run(envs, other.reset()[0], [0, 1])
    envs.env.act([0, 0])
    with pytest.raises(Exception, match="reset outside JAX"):
        run(envs, second, [0, 1])
    third = run(envs, envs.resume()[0], [0, 1])
    envs.close()
    with pytest.raises(Exception, match="this env is closed"):
        run(envs, third, [0, 1])


def test_bad_uses_of_vmap():
    ungrouped = ToJaxEnv(batchenv.make("CartPole-v1", 2, 0))
    with pytest.raises(ValueError, match="groups=3"):
        jax.vmap(ungrouped.step, (None, 0))(ungrouped.reset()[0], np.zeros((3, 2), int))
    envs = ToJaxEnv(batchenv.make("CartPole-v1", 4, 0), groups=2)
    handles = envs.reset()[0]
    with pytest.raises(Exception, match="groups step together"):
        run(envs, handles[0], [0, 0])
    with pytest.raises(Exception, match="in the order"):
        run(envs, handles[::-1], [[0, 0], [0, 0]])
    with pytest.raises(ValueError, match="equal shares"):
        ToJaxEnv(batchenv.make("CartPole-v1", 4), groups=3)


def test_a_misspelt_key_of_the_info():
    envs = ToJaxEnv(batchenv.make("FrozenLake-v1", 2, 0), info=["probb"])
    with pytest.raises(Exception, match=r"no 'probb'; its keys are \['prob'\]"):
        run(envs, envs.reset()[0], [0, 0])


class Breaks(gymnasium.Wrapper):
    def step(self, action):
        if action:
            raise KeyError("the cart has come off")
        return self.env.step(action)


class KnowsPid(gymnasium.Wrapper):
    def pid(self):
        return os.getpid()


def test_an_envs_exception_and_a_dead_worker(way):
    breaking = ToJaxEnv(batchenv.make("CartPole-v1", 2, 0, workers=2, wrappers=[Breaks]))
    with breaking as envs, pytest.raises(Exception, match="row 1.*the cart has come off"):
        run(envs, envs.reset()[0], [0, 1])
    with ToJaxEnv(batchenv.make("CartPole-v1", 2, 0, workers=2, wrappers=[KnowsPid])) as envs:
        handle = run(envs, envs.reset()[0], [0, 1])
        os.kill(envs.env.callmethod("pid")[1], signal.SIGKILL)
        with pytest.raises(Exception, match="row 1: .*(worker|process)"):
            run(envs, handle, [0, 1])


ENDLESS = """
import jax, jax.numpy as jnp, numpy as np, batchenv
from batchenv.adapters.jax import ffi
{set_up}
envs = batchenv.ToJaxEnv(batchenv.make("native/CartPole-v1", 4, 0))

def one_step(carry, _):
    handle, weights = carry
    weights = jnp.tanh(weights @ weights)  # which moves the loop to one of XLA's own threads
    return (envs.step(handle, (weights[0, :4] > 0).astype(int))[0], weights), None

start = envs.reset()[0], jnp.ones(({width}, {width}))
play = jax.jit(lambda start: jax.lax.scan(one_step, start, length=10**9)[0][1])
play = play.lower(start).compile()
print("running", flush=True)
try:
    np.asarray(play(start))
finally:
    print("ended", flush=True)
"""


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize("width", [4, 300])
def test_ctrl_c_ends_a_long_scan(way, width):
    set_up = "" if way == "ffi" else "ffi.KNOWN_VERSIONS.clear()"
    command = [sys.executable, "-c", ENDLESS.format(set_up=set_up, width=width)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            assert process.stdout.readline() == "running\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert output == "ended\n" and "KeyboardInterrupt" in errors, errors
    assert process.returncode in (1, -signal.SIGINT)


def test_envpools_interface(way):
    def make():
        return batchenv.ToEnvPool(batchenv.make("CartPole-v1", 4, 0, workers=2))

    actions = np.random.default_rng(0).integers(0, 2, (40, 4))
    with make() as plain, make() as pool:
        handle, recv, send, step = pool.xla()
        plain.reset()
        pool.reset()
        expected = stacked([plain.step(ac) for ac in actions])
        handle, results = jax.lax.scan(step, handle, actions[:-1])
        handle, last = recv(send(handle, actions[-1], np.arange(4)))
        results = jax.tree.map(lambda x, y: np.concatenate([x, y[None]]), results, last)
        del results[4]["players"]
        expect_same_bits(results, expected)


def test_a_script_for_envpools_asynchronous_mode():
    with batchenv.ToEnvPool(batchenv.make("CartPole-v1", 4, 0, workers=2), 2) as pool:
        handle, recv, send, _ = pool.xla()
        pool.async_reset()

        def one_step(handle, _):
            handle, (ob, _, _, _, info) = recv(handle)
            return send(handle, (ob[:, 3] > 0).astype(int), info["env_id"]), info["env_id"]

        ids = jax.lax.scan(one_step, handle, length=50)[1]
        assert set(map(tuple, ids.tolist())) == {(0, 1), (2, 3)}


def last_returns(tmp_path, *arguments):
    source = f"""
        import runpy
        sys.argv[1:] = {list(arguments)!r}
        runpy.run_path({str(scripts.ROOT / "examples" / "ppo_jax.py")!r}, run_name="__main__")
    """
    return [float(word) for word in scripts.run(source, tmp_path).splitlines()[-2].split()[1:]]


@pytest.mark.sweep
def test_the_example_solves_cartpole(tmp_path):
    returns = last_returns(tmp_path)
    assert len(returns) == 8 and min(returns) >= 475


@pytest.mark.sweep
def test_the_example_learns_hopper(tmp_path):
    arguments = ["--env", "Hopper-v5", "--seeds", "1", "--horizon", "128", "--updates", "120"]
    assert last_returns(tmp_path, *arguments, "--rate", "2e-3")[0] > 1000


class Delayed(batchenv.Wrapper, changes="actions"):
    previous = np.zeros(1, int)

    def act(self, ac):
        ac, self.previous = self.previous, ac
        self.env.act(ac)


def test_a_wrapper_may_keep_its_action(way):
    actions = np.array([[1], [0], [1], [1], [0]])

    def make():
        return Delayed(batchenv.make("CartPole-v1", seed=0))

    with ToJaxEnv(make()) as envs, make() as env:
        _, steps = jax.lax.scan(envs.step, envs.reset(0)[0], actions)
        for ac, ob in zip(actions, steps.ob, strict=True):
            env.act(ac)
            assert (env.observe()[1] == ob).all()


def test_a_checkpoint_waits_for_the_steps_that_jax_has_queued():
    with ToJaxEnv(batchenv.make("CartPole-v1", seed=0)) as envs:
        run = jax.jit(lambda handle: jax.lax.scan(envs.step, handle, jnp.zeros((9999, 1), int)))
        _, steps = run(envs.reset()[0])
        batchenv.set_state(envs, batchenv.get_state(envs))
        assert (envs.resume()[1] == steps.ob[-1]).all()


def test_a_closed_env_is_freed_although_its_compiled_step_lives_on():
    envs = ToJaxEnv(batchenv.make("CartPole-v1", 2, 0))
    compiled = jax.jit(envs.step).lower(handle := envs.reset()[0], np.zeros(2, int)).compile()
    jax.block_until_ready(compiled(handle, np.zeros(2, int)))
    inner = weakref.ref(envs.env)
    envs.close()
    del envs
    gc.collect()
    assert inner() is None
