"""PPO on the CPU. It needs torch and matplotlib.

    python examples/ppo.py
    python examples/ppo.py --env MiniGrid-DoorKey-6x6-v0 --accelerate
    python examples/ppo.py --checkpoint run

With --checkpoint, a run that is killed goes on where it was, and ends with the same weights.

It trains until the task is solved, plots the curve, and scores the policy. The default is the
compiled CartPole, which is then scored on Gymnasium's too. Any env will do that takes a choice, and
observes a vector or is one of MiniGrid's.
"""

import argparse
import math
import sys
import time
from pathlib import Path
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


def score(actor: nn.Module, id: str, seed: int) -> float:
    with batchenv.make(id, num=100, workers=0) as env:
        return batchenv.evaluate(env, lambda ob: choose(actor, features(ob)), seed=seed).mean


def save(directory: Path, update: int, env: batchenv.Env, trained: dict, curve: list) -> None:
    """The agent's file names the env's, and is replaced last, so the two always match."""
    batchenv.get_state(env).save(directory / f"env-{update}.state")
    states = {name: part.state_dict() for name, part in trained.items()}
    content = {**states, "update": update, "curve": curve, "rng": torch.get_rng_state()}
    torch.save(content, directory / "next.pt")
    (directory / "next.pt").replace(directory / "agent.pt")
    (directory / f"env-{update - 1}.state").unlink(missing_ok=True)


def resume(directory: Path, env: batchenv.Env, trained: dict) -> tuple[int, list]:
    """The number of updates that have been made, and the curve so far."""
    content = torch.load(directory / "agent.pt")
    for name, part in trained.items():
        part.load_state_dict(content[name])
    torch.set_rng_state(content["rng"])
    batchenv.set_state(env, batchenv.load_state(directory / f"env-{content['update']}.state"))
    return content["update"], content["curve"]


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
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="save there, and resume")
    args = parser.parse_args()

    torch.set_num_threads(1)  # networks this small only lose by more
    torch.manual_seed(args.seed)
    seeds = batchenv.spawn_seeds(args.seed, ROWS)
    task = task_of(args.env)
    try:
        source = batchenv.make(args.env, num=ROWS, seed=seeds, accelerate=args.accelerate)
    except batchenv.BatchEnvError as error:
        parser.error(str(error))
    with batchenv.wrappers.EpisodeStatistics(source, window=ROWS) as env:
        try:
            _, inputs = features(env.observe()[1]).shape
            (), choices = env.ac_space.shape, env.ac_space.eltype.n
        except (AttributeError, KeyError, ValueError):
            parser.error(f"it needs a vector and a choice; got {env.ob_space} and {env.ac_space}")
        actor, critic = network(inputs, choices), network(inputs, 1)
        optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], LEARNING_RATE)
        trained = {"actor": actor, "critic": critic, "optimizer": optimizer}
        update, curve = 0, []
        if args.checkpoint and (args.checkpoint / "agent.pt").exists():
            update, curve = resume(args.checkpoint, env, trained)
        start = time.perf_counter() - (curve[-1][0] if curve else 0)
        while update < args.updates and not (curve and curve[-1][1] >= task.enough):
            learn(actor, critic, optimizer, collect(env, actor), task)
            update += 1
            if len(env.returns):
                seconds, mean = time.perf_counter() - start, float(env.returns.mean())
                curve.append((seconds, mean))
                print(f"{seconds:5.1f} s  {update * ROWS * HORIZON:9,} steps  return {mean:6.2f}")
            if args.checkpoint:
                save(args.checkpoint, update, env, trained, curve)

    plot(curve, args.env, args.plot)
    ids = [CARTPOLE, "CartPole-v1"] if args.env == CARTPOLE else [args.env]
    scores = {id: score(actor, id, seed=10**6) for id in ids}
    for id, mean in scores.items():
        print(f"{id}: {mean:.2f}")
    print(f"The curve is in {args.plot}")
    return 0 if min(scores.values()) >= task.solved else 1


if __name__ == "__main__":
    sys.exit(main())
