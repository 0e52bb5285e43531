"""The flags that record a run, for the commands that make one."""

from __future__ import annotations

import argparse
import contextlib

from batchenv.cli import arguments
from batchenv.env import Env
from batchenv.recorders.trajectory import TrajectoryRecorderWrapper
from batchenv.recorders.video import VideoRecorderWrapper


def add_arguments(parser: argparse.ArgumentParser, video_help: str) -> None:
    parser.add_argument("--record", metavar="DIR", help="save every episode in this directory")
    arguments.add_video(parser, video_help)


def wrap(env: Env, args: argparse.Namespace, stack: contextlib.ExitStack) -> Env:
    if args.record:
        env = TrajectoryRecorderWrapper(env, args.record, drop_info=["rgb"], background=True)
        stack.enter_context(env)
    if args.video:
        env = VideoRecorderWrapper(env, args.video, info_key="rgb", **arguments.video_options(args))
        stack.enter_context(env)
    return env
