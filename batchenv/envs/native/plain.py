"""Runs an env's functions in plain Python: for a debugger, and to explain what compiled code has
raised. It does for one game what ``loops`` does for a block of them."""

from __future__ import annotations

import bdb
import contextlib
import functools
import io
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchenv.envs.native import words
from batchenv.envs.native.arithmetic import with_compiled_arithmetic
from batchenv.envs.native.cloning import Cloner
from batchenv.envs.native.fields import Fields, View
from batchenv.envs.native.memory import Memory
from batchenv.envs.native.slots import Group, Slot
from batchenv.errors import EnvError

_HERE = str(Path(__file__).parent)


class PlainEngine:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._blueprint = blueprint = memory.blueprint
        clone = Cloner(with_compiled_arithmetic, lambda original, copy: copy)
        self._functions = {key: clone(function) for key, function in blueprint.functions.items()}
        self._error = EnvError()

    def prepare(self, job: np.ndarray) -> Callable[[], int]:
        return functools.partial(self._run, job)

    def error(self, job: np.ndarray) -> EnvError:
        return self._error

    def _run(self, job: np.ndarray) -> int:
        tasks = job[words.TASKS]
        # This has the caller check the actions itself, and so find them right or wrong.
        job[words.STATUS] = words.BAD_ACTION if tasks & words.CHECK else 0
        try:
            for game in range(job[words.START], job[words.STOP]) if tasks != words.CHECK else ():
                self._run_game(game, tasks, job[words.MAX_STEPS])
        except EnvError as error:
            self._error = error
            return 1
        return 0

    def _run_game(self, game: int, tasks: int, max_steps: int) -> None:
        memory = self.memory
        buffers, rows = memory.buffers, memory.rows_of(game)
        if tasks & words.HOLD and buffers.waiting[rows.start]:
            buffers.waiting[rows] = False
            return
        record = memory.read(game)
        if tasks & words.STEP:
            actions = [leaf[rows.start : rows.stop] for leaf in memory.acs]
            rew, terminated, truncated = self.step(game, record, actions)
            truncated = truncated or record["steps"] >= max_steps
            buffers.rew[rows] = buffers.exact_rew[rows] = rew
            buffers.first[rows] = terminated or truncated
            buffers.truncated[rows] = not terminated
            buffers.exact_truncated[rows] = truncated
        flags = buffers.first if tasks & words.STEP else buffers.waiting
        if tasks & (words.STEP | words.RESET) and flags[rows.start]:
            if tasks & words.STEP:
                self.write("write_ob", game, record, buffers.last_ob)
            memory.has_last_info[game] = record["steps"] > 0
            if memory.infos and record["steps"]:
                self.write("write_info", game, record, memory.last_infos)
            if tasks & words.WAIT:
                buffers.waiting[rows] = True
            else:
                self.reset(game, record)
        memory.write(game, record)
        if tasks & words.OBSERVE:
            self.write("write_ob", game, record, buffers.ob)
        if tasks & words.INFORM:
            self.write("write_info", game, record, memory.infos)

    def step(self, game: int, record: np.ndarray, actions: list[np.ndarray]) -> tuple[Any, ...]:
        """``actions`` are the game's rows of each leaf."""
        agents = self._blueprint.agents
        ac = _action(self._blueprint.ac, iter(actions))
        with self._blaming("step", game, record, ac) as s:
            result = self._functions["step"](s, ac)
            is_sound = (
                isinstance(result, tuple)
                and len(result) in (2, 3)
                and np.shape(result[0]) in ((), (agents,))
                and all(isinstance(flag, int | np.integer | np.bool_) for flag in result[1:])
            )
            if not is_sound:
                raise TypeError(f"step must return {self._blueprint.step_result}; got {result}")
        record["steps"] += 1
        return result[0], bool(result[1]), len(result) == 3 and bool(result[2])

    def reset(self, game: int, record: np.ndarray) -> None:
        for key in self._blueprint.fields:
            if key == "rng":
                break
            record[key] = 0
        for key in self._blueprint.params:
            record[key] = self.memory.next_params[key][game]
        with self._blaming("reset", game, record) as s:
            _expect_nothing(self._functions["reset"](s))

    def write(self, key: str, game: int, record: np.ndarray, leaves: list[np.ndarray]) -> None:
        rows = self.memory.rows_of(game)
        shares = [leaf[rows.start : rows.stop] for leaf in leaves]
        for share in shares:
            share[...] = 0
        slots = self._blueprint.ob if key == "write_ob" else self._blueprint.info
        if isinstance(slots, Slot):
            self._draw(key, game, record, shares[0].reshape(slots.shape or 1))
        else:
            self._draw(key, game, record, _fields(slots, iter(shares), key.removeprefix("write_")))

    def _draw(self, key: str, game: int, record: np.ndarray, out: Any) -> None:
        before = record.copy()
        with self._blaming(key, game, record) as s:
            _expect_nothing(self._functions[key](s, out))
            if record["rng"] != before["rng"]:
                raise ValueError(drawing_message(key))
            for name in self._blueprint.fields:
                if record[name].tobytes() != before[name].tobytes():
                    raise ValueError(f"{key} has changed s.{name}; only reset and step may")

    def frame(self, game: int) -> np.ndarray:
        frame = np.zeros(self._blueprint.frame_shape or (), np.uint8)
        self._draw(self._blueprint.frame_key, game, self.memory.read(game), frame)
        return frame

    @contextlib.contextmanager
    def _blaming(self, key: str, game: int, record: np.ndarray, ac: Any = None) -> Iterator[Fields]:
        """Give ``s``, and turn what is raised into an error that shows where and with what."""
        before = record.copy()
        try:
            with np.errstate(all="ignore"):
                yield self._state(record)
        except bdb.BdbQuit:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            authors = [f for f in frames[1:] if not f.filename.startswith(_HERE)]
            lines = [
                f"{self._blueprint.name}.{key} raised {type(error).__name__}: {error}\n",
                *traceback.format_list([f for f in authors if "contextlib" not in f.filename]),
                f"The state before it: {self._state(before)}",
                "" if ac is None else f"\nThe action: {ac}",
            ]
            raise EnvError("".join(lines), self.memory.rows_of(game)) from error

    def _state(self, record: np.ndarray) -> Fields:
        arrays = {key: record[key] for key in self._blueprint.fields}
        return Fields("s", arrays, read_only=self._blueprint.params)


