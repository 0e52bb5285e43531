import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import batchenv
from batchenv import BatchEnvError, ClosedError, EnvError, FromGymEnv, SpaceError, vectorize_gym
from batchenv.core.snapshot import same
from tests import scripts
from tests.gym_envs import Counter, Echo, Faulty, OldCounter, Recycler, Returns, raise_error


def test_a_termination_and_a_truncation_on_one_step_are_told_apart(workers):
    kwargs = {"lengths": (2, 2, 5), "terminates": (True, False)}
    with vectorize_gym(3, Counter, kwargs, seed=0, workers=workers) as env:
        assert env.get_info() == [{"reset_info": {"opened": 0}}] * 3
        env.act([0, 0, 0])
        env.act([1, 2, 0])
        assert [x.tolist() for x in env.observe()] == [[1, 2, 0], [[0], [0], [2]], [1, 1, 0]]
        assert [x.tolist() for x in env.ending()] == [[False, True, False], [[2], [2], [2]]]
        assert env.get_info() == [{"t": 2, "reset_info": {"opened": 2}}] * 2 + [{"t": 2}]


def test_the_last_ob_and_info_are_from_before_the_reset(workers):
    with vectorize_gym(2, Recycler, seed=0, workers=workers) as env:
        seen = []
        for _ in range(4):
            env.act([0, 0])
            seen.append((env.observe()[1], env.ending().ob, env.get_info()[1]))
    assert [ob[1, 0] for ob, _, _ in seen] == [1, 2, 0, 1]
    assert [last[1, 0] for _, last, _ in seen] == [1, 2, 3, 1]
    assert [(info["t"], info["deep"]["t"][0]) for *_, info in seen] == [
        (t, t) for t in (1, 2, 3, 1)
    ]


def test_infos_are_current_however_irregularly_they_are_read(workers):
    with vectorize_gym(2, Counter, {"lengths": (999,)}, seed=0, workers=workers) as env:
        for t, reads in enumerate(np.random.default_rng(0).integers(0, 3, 60), 1):
            env.act([0, 0])
            for _ in range(reads):
                infos = env.get_info()
                assert infos == [{"t": t}] * 2
                infos[0].clear()


def test_reset_is_an_ordinary_truncated_boundary(workers):
    with vectorize_gym(2, Counter, seed=0, workers=workers) as env:
        env.act([1, 1])
        batchenv.reset(env, mask=[False, True], options={"start": 2})
        assert [x.tolist() for x in env.observe()] == [[1, 0], [[1], [2]], [False, True]]
        assert [x.tolist() for x in env.ending()] == [[False, True], [[1], [1]]]
        assert env.get_info() == [{"t": 1}, {"t": 1, "reset_info": {"opened": 1}}]


def test_frames_show_the_current_ob_and_are_rendered_only_when_read(workers):
    with vectorize_gym(2, Counter, render_mode="rgb_array", seed=0, workers=workers) as env:
        for expected in (1, 2, 0, 1):
            env.act([0, 0])
            infos = env.get_info()
            assert "rgb" in infos[0]
            assert (infos[1]["rgb"] == expected).all()
        assert env.callmethod("renders") == [0, 4]
        env.act([0, 0])
        assert (infos[1]["rgb"] == 1).all()
        with pytest.raises(BatchEnvError, match="has changed since"):
            infos[0]["rgb"]


def test_the_render_mode_may_be_named_after_the_env_is_made():
    with FromGymEnv(gymnasium.make("CartPole-v1"), render_mode="rgb_array") as env:
        assert env.get_info()[0]["rgb"].shape == (400, 600, 3)


