"""Saves and restores all the rows of a batch of Gymnasium envs, and proves the unknown ones."""

from __future__ import annotations

import collections
import functools
import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchenv import types_np
from batchenv.checkpoints import kinds
from batchenv.checkpoints.attributes import Visit
from batchenv.checkpoints.proof import ProofSubject, prove
from batchenv.core.gym_spaces import from_gym_space
from batchenv.core.layout import Layout
from batchenv.core.saved import Restore, StateError, in_turn
from batchenv.errors import BatchEnvError, blame
from batchenv.interop.gym_api import GymRow, from_four_values
from batchenv.interop.gym_state import RECORDERS, GymState
from batchenv.pool import registrations
from batchenv.system.sandbox import UnsendableError, pickle_for_sandbox


class GymCheckpoints:
    """``make_again(row)`` builds another env like a row's, if there is a way to."""

    def __init__(self, rows: Sequence[GymRow], make_again: Callable[[int], Any] | None) -> None:
        self._rows = rows
        self._make_again = make_again
        common: dict[Any, Any] = {}
        self.states = [GymState(row.layers(), common) for row in rows]
        self._recipes = list(map(_recipe_of, self.states))
        self._proved: dict[
            Any, frozenset[str]
        ] = {}  # by recipe: what the steps were seen to change
        self._is_proved = False
        self._refusal: tuple[str, list[int]] | None = None  # a failed proof is not tried again

    def save(self) -> list[Any]:
        if self._refusal is not None:
            raise StateError(*self._refusal)
        if not self._is_proved:
            self._for_each_row(self._prove)
            self._is_proved = True
        visit, sharers = Visit(), self._count_sharers()
        return self._for_each_row(lambda row: self.states[row].save(visit, sharers))

    def plan_restore(self, saved: Sequence[Any], trusted: bool) -> Restore:
        needs_count = any(isinstance(each, dict) and each["sharers"] for each in saved)
        visit, sharers = Visit(), self._count_sharers(needs_count)
        return in_turn(
            self._for_each_row(
                lambda row: self.states[row].plan_restore(saved[row], trusted, visit, sharers)
            )
        )

    def _count_sharers(self, is_needed: bool = False) -> collections.Counter[int]:
        if not (is_needed or any(self._proved.values())):
            return collections.Counter()
        return collections.Counter(id(x) for each in self.states for x in each.shareable().values())

    def _for_each_row(self, function: Callable[[int], Any]) -> list[Any]:
        results: list[Any] = []
        try:
            for row in range(len(self.states)):
                results.append(function(row))
        except BatchEnvError as error:
            error.rows = (len(results),)
            raise
        except Exception as error:
            raise blame(error, len(results), "a checkpoint") from error
        return results

    def _prove(self, row: int) -> None:
        state, recipe = self.states[row], self._recipes[row]
        if _is_known(state):
            return
        if recipe not in self._proved:
            state.fix_unseeded_generators(of_spaces=True)
            state.changed_by_steps = frozenset({"space 0"})  # until the proof says otherwise
            saved = state.save(Visit(), collections.Counter())
            make_again = self._make_again
            make = None if make_again is None else functools.partial(make_again, row)
            try:
                self._proved[recipe] = prove(_GymSubject(self._rows[row], state, saved, make))
            except StateError as error:
                self._refusal = error.message, [row]
                raise
        state.changed_by_steps = self._proved[recipe]


def _is_known(state: GymState) -> bool:
    """Return whether all the code that its steps run is that of libraries which we know."""
    for layer in state.layers:
        if not kinds.is_known_class(type(layer)):
            return False
        for value in vars(layer).values():
            function = getattr(value, "__func__", getattr(value, "func", value))
            is_layer = any(value is each for each in state.all_layers)
            if callable(value) and not is_layer and not kinds.is_known_function(function):
                return False
    return True


