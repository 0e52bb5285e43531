import gym3
import numpy as np
import pytest
from gymnasium import spaces

import batchenv
from batchenv import BatchEnvError, FromGym3Env, ToGym3Env
from batchenv.testing import CountingEnv
from tests import scripts
from tests.gym_envs import Echo
from tests.recorders.test_monitor import importing_old_gym

SPACE = gym3.types.DictType(
    a=gym3.types.discrete_scalar(5), b=gym3.types.TensorType(gym3.types.Real(), ())
)


def test_a_real_env_runs_in_our_pool_as_it_does_alone():
    def make():
        return gym3.testing.IdentityEnv(SPACE, episode_len=3)

    peer = make()
    with batchenv.SubprocEnv(lambda: FromGym3Env(make())) as env:
        for _ in range(7):
            ac = batchenv.types_np.sample(env.ac_space, (1,))
            env.act(ac)
            peer.act(ac)
            np.testing.assert_equal(env.observe(), peer.observe())


def test_our_env_passes_the_checks_and_wrappers_of_gym3():
    def make():
        space = spaces.Dict(a=spaces.Discrete(3, start=-1), b=spaces.Box(0, 255, (2,), np.uint8))
        return gym3.testing.AssertSpacesWrapper(ToGym3Env(batchenv.FromGymEnv(Echo(space))))

    env = gym3.ExtractDictObWrapper(gym3.ConcatEnv([make(), make()]), "a")
    env.act({"a": np.array([0, 2]), "b": np.full((2, 2), 255, np.uint8)})
    assert env.observe()[1].tolist() == [0, 2] and env.ob_space == gym3.types.discrete_scalar(3)


def test_mistakes_are_named():
    for use, words in [
        (lambda: batchenv.Wrapper(ToGym3Env(CountingEnv())), "wrap it in FromGym3Env"),
        (lambda: ToGym3Env(batchenv.make("Blackjack-v1")), "gym3 has no space like Tuple"),
        (batchenv.interop.gym3.install, "already imported"),
    ]:
        with pytest.raises(BatchEnvError, match=words):
            use()


def test_after_install_every_name_of_gym3_is_ours_and_procgen_runs(tmp_path):
    import gym3.types_th

    public = {"gym3": gym3.__all__}
    for name, module in vars(gym3).items():
        if getattr(module, "__package__", "") == "gym3":
            own = [
                k
                for k, v in vars(module).items()
                if getattr(v, "__module__", "") == module.__name__
            ]
            public[f"gym3.{name}"] = [
                k for k in own if k[0] != "_" and k not in ("pod_equals", "Spec", "main")
            ]
    source = f"""
        import importlib
        import numpy as np
        import batchenv
        batchenv.interop.gym3.install()
        batchenv.interop.gym3.install()
        for module, names in {public!r}.items():
            for name in names:
                value = getattr(importlib.import_module(module), name)
                assert getattr(value, "__module__", "batchenv").startswith("batchenv"), name
        from gym3 import *
        import gym, gym3.types, procgen
        assert gym3.types is batchenv.types and Env is batchenv.Env

        options = dict(num=2, env_name="coinrun", rand_seed=3)
        with SubprocEnv(procgen.ProcgenGym3Env, options) as env:
            envs = procgen.ProcgenEnv(2, "coinrun", rand_seed=3)
            envs.reset()
            for _ in range(20):
                env.act(np.array([7, 8]))
                assert (envs.step(np.array([7, 8]))[0]["rgb"] == env.observe()[1]["rgb"]).all()
        one = procgen.gym_registration.make_env(env_name="maze")
        print(one.reset().shape, len(one.step(0)), envs.render("rgb_array").shape)
    """
    assert len(public) > 15
    assert scripts.run(source, tmp_path).strip() == "(64, 64, 3) 4 (64, 64, 3)"


# These cannot pass anywhere, or not here.
LEFT_OUT = [
    "test_libenv_fixedseq",  # its C file is not in the wheel
    "test_recorder_dict",  # it reads a private attribute
    "test_from_baselines_env",  # it needs OpenAI's baselines, which are not on PyPI
    "test_subproc_retro",  # it needs gym-retro, whose wheels stop at Python 3.8
    "test_subproc_mpiexec",  # it needs MPI, and runs the real gym3 in new interpreters
]


def test_the_tests_in_the_wheel_of_gym3_pass_after_install(tmp_path):
    # Two of its files import those packages at the top, for the sake of one test each.
    (tmp_path / "retro.py").touch()
    (tmp_path / "baselines" / "common").mkdir(parents=True)
    (tmp_path / "baselines" / "common" / "vec_env.py").write_text("DummyVecEnv = None")
    (tmp_path / "from_wheel.py").write_text(
        f"def add(): import gym3; gym3.__path__.append({gym3.__path__[0]!r})"
    )
    source = f"""
        {importing_old_gym()}
        import glob, os, batchenv, pytest, from_wheel
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        from batchenv.pool import registrations
        batchenv.interop.gym3.install()
        # From here on, what is not ours comes from the wheel: its tests, and their helpers.
        from_wheel.add()
        registrations.SET_UP.append("from_wheel:add")
        gym.register("Pendulum-v0", entry_point=gym.spec("Pendulum-v1").entry_point)
        import gym3
        names = [path.split("/")[-1][:-3] for path in glob.glob(gym3.__path__[0] + "/*_test.py")]
        for name in names:
            open(name + ".py", "w").write(f"from gym3.{{name}} import *")
        sys.exit(pytest.main(["-q", "--tb=short", "-k", "not ({" or ".join(LEFT_OUT)})"]))
    """
    process = scripts.start(source, tmp_path)
    out, _ = process.communicate(timeout=200)
    assert process.returncode == 0 and "23 passed" in out, out


def test_the_habits_of_gym3_programs_are_accepted(tmp_path):
    env = batchenv.testing.IdentityEnv()
    env.act(99)
    assert env.observe()[0].tolist() == [0]
    with batchenv.TrajectoryRecorderWrapper(CountingEnv(episode_len=2), tmp_path) as env:
        env.act(0)
        env.act(1)
    assert batchenv.load_trajectories(tmp_path)[0]["act"].tolist() == [0, 1]
    with pytest.raises(AssertionError, match="an item for each"):
        batchenv.ConcatEnv([CountingEnv(), CountingEnv()]).callmethod("restart", [0], [True])
