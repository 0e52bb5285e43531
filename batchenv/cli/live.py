"""The flags of ``run`` that monitor it and show it live."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import cast

from batchenv.core.env import Env
from batchenv.errors import UsageError
from batchenv.recorders.dashboards.sink import Dashboards
from batchenv.recorders.dashboards.tensorboard import TensorBoardSink
from batchenv.recorders.dashboards.visdom import visdom_sinks
from batchenv.recorders.monitor.monitor import Monitor, show_videos
from batchenv.recorders.monitor.results import manifests_in
from batchenv.tools.rollout import Tally

_SECONDS = 1.0  # between two points of a curve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("monitoring").add_argument
    add(
        "--monitor",
        metavar="DIR",
        help="write statistics, and videos of some episodes, as gym's Monitor did",
    )
    add("--resume", action="store_true", help="add to the earlier results in that directory")
    add("--force", action="store_true", help="delete them instead")
    add("--visdom", metavar="URL", help="show returns, lengths, speed and videos there")
    add("--tensorboard", metavar="DIR", help="write the same for TensorBoard")


def is_wanted(args: argparse.Namespace) -> bool:
    if (args.resume or args.force) and not args.monitor:
        raise UsageError("--resume and --force do nothing without --monitor DIR")
    return bool(args.monitor or args.visdom or args.tensorboard)


class Live:
    def __init__(self, args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._args, self._stack, self._shown = args, stack, Tally()
        self._directory = args.monitor or (
            is_wanted(args) and stack.enter_context(tempfile.TemporaryDirectory())
        )
        if (
            args.monitor
            and manifests_in(Path(args.monitor).expanduser())
            and not (args.resume or args.force)
        ):
            raise UsageError(
                f"{args.monitor} holds the results of an earlier run; add --resume or --force"
            )
        sinks = visdom_sinks(args.visdom, 8097, "main", None)
        self._dashboards = Dashboards(
            sinks + ([TensorBoardSink(args.tensorboard)] if args.tensorboard else [])
        )
        stack.callback(self._dashboards.close)

    def wrap(self, env: Env) -> Env:
        if not self._directory:
            return env
        self._num = env.num
        monitor = self._stack.enter_context(
            Monitor(env, self._directory, None, self._args.force, self._args.resume)
        )
        show_videos(monitor, self._dashboards)
        return cast(Env, monitor)

    def show(self, tally: Tally, is_last: bool = False) -> None:
        before = self._shown
        if not self._directory or tally.seconds - before.seconds < (1e-9 if is_last else _SECONDS):
            return
        self._shown, episodes = dataclasses.replace(tally), tally.episodes - before.episodes
        figures = {
            "steps a second": (tally.steps - before.steps)
            * self._num
            / (tally.seconds - before.seconds)
        }
        if episodes:
            figures["return"] = (tally.total_return - before.total_return) / episodes
            figures["length"] = (tally.total_length - before.total_length) / episodes
        for name, value in figures.items():
            self._dashboards.post("line", name, tally.steps * self._num, value)
