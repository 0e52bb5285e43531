"""Behaviour cloning: record an expert, train a network on the dataset, and score both.

    python examples/behaviour_cloning.py

It needs torch, and the extra batchenv[datasets].
"""

import argparse
import sys
import tempfile

import numpy as np
import torch
from torch import nn

import batchenv

ID = "CartPole-v1"


def expert(ob: np.ndarray) -> np.ndarray:
    """Pushes the cart under where the pole is going."""
    return (ob @ [0.1, 0.5, 5.0, 1.0] > 0).astype(np.int64)


def record(directory: str) -> None:
    """A fifth of the moves are random, so that the data shows how to recover. The expert's own
    choice is kept beside each step."""
    rng = np.random.default_rng(0)
    with batchenv.DatasetRecorderWrapper(batchenv.make(ID, 16, seed=0), directory) as env:
        for _ in range(2000):
            advice = expert(env.observe()[1])
            env.annotate(advice=advice)
            env.act(np.where(rng.random(env.num) < 0.2, rng.integers(2, size=env.num), advice))


def train(dataset: batchenv.Dataset) -> nn.Module:
    rng = np.random.default_rng(0)
    training, held_out = dataset.split(0.9)
    network = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for _ in range(1000):
        batch = training.sample(256, rng=rng, keys=["ob", "advice"])
        logits = network(torch.from_numpy(batch["ob"]))
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(batch["advice"]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    batch = held_out.sample(2000, rng=rng)
    agreement = np.mean(choose(network, batch["ob"]) == batch["advice"])
    print(f"It agrees with the expert on {agreement:.1%} of the steps that it has not seen")
    return network


@torch.no_grad()
def choose(network: nn.Module, ob: np.ndarray) -> np.ndarray:
    return network(torch.from_numpy(ob)).argmax(-1).numpy()


def main() -> int:
    parser = argparse.ArgumentParser(description="Behaviour cloning on CartPole.")
    parser.add_argument("--dataset", metavar="DIR", help="keep the recording there")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        record(args.dataset or scratch)
        dataset = batchenv.Dataset(args.dataset or scratch)
        print(dataset)
        network = train(dataset)
    with batchenv.make(ID, 20, workers=0) as env:
        print("expert:", batchenv.evaluate(env, expert, 20, seed=1000))
        result = batchenv.evaluate(env, lambda ob: choose(network, ob), 20, seed=1000)
        print("clone: ", result)
    return 0 if result.mean >= 475 else 1


if __name__ == "__main__":
    sys.exit(main())
