"""``rewards.demo``: the rewarder's messages in both directions, as JSON lines."""

from __future__ import annotations

import json
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchenv.errors import RecordingError
from batchenv.remote.rewarder import messages
from batchenv.system.files import writing

_VERSION = 1
_LONGEST_LINE = 8 * messages.MAX_BYTES  # escaping can make a message six times as long


class RewardsWriter:
    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = path.open("x", encoding="utf-8")
        self._put({"version": _VERSION, "_debug_version": "0.0.1"})

    def _put(self, line: dict[str, Any]) -> None:
        with writing(self._path):
            print(json.dumps(line), file=self._file, flush=True)

    def write(self, envelope: Any, from_rewarder: bool, connection: int) -> None:
        line = {"timestamp": time.time(), "message": envelope, "from_rewarder": from_rewarder}
        self._put({**line, "connection": connection})

    def close(self) -> None:
        with writing(self._path):
            self._file.close()


def read_rewards(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Each line's ``timestamp``, ``message`` and ``from_rewarder``, up to where the file is cut."""
    number = 0
    try:
        with open(path, "rb") as file:
            while text := file.readline(_LONGEST_LINE):
                if not text.endswith(b"\n") and len(text) < _LONGEST_LINE:
                    return  # the file is cut here
                number += 1
                line = json.loads(text)
                if number == 1:
                    if line["version"] != _VERSION:
                        raise ValueError(f"it has version {line['version']!r}; upgrade batchenv")
                elif math.isfinite(line["timestamp"]) and {"message", "from_rewarder"} <= set(line):
                    yield line
                else:
                    raise ValueError("it lacks a timestamp, a message or from_rewarder")
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        where = f", at line {number}" if number else ""
        raise RecordingError(f"cannot read {path}{where}: {error}") from error