def _recipe_of(state: GymState) -> tuple[Any, ...]:
    """Return what tells rows apart that may run different code. One proof serves the others."""

    def sort_of(value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            return value.__code__
        return value if isinstance(value, bool | str) else type(value)

    return tuple(
        (type(layer), *((name, sort_of(value)) for name, value in vars(layer).items()))
        for layer in state.layers
    )


class _GymSubject(ProofSubject):
    def __init__(
        self, row: GymRow, state: GymState, saved: Any, make_again: Callable[[], Any] | None
    ) -> None:
        self._row = row
        self._state = state
        self._saved = saved
        self._make_again = make_again
        self._ac_space = from_gym_space(row.env.action_space)
        self._ac_layout = Layout(self._ac_space, "action")
        self.objects = state.layers
        unknown = [layer for layer in state.layers if not kinds.is_known_class(type(layer))]
        self.is_declared = bool(unknown) and all(layer in state.by_methods for layer in unknown)
        self.saves_itself = self.is_declared

    def recipe(self) -> Callable[[], ProofSubject]:
        try:
            make = self._make_again
            pickle_for_sandbox(make)
        except UnsendableError:  # it refers to the batch, or to something else that cannot travel
            make = None
        make = make or functools.partial(pickle.loads, pickle_for_sandbox(self._row.env))
        return functools.partial(_spare, registrations.pack(), make, self._saved)

    def prepare(self) -> None:
        for layer in reversed(self._state.all_layers):
            if kinds.names_of_bases(type(layer)) & RECORDERS:
                layer.step, layer.reset = layer.env.step, layer.env.reset
            if vars(layer).get("render_mode") == "human":
                layer.render_mode = None
        _draw_without_opengl()

    def restore(self) -> None:
        self._state.plan_restore(self._saved, True, Visit(), None)()

    def step(self, rng: np.random.Generator) -> tuple[Any, Any, bool]:
        batch = self._ac_layout.flatten(types_np.sample(self._ac_space, (1,), rng))
        result = self._row.env.step(self._ac_layout.rows(batch, 1)[0])
        *results, info = result if len(result) == 5 else from_four_values(result)
        return results, info, bool(results[2] or results[3])

    def reset(self, seed: int | None) -> tuple[Any, Any]:
        return self._row.reset(seed, None)

    def make_another(self) -> ProofSubject | None:
        if self._make_again is None:
            return None
        return _subject_of(self._make_again, self._saved)

    def watched(self) -> dict[str, Any]:
        return self._state.watched()


def _subject_of(make: Callable[[], Any], saved: Any) -> _GymSubject:
    row = GymRow(make(), None)
    return _GymSubject(row, GymState(row.layers(), {}), saved, make)


def _spare(registered: registrations.Registrations, make: Callable[[], Any], saved: Any) -> Any:
    registrations.install(registered)
    spare = _subject_of(make, saved)
    spare.prepare()
    spare.reset(0)
    spare.restore()
    return spare


def _draw_without_opengl() -> None:
    """OpenGL does not survive a fork. A frame follows from the simulation, so its place is taken by
    a picture of the simulation's numbers."""

    def picture(data: Any, height: int, width: int, is_depth: bool) -> np.ndarray:
        pixels = np.resize(np.frombuffer(data.geom_xpos.tobytes(), np.uint8), (height, width, 3))
        return pixels[..., 0].astype(np.float32) if is_depth else pixels

    def render_gymnasium(self: Any, render_mode: str, *args: Any, **kwargs: Any) -> Any:
        color, depth = (picture(self.data, self.height, self.width, x) for x in (False, True))
        return {"depth_array": depth, "rgbd_tuple": (color, depth)}.get(render_mode, color)

    def render_dm_control(
        self: Any, height: int = 240, width: int = 320, *_: Any, **kwargs: Any
    ) -> Any:
        return picture(self.data, height, width, kwargs.get("depth", False))

    if module := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
        module.MujocoRenderer.render = render_gymnasium
    if module := sys.modules.get("dm_control.mujoco.engine"):
        module.Physics.render = render_dm_control
