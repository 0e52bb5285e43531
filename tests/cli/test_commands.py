import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios

import gymnasium
import numpy as np
import pytest

from batchenv.cli import main
from batchenv.core.random_actions import random_actions
from batchenv.types import discrete_scalar
from tests import scripts
from tests.gym_envs import Counter


def command(*args, cwd=scripts.ROOT, **options):
    return subprocess.run(
        [sys.executable, "-m", "batchenv", *map(str, args)],
        cwd=cwd,
        text=True,
        timeout=250,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
    )


def result_of(*args, **options):
    done = command(*args, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_run_reports_the_returns_that_a_plain_loop_gets(workers):
    result = result_of(
        "run", "CartPole-v1", "--num", 3, "--steps", 200, "--seed", 1, "--workers", workers
    )
    actions, returns = random_actions(discrete_scalar(2), 3, 1), []
    for row, column in enumerate(np.transpose([next(actions) for _ in range(200)])):
        env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
        env.reset(seed=1 + row)
        for ac in column:
            if env.step(ac)[2]:
                env.reset()
        returns += env.return_queue
    assert (result["workers"], result["env_steps"], result["episodes"]) == (
        workers,
        600,
        len(returns),
    )
    assert result["mean_return"] == result["mean_length"] == pytest.approx(np.mean(returns))
    assert (result["min_return"], result["max_return"]) == (min(returns), max(returns))


def test_run_draws_a_progress_bar_on_a_terminal():
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    done = command("run", "FrozenLake-v1", "--arg", "is_slippery=false", stderr=terminal)
    assert b"/1000" in os.read(screen, 4096)
    assert "steps/s" in done.stdout and "mean return" in done.stdout
    os.close(screen)
    os.close(terminal)


def test_what_an_env_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import gymnasium, os\nprint('hello')\nos.system('echo from C')\n"
        "gymnasium.register('Noisy-v0', 'gymnasium.envs.toy_text:BlackjackEnv')"
    )
    assert result_of("run", "noisy:Noisy-v0", "--steps", 5, cwd=tmp_path)["steps"] == 5


@pytest.mark.sweep
def test_bench_times_atari_beside_gymnasium():
    done = command("bench", "ALE/Pong-v5", "--num", 2, "--seconds", 0.2)
    assert done.returncode == 0 and "failed" not in done.stdout, done.stderr
    for words in ("SyncVectorEnv", "AsyncVectorEnv", "in-process", 'Use: batchenv.make("ALE/Pong'):
        assert words in done.stdout


@pytest.mark.sweep
def test_bench_shows_once_what_every_row_prints(tmp_path, monkeypatch):
    (tmp_path / "noisy.py").write_text(
        "import gymnasium, os\n"
        "def make():\n"
        "    os.write(1, b'hello\\n')\n"
        "    return gymnasium.make('CartPole-v1').unwrapped\n"
        "gymnasium.register('Noisy-v0', 'noisy:make')\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = command("bench", "noisy:Noisy-v0", "--num", 2, "--seconds", 0.05)
    assert done.stderr.count("hello") == 1 and "failed" not in done.stdout


@pytest.mark.sweep
def test_bench_recommends_a_placement_near_the_fastest():
    report = result_of("bench", "Blackjack-v1", "--num", 2, "--seconds", 0.1)
    rates = {
        r["workers"]: r["steps_per_second"] for r in report["results"] if r["workers"] is not None
    }
    assert rates[report["best_workers"]] >= 0.95 * max(rates.values()) > 0
    assert report["best_accelerate"]


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["run", "CartPol-v1"], "Did you mean"),
        (["run", "CartPole-v1", "--overlay"], "without --video"),
        (["bench", "CartPol-v1"], "Did you mean"),
        (["run", "CartPole-v1", "--num", "0"], "--num"),
        (["run", "CartPole-v1", "--workers", "many"], "--workers"),
        (["run", "CartPole-v1", "--arg", "oops"], "NAME=VALUE"),
        (["run", "CartPole-v1", "--arg", "oops=1"], "'oops'"),
        (["bench", "CartPole-v1", "--arg", "oops=1"], "'oops'"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(args, words):
    done = command(*args)
    assert done.returncode and words in done.stderr and "Traceback" not in done.stderr


def test_list_shows_every_source_and_filters():
    assert {"native/Snake-v0", "procgen/coinrun", "ALE/Pong-v5", "CartPole-v1"} <= set(
        result_of("list")
    )
    assert command("list", "SNAKE").stdout == "native/Snake-v0\n"


@pytest.mark.sweep
@pytest.mark.parametrize(("id", "has_twin"), [("CartPole-v1", True), ("Snake-v0", False)])
def test_bench_races_a_compiled_env_against_its_gymnasium_twin(id, has_twin):
    results = result_of("bench", f"native/{id}", "--num", 1, "--seconds", 0.05)["results"]
    assert not any(result["error"] for result in results)
    assert any("Gymnasium" in result["name"] for result in results) == has_twin


def test_an_envs_own_error_comes_with_its_line(capsys):
    class Mistyped(Counter):
        def step(self, action):
            return self.nope

    gymnasium.register("Mistyped-v0", Mistyped, disable_env_checker=True)
    try:
        assert main(["run", "Mistyped-v0", "--workers", "0"]) == 1
    finally:
        del gymnasium.registry["Mistyped-v0"]
    assert f"'nope' (at {__file__}:" in capsys.readouterr().err


def test_a_policy_is_named_by_its_file_and_a_wrapper_of_minigrids_by_its_name(tmp_path):
    (tmp_path / "my_agent.py").write_text(
        "def act(ob):\n    assert ob.shape == (1, 7, 7, 3)\n    return [2]"
    )
    flags = "--policy", f"{tmp_path}/my_agent.py:act", "--wrapper", "ImgObsWrapper"
    done = command("run", "MiniGrid-Empty-5x5-v0", "--steps", 5, "--workers", 0, *flags)
    assert done.returncode == 0, done.stderr
