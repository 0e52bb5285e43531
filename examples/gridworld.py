"""A compiled task with two agents, an action mask, a mission, a curriculum and a success flag.

python examples/gridworld.py
PYTHONPATH=examples batchenv check native/gridworld:Rendezvous
"""

import numpy as np

import batchenv
from batchenv import native
from batchenv.types import DictType, Discrete, TensorType, discrete_scalar

LARGEST, SIGHT = 12, 2
SIDE = LARGEST + 2 * SIGHT  # with a margin of wall, so that no view leaves the grid
VIEW = 2 * SIGHT + 1
WALL, FLOOR, RED, BLUE, PARTNER = range(5)
DX, DY = (0, 0, 1, 0, -1), (0, -1, 0, 1, 0)
COLOURS = ((60, 64, 80), (235, 232, 222), (220, 70, 70), (70, 120, 220), (250, 190, 40))


def free_cell(s):
    while True:
        x, y = SIGHT + native.integer(s, s.size), SIGHT + native.integer(s, s.size)
        if s.grid[y, x] == FLOOR:
            return x, y


def can_move(s, agent, move):
    return s.grid[s.y[agent] + DY[move], s.x[agent] + DX[move]] != WALL


class Rendezvous(native.NativeEnv):
    """Two agents must both reach the square that their mission names."""

    agents = 2
    ob_space = DictType(
        view=TensorType(Discrete(5, "uint8"), (VIEW, VIEW)),
        mask=TensorType(Discrete(2, "bool"), (5,)),
        mission=native.Text(["meet on red", "meet on blue"]),
    )
    ac_space = discrete_scalar(5)
    action_meanings = ("NOOP", "UP", "RIGHT", "DOWN", "LEFT")
    params = {"size": native.Param(6, low=3, high=LARGEST)}
    state = {"grid": (np.uint8, (SIDE, SIDE)), "x": (int, 2), "y": (int, 2), "goal": int}
    info = {"success": bool}
    frame_shape = (16 * SIDE, 16 * SIDE, 3)

    def reset(s):
        for y in range(s.size):
            for x in range(s.size):
                s.grid[SIGHT + y, SIGHT + x] = FLOOR
        for colour in (RED, BLUE):
            x, y = free_cell(s)
            s.grid[y, x] = colour
        s.goal = RED + native.integer(s, 2)
        for agent in range(2):
            s.x[agent], s.y[agent] = free_cell(s)

    def step(s, ac):
        for agent in range(2):
            if not has_arrived(s, agent) and can_move(s, agent, ac[agent]):
                s.x[agent] += DX[ac[agent]]
                s.y[agent] += DY[ac[agent]]
        have_met = has_arrived(s, 0) and has_arrived(s, 1)
        rewards = have_met - 0.01 * (ac[0] != 0), have_met - 0.01 * (ac[1] != 0)
        return rewards, have_met, s.steps + 1 >= 20 * s.size  # a larger room gets more time

    def write_ob(s, ob):
        for agent in range(2):
            left, top = s.x[agent] - SIGHT, s.y[agent] - SIGHT
            for y in range(VIEW):
                for x in range(VIEW):
                    ob.view[agent, y, x] = s.grid[top + y, left + x]
            x, y = s.x[1 - agent] - left, s.y[1 - agent] - top
            if 0 <= x < VIEW and 0 <= y < VIEW:
                ob.view[agent, y, x] = PARTNER
            for move in range(5):
                ob.mask[agent, move] = can_move(s, agent, move)
            ob.mission[agent] = s.goal - RED

    def write_info(s, info):
        info.success[:] = has_arrived(s, 0) and has_arrived(s, 1)

    def write_frame(s, frame):
        for y in range(SIDE):
            for x in range(SIDE):
                native.draw.box(frame, 16 * x, 16 * y, 15, 15, COLOURS[s.grid[y, x]])
        for agent in range(2):
            native.draw.disc(
                frame, 16 * s.x[agent] + 7.5, 16 * s.y[agent] + 7.5, 5, COLOURS[PARTNER]
            )


def has_arrived(s, agent):
    return s.grid[s.y[agent], s.x[agent]] == s.goal


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    with Rendezvous(num=1024, seed=0) as env:
        for size in (3, 6, 12):
            env.callmethod("set_params", size=np.full(env.num, size))
            batchenv.reset(env)  # or else each game would take its new size with its next episode
            successes = []
            for _ in range(500):
                mask = env.observe()[1]["mask"]
                env.act((rng.random(mask.shape) * mask).argmax(axis=1))  # a random legal move
                first = env.observe()[2]
                successes += batchenv.get_info_arrays(env)["success"][first].tolist()
            print(f"size {size}: {np.mean(successes):.0%} of random pairs meet")
