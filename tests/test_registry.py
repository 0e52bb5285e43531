import threading
import time

import gymnasium
import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError
from batchenv.registry import placement
from batchenv.registry.make import workers_of
from tests import scripts
from tests.gym_envs import Counter


class Slow(Counter):
    def __init__(self, token=None):
        super().__init__()

    def step(self, action):
        time.sleep(0.005)
        np.random.random()
        return super().step(action)


@pytest.fixture
def slow_id(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 2)
    monkeypatch.setitem(
        gymnasium.registry, "Slow-v0", gymnasium.envs.registration.EnvSpec("Slow-v0", Slow)
    )
    return "Slow-v0"


def test_auto_gives_a_slow_env_workers_and_leaves_no_trace_of_its_trial(slow_id):
    np.random.seed(0)
    with batchenv.make(slow_id, 4) as env:
        assert workers_of(env) == 2 and env.callmethod("total") == [0] * 4
    assert np.random.random() == np.random.RandomState(0).random_sample()
    assert workers_of(batchenv.make(slow_id, 1)) == 0


def test_auto_stays_in_process_with_what_cannot_be_sent(slow_id):
    class Unsendable:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            return tuple, ([threading.Lock()],)

    assert workers_of(batchenv.make(slow_id, 2, token=Unsendable())) == 0


@pytest.mark.parametrize(
    ("step", "transfer", "num", "cores", "expected"),
    [
        (10e-6, 0, 8, 2, 0),
        (10e-6, 0, 64, 2, 2),
        (400e-6, 20e-6, 8, 2, 2),
        (10e-6, 200e-6, 64, 8, 0),
        (1e-3, 0, 64, 64, 64),
    ],
)
def test_workers_are_used_only_where_they_pay(step, transfer, num, cores, expected):
    assert placement.best_workers(step, transfer, num, cores) == expected


def test_atari_and_minigrid_need_no_import(tmp_path):
    source = """
        import batchenv
        print(batchenv.make("PongNoFrameskip-v4").ob_space)
        print(batchenv.make("MiniGrid-Empty-5x5-v0").ac_space)
    """
    assert scripts.run(source, tmp_path).splitlines()[-2:] == ["D256[210,160,3]", "D7[]"]


def test_arguments_reach_the_env_and_the_version_may_be_left_out():
    env = batchenv.make("gymnasium.envs:FrozenLake", map_name="8x8", max_episode_steps=1)
    env.act([0])
    assert str(env.ob_space) == "D64[]" and env.ending().truncated.all()


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        (("cartpole",), {}, "Did you mean .*CartPole-v1"),
        (("CartPole-v9",), {}, "Did you mean .*CartPole-v1"),
        (("ALE/Pnog-v5",), {}, "Did you mean .*ALE/Pong-v5"),
        (("native/snake",), {}, "Did you mean native/Snake-v0"),
        (("native/Snake-v0",), {"colour": 1}, "unexpected keyword argument 'colour'"),
        (("native/math:sqrt",), {}, "subclass"),
        (("procgen/coinrn",), {}, "Did you mean procgen/coinrun"),
        (("procgen/maze",), {"distribution_mode": "extreme"}, "must be in"),
        (("procgen/maze",), {"levels": 1}, "no option 'levels'"),
        (("Qwxzy-v0",), {}, "import that first"),
        (("no_such_module:X-v0",), {}, "cannot import 'no_such_module'"),
        (("CartPole-v1",), {"workers": 0, "restarts": 1}, "restarts needs worker"),
        (("CartPole-v1",), {"timeout": -1}, "timeout must be"),
        (("CartPole-v1", 0), {}, "num must be"),
        (("CartPole-v1", 2), {"workers": "all"}, "workers must be"),
        (("CartPole-v1", 2), {"colour": 1}, "unexpected keyword argument 'colour'"),
    ],
)
def test_mistakes_are_explained(args, kwargs, words):
    with pytest.raises(BatchEnvError, match=words):
        batchenv.make(*args, **kwargs)


def test_an_env_whose_package_is_missing_names_its_install(tmp_path):
    source = """
        sys.modules["Box2D"] = None
        import batchenv
        try:
            batchenv.make("LunarLander-v3")
        except batchenv.BatchEnvError as error:
            print(error)
    """
    assert "pip install" in scripts.run(source, tmp_path)


WORKERS_IMPORT_IT = True  # and so miss a change to this:
SETTINGS = {"bonus": 0}


class Configured(Slow):
    def step(self, action):
        ob, _, *rest = super().step(action)
        return ob, SETTINGS["bonus"], *rest


class Unseedable(Slow):
    def step(self, action):
        ob, _, *rest = super().step(action)
        return ob, np.random.default_rng().random(), *rest


def test_auto_stays_in_process_where_a_worker_would_give_other_results(
    slow_id, monkeypatch, caplog
):
    monkeypatch.setattr(gymnasium.registry[slow_id], "entry_point", Configured)
    monkeypatch.setitem(SETTINGS, "bonus", 5)
    env = batchenv.make(slow_id, 2)
    env.act([0, 0])
    assert env.observe()[0].tolist() == [5, 5] and "different results" in caplog.text
    monkeypatch.setattr(gymnasium.registry[slow_id], "entry_point", Unseedable)
    with batchenv.make(slow_id, 2) as env:
        assert workers_of(env) == 2


def test_a_timeout_is_never_silently_ignored(caplog):
    with batchenv.make("CartPole-v1", timeout=5) as env:
        assert isinstance(env, batchenv.PoolEnv)
    with batchenv.make("CartPole-v1") as env:
        assert not isinstance(env, batchenv.PoolEnv) and not caplog.text
    with batchenv.make("native/CartPole-v1", timeout=5):
        assert "its timeout needs workers=1" in caplog.text
