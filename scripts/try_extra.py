"""Uses one extra of the installed batchenv, for ``scripts/matrix``.

With no name, it lists them. With ``--oldest NAME``, it prints that extra's lower bounds as
constraints.
"""

import configparser
import re
import subprocess
import sys
from pathlib import Path

_START = """
import numpy as np, batchenv
from batchenv import *
from batchenv.testing import CountingEnv, TimingEnv, check_conformance
def play(env, steps=12):
    with env:
        for _ in range(steps):
            env.act(batchenv.types_np.sample(env.ac_space, (env.num,)))
            env.observe()
def command(*words):
    from batchenv.cli import main
    assert main(words) == 0
"""
USES = {
    "core": """
check_conformance(lambda: PoolEnv(lambda rows: CountingEnv(len(rows)), 3, 2, restarts=1))
env = TrajectoryRecorderWrapper(PoolEnv(lambda rows: CountingEnv(len(rows)), 2), "core")
play(Monitor(wrappers.NormalizeObservation(wrappers.FrameStack(env, 2)), "core", False, True))
assert load_trajectories("core")[0]["truncated"] and load_results("core")["episode_lengths"]
command("inspect", "core")""",
    "gym": """
assert make("CartPole-v1", 2, 0, 2, "rgb_array").get_info()[0]["rgb"].ndim == 3
ToGymnasiumVectorEnv(make("CartPole-v1", 2)).reset()
command("run", "CartPole-v1"), command("check", "CartPole-v1")""",
    "atari": """
play(make("ALE/Pong-v5", 2, workers=2, atari=True))
import gymnasium
play(FromGymnasiumVectorEnv(gymnasium.make_vec("ALE/Breakout-v5", 2)), 400)""",
    "native": 'play(make("native/Snake-v0", 4)), command("run", "native/CartPole-v1")',
    "mujoco": 'play(make("Ant-v5", 2, accelerate=True))',
    "dm-control": 'play(make("dm_control/cheetah-run-v0", 2, accelerate=True))',
    "minigrid": 'play(make("MiniGrid-DoorKey-5x5-v0", 2, accelerate=True))',
    "jax": """
import jax
envs = ToJaxEnv(make("native/CartPole-v1", 2))
jax.block_until_ready(jax.jit(envs.step)(envs.reset()[0], np.zeros(2, int)))""",
    "libenv": """
import subprocess
flags = ["-shared", "-fPIC", "-I", libenv.get_header_dir(), "-o", "libenv.so"]
subprocess.run(["cc", *flags, "source/examples/corridor.c"], check=True)
play(libenv.CEnv(2, "."))""",
    "video": 'play(VideoRecorderWrapper(TimingEnv(), "films", overlay=True))',
    "window": """
import os, subprocess
with subprocess.Popen(["Xvfb", "-displayfd", "1"], stdout=subprocess.PIPE, text=True) as screen:
    try:
        os.environ["DISPLAY"] = ":" + screen.stdout.readline().strip()
        play(ViewerWrapper(TimingEnv()))
    finally:
        screen.terminate()""",
    "vnc": 'play(VNCEnv(1, "native/Snake-v0"))',
    "web": """
from urllib.request import urlopen
from batchenv.interactive.opening import open_screen
screen = open_screen("a game", web=True)
assert b"canvas" in urlopen(screen.url).read()""",
    "miniwob": 'make("miniwob/click-button").close()',
    "datasets": """
play(DatasetRecorderWrapper(CountingEnv(), "dataset"))
assert Dataset("dataset").sample(3)["reward"].shape == (3,)""",
    "qr": 'from batchenv.system.extras import require; require("zxingcpp", "reading timestamps")',
    "serve": """
import subprocess, sys
words = [sys.executable, "-m", "batchenv", "serve", "--port", "0"]
with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
    try:
        play(HttpEnv(server.stdout.readline().split()[-1], "CartPole-v1", 2))
    finally:
        server.terminate()""",
    "cli": """
import os
play(TrajectoryRecorderWrapper(CountingEnv(), "plotted"))
command("inspect", "plotted", "--plot", f"returns-{os.getpid()}.png")""",
    "tensorboard": """
with MeterLogger(server=None, tensorboard="board") as meters:
    meters.update("loss", 1), meters.flush(1)""",
    "minari": """
import os
os.environ["MINARI_DATASETS_PATH"] = f"datasets-{os.getpid()}"
play(TrajectoryRecorderWrapper(CountingEnv(), f"exported-{os.getpid()}"))
assert export_minari(f"exported-{os.getpid()}", "counting/random-v0").total_episodes == 4""",
    "dm": "ToDmEnv(CountingEnv()).reset()",
    "ray": 'play(RayEnv(lambda rows: CountingEnv(len(rows)), 2, address="local"))',
    "torch": "play(TorchWrapper(CountingEnv()))",
    "sb3": """
from stable_baselines3 import PPO
PPO("MlpPolicy", ToSB3VecEnv(make("CartPole-v1", 2)), n_steps=32).learn(64)""",
}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*(name for name in USES if name != "core"))
    elif sys.argv[1] == "--oldest":
        config = configparser.ConfigParser()
        config.read(Path(__file__).parent.parent / "setup.cfg")
        needs = config["options"]["install_requires"]
        needs += config["options.extras_require"].get(sys.argv[2], "")
        # Where an extra raises a bound, its own comes last.
        bounds = dict(re.findall(r"^([\w-]+)(?:\[.*\])?>=([\d.]+)", needs, re.M))
        for name, bound in bounds.items():
            print(f"{name}=={bound}")
    else:
        source = f"{_START}{USES[sys.argv[1]]}\nprint('works, with NumPy', np.__version__)"
        run = subprocess.run(
            [sys.executable, "-c", source], capture_output=True, text=True, timeout=600
        )
        print(run.stderr if run.returncode else run.stdout.splitlines()[-1])
        sys.exit(run.returncode)
