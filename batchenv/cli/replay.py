"""``batchenv replay``: run recorded actions again, and confirm every observation and reward."""

from __future__ import annotations

import argparse
import sys

from batchenv.cli import arguments, terminal
from batchenv.errors import UsageError
from batchenv.recorders.playback import watch
from batchenv.recorders.replay import replay
from batchenv.system.progress_bar import progress_bar

_MAX_REASONS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_recording(parser)
    arguments.add_video(parser, "write a video of each episode into this directory")
    parser.add_argument("--watch", action="store_true", help="play it back in a window instead")
    arguments.add_web(parser)
    parser.add_argument("--import", dest="module", help="a module that registers the env")


def main(args: argparse.Namespace) -> int:
    args.watch |= bool(args.web)
    if args.watch and args.video:
        raise UsageError("give --watch or --video, not both")
    with terminal.chatter_to_stderr(), progress_bar(100, "%") as show:
        if args.module:
            arguments.import_module(args.module)
        if args.watch:
            watch(args.directory, args.trusted, args.web)
            return 0
        report = replay(
            args.directory,
            video=args.video,
            video_options=arguments.video_options(args),
            trusted=args.trusted,
            progress=lambda done, total: show(100 * done // total, ""),
        )
    if report.filmed:
        print(
            f"{terminal.count(report.filmed, 'episode')} filmed from stored frames; none can be "
            "run again"
        )
        return 0
    print(
        f"{terminal.count(report.episodes, 'episode')}, {terminal.count(report.steps, 'step')}: "
        "every observation and reward matches"
    )
    if report.skipped:
        heading = f"{terminal.count(len(report.skipped), 'file')} could not be replayed:"
        more = ["..."] if len(report.skipped) > _MAX_REASONS else []
        print(heading, *report.skipped[:_MAX_REASONS], *more, sep="\n  ", file=sys.stderr)
    return 1 if report.skipped else 0
