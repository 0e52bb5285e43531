import json
import os
import signal
from pathlib import Path

import gymnasium
import gymnasium.envs.classic_control
import imageio.v3 as imageio
import numpy as np
import pytest

import batchenv
from batchenv import BatchEnvError, Monitor, RecordingError, load_results
from batchenv.recorders.monitor import stats_file
from batchenv.testing import CountingEnv, check_conformance
from tests import needs, scripts
from tests.gym_envs import Counter, OldCounter

FIXTURE = Path(__file__).parent.parent / "fixtures" / "monitor-v1"


def importing_old_gym():
    needs.need("gym 0.21")
    # It looks for plugins in a way that Python 3.12 has dropped.
    no_plugins = "import importlib.metadata; importlib.metadata.entry_points = dict"
    return f"{no_plugins}; sys.path.insert(0, {str(needs.OLD_GYM)!r}); import gym, json"


def by_old_gym(directory):
    source = f"""{importing_old_gym()}
assert gym.__version__ == "0.21.0"
print(json.dumps(gym.wrappers.monitor.load_results({str(directory)!r})))"""
    return json.loads(scripts.run(source, directory.parent))


def run(directory, steps=4, **options):
    with Monitor(CountingEnv(2, [2, 3]), directory, False, **options) as env:
        for _ in range(steps):
            env.act([1, 0])


def test_gym_reads_what_we_write_of_every_row(tmp_path):
    env = batchenv.vectorize_gym(
        2, lambda: Counter((2, 3), render_mode="rgb_array"), seed=0, workers=0
    )
    with Monitor(
        env, tmp_path / "out", lambda episode: episode in (1, 2), mode="evaluation", uid="me"
    ) as env:
        for _ in range(4):
            env.act([1, 2])
    ours = load_results(tmp_path / "out")
    assert by_old_gym(tmp_path / "out") == json.loads(json.dumps(ours))
    assert (ours["episode_lengths"], ours["episode_rewards"], ours["episode_types"]) == (
        [2, 3, 2],
        [2, 6, 2],
        ["e"] * 3,
    )
    assert [Path(video).name for video, _ in ours["videos"]] == [
        f"openaigym.video.0.me.video00000{n}.mp4" for n in (1, 2)
    ]
    assert [len(imageio.imread(video)) for video, _ in ours["videos"]] == [4, 3]
    assert json.loads(Path(ours["videos"][0][1]).read_text())["episode_id"] == 1


def test_we_read_and_resume_what_gym_wrote(tmp_path):
    source = f"""{importing_old_gym()}
env = gym.wrappers.Monitor(gym.make("CartPole-v1"), "out", video_callable=False)
for _ in range(3):
    env.reset()
    while not env.step(0)[2]: pass
env.reset()
env.close()"""
    scripts.run(source, tmp_path)
    assert json.loads(json.dumps(load_results(tmp_path / "out"))) == by_old_gym(tmp_path / "out")
    with Monitor(
        batchenv.make("CartPole-v1", max_episode_steps=1), tmp_path / "out", False, resume=True
    ) as env:
        env.act([0])
    for results in (load_results(tmp_path / "out"), by_old_gym(tmp_path / "out")):
        assert len(results["episode_rewards"]) == 4 and results["episode_lengths"][-1] == 1


def test_version_1_loads():
    assert load_results(FIXTURE)["episode_rewards"] == [2, 0, 2]


def test_earlier_results_are_refused_merged_or_deleted_and_nothing_else_is(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path)
    with pytest.raises(BatchEnvError, match="resume=True.*force=True"):
        run(tmp_path)
    with pytest.raises(BatchEnvError, match="another env than CartPole-v1"):
        Monitor(batchenv.make("CartPole-v1"), tmp_path, resume=True)
    run(tmp_path, 2, resume=True)
    assert load_results(tmp_path)["data_sources"] == [0, 0, 0, 1]
    run(tmp_path, 2, force=True)
    assert load_results(tmp_path)["episode_lengths"] == [2] and (tmp_path / "notes.txt").exists()


