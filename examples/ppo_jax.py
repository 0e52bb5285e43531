"""PPO as one compiled JAX function, over real envs, for several seeds at once.

    python examples/ppo_jax.py
    python examples/ppo_jax.py --env Hopper-v5 --seeds 2 --horizon 128 --updates 120 --rate 2e-3

Any env will do that observes a vector, and takes either a choice or a vector.
"""

import argparse
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import batchenv

EPOCHS, MINIBATCHES, WIDTH = 4, 8, 64
GAMMA, LAMBDA, CLIP, REWARD_SCALE = 0.99, 0.95, 0.2, 0.05
REPORTS = 10


def make_network(key, inputs, outputs, last_scale):
    shapes = [(inputs, WIDTH), (WIDTH, WIDTH), (WIDTH, outputs)]
    layers = zip(jax.random.split(key, 3), shapes, (1, 1, last_scale), strict=True)
    return [
        (scale * jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for key, shape, scale in layers
    ]


def apply_network(layers, x):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def sample_action(params, ob, key):
    out = apply_network(params["actor"], ob)
    if "log_std" not in params:
        return jax.random.categorical(key, out)
    return out + jnp.exp(params["log_std"]) * jax.random.normal(key, out.shape)


def log_probability(params, ob, ac):
    out = apply_network(params["actor"], ob)
    if "log_std" not in params:
        return (jax.nn.log_softmax(out) * jax.nn.one_hot(ac, out.shape[-1])).sum(-1)
    return jax.scipy.stats.norm.logpdf(ac, out, jnp.exp(params["log_std"])).sum(-1)


def value(params, ob):
    return apply_network(params["critic"], ob)[..., 0]


def ppo_loss(params, ob, ac, old_log_probability, advantage, target):
    ratio = jnp.exp(log_probability(params, ob, ac) - old_log_probability)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return jnp.square(value(params, ob) - target).mean() - gain.mean()


class Learner(NamedTuple):
    params: Any
    momentum: Any  # these three are Adam's
    squares: Any
    count: Any


def adam_step(learner, gradient, rate):
    length = jnp.sqrt(sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    gradient = jax.tree.map(lambda g: g * jnp.minimum(1, 0.5 / (length + 1e-8)), gradient)
    count = learner.count + 1
    momentum = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, learner.momentum, gradient)
    squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g**2, learner.squares, gradient)
    rate = rate * jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
    params = jax.tree.map(
        lambda p, m, s: p - rate * m / (jnp.sqrt(s) + 1e-6), learner.params, momentum, squares
    )
    return Learner(params, momentum, squares, count)


