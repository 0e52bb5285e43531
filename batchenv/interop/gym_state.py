"""Saves and restores the Gymnasium envs of a batch, each with its wrappers."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints import kinds, version1
from batchenv.checkpoints.attributes import Attributes, Visit
from batchenv.checkpoints.contents import contents_of
from batchenv.checkpoints.inventory import PHYSICS, Inventory
from batchenv.checkpoints.layers import takes_only
from batchenv.checkpoints.proof import digest
from batchenv.checkpoints.settings import (
    Description,
    Settings,
    arguments_of,
    describe,
    expect_same_settings,
    settings_of,
)
from batchenv.core.saved import Restore, StateError, in_turn, plan_by_methods
from batchenv.core.snapshot import snapshot
from batchenv.interop.ale_state import Emulator
from batchenv.interop.mujoco_state import Simulation

# How Gymnasium notes the way that a layer was made, and the short cuts that `GymRow` gives one.
_NOT_STATE = frozenset(
    {"_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs", "spec", "_cached_spec"}
    | {"metadata", "_metadata", "render_mode", "fullpath", "env", "unwrapped", "step", "reset"}
)
# These hold a reading of a clock, which means nothing in another process.
_CLOCKS = {
    ("stable_baselines3", "Monitor"): "t_start",
    ("gymnasium", "RecordEpisodeStatistics"): "episode_start_time",
}
_SPACES = ("action_space", "observation_space", "_action_space", "_observation_space")
_GENERATOR = ("_np_random", "_np_random_seed")
_SIMULATORS = frozenset({"MjData", "MjModel", "ALEInterface", "CompiledScreens", "PlainScreens"})
# These wrappers write files or open windows, and change nothing that an agent sees.
RECORDERS = frozenset({("gymnasium", "RecordVideo"), ("gymnasium", "HumanRendering")})


class GymState:
    """Saves one env. Make it as soon as the env is made, to note what that was given.

    A layer that has ``get_state`` and ``set_state`` is saved by those, with its generator. Any
    other is saved by its attributes, and the simulators among them by their own means.

    ``common`` is a dict that the rows of a batch share, so that they store equal values only once.
    """

    def __init__(self, layers: list[Any], common: dict[Any, Any]) -> None:
        self.all_layers = layers
        self.layers = [layer for layer in layers if not _is_checker(layer)]
        self.by_methods = [x for x in self.layers if _has_state_methods(type(x))]
        self._common = common
        spaces = {id(space): space for layer in self.layers for space in _spaces_of(layer)}
        self.spaces = list(spaces.values())
        self._ignored = [_ignored_names(type(layer)) for layer in self.layers]
        self.inventory = Inventory(
            [*self.layers, *self.spaces],
            self._attributes_to_search,
            [layer for layer in layers if _is_checker(layer)],
            known=[kinds.is_known_class(type(layer)) for layer in self.layers],
            descriptions=common,
        )
        self._physics = [
            x for x in self.inventory.unsaved.values() if PHYSICS in kinds.names_of_bases(type(x))
        ]
        self._simulated: tuple[list[int], list[Any], dict[str, Any]] | None = None
        # What the proof has seen its steps change: paths of shared objects, and names of spaces.
        self.changed_by_steps: frozenset[str] = frozenset()

    def _attributes_to_search(self, index: int) -> dict[str, Any]:
        if index >= len(self.layers):
            return {"_np_random": self.spaces[index - len(self.layers)]._np_random}
        values = self._values_of_layer(index).items()
        return {name: x for name, x in values if type(x).__name__ not in _SIMULATORS}

    def _values_of_layer(self, index: int) -> dict[str, Any]:
        layer = self.layers[index]
        if any(layer is each for each in self.by_methods):
            return {name: vars(layer)[name] for name in _GENERATOR if name in vars(layer)}
        values = kinds.attributes_of(layer)
        for name in values.keys() & self._ignored[index]:
            del values[name]
        return values

    def _values(self, whole_spaces: bool = False) -> list[dict[str, Any]]:
        of_spaces = [
            dict(vars(x)) if whole_spaces else {"_np_random": x._np_random} for x in self.spaces
        ]
        return [*map(self._values_of_layer, range(len(self.layers))), *of_spaces]

    def note_first_reset(self) -> None:
        """Every saved env has been reset, so what that makes is as good as made by ``__init__``."""
        for index in range(len(self.layers)):
            self.inventory.names[index].update(self._values_of_layer(index))

    def note_arguments(self, given: Sequence[Any]) -> None:
        """The env may have kept an argument of a call, which it then shares with the caller."""
        if self.inventory.adopt(given) and "_attributes" in vars(self):
            self._attributes.refresh()

    @functools.cached_property
    def _attributes(self) -> Attributes:
        # A view of a simulator's memory is restored with the simulator.
        blocks = [block for each in self._simulators()[0] for block in each.memory]
        for path, value in list(self.inventory.in_place.items()):
            if type(value) is np.ndarray and any(np.may_share_memory(value, x) for x in blocks):
                del self.inventory.in_place[path]
                self.inventory.as_given.pop(path, None)
        return Attributes(self.inventory, self._common)

    @functools.cached_property
    def _kind(self) -> str:
        return " around ".join(type(layer).__name__ for layer in self.layers)

    @functools.cached_property
    def _settings(self) -> list[Settings]:
        """A layer keeps its arguments among its attributes, so a restore would overwrite them."""
        # What the env shares is state, and `Attributes` checks that.
        skip = {*self.inventory.stops, *map(id, self.inventory.in_place.values())}
        skip -= {id(x) for x in self.inventory.in_place.values() if callable(x)}
        *wrappers, core = self.layers
        settings = []
        for wrapper in wrappers:
            is_recorder = kinds.names_of_bases(type(wrapper)) & RECORDERS
            given = {} if is_recorder else vars(wrapper).get("_saved_kwargs") or {}
            # Later versions of Gymnasium note more of a wrapper's arguments.
            settings.append(settings_of(given, optional=given, skip=skip))
        given = getattr(getattr(core, "spec", None), "kwargs", None)
        values, optional = ({}, []) if given is None else arguments_of(type(core), given)
        settings.append(settings_of(values, optional, skip))
        return self._common.setdefault(repr(settings), settings)  # type: ignore[no-any-return]

    def _simulators(self) -> tuple[list[Any], dict[str, Any]]:
        """Return them, and by name the objects and the memory that attributes may refer to.

        They are looked for each time, since an env may build a new model for each episode.
        """
        held = [
            {type(x).__name__: x for x in vars(layer).values() if type(x).__name__ in _SIMULATORS}
            for layer in self.layers
            if not any(layer is each for each in self.by_methods)
        ]
        held += [{"MjModel": x.model.ptr, "MjData": x.data.ptr} for x in self._physics]
        ids = [id(x) for each in held for x in each.values()]
        if self._simulated is None or self._simulated[0] != ids:
            is_core = [not hasattr(x, "env") for x in self.layers if x not in self.by_methods]
            is_core += [False] * len(self._physics)
            found = [x for pair in zip(held, is_core, strict=True) for x in _simulators_in(*pair)]
            live = [x for each in found for x in each.live] + [
                x for each in found for x in each.memory
            ]
            # The objects are kept too, so that no new one can get the same id.
            self._simulated = ids, found, {f"simulator {i}": x for i, x in enumerate(live)}
            self._held = held
        return self._simulated[1:]

    def fix_unseeded_generators(self, of_spaces: bool) -> None:
        """Gymnasium makes a generator when it is first used. Until then, no state fixes its
        draws."""
        core = self.layers[-1]
        if getattr(core, "_np_random", 0) is None:
            getattr(core, "np_random", None)
        for space in self.spaces if of_spaces else ():
            kinds.give_generator(space)

    def watched(self) -> dict[str, Description]:
        """Return the present contents of what the env may share with other rows."""
        stops = self.inventory.stops
        return {
            name: describe(x if isinstance(x, np.ndarray) else contents_of(x), stops)
            for name, x in self.shareable().items()
        }

    def digest_of_task(self) -> bytes:
        """Return a digest that is the same in two envs only if their classes, settings, models and
        attributes are. Of known wrappers, whose attributes are statistics, only settings count."""
        core = self.layers[-1]
        values = [
            {k: x for k, x in self._values_of_layer(index).items() if k not in _GENERATOR}
            if layer is core or not kinds.is_known_class(type(layer))
            else {}
            for index, layer in enumerate(self.layers)
        ]
        for each, layer in zip(values, self.layers, strict=True):
            if layer in self.by_methods:
                each.update(kinds.attributes_of(layer), _np_random=None, _np_random_seed=None)
            each["limit"] = vars(layer).get("_max_episode_steps")
        simulators, live = self._simulators()
        try:
            attributes: Any = self._attributes.dump([dict(x) for x in values], live, Visit())[:3]
        except StateError:
            attributes = describe(values, self.inventory.stops)
        models = [x.identity() for x in simulators if hasattr(x, "identity")]
        settings = [{name: each[0] for name, each in x.items()} for x in self._settings]
        return digest([self._kind, repr(settings), attributes, models])

    def shareable(self) -> dict[str, Any]:
        spaces = {f"space {index}": space for index, space in enumerate(self.spaces)}
        return {**self.inventory.in_place, **spaces}

    def save(self, visit: Visit, sharers: collections.Counter[int]) -> dict[str, Any]:
        """``sharers`` counts, by an object's id, the rows of the batch that hold it."""
        draws_from_spaces = any(name.startswith("space ") for name in self.changed_by_steps)
        self.fix_unseeded_generators(draws_from_spaces)
        simulators, live = self._simulators()
        return {
            "kind": self._kind,
            "settings": self._settings,
            "attributes": self._attributes.dump(self._values(draws_from_spaces), live, visit),
            "simulators": [simulator.save() for simulator in simulators],
            "by methods": [snapshot(layer.get_state()) for layer in self.by_methods],
            "sharers": self._count(self.changed_by_steps, sharers),
        }

    def _count(self, names: Any, sharers: collections.Counter[int]) -> dict[str, int]:
        objects = self.shareable() if names else {}
        return {name: sharers[id(objects[name])] for name in names if name in objects}

    def plan_restore(
        self, saved: Any, trusted: bool, visit: Visit, sharers: collections.Counter[int] | None
    ) -> Restore:
        """Without ``sharers``, it is not checked that as many rows share each object as did."""
        if isinstance(saved, tuple):
            return self._plan_version_1(saved, trusted)
        if saved["kind"] != self._kind:
            raise StateError(
                f"the state was saved from {saved['kind']}, but the env is {self._kind}"
            )
        if saved["settings"] is not self._settings:
            for layer, *pair in zip(self.layers, saved["settings"], self._settings, strict=True):
                expect_same_settings(type(layer).__name__, *pair)
        for name, count in (
            {} if sharers is None else self._count(saved["sharers"], sharers)
        ).items():
            if count != saved["sharers"][name]:
                raise StateError(
                    f"the steps of {self._kind} change its {name.partition('.')[2] or name}, which "
                    f"{saved['sharers'][name]} of the saved rows shared, and {count} of these do. "
                    "Use as many rows and workers as the state was saved with"
                )
        live = self._simulators()[1]
        restore = self._attributes.plan_load(
            saved["attributes"], self._values(), live, trusted, visit
        )
        return in_turn([restore, *self._plan_the_rest(saved["simulators"], saved["by methods"])])

    def _plan_the_rest(self, simulated: Sequence[Any], given: Sequence[Any]) -> Iterator[Restore]:
        for simulator, state in zip(self._simulators()[0], simulated, strict=False):
            yield simulator.plan_restore(state)
        for layer, state in zip(self.by_methods, given, strict=True):
            yield plan_by_methods(type(layer).__name__, layer.get_state, layer.set_state, state)

    def _plan_version_1(self, saved: tuple[Any, ...], trusted: bool) -> Restore:
        kind, data, simulated, given, *settings = saved
        arguments = getattr(getattr(self.layers[-1], "spec", None), "kwargs", None) or {}
        version1.expect_same_text(kind, f"{self._kind}({version1.arguments_as_text(arguments)})")
        version1.expect_same_numbers(settings, self.layers)
        # It pickled dm_control's simulators with the attributes, and they come last.
        simulators = self._simulators()[0][: len(simulated)]
        live = [x for s in simulators for x in s.live] + [x for s in simulators for x in s.memory]
        spaces = [
            x for each in self.layers for key in _SPACES for x in _within(vars(each).get(key))
        ]
        values = self._values()[: len(self.layers)]
        restore = version1.plan_attributes(self._attributes, data, values, live, trusted, spaces)
        return in_turn([restore, *self._plan_the_rest(simulated, given)])