def test_callmethod_reaches_through_wrappers_and_its_errors_do_no_harm(workers):
    def make():
        return gymnasium.wrappers.TimeLimit(Counter(), 9)

    with vectorize_gym(3, make, seed=0, workers=workers) as env:
        assert env.callmethod("add", [10, 20, 30], b=[100] * 3) == [110, 121, 132]
        env.callmethod("set_attr", ["lengths"] * 3, [(1,), (5,), (1,)])
        for call, words in [
            (("nothing",), "row 0: .* no method or attribute 'nothing'"),
            (("add", [1, 1, "x"]), "row 2: add raised TypeError"),
            (("add", [1]), "an item for each of the 3 rows"),
            (("reset",), "batchenv.reset"),
        ]:
            with pytest.raises(BatchEnvError, match=words):
                env.callmethod(*call)
        env.act([0, 0, 0])
        assert env.observe()[2].tolist() == [True, False, True]


def test_envs_with_four_value_steps(workers):
    with vectorize_gym(2, OldCounter, render_mode="rgb_array", seed=4, workers=workers) as env:
        env.act([0, 0])
        assert (env.get_info()[0]["rgb"] == 1).all()
        env.act([0, 0])
        assert env.observe()[1].tolist() == [[0, 4], [0, 5]]
        assert [x.tolist() for x in env.ending()] == [[False, True], [[2, 4], [2, 5]]]


def test_gym_0_26_envs_and_spaces(tmp_path):
    scripts.run(
        """
        import gym, numpy as np, batchenv
        env = batchenv.vectorize_gym(2, env_fn=gym.make, env_kwargs={"id": "CartPole-v1"}, seed=7)
        peer = gym.make("CartPole-v1", disable_env_checker=True)
        ob, _ = peer.reset(seed=8)
        for _ in range(50):
            assert (env.observe()[1][1] == ob).all()
            env.act(np.array([1, 1]))
            ob, _, done, _, _ = peer.step(1)
            if done:
                ob, _ = peer.reset()
        for id in ("Blackjack-v1", "Pendulum-v1"):
            old = batchenv.ToGymEnv(batchenv.FromGymEnv(gym.make(id)))
            assert old.observation_space == gym.make(id).observation_space
            assert old.action_space == gym.make(id).action_space
        """,
        tmp_path,
    )


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_a_vector_env_is_refused_with_its_mode_and_the_fix(mode):
    vector = gymnasium.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    with pytest.raises(BatchEnvError, match=f"{mode.value}.*vectorize_gym"):
        FromGymEnv(vector)


BYTES = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 255, (2,), np.uint8))
FLOATS = spaces.Box(-1, 1, (2,), np.float32)


@pytest.mark.sweep(keep=9)
@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((BYTES, {"a": 0, "b": np.array([0.7, 1])}), r"observation\['b'\] holds 0.7"),
        ((BYTES, {"a": 0, "b": np.array([256, 1])}), r"observation\['b'\] holds 256"),
        ((BYTES, {"a": 0, "b": np.zeros(1, np.uint8)}), r"observation\['b'\] .*\(2,\); got \(1,\)"),
        ((BYTES, {"a": 0.5, "b": np.zeros(2, np.uint8)}), r"observation\['a'\] holds 0.5"),
        ((BYTES, {"a": 0}), r"observation must be a dict with keys \['a', 'b'\]"),
        ((FLOATS, np.zeros(1, np.float32)), r"observation must have shape \(2,\)"),
        ((FLOATS, np.zeros((1, 2), np.float32)), r"observation must have shape \(2,\)"),
        ((FLOATS, None), "observation must be numbers"),
        ((FLOATS, np.zeros(2), None), "the reward must be one number"),
    ],
)
def test_a_value_that_does_not_fit_names_its_row_and_key(args, words, workers, no_leaks):
    with (
        vectorize_gym(3, lambda: Returns(*args), seed=0, workers=workers) as env,
        pytest.raises(SpaceError, match="row 1: " + words),
    ):
        env.act([0, 0, 0])
        env.observe()


