"""Steps the real envs' own ``MjModel`` and ``MjData`` on threads, and gathers what a task reads.

Only the controls are copied into a simulation. So any change that a reset makes to a model stays in
effect, and the real env can render or save its row at any time.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv.errors import EnvError, UsageError
from batchenv.system import machine_code
from batchenv.system.extras import require
from batchenv.twins.attributes import (
    MISSING,
    has_setting,
    is_plain_data,
    load_attribute,
    read_attribute,
    setting_of,
    write_attribute,
)
from batchenv.twins.mujoco.physics import MujocoThreads, function_address
from batchenv.twins.real_envs import NoTwinError

# The plan holds the address of each row's list of calls. A call is six 64-bit words: a function,
# how many times to call it, and four arguments, which it need not all use. A function of 0 ends the
# list.
_WORK = """
declare ptr @memcpy(ptr, ptr, i64)

define void @copy(ptr %target, ptr %source, i64 %size) {
  call ptr @memcpy(ptr %target, ptr %source, i64 %size)
  ret void
}

define void @work(ptr %unused_model, ptr %unused_data, i32 %row, ptr %plan) {
entry:
  %first_at = getelementptr ptr, ptr %plan, i32 %row
  %first = load ptr, ptr %first_at
  br label %choose
choose:
  %at = phi ptr [%first, %entry], [%next, %repeat]
  %function = load ptr, ptr %at
  %next = getelementptr i64, ptr %at, i64 6
  %is_over = icmp eq ptr %function, null
  br i1 %is_over, label %exit, label %repeat
repeat:
  %done = phi i64 [0, %choose], [%more, %repeat]
  %words = load [6 x i64], ptr %at
  %count = extractvalue [6 x i64] %words, 1
  %a = extractvalue [6 x i64] %words, 2
  %b = extractvalue [6 x i64] %words, 3
  %c = extractvalue [6 x i64] %words, 4
  %d = extractvalue [6 x i64] %words, 5
  call void %function(i64 %a, i64 %b, i64 %c, i64 %d)
  %more = add i64 %done, 1
  %goes_on = icmp slt i64 %more, %count
  br i1 %goes_on, label %repeat, label %choose
exit:
  ret void
}
"""
_PHYSICS = (
    *("mj_step", "mj_step1", "mj_step2", "mj_forward", "mj_kinematics", "mj_comPos"),
    *("mj_rnePostConstraint", "mj_subtreeVel"),
)


@functools.cache
def _work() -> machine_code.Code:
    return machine_code.assemble(_WORK, "work")


class _Settings:
    """A proxy for a real env, or for an object in one, that reports the plain data read from it."""

    def __init__(self, owner: Any, path: str, report: Callable[[str, Any], None]) -> None:
        vars(self)["<parts>"] = owner, path, report

    def __getattr__(self, name: str) -> Any:
        owner, path, report = vars(self)["<parts>"]
        value = getattr(owner, name)
        if inspect.ismethod(value) and value.__self__ is owner:
            value = types.MethodType(value.__func__, self)  # so that its reads are reported too
        elif is_plain_data(value) or inspect.isfunction(value) or type(value) is functools.partial:
            report(path + name, value)
        elif not inspect.isroutine(value):
            value = _Settings(value, f"{path}{name}.", report)
        vars(self)[name] = value  # cache it, so the next read skips `__getattr__`
        return value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner, path, report = vars(self)["<parts>"]
        report(path[:-1], owner)
        return owner(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        raise UsageError(f"self.env.{vars(self)['<parts>'][1][:-1]} is not plain data")


class RealSimulations:
    """The simulations of ``num`` real envs, which are added by ``load``.

    ``sample`` is a spare real env that has taken a step. ``settings`` holds the values that the
    task is known to read from it. Every row must have the same values.
    """

    def __init__(
        self, task: Any, sample: Any, num: int, threads: int, settings: dict[str, Any]
    ) -> None:
        self._mujoco = mujoco = require("mujoco", "accelerating MuJoCo")
        self._simulator, self._sample = task.simulator, sample
        self.num, self.settings = num, settings
        self.env = _Settings(sample, "", self._note_setting)
        self.model, self.data = self._simulator(sample)
        self.controls = np.zeros((num, self.model.nu))
        self.warnings = np.zeros((num, *self.data.warning.number.shape), np.int32)
        self.attributes: dict[str, np.ndarray] = {}
        self._data_fields: dict[str, np.ndarray] = {}
        self._model_fields: dict[str, np.ndarray] = {}
        self._rows: dict[int, tuple[Any, Any, Any]] = {}  # each real env, its model and its data
        self._physics: list[tuple[int, int]] = []
        self._calls: dict[int, np.ndarray] = {}  # by row; rebuilt when they are out of date
        self._plan = np.zeros(num, np.int64)
        self._plan_address = self._plan.ctypes.data
        # A batch of empty models. It provides the threads, and catches MuJoCo's fatal errors.
        self._threads = MujocoThreads(mujoco.MjModel.from_xml_string("<mujoco/>"), num, threads)

    # What a task reads.

    def data_field(self, name: str) -> np.ndarray:
        if name not in self._data_fields:
            like = np.asarray(getattr(self.data, name))
            if like.size and name != "time" and not self._is_in_fixed_buffer(like):
                raise UsageError(f"data.{name} changes its size or its place, so a twin lacks it")
            self._data_fields[name] = array = np.zeros((self.num, *like.shape), like.dtype)
            for row, (_, _, data) in self._rows.items():
                array[row] = getattr(data, name)
            self._calls.clear()
        return self._data_fields[name]

    def _is_in_fixed_buffer(self, field: np.ndarray) -> bool:
        is_in_struct = np.shares_memory(field, self.data.energy)
        return (
            is_in_struct or 0 <= field.ctypes.data - self.data.qpos.ctypes.data < self.data.nbuffer
        )

    def model_field(self, name: str) -> np.ndarray:
        if name not in self._model_fields:
            self._model_fields[name] = array = np.stack([getattr(self.model, name)] * self.num)
            for row, (_, model, _) in self._rows.items():
                array[row] = getattr(model, name)
        return self._model_fields[name]

    def attribute(self, name: str, dtype: Any) -> np.ndarray:
        if name not in self.attributes:
            value = read_attribute(self._sample, name)
            if value is MISSING:
                raise UsageError(f"the real env has no attribute {name!r} after a reset")
            self.attributes[name] = array = np.stack([np.asarray(value, dtype)] * self.num)
            for row, (core, _, _) in self._rows.items():
                load_attribute(core, name, array[row, ...])
        return self.attributes[name]

    def _note_setting(self, path: str, value: Any) -> None:
        if path not in self.settings:
            self.settings[path] = setting_of(value)
            for row, (core, _, _) in self._rows.items():
                if not has_setting(core, path, self.settings[path]):
                    message = f"the rows differ in {path}; read it by self.attribute({path!r})"
                    raise EnvError(message, [row])

    # The real envs.

    def load(self, row: int, core: Any) -> None:
        for path, value in self.settings.items():
            if not has_setting(core, path, value):
                raise NoTwinError(f"its {path} is not the same in every row and episode")
        model, data = self._simulator(core)
        if row in self._rows and self._rows[row][1:] != (model, data):
            self._calls.pop(row, None)
        self._rows[row] = core, model, data
        if data.ctrl.shape != self.controls.shape[1:]:
            raise NoTwinError("its model has a different number of actuators")
        for owner, fields in ((data, self._data_fields), (model, self._model_fields)):
            for name, array in fields.items():
                if np.shape(getattr(owner, name)) != array.shape[1:]:
                    raise NoTwinError(f"its {name} has a different shape")
                array[row] = getattr(owner, name)
        if model is not self.model and model.names != self.model.names:
            raise NoTwinError("its model has different parts, or has them in a different order")
        self.warnings[row] = data.warning.number
        for name, array in self.attributes.items():
            load_attribute(core, name, array[row, ...])

    def write(self, row: int, core: Any) -> None:
        for name, array in self.attributes.items():
            write_attribute(core, name, array[row, ...], read_attribute(self._sample, name))

    # The physics.

    def set_physics(self, calls: Sequence[tuple[str, int]]) -> None:
        for name, _ in calls:
            if name not in _PHYSICS:
                raise UsageError(f"physics() may name {', '.join(_PHYSICS)}; got {name!r}")
        self._physics = [(function_address(name), int(count)) for name, count in calls if count > 0]

    def step(self, rows: np.ndarray | None) -> None:
        if len(self._calls) < self.num:
            for row in self._rows.keys() - self._calls.keys():
                self._calls[row] = self._calls_of(row)
                self._plan[row] = self._calls[row].ctypes.data
        self._threads.apply(_work().address, self._plan_address, rows)

    def _calls_of(self, row: int) -> np.ndarray:
        _, model, data = self._rows[row]
        copy_function = _work().owner.get_function_address("copy")

        def copy(target: np.ndarray, source: np.ndarray) -> list[int]:
            return [copy_function, 1, target.ctypes.data, source.ctypes.data, source.nbytes, 0]

        simulator = [model._address, data._address]
        calls = [copy(data.ctrl, self.controls[row])]
        calls += [[function, count, *simulator, 0, 0] for function, count in self._physics]
        for name, array in self._data_fields.items():
            if name == "time":  # Python returns this as a number, not as a view of memory.
                time = self._mujoco.mjtState.mjSTATE_TIME.value
                getter = function_address("mj_getState")
                calls.append([getter, 1, *simulator, array[row:].ctypes.data, time])
            else:
                calls.append(copy(array[row], getattr(data, name)))
        counts = data.warning.number  # these are not contiguous in memory
        calls += [copy(self.warnings[row, i:], counts[i : i + 1]) for i in range(len(counts))]
        return np.array([*calls, [0] * 6], ctypes.c_int64)
