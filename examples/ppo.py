"""PPO on 128 compiled CartPoles, on the CPU. It needs torch and matplotlib.

    python examples/ppo.py --plot curve.png

It trains until the sampled policy's mean return is near the maximum of 500, plots the curve, and
then scores that policy on both the compiled CartPole and Gymnasium's.

With --env ID, it trains on any env that observes a vector and takes a choice, for all --updates.
"""

import argparse
import sys
import time

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import batchenv

ROWS, HORIZON, EPOCHS, MINIBATCH = 128, 64, 4, 1024
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 2e-3
REWARD_SCALE = 0.05  # keeps values near 1, which the critic learns fastest
CARTPOLE, SOLVED, ENOUGH = "native/CartPole-v1", 475, 495


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def choose(actor: nn.Module, ob: np.ndarray) -> np.ndarray:
    return torch.multinomial(actor(torch.from_numpy(ob).float()).softmax(-1), 1)[:, 0].numpy()


def collect(env: batchenv.Env, actor: nn.Module) -> list[Tensor]:
    """``HORIZON`` transitions from each row, as tensors of shape (time, row, ...)."""
    steps = []
    _, ob, _ = env.observe()
    for _ in range(HORIZON):
        ac = choose(actor, ob)
        env.act(ac)
        rew, following, first = env.observe()
        # Where an episode ended, `following` opens the next one. The ending has the true next ob.
        truncated, next_ob = env.ending()
        steps.append((ob, ac, rew, next_ob, first, truncated))
        ob = following
    return [torch.from_numpy(np.stack(column)) for column in zip(*steps, strict=True)]


def learn(
    actor: nn.Module, critic: nn.Module, optimizer: torch.optim.Adam, batch: list[Tensor]
) -> None:
    ob, ac, rew, next_ob, ended, truncated = batch
    ob, next_ob = ob.float(), next_ob.float()
    with torch.no_grad():
        value = critic(ob)[..., 0]
        # A pole that fell is worth nothing more. One that only ran out of time still is.
        future = critic(next_ob)[..., 0] * (~ended | truncated)
        advantage = REWARD_SCALE * rew + GAMMA * future - value
        for t in reversed(range(HORIZON - 1)):
            advantage[t] += GAMMA * LAMBDA * ~ended[t] * advantage[t + 1]
        target = (advantage + value).flatten()
        advantage = ((advantage - advantage.mean()) / (advantage.std() + 1e-8)).flatten()
        ob, ac = ob.flatten(0, 1), ac.reshape(-1, 1)
        old = actor(ob).log_softmax(-1).gather(1, ac)[:, 0]
    for _ in range(EPOCHS):
        for i in torch.randperm(len(ob)).split(MINIBATCH):
            ratio = (actor(ob[i]).log_softmax(-1).gather(1, ac[i])[:, 0] - old[i]).exp()
            gain = torch.min(ratio * advantage[i], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[i])
            loss = (critic(ob[i])[:, 0] - target[i]).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_([*actor.parameters(), *critic.parameters()], 0.5)
            optimizer.step()


def score(actor: nn.Module, id: str, seed: int, episodes: int = 100) -> float:
    """The mean return of each row's first episode, so that short ones are not counted more."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    with batchenv.make(id, num=episodes, seed=seed, workers=0) as env:
        while playing.any():
            env.act(choose(actor, env.observe()[1]))
            rew, _, first = env.observe()
            returns += rew * playing
            playing &= ~first
    return float(returns.mean())


def plot(curve: list[tuple[float, float]], id: str, path: str) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker=".")
    axes.set(title=f"PPO on {id}", xlabel="seconds", ylabel="mean return")
    if id == CARTPOLE:
        axes.axhline(SOLVED, color="grey", linestyle=":")
        axes.annotate("solved", (0, SOLVED), (4, -11), textcoords="offset points", color="grey")
        axes.set_ylim(0, 520)
    axes.set_xlim(left=0)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description="PPO on compiled CartPoles.")
    parser.add_argument("--env", default=CARTPOLE, help="any id that batchenv.make takes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=150, help="the most to make")
    parser.add_argument("--plot", default="ppo.png", help="where to save the curve")
    args = parser.parse_args()

    torch.set_num_threads(1)  # networks this small only lose by more
    torch.manual_seed(args.seed)
    seeds = batchenv.spawn_seeds(args.seed, ROWS)
    with batchenv.make(args.env, num=ROWS, seed=seeds) as env:
        try:
            (inputs,), (), choices = env.ob_space.shape, env.ac_space.shape, env.ac_space.eltype.n
        except (AttributeError, ValueError):
            parser.error(f"it needs a vector and a choice; got {env.ob_space} and {env.ac_space}")
        actor, critic = network(inputs, choices), network(inputs, 1)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
        curve, start = [], time.perf_counter()
        for update in range(args.updates + 1):
            if update:
                learn(actor, critic, optimizer, collect(env, actor))
            if update % 2 == 0 or update == args.updates:
                mean = score(actor, args.env, seed=100 * update)
                curve.append((time.perf_counter() - start, mean))
                print(
                    f"{curve[-1][0]:5.1f} s  {update * ROWS * HORIZON:9,} steps  return {mean:5.1f}"
                )
                if args.env == CARTPOLE and mean >= ENOUGH:
                    break

    plot(curve, args.env, args.plot)
    ids = [CARTPOLE, "CartPole-v1"] if args.env == CARTPOLE else [args.env]
    scores = {id: score(actor, id, seed=10**6) for id in ids}
    for id, mean in scores.items():
        print(f"{id}: {mean:.1f}")
    print(f"The curve is in {args.plot}")
    return 0 if args.env != CARTPOLE or min(scores.values()) >= SOLVED else 1


if __name__ == "__main__":
    sys.exit(main())
