import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv.core.random_actions import random_actions
from batchenv.core.snapshot import same
from batchenv.interop import atari_screen


@pytest.mark.sweep(keep=2)
@pytest.mark.parametrize(
    ("game", "ours", "theirs"),
    [
        ("Pong", True, {}),
        ("Breakout", {"noop_max": 3}, {"noop_max": 3}),
        (
            "Breakout",
            {"grayscale": False, "frame_skip": 1, "screen_size": 40, "noop_max": 0},
            {"grayscale_obs": False, "frame_skip": 1, "screen_size": 40, "noop_max": 0},
        ),
    ],
)
def test_the_bits_are_those_of_the_wrappers_of_gymnasium(game, ours, theirs):
    id, limit = f"ALE/{game}-v5", {"max_num_frames_per_episode": 201 if game == "Pong" else 9000}

    def one():
        env = gymnasium.wrappers.AtariPreprocessing(
            gymnasium.make(id, frameskip=1, **limit), **theirs
        )
        return gymnasium.wrappers.FrameStackObservation(env, 4)

    env = batchenv.make(id, 2, 0, 2 if game == "Pong" else 0, atari=ours, **limit)
    with env, batchenv.vectorize_gym(2, one, seed=0, workers=0) as peer:
        actions, episodes = random_actions(env.ac_space, 2, 0), 0
        while episodes < 2:
            for ask in ("observe", "ending", "get_info"):
                np.testing.assert_equal(getattr(env, ask)(), getattr(peer, ask)())
            episodes += env.observe()[2].any()
            env.act(ac := next(actions))
            peer.act(ac)


def test_a_lost_life_ends_an_episode_but_not_the_game():
    options = {"episodic_life": True, "fire_reset": True}
    with batchenv.make("ALE/Breakout-v5", 1, 0, atari=options, repeat_action_probability=0) as env:
        lives = []
        for _ in range(400):
            env.act([0])  # only the reset presses FIRE, without which no ball comes
            if env.observe()[2][0]:
                assert not env.ending().truncated[0]
                lives.append(env.get_info()[0]["reset_info"]["lives"])
    assert lives[:6] == [4, 3, 2, 1, 5, 4]


@pytest.mark.parametrize(
    ("id", "options", "words"),
    [
        ("ALE/Pong-v5", {"atari": {"stak": 2}}, "some of.*'stack'"),
        ("ALE/Pong-v5", {"atari": {"stack": 0}}, r"atari\['stack'\]"),
        ("ALE/Pong-v5", {"atari": True, "frameskip": 4}, "replaces frameskip"),
        ("CartPole-v1", {"atari": True}, "atari"),
    ],
)
def test_mistakes_are_named(id, options, words):
    with pytest.raises(batchenv.BatchEnvError, match=words):
        batchenv.make(id, **options)


@pytest.mark.sweep(keep=3)
@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("MsPacman", {"episodic_life": True, "fire_reset": True}),
        ("Breakout", {"fire_reset": True, "grayscale": False, "screen_size": 64}),
        ("Asteroids", {"frame_skip": 1, "screen_size": 97}),
        ("Qbert", {"frame_skip": 7, "max_frames": 403}),
        ("Enduro", {"frame_skip": 3, "max_frames": 301}),
    ],
)
def test_the_kernel_gives_the_bits_of_opencv(game, options, monkeypatch):
    limit = {"max_num_frames_per_episode": options.pop("max_frames", 9000)}
    compiled = batchenv.make(f"ALE/{game}-v5", 1, 0, 0, atari=options, **limit)
    monkeypatch.setattr(atari_screen, "_kernel_is_exact", lambda *_: False)
    plain = batchenv.make(f"ALE/{game}-v5", 1, 0, 0, atari=options, **limit)
    kinds = [type(env._backend.rows[0].env._screens) for env in (compiled, plain)]
    assert kinds == [atari_screen.CompiledScreens, atari_screen.PlainScreens]
    for _, ac in zip(range(500), random_actions(plain.ac_space, 1, 0), strict=False):
        assert same((compiled.observe(), compiled.ending()), (plain.observe(), plain.ending()))
        compiled.act(ac)
        plain.act(ac)