@pytest.mark.parametrize("ob", [np.array([0.1, 0.2]), [0.1, 0.2], np.float32([0.1, 9, 0.2])[::2]])
def test_values_that_fit_are_cast(ob):
    with vectorize_gym(2, lambda: Returns(FLOATS, ob, np.array([3])), seed=0, workers=0) as env:
        env.act([0, 0])
        assert same(env.observe()[1][1], np.float32([0.1, 0.2])) and env.observe()[0][1] == 3


ARM = spaces.Dict(
    grip=spaces.MultiDiscrete([2, 11], start=[0, 25]),
    move=spaces.Tuple([spaces.Discrete(3, start=-1), FLOATS]),
    say=spaces.Text(3),
)
GOOD = {"grip": [[0, 25], [1, 35]], "move": ([-1, 1], np.zeros((2, 2))), "say": ["a", "b"]}


def test_bad_actions_are_refused_before_any_row_steps(workers):
    with vectorize_gym(2, lambda: Echo(ARM), seed=0, workers=workers) as env:
        before = env.observe()
        for change, words in [
            ({"grip": [[0, 25], [1, 1]]}, r"row 1: action\['grip'\] holds 1, outside"),
            ({"grip": [[0, 25], [1]]}, r"row 1: action\['grip'\] must have shape"),
            ({"move": ([0, 2], np.zeros((2, 2)))}, r"row 1: action\['move'\]\[0\] holds 2"),
            ({"move": ([0.0, 1.0], np.zeros((2, 2)))}, "must be integers"),
            ({"move": ([0, 1], np.zeros(2))}, r"action\['move'\]\[1\] must have shape \(2, 2\)"),
            ({"move": ([0, 1],)}, "must be a tuple of 2"),
            ({"say": "ab"}, "list of 2 items"),
            ({"say": ["a", 5]}, r"row 1: action\['say'\] must be str"),
            ({"extra": 1}, "must be a dict with keys"),
        ]:
            with pytest.raises(SpaceError, match=words):
                env.act({**GOOD, **change})
        assert same(env.observe(), before)
        env.act(GOOD)
        assert env.callmethod("t") == [1, 1]
        assert env.observe()[1]["grip"].tolist() == GOOD["grip"]


def test_an_error_in_step_names_the_row_and_nothing_half_stepped_is_shown():
    with vectorize_gym(4, lambda: Faulty(raise_error, at=1), seed=0, workers=0) as env:
        with pytest.raises(EnvError, match="row 2: step raised ValueError: the reactor") as caught:
            env.act([0] * 4)
        assert type(caught.value.__cause__) is ValueError and caught.value.rows == (2,)
        for use in (env.observe, env.ending, env.get_info, lambda: env.act([0] * 4)):
            with pytest.raises(ClosedError, match="batchenv.reset"):
                use()
        batchenv.reset(env)
        assert env.observe()[2].all()


def test_an_info_that_cannot_cross_is_named_and_harms_nothing():
    def make():
        return Returns(FLOATS, np.zeros(2), info=lambda: {"lock": threading.Lock()})

    with vectorize_gym(2, make, seed=0, workers=2) as env:
        env.get_info()
        for _ in range(2):
            env.act([0, 0])
            with pytest.raises(BatchEnvError, match=r"row 1: info\['lock'\] cannot be sent"):
                env.get_info()


def test_a_failed_start_closes_the_envs_that_were_made(tmp_path):
    made = iter([Faulty(None, closed_dir=tmp_path)])
    with pytest.raises(EnvError, match="row 1: making the env raised StopIteration"):
        vectorize_gym(2, lambda: next(made), workers=0)
    assert (tmp_path / "closed-0").exists()


def test_rows_must_be_separate_envs_with_equal_spaces():
    one, sizes = Counter(), iter([2, 3])
    with pytest.raises(BatchEnvError, match="same env twice"):
        vectorize_gym(2, lambda: one, workers=0)
    with pytest.raises(SpaceError, match="row 1: ac_space is D3"):
        vectorize_gym(2, lambda: Echo(spaces.Discrete(next(sizes))), workers=0)