def test_every_episode_survives_a_kill_also_for_gym(tmp_path):
    source = """
        import os, batchenv
        env = batchenv.Monitor(batchenv.testing.CountingEnv(3, [1, 2, 7]), "out", False)
        for _ in range(3000):
            env.act([1, 1, 1])
        os.kill(os.getpid(), 9)
    """
    process = scripts.start(source, tmp_path)
    process.communicate(timeout=100)
    assert process.returncode == -signal.SIGKILL
    for results in (load_results(tmp_path / "out"), by_old_gym(tmp_path / "out")):
        assert len(results["timestamps"]) == 3000 + 1500 + 428
        assert results["episode_rewards"] == results["episode_lengths"]


def test_a_million_episodes_are_written_a_bounded_number_of_times(tmp_path, monkeypatch):
    written, replace = [], stats_file.replace_file
    monkeypatch.setattr(
        stats_file,
        "replace_file",
        lambda path, data: written.append(len(data)) or replace(path, data),
    )
    with Monitor(CountingEnv(1000, 1), tmp_path, False) as env:
        for _ in range(1000):
            env.act(np.ones(1000, int))
    assert sum(load_results(tmp_path)["episode_rewards"]) == 1e6 and sum(written) < 6 * written[-1]


def test_a_return_that_is_not_finite_is_kept(tmp_path):
    with Monitor(
        batchenv.wrappers.TransformReward(CountingEnv(1, 1), lambda r: r * np.inf), tmp_path, False
    ) as env:
        env.act([1])
        assert load_results(tmp_path)["episode_rewards"] == [np.inf]


def test_it_conforms_while_it_films(tmp_path, no_leaks):
    def make():
        return Monitor(
            batchenv.make("native/Snake-v0", 2, 0, max_episode_steps=9), tmp_path, resume=True
        )

    check_conformance(make, steps=20)


def test_an_env_without_pictures_costs_a_warning_unless_videos_were_asked_for(tmp_path, caplog):
    with pytest.raises(BatchEnvError, match="render_mode='rgb_array'"):
        Monitor(gymnasium.make("CartPole-v1"), tmp_path, lambda episode: True)
    assert not os.listdir(tmp_path)
    Monitor(CountingEnv(), tmp_path).close()
    assert caplog.text.count("makes no videos") == 1


class Special(Counter):
    def reset(self, seed=None, options=None, save_replay_file_path=None):
        self.path = save_replay_file_path
        if options:
            raise TypeError("its own")
        return super().reset(seed=seed)

    def step_physics(self, action):
        return self.step(2 * action)


@pytest.mark.parametrize(
    "wrap", [lambda env: env, lambda env: gymnasium.wrappers.TimeLimit(env, 9)]
)
def test_a_gymnasium_env_stays_one_with_all_its_attributes(wrap, tmp_path):
    with Monitor(wrap(Special(render_mode="rgb_array")), tmp_path) as env:
        assert isinstance(env, gymnasium.Env)
        with pytest.raises(BatchEnvError, match="call reset first"):
            env.step(0)
        env.reset(seed=0)
        assert env.path == env.episode_base_path and env.path.endswith(".video000000")
        assert [env.step(1)[3], env.step_physics(1)[3], env.step(0)[3]] == [False, False, True]
        env.reset()
        env.step(2)
        with pytest.raises(TypeError, match="its own"):
            env.reset(options={"x": 1})
        assert env.add(1, b=2) == 3 and not hasattr(env, "nope")
    results = load_results(tmp_path)
    assert results["episode_rewards"] == [3, 2]
    assert [len(imageio.imread(video)) for video, _ in results["videos"]] == [4, 2]


def test_an_old_env_keeps_its_four_values_and_text_is_filmed(tmp_path):
    with Monitor(OldCounter(), tmp_path / "old") as env:
        env.reset()
        assert [len(env.step_physics(0)) for _ in range(2)] == [4, 4]
    with Monitor(gymnasium.make("FrozenLake-v1", render_mode="ansi"), tmp_path / "text") as env:
        env.reset()
    assert load_results(tmp_path / "old")["episode_lengths"] == [2]
    assert imageio.imread(load_results(tmp_path / "text")["videos"][0][0]).any()


@pytest.mark.parametrize(
    ("name", "text"), [("stats", "{"), ("stats", "{}"), ("manifest", '{"batchenv_version": 2}')]
)
def test_a_damaged_file_is_named(name, text, tmp_path):
    run(tmp_path)
    next(tmp_path.glob(f"*.{name}.json")).write_text(text)
    with pytest.raises(RecordingError, match="cannot read .*openaigym"):
        load_results(tmp_path)


