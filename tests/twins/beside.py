"""Plays our vector env beside Gymnasium's, which is the oracle for every byte."""

import gymnasium
import numpy as np

from batchenv import ToGymnasiumVectorEnv, explain
from tests.interop.test_lifting import expect_equal


def play(
    make, steps, policy=None, *, num=2, mode="SameStep", events=(), runs="the twin of", seed=3
):
    """Return what ran at the end, and all the rewards. ``policy`` gets one real env, unwrapped."""
    mode = gymnasium.vector.AutoresetMode(mode)
    ours = ToGymnasiumVectorEnv([make] * num, mode)
    theirs = gymnasium.vector.SyncVectorEnv([make] * num, autoreset_mode=mode)
    assert runs in explain(ours), explain(ours)
    theirs.action_space.seed(0)
    expect_equal(ours.reset(seed=seed), theirs.reset(seed=seed))
    rewards = []
    for step in range(steps):
        if step in events:
            assert runs in explain(ours), explain(ours)
            events[step](ours, theirs)
        ac = theirs.action_space.sample()
        for row, env in enumerate(theirs.envs if policy else ()):
            if (chosen := policy(env.unwrapped)) is not None:
                ac[row] = chosen
        results = theirs.step(ac)
        expect_equal(ours.step(ac), results)
        rewards.append(results[1])
    summary = explain(ours)
    ours.close()
    theirs.close()
    return summary, np.array(rewards)
