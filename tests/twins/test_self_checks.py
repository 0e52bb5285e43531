"""Every twin passes its self-check on this processor. ``scripts/test --arm`` runs these too."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import batchenv

ONE_OF_EACH_FAMILY = ["Pendulum-v1", "FrozenLake-v1", "Hopper-v5", "MiniGrid-DoorKey-5x5-v0"]
# The others that compute with floats, which is where processors differ.
OTHERS = [
    *("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Blackjack-v1"),
    *("HalfCheetah-v5", "Ant-v5", "Humanoid-v5", "Walker2d-v5", "Swimmer-v5", "Reacher-v5"),
    *("Pusher-v5", "HumanoidStandup-v5", "InvertedPendulum-v5", "InvertedDoublePendulum-v5"),
    *("HalfCheetah-v4", "Hopper-v4", "Ant-v4", "Humanoid-v4", "Taxi-v4"),
]


@pytest.mark.parametrize(
    "id", [*ONE_OF_EACH_FAMILY, *(pytest.param(id, marks=pytest.mark.sweep) for id in OTHERS)]
)
def test_a_twin_is_accepted_and_gives_the_real_envs_bytes(id):
    with (
        batchenv.make(id, 2, seed=0, accelerate=True) as twin,
        batchenv.make(id, 2, seed=0, accelerate=False, workers=0) as real,
    ):
        rng = np.random.default_rng(0)
        for _ in range(300):
            ac = batchenv.types_np.sample(real.ac_space, (2,), rng)
            twin.act(ac)
            real.act(ac)
            assert data_equivalence(twin.observe(), real.observe(), exact=True)
