"""The state of one Gymnasium env, with its wrappers."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from batchenv.core.attributes import Attributes
from batchenv.core.layer_state import describe_arguments, plan_by_methods, takes_only
from batchenv.core.saved import Restore, StateError, in_turn
from batchenv.core.snapshot import snapshot
from batchenv.interop.ale_state import Emulator
from batchenv.interop.mujoco_state import Simulation

# How Gymnasium notes the way that a layer was made, and the short cuts that `GymRow` gives one.
_NOT_STATE = frozenset(
    {"_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs", "spec", "_cached_spec"}
    | {"metadata", "_metadata", "render_mode", "fullpath", "env", "unwrapped", "step", "reset"}
)
_SPACES = ("action_space", "observation_space", "_action_space", "_observation_space")
_GENERATOR = ("_np_random", "_np_random_seed")


class GymState:
    """A layer that has ``get_state`` and ``set_state`` is saved by those, with its generator. Any
    other is saved by its attributes, and the simulators among them by their own means."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._by_methods = [x for x in layers if _has_state_methods(type(x))]  # type: ignore[arg-type]
        self._simulators = [
            simulator
            for layer in layers
            if layer not in self._by_methods
            for simulator in _simulators_of(layer)
        ]
        spec = getattr(layers[-1], "spec", None)
        names = " around ".join(type(layer).__name__ for layer in layers if not _is_checker(layer))
        self.kind = f"{names}({describe_arguments(getattr(spec, 'kwargs', None) or {})})"
        # A wrapper keeps its arguments among its attributes, so a restore would overwrite them.
        self._settings = [text for layer in layers if (text := _settings_of(layer))]

    def is_of(self, layers: list[Any]) -> bool:
        """An env may replace its simulator, as one does that builds a model for each episode."""
        held = {id(value) for layer in layers for value in vars(layer).values()}
        return layers == self._layers and all(
            id(x) in held for s in self._simulators for x in s.live
        )

    def _attributes(self) -> Attributes:
        owners = [layer for layer in self._layers if not _is_checker(layer)]
        names: list[Any] = [self._names_of(layer) for layer in owners]
        # An env may draw from one of its spaces, each of which has a generator.
        spaces = [s for layer in owners for key in _SPACES for s in _within(vars(layer).get(key))]
        return Attributes(
            [*spaces, *owners],
            [["_np_random"]] * len(spaces) + names,
            [handle for simulator in self._simulators for handle in simulator.live],
            [block for simulator in self._simulators for block in simulator.memory],
        )

    def _names_of(self, layer: Any) -> list[str]:
        if layer in self._by_methods:
            return [name for name in _GENERATOR if name in vars(layer)]
        slots = [name for name in getattr(layer, "__slots__", ()) if hasattr(layer, name)]
        return [name for name in (*vars(layer), *slots) if name not in _NOT_STATE]

    def save(self) -> tuple[Any, ...]:
        return (
            self.kind,
            self._attributes().dump(),
            [simulator.save() for simulator in self._simulators],
            [snapshot(layer.get_state()) for layer in self._by_methods],
            *self._settings,
        )

    def plan_restore(self, saved: tuple[Any, ...], trusted: bool) -> Restore:
        kind, attributes, simulated, given, *settings = saved
        if kind != self.kind:
            raise StateError(f"the state is of {kind}, and the env is {self.kind}")
        if settings and settings != self._settings:
            raise StateError(f"the state is of {settings}, and the env has {self._settings}")
        restores = [self._attributes().plan_load(attributes, trusted)]
        for simulator, state in zip(self._simulators, simulated, strict=True):
            restores.append(simulator.plan_restore(state))
        for layer, state in zip(self._by_methods, given, strict=True):
            name = type(layer).__name__
            restores.append(plan_by_methods(name, layer.get_state, layer.set_state, state))
        return in_turn(restores)


@functools.cache
def _has_state_methods(kind: type) -> bool:
    """By the class, since an old wrapper passes on the methods of what it wraps."""
    get, put = getattr(kind, "get_state", None), getattr(kind, "set_state", None)
    return takes_only(get, 1) and takes_only(put, 2)


def _settings_of(layer: Any) -> str:
    """The numbers with which a wrapper was made, such as a time limit."""
    arguments = vars(layer).get("_saved_kwargs") or {}
    numbers = {key: x for key, x in arguments.items() if isinstance(x, int | float)}
    return f"{type(layer).__name__}({describe_arguments(numbers)})" if numbers else ""


def _is_checker(layer: Any) -> bool:
    """These two keep only whether they have seen a first reset and step."""
    return type(layer).__name__ in ("OrderEnforcing", "PassiveEnvChecker")


def _within(space: Any) -> Iterator[Any]:
    if hasattr(space, "_np_random"):
        yield space
        children = getattr(space, "spaces", ())
        for child in children.values() if isinstance(children, dict) else children:
            yield from _within(child)


def _simulators_of(layer: Any) -> Iterator[Any]:
    by_class = {type(value).__name__: value for value in vars(layer).values()}
    if "MjData" in by_class and "MjModel" in by_class:
        yield Simulation(by_class["MjModel"], by_class["MjData"])
    if "ALEInterface" in by_class and not hasattr(layer, "env"):
        yield Emulator(by_class["ALEInterface"])
    yield from (by_class[name] for name in ("CompiledScreens", "PlainScreens") if name in by_class)