def make_train(envs, horizon, updates, learning_rate):
    """Return the function that trains one agent, on one group's rows."""
    (inputs,), space = envs.ob_space.shape, envs.ac_space
    is_continuous = bool(space.shape)

    def collect(params, normalize, carry, key):
        def one_step(carry, key):
            handle, ob, running_return = carry
            ac = sample_action(params, normalize(ob), key)
            taken = jnp.clip(ac, space.eltype.low, space.eltype.high) if is_continuous else ac
            handle, step = envs.step(handle, taken)
            ended = step.terminated | step.truncated
            running_return += step.reward
            record = ob, ac, step, jnp.where(ended, running_return, jnp.nan)
            return (handle, step.ob, jnp.where(ended, 0, running_return)), record

        return jax.lax.scan(one_step, carry, jax.random.split(key, horizon))

    def advantages(params, ob, next_ob, step):
        # An episode that only ran out of time is still worth something after its last step.
        future = value(params, next_ob) * ~step.terminated
        surprises = REWARD_SCALE * step.reward + GAMMA * future - value(params, ob)

        def one_step_back(later, now):
            surprise, ended = now
            advantage = surprise + GAMMA * LAMBDA * later * ~ended
            return advantage, advantage

        ended = step.terminated | step.truncated
        return jax.lax.scan(one_step_back, 0 * surprises[0], (surprises, ended), reverse=True)[1]

    def learn(learner, ob, ac, next_ob, step, key, rate):
        advantage = advantages(learner.params, ob, next_ob, step)
        target = advantage + value(learner.params, ob)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        columns = ob, ac, log_probability(learner.params, ob, ac), advantage, target
        columns = [column.reshape(-1, *column.shape[2:]) for column in columns]

        def one_minibatch(learner, rows):
            gradient = jax.grad(ppo_loss)(learner.params, *(column[rows] for column in columns))
            return adam_step(learner, gradient, rate), None

        orders = jax.vmap(lambda key: jax.random.permutation(key, advantage.size))(
            jax.random.split(key, EPOCHS)
        )
        return jax.lax.scan(one_minibatch, learner, orders.reshape(EPOCHS * MINIBATCHES, -1))[0]

    def one_update(state, number):
        learner, (mean, variance), carry, key = state
        key, acting_key, learning_key = jax.random.split(key, 3)

        def normalize(ob):
            return jnp.clip((ob - mean) / jnp.sqrt(variance + 1e-8), -10, 10)

        carry, (ob, ac, step, returns) = collect(learner.params, normalize, carry, acting_key)
        rate = learning_rate * (1 - number / updates)
        learner = learn(
            learner, normalize(ob), ac, normalize(step.last_ob), step, learning_key, rate
        )
        share = 1 / (number + 1)
        spread = ob.var((0, 1)) + (1 - share) * jnp.square(ob.mean((0, 1)) - mean)
        moments = mean + share * (ob.mean((0, 1)) - mean), variance + share * (spread - variance)
        return (learner, moments, carry, key), (jnp.nansum(returns), (~jnp.isnan(returns)).sum())

    def train(handle, ob, key):
        """Return the sum of the returns of each update's episodes, and their number."""
        key, actor_key, critic_key = jax.random.split(key, 3)
        outputs = space.shape[0] if is_continuous else space.eltype.n
        params = {
            "actor": make_network(actor_key, inputs, outputs, 0.01),
            "critic": make_network(critic_key, inputs, 1, 1),
        }
        if is_continuous:
            params["log_std"] = jnp.full(outputs, -0.5)
        zeros = jax.tree.map(jnp.zeros_like, params)
        learner, moments = Learner(params, zeros, zeros, 0), (jnp.zeros(inputs), jnp.ones(inputs))
        state = learner, moments, (handle, ob, jnp.zeros(envs.num)), key
        return jax.lax.scan(one_update, state, jnp.arange(updates))[1]

    return train


def main():
    parser = argparse.ArgumentParser(description="PPO in JAX, for several seeds at once.")
    parser.add_argument("--env", default="CartPole-v1", help="any id that batchenv.make takes")
    parser.add_argument("--seeds", type=int, default=8, help="how many agents to train")
    parser.add_argument("--rows", type=int, default=32, help="how many envs each agent has")
    parser.add_argument("--horizon", type=int, default=64, help="the steps between two updates")
    parser.add_argument("--updates", type=int, default=80)
    parser.add_argument("--rate", type=float, default=1e-3, help="the first learning rate")
    args = parser.parse_args()

    env = batchenv.make(args.env, num=args.seeds * args.rows, seed=0)
    with batchenv.ToJaxEnv(env, groups=args.seeds) as envs:
        train = jax.jit(jax.vmap(make_train(envs, args.horizon, args.updates, args.rate)))
        arguments = *envs.reset(), jax.random.split(jax.random.key(0), args.seeds)
        start = time.perf_counter()
        compiled = train.lower(*arguments).compile()
        compiled_at = time.perf_counter()
        totals, counts = jax.block_until_ready(compiled(*arguments))
        seconds = time.perf_counter() - compiled_at

    print("   steps  each seed's mean return")
    for part in jnp.array_split(jnp.arange(args.updates), min(REPORTS, args.updates)):
        means = totals[:, part].sum(1) / counts[:, part].sum(1)
        steps = (int(part[-1]) + 1) * args.rows * args.horizon
        print(f"{steps:8,}", *(f"{mean:6.0f}" for mean in means.tolist()))
    print(f"It took {compiled_at - start:.1f} s to compile, and {seconds:.1f} s to train.")


if __name__ == "__main__":
    main()
