"""A task in xterm: type the letter that the terminal names by its colour.

The program is this file, run with the argument "program". It prints its own rewards.
"""

import os
import random
import sys
import tty

import numpy as np

LETTERS = "rgb"
ROUNDS = 5


def program():
    rng = random.Random(os.environ["BATCHENV_SEED"])
    tty.setcbreak(0)
    # The terminal takes the standard output, so rewards go to the pipe that batchenv provides.
    with open(os.environ["BATCHENV_OUTPUT"], "w", buffering=1) as rewards:
        last = None
        for _ in range(ROUNDS):
            last = rng.choice([letter for letter in LETTERS if letter != last])
            print(
                f"\033[{[41, 42, 44][LETTERS.index(last)]}m\033[2J\033[Htype r, g or b", flush=True
            )
            if sys.stdin.read(1) != last:
                return  # an exit with status 0 ends the episode
        print("reward 1", file=rewards)


def make(num=1, seed=None):
    from batchenv.remote import BlockingReset, DesktopEnv, Macro, State
    from batchenv.wrappers import Throttle

    # Play begins when a corner has one of xterm's three colours.
    colours = {"red": (205, 0, 0), "green": (0, 205, 0), "blue": (0, 0, 238)}
    ready = Macro(
        [
            State(name, np.full((8, 8, 3), rgb), 200, 100, ready=True)
            for name, rgb in colours.items()
        ]
    )
    command = ["xterm", "-geometry", "53x18+0+0", "-e", sys.executable, __file__, "program"]
    env = DesktopEnv(command, num, (320, 240), ready=ready, keys=[], seed=seed)
    return BlockingReset(Throttle(env, 30))


def scripted(frame, rng):
    return LETTERS[frame[104, 204].argmax()]


def at_random(frame, rng):
    return rng.choice(LETTERS)


def play(env, agent, episodes):
    """The returns of that many episodes. The agent types whenever its screen has changed."""
    rng, returns, totals = random.Random(0), [], np.zeros(env.num)
    answered = [None] * env.num
    while len(returns) < episodes:
        frames, texts = env.observe()[1], [""] * env.num
        for row, frame in enumerate(frames):
            colour = tuple(frame[104, 204])
            if colour != answered[row] and sorted(colour)[1] == 0 < max(colour):
                answered[row], texts[row] = colour, agent(frame, rng)
        env.callmethod("type_text", texts)
        env.act(
            {
                "keys": np.zeros((env.num, 0), int),
                "pointer": [[99, 99]] * env.num,
                "buttons": np.zeros((env.num, 3), int),
            }
        )
        rew, _, first = env.observe()
        totals += rew
        for row in np.flatnonzero(first):
            returns.append(float(totals[row]))
            totals[row], answered[row] = 0, None
    return returns[:episodes]


if __name__ == "__main__" and sys.argv[1:] == ["program"]:
    program()
elif __name__ == "__main__":
    for agent in (scripted, at_random):
        with make(num=2, seed=0) as env:
            print(agent.__name__, play(env, agent, 6))
