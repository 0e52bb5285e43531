"""``batchenv list``: show the ids that can be made here."""

from __future__ import annotations

import argparse
import json
import sys

from batchenv.cli import terminal
from batchenv.registry.ids import can_accelerate, known_ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", default="", help="show only ids that contain this")
    parser.add_argument("--accelerated", action="store_true", help="show only those with a twin")
    parser.add_argument("--json", action="store_true", help="print them as one JSON list")


def main(args: argparse.Namespace) -> int:
    with terminal.chatter_to_stderr():
        ids = [id for id in known_ids() if args.text.lower() in id.lower()]
        ids = [id for id in ids if not args.accelerated or can_accelerate(id)]
    if args.json:
        print(json.dumps(ids))
    elif ids:
        print("\n".join(ids))
    else:
        print(f"no id contains {args.text!r}", file=sys.stderr)
    return 0 if ids else 1