@kinds.by_class
def _has_state_methods(kind: type) -> bool:
    """By the class, since an old wrapper passes on the methods of what it wraps."""
    get, put = getattr(kind, "get_state", None), getattr(kind, "set_state", None)
    return takes_only(get, 1) and takes_only(put, 2)


@kinds.by_class
def _ignored_names(kind: type) -> frozenset[str]:
    return _NOT_STATE | {_CLOCKS[base] for base in kinds.names_of_bases(kind) if base in _CLOCKS}


def _is_checker(layer: Any) -> bool:
    """These two keep only whether they have seen a first reset and step."""
    return type(layer).__name__ in ("OrderEnforcing", "PassiveEnvChecker")


def _spaces_of(layer: Any) -> Iterator[Any]:
    """An env may draw from one of its spaces, each of which has a generator."""
    for key in _SPACES:
        yield from _within(vars(layer).get(key, getattr(type(layer), key, None)))


def _within(space: Any) -> Iterator[Any]:
    if hasattr(space, "_np_random"):
        yield space
        children = getattr(space, "spaces", ())
        for child in children.values() if isinstance(children, dict) else children:
            yield from _within(child)


def _simulators_in(by_class: dict[str, Any], is_core: bool) -> Iterator[Any]:
    if "MjData" in by_class and "MjModel" in by_class:
        yield Simulation(by_class["MjModel"], by_class["MjData"])
    if "ALEInterface" in by_class and is_core:
        yield Emulator(by_class["ALEInterface"])
    yield from (by_class[name] for name in ("CompiledScreens", "PlainScreens") if name in by_class)
