"""The flags that record a run, for the commands that make one."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path

from batchenv.cli import arguments, terminal
from batchenv.core.env import Env
from batchenv.recorders.datasets.recorder import DatasetRecorderWrapper
from batchenv.recorders.loading import load_trajectories
from batchenv.recorders.trajectory import TrajectoryRecorderWrapper
from batchenv.recorders.video import VideoRecorderWrapper, film_options
from batchenv.registry.ids import is_remote
from batchenv.wrappers.split_episodes import SplitLongEpisodes


def add_arguments(parser: argparse.ArgumentParser, video_help: str) -> None:
    parser.add_argument("--record", metavar="DIR", help="save every episode in this directory")
    parser.add_argument(
        "--dataset",
        metavar="DIR",
        help="save every episode in this directory, as a compressed dataset for training",
    )
    arguments.add_video(parser, video_help)


def wrap(
    env: Env,
    args: argparse.Namespace,
    stack: contextlib.ExitStack,
    timed: Callable[[Env, str], Env] = lambda env, name: env,
) -> Env:
    if args.dataset:
        env = DatasetRecorderWrapper(env, args.dataset, drop_info=["rgb"])
        env = timed(stack.enter_context(env), "the dataset recorder")
    if args.record:
        env = SplitLongEpisodes(env) if is_remote(args.id) else env  # whose episodes may never end
        env = TrajectoryRecorderWrapper(env, args.record, drop_info=["rgb"], background=True)
        env = timed(stack.enter_context(env), "the trajectory recorder")
    if args.video:
        env = VideoRecorderWrapper(
            env, args.video, **film_options(env, arguments.video_options(args))
        )
        env = timed(stack.enter_context(env), "the video recorder")
    return env


def holdings(directory: str | Path) -> str:
    whole = len(load_trajectories(directory))
    rest = len(load_trajectories(directory, unfinished=True)) - whole
    return f"{directory} holds {terminal.count(whole, 'episode')}, and {rest} unfinished"
