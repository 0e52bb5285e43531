import copy
import json
import pickle

import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError, ClosedError, ConcatEnv, Env, MapOb, SpaceError, Wrapper, types
from batchenv.core.info import LazyInfo
from batchenv.core.progress import FrameLease, Progress
from batchenv.core.seeds import row_seeds
from batchenv.core.snapshot import snapshot
from batchenv.testing import CountingEnv, TimingEnv
from tests.gym_envs import Counter, Faulty, raise_error


class Gym3Style(Env):
    """Defines only what gym3 asks for."""

    def __init__(self, num=2):
        super().__init__(
            ob_space=types.discrete_scalar(9), ac_space=types.discrete_scalar(2), num=num
        )
        self.t = 0

    def observe(self):
        return np.zeros(self.num, "f"), np.full(self.num, self.t), np.full(self.num, self.t == 0)

    def act(self, ac):
        self.t = (self.t + 1) % 3

    def set_time(self, times):
        self.t = times[0]


class Shifted(Wrapper):
    def observe(self):
        rew, ob, first = self.env.observe()
        return rew, ob + 100, first


class Doubled(MapOb):
    def map_ob(self, ob):
        return ob * 2


def ended(env):
    env.act([0] * env.num)
    return env.ending()


def test_a_wrapper_that_overrides_observe_never_shows_an_untransformed_last_ob():
    class Mixin:
        observe = Shifted.observe

    class ViaMixin(Mixin, Wrapper):
        pass

    class OverMap(Doubled):
        observe = Shifted.observe

    for cls in (Shifted, ViaMixin, OverMap):
        truncated, ob = ended(Doubled(cls(CountingEnv(episode_len=1))))
        assert truncated.tolist() == [True] and ob is None


def test_map_ob_transforms_the_last_ob_too():
    assert ended(Wrapper(Doubled(Doubled(CountingEnv(episode_len=1))))).ob.tolist() == [4]


def test_close_reaches_every_layer_once_and_later_use_says_so():
    inner = [Gym3Style(), Gym3Style()]
    with Shifted(ConcatEnv(inner)) as env:
        assert batchenv.unwrap(env).envs == inner
    env.close()
    for layer in (env, *inner):
        for use in (layer.observe, layer.get_info, layer.ending, lambda: layer.act([0, 0])):  # noqa: B023
            with pytest.raises(ClosedError, match="closed"):
                use()


def test_concat_splits_actions_and_arguments_by_row():
    env = ConcatEnv([CountingEnv(1), CountingEnv(2, episode_len=[1, 2])])
    env.act([1, 0, 1])
    assert [x.tolist() for x in env.observe()] == [[1, 0, 1], [1, 0, 1], [False, True, False]]
    assert env.ending().ob.tolist() == [1, 1, 1]
    env = ConcatEnv([Gym3Style(1), Gym3Style(2)])
    assert env.callmethod("set_time", times=[1, 2, 2]) == [None] * 3
    assert env.observe()[1].tolist() == [1, 2, 2]


def test_concat_refuses_a_bad_action_before_any_env_steps():
    env = ConcatEnv([Gym3Style(), Gym3Style()])
    with pytest.raises(SpaceError, match="row 3: action holds 2"):
        env.act([0, 0, 0, 2])
    assert env.observe()[1].tolist() == [0] * 4


def test_concat_numbers_rows_in_errors_and_recovers_by_reset():
    rows = [batchenv.FromGymEnv(Faulty(raise_error, at=1), seed=i) for i in range(4)]
    env = ConcatEnv(rows)
    with pytest.raises(BatchEnvError, match="row 2: step raised ValueError"):
        env.act([0] * 4)
    with pytest.raises(ClosedError, match="reset"):
        env.observe()
    batchenv.reset(env)
    env.act([0] * 4)
    assert env.observe()[1].tolist() == [[1]] * 4


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: ConcatEnv([]), "at least one"),
        (lambda: ConcatEnv([TimingEnv()] * 2), "same env twice"),
        (lambda: ConcatEnv([TimingEnv(), CountingEnv()]), "row 1: ob_space"),
        (lambda: Wrapper(Counter()), "FromGymEnv"),
        (lambda: TimingEnv(num=0), "num"),
        (lambda: batchenv.reset(Gym3Style()), "no method 'restart'"),
        (lambda: batchenv.reset(CountingEnv(2), mask=[0, 1]), "mask must be 2 bools"),
        (lambda: batchenv.reset(CountingEnv(2), seed=[1]), "list of 2 seeds"),
        (lambda: batchenv.reset(CountingEnv(2), seed=-1), "seed must be"),
        (lambda: ConcatEnv([Gym3Style()]).callmethod("set_time", 1), r"\[value\] \* 2"),
        (lambda: batchenv.call_func("math.sqrt"), "package.module:name"),
    ],
)
def test_misuse_is_explained(build, words):
    with pytest.raises(BatchEnvError, match=words):
        build()


def test_seeds():
    assert row_seeds(np.int64(5), 3) == [5, 6, 7]
    assert row_seeds(np.array([9, 1]), 2) == [9, 1]
    runs = [batchenv.spawn_seeds(seed, 1000) for seed in (0, 1)]
    assert len({*runs[0], *runs[1]}) == 2000
    assert len(set(batchenv.spawn_seeds(0, 300_000))) == 300_000


def test_a_lazy_frame_is_rendered_once_and_only_when_read():
    renders = []
    info = LazyInfo({"a": 1}, lambda: renders.append(1) or 7, FrameLease(Progress()))
    assert "rgb" in info and len(info) == 2 and list(info) == ["a", "rgb"] and "rgb" in repr(info)
    assert info.copy().keys() == info.keys() and info.get("b") is None and not renders
    whole = {"a": 1, "rgb": 7}
    assert (
        {**info} == dict(info) == copy.deepcopy(info) == pickle.loads(pickle.dumps(info)) == whole
    )
    assert json.loads(json.dumps(info)) == info == whole and info.pop("rgb") == 7
    assert "rgb" not in info and renders == [1]


def test_a_frame_that_was_not_read_in_time_is_gone_rather_than_wrong():
    progress = Progress()
    info = LazyInfo({"a": 1}, lambda: 7, FrameLease(progress))
    progress.begin_move()
    assert dict(info) == {"a": 1}
    with pytest.raises(KeyError, match="before the next act"):
        info["rgb"]


def test_snapshot_copes_with_cycles_and_uncopyable_values():
    value = {"generator": (x for x in ()), "list": [np.zeros(1)]}
    kept = snapshot(value)
    value["list"][0] += 1
    assert kept["list"][0] == 0 and kept["generator"] is value["generator"]
    loop = []
    loop.append(loop)
    kept = snapshot(loop)
    assert kept is not loop and kept[0] is kept


def test_gymnasiums_name_for_num_points_to_ours():
    with pytest.raises(BatchEnvError, match="is called num"):
        batchenv.make("CartPole-v1", num_envs=4)
