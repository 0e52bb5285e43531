"""PPO on the CPU. It needs torch and matplotlib.

    python examples/ppo.py
    python examples/ppo.py --env MiniGrid-DoorKey-6x6-v0 --accelerate

It trains until the task is solved, plots the curve, and scores the policy. The default is the
compiled CartPole, which is then scored on Gymnasium's too. Any env will do that takes a choice, and
observes a vector or is one of MiniGrid's.
"""

import argparse
import math
import sys
import time
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import batchenv

ROWS, HORIZON, EPOCHS, MINIBATCH = 128, 64, 4, 1024
GAMMA, LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 2e-3
CARTPOLE = "native/CartPole-v1"


class Task(NamedTuple):
    reward_scale: float = 0.05  # keeps values near 1, which the critic learns fastest
    curiosity: float = 0.0  # the weight of the policy's entropy
    enough: float = math.inf  # the mean return at which training stops
    solved: float = -math.inf


def task_of(id: str) -> Task:
    if id.startswith("MiniGrid"):
        return Task(reward_scale=1, curiosity=0.01, enough=0.93, solved=0.9)
    return Task(enough=495, solved=475) if id == CARTPOLE else Task()


def features(ob: np.ndarray | dict) -> np.ndarray:
    """A vector for each row. Of MiniGrid's view, that is each cell's type and state, one-hot."""
    if not isinstance(ob, dict):
        return ob.astype(np.float32)
    types, states = ob["image"][..., 0], ob["image"][..., 2]
    kinds = np.where(states > 0, 9 + states, types)  # only a shut door has a state
    return np.eye(12, dtype=np.float32)[kinds].reshape(len(kinds), -1)


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


@torch.no_grad()
def choose(actor: nn.Module, ob: np.ndarray) -> np.ndarray:
    return torch.multinomial(actor(torch.from_numpy(ob)).softmax(-1), 1)[:, 0].numpy()


def collect(env: batchenv.Env, actor: nn.Module) -> list[Tensor]:
    """``HORIZON`` transitions from each row, as tensors of shape (time, row, ...)."""
    steps = []
    ob = features(env.observe()[1])
    for _ in range(HORIZON):
        ac = choose(actor, ob)
        env.act(ac)
        rew, following, first = env.observe()
        # Where an episode ended, `following` opens the next one. The ending has the true next ob.
        truncated, next_ob = env.ending()
        steps.append((ob, ac, rew, features(next_ob), first, truncated))
        ob = features(following)
    return [torch.from_numpy(np.stack(column)) for column in zip(*steps, strict=True)]


def learn(
    actor: nn.Module,
    critic: nn.Module,
    optimizer: torch.optim.Adam,
    batch: list[Tensor],
    task: Task,
) -> None:
    ob, ac, rew, next_ob, ended, truncated = batch
    with torch.no_grad():
        value = critic(ob)[..., 0]
        # A pole that fell is worth nothing more. One that only ran out of time still is.
        future = critic(next_ob)[..., 0] * (~ended | truncated)
        advantage = task.reward_scale * rew + GAMMA * future - value
        for t in reversed(range(HORIZON - 1)):
            advantage[t] += GAMMA * LAMBDA * ~ended[t] * advantage[t + 1]
        target = (advantage + value).flatten()
        advantage = ((advantage - advantage.mean()) / (advantage.std() + 1e-8)).flatten()
        ob, ac = ob.flatten(0, 1), ac.reshape(-1, 1)
        old = actor(ob).log_softmax(-1).gather(1, ac)[:, 0]
    for _ in range(EPOCHS):
        for i in torch.randperm(len(ob)).split(MINIBATCH):
            seen = ob[i]
            log_chances = actor(seen).log_softmax(-1)
            ratio = (log_chances.gather(1, ac[i])[:, 0] - old[i]).exp()
            gain = torch.min(ratio * advantage[i], ratio.clamp(1 - CLIP, 1 + CLIP) * advantage[i])
            gain -= task.curiosity * (log_chances.exp() * log_chances).sum(-1)
            loss = (critic(seen)[:, 0] - target[i]).square().mean() - gain.mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_([*actor.parameters(), *critic.parameters()], 0.5)
            optimizer.step()


def score(actor: nn.Module, id: str, seed: int, episodes: int = 100) -> float:
    """The mean return of each row's first episode, so that short ones are not counted more."""
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    with batchenv.make(id, num=episodes, seed=seed, workers=0) as env:
        while playing.any():
            env.act(choose(actor, features(env.observe()[1])))
            rew, _, first = env.observe()
            returns += rew * playing
            playing &= ~first
    return float(returns.mean())


def plot(curve: list[tuple[float, float]], id: str, path: str) -> None:
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*curve, strict=True), marker=".")
    axes.set(title=f"PPO on {id}", xlabel="seconds", ylabel="mean return")
    if math.isfinite(solved := task_of(id).solved):
        axes.axhline(solved, color="grey", linestyle=":")
        axes.annotate("solved", (0, solved), (4, -11), textcoords="offset points", color="grey")
        axes.set_ylim(bottom=0)
    axes.set_xlim(left=0)
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description="PPO on the CPU.")
    parser.add_argument("--env", default=CARTPOLE, help="any id that batchenv.make takes")
    parser.add_argument("--accelerate", action="store_true", help="train on the env's twin")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=150, help="the most to make")
    parser.add_argument("--plot", default="ppo.png", help="where to save the curve")
    args = parser.parse_args()

    torch.set_num_threads(1)  # networks this small only lose by more
    torch.manual_seed(args.seed)
    seeds = batchenv.spawn_seeds(args.seed, ROWS)
    task = task_of(args.env)
    source = batchenv.make(args.env, num=ROWS, seed=seeds, accelerate=args.accelerate)
    with batchenv.wrappers.EpisodeStatistics(source, window=ROWS) as env:
        try:
            _, inputs = features(env.observe()[1]).shape
            (), choices = env.ac_space.shape, env.ac_space.eltype.n
        except (AttributeError, KeyError, ValueError):
            parser.error(f"it needs a vector and a choice; got {env.ob_space} and {env.ac_space}")
        actor, critic = network(inputs, choices), network(inputs, 1)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
        curve, start = [], time.perf_counter()
        for update in range(1, args.updates + 1):
            learn(actor, critic, optimizer, collect(env, actor), task)
            if len(env.returns):
                seconds, mean = time.perf_counter() - start, float(env.returns.mean())
                curve.append((seconds, mean))
                print(f"{seconds:5.1f} s  {update * ROWS * HORIZON:9,} steps  return {mean:6.2f}")
                if mean >= task.enough:
                    break

    plot(curve, args.env, args.plot)
    ids = [CARTPOLE, "CartPole-v1"] if args.env == CARTPOLE else [args.env]
    scores = {id: score(actor, id, seed=10**6) for id in ids}
    for id, mean in scores.items():
        print(f"{id}: {mean:.2f}")
    print(f"The curve is in {args.plot}")
    return 0 if min(scores.values()) >= task.solved else 1


if __name__ == "__main__":
    sys.exit(main())