def test_force_deletes_nothing_if_the_monitor_is_refused(tmp_path):
    run(tmp_path)
    for env in (batchenv.make("CartPole-v1"), gymnasium.make("CartPole-v1")):
        with pytest.raises(BatchEnvError, match="render_mode"):
            Monitor(env, tmp_path, lambda episode: True, force=True)
    assert len(load_results(tmp_path)["episode_lengths"]) == 3


def test_a_monitor_that_force_has_replaced_writes_no_more(tmp_path):
    old = Monitor(CountingEnv(1, 1), tmp_path, False)
    with Monitor(CountingEnv(1, 2), tmp_path, False, force=True) as new:
        new.act([1]), new.act([1])
    with pytest.raises(batchenv.ClosedError, match="force=True"):
        old.act([1])
    old.close()
    assert load_results(tmp_path)["episode_lengths"] == [2]


def test_text_is_filmed_though_its_pages_differ_in_size(tmp_path):
    with Monitor(gymnasium.make("FrozenLake-v1", render_mode="ansi"), tmp_path) as single:
        single.reset(seed=0), single.step(0)
    with pytest.raises(batchenv.ClosedError):
        single.reset()
    batch = batchenv.make("FrozenLake-v1", seed=0, render_mode="ansi")
    with Monitor(batch, tmp_path, resume=True) as env:
        env.act([0])
    assert [len(imageio.imread(path)) for path, _ in load_results(tmp_path)["videos"]] == [2, 2]


@pytest.mark.parametrize("base", [Monitor, batchenv.VisdomMonitor])
def test_a_subclass_over_one_env_runs_its_own_methods_and_has_the_attributes_of_gym(base, tmp_path):
    class Mine(base):
        def __init__(self, directory):
            options = {} if base is Monitor else {"server": None}
            self.calls = []
            super().__init__(Counter(render_mode="rgb_array"), directory, uid="me", **options)

        def step(self, action):
            self.calls.append("step")
            return super().step(action)

        def reset_video_recorder(self):
            self.calls.append(self.episode_id)
            super().reset_video_recorder()

    with Mine(tmp_path) as env:
        assert isinstance(env, Mine) and isinstance(env, gymnasium.Wrapper)
        assert not isinstance(env, batchenv.Env)
        for kind in "te":
            env.stats_recorder.type = kind
            env.reset()
            for _ in range(3):
                env.step(2)
        assert env.calls == [0, *["step"] * 3, 1, *["step"] * 3]
        assert (env.episode_id, env.file_infix, env.enabled) == (2, "0.me", True)
        assert env.stats_recorder.episode_rewards == [6, 6] and env.get_total_steps() == 6
    results = load_results(tmp_path)
    assert env.videos == list(map(tuple, results["videos"])) and not env.enabled
    assert results["episode_types"] == ["t", "e"]


def test_a_reset_with_any_keywords_gets_the_replay_path_unless_it_only_hands_them_on(tmp_path):
    class Taker(Counter):
        def reset(self, **kwargs):
            self.path = kwargs.pop("save_replay_file_path")
            return super().reset(**kwargs)

    class Passer(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)

    with Monitor(gymnasium.wrappers.TimeLimit(Taker(), 9), tmp_path / "a", False) as env:
        env.reset(seed=0)
        assert env.path == env.episode_base_path
    with Monitor(Passer(), tmp_path / "b", False) as env:
        assert env.reset(options={"start": 2})[0] == [2]


def test_step_physics_on_a_batch_is_refused(tmp_path):
    with Monitor(CountingEnv(), tmp_path, False) as env, pytest.raises(BatchEnvError, match="act"):
        env.callmethod("step_physics", [0])


def test_a_reset_that_hands_its_keywords_on_runs_once_and_attributes_reach_the_env(tmp_path):
    class Levels(gymnasium.envs.classic_control.CartPoleEnv):
        level = -1

        def reset(self, **kwargs):
            self.level += 1
            return super().reset(**kwargs)

    with batchenv.Monitor(Levels(), tmp_path, video_callable=False) as env:
        env.reset()
        env.set_wrapper_attr("gravity", 1.0)
        assert (env.unwrapped.level, env.unwrapped.gravity) == (0, 1.0)
