"""Universe's recordings: for each row, JSON lines, and a file of the arrays that they point to."""

from __future__ import annotations

import functools
import json
import math
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchenv import profile
from batchenv.core.env import Env
from batchenv.core.events import Event, Reset, Step
from batchenv.core.info import with_items, without_unread_frame
from batchenv.core.layout import ActionCheck, Layout
from batchenv.core.snapshot import snapshot
from batchenv.core.step_wrapper import StepWrapper
from batchenv.errors import RecordingError, UsageError
from batchenv.system.files import prepare_directory, writing
from batchenv.system.write_queue import WriteQueue

_VERSION = 1
_QUEUE_BYTES, _QUEUE_LINES = 1 << 28, 1000
_LONGEST_LINE = 1 << 26


def is_cube(number: int) -> bool:
    return bool(round(number ** (1 / 3)) ** 3 == number)


def capped_cubic(episode: int) -> bool:
    return is_cube(episode) if episode < 1000 else episode % 1000 < 2


_POLICIES = {"capped_cubic": capped_cubic, "always": lambda _: True, "never": lambda _: False}


class _Log:
    """One row's two files. A write that failed may be tried again: it goes to the same place."""

    def __init__(self, stem: Path) -> None:
        self._lines = Path(f"{stem}.jsonl")
        self._arrays = Path(f"{stem}.bin")
        self._ends = {self._lines: 0, self._arrays: 0}

    def write(self, line: dict[str, Any]) -> None:
        with profile.push("recording.write"):
            self._write(line)

    def _write(self, line: dict[str, Any]) -> None:
        chunks: list[bytes] = []

        def encode(value: Any) -> Any:
            if not isinstance(value, np.ndarray | np.generic):
                return repr(value)
            if not value.ndim or value.dtype.kind not in "biuf":
                return value.tolist()
            offset = self._ends[self._arrays] + sum(map(len, chunks))
            chunks.append(value.tobytes() + bytes(-value.nbytes % 8))
            return {
                "__type": "ndarray",
                "shape": value.shape,
                "order": "C",
                "dtype": str(value.dtype),
                "npyfile": self._arrays.name,
                "npyoff": offset,
                "size": value.nbytes,
            }

        text = json.dumps(line, default=encode, skipkeys=True) + "\n"
        pieces = {self._arrays: b"".join(chunks), self._lines: text.encode()}  # the arrays first
        for path, data in pieces.items():
            with writing(path), open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(self._ends[path])
                file.write(data)
        for path, data in pieces.items():
            self._ends[path] += len(data)


