import numpy as np
import pytest

import batchenv
from batchenv.envs.games import breakout, snake
from batchenv.envs.games.snake import DOWN, LEFT, RIGHT, STRAIGHT, UP


def play(env, policy):
    """The return and length of the first episode."""
    total = 0
    for step in range(1, 100_000):
        env.act([policy(env.get_state()[0])])
        rew, _, first = env.observe()
        total += rew[0]
        if first[0]:
            return total, step


def test_a_snake_that_goes_straight_or_turns_back_meets_the_wall():
    for ac in (STRAIGHT, LEFT):
        assert play(batchenv.make("native/Snake-v0", seed=0), lambda s: ac)[1] == 11  # noqa: B023


def test_an_apple_adds_a_cell_and_a_long_snake_can_bite_itself():
    env = batchenv.make("native/Snake-v0", seed=0)
    loop = [UP, LEFT, DOWN, RIGHT]
    for length, survives in [(4, True), (5, False)]:
        env.set_state([{"apple_x": env.get_state()[0]["x"] + 1, "apple_y": 7}])
        env.act([RIGHT])
        state = env.get_state()[0]
        assert env.observe()[0] == 1 and state["length"] == (state["trail"] > 0).sum() == length
        assert state["trail"][state["apple_y"], state["apple_x"]] == 0
        env.set_state([{"apple_x": 0, "apple_y": 0}])
        ends = [env.act([ac]) or env.observe()[2][0] for ac in loop]
        assert any(ends) != survives


def test_a_snake_that_follows_its_pixels_eats_and_never_breaks_the_board():
    env = batchenv.make("native/Snake-v0", 32, seed=0)
    eaten = 0
    for _ in range(400):
        rew, ob, _ = env.observe()
        cells = ob[:, 3:-2:4, 3:-2:4]
        (_, hy, hx), (_, ay, ax) = (
            (cells == c).all(-1).nonzero() for c in (snake.HEAD, snake.APPLE)
        )
        lengths = (cells == snake.BODY).all(-1).sum((1, 2)) + 1
        assert lengths.tolist() == [state["length"] for state in env.get_state()]
        env.act(np.select([ax > hx, ax < hx, ay > hy], [RIGHT, LEFT, DOWN], UP))
        eaten += rew.sum()
    assert eaten > 32 * 10


@pytest.mark.sweep(keep=1)
@pytest.mark.parametrize("seed", range(3))
def test_breakout_is_won_by_following_the_ball_and_lost_by_standing_aside(seed):
    def follow(s):
        gap = s["x"] + s["dx"] - s["paddle"]
        return 0 if abs(gap) < 2 else 1 if gap < 0 else 2

    env = batchenv.make("native/Breakout-v0", seed=seed)
    assert play(env, follow)[0] == 120
    last = env.ending().ob[0]
    assert not any((last == colour).all(-1).any() for colour in breakout.RAINBOW)
    score, length = play(env, lambda s: 1 if s["x"] > 32 else 2)
    assert score < 40 and length < 2000 and not env.ending().truncated[0]