def drawing_message(key: str) -> str:
    return f"{key} must not draw random numbers; draw them in step, and keep them in a field"


def _expect_nothing(result: Any) -> None:
    if result is not None:
        raise TypeError("it must write into its argument, and return nothing")


def _fields(group: Group, leaves: Iterator[np.ndarray], name: str) -> Fields:
    children: dict[Any, Any] = {}
    for key, child in group.children:
        if isinstance(child, Slot):
            children[key] = next(leaves).reshape(child.shape)
        else:
            children[key] = _fields(child, leaves, f"{name}[{key!r}]")
    return Fields(name, children)


def _action(slots: Slot | Group, leaves: Iterator[np.ndarray]) -> Any:
    if isinstance(slots, Slot):
        return next(leaves).reshape(slots.shape).copy().view(View)[()]
    if slots.is_tuple:
        return tuple(_action(child, leaves) for _, child in slots.children)
    return _fields(slots, leaves, "ac")


def run_again(memory: Memory, job: np.ndarray) -> EnvError | None:
    """What Python raises for the work in which the compiled code has, if it raises anything. No
    state is changed."""
    plain = PlainEngine(memory)
    game, task = int(job[words.GAME]), job[words.TASK]
    try:
        if task == words.STEP:
            _step_again(plain, game)
        elif task == words.RESET:
            record = memory.read(game)
            record["rng"] = job[words.RNG].view(np.uint64)
            plain.reset(game, record)
        elif task == 0:
            plain.frame(game)
        else:  # a vectorized loop knows only the block that it was in
            key = "write_ob" if task == words.OBSERVE else "write_info"
            leaves = memory.buffers.ob if task == words.OBSERVE else memory.infos
            scratch = [np.empty_like(leaf) for leaf in leaves]
            for each in range(game, min(game + memory.blueprint.lanes, memory.games)):
                plain.write(key, each, memory.read(each), scratch)
    except EnvError as error:
        return error
    return None


def _step_again(plain: PlainEngine, game: int) -> None:
    memory = plain.memory
    rows = memory.rows_of(game)
    record = memory.read(game)
    if memory.blueprint.trail is not None:
        trail = memory.trail[game]
        record = np.array(trail["state"])
        logs = [trail[f"ac{index}"] for index in range(len(memory.acs))]
        with contextlib.redirect_stdout(io.StringIO()):  # these steps have printed already
            for time in range(trail["count"] - 1):
                plain.step(game, record, [log[time : time + 1] for log in logs])
    plain.step(game, record, [leaf[rows.start : rows.stop] for leaf in memory.acs])