class Recording(StepWrapper, changes="infos"):
    """Records the episodes that ``policy`` selects, on a thread. ``read_recording`` reads them.

    Args:
        policy: ``"capped_cubic"``, ``"always"``, ``"never"``, or a function that takes an episode's
            number and returns whether to record it. Episodes are numbered across the whole batch.
        notes: Anything that JSON can hold, for the first line of each file.

    ``info["annotate"](**items)`` adds a line about that step.
    """

    _can_be_copied = False

    # These are set by the hooks. A checkpoint of a subclass must know them for ours.
    _infos: Any
    _next_ob: Any

    def __init__(
        self,
        env: Env,
        directory: str | os.PathLike[str],
        policy: str | Callable[[int], bool] = "capped_cubic",
        notes: Any = None,
    ) -> None:
        super().__init__(env, keeps="records")
        if not callable(policy) and policy not in _POLICIES:
            raise UsageError(
                f"policy must be a function or one of {list(_POLICIES)}; got {policy!r}"
            )
        self._policy: Any = policy if callable(policy) else _POLICIES[policy]
        self.directory = prepare_directory(directory)
        self._notes = {
            "type": "notes",
            "version": _VERSION,
            "notes": snapshot({} if notes is None else notes),
        }
        self._stem = f"universe.recording.{os.getpid()}.{secrets.token_hex(3)}"
        self._logs: dict[int, _Log] = {}
        self._ob_layout = Layout(self.ob_space, "observation")
        self._check = ActionCheck(self.ac_space, self.num)
        self._episodes = 0
        self._places: list[dict[str, int] | None] = [None] * self.num  # of each row's next step
        self._annotated = list(self._places)
        self._writes = WriteQueue(self.directory, _QUEUE_BYTES)
        self._flush = weakref.finalize(self, self._writes.close)
        self._begin_rows(np.ones(self.num, bool), env.observe()[1])

    def _add(self, row: int, line: dict[str, Any], size: int = 0) -> None:
        if row not in self._logs:
            self._logs[row] = _Log(self.directory / f"{self._stem}.{row}")
            self._add(row, self._notes)
        write = functools.partial(self._logs[row].write, line)
        self._writes.add(write, max(size, _QUEUE_BYTES // _QUEUE_LINES))

    def _add_observed(self, row: int, line: dict[str, Any], batch: Any) -> None:
        ob = self._ob_layout.row(batch, row)
        size = sum(getattr(leaf, "nbytes", 0) for leaf in self._ob_layout.flatten(ob))
        self._add(row, {**line, "timestamp": time.time(), "observation": ob}, size)

    def _begin(self, row: int, ob: Any) -> None:
        episode = self._episodes
        self._episodes = self._episodes + 1
        self._places[row] = {"episode_id": episode, "step_id": 0} if self._policy(episode) else None
        if self._places[row] is not None:
            self._add_observed(row, {"type": "reset", "episode_id": episode}, ob)

    def _begin_rows(self, mask: np.ndarray, ob: Any) -> None:
        for row in mask.nonzero()[0].tolist():
            self._begin(row, ob)
            self._annotated[row] = self._places[row]

    def act(self, ac: Any) -> None:
        super().act(self._check.layout.build(self._check(ac)))  # as arrays, which rows are cut from

    def before_step(self) -> None:
        profile.gauge("recording.qsize", len(self._writes.waiting))
        self._writes.drain()

    def prefetch(self, event: Event) -> None:
        if isinstance(event, Step):
            is_recorded = any(self._places)
            self._infos = event.infos if is_recorded else []
            self._next_ob = event.next_ob if is_recorded and event.ended.any() else None

    def on_step(self, step: Step) -> None:
        for row in step.moved.nonzero()[0].tolist():
            self._annotated[row] = place = self._places[row]
            if place is not None:
                line = {
                    "type": "step",
                    **place,
                    "action": self._check.layout.row(step.ac, row),
                    "reward": float(step.rew[row]),
                    "done": bool(step.ended[row]),
                    "info": snapshot(without_unread_frame(self._infos[row])),
                }
                self._add_observed(row, line, step.ob if self._next_ob is None else self._next_ob)
                self._places[row] = {**place, "step_id": place["step_id"] + 1}
            if step.ended[row]:
                self._begin(row, step.ob)

    def on_reset(self, reset: Reset) -> None:
        self._begin_rows(reset.mask, reset.ob)

    def show_infos(self, infos: list[dict[str, Any]]) -> list[dict[str, Any]]:
        notes = (functools.partial(self._annotate, *pair) for pair in enumerate(self._annotated))
        return with_items(infos, ({"annotate": annotate} for annotate in notes))

    def _annotate(self, row: int, place: dict[str, int] | None, /, **items: Any) -> None:
        if self.closed:
            raise UsageError("the recording is closed, so nothing can be added to it")
        if place is not None:
            self._add(row, {**snapshot(items), "type": "annotate", **place})

    def _release(self) -> None:
        try:
            super()._release()
        finally:
            self._writes.close()
            self._flush.detach()


def read_recording(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield the lines of a ``.jsonl`` recording, or of all those in a directory, as dicts.

    The arrays that a line refers to are loaded into it. An incomplete last line is silently
    ignored.
    """
    path = Path(path).expanduser()
    names = sorted(path.glob("universe.recording.*.jsonl")) if path.is_dir() else [path]
    if not names:
        raise RecordingError(f"there is no universe.recording.*.jsonl in {path}")
    for name in names:
        number = 0
        try:
            with name.open("rb") as file:
                while (text := file.readline(_LONGEST_LINE)).endswith(b"\n"):
                    number += 1
                    line = json.loads(text, object_hook=functools.partial(_array, name.parent))
                    if line["type"] == "notes" and line.get("version", 1) > _VERSION:
                        raise ValueError(f"it has version {line['version']}; upgrade batchenv")
                    yield line
                if len(text) == _LONGEST_LINE:
                    raise ValueError(f"the next line is over the limit of {_LONGEST_LINE:,} bytes")
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            where = f", at line {number}" if number else ""
            raise RecordingError(f"cannot read {name}{where}: {error}") from error


def _array(directory: Path, item: dict[str, Any]) -> Any:
    if item.get("__type") != "ndarray":
        return item
    dtype = np.dtype(item["dtype"])
    source = directory / Path(item["npyfile"]).name
    count = math.prod(item["shape"])
    end = item["npyoff"] + count * dtype.itemsize
    if dtype.kind not in "biuf" or not 0 <= item["npyoff"] <= end <= source.stat().st_size:
        raise ValueError(f"its array is not in {source.name}")
    return np.fromfile(source, dtype, count, offset=item["npyoff"]).reshape(item["shape"])
