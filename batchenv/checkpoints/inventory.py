"""Notes which of the objects that a new env holds must keep their identity through a restore.

Most of what an env holds is its own, and a restore replaces that with a copy. But if anything else
in the program holds an object too, such as a curriculum that the trainer updates, a copy would cut
the link between them. Such an object is *shared*, and is restored in place. Python's reference
counts tell which objects those are.

An object is named by its *path*, such as ``0.task.levels[2]``. The path finds its counterpart in
another env that was made in the same way. Only the objects that an env has when it is made get a
path. If it later picks one item of a shared table, a restore thus changes its pick, and never
writes the saved item over the present one.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchenv.checkpoints import kinds
from batchenv.checkpoints.kinds import ATOMS, COLLECTIONS, GENERATORS, MAPPINGS
from batchenv.checkpoints.memory import owner_of
from batchenv.checkpoints.settings import Description, describe

_MAX_OBJECTS = 20_000  # the search goes by breadth, so only deep parts of large tables are missed
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# dm_control's simulator, which its own module saves.
PHYSICS = ("dm_control", "Physics")
GIVEN_LATER = "given "  # how the path begins of an object that came with a call


class Inventory:
    """The objects of some ``owners`` that keep their identity, each in a dict by its path.

    Args:
        roots: The attributes that each owner has when it is made.
        others: Objects that are saved by other means, so that the search stops at them.
        known: For the first owners, whether the class is known to change no list, dict or array
            that anyone else holds. That spares most of the search.
        descriptions: A cache of descriptions by id, which the rows of a batch share.
    """

    def __init__(
        self,
        owners: Sequence[Any],
        roots: Callable[[int], Mapping[str, Any]],
        others: Sequence[Any] = (),
        *,
        known: Sequence[bool] = (),
        descriptions: dict[int, Description] | None = None,
    ) -> None:
        self.unsaved: dict[str, Any] = {}  # set-up and functions, which a restore leaves alone
        self.in_place: dict[str, Any] = {}  # their contents are saved, and put back into them
        self.compared: dict[str, Any] = {}  # shared, but we cannot write into them
        # The paths of the shared objects that no other shared object holds, with their contents
        # now.
        self.as_given: dict[str, Description] = {}
        self.shared_ids: set[int] = set()
        self.owners = owners
        self.others = others
        self.names = [set(roots(index)) for index in range(len(owners))]
        # By class, the attributes that one of its objects has now.
        self.examples: dict[str, dict[str, Any]] = {}
        self.classes = {(x.__module__, x.__qualname__): x for o in owners for x in type(o).__mro__}
        self.packages = {kinds.package_of(base) for x in owners for base in type(x).__mro__}
        self.stops = {id(x) for x in (*owners, *others)}

        search = _Search(self.stops)
        for index in range(len(owners)):
            search.add_attributes(str(index), roots(index), any(known[index : index + 1]))
        search.run()
        self._sort(search, {} if descriptions is None else descriptions)

    def _sort(self, search: _Search, descriptions: dict[int, Description]) -> None:
        tops, shared = search.find_shared()
        for key, value in search.objects.items():
            path, kind = search.paths[key], type(value)
            if kinds.is_set_up(value) or PHYSICS in kinds.names_of_bases(kind):
                self.unsaved[path] = value
            elif kind is types.FunctionType:
                (self.in_place if has_own_state(value) else self.unsaved)[path] = value
            elif callable(value) and hasattr(kind, "__get__") and hasattr(value, "__wrapped__"):
                self.unsaved[path] = value  # a function under a cache or a compiler
            elif kind is types.CellType:
                (self.unsaved if key in search.left_alone else self.in_place)[path] = value
            elif key in shared and can_be_filled(value):
                self.in_place[path] = value
            elif key in shared and _is_opaque(value):
                self.compared[path] = value
            if kinds.is_transparent(kind):
                self.packages.add(kinds.package_of(kind))
                self.classes[kind.__module__, kind.__qualname__] = kind
                if kind.__qualname__ not in self.examples and not kinds.is_space(value):
                    self.examples[kind.__qualname__] = kinds.attributes_of(value)
            if key in shared and (path in self.in_place or path in self.compared):
                self.shared_ids.add(key)
            if key in tops and can_be_filled(value):
                if key not in descriptions:
                    descriptions[key] = self.describe_setting(value)
                self.as_given[path] = descriptions[key]

    def adopt(self, given: Sequence[Any]) -> bool:
        """Treat as shared those of the arguments of a call that an owner has kept. Return whether
        there are any."""
        new = {id(x) for x in given if can_be_filled(x)} - self.shared_ids - self.stops
        found = {
            f"{GIVEN_LATER}{index}.{name}": value
            for index, owner in enumerate(self.owners if new else ())
            for name, value in vars(owner).items()
            if id(value) in new
        }
        for path, value in found.items():
            self.shared_ids.discard(id(self.in_place.get(path)))
            self.shared_ids.add(id(value))
            self.in_place[path] = value
            self.as_given[path] = self.describe_setting(value)
        return bool(found)

    def describe_setting(self, value: Any) -> Description:
        """Describe a shared object, but for its generators, which differ with the seed."""
        return describe(value, self.stops, with_generators=False)


def can_be_filled(value: Any) -> bool:
    """Return whether we can write saved contents into it."""
    kind = type(value)
    if isinstance(value, np.ndarray):
        return kind in (np.ndarray, np.memmap)
    if kind in MAPPINGS or kind in COLLECTIONS or isinstance(value, GENERATORS):
        return True
    return kinds.is_transparent(kind) and not kinds.is_value(value) and not kinds.is_handle(value)


def _is_opaque(value: Any) -> bool:
    """Return whether it may change, in ways that only its own class knows."""
    if isinstance(value, (tuple, frozenset, functools.partial, *_METHODS)):
        return False
    return not kinds.is_value(value) and not kinds.is_handle(value)


def has_own_state(function: Any) -> bool:
    """Return whether its closure and its defaults belong to the env that holds it."""
    if kinds.is_known_function(function):
        return False
    is_local = "<" in function.__qualname__
    return is_local or (function.__closure__ is not None and not kinds.is_importable(function))


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each reference that ``value`` holds, with the text that it adds to a path."""
    if kinds.is_set_up(value) or kinds.is_handle(value):
        return
    if isinstance(value, dict):
        if not set(map(type, value.values())) <= ATOMS:
            for place, (key, item) in enumerate(value.items()):
                yield f"[{key if type(key) in ATOMS else place!r}]", item
    elif isinstance(value, list | tuple | collections.deque):
        if not set(map(type, value)) <= ATOMS:
            yield from ((f"[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, np.ndarray):
        yield ".base", value.base
    elif isinstance(value, np.random.Generator):
        yield ".bit_generator", value.bit_generator
    elif isinstance(value, types.FunctionType):
        if has_own_state(value):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            yield from ((f"<{name}>", cell) for name, cell in cells)
            yield from ((f"<default {i}>", x) for i, x in enumerate(value.__defaults__ or ()))
            yield from ((f"<{name}=>", x) for name, x in (value.__kwdefaults__ or {}).items())
    elif isinstance(value, types.CellType):
        if is_filled(value):
            yield "", value.cell_contents
    elif isinstance(value, functools.partial):
        yield ".func", value.func
        yield from ((f".args[{i}]", x) for i, x in enumerate(value.args))
        yield from ((f".{name}", x) for name, x in value.keywords.items())
    elif isinstance(value, _METHODS):
        if not kinds.is_global_generator(value.__self__):
            yield ".__self__", value.__self__
    elif kinds.is_transparent(type(value)):
        yield from ((f".{name}", x) for name, x in kinds.attributes_of(value).items())


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


class _Search:
    """Finds all the objects within some attributes, and counts the references among them."""

    def __init__(self, stops: set[int]) -> None:
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, str] = {}
        self.left_alone: set[int] = set()  # the cells that hold what cannot be saved
        self._stops = stops
        self._references: collections.Counter[int] = collections.Counter()
        self._children: dict[int, list[int]] = collections.defaultdict(list)
        self._due: collections.deque[int] = collections.deque()

    def add_attributes(self, path: str, attributes: Mapping[str, Any], is_known: bool) -> None:
        for name, value in attributes.items():
            if not is_known or callable(value) or kinds.is_transparent(type(value)):
                self._add(f"{path}.{name}", value)

    def _add(self, path: str, value: Any) -> bool:
        key = id(value)
        if type(value) in ATOMS or key in self._stops or isinstance(value, np.generic | type):
            return False
        self._references[key] += 1
        if key not in self.objects and len(self.objects) < _MAX_OBJECTS:
            self.objects[key] = value
            self.paths[key] = path
            self._due.append(key)
        return key in self.objects

    def run(self) -> None:
        while self._due:
            key = self._due.popleft()
            value = self.objects[key]
            if type(value) is types.CellType and self._reaches_a_handle(value):
                self.left_alone.add(key)
                continue
            for step, part in _parts_of(value):
                # A cell adds nothing to the path, but its content needs another one than its own.
                if self._add(self.paths[key] + (step or "*"), part):
                    self._children[key].append(id(part))

    def _reaches_a_handle(self, cell: types.CellType) -> bool:
        """A closure often holds the program's logger or its trainer, which are not the env's."""
        seen: dict[int, Any] = {}
        due = [cell]
        while due and len(seen) < _MAX_OBJECTS:
            value = due.pop()
            if type(value) in ATOMS or id(value) in seen or id(value) in self._stops:
                continue
            if kinds.is_handle(value) and not kinds.is_set_up(value):
                return True
            seen[id(value)] = value
            due += [part for _, part in _parts_of(value)]
        return False

    def find_shared(self) -> tuple[set[int], set[int]]:
        """Return the ids of the outermost shared objects, and those of all shared objects."""
        objects = self.objects
        objects[0] = object()  # which nothing else holds, and so shows what the count starts from
        counts = {key: sys.getrefcount(objects[key]) - self._references[key] for key in objects}
        alone = counts.pop(0)
        del objects[0]
        held_outside = {
            key
            for key, count in counts.items()
            if count > alone and not isinstance(objects[key], types.FunctionType)
        }
        views = {
            key for key, x in objects.items() if isinstance(x, np.ndarray) and x.base is not None
        }
        bases = {id(objects[key].base) for key in views}
        inner: set[int] = set()
        due = list(held_outside)
        while due:
            key = due.pop()
            new = set() if key in views else set(self._children[key]) - inner
            inner |= new
            due += new
        shared = held_outside | inner
        # A view of someone else's array is shared, but the rest of that array is not the env's.
        foreign_views = {
            key
            for key in views
            if id(objects[key].base) in shared or not isinstance(owner_of(objects[key]), np.ndarray)
        }
        only_bases = {key for key in bases if self.paths.get(key, "").endswith(".base")}
        shared = (shared | foreign_views) - only_bases
        return (held_outside - inner) & shared, shared
